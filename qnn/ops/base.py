"""The life cycle that all operators share: create, setup, run, and the plain call."""

import abc
import copyreg
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from qnn.arrays import MAX_RANK, Array, DType, Shape, check_shape, overlaps_itself
from qnn.kernels.output import Quantization
from qnn.migration import upgrade_operator
from qnn.ops.arguments import Activation, activation_bounds, check_output
from qnn.ops.node import HeldNode, NodeWriter, emit_node
from qnn.runtime import native
from qnn.runtime.cache import Binder, ProgramCache
from qnn.runtime.link import Template
from qnn.runtime.schedule import Schedule
from qnn.runtime.view import FLOAT32, INT8, View
from qnn.tensor import QTensor, as_float32, check_dtype, check_scale, check_zero_point

PROGRAM_BYTES = 256 << 10


@dataclass
class Stats:
    """How setups ended: with a new layout or quantization, with new addresses, or with neither."""

    planned: int = 0
    rebound: int = 0
    skipped: int = 0


class StandIn(abc.ABC):
    """What a traced function gets in place of a tensor. Operators hand their calls over to it."""

    @abc.abstractmethod
    def record(self, operator: "Operator", inputs: tuple[Any, ...], out: Any) -> Any: ...


class Operator(native.OperatorCall):
    """`op(x)` returns the result in a new tensor, or in `out=`. Any number of threads may call it.

    A subclass stores its arguments as public attributes of the same names, calls `__init__` and
    defines `node`. Those attributes are all that a pickle holds; `_pack` derives the rest.
    """

    takes_floats: ClassVar[bool] = False
    """Whether inputs are float32 arrays. A call converts other real arrays; `setup` cannot."""
    keeps_floats: ClassVar[bool] = False
    """Whether, without an output scale, it also takes float arrays and then returns floats."""
    needs_scale: ClassVar[bool] = False
    """Whether it has no output scale of its own to give the result of a QTensor."""
    arity: ClassVar[int | None] = 1
    """The number of inputs, or None for any."""
    elementwise: ClassVar[bool] = False
    """Whether `out` may be one of the inputs."""
    _tensor_type: ClassVar[type] = QTensor  # for the extension, which lies below that class

    output_scale: float | None = None
    output_zero_point: int | None = None
    output_dtype: DType | None = None
    activation: Activation = None

    def __init__(self) -> None:
        self.stats = Stats()
        self._plans, self._binder = ProgramCache[native.Program](PROGRAM_BYTES), Binder([])
        self._last_call: tuple[object, bytes] = (None, b"")
        self._last_setup: tuple[object, bytes] = (None, b"")
        self._bound: tuple[native.Program, tuple[Array, ...], bytes, Any] | None = None
        self._packed = self._pack()

    def _set_output(self, scale: Any, zero_point: Any, dtype: Any, optional: bool = False) -> None:
        checked = check_output(scale, zero_point, dtype, optional)
        self.output_scale, self.output_zero_point, self.output_dtype = checked

    def _set_activation(self, activation: Activation) -> None:
        bounds = activation_bounds(activation)
        self.activation = activation if isinstance(activation, str | None) else bounds

    def _pack(self) -> Any:
        """Return the node's first constant as kernels read it, if it is a weight."""

    def node(self, *inputs: Any) -> HeldNode:
        """Check the shapes of some views or tensors, and return the node that takes them."""
        raise TypeError(f"{type(self).__name__} cannot be traced: it is not an operator of qnn.ops")

    def quantization(self, *inputs: View) -> Quantization | None:
        """Return that of the result. What the arguments leave out is the first input's."""
        x, bounds = inputs[0], activation_bounds(self.activation)
        dtype = x.dtype if self.output_dtype is None else self.output_dtype
        if self.output_scale is not None:
            zero_point = check_zero_point(self.output_zero_point, "output_zero_point", dtype)  # type: ignore[arg-type]
            return Quantization(self.output_scale, zero_point, dtype, bounds)
        if x.scale is None:
            return None
        return Quantization(x.scale, x.unsigned_zero_point - 128 * (dtype == INT8), dtype, bounds)

    def emit(self, schedule: Schedule, *inputs: View) -> View:
        """Append the steps for these inputs, and return the result."""
        node, output = self.node(*inputs), self.quantization(*inputs)
        bounds = activation_bounds(self.activation)
        try:
            return emit_node(schedule, node, inputs, output, self._packed, bounds)
        except ValueError as error:
            shapes = " and ".join(str(x.shape) for x in inputs)
            name = "x" if len(inputs) == 1 else "the inputs"
            raise ValueError(
                f"{name} of {type(self).__name__}, of shape {shapes}: {error}"
            ) from None

    def write(self, writer: NodeWriter) -> str:
        """Add a call to a traced graph, and return the name of its result."""
        return writer.write(self.node(*(x.example for x in writer.inputs)))

    def _wants_floats(self, inputs: tuple[Any, ...]) -> bool:
        """Plain integers are no floats here: they are a QTensor's values, passed by mistake."""
        unscaled = self.keeps_floats and self.output_scale is None and self.output_dtype is None
        floats = all(isinstance(x, np.ndarray) and x.dtype.kind == "f" for x in inputs)
        return self.takes_floats or (unscaled and floats)

    def _as_floats(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        name = f"x of {type(self).__name__}"
        return tuple(as_float32(x, name) if _needs_conversion(x) else x for x in inputs)

    def _first_call(
        self, inputs: tuple[Any, ...], out: Any, key: object, arrays: tuple[Array, ...]
    ) -> Any:
        """Take a call that has no plan; runtime/calling.pxi takes the others."""
        if (stand_in := _first_stand_in(*inputs, out)) is not None:
            return stand_in.record(self, inputs, out)
        converted = self._as_floats(inputs) if self._wants_floats(inputs) else inputs
        if any(new is not old for new, old in zip(converted, inputs, strict=True)):
            return self(*converted, out=out)
        return native.call_program(self, self._plan(key, arrays, inputs, out), key, arrays, out)

    def setup(self, *inputs: Any, out: Any = None) -> None:
        """Bind inputs for `run`, planning only if their layout or quantization has changed."""
        if out is None and self.arity == len(inputs) - 1:
            inputs, out = inputs[:-1], inputs[-1]
        key, arrays = native.describe(inputs, out)
        if self._bound is not None and key == self._last_setup[0]:
            program, previous, places, result = self._bound
            if out is None:
                if places.startswith(native.locate(arrays)):  # the output's place comes last
                    self.stats.skipped += 1
                    return
                if native.any_view_of(previous[-1], arrays):  # the last result is being fed back
                    result = None
        else:
            program, result = self._plans.get(key) or self._plan(key, arrays, inputs, out), None
            program.reserve()
        if out is None:
            arrays += program.allocate_outputs() if result is None else previous[-1:]
        state = (key, native.locate(arrays))
        native.count_setup(self, state, self._last_setup, arrays, out)
        if out is not None or result is None:
            result = native.wrap_result(QTensor, arrays[-1], program, out)
        self._last_setup, self._bound = state, (program, arrays, state[1], result)

    def run(self) -> Any:
        """Compute on what the inputs of `setup` hold now, into the same buffer each time."""
        if self._bound is None:
            raise ValueError(f"{type(self).__name__}.run() needs an input x: call setup(x) first")
        program, arrays, places, result = self._bound
        if native.locate(arrays) != places:
            self._bound = None
            raise ValueError("x or out was resized or made read-only after setup: call setup again")
        program.run(arrays)
        return result

    def _plan(
        self, key: object, arrays: tuple[Array, ...], inputs: tuple[Any, ...], out: Any
    ) -> native.Program:
        if _first_stand_in(*inputs, out) is not None:
            raise TypeError("setup and run cannot be traced: call the operator, as in op(x)")
        self._check_inputs(inputs)
        if not isinstance(out, QTensor | np.ndarray | None):
            raise TypeError(f"out must be a QTensor or an array, got {type(out).__name__}")
        if out is not None and overlaps_itself(arrays[-1]):
            raise ValueError(
                "out is a broadcast view or overlaps itself: its elements share memory"
            )
        kind = [
            (x.scale, x.zero_point) if isinstance(x, QTensor) and x.axis is None else type(x)
            for x in (*inputs, out)
        ]

        def plan() -> Template:
            # Most operators meet one shape, and plain sizes are the cheaper to plan with.
            free = range(MAX_RANK if any(each == kind for each, _ in self._binder.templates) else 0)
            schedule = Schedule(arrays)
            views = [schedule.input(free) for _ in inputs]
            for index, x in enumerate(inputs):
                if isinstance(x, QTensor):
                    views[index] = views[index].quantized(x.scale, int(x.zero_point))
            result, strides = self.emit(schedule, *views), None
            if out is not None:
                shape, strides = schedule.tape.layout(len(inputs), free)
                _check_out(out, shape, result)
            schedule.output(result, strides)
            # Fused steps work in the output's memory, which `out` may share with a later operand.
            return Template(schedule, fusion=out is None or len(inputs) == 1)

        return self._plans.add(key, self._binder.bind(arrays, plan, kind, 0))

    def _check_inputs(self, inputs: tuple[Any, ...]) -> None:
        operator = type(self).__name__
        if not inputs or self.arity not in (None, len(inputs)):
            wanted = str(self.arity or "1 or more")
            raise TypeError(f"{operator} takes {wanted} input(s), got {len(inputs)}")
        floats = self._wants_floats(inputs)
        if self.needs_scale and self.output_scale is None and not floats:
            raise TypeError(
                f"{operator} needs output_scale and output_zero_point, or else only float arrays"
            )
        for index, x in enumerate(inputs):
            own = "x" if self.arity == 1 else "ab"[index] if self.arity == 2 else f"input {index}"
            name = f"{own} of {operator}"
            if not isinstance(x, np.ndarray if floats else QTensor):
                wanted = "a float32 array" if floats else "a QTensor (see qnn.quantize)"
                raise TypeError(f"{name} must be {wanted}, got {type(x).__name__}")
            check_shape(x.shape, name)
            if isinstance(x, np.ndarray):
                check_dtype(x.dtype, f"the dtype of {name}", (FLOAT32,))
                continue
            check_dtype(x.dtype, f"the dtype of {name}")
            if x.axis is not None:
                raise ValueError(f"{name} must have one scale, but has one along axis {x.axis}")
            check_scale(x.scale, f"the scale of {name}")
            check_zero_point(x.zero_point, f"the zero point of {name}", x.dtype)

    def _check_memory(self, out: Array, inputs: tuple[Array, ...]) -> None:
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        for x in inputs:
            if not np.may_share_memory(x, out):
                continue
            in_place = (x.ctypes.data, x.strides, x.shape, x.itemsize) == (
                (out.ctypes.data, out.strides, out.shape, out.itemsize)
            )
            if not (in_place and self.elementwise) and np.shares_memory(x, out):
                allowed = "be exactly an input or " if self.elementwise else ""
                raise ValueError(f"out overlaps an input; it must {allowed}have its own memory")

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = {
            name: value for name, value in vars(self).items() if name[0] != "_" and name != "stats"
        }
        return copyreg.__newobj__, (type(self),), arguments  # type: ignore[attr-defined]

    def __setstate__(self, arguments: dict[str, Any]) -> None:
        vars(self).update(upgrade_operator(arguments))
        Operator.__init__(self)


def _first_stand_in(*operands: Any) -> StandIn | None:
    return next((x for x in operands if isinstance(x, StandIn)), None)


def _needs_conversion(x: Any) -> bool:
    return x.dtype != FLOAT32 if isinstance(x, np.ndarray) else not isinstance(x, QTensor)


def _check_out(out: Any, shape: Shape, result: View) -> None:
    check_dtype(out.dtype, "the dtype of out", (result.dtype,))
    if shape != result.shape:
        raise ValueError(f"out must have shape {result.shape}, got {shape}")
    wanted = (result.scale, result.zero_point)
    if isinstance(out, QTensor) and (out.axis is not None or (out.scale, out.zero_point) != wanted):
        found = (out.scale, out.zero_point)
        raise ValueError(f"out must have the scale and zero point {wanted}, got {found}")
