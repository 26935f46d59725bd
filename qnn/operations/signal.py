"""Audio front ends. A signal's last axis holds a real value, or a real and an imaginary one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qnn.arrays import Array, DType, Shape
from qnn.kernels.convolution.floating import FloatFilter
from qnn.kernels.convolution.geometry import NO_WINDOW
from qnn.kernels.matrix.floating import Ending
from qnn.operations.dtypes import DTYPES
from qnn.operations.float_layers import float_type, in_float32
from qnn.operations.record import Operation, family, or_same_rank, value_of
from qnn.operations.site import Input, Native, Site, Unsupported
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, View
from qnn.shapes.geometry import normal_axis
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType, is_known, unknown

Emit = Callable[[Schedule, View], View]
LARGEST_MATRIX = 1 << 21  # elements: a real frame of 1024 samples


def _to_numbers(x: Array) -> Array:
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis has size {x.shape[-1]}; it must be 1 (real) or 2")
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _transform(values: Array, length: int, axis: int, onesided: int) -> Array:
    spectrum = (np.fft.rfft if onesided else np.fft.fft)(values, length, axis)
    return np.stack([spectrum.real, spectrum.imag], -1)


def dft(
    x: Array,
    length: Array | None = None,
    axis: Array | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    along, values = normal_axis(-2 if axis is None else axis.item(), x.ndim), _to_numbers(x)
    whole = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    count = whole if length is None else length.item()
    check_result_shape((*x.shape[:along], count, *x.shape[along + 1 :]))
    if not inverse:
        return _transform(values, count, along, onesided).astype(x.dtype)
    if onesided:
        return np.fft.irfft(values, count, along)[..., None].astype(x.dtype)
    signal = np.fft.ifft(values, count, along)
    return np.stack([signal.real, signal.imag], -1).astype(x.dtype)


def stft(
    x: Array,
    step: Array,
    window: Array | None = None,
    length: Array | None = None,
    *,
    onesided: int = 1,
) -> Array:
    values = x if x.ndim == 2 else _to_numbers(x)  # PyTorch exports leave out the last axis.
    if length is not None:
        count = length.item()
    else:
        count = values.shape[1] if window is None else len(window)
    frames = sliding_window_view(values, count, 1)[:, :: step.item()]
    check_result_shape(frames.shape)
    weighted = frames if window is None else frames * window
    return _transform(weighted, count, 2, onesided).astype(x.dtype)


def _cosine_window(size: Array, periodic: int, dtype: int, *coefficients: float) -> Array:
    (count,) = check_result_shape((size.item(),))
    phase = 2 * np.pi * np.arange(count) / (count if periodic else count - 1)
    terms = (weight * np.cos(order * phase) for order, weight in enumerate(coefficients))
    return np.asarray(sum(terms), DTYPES[dtype])


def blackman_window(size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


def hamming_window(
    size: Array,
    *,
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
    output_datatype: int = 1,
    periodic: int = 1,
) -> Array:
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


def hann_window(size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


def mel_weight_matrix(
    bands: Array, length: Array, rate: Array, low: Array, high: Array, *, output_datatype: int = 1
) -> Array:
    bins, count = check_result_shape((length.item() // 2 + 1, bands.item()))
    low_mel, high_mel = (2595 * np.log10(1 + edge.item() / 700) for edge in (low, high))
    mels = np.linspace(low_mel, high_mel, count + 2, endpoint=False)
    edges = (length.item() + 1) * 700 * (10 ** (mels / 2595) - 1) // rate.item()
    offset = np.arange(bins)[:, None] - edges[1:-1]
    width = np.maximum(np.where(offset < 0, np.diff(edges)[:-1], np.diff(edges)[1:]), 1)
    return np.asarray(np.maximum(1 - np.abs(offset) / width, 0), DTYPES[output_datatype])


def _as_product(transform: Callable[[Array], Array], inputs: int, outputs: int) -> Emit:
    """Return steps that apply a linear function to rows of (length, 1 or 2) floats.

    Its matrix is what it makes of unit vectors. Frames are short, so a product is fast enough.
    """
    if not 0 < inputs * max(inputs, outputs) <= LARGEST_MATRIX:
        raise Unsupported(f"its frames have {inputs} values, which is too long for a product")
    matrix = transform(np.eye(inputs)).reshape(inputs, -1).T.astype(FLOAT32)
    layer, ending = FloatFilter(matrix, NO_WINDOW), Ending.of(np.zeros(len(matrix)))

    def emit(schedule: Schedule, rows: View) -> View:
        flat = schedule.reshape(rows, (*rows.shape[:-2], rows.shape[-2] * rows.shape[-1]))
        return layer.emit_linear(schedule, flat, ending)

    return emit


def _constants(*inputs: Input | None) -> list[Array | None]:
    for x in filter(None, inputs):
        if x.real() is None:
            raise Unsupported(f"its input {x.name!r} is not a constant")
    return [x.real() if x else None for x in inputs]


def _fixed_size(x: Input, axis: int) -> int:
    if x.dims is None or not is_known([x.shape[axis]]):
        raise Unsupported(f"axis {axis} of {x.name!r} has no fixed size")
    return x.shape[axis]


def _prepare_dft(site: Site, x: Input, *arguments: Input | None, **attrs: int) -> Native:
    if attrs.get("inverse") and not attrs.get("onesided"):
        # ONNX's conformance test of this form holds it to the rounding errors of NumPy's FFT.
        raise Unsupported("it is an inverse with complex results")
    length, axis = (*_constants(*arguments), None, None)[:2]
    parts, along = _fixed_size(x, -1), normal_axis(-2 if axis is None else axis.item(), x.ndim)
    size, dtype = _fixed_size(x, along), float_type(x)
    product = _as_product(
        lambda units: dft(units.reshape(-1, size, parts), length, None, **attrs),
        size * parts,
        2 * (size if length is None else length.item()),
    )
    result_parts = 1 if attrs.get("inverse") else 2
    order = [*(each for each in range(x.ndim - 1) if each != along), along, x.ndim - 1]

    def emit(schedule: Schedule, x: View) -> View:
        y = product(schedule, x.transpose(order))
        y = schedule.reshape(y, (*y.shape[:-1], y.shape[-1] // result_parts, result_parts))
        return y.transpose(np.argsort(order).tolist())

    return Native(in_float32(emit, dtype), (x,))


def _prepare_stft(site: Site, x: Input, *arguments: Input | None, **attrs: int) -> Native:
    step, window, length = (*_constants(*arguments), None, None)[:3]
    assert step is not None
    parts, hop, dtype = 1 if x.rank == 2 else _fixed_size(x, -1), step.item(), float_type(x)
    if hop < 1:
        raise ValueError(f"frame_step is {hop}; it must be positive")
    if length is not None:
        size = length.item()
    else:
        size = _fixed_size(x, 1) if window is None else len(window)
    product = _as_product(
        lambda units: stft(units.reshape(-1, size, parts), step, window, length, **attrs),
        size * parts,
        2 * size,
    )

    def emit(schedule: Schedule, x: View) -> View:
        if x.shape[1] < size:
            raise ValueError(f"the signal is shorter than a frame of {size}")
        x = schedule.contiguous(x)
        counts, sample = (x.shape[0], (x.shape[1] - size) // hop + 1), 4 * parts
        strides = (x.strides[0], hop * sample, sample, 4)
        y = product(schedule, replace(x, shape=(*counts, size, parts), strides=strides))
        return schedule.reshape(y, (*counts, y.shape[-1] // 2, 2))

    return Native(in_float32(emit, dtype), (x,))


_WINDOWS = {
    "BlackmanWindow": blackman_window,
    "HammingWindow": hamming_window,
    "HannWindow": hann_window,
}


def _transformed_axis(x: TensorType, length: Any = None, axis: TensorType | None = None) -> int:
    return normal_axis(-2 if axis is None else value_of(axis).item(), x.ndim)


def _spectrum_shape(
    x: TensorType, length: Any = None, axis: Any = None, *, inverse: int = 0, onesided: int = 0
) -> Shape:
    along = _transformed_axis(x, length, axis)
    whole = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    count = whole if length is None else value_of(length).item()
    count = count // 2 + 1 if onesided and not inverse else count
    return (*x.shape[:along], count, *x.shape[along + 1 : -1], 1 if inverse and onesided else 2)


def _spectrum_axes(axis: int, index: int, result: TensorType, /, *inputs: Any, **attrs: int) -> Any:
    return None if index or axis in (_transformed_axis(*inputs), result.ndim - 1) else axis


def _stated_dtype(*inputs: TensorType, output_datatype: int = 1, **attrs: Any) -> DType:
    return DTYPES[output_datatype]


OPERATIONS = {
    **family(_WINDOWS, shapes=lambda size, **attrs: (unknown(),), dtypes=_stated_dtype),
    "DFT": Operation(
        dft, or_same_rank(_spectrum_shape), axes=_spectrum_axes, floating=_prepare_dft
    ),
    "MelWeightMatrix": Operation(
        mel_weight_matrix, lambda *_, **attrs: (unknown(), unknown()), _stated_dtype, widens=False
    ),
    "STFT": Operation(
        stft, lambda x, *_, **attrs: (x.shape[0], unknown(), unknown(), 2), floating=_prepare_stft
    ),
}
