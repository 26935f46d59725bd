"""Run one node of the Graph natively, and in NumPy with its floats widened to float64."""

from typing import NamedTuple

import numpy as np

import qnn
from qnn.graph.ir import Graph, TensorInfo
from qnn.operations import evaluate
from qnn.runtime import settings


class Fed(NamedTuple):
    """An input of the model, whose sizes are free unless declared. Other arrays are constants."""

    array: np.ndarray
    declared: tuple | None = None


def graph_of(op, *inputs, **attrs):
    fed = {f"x{i}": x for i, x in enumerate(inputs) if isinstance(x, Fed)}
    infos = [
        TensorInfo(name, sizes or (None,) * x.ndim, x.dtype) for name, (x, sizes) in fed.items()
    ]
    graph = Graph(infos, [])
    names = [
        f"x{i}" if isinstance(x, Fed) else "" if x is None else np.asarray(x)
        for i, x in enumerate(inputs)
    ]
    graph.add(op, *names, output="y", **attrs)
    graph.outputs.append(TensorInfo("y", None, _evaluated(graph, inputs).dtype))
    return graph, [x.array for x in fed.values()]


def _evaluated(graph, inputs, widen=False):
    arrays = [x.array if isinstance(x, Fed) else x if x is None else np.asarray(x) for x in inputs]
    with np.errstate(invalid="ignore"):
        wide = [
            x.astype(float) if widen and x is not None and x.dtype.kind == "f" else x
            for x in arrays
        ]
    return evaluate(graph.nodes[-1], wide)[0]


def in_numpy(op, *inputs, **attrs):
    return _evaluated(graph_of(op, *inputs, **attrs)[0], inputs)


def in_float64(op, *inputs, **attrs):
    return _evaluated(graph_of(op, *inputs, **attrs)[0], inputs, widen=True)


def natively(op, *inputs, threads=1, **attrs):
    graph, arrays = graph_of(op, *inputs, **attrs)
    return qnn.Model(graph, strict=True, threads=threads)(*arrays)


def like_portable(op, *inputs, **attrs):
    """Return the result, after checking that plain C on one thread gives the same bytes."""
    found = natively(op, *inputs, **attrs)
    active, settings.active = settings.active, settings.PORTABLE
    try:
        assert_same_bytes(found, natively(op, *inputs, **attrs | {"threads": 1}))
    finally:
        settings.active = active
    return found


def assert_same_bytes(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    bits = f"u{found.itemsize}"
    np.testing.assert_array_equal(found.view(bits), expected.view(bits))


def resizer(size, fit, channels=3, **options):
    """A model that returns the pixels that it is given."""
    info = TensorInfo("x", ("n", *size, channels), np.dtype(np.uint8))
    return qnn.Model(Graph([info], [info])).with_pixel_input(fit=fit, layout="nhwc", **options)
