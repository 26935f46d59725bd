"""The operators of TFLite that ONNX cannot express."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.operations.detection import suppress
from qnn.operations.functions import sigmoid
from qnn.operations.linear import linear
from qnn.operations.normalization import layer_normalization
from qnn.operations.record import Operation
from qnn.runtime.view import FLOAT32, INT32
from qnn.shapes.limits import check_result_shape
from qnn.shapes.types import unknown

_ACTIVATIONS: dict[str, Callable[[Array], Any]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: x.clip(0, 6),
    "relu_n1_to_1": lambda x: x.clip(-1, 1),
    "tanh": np.tanh,
}
_LSTM_NORM_EPSILON = 1e-8  # LiteRT's


def sequence_lstm(
    x: Array,
    hidden: Array,
    cell: Array,
    weight: Array,
    recurrent_weight: Array,
    bias: Array,
    peepholes: Array | None = None,
    norm: Array | None = None,
    projection: Array | None = None,
    projection_bias: Array | None = None,
    *,
    activation: str,
    cell_clip: float,
    projection_clip: float,
    input_clip: float = np.inf,
    hidden_step: float = 0.0,
) -> tuple[Array, Array, Array]:
    """Return the outputs for x (time, batch, features), then the last hidden and cell states.

    Weights hold the input, forget, cell and output gates in turn, and are indexed from the end,
    because the input gate may be missing: it is then one minus the forget gate.

    The integer cell saturates a gate's input and bias at `input_clip` before it adds the recurrent
    part, and feeds back a multiple of `hidden_step`.
    """
    squash, cells = _ACTIVATIONS[activation], cell.shape[-1]
    biases, width = bias.reshape(-1, cells), recurrent_weight.shape[1]
    hidden, cell = hidden.reshape(-1, width), cell.reshape(-1, cells)

    def gate(sums: Array, index: int, peephole: int | None, cell: Array) -> Any:
        total = sums[:, index]
        if peepholes is not None and peephole is not None:
            total = total + peepholes.reshape(-1, cells)[peephole] * cell
        if norm is not None:
            scale = norm.reshape(-1, cells)[index]
            total = layer_normalization(total, scale, epsilon=_LSTM_NORM_EPSILON)[0]
        return total + biases[index]

    outputs = np.empty(check_result_shape((*x.shape[:2], width)), x.dtype)
    inputs = linear(x, weight).clip(-input_clip - bias, input_clip - bias)
    for output, driven in zip(outputs, inputs, strict=True):
        sums = (driven + linear(hidden, recurrent_weight)).reshape(-1, *biases.shape)
        forget = sigmoid(gate(sums, -3, -2, cell))
        admit = sigmoid(gate(sums, -4, -3, cell)) if len(biases) == 4 else 1 - forget
        cell = forget * cell + admit * squash(gate(sums, -2, None, cell))
        cell = cell.clip(-cell_clip, cell_clip)
        hidden = sigmoid(gate(sums, -1, -1, cell)) * squash(cell)
        if projection is not None:
            hidden = linear(hidden, projection, projection_bias)
            hidden = hidden.clip(-projection_clip, projection_clip)
        if hidden_step:
            hidden = np.rint(hidden / hidden_step) * hidden_step
        output[...] = hidden
    return outputs, hidden, cell


def _best_boxes(boxes: Array, scores: Array, eligible: Array, limit: int, overlap: float) -> Array:
    candidates = np.flatnonzero(eligible)
    order = candidates[np.argsort(-scores[candidates], kind="stable")]
    first, second = boxes[:, :2], boxes[:, 2:]
    kept = suppress(np.minimum(first, second), np.maximum(first, second), order, limit, overlap)
    return np.array(kept, np.int64)


def _padded(values: Array, count: int, dtype: type = np.float32) -> Array:
    result: Array = np.zeros(check_result_shape((count, *values.shape[1:])), dtype)
    result[: len(values)] = values
    return result


def padded_non_max_suppression(
    boxes: Array, scores: Array, limit: Array, iou_threshold: Array, score_threshold: Array
) -> tuple[Array, Array, Array]:
    """Return `limit` indices and scores, then how many of them are real."""
    overlap = np.nextafter(iou_threshold, -np.inf).item()  # reaching the threshold suppresses
    kept = _best_boxes(boxes, scores, scores > score_threshold, limit.item(), overlap)
    count = np.array(len(kept), np.int32)
    return _padded(kept, limit.item(), np.int32), _padded(scores[kept], limit.item()), count


def detection_postprocess(
    encodings: Array,
    scores: Array,
    anchors: Array,
    *,
    box_scales: Sequence[float],
    classes: int,
    max_detections: int,
    classes_per_detection: int,
    detections_per_class: int,
    per_class: int,
    score_threshold: float,
    iou_threshold: float,
) -> tuple[Array, ...]:
    """Decode one image's SSD outputs into boxes, classes, scores and a count, padded with 0."""
    if len(encodings) != 1 or not 0 < classes <= scores.shape[2]:
        raise ValueError(f"it takes one image with {classes} scores for each box")
    offsets = encodings[0, :, :4] / np.array(box_scales)
    centres = (offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(np.float32)
    halves = (np.exp(offsets[:, 2:]) * anchors[:, 2:] / 2).astype(np.float32)
    boxes = np.concatenate([centres - halves, centres + halves], axis=1)
    scores = scores[0, :, -classes:]  # without the background

    def select(column: Array, limit: int) -> Array:
        return _best_boxes(boxes, column, column >= score_threshold, limit, iou_threshold)

    if per_class:
        found = [select(column, min(detections_per_class, max_detections)) for column in scores.T]
        rows = np.concatenate(found)
        labels = np.repeat(np.arange(classes), [len(kept) for kept in found])
        best = np.argsort(-scores[rows, labels], kind="stable")[:max_detections]
        rows, labels, count = rows[best], labels[best], len(best)
    else:
        kept = select(scores.max(axis=1), max_detections)
        ranked = np.argsort(-scores[kept], axis=1, kind="stable")[:, :classes_per_detection]
        rows, labels, count = kept.repeat(ranked.shape[1]), ranked.ravel(), len(kept)
    room = max_detections * classes_per_detection
    results = (_padded(part, room)[None] for part in (boxes[rows], labels, scores[rows, labels]))
    return *results, np.array([count], np.float32)


OPERATIONS = {
    "DetectionPostProcess": Operation(detection_postprocess, dtypes=(FLOAT32,)),
    "PaddedNonMaxSuppression": Operation(
        padded_non_max_suppression, dtypes=(INT32, FLOAT32, INT32)
    ),
    "SequenceLSTM": Operation(
        sequence_lstm,
        lambda x, *_, **attrs: [
            (*x.shape[:2], unknown()),
            *[(x.shape[1], unknown()) for _ in "hc"],
        ],
    ),
}
