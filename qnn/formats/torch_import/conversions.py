"""Quantizing and dequantizing, of quantized tensors and as the operators that PT2E writes."""

from typing import Any

import numpy as np

from qnn.arrays import Array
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


@translates("quantized_decomposed.quantize_per_tensor")
def quantize(b: TorchBuilder, x: Any, scale: Any, zero_point: Any, *rest: Any) -> str:
    dtype, limits = b.result.dtype, [_parameter(limit).item() for limit in rest[:2]]
    grid = _parameter(scale).reshape(()), _parameter(zero_point).reshape(()).astype(dtype)
    y = b.quantize(b.real(x), *grid)
    whole_range = limits == [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return y if whole_range else b.add("Clip", y, *np.array(limits, dtype))


@translates("quantized_decomposed.dequantize_per_tensor")
def dequantize(b: TorchBuilder, x: Any, scale: Any, zero_point: Any, *_: Any) -> str:
    return b.dequantized(x, _parameter(scale).reshape(()), _parameter(zero_point).reshape(()))


@translates("quantized_decomposed.dequantize_per_channel")
def dequantize_channels(b: TorchBuilder, x: Any, scales: Any, zero_points: Any, *rest: Any) -> str:
    return b.dequantized(x, _parameter(scales), _parameter(zero_points), rest[0])
