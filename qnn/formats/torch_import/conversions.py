"""Quantizing and dequantizing, of quantized tensors and as the operators that PT2E writes."""

from typing import Any

import numpy as np

from qnn.arrays import Array, DType, int64
from qnn.formats.torch_import.calls import Value, array_of
from qnn.formats.torch_import.sizes import pinned, torch
from qnn.formats.torch_import.translation import TorchBuilder, translates


def _parameter(x: Any) -> Array:
    if isinstance(x, Value):
        if x.follows_from is None:
            raise ValueError("its scale or zero point depends on the input")
        x.pin()
        x = x.data
    return array_of(x) if isinstance(x, torch.Tensor) else np.array(0 if x is None else pinned(x))


@translates("quantize_per_tensor dequantize")
def convert(b: TorchBuilder, x: Any, *options: Any) -> str:
    for parameter in options[:2]:
        _parameter(parameter)
    return b.real(x)


@translates("quantized_decomposed.choose_qparams", stored=True)
def choose_grid(b: TorchBuilder, x: Any, low: int, high: int, least: float, *_: Any) -> list[str]:
    values, zero = b.add("Reshape", b.real(x), int64([-1])), np.float32(0)
    lowest = b.add("Min", b.add("ReduceMin", values), zero)
    span = b.add("Sub", b.add("Max", b.add("ReduceMax", values), zero), lowest)
    scale = b.add("Max", b.add("Div", span, np.float32(high - low)), np.float32(least))
    offset = b.add("Sub", np.float32(low), b.add("Round", b.add("Div", lowest, scale)))
    offset = b.add("Clip", offset, np.float32(low), np.float32(high))
    return [b.cast(name, y.dtype) for name, y in zip((scale, offset), b.call.results, strict=True)]


def _is_dynamic(scale: Any) -> bool:
    return isinstance(scale, Value) and scale.follows_from is None


def _dynamic_grid(b: TorchBuilder, scale: Any, zero_point: Any, dtype: DType) -> list[str]:
    pairs = (scale, np.dtype(np.float32)), (zero_point, dtype)
    return [b.add("Reshape", b.real(*pair), int64([])) for pair in pairs]


@translates("quantized_decomposed.quantize_per_tensor")
def quantize(b: TorchBuilder, x: Any, scale: Any, zero_point: Any, *rest: Any) -> str:
    dtype, limits = b.result.dtype, [_parameter(limit).item() for limit in rest[:2]]
    if _is_dynamic(scale):
        y = b.add("QuantizeLinear", b.real(x), *_dynamic_grid(b, scale, zero_point, dtype))
    else:
        grid = _parameter(scale).reshape(()), _parameter(zero_point).reshape(()).astype(dtype)
        y = b.quantize(b.real(x), *grid)
    whole_range = limits == [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return y if whole_range else b.add("Clip", y, *np.array(limits, dtype))


@translates("quantized_decomposed.dequantize_per_tensor")
def dequantize(b: TorchBuilder, x: Any, scale: Any, zero_point: Any, *_: Any) -> str:
    if _is_dynamic(scale):
        return b.add("DequantizeLinear", b.raw(x), *_dynamic_grid(b, scale, zero_point, x.dtype))
    return b.dequantized(x, _parameter(scale).reshape(()), _parameter(zero_point).reshape(()))


def dynamic_operand(b: TorchBuilder, x: Any, weight: Any) -> Any:
    """If PT2E quantizes a layer dynamically, return its input before that rounds it; or None."""

    def source(y: Any, op: str) -> list[Any]:
        call = b.sources.get(y.number) if isinstance(y, Value) else None
        return (
            call.args if call and call.op.startswith(f"quantized_decomposed.{op}") else [None] * 2
        )

    original, scale = source(source(x, "dequantize")[0], "quantize")[:2]
    has_integers = isinstance(source(weight, "dequantize")[0], torch.Tensor)
    return original if has_integers and source(scale, "choose_qparams")[0] is original else None


@translates("quantized_decomposed.dequantize_per_channel")
def dequantize_channels(b: TorchBuilder, x: Any, scales: Any, zero_points: Any, *rest: Any) -> str:
    return b.dequantized(x, _parameter(scales), _parameter(zero_points), rest[0])
