"""Layers with weights or windows, float and quantized."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from qnn.arrays import int64
from qnn.formats.torch_import.conversions import dynamic_operand
from qnn.formats.torch_import.sizes import is_constant, is_symbolic, pinned, torch
from qnn.formats.torch_import.translation import TorchBuilder, translates
from qnn.graph.ir import Operand

Ints = Sequence[int]


def _in_all_ranks(*patterns: str) -> str:
    return " ".join(pattern.format(f"{rank}d") for pattern in patterns for rank in (1, 2, 3))


def _rank(b: TorchBuilder) -> int:
    return int(re.findall(r"(\d)d", b.op)[0])


def _each(values: Ints, rank: int) -> tuple[int, ...]:
    """One value stands for all axes; a packed 1-D convolution has a first axis to spare."""
    return tuple(pinned(list(values) * rank if len(values) == 1 else values))[-rank:]


def _spatial(b: TorchBuilder, op: str, x: Any, rank: int, *inputs: Operand, **attrs: Any) -> str:
    """PyTorch lets the batch axis be left out. Integers are reshaped, to stay integers."""
    if x.ndim == rank + 2:
        return b.add(op, b.real(x), *inputs, **attrs)
    y = b.add(op, b.real_after(x, "Unsqueeze", int64([0])), *inputs, **attrs)
    return b.add("Squeeze", y, int64([0]))


@translates("convolution _convolution")
def convolution(
    b: TorchBuilder,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *_: Any,
) -> str:
    rank = weight.ndim - 2
    attrs = {"strides": _each(stride, rank), "dilations": _each(dilation, rank), "group": groups}
    if padding == "same":
        spare = (np.array(pinned(weight.shape[2:])) - 1) * _each(dilation, rank)
        attrs["pads"] = (*(spare // 2).tolist(), *(spare - spare // 2).tolist())
    elif not isinstance(padding, str):
        attrs["pads"] = _each(padding, rank) * 2
    if transposed:
        attrs["output_padding"] = _each(output_padding, rank)
    op = "ConvTranspose" if transposed else "Conv"
    return _spatial(b, op, x, rank, b.real(weight), b.real(bias), **attrs)


@translates(_in_all_ranks("conv{}"))
def float_convolution(b: TorchBuilder, *args: Any) -> Any:
    *leading, groups = args
    return convolution(b, *leading, False, (), groups)


@translates(_in_all_ranks("conv_transpose{}"))
def float_transposed_convolution(b: TorchBuilder, *args: Any) -> Any:
    *leading, output_padding, groups, dilation = args
    return convolution(b, *leading, dilation, True, output_padding, groups)


@translates(_in_all_ranks("quantized.conv{}", "quantized.conv_transpose{}"))
@translates(_in_all_ranks("quantized.conv{}_dynamic", "quantized.conv_transpose{}_dynamic"))
def packed_convolution(b: TorchBuilder, x: Any, packed: Any, *_: Any) -> Any:
    weight, bias = packed.unpack()
    window = packed.stride(), packed.padding(), packed.dilation()
    weight = weight.squeeze(2) if _rank(b) == 1 else weight
    rest = packed.transpose(), packed.output_padding(), packed.groups()
    return convolution(b, x, weight, bias, *window, *rest)


@translates("quantized.conv2d_add")
def convolution_with_shortcut(b: TorchBuilder, x: Any, shortcut: Any, packed: Any, *_: Any) -> str:
    return b.add("Add", packed_convolution(b, x, packed), b.real(shortcut))


@translates("linear")
def linear(b: TorchBuilder, x: Any, weight: Any, bias: Any) -> str:
    if (unrounded := dynamic_operand(b, x, weight)) is not None:
        return b.add("DynamicLinear", b.real(unrounded), b.real(weight), b.real(bias))
    return b.add("Linear", b.real(x), b.real(weight), b.real(bias))


@translates("quantized.linear quantized.linear_dynamic quantized.linear_dynamic_fp16")
def packed_linear(b: TorchBuilder, x: Any, packed: Any, *_: Any) -> str:
    weight, bias = packed.unpack()
    op = "DynamicLinear" if "dynamic" in b.op and weight.is_quantized else "Linear"
    return b.add(op, b.real(x), b.real(weight), b.real(bias))


@translates("quantized.linear_tanh quantized.linear_leaky_relu")
def activated_linear(b: TorchBuilder, x: Any, packed: Any, *options: Any) -> str:
    y = packed_linear(b, x, packed)
    return b.add("Tanh", y) if "tanh" in b.op else b.add("LeakyRelu", y, alpha=options[-1])


@translates("matmul mm bmm mv dot quantized.matmul")
def matmul(b: TorchBuilder, x: Any, y: Any, *_: Any) -> str:
    return b.add("MatMul", b.real(x), b.real(y))


@translates("addmm baddbmm")
def add_matmul(b: TorchBuilder, bias: Any, x: Any, y: Any, beta: float, alpha: float) -> str:
    product = b.scaled(matmul(b, x, y), alpha)
    return b.add("Add", product, b.scaled(b.real(bias), beta)) if beta else product


@translates("einsum")
def einsum(b: TorchBuilder, equation: str, operands: Sequence[Any], *_: Any) -> str:
    return b.add("Einsum", *(b.real(x, b.real_dtype) for x in operands), equation=equation)


@translates("embedding quantized.embedding_byte")
def embedding(b: TorchBuilder, table: Any, indices: Any, *_: Any) -> str:
    if isinstance(table, torch.ScriptObject):  # its zero points are not integers
        table = torch.ops.quantized.embedding_bag_unpack(table).dequantize()
    return b.add("Gather", b.real(table), b.raw(indices))


def _window(b: TorchBuilder, kernel: Ints, stride: Ints | None, padding: Ints) -> dict[str, Any]:
    kernel, stride, padding = (_each(v, _rank(b)) for v in (kernel, stride or kernel, padding))
    return {"kernel_shape": kernel, "strides": stride, "pads": padding * 2}


def _over_whole_axes(b: TorchBuilder, kind: str, x: Any, whole: Sequence[bool]) -> str:
    """Pool each of the last axes wholly or not at all, whatever their sizes."""
    if all(whole):
        return _spatial(b, f"Global{kind}Pool", x, len(whole))
    axes = int64(np.flatnonzero(whole) - len(whole))
    return b.add("ReduceMax" if kind == "Max" else "ReduceMean", b.real(x), axes)


@translates(_in_all_ranks("max_pool{}", "max_pool{}_with_indices", "quantized.max_pool{}"))
def max_pool(b: TorchBuilder, x: Any, *args: Any) -> str:
    *window, dilation, ceil_mode = args
    attrs = {"dilations": _each(dilation, _rank(b)), "ceil_mode": int(ceil_mode)}
    return _spatial(b, "MaxPool", x, _rank(b), **_window(b, *window), **attrs)


@translates(_in_all_ranks("avg_pool{}"))
def average_pool(b: TorchBuilder, x: Any, *args: Any) -> str:
    if args[5:] and args[5] is not None:
        if args[3]:
            raise ValueError("it has both a divisor_override and ceil_mode")
        means = average_pool(b, x, *args[:4], True)
        return b.scaled(means, math.prod(_each(args[0], _rank(b))) / args[5])
    # The qnnpack engine's own kernel counts the padding, whatever it is told.
    is_bytes = b.op == "avg_pool2d" and b.result.torch_dtype == torch.quint8
    in_qnnpack = is_bytes and not args[3] and torch.backends.quantized.engine == "qnnpack"
    attrs = {"ceil_mode": int(args[3]), "count_include_pad": int(args[4] or in_qnnpack)}
    return _spatial(b, "AveragePool", x, _rank(b), **_window(b, *args[:3]), **attrs)


def _pooled_to_one(x: Any, size: Ints) -> list[bool]:
    """Return which axes become 1, if that is all that an adaptive pool does."""
    whole = [is_constant(n, 1) for n in size]
    sides = zip(whole, size, x.shape[-len(size) :], strict=True)
    return (
        whole
        if any(whole) and all(one or (is_symbolic(n) and n == m) for one, n, m in sides)
        else []
    )


@translates(_in_all_ranks("adaptive_avg_pool{}", "_adaptive_avg_pool{}"))
def adaptive_average_pool(b: TorchBuilder, x: Any, size: Ints) -> str:
    if whole := _pooled_to_one(x, size):
        return _over_whole_axes(b, "Average", x, whole)
    return _spatial(b, "AdaptiveAveragePool", x, _rank(b), output_size=_each(size, _rank(b)))


@translates(_in_all_ranks("adaptive_max_pool{}"))
def adaptive_max_pool(b: TorchBuilder, x: Any, size: Ints) -> str:
    rank = _rank(b)
    if whole := _pooled_to_one(x, size):
        return _over_whole_axes(b, "Max", x, whole)
    lengths, size = pinned(x.shape[-rank:]), pinned(size)
    kernel, left = np.divmod(lengths, size)
    if not left.any():
        return _spatial(b, "MaxPool", x, rank, **_window(b, kernel.tolist(), None, [0]))
    y = b.real(x)
    for axis, (length, count) in enumerate(zip(lengths, size, strict=True), x.ndim - rank):
        edges = np.arange(count + 1)[:, None] * length
        starts, ends = edges[:-1] // count, -(-edges[1:] // count)
        windows = np.minimum(starts + np.arange((ends - starts).max()), ends - 1)
        y = b.add(
            "ReduceMax", b.add("Gather", y, windows, axis=axis), int64([axis + 1]), keepdims=0
        )
    return y


@translates("pad constant_pad_nd")
def pad(b: TorchBuilder, x: Any, amounts: Ints, *rest: Any) -> str:
    modes = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    mode, value = rest if b.op == "pad" else ("constant", *rest)
    backwards = [*amounts, *[0] * (2 * x.ndim - len(amounts))][::-1]
    fill = b.real(value or None, b.real_dtype)
    return b.add(
        "Pad", b.real(x), b.sizes(backwards[1::2] + backwards[::2]), fill, mode=modes[mode]
    )


def _affine(b: TorchBuilder, weight: Any, bias: Any, shape: Ints) -> list[str]:
    shape = next((x.shape for x in (weight, bias) if x is not None), shape)
    return [
        b.real(x) or b.graph.constant(np.full(pinned(shape), neutral, b.working_dtype))
        for x, neutral in ((weight, 1), (bias, 0))
    ]


@translates(_in_all_ranks("quantized.batch_norm{}") + " quantized.batch_norm")
def batch_norm(b: TorchBuilder, x: Any, weight: Any, bias: Any, *rest: Any) -> str:
    mean, variance, epsilon, *_ = rest
    inputs = *_affine(b, weight, bias, mean.shape), b.real(mean), b.real(variance)
    return b.add("BatchNormalization", b.real(x), *inputs, epsilon=epsilon)


@translates("_native_batch_norm_legit_no_training")
def exported_batch_norm(b: TorchBuilder, *args: Any) -> Any:
    *tensors, _, epsilon = args
    return batch_norm(b, *tensors, epsilon)


@translates("batch_norm instance_norm")
def float_norm(b: TorchBuilder, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, variance, use_input_statistics, _, epsilon, _ = rest
    if not use_input_statistics:
        return batch_norm(b, x, weight, bias, mean, variance, epsilon)
    if b.op == "batch_norm":
        raise ValueError("it uses the statistics of its batch; qnn needs running statistics")
    return instance_norm(b, x, weight, bias, epsilon)


@translates("quantized.instance_norm")
def instance_norm(b: TorchBuilder, x: Any, weight: Any, bias: Any, epsilon: float, *_: Any) -> Any:
    return group_norm(
        b, x, x.shape[1] if weight is None else weight.shape[0], weight, bias, epsilon
    )


@translates("group_norm quantized.group_norm")
def group_norm(
    b: TorchBuilder, x: Any, groups: int, weight: Any, bias: Any, eps: float, *_: Any
) -> str:
    affine = _affine(b, weight, bias, x.shape[1:2])
    return b.add("GroupNormalization", b.real(x), *affine, num_groups=groups, epsilon=eps)


@translates("native_group_norm")
def exported_group_norm(b: TorchBuilder, x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    return group_norm(b, x, rest[-2], weight, bias, rest[-1])


@translates("layer_norm native_layer_norm quantized.layer_norm")
def layer_norm(
    b: TorchBuilder, x: Any, shape: Ints, weight: Any, bias: Any, eps: float, *_: Any
) -> str:
    affine = _affine(b, weight, bias, shape)
    return b.add("LayerNormalization", b.real(x), *affine, axis=-len(shape), epsilon=eps)


@translates("rms_norm")
def rms_norm(b: TorchBuilder, x: Any, shape: Ints, weight: Any, eps: float | None) -> str:
    eps = float(np.finfo(b.working_dtype).eps) if eps is None else eps
    scale, _ = _affine(b, weight, None, shape)
    return b.add("RMSNormalization", b.real(x), scale, axis=-len(shape), epsilon=eps)


@translates("prelu quantized.prelu")
def prelu(b: TorchBuilder, x: Any, slope: Any, *_: Any) -> str:
    shape = int64([-1, *[1] * (x.ndim - 2)])
    return b.add("PRelu", b.real(x), b.add("Reshape", b.real(slope), shape))
