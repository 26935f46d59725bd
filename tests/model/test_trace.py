"""A traced model gives the bytes of its operators called one by one."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qnn
from qnn import QTensor, ops
from tests.support.layers import assert_same, random_bytes, random_tensor, random_weight

OUT = {"output_scale": 0.07, "output_zero_point": 100}
HALVED = {"output_scale": 0.1, "output_zero_point": 7}  # half of all inputs become ties


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def check(function, *examples, others=()):
    """Trace a function, and compare it with the model on the examples and on other inputs."""
    model = qnn.trace(function, *examples)
    for inputs in (examples, *others):
        found, expected = model(*inputs), function(*inputs)
        if not isinstance(expected, tuple):
            found, expected = (found,), (expected,)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    assert model.exact, model.fallbacks
    return model


def residual_network(rng):
    first, second = (
        ops.Conv2d(random_weight(rng, 8, 3, 3, 8), rng.normal(size=8), padding=1, **OUT, **options)
        for options in ({"activation": "relu6"}, {})
    )
    add = ops.Add(output_scale=0.09, output_zero_point=3, activation="relu")
    pool, mean = ops.MaxPool2d(3, 2, 1), ops.GlobalAvgPool()
    classify = ops.Linear(random_weight(rng, 5, 8), **OUT)

    def network(image):
        features = pool(add(second(first(image)), image))
        return features, classify(mean(features)).dequantize()

    return network


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_network_takes_other_batches_and_sizes(isa, rng, dtype):
    shapes = [(1, 9, 9, 8), (3, 9, 9, 8), (2, 20, 5, 8)]
    example, *others = ((random_tensor(rng, shape, dtype),) for shape in shapes)
    model = check(residual_network(rng), *example, others=others)
    assert [info.name for info in model.inputs + model.outputs] == ["image", "output0", "output1"]
    assert " + add" in model.summary(*example)


def test_copies_give_the_same_bytes(rng, tmp_path):
    x = random_tensor(rng, (1, 6, 6, 8))
    model = qnn.trace(residual_network(rng), x)
    model.save(tmp_path / "net.qnn")
    copies = qnn.load(tmp_path / "net.qnn"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for other in copies:
        for pair in zip(other(x), model(x), strict=True):
            assert_same(*pair)


def test_onnx_runtime_runs_the_export(rng, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    x = random_tensor(rng, (2, 6, 6, 8))
    model = qnn.trace(residual_network(rng), x)
    model.save(tmp_path / "net.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx", options)
    features, _ = session.run(None, {"image": x.values})
    assert np.abs(features.astype(int) - model(x)[0].values).max() <= 1


ONE_INPUT = {
    "ReLU": ops.ReLU,
    "ReLU6": ops.ReLU6,
    "Clamp": lambda: ops.Clamp(-0.3, 1.7, **OUT),
    "Clamp above": lambda: ops.Clamp(max=0.9),
    "Requantize": lambda: ops.Requantize(**HALVED),
    "LeakyReLU": lambda: ops.LeakyReLU(0.3),
    "ELU": lambda: ops.ELU(0.7, **OUT),
    "GELU": lambda: ops.GELU(**OUT),
    "GELU by tanh": lambda: ops.GELU("tanh", **OUT),
    "Sigmoid": lambda: ops.Sigmoid(output_scale=1 / 256, output_zero_point=0),
    "Tanh": lambda: ops.Tanh(output_scale=1 / 128, output_zero_point=0, output_dtype=np.int8),
    "Hardsigmoid": lambda: ops.Hardsigmoid(output_scale=1 / 120, output_zero_point=0),
    "Hardswish": lambda: ops.Hardswish(**OUT),
    "SiLU": lambda: ops.SiLU(**OUT),
    "Dequantize": ops.Dequantize,
    "MaxPool2d": lambda: ops.MaxPool2d((2, 3), 2, ((0, 1), (1, 1)), (2, 1), ceil_mode=True),
    "MaxPool2d same": lambda: ops.MaxPool2d(3, 2, "same"),
    "AvgPool2d": lambda: ops.AvgPool2d(3, 2, 1, ceil_mode=True, **OUT),
    "AvgPool2d into the padding": lambda: ops.AvgPool2d(1, 2, 1, ceil_mode=True),
    "AvgPool2d same": lambda: ops.AvgPool2d(4, 1, "same", count_include_pad=False),
    "AdaptiveAvgPool2d": lambda: ops.AdaptiveAvgPool2d((3, 2), **OUT),
    "GlobalAvgPool": lambda: ops.GlobalAvgPool(keepdim=True, **OUT),
    "MaxPool1d": lambda: ops.MaxPool1d(3, 2, 1),
    "AvgPool1d": lambda: ops.AvgPool1d(4),
    "AdaptiveAvgPool1d": lambda: ops.AdaptiveAvgPool1d(4),
    "PReLU": lambda: ops.PReLU(np.linspace(-1, 1, 6), **OUT),
    "PReLU with one slope": lambda: ops.PReLU(0.5, output_scale=0.1, output_zero_point=9),
    "Softmax": ops.Softmax,
    "Softmax across rows": lambda: ops.Softmax(1, output_scale=0.003, output_zero_point=0),
    "ChannelShuffle": lambda: ops.ChannelShuffle(3),
    "Concat of one": ops.Concat,
    "Concat and shuffle": lambda: lambda x: ops.ChannelShuffle(2)(ops.Concat()(x, ops.ReLU()(x))),
    "Pad": lambda: ops.Pad(((1, 2), (0, 3)), 0.33),
    **{f"Pad {mode}": partial(ops.Pad, 2, mode=mode) for mode in ops.movement.PAD_MODES},
    **{f"Resize {m}": partial(ops.Resize, (10, 6), mode=m) for m in ops.resize.MODES},
    **{f"Resize by {m}": partial(ops.Resize, None, (1.7, 0.7), m, **OUT) for m in ops.resize.MODES},
    "Resize by corners": lambda: ops.Resize(None, 2, "bilinear", True),
    "Resize a pixel": lambda: lambda x: ops.Resize(4, None, "bilinear", **HALVED)(ops.Resize(1)(x)),
    "Resize 1d": lambda: ops.Resize(20, mode="linear"),
    "astype": lambda: lambda x: x.astype(np.int8).transpose(0, -1, 1, 2).astype(np.uint8),
    "transpose": lambda: lambda x: x.transpose(),
    "identity": lambda: lambda x: x,
    "through floats": lambda: lambda x: qnn.quantize(qnn.dequantize(x), 0.1, 128),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("name", ONE_INPUT)
def test_operators_of_one_input(rng, name, dtype):
    shapes = [(1, 9, 6), (2, 14, 6)] if "1d" in name else [(1, 7, 8, 6), (2, 16, 13, 6)]
    example, other = (random_tensor(rng, shape, dtype) for shape in shapes)
    check(ONE_INPUT[name](), example, others=[(other,)])


@pytest.mark.parametrize("kind", [ops.Add, ops.Sub, ops.Mul])
def test_operators_of_two_inputs_and_constants(rng, kind):
    op = kind(**OUT, activation="relu6")
    row, number = (random_tensor(rng, shape, np.int8, 0.02) for shape in [(20,), ()])
    a, b = random_tensor(rng, (4, 5, 20)), random_tensor(rng, (5, 1), np.int8, 0.03)
    check(lambda a, b: (op(a, b), op(b, b), op(row, a), op(a, number), op(op(row, row), b)), a, b)


def test_concat_of_other_scales_and_constants(rng):
    concat, constant = ops.Concat(1, **OUT), random_tensor(rng, (4, 2, 9), np.int8, 0.14)
    a, b = random_tensor(rng, (4, 5, 9)), random_tensor(rng, (4, 1, 9), np.int8, 0.035)
    check(lambda a, b: concat(constant, a, b, a), a, b)


@pytest.mark.parametrize("value", [0, 1])
def test_pad_before_a_convolution(rng, value):
    pad, conv = ops.Pad(1, value), ops.Conv2d(random_weight(rng, 4, 3, 3, 3), **OUT)
    check(lambda x: conv(pad(x)), random_tensor(rng, (1, 5, 5, 3), np.int8))


def test_dynamic_linear(rng):
    first = ops.DynamicLinear(random_weight(rng, 7, 9), rng.normal(size=7))
    second, tanh = ops.DynamicLinear(random_weight(rng, 3, 7)), ops.Tanh(**OUT)

    def network(x):
        return second(tanh(qnn.quantize(first(x), 0.02, 128)).dequantize())

    check(network, rng.normal(size=(2, 9)), others=[(np.float32(rng.normal(size=(5, 9))),)])


def test_every_operator_has_nodes():
    base = ops.base.Operator
    kinds = [getattr(ops, name) for name in ops.__all__]
    assert not [kind for kind in kinds if kind.node is base.node and kind.write is base.write]


@settings(max_examples=50)
@given(
    kind=st.sampled_from(["Conv", "ConvTranspose"]),
    rank=st.integers(1, 3),
    channels=st.tuples(*[st.integers(1, 3)] * 3),
    options=st.fixed_dictionaries(
        {
            "stride": st.integers(1, 3),
            "dilation": st.integers(1, 2),
            "padding": st.sampled_from([0, 1, "same", "asymmetric"]),
            "activation": st.sampled_from([None, "relu", "relu6"]),
        }
    ),
    per_channel=st.booleans(),
    bias=st.sampled_from([None, "float", "int32"]),
)
def test_convolutions(kind, rank, channels, options, per_channel, bias):
    rng, (groups, inputs, outputs) = np.random.default_rng(1), channels
    shape = (groups * outputs, *[2, 3, 2][:rank], inputs)
    weight = random_weight(rng, *shape) if per_channel else random_tensor(rng, shape, scale=0.003)
    steps = rng.integers(-999, 999, shape[0], np.int32)
    bias = {None: None, "float": steps / 777, "int32": QTensor(steps, 0.001, 5)}[bias]
    if options["padding"] == "asymmetric":
        options = {**options, "padding": [(2, 1)] * rank}
    if kind == "ConvTranspose":
        options = {**options, "output_padding": options["stride"] // 2}
    layer = getattr(ops, f"{kind}{rank}d")(weight, bias, groups=groups, **options, **OUT)
    example, other = (random_tensor(rng, (n, *[4 + n] * rank, groups * inputs)) for n in (1, 2))
    check(layer, example, others=[(other,)])


@pytest.mark.parametrize("bias", [[5, -3], QTensor(np.int32([5, -3]), 1, 0)])
def test_a_bias_beyond_int32(rng, bias):
    layer = ops.Linear(QTensor(random_bytes(rng, (2, 3), np.int8), 1e-9, 0), bias, **OUT)
    check(layer, random_tensor(rng, (4, 3)))


def test_float_inputs_in_any_layout(rng):
    quantize = ops.Quantize(0.02, 128)
    conv = ops.Conv2d(random_weight(rng, 4, 3, 3, 3), **OUT)

    def network(nchw):
        transposed_first = conv(quantize(nchw.transpose(0, 2, 3, 1)))
        return transposed_first, conv(qnn.quantize(nchw, 0.03, -4, np.int8).transpose(0, 2, 3, 1))

    others = [(rng.normal(size=(2, 3, 7, 9)).astype(np.float32),)]
    check(network, rng.normal(size=(1, 3, 5, 5)), others=others)


def test_the_model_keeps_its_own_constants_and_results(rng):
    x, constant, add = random_tensor(rng, (9,)), random_tensor(rng, (9,)), ops.Add(**OUT)
    expected = add(x, constant)
    model = qnn.trace(lambda x: (x, add(x, constant)), x)
    constant.values[:] = 0
    same, total = model(x)
    assert_same(total, expected)
    assert not np.shares_memory(same.values, x.values)


@pytest.mark.parametrize(
    "function", [lambda x: ops.MaxPool2d(x.shape[1:3])(x), ops.AdaptiveAvgPool2d((None, 1))]
)
def test_sizes_that_were_read_stay_fixed(rng, function):
    x, batch = random_tensor(rng, (1, 4, 4, 2)), random_tensor(rng, (3, 4, 4, 2))
    model = check(function, x, others=[(batch,)])
    with pytest.raises(ValueError, match=r"must have shape \(None, 4, 4, 2\)"):
        model(random_tensor(rng, (1, 8, 8, 2)))


def test_another_input_scale_is_refused(rng):
    model = qnn.trace(ops.ReLU(), random_tensor(rng, (3,)))
    with pytest.raises(ValueError, match="must have scale"):
        model(random_tensor(rng, (3,), scale=0.5))


class Doubled(ops.Sigmoid):
    def function(self, x):
        return 2 * x


class Square(ops.activations.Table):
    def function(self, x):
        return x * x


CONSTANT = QTensor(np.zeros((2, 3), np.uint8), 0.05, 120)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: QTensor(x.values[::-1], x.scale, x.zero_point), "values of a traced tensor"),
        (lambda x: qnn.quantize(x.dequantize() * 2, 1, 0), "values of a traced tensor"),
        (lambda x: np.maximum(x.dequantize(), 0), "values of a traced tensor"),
        (lambda x: np.asarray(x), "values of a traced tensor"),
        (lambda x: x.dequantize()[0], "values of a traced tensor"),
        (lambda x: x if x.dequantize() else CONSTANT, "values of a traced tensor"),
        (lambda x: x.dequantize().mean(), "'mean' of an array cannot be traced"),
        (lambda x: qnn.trace(ops.ReLU(), CONSTANT)(x), "values of a traced tensor"),
        (lambda x: ops.ReLU().setup(x), "setup and run cannot be traced"),
        (lambda x: ops.ReLU()(x, out=x), "out= cannot be traced"),
        (lambda x: ops.ReLU()(CONSTANT, out=x), "out= cannot be traced"),
        (lambda x: ops.ReLU()(CONSTANT), "computed from its arguments"),
        (lambda x: None, "computed from its arguments"),
        (lambda x: ops.MaxPool2d(2)(x), "x of MaxPool2d must have 4 dimensions"),
        (lambda x: qnn.quantize(x.dequantize(), [1, 2], 0, axis=0), "one scale"),
        (Square(**OUT), "Square cannot be traced"),
        (Doubled(**OUT), "differs from the function's result"),
    ],
)
def test_what_cannot_be_traced_is_refused(rng, function, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        qnn.trace(function, random_tensor(rng, (2, 3)))


def test_a_stand_in_is_useless_after_its_trace():
    kept = []
    qnn.trace(lambda x: kept.append(x) or x, CONSTANT)
    with pytest.raises(TypeError, match="outside the qnn"):
        ops.ReLU()(kept[0])


@pytest.mark.parametrize("examples", [(), (CONSTANT.values,), (QTensor(np.int32([1]), 1, 0),)])
def test_unusable_examples_are_refused(examples):
    with pytest.raises((TypeError, ValueError), match="example for"):
        qnn.trace(lambda x: x, *examples)
