"""One recorded run of a module, in which Python learns nothing of a computed tensor unnoticed."""

import math
import threading
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar
from unittest import mock

import numpy as np

from qnn.errors import ModelError, unsupported_operators
from qnn.formats.torch_import.calls import Trace, Value
from qnn.formats.torch_import.composites import EARLY_REWRITES
from qnn.formats.torch_import.modules import Subject, named_outputs, naming
from qnn.formats.torch_import.recorder import Recorder, leaves
from qnn.formats.torch_import.script import run_script
from qnn.formats.torch_import.sizes import Expression, Size, is_symbolic, pinned, torch
from qnn.formats.torch_import.stand_ins import Places, standing_in

aten = torch.ops.aten

_SIZE_READERS = {"size": "size", "sym_size": "size", "numel": "numel", "sym_numel": "numel"}
_ONE_AT_A_TIME = threading.RLock()  # a run changes a few things for the whole process


class Traced(torch.Tensor):  # type: ignore[name-defined,misc]
    """A computed tensor. A mode cannot see inside torch.nn.functional, but these methods can."""

    watcher: ClassVar["Watcher"]

    __torch_function__ = torch._C._disabled_torch_function_impl

    @property
    def shape(self) -> Any:
        return self.size()

    def size(self, dim: int | None = None) -> Any:
        if not (value := self.watcher.value_of(self)):
            with torch._C.DisableTorchFunction():
                return super().size(dim)
        sizes = value.shape if dim is None else value.shape[dim]
        sizes = sizes if self.watcher.follows_sizes else pinned(sizes)
        return torch.Size(sizes) if dim is None else sizes

    def numel(self) -> Any:
        return math.prod(self.shape)

    nelement = numel

    def __len__(self) -> int:
        return int(self.size(0)) if self.ndim else int(super().__len__())

    def __getitem__(self, index: Any) -> Any:
        return self.watcher.call(torch.Tensor.__getitem__, (self, index), {})


def _revealing(name: str, of_values: bool) -> Any:
    """Override a member that tells Python of a tensor's values, or else of its sizes."""
    member = getattr(torch.Tensor, name)

    def override(self: Any, *args: Any, **kwargs: Any) -> Any:
        if value := Traced.watcher.value_of(self):
            if of_values and value.follows_from is None:
                raise ModelError(f"the module computes outside PyTorch: it calls Tensor.{name}")
            value.pin() if of_values else pinned(value.shape)
        return member(self, *args, **kwargs) if callable(member) else member.__get__(self)

    return override if callable(member) else property(override)


for _name in ("numpy", "tolist", "__array__", "__dlpack__", "__reduce_ex__"):
    setattr(Traced, _name, _revealing(_name, of_values=True))
for _name in ("stride", "storage_offset", "nbytes"):
    setattr(Traced, _name, _revealing(_name, of_values=False))


def _axes_taken(item: Any) -> int:
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    if isinstance(item, list | np.ndarray):
        item = torch.as_tensor(item)
    is_mask = isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8)
    return int(item.ndim) if is_mask else 1


def _cut(x: Any, index: Any) -> tuple[Any, Any]:
    """Apply the parts of an index that involve sizes, and return the rest.

    PyTorch would skip `:n` on an axis that happens to be shorter, and fix a position.
    """
    if isinstance(index, list) and any(isinstance(item, slice) for item in index):
        index = tuple(index)
    if not isinstance(index, tuple | Size):
        return x, index
    items = index if isinstance(index, tuple) else (index,)
    axis, spare, rest = 0, x.ndim - sum(map(_axes_taken, items)), []
    for item in items:
        if isinstance(item, Size):
            x = aten.select(x, axis, item)
            continue
        if isinstance(item, slice) and item.stop is not None:
            x, item = aten.slice(x, axis, *_bounds(item)), slice(None)
        axis += spare if item is Ellipsis else _axes_taken(item)
        rest.append(item)
    return x, tuple(rest)


def _bounds(item: slice) -> list[Any]:
    bounds = item.start, item.stop, 1 if item.step is None else item.step
    return [n if n is None or isinstance(n, int) else n.__index__() for n in bounds]


def _assign(x: Any, index: Any, source: Any) -> None:
    """Do `x[index] = source`. PyTorch would broadcast it with the example's sizes."""
    x, index = _cut(x, index)
    items = index if isinstance(index, tuple) else (index,)
    is_view = all(
        type(item) is not bool and (item is Ellipsis or isinstance(item, int | slice | None))
        for item in items
    )
    if not isinstance(source, torch.Tensor):
        x[index].fill_(source) if is_view else torch.Tensor.__setitem__(x, index, source)
    elif is_view:
        part = x[index]
        while source.ndim > part.ndim and source.size(0) == 1:
            source = source[0]
        part.copy_(source)
    else:
        if source.ndim and source.size(0) == 1:
            pinned(source.shape)
        torch.Tensor.__setitem__(x, index, source)


