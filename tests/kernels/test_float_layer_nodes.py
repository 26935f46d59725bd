"""Float layers in models: they run natively, and give what their references do."""

from dataclasses import replace

import numpy as np
import pytest

import qnn
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, TensorInfo
from qnn.runtime import settings
from tests.support.arrays import floats
from tests.support.float_graphs import weights


def graph_of(build, *arrays, fixed=False):
    names = [f"x{index}" for index in range(len(arrays))]
    inputs = zip(names, arrays, strict=True)
    graph = Graph(
        [TensorInfo(name, x.shape if fixed else (None,) * x.ndim, x.dtype) for name, x in inputs]
    )
    graph.outputs = [TensorInfo(build(graph.add, *names), None, arrays[0].dtype)]
    return graph


def check(build, *arrays, tolerance=1e-5, fixed=False):
    """Return the kernels that the model runs."""
    graph = graph_of(build, *arrays, fixed=fixed)
    model = qnn.Model(graph, strict=True)
    y = model(*arrays)
    values = run_graph(graph, {info.name: x for info, x in zip(graph.inputs, arrays, strict=True)})
    np.testing.assert_allclose(y, values[graph.outputs[0].name], tolerance, tolerance, strict=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(settings, "active", settings.PORTABLE)
        assert qnn.Model(graph)(*arrays).tobytes() == y.tobytes()
    return [row.kernel for row in model.profile(*arrays)]


def channels_last(*shape):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(floats(*shape), 1, -1)), -1, 1)


TRANSPOSED = [
    ((2, 6, 9), (6, 5, 16), {"strides": (8,), "pads": (4, 4)}),
    ((1, 6, 9), (6, 1, 4), {"strides": (2,), "pads": (3, 0), "output_padding": (1,)}),
    ((2, 9, 4, 5), (9, 3, 2, 6), {"strides": (2, 2), "pads": (0, 1, 1, 2)}),
    ((2, 9, 4, 5), (9, 20, 3, 3), {"strides": (2, 2), "auto_pad": "SAME_UPPER"}),
    ((1, 9, 4, 5), (9, 20, 3, 3), {}),
    ((1, 4, 4, 5), (4, 3, 1, 2), {"strides": (3, 2), "dilations": (1, 2), "group": 2}),
    ((2, 5, 4, 5), (5, 1, 4, 4), {"strides": (2, 2), "pads": (1, 1, 1, 1), "group": 5}),
    ((1, 3, 2, 3, 4), (3, 2, 2, 2, 4), {"strides": (2, 1, 2), "output_shape": (5, 3, 9)}),
]


@pytest.mark.parametrize(("shape", "weight", "attrs"), TRANSPOSED)
def test_transposed_convolution(isa, shape, weight, attrs):
    constants = weights(*weight), floats(weight[1] * attrs.get("group", 1))
    check(lambda add, x: add("Relu", add("ConvTranspose", x, *constants, **attrs)), floats(*shape))


def test_an_infinite_input_reaches_no_output_of_a_transposed_layer_without_a_tap():
    x = np.full((1, 2, 3), np.inf, np.float32)
    check(lambda add, x: add("ConvTranspose", x, np.ones((2, 1, 1), np.float32), strides=(2,)), x)


def normalized(add, x, variance=1.5):
    statistics = floats(7), floats(7, seed=1), floats(7, seed=2), np.full(7, variance, np.float32)
    return add("BatchNormalization", add("Conv", x, weights(7, 4, 1, 1)), *statistics)


def test_arithmetic_by_channel_and_a_clamp_become_part_of_the_layer():
    def build(add, x):
        y = add("Sub", floats(7, 1, 1), add("Mul", normalized(add, x), np.float32(-2)))
        return add("Clip", add("Div", y, np.float32([3])), np.float32(-1), np.float32(1))

    (kernel,) = (each for each in check(build, channels_last(1, 4, 1, 1)) if "copy" not in each)
    assert kernel.startswith("gemm_f32") and "+" not in kernel


