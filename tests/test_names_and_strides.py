"""The checks on strides and on names that several layers share."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import qnn
from qnn.arrays import overlaps_itself
from qnn.graph.ir import Graph, TensorInfo


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(-12, 12)), max_size=4), st.booleans())
def test_overlap_is_found_exactly(axes, wide):
    shape, strides = ([axis[n] for axis in axes] for n in (0, 1))
    array = np.ndarray(shape, "f4" if wide else "u1", bytearray(256), 128, strides)
    starts = [np.dot(index, strides) for index in np.ndindex(*shape)]
    used = [start + byte for start in starts for byte in range(array.itemsize)]
    assert overlaps_itself(array) == (len(set(used)) < len(used))


def test_reports_show_control_characters_in_names_as_text():
    name, float32 = "a\x1b[2J\nb\u202e", np.dtype(np.float32)
    graph = Graph([TensorInfo(name, (name, 4), float32)], [TensorInfo("y", None, float32)])
    graph.add("Relu", name, name=name + "é", output="y")
    model = qnn.Model(graph)
    for text in (model.summary(), repr(model), str(model.profile(np.ones((1, 4)), repeats=1))):
        assert r"a\x1b[2J\nb\u202e" in text
        assert text.replace("\n", "").isprintable()
