"""The float operators that ONNX Runtime's optimizer writes, taken apart again."""

import numpy as np

from qnn.errors import ModelError
from qnn.formats.onnx_import.operators import Converter, OnnxOp, swish
from qnn.operations import ELEMENTWISE


def _activate(node: OnnxOp, x: str, activation: str, values: tuple[float, ...]) -> None:
    if activation == "Clip":
        return node.finish("Clip", x, *map(np.float32, values))
    if activation not in ELEMENTWISE:
        raise ModelError(f"{node} has the unsupported activation {activation!r}")
    return node.finish(activation, x, **dict(zip(("alpha", "beta"), values, strict=False)))


def _fused_conv(node: OnnxOp) -> None:
    activation, values = node.attrs.pop("activation"), node.attrs.pop("activation_params", ())
    result = node.main_step("Conv", *node.inputs[:3], **node.attrs)
    if node.input(3):
        result = node.step("Add", result, node.inputs[3])
    _activate(node, result, activation, values)


def _fused_gemm(node: OnnxOp) -> None:
    activation = node.attrs.pop("activation")
    names = [name for name in ("activation_alpha", "activation_beta") if name in node.attrs]
    values = tuple(map(node.attrs.pop, names))
    _activate(node, node.main_step("Gemm", *node.inputs, **node.attrs), activation, values)


def _fused_matmul(node: OnnxOp) -> None:
    if node.attrs.get("transBatchA") or node.attrs.get("transBatchB"):
        raise ModelError(f"{node} transposes its batch axes; load the model as it was unoptimized")
    a, b = (
        node.step("Einsum", x, equation="...ij->...ji") if node.attrs.get(flag) else x
        for x, flag in zip(node.inputs, ("transA", "transB"), strict=True)
    )
    product, alpha = node.main_step("MatMul", a, b), np.float32(node.attrs.get("alpha", 1))
    node.finish("Mul", product, node.step("CastLike", alpha, product))


def _gelu(node: OnnxOp) -> None:
    x = node.step("Add", *node.inputs) if node.input(1) else node.inputs[0]
    node.finish("Gelu", x, approximate="tanh" if node.op == "FastGelu" else "none")


MICROSOFT: dict[str, Converter] = {
    **dict.fromkeys(("BiasGelu", "FastGelu", "Gelu"), _gelu),
    "FusedConv": _fused_conv,
    "FusedGemm": _fused_gemm,
    "FusedMatMul": _fused_matmul,
    "QuickGelu": lambda node: swish(node, 1.702),
}
