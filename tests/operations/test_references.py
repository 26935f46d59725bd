"""The NumPy operations, in the corners that ONNX's node tests leave out."""

import itertools
import tracemalloc
import weakref

import numpy as np
import pytest

from qnn.errors import ModelError
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.operations import ELEMENTWISE, MOVEMENT, OPERATIONS, convolution, evaluate
from tests.support.arrays import bytes_, floats
from tests.support.onnx_models import assert_like_onnxruntime, one_node


def run(op, *inputs, **attrs):
    arrays = [np.array(x) if isinstance(x, list | int) else x for x in inputs]
    return evaluate(Node(op, (), ("y",), attrs, "node"), arrays)[0]


def random_window(seed):
    """Return spatial sizes, a kernel that fits them, and window attributes."""
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3
    kernel, dilations, strides = (rng.integers(1, top, rank) for top in (4, 3, 4))
    sizes = (kernel - 1) * dilations + rng.integers(1, 6, rank)
    pads = rng.integers(0, np.tile(kernel, 2))
    attrs = {"dilations": dilations.tolist(), "strides": strides.tolist(), "pads": pads.tolist()}
    if seed % 5 == 0:
        attrs = {"strides": np.minimum(strides, kernel).tolist()}
        attrs["auto_pad"] = ("SAME_UPPER", "SAME_LOWER", "VALID")[seed // 15 % 3]
    return sizes.tolist(), kernel.tolist(), attrs


@pytest.mark.parametrize("seed", range(48))
def test_convolutions(seed, monkeypatch):
    monkeypatch.setattr(convolution, "_BLOCK_ELEMENTS", (64, 1 << 21)[seed // 24])
    sizes, kernel, attrs = random_window(seed)
    group, depth, width = ((1, 3, 4), (2, 2, 3), (5, 1, 1), (3, 1, 2))[seed % 4]
    x, bias = floats(2, group * depth, *sizes), floats(group * width)
    weight = floats(group * width, depth, *kernel)
    assert_like_onnxruntime(*one_node("Conv", x, weight, bias, group=group, **attrs))
    weight = floats(group * depth, width, *kernel)
    if "pads" in attrs:
        attrs["output_padding"] = [stride - 1 for stride in attrs["strides"]]
    assert_like_onnxruntime(*one_node("ConvTranspose", x, weight, bias, group=group, **attrs))


@pytest.mark.parametrize("seed", range(48))
def test_pools(seed):
    sizes, kernel, attrs = random_window(seed)
    attrs |= {"kernel_shape": kernel, "ceil_mode": seed % 2 if "pads" in attrs else 0}
    x = floats(2, 3, *sizes) - 3
    assert_like_onnxruntime(*one_node("MaxPool", x, outputs=("y", "indices"), **attrs))
    if seed // 2 % 2:  # Release 1.23, the last for Python 3.10, counts some edges otherwise.
        pytest.importorskip("onnxruntime", minversion="1.24")
    assert_like_onnxruntime(*one_node("AveragePool", x, count_include_pad=seed // 2 % 2, **attrs))


@pytest.mark.parametrize(
    ("op", "row", "attrs", "expected"),
    [
        ("AveragePool", [10, 20], {"kernel_shape": (4,), "strides": (4,)}, [15]),
        ("AveragePool", [3] * 300, {"kernel_shape": (299,), "strides": (1,)}, [3, 3]),
        ("MaxPool", [1, 2, 3, 4], {"kernel_shape": (1,), "strides": (2,)}, [1, 3]),
        (
            "AveragePool",
            [12] * 4,
            {"kernel_shape": (3,), "strides": (2,), "pads": (1, 1), "count_include_pad": 1},
            [8, 12, 6],
        ),
    ],
)
def test_pools_in_ceil_mode(op, row, attrs, expected):
    assert run(op, np.float32([[row]]), ceil_mode=1, **attrs).ravel().tolist() == expected


def test_adaptive_windows_overlap():
    y = run("AdaptiveAveragePool", np.float32([[[0, 3, 6, 9, 12]]]), output_size=(3,))
    assert y.ravel().tolist() == [1.5, 6, 10.5]


def test_empty_batch():
    x = floats(0, 4, 8, 8)
    assert run("Conv", x, floats(6, 2, 3, 3), group=2).shape == (0, 6, 6, 6)
    assert run("Conv", x, floats(4, 1, 3, 3), group=4).shape == (0, 4, 6, 6)
    assert run("ConvTranspose", x, floats(4, 2, 2, 2), strides=(2, 2)).shape == (0, 2, 16, 16)
    assert run("MaxPool", x, kernel_shape=(2, 2)).shape == (0, 4, 7, 7)
    assert run("Linear", x, floats(3, 8)).shape == (0, 4, 8, 3)


def test_convolution_does_not_gather_all_patches_at_once():
    x, weight = floats(1, 16, 200, 200), floats(1, 16, 7, 7)
    tracemalloc.start()
    run("Conv", x, weight)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 49 * x.nbytes / 5


@pytest.mark.parametrize("transform", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize("mode", ["floor", "round_prefer_ceil", "linear", "cubic"])
def test_resize(mode, transform):
    attrs = {"mode": mode} if mode in ("linear", "cubic") else {"nearest_mode": mode}
    attrs["coordinate_transformation_mode"] = transform
    x = floats(1, 2, 9, 10)
    for target in ([np.float32([1, 1, 1 / 3, 0.7])], [None, np.array([1, 2, 18, 25])]):
        assert_like_onnxruntime(*one_node("Resize", x, None, *target, **attrs))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attrs"),
    [
        ("RNN", 1, {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
        ("GRU", 3, {"clip": 1.5}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {"clip": 1.5}),
        ("LSTM", 4, {"input_forget": 1}),
    ],
)
def test_recurrent_layers(op, gates, attrs, direction):
    sides, hidden = 1 + (direction == "bidirectional"), 4
    attrs = {
        key: value * sides if isinstance(value, list) else value for key, value in attrs.items()
    }
    inputs = [floats(sides, gates * hidden, 3), floats(sides, gates * hidden, hidden)]
    inputs += [floats(sides, 2 * gates * hidden), np.int32([5, 3]), floats(sides, 2, hidden)]
    if op == "LSTM":
        inputs += [floats(sides, 2, hidden, seed=1), floats(sides, 3 * hidden)]
    outputs = ("y", "h", "c")[: 2 + (op == "LSTM")]
    attrs |= {"hidden_size": hidden, "direction": direction}
    assert_like_onnxruntime(*one_node(op, floats(5, 2, 3), *inputs, outputs=outputs, **attrs))


def test_quantize_rounds_to_even_and_saturates():
    x = np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 1e10, np.inf, -np.inf, np.nan])
    y = run("QuantizeLinear", x, np.float32(1), np.uint8(11))
    assert y.tolist() == [11, 13, 13, 11, 9, 255, 255, 0, 11]
    assert run("QuantizeLinear", np.float32([1e10]), np.float32(1), np.int32(0)) == 2**31 - 1


def test_integer_products_are_exact():
    a, b = bytes_(3, 5000), bytes_(5000, 2, dtype=np.int8)
    y = run("MatMulInteger", a, b, np.uint8(3), np.int8([-128, 127]))
    np.testing.assert_array_equal(y, (a.astype(int) - 3) @ (b.astype(int) - [-128, 127]))


def test_elementwise_operations_keep_float64():
    x = np.array([0.25, 0.5])
    for op in ELEMENTWISE - {"BitwiseNot"}:
        code = OPERATIONS[op].reference.__code__
        if code.co_argcount == 1:
            assert run(op, x).dtype in (np.float64, bool), op


class View:
    """Offers only what the planner's views do."""

    def __init__(self, array):
        self.array, self.shape, self.ndim = array, array.shape, array.ndim

    def reshape(self, shape):
        assert min(shape) >= 0
        return View(self.array.reshape(shape))

    def transpose(self, order):
        return View(self.array.transpose(order))

    def __getitem__(self, index):
        assert [type(item) for item in index] == [slice] * self.ndim
        return View(self.array[index])


def test_movement_needs_no_array():
    cases = {
        "DepthToSpace": ([], {"blocksize": 2}),
        "Flatten": ([], {"axis": -1}),
        "Identity": ([], {}),
        "Reshape": ([[0, -1]], {}),
        "Slice": ([[-1], [-99], [2], [-2]], {}),
        "SpaceToDepth": ([], {"blocksize": 2}),
        "Split": ([[1, 3]], {"axis": 1}),
        "Squeeze": ([], {}),
        "Transpose": ([], {}),
        "Unsqueeze": ([[-1, 0]], {}),
    }
    assert cases.keys() == MOVEMENT - {"Expand"}
    x = floats(1, 4, 6, 2)
    for op, (arguments, attrs) in cases.items():
        moved = run(op, View(x), *arguments, **attrs)
        np.testing.assert_array_equal(moved.array, run(op, x, *arguments, **attrs))


HUGE = 1 << 40
IMAGE = floats(1, 1, 2, 2)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Add", [np.broadcast_to(0, (1 << 20, 1)), np.broadcast_to(0, 1 << 20)], {}),
        ("ConstantOfShape", [[HUGE]], {}),
        ("Conv", [IMAGE, IMAGE], {"pads": (HUGE,) * 4, "strides": (HUGE,) * 2}),
        ("ConvTranspose", [IMAGE, IMAGE], {"strides": (HUGE, 1)}),
        ("DFT", [IMAGE, HUGE], {}),
        ("Expand", [IMAGE, [HUGE, 1, 1, 1]], {}),
        ("HannWindow", [HUGE], {}),
        ("OneHot", [[0], HUGE, [0, 1]], {}),
        ("Pad", [IMAGE, [HUGE] + [0] * 7], {}),
        ("Range", [0, HUGE, 1], {}),
        ("Resize", [IMAGE, None, np.float32([1, 1, 1e6, 1e6])], {}),
        ("Tile", [IMAGE, [1, 1, 1, HUGE]], {}),
    ],
)
def test_huge_results_are_refused_before_allocation(op, inputs, attrs):
    with pytest.raises(ModelError, match=f"{op} node 'node'.*the limit is"):
        run(op, *inputs, **attrs)


def test_an_error_names_node_shapes_and_cause():
    with pytest.raises(ModelError, match=r"Conv node 'node'.*\(1, 4, 5, 5\).*4 channels.*takes 3"):
        run("Conv", floats(1, 4, 5, 5), floats(2, 3, 1, 1))


def test_interpreter_frees_dead_tensors():
    graph = Graph([TensorInfo("x", None, np.dtype(np.float32))])
    names = list(itertools.accumulate(range(5), lambda x, _: graph.add("Neg", x), initial="x"))
    graph.outputs.append(TensorInfo(names[-1], None, np.dtype(np.float32)))
    seen, alive = [], []

    def observe(node, inputs, outputs):
        seen.append(weakref.ref(outputs[0]))
        alive.append(sum(reference() is not None for reference in seen))

    assert run_graph(graph, {"x": np.float32([2])}, observe)[names[-1]] == -2
    assert alive == [1, 2, 2, 2, 2]
