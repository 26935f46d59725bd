"""The lowering rules of the operators without weights, against the Graph's NumPy operations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qnn
from qnn import ops
from qnn.graph.interpreter import run_graph
from qnn.graph.ir import Graph, TensorInfo
from qnn.runtime import link
from tests.support.layers import VIEWS, assert_same, random_bytes, random_weight
from tests.support.operators import channel_counts, check_everywhere, every_isa, plain

pytestmark = pytest.mark.usefixtures("threaded")
both_dtypes = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


def ints(*values):
    return np.array(values, np.int64)


class Net:
    """A graph under construction, with a random array for each input."""

    def __init__(self, dtype=np.uint8):
        self.graph, self.feeds, self.dtype = Graph(), {}, np.dtype(dtype)
        self.add, self.rng = self.graph.add, np.random.default_rng(0)

    def feed(self, array):
        name = self.graph.fresh_name("x")
        self.graph.inputs.append(TensorInfo(name, array.shape, array.dtype))
        self.feeds[name] = array
        return name

    def _parameters(self, scale, zero_point):
        return np.float32(scale), self.dtype.type(zero_point + np.iinfo(self.dtype).min)

    def real(self, x, scale=0.05, zero_point=120):
        return self.add("DequantizeLinear", x, *self._parameters(scale, zero_point))

    def quantized(self, x, scale=0.07, zero_point=100):
        return self.add("QuantizeLinear", x, *self._parameters(scale, zero_point))

    def integers(self, *shape, view="contiguous"):
        return self.feed(VIEWS[view](random_bytes(self.rng, shape, self.dtype)))

    def input(self, *shape, scale=0.05, view="contiguous"):
        return self.real(self.integers(*shape, view=view), scale)

    def image(self, channels, height, width, scale=0.05):
        """Return (2, c, h, w) that is channels last in memory, as a convolution leaves it."""
        x = self.input(2, height, width, channels, scale=scale)
        return self.add("Transpose", x, perm=(0, 3, 1, 2))

    def check(self, *outputs, steps=0, rtol=0.0, falls_back=None):
        """Compare with NumPy, and require the same bytes of every instruction set."""
        self.graph.outputs = [TensorInfo(name, None, np.dtype(np.float32)) for name in outputs]
        expected = run_graph(self.graph, self.feeds)
        self.graph.outputs = [TensorInfo(name, None, y.dtype) for name, y in expected.items()]
        results = []
        for index, _ in enumerate(every_isa()):
            model = qnn.Model(self.graph, threads=index % 3 + 1)
            results.append(model.run(self.feeds))
        reasons = list(model.fallbacks.values())
        assert (falls_back in reasons[0]) if falls_back else not reasons
        for name, wanted in expected.items():
            found = results[0][name]
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            np.testing.assert_allclose(found.astype(float), wanted, rtol=rtol, atol=steps)
            for other in results[1:]:
                assert_same(other[name], found)
        return model

    def kernels(self, model):
        steps = model.profile(*self.feeds.values(), repeats=1)
        return [kernel for step in steps for kernel in step.kernel.split(" + ")]


@both_dtypes
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
def test_arithmetic_with_a_gate_for_each_channel(op, dtype):
    net = Net(dtype)
    y = net.add(op, net.input(2, 24, 1, 1, scale=0.01), net.image(24, 5, 6))
    net.check(net.quantized(net.add("Relu", y)), steps=1)


@both_dtypes
@pytest.mark.parametrize("op", ["Add", "Sub", "Mul"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_quantized_scalar_gives_the_operators_bytes_in_one_step(op, order, dtype):
    net, scalar = Net(dtype), plain([[[77]]], 0.02, 120 + np.iinfo(dtype).min, dtype)
    y = net.add(op, *[net.input(9, 70), net.real(scalar.values, 0.02)][::order])
    model = net.check(net.quantized(y), steps=1)
    assert set(net.kernels(model)) - {"flip"} == {op.lower()}
    x = qnn.QTensor(*net.feeds.values(), 0.05, scalar.zero_point)
    operator = getattr(ops, op)(output_scale=0.07, output_zero_point=scalar.zero_point - 20)
    assert_same(model(x.values), operator(*[x, scalar][::order]).values)


@pytest.mark.parametrize(
    ("op", "order"), [("Add", -1), ("Sub", 1), ("Sub", -1), ("Mul", 1), ("Div", 1), ("PRelu", 1)]
)
def test_a_float_for_each_channel(op, order):
    net = Net(np.int8)
    constant = np.float32(net.rng.uniform(0.5, 2, (6, 1, 1)) * net.rng.choice([-1, 1], (6, 1, 1)))
    net.check(net.quantized(net.add(op, *[net.image(6, 7, 9), constant][::order])), steps=1)


@pytest.mark.parametrize("shape", [(3, 20), (2, 20, 9), (2, 20, 3, 5)])
def test_batch_normalization_with_its_relu(shape):
    net = Net()
    statistics = np.float32([*net.rng.normal(size=(3, 20)), net.rng.uniform(0.1, 2, 20)])
    y = net.add("BatchNormalization", net.input(*shape), *statistics, epsilon=0.01)
    model = net.check(net.quantized(net.add("Relu", y)), steps=1)
    assert net.kernels(model) == ["scale_and_shift"]


def test_dequantize_and_quantize_keep_their_float32_ties():
    net = Net()
    net.check(net.quantized(net.real(net.feed(np.arange(256, dtype=np.uint8)), 0.1), 0.2))


@both_dtypes
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concat_of_quantized_float_and_constant_inputs(axis, dtype):
    net, shape = Net(dtype), (2, 5, 3, 4)
    floats = np.float32(net.rng.normal(size=shape))
    parts = [net.image(5, 3, 4), net.input(*shape, scale=0.1), net.feed(floats), floats * 2]
    net.check(net.quantized(net.add("Concat", *parts, axis=axis)))


@both_dtypes
@pytest.mark.parametrize("scale", [0.05, 0.1])
def test_concat_whose_result_stays_float_or_was_never_float(scale, dtype):
    net = Net(dtype)
    reals = net.add("Concat", net.input(2, 3), net.input(2, 40, scale=scale), axis=1)
    integers = net.add("Concat", net.integers(2, 3), net.quantized(net.input(2, 9)), axis=1)
    net.check(reals, integers)


@pytest.mark.parametrize(
    ("channels", "groups"), [((58, 58), 2), ((5, 5), 2), ((4, 8), 2), ((6, 6), 3)]
)
def test_concat_shuffle_and_split_of_shufflenet(channels, groups):
    net, total = Net(), sum(channels)
    x = net.add("Concat", net.image(channels[0], 3, 4), net.image(channels[1], 3, 4, 0.03), axis=1)
    x = net.add("Transpose", net.add("Reshape", x, ints(0, groups, -1, 3, 4)), perm=(0, 2, 1, 3, 4))
    x = net.quantized(net.add("Reshape", x, ints(0, total, 3, 4)), 0.05, 120)
    half = net.add("Slice", x, ints(total // 2), ints(total), ints(1))
    model = net.check(net.add("Transpose", half, perm=(0, 2, 3, 1)))
    if channels == (58, 58):  # the copy makes the output contiguous
        assert net.kernels(model) == ["lookup", "interleave", "copy"]


@both_dtypes
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode, dtype):
    net, pads = Net(dtype), ints(0, 1, 2, -1, 0, 0, 1, 2)
    reals = net.add("Pad", net.image(3, 4, 5), pads, np.float32(0.3), mode=mode)
    zeros = net.add("Pad", net.image(3, 4, 5), ints(1, 2), "", ints(-1), mode=mode)
    integers = net.add("Pad", net.integers(2, 3, 4, 5), pads, dtype(9), mode=mode)
    net.check(net.quantized(reals), zeros, integers)


@pytest.mark.parametrize(
    "transformation",
    [
        "half_pixel",
        "pytorch_half_pixel",
        "half_pixel_symmetric",
        "asymmetric",
        "align_corners",
        "tf_half_pixel_for_nn",
    ],
)
def test_resize(transformation):
    def resized(net, x, *target, **attrs):
        return net.add(
            "Resize", x, "", *target, coordinate_transformation_mode=transformation, **attrs
        )

    scales, net = np.float32([1, 1, 2.3, 0.6]), Net(np.int8)
    modes = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
    net.check(*(resized(net, net.image(3, 5, 8), scales, nearest_mode=each) for each in modes))
    net = Net(np.int8)
    blended = [
        resized(net, net.image(21, 5, 8), scales, mode="linear"),
        resized(net, net.input(2, 3, 5, 8), "", ints(1, 13), axes=(2, 3), mode="linear"),
        resized(net, net.input(2, 5, 8, 3), "", ints(2, 9, 11, 3), mode="linear"),
        resized(net, net.input(1, 1, 9), "", ints(1, 1, 20), mode="linear"),
    ]
    integers = resized(net, net.integers(1, 2, 5, 8), scales, mode="linear")
    net.check(*map(net.quantized, blended), integers, steps=1)


@both_dtypes
@pytest.mark.parametrize("axis", [1, -1])
def test_softmax_to_bytes_and_to_floats(axis, dtype):
    net = Net(dtype)
    net.check(
        net.quantized(net.add("Softmax", net.image(21, 3, 4), axis=axis), 1 / 255, 0), steps=1
    )
    net = Net(dtype)
    net.check(net.add("Softmax", net.input(3, 300, 2, scale=0.25), axis=axis), rtol=2e-6)


@given(
    channel_counts | st.sampled_from([255, 256, 257, 1000]),
    st.sampled_from(list(VIEWS)),
    st.booleans(),
)
def test_arg_max_takes_the_first(length, view, signed):
    net = Net(np.int8 if signed else np.uint8)
    values = random_bytes(net.rng, (3, 9, length), net.dtype)
    values[0], values[1] = values[0] // 64, np.iinfo(net.dtype).min
    values[1, 1:, -1] += 1
    x = net.feed(VIEWS[view](values))
    net.check(net.add("ArgMax", net.real(x), axis=-1, keepdims=0), net.add("ArgMax", x, axis=1))


@both_dtypes
def test_pools_and_reductions(dtype):
    net = Net(dtype)
    x, window = (
        net.image(5, 7, 8),
        {"kernel_shape": (3, 3), "strides": (2, 2), "pads": (1, 0, 1, 1)},
    )
    maxima = [
        net.add("MaxPool", x, **window),
        net.add("MaxPool", net.integers(1, 2, 7, 8), **window),
        net.add("GlobalMaxPool", x),
        net.add("ReduceMax", x, ints(1, -1), keepdims=0),
    ]
    net.check(*maxima)
    means = [
        net.add("AveragePool", x, **window),
        net.add("AveragePool", x, count_include_pad=1, ceil_mode=1, **window),
        net.add("AdaptiveAveragePool", x, output_size=(3, 2)),
        net.add("GlobalAveragePool", net.input(2, 3, 9, 20)),
        net.add("ReduceMean", x, ints(0, 2)),
    ]
    net.check(*(net.quantized(y, 0.02) for y in means), steps=1)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space(mode):
    net = Net(np.int8)
    net.check(net.quantized(net.add("DepthToSpace", net.image(12, 3, 4), blocksize=2, mode=mode)))


def test_a_chain_of_functions_is_one_table():
    net = Net()
    x = net.input(300)
    gate = net.add("Sigmoid", net.add("Mul", x, np.float32(1.702)))
    assert net.kernels(net.check(net.quantized(net.add("Mul", x, gate)), steps=1)) == ["lookup"]


@both_dtypes
@pytest.mark.parametrize("op", ["Mul", "Add", "Sub"])
@pytest.mark.parametrize("shows_gate", [False, True])
def test_a_rounded_gate_joins_the_table_unless_it_has_other_readers(
    dtype, op, shows_gate, monkeypatch
):
    net = Net(dtype)
    x = net.image(40, 5, 7)
    gate = net.quantized(net.add("Sigmoid", x), 1 / 256, 0)
    y = net.quantized(net.add(op, net.real(gate, 1 / 256, 0), x))
    model = net.check(y, *[gate] * shows_gate, steps=1)
    kernels, joined = " + ".join(net.kernels(model)), model.run(net.feeds)[y]
    assert (op.lower() in kernels) == shows_gate
    monkeypatch.setattr(link, "compose_tables", lambda tasks, _: tasks)
    assert_same(qnn.Model(net.graph).run(net.feeds)[y], joined)


def test_dynamic_linear_is_the_operator():
    net = Net()
    weight, bias = random_weight(net.rng, 7, 30), np.float32(net.rng.normal(size=7))
    x = np.float32(net.rng.normal(size=(2, 3, 30)))
    matrix = net.add("DequantizeLinear", weight.values, weight.scale, axis=0)
    model = net.check(net.add("DynamicLinear", net.feed(x), matrix, bias), steps=0.03)
    check_everywhere(lambda: ops.DynamicLinear(weight, bias), [x], model(x))


@pytest.mark.parametrize(
    ("op", "arguments", "attrs", "reason"),
    [
        (
            "Resize",
            ["", np.float32([1, 1, 2, 2])],
            {"coordinate_transformation_mode": "tf_crop_and_resize"},
            "crops",
        ),
        ("LpPool", [], {"kernel_shape": (2, 2)}, "no kernel"),
    ],
)
def test_what_no_kernel_covers_runs_in_numpy(op, arguments, attrs, reason):
    net = Net()
    net.check(
        net.quantized(net.add(op, net.image(3, 4, 4), *arguments, **attrs)), falls_back=reason
    )


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("pads", [(9, 0, 0, 2), (1, 30, 17, 0), (0, 4, 5, 3)])
@pytest.mark.parametrize("height", [1, 4])
def test_a_pad_may_be_wider_than_its_input(mode, pads, height):
    net = Net()
    widths = ints(0, 0, *pads[:2], 0, 0, *pads[2:])
    net.check(net.quantized(net.add("Pad", net.image(3, height, 4), widths, mode=mode)))


@pytest.mark.parametrize("scales", [(1, 2, 2, 2), (2, 2, 0.5, 3), (1, 2, 1, 1)])
def test_any_axes_may_be_resized(scales):
    net = Net()
    net.check(net.quantized(net.add("Resize", net.image(3, 4, 4), "", np.float32(scales))))


def test_a_float_result_keeps_a_pad_value_that_the_scale_lacks():
    net = Net()
    net.check(net.add("Pad", net.input(3), ints(1, 1), np.float32(1e6)))
