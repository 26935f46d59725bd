"""Narrow and folded weights, float16, old and new opsets, and random operators."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

import qnn
from qnn import backend
from qnn.formats.onnx_import import graph_from_onnx
from tests.support.arrays import bytes_, floats
from tests.support.float_graphs import decibels
from tests.support.onnx_models import assert_like_onnxruntime, make_model, one_node, run_onnxruntime

X = floats(1, 4, 6, 6)


def narrow(name, values, kind):
    return helper.make_tensor(name, kind, np.shape(values), np.ravel(values).tolist())


def between_roundings(nodes, constants, x=X, tensors=()):
    """Return a model in which `nodes` lead from the rounded input `a` to `b`, which is rounded."""
    nodes = [
        make_node("QuantizeLinear", ["x", "step", "zero"], ["x8"]),
        make_node("DequantizeLinear", ["x8", "step", "zero"], ["a"]),
        *nodes,
        make_node("QuantizeLinear", ["b", "step", "zero"], ["y8"]),
        make_node("DequantizeLinear", ["y8", "step", "zero"], ["y"]),
    ]
    rounding = {"step": x.dtype.type(1 / 32), "zero": np.uint8(128)}
    model = make_model(nodes, {"x": x}, constants | rounding)
    model.graph.initializer.extend(tensors)
    return model


def assert_on_integer_kernels(model, x=X):
    ours = qnn.Model(graph_from_onnx(model))
    (layer,) = (node for node in ours.graph.nodes if node.op.startswith(("Conv", "Linear")))
    assert ours.graph.producers()[layer.inputs[1]].op == "DequantizeLinear"
    assert str(layer) not in ours.fallbacks
    expected = run_onnxruntime(model, {"x": x})["y"]
    np.testing.assert_allclose(ours(x), expected, 0, 1 / 32, strict=True)
    assert np.mean(ours(x) != expected) < 0.05


@pytest.mark.parametrize(("kind", "low"), [(TensorProto.INT4, -8), (TensorProto.UINT4, 0)])
def test_four_bit_weights_run_on_integer_kernels(kind, low):
    weight = narrow("w4", bytes_(3, 4, 3, 3).astype(int) % 16 + low, kind)
    nodes = [
        make_node("DequantizeLinear", ["w4", "scale", "offset"], ["w"], axis=0),
        make_node("Conv", ["a", "w"], ["b"]),
    ]
    tensors = weight, narrow("offset", np.array([7, 8, 9]) + low, kind)
    assert_on_integer_kernels(
        between_roundings(nodes, {"scale": np.float32([0.02, 0.03, 0.01])}, tensors=tensors)
    )


@pytest.mark.parametrize("kind", [TensorProto.INT4, TensorProto.UINT4])
@pytest.mark.parametrize("zero_point", [["alias"], []])
def test_quantizing_to_four_bits_saturates_there(kind, zero_point):
    nodes = [
        make_node("Constant", [], ["zero"], value=narrow("", 2, kind)),
        make_node("Identity", ["zero"], ["alias"]),
        make_node("QuantizeLinear", ["x", "step", *zero_point], ["steps"]),
        make_node("DequantizeLinear", ["steps", "step", *zero_point], ["y"]),
    ]
    if not zero_point:
        nodes[2].attribute.append(helper.make_attribute("output_dtype", kind))
    x, model = (
        np.float32([-20, 1, 20]),
        make_model(nodes, {"x": floats(3)}, {"step": np.float32(1)}),
    )
    low = (-8 if kind == TensorProto.INT4 else 0) - 2 * len(zero_point)
    assert backend.run_model(model, x).y.tolist() == [low, 1, low + 15]


def test_weights_quantized_by_blocks_make_a_linear_layer(tmp_path):
    nodes = [
        make_node("DequantizeLinear", ["w4", "scale"], ["w"], axis=0, block_size=16),
        make_node("MatMul", ["x", "w"], ["y"]),
    ]
    feeds = {"x": floats(2, 3, 40)}
    model = make_model(nodes, feeds, {"scale": abs(floats(3, 5))})
    model.graph.initializer.append(narrow("w4", bytes_(40, 5) % 8, TensorProto.INT4))
    assert_like_onnxruntime(model, feeds, 1e-4)
    ours = qnn.Model(graph_from_onnx(model))
    assert [node.op for node in ours.graph.nodes] == ["DequantizeLinear", "Linear"]
    for name in ("model.qnn", "model.onnx"):
        ours.save(tmp_path / name)
        np.testing.assert_array_equal(qnn.load(tmp_path / name)(feeds["x"]), ours(feeds["x"]))


@pytest.mark.parametrize(
    ("bits", "zero_points"),
    [(4, None), (4, bytes_(5, 2)), (4, floats(5, 3) + 8), (8, bytes_(5, 3)), (2, None)],
)
def test_matmul_with_packed_weights(bits, zero_points):
    operands = bytes_(5, 3, 2 * bits), floats(15) / 2**bits, zero_points, None, floats(5)
    attrs = {"N": 5, "K": 40, "bits": bits, "block_size": 16, "domain": "com.microsoft"}
    assert_like_onnxruntime(*one_node("MatMulNBits", floats(2, 40), *operands, **attrs), 1e-4)


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("kind", ["INT4", "UINT4", 4, 8])
def test_an_embedding_in_blocks(kind, has_zero_points):
    names = ["table", "x", "scales", "zeros"][: 3 + has_zero_points]
    attrs = {"block_size": 16, "domain": "com.microsoft"}
    constants, tensors = {"scales": floats(5, 3)}, []
    if isinstance(kind, int):
        constants |= {"table": bytes_(5, 6 * kind), "zeros": bytes_(5, (3 * kind + 7) // 8)}
        attrs["bits"] = kind
    else:
        sizes, code = {"table": 48, "zeros": 3}, getattr(TensorProto, kind)
        offset = 8 * (kind == "INT4")
        tensors = [narrow(k, bytes_(5, n) % np.int64(16) - offset, code) for k, n in sizes.items()]
    feeds = {"x": np.int64([[4, 0, 2]])}
    model = make_model([make_node("GatherBlockQuantized", names, ["y"], **attrs)], feeds, constants)
    model.graph.initializer.extend(tensors)
    assert_like_onnxruntime(model, feeds)


def on_grid(shape, axis=None, low=-127):
    integers = (bytes_(*shape).astype(int) % 255 + low).astype(np.float32)
    sizes = [size if index == axis else 1 for index, size in enumerate(shape)]
    return integers * (abs(floats(*sizes)) / 2000 + np.float32(1e-3))


@pytest.mark.parametrize(
    ("op", "weight", "attrs"),
    [
        ("Conv", on_grid((5, 4, 3, 3)), {}),
        ("Conv", on_grid((5, 4, 3, 3), low=-90), {}),
        (
            "Conv",
            on_grid((4, 1, 3, 3), 0) * np.float32([0, 1, 1, 1]).reshape(4, 1, 1, 1),
            {"group": 4},
        ),
        ("Conv", np.sign(floats(5, 4, 1, 1)), {}),
        ("ConvTranspose", on_grid((4, 5, 2, 2), 1), {}),
        ("MatMul", on_grid((6, 7), 1), {}),
    ],
)
def test_weights_folded_to_floats_get_their_integers_back(op, weight, attrs):
    count = attrs.get("group", 5)
    bias = {} if op == "MatMul" else {"bias": floats(count)}
    node = make_node(op, ["a", "w", *bias], ["b"], **attrs)
    assert_on_integer_kernels(between_roundings([node], {"w": weight, **bias}))


def test_a_weight_off_the_grid_stays_float():
    weight = on_grid((5, 4, 3, 3))
    weight[4, 3, 2, 1] *= np.float32(1.00001)
    graph = graph_from_onnx(
        between_roundings([make_node("Conv", ["a", "w"], ["b"])], {"w": weight})
    )
    assert graph.producers()["b"].inputs[1] == "w"


def test_float16_scales_run_on_integer_kernels():
    nodes = [
        make_node("DequantizeLinear", ["w8", "scale"], ["w"]),
        make_node("Conv", ["a", "w"], ["b"]),
    ]
    constants = {"w8": bytes_(5, 4, 3, 3, dtype=np.int8), "scale": np.float16(1 / 512)}
    x = X.astype(np.float16)
    assert_on_integer_kernels(between_roundings(nodes, constants, x), x)


def test_a_float16_model_computes_in_float32_and_keeps_its_edges():
    nodes = [make_node("Mul", ["x", "big"], ["a"]), make_node("Div", ["a", "big"], ["y"])]
    x = np.float16([1000, 0.5])
    model = make_model(nodes, {"x": x}, {"big": np.float16(1024)}, outputs=("y", "a", "x", "big"))
    y, a, same, big = backend.run_model(model, x)
    assert {each.dtype for each in (y, a, same, big)} == {x.dtype}
    assert (y.tolist(), a.tolist(), same.tolist()) == ([1000, 0.5], [np.inf, 512], [1000, 0.5])


def test_a_round_trip_through_float16_still_rounds():
    nodes = [make_node("Cast", ["x"], ["half"], to=10), make_node("Cast", ["half"], ["y"], to=1)]
    y = backend.run_model(make_model(nodes, {"x": X}), X).y
    np.testing.assert_array_equal(y, X.astype(np.float16).astype(np.float32), strict=True)


def test_a_dynamically_quantized_lstm_is_one_float_lstm():
    scale, zero_point = np.float32([0.01]), np.uint8([128])
    operands = bytes_(1, 3, 16), bytes_(1, 4, 16), *[None] * 5, *(scale, zero_point) * 2
    attrs = {"hidden_size": 4, "domain": "com.microsoft"}
    model, feeds = one_node("DynamicQuantizeLSTM", floats(5, 2, 3), *operands, **attrs)
    ours = qnn.Model(graph_from_onnx(model))
    assert [node.op for node in ours.graph.nodes] == ["LSTM"]
    assert decibels(run_onnxruntime(model, feeds)["y"], ours(feeds["x"])) > 30


@pytest.mark.parametrize(
    ("op", "constants", "opset", "attrs", "expected"),
    [
        ("Add", [floats(4)], 6, {"broadcast": 1, "axis": 1}, X + floats(4)[:, None, None]),
        ("Mul", [floats(6)], 6, {"broadcast": 1}, X * floats(6)),
        ("Sub", [floats(1, 4)], 1, {"broadcast": 1, "axis": 0}, X - floats(1, 4)[..., None, None]),
        ("PRelu", [floats(4)], 6, {}, np.where(X < 0, X * floats(4)[:, None, None], X)),
        (
            "BatchNormalization",
            [np.ones(4, "f"), *np.zeros((2, 4), "f"), np.full(4, 4, "f")],
            6,
            {"is_test": 1, "epsilon": 0.0},
            X / 2,
        ),
        ("Reshape", [], 4, {"shape": (4, 36)}, X.reshape(4, 36)),
        ("Relu", [], 1, {"consumed_inputs": (0,)}, X.clip(0)),
        ("Dropout", [], 6, {"is_test": 1}, X),
    ],
)
def test_old_opsets_are_converted(op, constants, opset, attrs, expected):
    model, feeds = one_node(op, X, *constants, opset=opset, **attrs)
    np.testing.assert_array_equal(backend.run_model(model, feeds).y, expected)


def test_a_newer_version_of_onnx_runtimes_operators_is_refused():
    model, _ = one_node("Gelu", X, domain="com.microsoft")
    model.opset_import[1].version = 2
    with pytest.raises(qnn.ModelError, match=r"Gelu is of com\.microsoft opset 2"):
        graph_from_onnx(model)


def noisy(path):
    nodes = [
        make_node("RandomNormal", [], ["fixed"], shape=(4000,), mean=3.0, scale=2.0),
        make_node("RandomNormalLike", ["x"], ["like"], mean=3.0, scale=2.0),
        make_node("Shape", ["x"], ["shape"]),
        make_node("ConstantOfShape", ["shape"], ["zeros"]),
        make_node("RandomUniformLike", ["zeros"], ["sized"], low=-1.0, high=2.0),
    ]
    model = make_model(nodes, {"x": floats(4000)}, outputs=("fixed", "like", "sized"))
    path.write_bytes(model.SerializeToString())
    return path


def test_noise_is_new_on_every_call_and_has_its_distribution(tmp_path):
    model = qnn.load(noisy(tmp_path / "noisy.onnx"))
    first, second = (model(floats(4000)) for _ in range(2))
    assert not model.exact
    assert not any(map(np.array_equal, first, second))
    moments = [(y.mean(), y.std()) for y in first]
    np.testing.assert_allclose(moments, [(3, 2), (3, 2), (0.5, 0.866)], atol=0.25)


def test_a_seed_fixes_the_noise_and_is_saved(tmp_path):
    path, x = noisy(tmp_path / "noisy.onnx"), floats(4000)
    model = qnn.load(path, seed=1)
    first = model(x)
    assert not np.array_equal(first[0], first[1])
    assert not any(map(np.array_equal, first, qnn.load(path, seed=2)(x)))
    np.testing.assert_array_equal(qnn.load(path, seed=1)(x), first)
    for name in ("saved.qnn", "saved.onnx"):
        model.save(tmp_path / name)
        np.testing.assert_array_equal(qnn.load(tmp_path / name)(x), first)
    with pytest.raises(ValueError, match="seed must be a whole number"):
        qnn.load(path, seed=-1)


def test_draws_follow_their_probabilities():
    chances = np.float32([0.1, 0.3, 0.6])
    model, feeds = one_node("Bernoulli", np.tile(chances, (4000, 1)))
    np.testing.assert_allclose(
        backend.run_model(model, feeds, seed=0).y.mean(0), chances, atol=0.03
    )
    model, feeds = one_node("Multinomial", np.log(chances)[None], sample_size=4000)
    (classes,) = backend.run_model(model, feeds, seed=0).y
    assert classes.dtype == np.int32
    np.testing.assert_allclose(np.bincount(classes) / 4000, chances, atol=0.03)
