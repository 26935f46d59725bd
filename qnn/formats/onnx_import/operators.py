"""ONNX operators whose inputs, attributes or meaning differ from the Graph's.

A converter adds the nodes that stand for one operator, the last of which gives its result.
"""

import json
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnn.arrays import Array
from qnn.errors import ModelError
from qnn.formats.builder import GraphBuilder
from qnn.formats.onnx_import.tensors import bits_of, dtype_of
from qnn.graph.ir import Graph, Operand
from qnn.graph.sizes import Sizes
from qnn.operations import reduction


@dataclass
class OnnxOp:
    """An ONNX node on its way into a graph. Converters may change its inputs and attributes."""

    builder: GraphBuilder
    sizes: Sizes
    opset: int
    op: str
    name: str
    inputs: list[str]
    outputs: tuple[str, ...]
    attrs: dict[str, Any]
    shared: MutableMapping[object, str]
    """Tensors that earlier operators made and that this one may read, by what they hold."""

    def __str__(self) -> str:
        return f"{self.op} node {self.name!r}"

    @property
    def graph(self) -> Graph:
        return self.builder.graph

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    def step(self, op: str, *inputs: Operand, **attrs: Any) -> str:
        """Add an intermediate node."""
        return self.builder.add(op, *inputs, name=f"{self.name}/{op}", **attrs)

    def main_step(self, op: str, *inputs: Operand, **attrs: Any) -> str:
        """Add the intermediate node that does the work, and so bears the operator's name."""
        return self.builder.add(op, *inputs, name=self.name, **attrs)

    def finish(self, op: str, *inputs: Operand, **attrs: Any) -> None:
        """Add the node that writes the operator's outputs."""
        self.builder.write(op, inputs, self.outputs, **attrs)

    def keep(self) -> None:
        self.finish(self.op, *self.inputs, **self.attrs)


Converter = Callable[[OnnxOp], None]


FIT_FRAME = "qnn: the end of a FitFrame "
"""With its name, input and attributes, the note on the last node as which qnn exports that."""


def fit_frame(node: OnnxOp, note: str) -> None:
    name, frames, attrs = json.loads(note.removeprefix(FIT_FRAME))
    if frames not in node.graph.names:  # Another tool has renamed it.
        return node.keep()
    attrs["size"] = tuple(attrs["size"])
    return node.finish("FitFrame", frames, name=name, **attrs)


def _attributes_to_inputs(**dtypes: type[np.generic]) -> Converter:
    """Convert an operator whose later inputs were attributes in older opsets."""

    def convert(node: OnnxOp) -> None:
        if not dtypes.keys().isdisjoint(node.attrs):
            moved = [
                np.array(node.attrs.pop(name), dtype) if name in node.attrs else ""
                for name, dtype in dtypes.items()
            ]
            return node.finish(node.op, node.input(0), *moved, **node.attrs)
        return node.keep()

    return convert


def ignoring(*names: str) -> Converter:
    """Drop attributes that matter only to types that qnn lacks, or to intermediate precision."""

    def convert(node: OnnxOp) -> None:
        for name in names:
            node.attrs.pop(name, None)
        for name in ("to", "dtype", "output_dtype"):
            if node.attrs.get(name):
                dtype_of(node.attrs[name], f"the output of {node}")
        node.keep()

    return convert


def _cast(node: OnnxOp) -> None:
    if node.op == "CastLike" and bits_of(node.sizes.dtype(node.inputs[1])):
        raise ModelError(f"{node} casts to integers of less than 8 bits, which only store weights")
    ignoring("saturate", "round_mode")(node)


def _constant(node: OnnxOp) -> None:
    ((kind, value),) = node.attrs.items()
    if kind.startswith(("value_float", "value_int")):
        value = np.array(value, np.float32 if "float" in kind else np.int64)
    if not isinstance(value, np.ndarray):
        raise ModelError(f"{node} has a {kind}; qnn supports dense numeric constants")
    if node.outputs[0] in node.graph.constants:
        raise ModelError(f"{node} writes {node.outputs[0]!r}, which is already defined")
    node.graph.constants[node.outputs[0]] = value


def _refuse_training(node: OnnxOp) -> None:
    raise ModelError(f"{node} is in training mode; export the model for inference")


def _dropout(node: OnnxOp) -> None:
    training = node.graph.constants.get(node.input(2))
    if node.input(2) and (training is None or training.any()):
        _refuse_training(node)
    for mask in node.outputs[1:]:
        node.step("ConstantOfShape", node.step("Shape", node.inputs[0]), np.True_, output=mask)
    node.main_step("Identity", node.inputs[0], output=node.outputs[0])


def _batch_normalization(node: OnnxOp) -> None:
    if node.attrs.get("training_mode") or len(node.outputs) > 1:
        _refuse_training(node)
    ignoring("momentum", "spatial", "training_mode")(node)