@pytest.mark.parametrize(
    "follow",
    [
        lambda add, y: add("Mul", y, floats(7)),
        lambda add, y: add("Add", y, floats(1, 1, 7, 1, 1)),
        lambda add, y: add("Div", floats(7, 1, 1), y),
        lambda add, y: add("Mul", y, y),
        lambda add, y: add("Add", add("Mul", y, np.float32(2)), y),
        lambda add, y: add("Mul", add("Relu", y), np.float32(-1)),
    ],
)
def test_other_arithmetic_stays_apart(follow):
    check(lambda add, x: follow(add, normalized(add, x)), floats(1, 4, 7, 7), tolerance=1e-3)


def residual(add, x, shortcut, outputs, activation):
    if missing := outputs - 24:
        shortcut = add("Pad", shortcut, np.array([0, 0, 0, 0, 0, missing, 0, 0]))
    y = add("Conv", x, weights(outputs, 5, 3, 3), floats(outputs), pads=(1,) * 4, name="layer")
    z = add("Add", shortcut, y, name="sum")
    slopes = [floats(outputs, 1, 1)] * (activation == "PRelu")
    return add(activation, z, *slopes)


@pytest.mark.parametrize("activation", ["Relu", "PRelu", "LeakyRelu"])
@pytest.mark.parametrize("outputs", [24, 28, 150])
@pytest.mark.parametrize("shortcut", [(2, 24, 9, 7), (1, 24, 1, 7)])
def test_a_sum_and_slopes_in_the_tile_change_no_byte(isa, threaded, activation, outputs, shortcut):
    arrays = channels_last(2, 5, 9, 7), channels_last(*shortcut)
    arrays[1][0, :4, 0, 0] = -np.nan, np.inf, -np.inf, 1e-40
    graph = graph_of(lambda add, *inputs: residual(add, *inputs, outputs, activation), *arrays)
    graph.inputs = [
        replace(x, shape=(None, n, None, None)) for x, n in zip(graph.inputs, (5, 24), strict=True)
    ]
    model = qnn.Model(graph, threads=3)
    (kernel,) = (row.kernel for row in model.profile(*arrays) if "gemm" in row.kernel)
    assert "+" not in kernel or shortcut[0] == 1
    kept = [node.output for node in graph.nodes if node.op in ("Conv", "Add")]
    graph.outputs += [TensorInfo(name, None, np.dtype(np.float32)) for name in kept]
    assert model(*arrays).tobytes() == qnn.Model(graph)(*arrays)[0].tobytes()


def test_a_tail_is_found_between_the_transposes_of_a_channels_last_model():
    def build(add, x):
        planes = add("Transpose", x, perm=(0, 3, 1, 2))
        y = add("Conv", planes, weights(6, 4, 1, 1))
        wide = add("Pad", planes, np.array([0, 0, 0, 0, 0, 2, 0, 0]))
        y, wide = (add("Transpose", each, perm=(0, 2, 3, 1)) for each in (y, wide))
        return add("Relu", add("PRelu", add("Add", wide, add("Mul", y, floats(6))), floats(6)))

    (kernel,) = (each for each in check(build, floats(2, 3, 5, 4), fixed=True) if each != "copy")
    assert "+" not in kernel


def test_a_sum_of_two_layers_is_the_tail_of_the_second():
    def build(add, x):
        return add("Add", *(add("Linear", x, weights(7, 4, seed=seed)) for seed in (0, 1)))

    assert not any("add" in kernel for kernel in check(build, floats(2, 3, 4), fixed=True))


