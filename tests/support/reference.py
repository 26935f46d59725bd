"""Convolution and linear layers in plain NumPy int64. They share no code with the engine."""

import numpy as np


def centred(q):
    """Return `values - zero_point` of a tensor quantized as a whole or along its first axis."""
    return (q.values.astype(np.int64).T - q.zero_point).T


def _products(pixels, weights, groups):
    """Multiply (..., in) by one tap's (out, in / groups)."""
    by_group = pixels.reshape(*pixels.shape[:-1], groups, weights.shape[1])
    sums = np.einsum("...gi,goi->...go", by_group, weights.reshape(groups, -1, weights.shape[1]))
    return sums.reshape(*pixels.shape[:-1], len(weights))


def _window(tap, sizes, stride, dilation):
    """Index the pixels that one tap meets, on the side of the layer that the stride applies to."""
    axes = zip(tap, sizes, stride, dilation, strict=True)
    return (slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in axes))


def convolution_sums(x, weight, stride, padding, dilation, groups):
    """`stride` and `dilation` have an entry for each axis, and `padding` a pair."""
    w, padded = centred(weight), np.pad(centred(x), [(0, 0), *padding, (0, 0)])
    reach = (np.array(w.shape[1:-1]) - 1) * dilation + 1
    sizes = (padded.shape[1:-1] - reach) // stride + 1
    return sum(
        _products(padded[_window(tap, sizes, stride, dilation)], w[(slice(None), *tap)], groups)
        for tap in np.ndindex(w.shape[1:-1])
    )


def transposed_sums(x, weight, stride, padding, dilation, groups, output_padding):
    """Each input pixel adds a scaled copy of the kernel to the output; padding crops that."""
    w, pixels, sizes = centred(weight), centred(x), np.array(x.shape[1:-1])
    full = (sizes - 1) * stride + (np.array(w.shape[1:-1]) - 1) * dilation + 1 + output_padding
    sums = np.zeros((len(pixels), *full, len(w)), np.int64)
    for tap in np.ndindex(w.shape[1:-1]):
        products = _products(pixels, w[(slice(None), *tap)], groups)
        sums[_window(tap, sizes, stride, dilation)] += products
    kept = (slice(before, n - after) for n, (before, after) in zip(full, padding, strict=True))
    return sums[(slice(None), *kept)]


def linear_sums(x, weight):
    return centred(x) @ centred(weight).T


def requantize(
    sums, x, weight, bias, *, output_scale, output_zero_point, output_dtype=None, activation=None
):
    """Turn exact sums into output values. An int32 bias must have the scale of the sums."""
    unit = np.float32(x.scale) * np.float32(weight.scale)
    if hasattr(bias, "values"):
        sums = sums + bias.values
    elif bias is not None:
        sums = sums + np.rint(np.asarray(bias, np.float64) / np.float64(unit)).astype(np.int64)
    steps = np.rint(sums.astype(np.float32) * (unit / np.float32(output_scale)))
    if activation in ("relu", "relu6"):
        steps = np.maximum(steps, 0)
    if activation == "relu6":
        steps = np.minimum(steps, np.rint(np.float32(6) / np.float32(output_scale)))
    limits = np.iinfo(output_dtype or x.dtype)
    return np.clip(steps + output_zero_point, limits.min, limits.max).astype(limits.dtype)