class Watcher(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
    """Sees each call from Python. It also keeps attention layers from fusing out of sight."""

    def __init__(self, recorder: Recorder, follows_sizes: bool) -> None:
        super().__init__()
        self.recorder, self.follows_sizes = recorder, follows_sizes

    def value_of(self, tensor: Any) -> Value | None:
        return None if self.recorder.computing else self.recorder.value_of(tensor)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    @contextmanager
    def _inside(self) -> Iterator[None]:
        outer, self.recorder.watched = self.recorder.watched, True
        try:
            with torch._C.DisableTorchFunction():
                yield
        except (RuntimeError, IndexError, ValueError):  # the module may catch it and go on
            self.recorder.pin_inputs()
            raise
        finally:
            self.recorder.watched = outer

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self._inside():
            return self._call(func, args, kwargs)

    def interpreting(self, native: Any) -> Any:
        """Return a `__call__` for scripts, which no mode gets to see."""
        thread = threading.get_ident()

        def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread or self.recorder.computing:
                return native(script, *args, **kwargs)
            with self._inside():
                if self.follows_sizes:
                    return run_script(script, args, kwargs, self.recorder.scopes, self._item)
                self.recorder.pin_inputs()
                return native(script, *args, **kwargs)

        return call

    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        if isinstance(func, torch._ops.HigherOrderOperator):  # such as torch.cond
            raise unsupported_operators(
                {f"higher_order.{name}": [self.recorder.scopes[-1][0] or name]}
            )
        if name in _SIZE_READERS and args and type(args[0]) is Traced:
            return getattr(args[0], _SIZE_READERS[name])(*args[1:], **kwargs)
        rewrite = any(map(is_symbolic, leaves([*args, *kwargs.values()]))) and EARLY_REWRITES.get(
            name
        )
        if rewrite and (result := rewrite(*args, **kwargs)) is not NotImplemented:
            return result
        if name == "__getitem__":
            return func(*_cut(*args))
        if name == "__setitem__":
            return _assign(*args)
        return func(*args, **kwargs)

    def _item(self, tensor: Any) -> Any:
        """Return the number in a tensor. A traced script does its arithmetic on sizes in these."""
        value = self.recorder.refer(tensor)
        if not (isinstance(value, Value) and value.follows_from and value.dtype == np.int64):
            return tensor.item()
        guards = self.recorder.trace.guards
        return Expression("item", (value.number,), int, value.data.item(), guards).number()


@contextmanager
def _watching(watcher: Watcher, places: Places) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(_ONE_AT_A_TIME)
        undo.enter_context(mock.patch.object(Traced, "watcher", watcher, create=True))
        undo.callback(watcher.recorder.release)
        undo.enter_context(standing_in(places))
        for script in (torch.ScriptMethod, torch.jit.ScriptFunction):
            call = watcher.interpreting(script.__call__)
            undo.enter_context(mock.patch.object(script, "__call__", call))
        # Libraries ask these, and then leave out shortcuts that look at a tensor's values.
        for flag in ("_is_compiling_flag", "_is_exporting_flag"):
            undo.enter_context(
                mock.patch.object(torch.compiler, flag, watcher.follows_sizes, create=True)
            )
        yield


def record(
    subject: Subject,
    inputs: Sequence[Any],
    supported: Container[str],
    places: Places | None,
    like: Trace | None = None,
) -> Trace:
    """Run a module. An operator that is not in `supported` is decomposed if possible.

    `places` get stand-ins. With None the module sees plain integers, and fixes each that it reads.
    """
    recorder = Recorder(supported, Traced, like)
    watcher = Watcher(recorder, places is not None)
    with (
        torch.inference_mode(),
        torch.jit.optimized_execution(False),
        _watching(watcher, places or {}),
    ):
        copies = [tensor.clone() for tensor in inputs]  # the module may work in place
        for tensor in copies:
            recorder.add_input(tensor)
        with naming(subject.module, recorder.scopes), watcher, recorder:
            result = subject.call(copies)
        with torch._C.DisableTorchFunction():
            outputs = named_outputs(result)
            recorder.trace.outputs = {name: recorder.refer(y) for name, y in outputs.items()}
    return recorder.trace