@pytest.mark.parametrize("seed", range(40))
def test_any_tangle_of_layers_sums_pads_and_transposes(seed):
    rng = np.random.default_rng(seed)

    def build(add, x):
        made = [(x, 3)]  # channels-last tensors, and their channels

        def in_planes(op, y, *constants, **attrs):
            y = add(op, add("Transpose", y, perm=(0, 3, 1, 2)), *constants, **attrs)
            return add("Transpose", y, perm=(0, 2, 3, 1))

        def branch(outputs):
            y, channels = made[rng.integers(max(len(made) - 2, 0), len(made))]
            if (kind := rng.integers(4)) == 0 and channels <= outputs:
                return in_planes("Pad", y, np.array([0, 0, 0, 0, 0, outputs - channels, 0, 0]))
            size, own = (3 if kind == 1 else 1), rng.integers(1000)
            if kind == 2:
                return add("Linear", y, weights(outputs, channels, seed=own))
            weight = weights(outputs, channels, size, size, seed=own)
            return in_planes("Conv", y, weight, pads=(size // 2,) * 4)

        for outputs in rng.choice([3, 4, 9], 4).tolist():
            y = add("Add", *rng.permutation([branch(outputs), branch(outputs)]).tolist())
            op = str(rng.choice(["Identity", "Relu", "LeakyRelu", "PRelu"]))
            made.append((add(op, y, *[floats(outputs)] * (op == "PRelu")), outputs))
        return made[-1][0]

    check(build, floats(2, 3, 3, 3), tolerance=1e-4, fixed=True)


def test_a_factor_that_would_overflow_the_weight_stays_apart():
    weight, factor = weights(3, 4) * np.float32(1e30), np.float32(1e20)
    x = floats(2, 4) * np.float32(1e-30)
    check(lambda add, x: add("Mul", add("Linear", x, weight), factor), x)


@pytest.mark.parametrize("blocks", [{"axis": 0}, {"axis": 1, "block_size": 4}])
def test_a_quantized_weight_with_a_float_input(blocks):
    integers = (floats(5, 8) * 4).astype(np.int8)
    scale = np.abs(floats(5, 2) if len(blocks) > 1 else floats(5))

    def build(add, x):
        return add("Linear", x, add("DequantizeLinear", integers, scale, **blocks), floats(5))

    assert check(build, floats(3, 8))[0].startswith("gemm_f32")


def test_float16_computes_in_float32():
    weight, x = weights(6, 4, 3).astype(np.float16), floats(2, 4, 9).astype(np.float16)

    def build(add, x):
        return add("MaxPool", add("Conv", x, weight), kernel_shape=(2,))

    check(build, x, tolerance=1e-3)


@pytest.mark.parametrize("shapes", [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 1, 4, 5), (5,))])
def test_matmul_of_vectors(shapes):
    check(lambda add, a, b: add("MatMul", a, b), *(floats(*shape) for shape in shapes))


def test_products_with_a_constant_on_either_side_or_on_none():
    attrs = {"alpha": 0.5, "beta": 2.0, "transA": 1, "transB": 1}
    a, b, c = floats(5, 4), floats(3, 5), floats(4, 1)
    check(lambda add, *inputs: add("Gemm", *inputs, **attrs), a, b, c)
    check(lambda add, a, c: add("Gemm", a, b, c, **attrs), a, c)
    check(lambda add, a: add("MatMul", b, a), floats(2, 5, 70))
    check(lambda add, *inputs: add("Linear", *inputs), floats(2, 4, 5), b, floats(3))


@pytest.mark.parametrize(
    ("shape", "weight", "attrs"),
    [
        ((2, 6, 9), (4, 3, 3), {"group": 2, "dilations": (2,), "pads": (1, 2)}),
        ((1, 5, 8, 9), (5, 1, 4, 4), {"group": 5}),
        ((2, 3, 7, 6), (20, 3, 3, 2), {"strides": (2, 3), "auto_pad": "SAME_UPPER"}),
    ],
)
def test_a_convolution_whose_weight_is_an_input(shape, weight, attrs):
    arrays = floats(*shape), weights(*weight), floats(weight[0])
    check(lambda add, *inputs: add("Conv", *inputs, **attrs), *arrays)


POOLS = [
    ("MaxPool", {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 1, 1, 1)}),
    ("MaxPool", {"kernel_shape": (2,), "dilations": (2,), "strides": (3,), "ceil_mode": 1}),
    ("MaxPool", {"kernel_shape": (2, 3, 2), "auto_pad": "SAME_UPPER"}),
    ("MaxPool", {"kernel_shape": (5, 5), "pads": (2, 2, 2, 2)}),
    ("AveragePool", {"kernel_shape": (2, 2), "strides": (2, 2)}),
    ("AveragePool", {"kernel_shape": (3, 4), "pads": (1, 2, 0, 1), "count_include_pad": 1}),
    ("AveragePool", {"kernel_shape": (3, 2, 2), "pads": (1,) * 6, "dilations": (1, 2, 1)}),
    ("AdaptiveAveragePool", {"output_size": (3, 12)}),
]


