"""Tracing: run a function on stand-ins for its inputs, and record its operator calls in a Graph.

A stand-in never shows its values, so nothing computed from an input can become a constant.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from qnn import ops
from qnn.arrays import Array, DType, Shape
from qnn.graph.ir import Graph, Node, TensorInfo
from qnn.ops.arguments import activation_bounds
from qnn.ops.base import Operator, StandIn
from qnn.ops.node import NodeWriter, Traced
from qnn.runtime.view import INT32
from qnn.tensor import QTensor, as_float32

Example = QTensor | Array
ADVICE = "use qnn.ops on it, and do other work before or after the model"


class _StandIn(StandIn):
    def __init__(self, recorder: "_Recorder", tensor: Traced) -> None:
        self._recorder, self._tensor = recorder, tensor
        self._example: Example = tensor.example

    def record(self, operator: Operator, inputs: tuple[Any, ...], out: Any) -> Any:
        if out is not None:
            raise TypeError("out= cannot be traced: a model places its tensors itself")
        return self._recorder.call(operator, inputs)

    @property
    def shape(self) -> Shape:
        self._recorder.sizes_matter = True
        return self._example.shape

    @property
    def ndim(self) -> int:
        return self._example.ndim

    @property
    def dtype(self) -> DType:
        return self._example.dtype

    def transpose(self, *axes: Any) -> Any:
        source = self._recorder.tensor(self)
        example = source.example.transpose(*axes)
        order = np.broadcast_to(0, range(1, self.ndim + 1)).transpose(*axes).shape
        perm = tuple(size - 1 for size in order)
        name = self._recorder.graph.add("Transpose", source.name, perm=perm)
        return self._recorder.stand_in(Traced(name, example))

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError(f"the values of a traced tensor are unknown until the model runs: {ADVICE}")

    values = property(_refuse)
    __array__ = __array_ufunc__ = __bool__ = __float__ = __getitem__ = __reduce__ = _refuse

    def __repr__(self) -> str:
        return f"<traced {self.dtype} tensor like {self._example.shape}>"


class _TracedQTensor(_StandIn, QTensor):
    def __init__(self, recorder: "_Recorder", tensor: Traced, like: QTensor) -> None:
        super().__init__(recorder, tensor)
        self.scale, self.zero_point, self.axis = like.scale, like.zero_point, None

    def dequantize(self) -> Any:
        return ops.Dequantize()(self)

    def astype(self, dtype: DTypeLike) -> Any:
        return self if np.dtype(dtype) == self.dtype else ops.Requantize(output_dtype=dtype)(self)


class _TracedFloats(_StandIn, NDArrayOperatorsMixin):
    def traced_quantize(self, scale: Any, zero_point: Any, dtype: DTypeLike, axis: Any) -> Any:
        """Serve `qnn.quantize`."""
        if axis is not None:
            raise ValueError(f"a traced tensor must have one scale, got axis={axis}")
        return ops.Quantize(scale, zero_point, dtype)(self)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name!r} of an array cannot be traced: {ADVICE}")


class _Recorder:
    def __init__(self) -> None:
        self.graph = Graph()
        self.sizes_matter = False
        """Whether something recorded may hold only for the example's sizes."""
        self.finished = False
        self._calls = Counter[str]()

    def stand_in(self, tensor: Traced) -> _StandIn:
        if isinstance(tensor.example, QTensor):
            return _TracedQTensor(self, tensor, tensor.example)
        return _TracedFloats(self, tensor)

    def tensor(self, value: _StandIn) -> Traced:
        if value._recorder is not self or self.finished:
            raise TypeError("a traced tensor was used outside the qnn.trace call that made it")
        return value._tensor

    def call(self, operator: Operator, inputs: tuple[Any, ...]) -> _StandIn:
        traced = [self.tensor(x) if isinstance(x, _StandIn) else Traced("", x) for x in inputs]
        # The operator itself checks its inputs, and tells the quantization of its result.
        stats, last = replace(operator.stats), operator._last_call
        result = operator(*(x.example for x in traced))
        operator.stats, operator._last_call = stats, last
        kind = type(operator).__name__
        self._calls[kind] += 1
        tensors = [x if x.name else self._constant(x.example) for x in traced]
        bounds = activation_bounds(operator.activation)
        name = operator.write(
            NodeWriter(self.graph, f"{kind}_{self._calls[kind]}", tensors, result, bounds)
        )
        self.sizes_matter |= None in getattr(operator, "output_size", ())
        return self.stand_in(Traced(name, result))

    def _constant(self, q: Example) -> Traced:
        values = q.values if isinstance(q, QTensor) else q
        return Traced(self.graph.constant(values.copy()), q)


def _check_example(x: Any, name: str) -> Example:
    if isinstance(x, np.ndarray) and x.dtype == bool:  # a mask for Attention
        return x
    if not isinstance(x, QTensor):
        if np.asarray(x).dtype.kind != "f":
            found = getattr(x, "dtype", type(x).__name__)
            raise TypeError(f"the example for {name} must be a QTensor or floats, got {found}")
        return as_float32(x, name)
    if x.axis is not None or x.dtype == INT32:
        raise ValueError(f"the example for {name} must be uint8 or int8 with one scale")
    return x


def _input_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # compiled callables, such as operators, have none
        return _numbered("x", count)
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return names[:count] if len(names) >= count else _numbered("x", count)


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}{index}" for index in range(count)]


def _info(name: str, example: Example, sizes_matter: bool) -> TensorInfo:
    sizes = example.shape if sizes_matter else (None,) * example.ndim
    shape = (None, *sizes[1:]) if example.ndim > 1 else sizes
    if isinstance(example, QTensor):
        return TensorInfo(name, shape, example.dtype, example.scale, example.zero_point)
    return TensorInfo(name, shape, example.dtype)


def record(function: Callable[..., Any], examples: Sequence[Any]) -> tuple[Graph, list[Example]]:
    """Return the graph of a function, and the results that its operators gave for the examples."""
    if not examples:
        raise TypeError("trace needs an example for each input of the function, got none")
    recorder = _Recorder()
    graph = recorder.graph
    inputs = [
        Traced(graph.fresh_name(name), _check_example(x, name))
        for name, x in zip(_input_names(function, len(examples)), examples, strict=True)
    ]
    try:
        returned = function(*map(recorder.stand_in, inputs))
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if not results or not all(isinstance(y, _StandIn) for y in results):
            raise TypeError(
                "a traced function must return a tensor that it computed from its arguments, or "
                f"a tuple of them, got {[type(y).__name__ for y in results]}"
            )
        outputs = [recorder.tensor(y) for y in results]
    finally:
        recorder.finished = True
    graph.inputs = [_info(x.name, x.example, recorder.sizes_matter) for x in inputs]
    for hint, y in zip(_numbered("output", len(outputs)), outputs, strict=True):
        info = _info(graph.fresh_name(hint), y.example, recorder.sizes_matter)
        graph.nodes.append(Node("Identity", (y.name,), (info.name,)))
        graph.outputs.append(replace(info, as_qtensor=info.scale is not None))
    return graph, [y.example for y in outputs]
