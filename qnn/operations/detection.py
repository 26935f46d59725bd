"""Operations on boxes."""

import math
from typing import Any

import numpy as np

from qnn.arrays import Array, Shape
from qnn.operations.record import Operation
from qnn.runtime.view import INT64
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import TensorType, unknown


def suppress(low: Array, high: Array, order: Array, limit: int, threshold: float) -> list[int]:
    """Keep boxes in `order`, each time dropping those that overlap the kept one too much."""
    areas = (high - low).prod(1)
    kept: list[int] = []
    while order.size and len(kept) < limit:
        best, order = order[0], order[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])
        shared = np.maximum(sides, 0).prod(1)
        order = order[~(shared / (areas[best] + areas[order] - shared) > threshold)]
    return kept


def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    limit = 0 if max_per_class is None else max_per_class.item()
    overlap = 0 if iou_threshold is None else iou_threshold.item()
    least = -np.inf if score_threshold is None else score_threshold.item()
    selected = []
    for image, label in np.ndindex(*scores.shape[:2]):
        candidates = np.flatnonzero(scores[image, label] > least)
        order = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = suppress(low[image], high[image], order, limit, overlap)
        selected += [(image, label, box) for box in kept]
    return np.array(selected, np.int64).reshape(-1, 3)


def _samples(start: float, length: float, bins: int, ratio: int, size: int) -> tuple[Array, Array]:
    """Return the two pixels and weights of each sample along one axis, as (bins, samples, 2)."""
    count = ratio if ratio > 0 else max(1, math.ceil(length / bins))
    check_result_shape((bins, count))
    position = start + (np.arange(bins * count).reshape(bins, count) + 0.5) * length / bins / count
    inside = (position >= -1) & (position <= size)
    fraction, pixel = np.modf(position.clip(0, size - 1))
    pixels = np.stack([pixel, np.minimum(pixel + 1, size - 1)], -1).astype(np.int64)
    return pixels, np.stack([1 - fraction, fraction], -1) * inside[..., None]


def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    shape = check_result_shape((len(rois), x.shape[1], output_height, output_width))
    result = np.empty(shape, x.dtype)
    centred = coordinate_transformation_mode == "half_pixel"
    for out, roi, image in zip(result, rois, batch_indices, strict=True):
        left, top, right, bottom = roi * spatial_scale - 0.5 * centred
        height, width = (side if centred else max(side, 1) for side in (bottom - top, right - left))
        rows, row_weights = _samples(top, height, output_height, sampling_ratio, x.shape[2])
        columns, column_weights = _samples(left, width, output_width, sampling_ratio, x.shape[3])
        check_result_shape((x.shape[1], rows.size, columns.size))
        terms = x[image][:, rows[..., None, None, None], columns]
        terms = terms * np.multiply.outer(row_weights, column_weights)
        out[...] = terms.max((2, 3, 5, 6)) if mode == "max" else terms.sum((3, 6)).mean((2, 4))
    return result


def _roi_shape(
    x: TensorType,
    rois: TensorType,
    *others: Any,
    output_height: int = 1,
    output_width: int = 1,
    **attrs: Any,
) -> Shape:
    return rois.shape[0], x.shape[1], output_height, output_width


OPERATIONS = {
    "NonMaxSuppression": Operation(
        non_max_suppression, lambda *_, **attrs: (unknown(), 3), (INT64,)
    ),
    "RoiAlign": Operation(roi_align, _roi_shape),
}
