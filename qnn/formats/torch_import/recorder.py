"""Records the operators that a module calls, with what it writes in place as new values.

A TorchDispatchMode sees eager, FX and TorchScript modules alike, quantized or not, where
torch.export fails on quantized ones. In inference mode it also sees composite operators such as
linear and flatten whole, before they turn into views of fixed sizes.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qnn.errors import ModelError, import_extra
from qnn.formats.torch_import.calls import Call, Trace, Value, copy_of, same_tensor
from qnn.formats.torch_import.composites import REWRITES, SIZE_BLIND, python_form
from qnn.formats.torch_import.sizes import Expression, is_symbolic, pinned, torch, unchecked

dispatch = import_extra("torch.utils._python_dispatch", "torch")

# These read nothing that depends on a tensor's values or sizes, or they only check something.
IGNORED = {"q_scale", "q_zero_point", "qscheme", "is_floating_point", "is_complex", "result_type"}
IGNORED |= {"_assert_tensor_metadata", "_assert_scalar", "_has_compatible_shallow_copy_type"}
# These are recorded even for constants, to keep weights as integers.
ALWAYS = {"dequantize", "dequantize_per_tensor", "dequantize_per_channel"}
# These can return their operand, or a tensor of its shape that shares its memory.
ALIASES = {f"aten.{op}" for op in ("alias", "detach", "contiguous", "to", "lift_fresh", "dropout")}


@dataclass(eq=False)
class _Slot:
    """A tensor as the module holds it, whose value changes with each write to its memory."""

    tensor: Any
    memory: int
    writes: int
    value: Value | None = None
    """None while it is a constant."""
    parent: "_Slot | None" = None
    view: Call | None = None
    """How it is made from its parent, which stands for the first argument."""

    def ancestors(self) -> Iterator["_Slot"]:
        if self.parent:
            yield self.parent
            yield from self.parent.ancestors()


def leaves(x: Any) -> Iterator[Any]:
    if isinstance(x, list | tuple):
        for item in x:
            yield from leaves(item)
    else:
        yield x


def _memory(tensor: Any) -> int:
    return int(torch.Tensor.untyped_storage(tensor)._cdata)


def _follows_from(args: Any) -> frozenset[Expression] | None:
    found: set[Expression] = set()
    for x in leaves(args):
        if isinstance(x, Value):
            if x.follows_from is None:
                return None
            found |= x.follows_from
        elif is_symbolic(x):
            found.add(x.node)
    return frozenset(found)


def _is_traced(args: Any) -> bool:
    return any(isinstance(x, Value) or is_symbolic(x) for x in leaves(args))


class Recorder(dispatch.TorchDispatchMode):  # type: ignore[name-defined,misc]
    def __init__(self, supported: Container[str], traced_type: type, like: Trace | None) -> None:
        """Computed tensors become `traced_type`. A run `like` another keeps no activations."""
        super().__init__()
        self.trace, self.supported, self._traced_type = Trace(), supported, traced_type
        self.scopes: list[tuple[str, bool]] = [("", False)]
        """The names of the running modules, and whether each has no submodules."""
        self.watched = False
        """Whether the caller is one whose every look at a size is seen."""
        self.computing = False
        """Whether one of PyTorch's kernels is running, which may look at what it likes."""
        self._keeps_data, self._widths = like is None, iter(like.widths if like else ())
        # Holding each tensor keeps its id and its memory's address from being used again.
        self._slots: dict[int, _Slot] = {}
        self._writes: Counter[int] = Counter()
        self._computed: set[int] = set()
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._attempts: set[Any] = set()
        self._count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing compiles meanwhile, so spare the seconds that importing Dynamo takes."""
        return False

    def add_input(self, tensor: Any) -> None:
        self.trace.inputs.append(value := self._define(tensor, None))
        self._assign(self._slot(tensor), value)

    def value_of(self, tensor: Any) -> Value | None:
        """Return what a tensor last stood for: enough to tell its shape and what it depends on."""
        slot = self._slots.get(id(tensor))
        return slot.value if slot else None

    def refer(self, argument: Any) -> Any:
        """Put Values in place of computed tensors, and copies in place of constant ones."""
        return self._freeze(self._resolve(argument))

    def pin_inputs(self) -> None:
        pinned([value.shape for value in self.trace.inputs])

    def release(self) -> None:
        """Make ordinary tensors again of those that the module may have kept."""
        for slot in self._slots.values():
            if type(slot.tensor) is self._traced_type:
                slot.tensor.__class__ = torch.Tensor

    def _refuse(self, problem: str) -> ModelError:
        return ModelError(f"{self.scopes[-1][0] or 'the module'} {problem}")

    def _define(self, tensor: Any, follows_from: frozenset[Expression] | None) -> Value:
        number, self._count = self._count, self._count + 1
        sizes = shape = tuple(torch.Tensor.size(tensor))
        if follows_from != frozenset():
            shape = tuple(
                Expression("size", (number, axis), int, size, self.trace.guards).number()
                for axis, size in enumerate(sizes)
            )
        scale, zero = (
            (tensor.q_scale(), tensor.q_zero_point()) if tensor.is_quantized else (None, None)
        )
        layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(len(sizes))
        last = layout is not None and tensor.is_contiguous(memory_format=layout)
        last = last and not tensor.is_contiguous()
        data = copy_of(tensor) if self._keeps_data or follows_from is not None else None
        return Value(number, shape, sizes, tensor.dtype, scale, zero, last, follows_from, data)

    def _slot(self, tensor: Any) -> _Slot:
        if id(tensor) not in self._slots:
            memory = _memory(tensor)
            self._slots[id(tensor)] = _Slot(tensor, memory, self._writes[memory])
        return self._slots[id(tensor)]

    def _assign(self, slot: _Slot, value: Value | None) -> None:
        slot.value, slot.writes = value, self._writes[slot.memory]
        if value and not slot.parent:
            self._computed.add(slot.memory)
        if value and type(slot.tensor) is torch.Tensor:
            slot.tensor.__class__ = self._traced_type

    def _read(self, slot: _Slot) -> Any:
        """Return a Value or a constant. A view is taken again if its memory has been written."""
        if slot.parent and slot.view and slot.writes != self._writes[slot.memory]:
            args = [self._read(slot.parent), *slot.view.args[1:]]
            self._assign(slot, self._log(replace(slot.view, args=args), [slot.tensor])[0])
        return slot.value or slot.tensor

    def _resolve(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._resolve(item) for item in argument]
        if is_symbolic(argument):
            is_ours = argument.node.guards is self.trace.guards  # not kept from an earlier run
            return argument.node.number() if is_ours else argument.node.example
        if not isinstance(argument, torch.Tensor) or argument.layout != torch.strided:
            return argument
        slot, memory = self._slots.get(id(argument)), _memory(argument)
        if slot and slot.memory == memory:
            return self._read(slot)
        if memory in self._computed or (slot and slot.value):
            raise self._refuse(
                "uses a tensor whose memory was set without an operator, as by `y.data = ...`"
            )
        self._slots.pop(id(argument), None)
        return argument

    def _freeze(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._freeze(item) for item in argument]
        if not isinstance(argument, torch.Tensor):
            return argument
        if argument.layout != torch.strided:
            raise self._refuse(f"uses a tensor of layout {argument.layout}; call to_dense()")
        if type(argument).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise self._refuse(
                f"uses a tensor of the class {type(argument).__name__}, which computes in its own "
                "way; import the float module, or one that PT2E has quantized"
            )
        _, copy = self._copies.get(id(argument), (None, None))
        if copy is None or not same_tensor(copy, argument):
            self._copies[id(argument)] = argument, (copy := copy_of(argument))
        return copy

    def _log(self, call: Call, tensors: Sequence[Any], always: bool = False) -> list[Any]:
        """Return a Value for each result of a call, or None for each if they are constants."""
        if not (always or _is_traced(call.args)):
            return [None] * len(tensors)
        follows_from = _follows_from(call.args)
        results = [self._define(tensor, follows_from) for tensor in tensors]
        self.trace.calls.append(Call(call.op, self._freeze(call.args), results, call.name))
        return results

    def _write(self, slot: _Slot, value: Value | None, before: list[Any]) -> None:
        """Give a slot a new value, and each of its ancestors what it held `before` with that in."""
        self._writes[slot.memory] += 1
        self._assign(slot, value)
        for old in before:
            assert slot.parent and slot.view
            view, slot, part = slot.view, slot.parent, value or slot.tensor
            if view.op not in ALIASES:
                call = Call("qnn.write_back", [old, part, view.op, *view.args[1:]], [], view.name)
                (value,) = self._log(call, [slot.tensor])
            self._assign(slot, value)

    def _check_width(self, width: int) -> None:
        """qnnpack runs a layer on any number of channels without a look at its weights."""
        if width != next(self._widths, width):
            raise ModelError(f"a packed layer cannot take {width} channels")
        self.trace.widths.append(width)

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = func._schema, kwargs or {}
        namespace, name = schema.name.split("::")
        rest = (kwargs.get(p.name, p.default_value) for p in schema.arguments[len(args) :])
        in_place = schema.is_mutable and name.endswith("_") and not name.endswith("__")
        op = f"{namespace}.{name.removesuffix('_') if in_place else name}"
        if any(p.is_out for p in schema.arguments):
            op += " with out="
        with torch._C.DisableTorchFunction():
            if name in IGNORED:
                return self._compute(func, args, kwargs)
            given = [*args, *rest]
            call = Call(op, self._resolve(given), [], self._label(name))
            if _is_traced(call.args):
                if not self.watched and op not in ALIASES:
                    self.pin_inputs()  # C++ may have read any size
                if op not in self.supported and name != "item":
                    parts = self._decompose(func, call, given, args, kwargs)
                    if parts is not NotImplemented:
                        return parts
            return self._run(func, call, args, kwargs, in_place)

    def _label(self, name: str) -> str:
        path, is_leaf = self.scopes[-1]
        return path if is_leaf else f"{path}.{name}".lstrip(".")

    def _decompose(self, func: Any, call: Call, given: list[Any], args: Any, kwargs: Any) -> Any:
        name, pairs = call.op.removeprefix("aten."), zip(given, call.args, strict=True)
        mixed = [x if torch.is_tensor(next(leaves(x), 0)) else ours for x, ours in pairs]
        with self:
            parts = NotImplemented
            if name in REWRITES and not func._schema.is_mutable:
                parts = REWRITES[name](*mixed)
            elif name not in SIZE_BLIND:
                parts = self._attempt(func, mixed[: len(args)], kwargs)
            if parts is not NotImplemented:
                return parts
            parts = func.decompose(*args, **kwargs)
        if parts is not NotImplemented and name not in SIZE_BLIND:
            pinned([x.shape if isinstance(x, Value) else x for x in leaves(call.args)])
        return parts

    def _attempt(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Use PyTorch's Python for an operator, if that needs only supported ones."""
        if func in self._attempts or not (rule := python_form(func)):
            return NotImplemented
        calls, guards = len(self.trace.calls), dict(self.trace.guards)
        self._attempts.add(func)
        try:
            parts = rule(*args, **kwargs)
        except Exception:  # it is written for other tensors and sizes than these
            parts = NotImplemented
        self._attempts.remove(func)
        if parts is NotImplemented or any(
            c.op not in self.supported for c in self.trace.calls[calls:]
        ):
            del self.trace.calls[calls:]
            self.trace.guards.clear()
            self.trace.guards.update(guards)
            return NotImplemented
        return args[0].copy_(parts) if func._schema.is_mutable else parts

    def _compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.computing = True
        try:
            return func(*unchecked(args), **{key: unchecked(x) for key, x in kwargs.items()})
        finally:
            self.computing = False

    def _run(self, func: Any, call: Call, args: Any, kwargs: dict[str, Any], in_place: bool) -> Any:
        name, first = call.op.partition(".")[2], args[0] if args else None
        if args[1:] and isinstance(args[1], torch.ScriptObject):
            self._check_width(torch.Tensor.size(first, 1 if "conv" in name else -1))
        is_tensor = isinstance(first, torch.Tensor) and first.layout == torch.strided
        source, before = self._slot(first) if is_tensor else None, []
        reshapes = torch.Tag.inplace_view in func.tags
        if source and reshapes:  # the slot keeps the old view, and the tensor gets a new slot
            source.tensor = source.tensor.detach()
            self._slots[id(source.tensor)] = source
            call = replace(call, args=[self._read(source), *call.args[1:]])
        elif source and in_place:
            before = self._freeze([self._read(slot) for slot in source.ancestors()])
            call = replace(call, args=self._freeze(call.args)) if _is_traced(call.args) else call
        result = self._compute(func, args, kwargs)
        if "empty" in name and not result.is_quantized:
            result.zero_()
        tensors = [x for x in leaves(result) if isinstance(x, torch.Tensor)]
        if not tensors and (sizes := _follows_from(call.args)) is not None:
            for expression in sorted(sizes, key=repr):
                expression.pin()
            return result
        values = self._log(call, tensors, always=name in ALWAYS)
        if source and in_place and not reshapes:
            self._write(source, values[0], before)
            return result
        for tensor, value in zip(tensors, values, strict=True):
            if tensor.layout != torch.strided:
                continue
            slot = _Slot(tensor, _memory(tensor), 0)
            if source and slot.memory == source.memory:
                if tensor is source.tensor:
                    source.tensor = tensor.detach()
                    self._slots[id(source.tensor)] = source
                slot.parent, slot.view = source, call
            if value or slot.parent:
                self._slots[id(tensor)] = slot
                self._assign(slot, value)
        return result
