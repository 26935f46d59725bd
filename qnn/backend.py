"""The standard `onnx.backend` interface, through which a host framework hands qnn a graph."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from qnn.arrays import Array
from qnn.errors import ModelError, import_extra
from qnn.formats.onnx_import import graph_from_onnx
from qnn.formats.onnx_import.tensors import dtype_of, onnx, read_info
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.model import Model
from qnn.tensor import QTensor

if TYPE_CHECKING:
    from onnx.backend import base
else:
    base = import_extra("onnx.backend.base", "onnx")

Weights = Mapping[str, QTensor | Array]


def _declarations(graph: onnx.GraphProto) -> dict[str, TensorInfo]:
    infos = [read_info(value) for value in graph.input]
    for tensor in graph.initializer:
        dtype = dtype_of(tensor.data_type, f"tensor {tensor.name!r}")
        infos.append(TensorInfo(tensor.name, tuple(tensor.dims), dtype))
    return {info.name: info for info in infos}


def _weight_values(weight: QTensor | Array, info: TensorInfo) -> Array:
    """Return a copy of a weight's array, after checking it against what the graph declares."""
    values = np.array(weight.values if isinstance(weight, QTensor) else weight)
    if info.shape is not None and (
        len(info.shape) != values.ndim
        or any(isinstance(a, int) and a != b for a, b in zip(info.shape, values.shape, strict=True))
    ):
        raise ValueError(f"weight {info.name!r} has shape {values.shape}, not {info.shape}")
    if info.dtype.kind == "f" and isinstance(weight, QTensor):
        return values
    if values.dtype != info.dtype and not values.dtype.kind == info.dtype.kind == "f":
        raise TypeError(f"weight {info.name!r} has dtype {values.dtype}, not {info.dtype}")
    return values.astype(info.dtype, copy=False)


def _graph_with_weights(model: onnx.ModelProto, weights: Weights, seed: int | None) -> Graph:
    declared = _declarations(model.graph) if weights else {}
    if unknown := sorted(weights.keys() - declared.keys()):
        raise ValueError(f"weights names {unknown}, which are not inputs or initializers")
    values = {name: _weight_values(weight, declared[name]) for name, weight in weights.items()}
    graph = graph_from_onnx(model, weights=values, seed=seed)
    dequantizers = []
    for name, weight in weights.items():
        if isinstance(weight, QTensor) and declared[name].dtype.kind == "f":
            scale = np.array(weight.scale, np.float32)
            zero_point = np.full(scale.shape, weight.zero_point, weight.dtype)
            arrays = graph.constants.pop(name), scale, zero_point
            inputs = tuple(graph.constant(array, name) for array in arrays)
            attrs = {} if weight.axis is None else {"axis": weight.axis}
            dequantizers.append(Node("DequantizeLinear", inputs, (name,), attrs))
    graph.nodes[:0] = dequantizers
    return graph


class PreparedModel(base.BackendRep):  # type: ignore[misc]
    """What `prepare` returns. `model` is the qnn.Model inside."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._names = [info.name for info in model.outputs]
        self._result_type = base.namedtupledict("Outputs", self._names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take a dict, a list in the graph's order or one array; return a tuple with names."""
        if not isinstance(inputs, Mapping):
            arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
            names = [info.name for info in self.model.inputs]
            if len(arrays) != len(names):
                raise ValueError(f"inputs has {len(arrays)} arrays; the model takes {names}")
            inputs = dict(zip(names, arrays, strict=True))
        outputs = self.model.run(inputs)
        result: tuple[Any, ...] = self._result_type(*(outputs[name] for name in self._names))
        return result


class Backend(base.Backend):  # type: ignore[misc]
    """Keywords that qnn does not know are ignored: hosts pass their own to every backend."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0].upper() == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Say whether `prepare` accepts the model; its ModelError gives the reason if not."""
        if not cls.supports_device(device):
            return False
        try:
            cls.prepare(model, device, **kwargs)
        except ModelError:
            return False
        return True

    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        *,
        weights: Weights | None = None,
        threads: int | None = None,
        strict: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> PreparedModel:
        """Make a model ready to run. `weights` fill inputs or replace initializers, by name.

        A QTensor given for a float tensor is dequantized in the graph, so it stays an integer
        weight. For an integer tensor the graph has its own scale, and only the values count.
        """
        if not isinstance(model, onnx.ModelProto):
            raise TypeError(f"model is a {type(model).__name__}; pass an onnx.ModelProto")
        if not cls.supports_device(device):
            raise ValueError(f"device is {device!r}; qnn runs on 'CPU'")
        graph = _graph_with_weights(model, weights or {}, seed)
        return PreparedModel(Model(graph, threads=threads, strict=strict))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[Any, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, of the newest opset unless `opset_version` is given."""
        helper = onnx.helper
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        feeds = {name: np.asarray(value) for name, value in inputs.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = helper.make_model(
            helper.make_graph([node], "node", declared, outputs),
            opset_imports=[helper.make_opsetid(*e) for e in {node.domain: 1, "": opset}.items()],
        )
        return cls.run_model(onnx.shape_inference.infer_shapes(model), feeds, device, **kwargs)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
