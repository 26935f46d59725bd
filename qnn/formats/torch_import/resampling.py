"""`interpolate` and `grid_sample`.

PyTorch has two kernels for `interpolate`, one that works pixel by pixel and one axis by axis. They
differ in the factors that they take shortcuts for, and in the pixel that is nearest to a boundary.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qnn.formats.torch_import.sizes import Expression, pinned, symbolic, unchecked
from qnn.formats.torch_import.translation import TorchBuilder, translates

SMALL_IMAGE = 128  # up to this height plus width of the result, the kernel works by pixels
EXACT_FACTORS = 40  # whole factors up to this pick the same pixels however they are rounded
MARGIN = 2**-22  # more than float32 can err in a factor and its product with a size


def _result_sizes(x: Any, factors: Sequence[float]) -> list[Any]:
    return [math.floor(size * factor) for size, factor in zip(x.shape[2:], factors, strict=True)]


def _is_channels_last(x: Any) -> bool:
    return getattr(x, "channels_last", False)


def _is_unchanged(x: Any, sizes: Sequence[Any]) -> Any:
    return symbolic("eq", sum(abs(m - n) for m, n in zip(x.shape[2:], sizes, strict=True)), 0)


def _works_by_pixels(x: Any, sizes: Sequence[Any]) -> Expression:
    # The layout is the example's, but a tensor with one pixel has every layout.
    by_layout = _is_channels_last(x) and unchecked(x.shape[1]) > 3
    by_size = symbolic("le", sum(sizes), SMALL_IMAGE) if x.ndim == 4 else False
    return Expression.apply("or", by_layout, by_size)


def _is_whole(factor: float) -> bool:
    return factor == int(factor) and factor <= EXACT_FACTORS


def _shortcut(size: Any, result: Any, factor: float, whole: int, allowed: Any = True) -> Any:
    """Return `whole` in place of a factor if that gives a result of the same size."""
    if not whole < factor < whole + 1:
        return factor
    taken = symbolic("and", allowed, symbolic("eq", result, whole * size))
    return symbolic("where", taken, float(whole), factor)


def _resize(b: TorchBuilder, x: Any, factors: str, sizes: str, **attrs: Any) -> str:
    return b.add("Resize", b.real(x), "", factors, sizes, axes=tuple(range(2, x.ndim)), **attrs)


def _reals(b: TorchBuilder, factors: Sequence[Any]) -> str:
    return b.shapes.vector([Expression.of(factor) for factor in factors], float)


def _factors(size: Sequence[int] | None, rest: Sequence[Any]) -> list[float]:
    """The operators take sizes or a list of factors; a lower overload takes both."""
    if size and any(factor is not None for factor in rest):
        raise ValueError("it has both sizes and scale factors")
    return [] if size else [float(factor) for factor in pinned(rest[0])]


@translates(" ".join(f"upsample_nearest{n}d _upsample_nearest_exact{n}d" for n in (1, 2, 3)))
def nearest(b: TorchBuilder, x: Any, size: Sequence[int] | None, *rest: Any) -> str:
    factors, exact = _factors(size, rest), "exact" in b.op
    attrs = {"mode": "nearest", "nearest_mode": "floor"}
    if factors and all(map(_is_whole, factors)):
        attrs["coordinate_transformation_mode"] = "asymmetric"
        return _resize(b, x, b.cast(_reals(b, factors), np.float32), "", **attrs)
    results, is_quantized = size or _result_sizes(x, factors), b.result.scale is not None
    by_pixels = _works_by_pixels(x, results)
    axes = list(zip(x.shape[2:], results, factors, strict=False))
    if is_quantized and axes:  # its kernel has one shortcut: for a result of the input's shape
        factors = [_shortcut(*axis, 1, _is_unchanged(x, results)) for axis in axes]
    elif not exact:
        factors = [_shortcut(*axis, 2 if axis[2] > 2 else 1, by_pixels) for axis in axes]
    transformation = "float32_asymmetric"
    if exact and (is_quantized or by_pixels.example):
        transformation = "float32_half_pixel_for_nn"
    elif exact:
        transformation, attrs["nearest_mode"] = "float32_half_pixel", "round_prefer_ceil"
    targets = ("", b.sizes(size)) if size else (_reals(b, factors), "")
    return _resize(b, x, *targets, coordinate_transformation_mode=transformation, **attrs)


def _fitted(size: Any, result: Any, factor: float, copies: Any) -> Any:
    """Return a factor that gives PyTorch's size even in float32, and 1 where that copies."""
    fitted = factor
    if not _is_whole(factor * 8):
        lowest, highest = result / size * (1 + MARGIN), (result + 1) / size * (1 - MARGIN)
        fitted = symbolic("min", symbolic("max", factor, lowest), highest)
    if copies is False or not 1 < factor < 2:
        return fitted
    return symbolic("where", symbolic("and", copies, symbolic("eq", result, size)), 1.0, fitted)


@translates("upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d")
@translates("_upsample_bilinear2d_aa _upsample_bicubic2d_aa")
def smooth(b: TorchBuilder, x: Any, size: Sequence[int] | None, aligned: bool, *rest: Any) -> str:
    factors, is_cubic, antialias = _factors(size, rest), "cubic" in b.op, b.op.endswith("aa")
    attrs: dict[str, Any] = {"mode": "cubic" if is_cubic else "linear"}
    attrs["coordinate_transformation_mode"] = "align_corners" if aligned else "half_pixel"
    if antialias:
        if aligned:
            raise ValueError("it has both antialias and align_corners")
        attrs |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    results = size or _result_sizes(x, factors)
    if size or aligned:  # ONNX would align to the size before rounding
        return _resize(b, x, "", b.sizes(results), **attrs)
    copies: Any = antialias or not is_cubic
    if b.result.scale is not None:
        copies = not _is_channels_last(x) and _is_unchanged(x, results)
    fitted = [_fitted(*axis, copies) for axis in zip(x.shape[2:], results, factors, strict=True)]
    return _resize(b, x, b.cast(_reals(b, fitted), np.float32), "", **attrs)


@translates("grid_sampler_2d")
def grid_sample(b: TorchBuilder, x: Any, grid: Any, mode: int, padding: int, aligned: bool) -> str:
    return b.add(
        "GridSample",
        b.real(x),
        b.real(grid),
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=int(aligned),
    )