def _group_normalization(node: OnnxOp) -> None:
    if node.opset >= 21:
        return ignoring("stash_type")(node)
    x, scale, bias = node.inputs  # One value for each group, not for each channel.
    groups = node.step("Reshape", x, np.array([0, node.attrs.pop("num_groups"), -1]))
    result = node.main_step("InstanceNormalization", groups, scale, bias, **node.attrs)
    return node.finish("Reshape", result, node.step("Shape", x))


def is_last_axis(node: OnnxOp, axis: int) -> bool:
    return axis == -1 or axis + 1 == node.sizes.rank(node.inputs[0])


def _softmax(node: OnnxOp) -> None:
    """Before opset 13, `axis` and all axes after it count as one."""
    if node.opset >= 13:
        return node.keep()
    (x,), axis = node.inputs, node.attrs.get("axis", 1)
    if is_last_axis(node, axis):
        return node.finish(node.op, x, axis=-1)
    result = node.main_step(node.op, node.step("Flatten", x, axis=axis), axis=-1)
    return node.finish("Reshape", result, node.step("Shape", x))


def _resize(node: OnnxOp) -> None:
    if node.op == "Resize" and node.opset >= 11:
        return node.keep()
    x = node.inputs[0]
    scales = node.input(1) or node.graph.constant(np.array(node.attrs["scales"], np.float32))
    attrs = {"coordinate_transformation_mode": "asymmetric"}
    if node.attrs.get("mode", "nearest").lower() != "nearest":
        return node.finish("Resize", x, "", scales, mode="linear", **attrs)
    # Positions are rounded up along the axes that shrink, and down along those that grow.
    known = node.graph.constants.get(scales)
    if known is not None and (known <= 1).all():
        return node.finish("Resize", x, "", scales, nearest_mode="ceil", **attrs)
    if node.op == "Resize" and (known is None or (known < 1).any()):
        shrinking, scales = (node.step(op, scales, np.float32(1)) for op in ("Min", "Max"))
        x = node.step("Resize", x, "", shrinking, nearest_mode="ceil", **attrs)
    return node.finish("Resize", x, "", scales, nearest_mode="floor", **attrs)


def _grid_sample(node: OnnxOp) -> None:
    node.attrs["mode"] = node.attrs.get("mode", "linear").removeprefix("bi")
    node.keep()


def _roi_align(node: OnnxOp) -> None:
    if node.opset < 16:
        node.attrs["coordinate_transformation_mode"] = "output_half_pixel"
    node.keep()


def _dft(node: OnnxOp) -> None:
    if node.opset >= 20:
        return node.keep()
    axis = np.int64(node.attrs.pop("axis", 1))
    return node.finish("DFT", node.inputs[0], node.input(1), axis, **node.attrs)


def _hamming_window(node: OnnxOp) -> None:
    if node.opset >= 29:
        node.attrs = {"alpha": 0.54, "beta": 0.46} | node.attrs
    node.keep()


def _like(node: OnnxOp, value: float) -> str:
    return node.step("CastLike", np.float32(value), node.inputs[0])


def swish(node: OnnxOp, default_alpha: float = 1.0) -> None:
    (x,), alpha = node.inputs, node.attrs.get("alpha", default_alpha)
    if alpha == 1:
        return node.finish("Swish", x)
    return node.finish("Mul", x, node.step("Sigmoid", node.step("Mul", x, _like(node, alpha))))


def _affine(node: OnnxOp, factor: float, offset: Array) -> None:
    node.finish("Add", node.step("Mul", node.inputs[0], np.float32(factor)), offset)


def _image_scaler(node: OnnxOp) -> None:
    bias = np.array(node.attrs.get("bias", 0), np.float32).reshape(-1, 1, 1)
    _affine(node, node.attrs.get("scale", 1), bias)


CONVERTERS: dict[str, Converter] = {
    **{
        op: _attributes_to_inputs(axes=np.int64)
        for op in (*reduction.OPERATIONS, "Squeeze", "Unsqueeze")
        if not op.startswith(("Arg", "Cum"))
    },
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "Range"), ignoring("stash_type")),
    "Affine": lambda node: _affine(
        node, node.attrs.get("alpha", 1), np.array(node.attrs.get("beta", 0), np.float32)
    ),
    "BatchNormalization": _batch_normalization,
    "Clip": _attributes_to_inputs(min=np.float32, max=np.float32),
    "Constant": _constant,
    "ConstantOfShape": lambda node: node.finish(
        node.op, node.input(0), node.attrs.get("value", "")
    ),
    "DFT": _dft,
    "Dropout": _dropout,
    "GridSample": _grid_sample,
    "GroupNormalization": _group_normalization,
    "HammingWindow": _hamming_window,
    "ImageScaler": _image_scaler,
    "Pad": _attributes_to_inputs(pads=np.int64, value=np.float32),
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Scatter": lambda node: node.finish("ScatterElements", *node.inputs, **node.attrs),
    "Slice": _attributes_to_inputs(starts=np.int64, ends=np.int64, axes=np.int64),
    "Split": _attributes_to_inputs(split=np.int64),
    "Swish": swish,
    "TopK": _attributes_to_inputs(k=np.int64),
    "Upsample": _resize,
}
