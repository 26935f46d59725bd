"""From two nets to a Graph: run the init net, find the inputs, translate the predict net."""

import itertools
import os
from pathlib import Path

import numpy as np

from qnn.arrays import Shape
from qnn.errors import ModelError
from qnn.formats.caffe2_import.builder import TRANSLATORS, Caffe2Builder
from qnn.formats.caffe2_import.layers import CONVOLUTIONS, POOLS, window_rank
from qnn.formats.caffe2_import.schema import Caffe2Op, Net, read_net
from qnn.formats.caffe2_import.tensors import permutation
from qnn.formats.sniffing import check_contents
from qnn.graph.ir import Graph, TensorInfo
from qnn.graph.validate import validate

# Operators whose result has other axes than their input, beyond a reordering.
RESHAPING = {"Concat", "ExpandDims", "FC", "FCRelu", "Flatten", "Reshape", "Slice", "Squeeze"}
ON_IMAGES = {"AffineChannel", "ChannelShuffle", "LRN", "ResizeNearest", "RoIAlign", "SpatialBN"}


def read_caffe2(
    path: str | os.PathLike[str], *, init_net: str | os.PathLike[str] | None = None
) -> Graph:
    """Read a predict net, with the weights that its init net fills in."""
    net = read_net(path := Path(path))
    if not any(op.inputs for op in net.operators):
        raise ModelError(f"{path} is an init net, which holds weights: load the predict net")
    if not (net.inputs or net.outputs):
        raise ModelError(f"{path} is truncated: it lists no external input and no output")
    init = Path(_beside(path) if init_net is None else init_net)
    fills = []
    if init_net is not None or init.exists():
        check_contents(os.fspath(init), ".pb")
        fills = _needed(read_net(init).operators, net)
    elif not _has_its_weights(net):
        raise ModelError(f"{path} has its weights in {init}, which is missing: pass init_net=")
    TRANSLATORS.refuse_others((_full_kind(op), op.name) for op in fills + net.operators)
    b = Caffe2Builder()
    b.graph.names.update(net.inputs + net.outputs)
    b.run(fills)
    shapes = {op.outputs[0]: op.integers("shape") for op in fills + net.operators if not op.inputs}
    inputs = {name: _input_shape(b, name, net.operators, shapes) for name in _input_names(b, net)}
    b.add_inputs([TensorInfo(*pair, np.dtype(np.float32)) for pair in inputs.items()])
    b.run(net.operators)
    _add_outputs(b, net)
    validate(b.graph)
    return b.graph


def _beside(path: Path) -> Path:
    """Model zoos put a name in front of both nets, or behind them."""
    head, predict, tail = path.name.rpartition("predict")
    return path.with_name(f"{head}init{tail}" if predict else "init_net.pb")


def _has_its_weights(net: Net) -> bool:
    written = {name for op in net.operators for name in op.outputs}
    layers = (op for op in net.operators if op.kind in CONVOLUTIONS or op.base.startswith("FC"))
    return all(written.issuperset(op.inputs[1:]) for op in layers)


def _full_kind(op: Caffe2Op) -> str:
    quantizes_itself = op.on_server and not op.is_int8
    return f"{op.kind} with the engine {op.engine}" if quantizes_itself else op.kind


def _needed(fills: list[Caffe2Op], net: Net) -> list[Caffe2Op]:
    """Leave out what the predict net never reads, such as labels or an optimizer's state."""
    wanted, kept = {name for op in net.operators for name in op.inputs}, []
    for op in reversed(fills):
        if not wanted.isdisjoint(op.outputs):
            kept.append(op)
            wanted.update(op.inputs)
    return kept[::-1]


def _input_names(b: Caffe2Builder, net: Net) -> list[str]:
    """Return what the caller feeds: blobs that no net writes, or that hold only a stand-in.

    Caffe2's predictor feeds the first external inputs, and exporters fill those with one zero,
    lately of shape (1, 1).
    """

    def is_stand_in(name: str) -> bool:
        values = b.known(blob.value) if (blob := b.blobs.get(name)) else None
        if values is None:
            return True
        return values.size == 1 and not values.any() and (name in data or values.ndim == 2)

    expected, written = dict[str, None](), set[str]()
    for op in net.operators:
        expected.update(dict.fromkeys(name for name in op.inputs if name not in written))
        written.update(op.outputs)
    data = {op.inputs[0] for op in net.operators if op.inputs}
    listed = [name for name in dict.fromkeys([*net.inputs, *expected]) if name in expected]
    leading = set(itertools.takewhile(is_stand_in, listed)) or data.intersection(listed[:1])
    return [name for name in listed if name in leading or name not in b.blobs]


def _input_shape(
    b: Caffe2Builder, name: str, operators: list[Caffe2Op], shapes: dict[str, Shape]
) -> tuple[int | None, ...] | None:
    """A net states no shapes: follow an input to the first layer, for its rank and channels."""
    axes: tuple[int, ...] = ()  # for each axis of the blob, which of the input's it is
    shape = None
    for op in operators:
        b.spend(1)
        if name not in op.inputs[:1]:
            continue
        with b.translating(op.kind, op.name):
            if op.base in RESHAPING:
                break
            if op.kind in CONVOLUTIONS:
                weight, channel = shapes.get(op.inputs[1]), -1 if op.channels_last else 1
                if not weight:  # another operator computes it
                    return (None,) * len(axes) or None
                count = weight[channel] * op.integer("group", 1)
                axes = axes or tuple(range(len(weight)))
                count = weight[0] if op.base == "ConvTranspose" else count
                return tuple(count if axis == axes[channel] else None for axis in range(len(axes)))
            if order := permutation(op, len(axes)):
                axes = tuple(axes[axis] for axis in order) if axes else order
            elif op.kind in POOLS or op.base in ON_IMAGES:
                axes = axes or tuple(range(window_rank(op)))
            elif op.base == "Transpose":
                break
        name, shape = op.outputs[0], (None,) * len(axes) or None
    return shape


def _add_outputs(b: Caffe2Builder, net: Net) -> None:
    unread: dict[str, None] = {}
    for op in net.operators:
        for name in op.inputs:
            unread.pop(name, None)
        unread[op.outputs[0]] = None
    inputs = {info.name for info in b.graph.inputs}
    for name in dict.fromkeys(net.outputs or unread):
        if name not in b.blobs:
            raise ModelError(f"no operator writes the net's output {name!r}")
        if blob := b.blobs[name]:  # exporters list side results too
            name = name if net.outputs and name not in inputs else b.graph.fresh_name(name)
            dims = b.types[blob.value].dims
            shape = dims and tuple(size if isinstance(size, int) else None for size in dims)
            zero_point = None if blob.scale is None else blob.zero_point
            b.add("Identity", blob.value, output=name)
            b.graph.outputs.append(
                TensorInfo(name, shape, np.dtype(blob.dtype), blob.scale, zero_point)
            )
