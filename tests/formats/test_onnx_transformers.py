"""ONNX Runtime's fused transformer operators compute what they do in ONNX Runtime."""

import numpy as np
import pytest
from onnx.helper import make_node

import qnn
from qnn.formats.onnx_import import graph_from_onnx
from tests.support.arrays import bytes_, floats
from tests.support.onnx_models import assert_like_onnxruntime, make_model, one_node

X = floats(2, 5, 8)
MASKS = {
    "none": None,
    "ends": np.int32([5, 3]),
    "ends and starts": np.int32([5, 4, 2, 0]),
    "keys": np.int32([[1, 1, 0, 1, 0], [1, 1, 1, 1, 1]]),
    "pairs": np.int32(np.tri(5) * np.ones((2, 1, 1))),
}


def check(op, x, *constants, domain="com.microsoft", **attrs):
    assert_like_onnxruntime(*one_node(op, x, *constants, domain=domain, **attrs))


@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_its_projection(mask):
    check("Attention", X, floats(8, 24) / 3, floats(24), MASKS[mask], num_heads=2)


def test_attention_with_a_bias_a_scale_and_wider_values():
    operands = floats(8, 28) / 3, floats(28), MASKS["keys"], None, floats(1, 2, 5, 5)
    attrs = {"qkv_hidden_sizes": (8, 8, 12), "scale": 0.3, "unidirectional": 1}
    check("Attention", X, *operands, num_heads=2, **attrs)


@pytest.mark.parametrize("scales", [np.float32(0.004), abs(floats(24)) / 300])
def test_quantized_attention(scales):
    weight, zero_points = bytes_(8, 24), np.full(scales.shape, 120, np.uint8)
    operands = weight, floats(24), np.float32(0.01), scales, MASKS["ends"], np.uint8(99)
    check("QAttention", bytes_(2, 5, 8), *operands, zero_points, num_heads=2)


@pytest.mark.parametrize("mask", ["none", "ends", "keys"])
@pytest.mark.parametrize("bias", [None, floats(28)])
def test_multi_head_attention(mask, bias):
    operands = X, floats(2, 5, 12), bias, MASKS[mask], floats(2, 1, 3, 5)
    check("MultiHeadAttention", floats(2, 3, 8), *operands, num_heads=2)


@pytest.mark.parametrize("x", [X, floats(2, 3, 5, 4)])
@pytest.mark.parametrize("positions", [np.int64([2]), np.int64([[0, 1, 2, 3, 4], [8, 1, 1, 0, 5]])])
@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(x, positions, interleaved):
    tables = floats(9, 2), floats(9, 2, seed=1)
    check("RotaryEmbedding", x, positions, *tables, interleaved=interleaved)


def test_norms_with_their_residual():
    skip, scale, shift, bias = floats(2, 5, 8, seed=1), *floats(3, 8)
    outputs = ("y", "", "", "sum")
    check("SkipLayerNormalization", X, skip, scale)
    check("SkipLayerNormalization", X, skip, scale, shift, bias, outputs=outputs, epsilon=0.1)
    check("SkipSimplifiedLayerNormalization", X, skip, scale, bias, outputs=outputs)
    check("SimplifiedLayerNormalization", X, scale, domain="")


IDS, SEGMENTS = np.int32([[3, 1, 4, 1, 5], [9, 2, 6, 0, 0]]), np.int32([[0, 0, 1, 1, 1]] * 2)
PADDING = np.int32([[1] * 5, [1, 1, 1, 0, 0]])


@pytest.mark.parametrize("positions", [None, np.int32([[4, 3, 2, 1, 0]])])
def test_embeddings_with_their_norm(positions):
    tables = floats(10, 8), floats(7, 8), floats(2, 8), *floats(2, 8, seed=1)
    outputs = ("y", "lengths", "sum")
    check("EmbedLayerNormalization", IDS, SEGMENTS, *tables, PADDING, positions, outputs=outputs)


def test_quantized_embeddings():
    tables = bytes_(10, 8), bytes_(7, 8), bytes_(2, 8), *bytes_(2, 8, seed=1)
    parameters = *(np.float32([1, 2, 3, 4, 5]) / 200), *np.uint8([128, 100, 7, 90, 130])
    operands = SEGMENTS, *tables, PADDING, *parameters
    check("QEmbedLayerNormalization", IDS, *operands, outputs=("y", "lengths"))


@pytest.mark.parametrize(
    ("domain", "inputs", "attrs", "cause"),
    [
        ("", ["x", "x", "x"], {"left_window_size": 2}, "a sliding window"),
        ("com.microsoft", ["x", "x", "x", "", "x"], {"num_heads": 2}, "past keys"),
        ("com.microsoft", ["x", "x", "x"], {"num_heads": 2, "do_rotary": 1}, "a rotary embedding"),
    ],
)
def test_unsupported_forms_are_refused_by_name(domain, inputs, attrs, cause):
    node = make_node("Attention", inputs, ["y"], domain=domain, **attrs)
    with pytest.raises(qnn.ModelError, match=cause):
        graph_from_onnx(make_model([node], {"x": X}, opset=25))


def test_fused_products_of_one_input_share_its_quantization():
    nodes = [
        make_node(
            "DynamicQuantizeMatMul", ["x", name, "scale"], [f"y{name}"], domain="com.microsoft"
        )
        for name in "qk"
    ]
    constants = {"q": bytes_(8, 4), "k": bytes_(8, 6), "scale": np.float32(0.01)}
    model = make_model(nodes, {"x": X}, constants, outputs=("yq", "yk"))
    assert_like_onnxruntime(model, {"x": X})
    ops = [node.op for node in qnn.Model(graph_from_onnx(model)).graph.nodes]
    assert ops.count("DynamicQuantizeLinear") == 1
