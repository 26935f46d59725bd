"""A large batch runs a few images at a time, but only where the images never meet."""

import numpy as np
import pytest

import qnn
from qnn.compile import planner
from qnn.graph.ir import Graph, TensorInfo
from qnn.runtime import chunks
from qnn.runtime.chunks import ChunkedProgram

SCALE, ZERO_POINT = np.float32(0.05), np.uint8(120)


def indices(*values):
    return np.array(values, np.int64)


def batch_size(graph, x):
    return graph.add("Slice", graph.add("Shape", x), indices(0), indices(1))


def flattened(graph, x):
    return graph.add("Reshape", x, graph.add("Concat", batch_size(graph, x), indices(-1), axis=0))


def against_the_first_image(graph, x):
    return graph.add("Sub", x, graph.add("Slice", x, indices(0), indices(1), indices(0)))


def along_another_axis(graph, x):
    return graph.add(
        "Add",
        x,
        graph.add(
            "Reshape", graph.add("Slice", x, indices(0), indices(1), indices(1)), indices(-1, 6)
        ),
    )


APART = {
    "table": lambda graph, x: graph.add("Tanh", x),
    "softmax": lambda graph, x: graph.add("Softmax", x, axis=1),
    "reshape by the batch size": flattened,
}
TOGETHER = {
    "softmax": lambda graph, x: graph.add("Softmax", x, axis=-3),
    "reversal": lambda graph, x: graph.add(
        "Slice", x, indices(-1), indices(-99), indices(0), indices(-1)
    ),
    "concatenation": lambda graph, x: graph.add("Concat", x, x, axis=0),
    "transposition": lambda graph, x: graph.add("Transpose", x, perm=(1, 0, 2)),
    "fixed size": lambda graph, x: graph.add("Reshape", x, indices(6, 36)),
    "slice at the batch size": lambda graph, x: graph.add(
        "Slice",
        graph.add("Concat", x, x, axis=2),
        batch_size(graph, x),
        graph.add("Add", batch_size(graph, x), indices(2)),
        indices(2),
    ),
    "broadcast of one image": against_the_first_image,
    "broadcast along another axis": along_another_axis,
}


def run(build):
    graph = Graph([TensorInfo("x", (None, 6, 6), np.dtype(np.uint8))])
    real = build(graph, graph.add("DequantizeLinear", "x", SCALE, ZERO_POINT))
    result = graph.add("QuantizeLinear", real, np.float32(0.04), np.uint8(100))
    graph.outputs = [TensorInfo(result, None, np.dtype(np.uint8))]
    model = qnn.Model(graph, strict=True)
    x = np.random.default_rng(0).integers(0, 256, (6, 6, 6), np.uint8)
    y = model(x)
    np.testing.assert_array_equal(model(x), y)
    assert model.profile(x, repeats=1).seconds > 0
    (program,) = model._shortcuts.values()
    return y, isinstance(program, ChunkedProgram)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    ("build", "apart"),
    [
        pytest.param(build, cases is APART, id=name)
        for cases in (APART, TOGETHER)
        for name, build in cases.items()
    ],
)
def test_chunks_change_no_byte(monkeypatch, build, apart, size):
    whole, chunked = run(build)
    assert not chunked
    monkeypatch.setattr(planner, "chunk_size", lambda *sizes: size)
    y, chunked = run(build)
    assert chunked == apart
    np.testing.assert_array_equal(y, whole)


def test_a_chunk_divides_the_batch_and_fits_the_budget():
    image = chunks.SMALL_ARENA // 5
    sizes = [chunks.chunk_size(batch, image, 0) for batch in (2, 5, 7, 12, 100)]
    assert sizes == [2, 5, 1, 4, 5]
    assert chunks.chunk_size(8, 1 << 30, 0) == 1