def with_specials(x):
    x[0, 0].flat[[0, 10]], x[0, -1].flat[-1] = (-np.nan, np.inf), -np.inf
    x[1] *= np.float32(1e-40)
    return x


@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize(("op", "attrs"), POOLS)
def test_pool(isa, op, attrs, channels):
    rank = len(attrs.get("kernel_shape") or attrs["output_size"])
    x = with_specials(channels_last(3, channels, *(5, 7, 11)[-rank:]))
    check(lambda add, x: add(op, x, **attrs), x, tolerance=1e-6)


@pytest.mark.parametrize("channels", [1, 19])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(1, 1, 2, 2), (1, 1, 0.7, 1.6), (1, 2, 1), (1, 1, 2, 1.5, 3)])
def test_resize(isa, mode, scales, channels):
    x = channels_last(2, channels, *(3, 5, 6)[2 - len(scales) :])
    check(lambda add, x: add("Resize", x, "", np.float32(scales), mode=mode), x, tolerance=1e-6)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_steps_after_a_resize_may_work_in_place(isa, mode):
    def build(add, x, other):
        y = add("Resize", x, "", np.float32([1, 1, 3, 2]), mode=mode)
        return add("Relu", add("Add", y, other))

    check(build, channels_last(2, 19, 3, 4), channels_last(2, 19, 9, 8))


FILTERS = [
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    {"mode": "cubic", "antialias": 1, "coordinate_transformation_mode": "align_corners"},
    {"mode": "linear", "antialias": 1},
]


@pytest.mark.parametrize("attrs", FILTERS)
@pytest.mark.parametrize("x", [floats(2, 3, 9, 14), channels_last(1, 70, 9, 14)])
@pytest.mark.parametrize("scales", [(1, 1, 2, 1.5), (1, 1, 0.3, 0.6)])
def test_resize_by_a_filter(isa, attrs, x, scales):
    check(lambda add, x: add("Resize", x, "", np.float32(scales), **attrs), x, tolerance=2e-6)


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("padding_mode", ["zeros", "border"])
@pytest.mark.parametrize(("shape", "corners"), [((2, 19, 5, 7), 0), ((1, 1, 3, 1, 4), 1)])
def test_grid_sample(isa, mode, padding_mode, shape, corners):
    attrs = {"mode": mode, "padding_mode": padding_mode, "align_corners": corners}
    grid = floats(shape[0], *(4, 6, 2)[: len(shape) - 2], len(shape) - 2)
    check(lambda add, *inputs: add("GridSample", *inputs, **attrs), floats(*shape), grid)


def test_linear_resize_spreads_an_infinity_only_where_it_has_weight(isa):
    attrs = {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}
    x = np.float32([[[1e-40, np.inf, 2, -np.nan]]])
    graph = graph_of(lambda add, x: add("Resize", x, "", np.float32([1, 1, 2]), **attrs), x)
    expected = np.float32([1e-40, np.inf, np.inf, np.inf, 2, np.nan, np.nan, np.nan])
    assert qnn.Model(graph)(x).tobytes() == expected.tobytes()


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize(
    ("op", "gates", "functions"),
    [
        ("LSTM", 4, {}),
        ("LSTM", 4, {"activations": ("HardSigmoid", "Tanh", "Tanh") * 2}),
        ("GRU", 3, {}),
        ("GRU", 3, {"activations": ("HardSigmoid", "Relu") * 2, "activation_alpha": (0.3, 0.3)}),
        ("RNN", 1, {}),
        ("RNN", 1, {"activations": ("Relu", "Relu")}),
    ],
)
def test_recurrent_layer(op, gates, functions, layout):
    constants = weights(2, gates * 6, 4), weights(2, gates * 6, 6), "", ""
    attrs = {"direction": "bidirectional", "layout": layout, **functions}
    state = floats(2, 3, 6).swapaxes(0, layout)
    x = floats(5, 3, 4).swapaxes(0, layout)
    check(lambda add, x, state: add(op, x, *constants, state, **attrs), x, state)
