"""Operations along axes: near float64, and the same bytes in any layout, batch and team."""

import itertools
import tracemalloc

import numpy as np
import pytest

import qnn
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.operations import evaluate
from tests.support.single_nodes import (
    Fed,
    assert_same_bytes,
    graph_of,
    in_float64,
    in_numpy,
    like_portable,
    natively,
)

F = np.float32
SHAPE = (3, 12, 25, 43)
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, F)


def stored_as(x, order):
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


CASES = [
    *(
        (f"Reduce{kind}", [np.array(axes)], {"keepdims": len(axes) % 2})
        for kind in ("Sum", "Mean", "Max", "Min", "L1", "L2", "SumSquare", "LogSumExp")
        for axes in ([1], [3, 2], [-1, 1, 2])
    ),
    ("ReduceSum", [np.array([1, 3])], {}),
    ("GlobalAveragePool", [], {}),
    ("GlobalMaxPool", [], {}),
    *((op, [], {"axis": axis}) for op in ("Softmax", "LogSoftmax") for axis in (1, 2, -1)),
    *(("LpNormalization", [], {"axis": 1, "p": p}) for p in (1, 2)),
    ("LayerNormalization", [normal(43), normal(43)], {}),
    ("LayerNormalization", [normal(43)], {"axis": 2, "epsilon": 0.1}),
    ("RMSNormalization", [normal(25, 43)], {"axis": -2}),
    ("GroupNormalization", [normal(12), normal(12)], {"num_groups": 3}),
    ("InstanceNormalization", [normal(12), normal(12)], {}),
    ("BatchNormalization", [normal(12), normal(12), normal(12), np.exp(normal(12))], {}),
    *(("LRN", [], {"size": size, "alpha": 0.3}) for size in (4, 5)),
    *(("CumSum", [np.array(2)], {"exclusive": n % 2, "reverse": n // 2}) for n in range(4)),
]


@pytest.mark.parametrize(("op", "constants", "attrs"), CASES)
def test_no_layout_batch_or_team_changes_a_byte(isa, threaded, op, constants, attrs):
    x = normal(*SHAPE) + 1
    found, exact = (
        like_portable(op, Fed(x), *constants, **attrs),
        in_float64(op, Fed(x), *constants, **attrs),
    )
    assert np.abs(found - exact).max() <= 1e-6 * np.abs(exact).max()
    for threads, order in enumerate([(0, 2, 3, 1), (3, 2, 1, 0), (0, 1, 2, 3)], 2):
        moved = natively(op, Fed(stored_as(x, order)), *constants, threads=threads, **attrs)
        assert_same_bytes(moved, found)
    assert_same_bytes(natively(op, Fed(x[1:2]), *constants, **attrs), found[1:2])


@pytest.mark.parametrize(("op", "constants", "attrs"), CASES[1::2])
def test_nan_infinities_and_subnormals(isa, op, constants, attrs):
    x = normal(6, *SHAPE[1:])
    x[0, 3, 4, 5], x[1, 11, 24, 42], x[2, 0, 0, 0] = -np.nan, np.inf, -np.inf
    x[3, 2, 2, 1:3] = np.inf, -np.inf
    x[4], x[5] = x[4] * F(1e-40), -0.0
    found = like_portable(op, Fed(x), *constants, **attrs)
    assert_same_bytes(natively(op, Fed(stored_as(x, (0, 2, 3, 1))), *constants, **attrs), found)
    np.testing.assert_allclose(found, in_numpy(op, Fed(x), *constants, **attrs), 1e-4, 1e-4)
    assert (found[np.isnan(found)].view(np.uint32) == 0x7FC00000).all()


def test_a_sum_follows_the_documented_order(isa):
    x = normal(1500)
    total = F(0)
    for section in np.pad(x, (0, 36)).reshape(3, 32, 16):
        lanes = sum(section, np.zeros(16, F))
        for half in (8, 4, 2, 1):
            lanes = lanes[:half] + lanes[half:]
        total += lanes[0]
    assert natively("ReduceSum", Fed(x)).item() == total


def test_a_long_sum_of_equal_terms_stays_accurate():
    x = Fed(np.full(1 << 20, 0.1, F))
    assert natively("ReduceMean", x).item() == pytest.approx(0.1, 3e-5)


def test_masked_padding_does_not_change_a_softmax(isa):
    for length in (1, 2, 15, 16, 17, 100, 513):
        x = normal(3, length)
        padded = np.pad(x, [(0, 0), (0, 40)], constant_values=np.finfo(F).min)
        found = natively("Softmax", Fed(padded))
        assert_same_bytes(found[:, :length], natively("Softmax", Fed(x)))
        assert not found[:, length:].any()


def test_log_softmax_keeps_the_digits_of_a_near_certainty():
    x = Fed(F([[30, 0, 1]]))
    np.testing.assert_allclose(natively("LogSoftmax", x), in_float64("LogSoftmax", x), 1e-6)


@pytest.mark.parametrize("dtype", [F, np.float16, np.int32, np.int64])
@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_the_index_of_an_extreme_with_ties_and_nan(isa, op, dtype):
    x = rng.integers(-9, 9, (5, 7, 37)).astype(dtype)
    if x.dtype.kind == "f":
        x[0, 3, 20], x[0, 3, 36], x[1], x[2] = np.nan, np.nan, -np.inf, np.inf
    for axis in (0, 1, -1):
        attrs = {"axis": axis, "keepdims": axis % 2, "select_last_index": int(axis < 0)}
        assert_same_bytes(natively(op, Fed(x), **attrs), in_numpy(op, Fed(x), **attrs))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_reductions_and_running_sums_of_integers(dtype):
    x = Fed(rng.integers(0, 99, (3, 4, 5)).astype(dtype))
    for op in ("ReduceSum", "ReduceMax", "ReduceMin", "CumSum"):
        assert_same_bytes(natively(op, x, np.array([1])), in_numpy(op, x, np.array([1])))


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax"])
def test_reducing_nothing(op):
    x, axes = Fed(normal(3, 0, 2)), np.array([1])
    np.testing.assert_array_equal(natively(op, x, axes), in_numpy(op, x, axes), strict=True)


@pytest.mark.parametrize("dtype", [F, np.float16, np.int8, np.int64, np.bool_, np.float64])
def test_copies_of_any_type(threaded, dtype):
    x = (9 * normal(2, 5, 6, 7)).astype(dtype)
    indices = Fed(rng.integers(-5, 5, (2, 3)))
    for layout in (Fed(x), Fed(stored_as(x, (0, 2, 3, 1)))):
        for op, inputs, attrs in [
            *(("Gather", (layout, indices), {"axis": axis}) for axis in (1, -1)),
            ("Gather", (layout, np.array(-1)), {"axis": 2}),
            ("Gather", (x[0], Fed(np.array([4, 0], np.int32))), {}),
            ("GatherElements", (layout, Fed(rng.integers(-6, 6, (2, 4, 9, 7)))), {"axis": 2}),
            ("Concat", (layout, x[:, :2], layout), {"axis": 1}),
            ("Tile", (layout, np.array([1, 3, 1, 2])), {}),
            ("Pad", (layout, np.array([0, 1, 2, -1, 1, 0, 3, 2])), {}),
            ("Pad", (layout, np.array([0, 1, 2, 0, 1, 0, 3, 2]), dtype(3)), {}),
            ("Pad", (layout, np.array([0, 0, 2, 1, 0, 0, 3, 2])), {"mode": "reflect"}),
        ]:
            found = natively(op, *inputs, threads=3, **attrs)
            assert_same_bytes(found, in_numpy(op, *inputs, **attrs))


@pytest.mark.parametrize("index", [5, -6, 2**62])
def test_an_index_out_of_range_is_an_error(index):
    model = qnn.Model(graph_of("Gather", normal(5, 3), Fed(np.array([0, 1])))[0], strict=True)
    with pytest.raises(qnn.ModelError, match="out of range for axis 0, which has 5 elements"):
        model(np.array([0, index]))


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_an_embedding_dequantizes_only_the_rows_that_it_reads(axis, dtype):
    table, ids = rng.integers(0, 256, (3000, 40)).astype(dtype), rng.integers(0, 3000, (2, 9))
    shape = () if axis is None else table.shape[axis]
    scale, zero_point = (
        np.exp(rng.standard_normal(shape)).astype(F),
        rng.integers(0, 99, shape).astype(dtype),
    )
    graph = Graph(
        [TensorInfo("ids", (None, None), ids.dtype)], [TensorInfo("y", None, np.dtype(F))]
    )
    real = graph.add("DequantizeLinear", table, scale, zero_point, axis=axis or 0)
    graph.add("Gather", real, "ids", output="y")
    model = qnn.Model(graph, strict=True)
    tracemalloc.start()
    found = model(ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3 * table.size
    assert_same_bytes(
        found, in_numpy("DequantizeLinear", table, scale, zero_point, axis=axis or 0)[ids]
    )


@pytest.mark.parametrize("dtype", [F, np.float16, np.int8, np.int32])
def test_top_k_with_ties_and_nan(threaded, dtype):
    x = rng.integers(-9, 9, (4, 30, 70)).astype(dtype)
    if x.dtype.kind == "f":
        x[0, ::3, ::5], x[1, 2], x[2, :, 4], x[3] = np.nan, -np.inf, np.inf, x[3] * 0
    for axis, k, largest in [(-1, 5, 1), (1, 30, 1), (2, 70, 0), (1, 1, 0), (0, 0, 1)]:
        graph = Graph([TensorInfo("x", (None,) * 3, x.dtype)])
        graph.outputs += [TensorInfo("y", None, x.dtype), TensorInfo("at", None, np.dtype(int))]
        attrs, count = {"axis": axis, "largest": largest}, np.array([k])
        graph.nodes.append(Node("TopK", ("x", graph.constant(count)), ("y", "at"), attrs))
        found = qnn.Model(graph, strict=True, threads=3)(x)
        for ours, theirs in zip(found, evaluate(graph.nodes[0], [x, count]), strict=True):
            assert_same_bytes(ours, theirs)


def places(*axes):
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1)


@pytest.mark.parametrize("dtype", [F, np.int8, np.int64])
@pytest.mark.parametrize(
    "indices",
    [
        places([1], [0, 2, 4]),
        places([1, 0], [-1, -2], range(6), [3]),
        places([0, 1], [0, 1, 3]),
        places([1, 1], [2]),
        np.array([1, 4, -2]),
        np.array([[-1], [0]], np.int32),
        np.zeros((0, 2), int),
    ],
)
def test_places_of_several_axes(threaded, dtype, indices):
    x = (9 * normal(2, 5, 6, 7)).astype(dtype)
    updates = (9 * normal(*indices.shape[:-1], *x.shape[indices.shape[-1] :])).astype(dtype)
    for layout, given in itertools.product((x, stored_as(x, (0, 2, 3, 1))), (Fed, np.array)):
        inputs = Fed(layout, x.shape), given(indices)
        assert_same_bytes(natively("GatherND", *inputs), in_numpy("GatherND", *inputs))
        for reduction in ("none", "add")[: 1 + (dtype is F)]:
            call = ("ScatterND", *inputs, Fed(np.asarray(updates)))
            found = natively(*call, threads=3, reduction=reduction)
            assert_same_bytes(found, in_numpy(*call, reduction=reduction))


def test_other_selections(threaded):
    x, indices = Fed(normal(4, 5, 6)), Fed(rng.integers(-5, 5, (3, 90, 6)))
    updates = Fed(stored_as(normal(3, 90, 6), (2, 1, 0)))
    for op, inputs, attrs in [
        ("ScatterElements", (x, indices, updates), {"axis": 1}),
        ("ScatterElements", (x, indices, updates), {"axis": -2, "reduction": "add"}),
        ("GatherND", (x, Fed(rng.integers(-5, 5, (4, 3, 2)))), {"batch_dims": 1}),
        ("GatherND", (x, Fed(rng.integers(-5, 5, (4, 5, 1)))), {"batch_dims": 2}),
        ("Trilu", (x,), {}),
        ("Trilu", (Fed(x.array > 0), np.array(-1)), {"upper": 0}),
        ("OneHot", (indices, np.array(4), F([0.5, 2])), {"axis": 1}),
    ]:
        found = natively(op, *inputs, threads=3, **attrs)
        assert_same_bytes(found, in_numpy(op, *inputs, **attrs))


@pytest.mark.parametrize("op", ["GatherND", "ScatterND"])
def test_each_axis_of_a_place_is_checked(op):
    updates = [normal(1)] * (op == "ScatterND")
    model = qnn.Model(graph_of(op, normal(5, 3), Fed(np.array([[0, 1]])), *updates)[0], strict=True)
    with pytest.raises(qnn.ModelError, match="out of range for axis 1, which has 3 elements"):
        model(np.array([[0, 3]]))


@pytest.mark.parametrize(
    ("op", "parts", "constants", "attrs"),
    [
        ("DFT", 1, [None, np.array(1)], {"onesided": 1}),
        ("DFT", 2, [np.array(32), np.array(1)], {}),
        ("DFT", 2, [None, np.array(1)], {"inverse": 1, "onesided": 1}),
        ("STFT", 1, [np.array(5), np.hanning(16).astype(F)], {}),
        ("STFT", 2, [np.array(20), None, np.array(12)], {"onesided": 0}),
    ],
)
def test_fourier_transforms(isa, op, parts, constants, attrs):
    x = Fed(normal(3, 50, parts), (None, 50, parts))
    found, exact = like_portable(op, x, *constants, **attrs), in_float64(op, x, *constants, **attrs)
    assert found.shape == exact.shape
    assert np.abs(found - exact).max() <= 1e-6 * np.abs(exact).max()


def test_a_step_after_the_index_of_a_quantized_maximum_runs():
    x = rng.integers(0, 256, (5, 40), np.uint8)
    graph = Graph([TensorInfo("x", x.shape, x.dtype)], [TensorInfo("y", None, np.dtype(int))])
    graph.add("Add", graph.add("ArgMax", "x", axis=1), np.array(7), output="y")
    assert qnn.Model(graph, strict=True)(x).ravel().tolist() == (x.argmax(1) + 7).tolist()


def along(x, axis, *shape):
    """Return indices into an axis; there are none into an empty one."""
    size = x.shape[axis]
    return rng.integers(-size, max(size, 1), [n * bool(size) for n in shape])


CHANGING = [
    *((op, lambda x: [x], {"axis": a}) for op in ("Softmax", "LogSoftmax") for a in (0, -1)),
    *((f"Reduce{kind}", lambda x: [x, [0, 2]], {}) for kind in ("Mean", "Max", "L2")),
    ("ReduceSum", lambda x: [x, [1]], {"keepdims": 0}),
    ("CumSum", lambda x: [x, 1], {"exclusive": 1, "reverse": 1}),
    ("LayerNormalization", lambda x: [x, normal(x.shape[2]), normal(x.shape[2])], {}),
    ("RMSNormalization", lambda x: [x, normal(*x.shape[1:])], {"axis": 1}),
    ("LRN", lambda x: [x], {"size": 3, "alpha": 0.5}),
    ("Mul", lambda x: [x, normal(x.shape[1], 1)], {}),
    ("Where", lambda x: [normal(x.shape[0], 1, x.shape[2]) > 0, x, normal(x.shape[2])], {}),
    ("Concat", lambda x: [x, normal(x.shape[0], rng.integers(4), x.shape[2])], {"axis": 1}),
    ("Pad", lambda x: [x, [0, 2, 1, 1, 0, 3]], {}),
    ("Tile", lambda x: [x, [2, 1, 3]], {}),
    ("Trilu", lambda x: [x, 1], {}),
    ("Gather", lambda x: [x, along(x, 1, rng.integers(4), 2)], {"axis": 1}),
    ("GatherElements", lambda x: [x, along(x, 1, *x.shape)], {"axis": 1}),
    ("ScatterElements", lambda x: [x, at := along(x, 1, *x.shape), normal(*at.shape)], {"axis": 1}),
    ("GatherND", lambda x: [x, np.stack([along(x, 0, 3), along(x, 0, 3) * 0], -1)[: x.size]], {}),
    ("ScatterND", lambda x: [x, at := along(x, 0, 2)[:, None], normal(len(at), *x.shape[1:])], {}),
]


@pytest.mark.parametrize(("op", "operands", "attrs"), CHANGING)
def test_one_model_meets_many_shapes(op, operands, attrs):
    model = None
    for shape in [(3, 4, 5), *rng.choice([0, 1, 1, 2, 3, 5, 17, 17, 40], (30, 3))]:
        x = stored_as(normal(*shape), rng.permutation(3)) if rng.random() < 0.3 else normal(*shape)
        inputs = [Fed(each) if isinstance(each, np.ndarray) else each for each in operands(x)]
        graph, arrays = graph_of(op, *inputs, **attrs)
        model = model or qnn.Model(graph, strict=True)
        expected = in_numpy(op, *inputs, **attrs)
        np.testing.assert_allclose(model(*arrays), expected, 1e-4, 1e-4, strict=True)
