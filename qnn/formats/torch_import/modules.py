"""What is imported: how to call it, its state, and the names of its parts and results."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from qnn.errors import import_extra
from qnn.formats.torch_import.calls import copy_of, numbered, same_tensor
from qnn.formats.torch_import.sizes import torch

pytree = import_extra("torch.utils._pytree", "torch")
fx_pytree = import_extra("torch.fx._pytree", "torch")


@dataclass(frozen=True)
class Subject:
    module: Any
    """What holds the state and the submodules; it may be a plain function."""
    call: Callable[[Sequence[Any]], Any]
    example: list[Any]
    names: list[str]
    free: tuple[set[tuple[int, int]], set[tuple[int, int]]] | None = None
    """The axes that an exported program declares dynamic, of its inputs and of its outputs."""

    def run(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Return the results of an ordinary call, but for the shortcuts of attention layers."""
        with (
            torch.inference_mode(),
            torch.jit.optimized_execution(False),
            torch.overrides.BaseTorchFunctionMode(),
        ):
            outputs = named_outputs(self.call([x.clone() for x in inputs]))
            return {name: y.clone() for name, y in outputs.items()}


def named_outputs(result: Any) -> dict[str, Any]:
    leaves = [leaf for leaf in pytree.tree_leaves(result) if leaf is not None]
    if not leaves or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
        raise TypeError(f"the module returned {result!r:.80}; qnn needs one or more tensors")
    keyed = isinstance(result, dict) and len(result) == len(leaves)
    names = map(str, result) if keyed else numbered("output", len(leaves))
    return dict(zip(names, leaves, strict=True))


def _parts(module: Any) -> list[tuple[str, Any]]:
    return list(module.named_modules()) if isinstance(module, torch.nn.Module) else []


class Snapshot:
    """A module's attributes, with the contents of the containers and tensors among them."""

    def __init__(self, module: Any, tensors: bool = True) -> None:
        self._tensors = tensors
        self._saved: dict[int, tuple[str, Any, Any]] = {}
        self._modes = [(part, getattr(part, "training", None)) for _, part in _parts(module)]
        for path, part in _parts(module):
            self._save(path, vars(part))
            if isinstance(part, torch.jit.ScriptModule):
                for name, buffer in part.named_buffers(path, recurse=False):
                    self._save(name, buffer)

    def _save(self, path: str, x: Any) -> None:
        if id(x) in self._saved:
            return
        if type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided:
            if self._tensors:
                self._saved[id(x)] = path, x, copy_of(x)
        elif isinstance(x, dict | list | deque | tuple):
            self._saved[id(x)] = path, x, dict(x) if isinstance(x, dict) else list(x)
            for key, item in x.items() if isinstance(x, dict) else enumerate(x):
                self._save(path if key in ("_buffers", "_parameters") else _joined(path, key), item)

    def changed(self) -> str | None:
        """Name a number or a tensor that is another now, or a container of another length."""
        for path, x, saved in self._saved.values():
            if isinstance(x, torch.Tensor):
                if not same_tensor(x, saved):
                    return path
            elif len(x) != len(saved):
                return path
            else:
                for key, old in saved.items() if isinstance(x, dict) else enumerate(saved):
                    if not _alike(old, x.get(key) if isinstance(x, dict) else x[key]):
                        return _joined(path, key)
        return None

    def restore(self) -> None:
        for _, x, saved in self._saved.values():
            if isinstance(x, torch.Tensor):
                if not same_tensor(x, saved):
                    with torch.inference_mode(x.is_inference()), torch.no_grad():
                        x.resize_(saved.shape).copy_(saved) if x.shape != saved.shape else x.copy_(
                            saved
                        )
            elif isinstance(x, dict):
                if x.keys() != saved.keys() or any(x[key] is not saved[key] for key in x):
                    x.clear()
                    x.update(saved)
            elif len(x) != len(saved) or any(a is not b for a, b in zip(x, saved, strict=True)):
                x.clear()
                x.extend(saved)
        for part, training in self._modes:  # a script keeps this in C++
            if training is not None and part.training != training:
                part.training = training


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}".lstrip(".")


def _alike(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return same_tensor(old, new)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple):
        return len(old) == len(new) and all(map(_alike, old, new))
    return not isinstance(old, int | float | str) or bool(old == new)


def set_eval(module: Any) -> None:
    if any(getattr(part, "training", False) for _, part in _parts(module)):
        with suppress(NotImplementedError):  # an exported graph has no modes
            module.eval()


class _NamingInterpreter(torch.fx.Interpreter):  # type: ignore[name-defined,misc]
    """Runs an exported graph, whose nodes remember the modules that they came from."""

    def __init__(self, module: Any, scopes: list[tuple[str, bool]]) -> None:
        super().__init__(module)
        self.extra_traceback, self._scopes = False, scopes
        self._parents = {path for node in module.graph.nodes for path in _paths(node)[:-1]}

    def run_node(self, node: Any) -> Any:
        path = (_paths(node) or [""])[-1]
        is_leaf = bool(path) and path not in self._parents
        self._scopes.append((_joined(self._scopes[-1][0], path).rstrip("."), is_leaf))
        try:
            return super().run_node(node)
        finally:
            self._scopes.pop()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*fx_pytree.tree_flatten_spec((args, kwargs), self.module._in_spec))


def _paths(node: Any) -> list[str]:
    return [path for path, _ in node.meta.get("nn_module_stack", {}).values()]


@contextmanager
def naming(module: Any, scopes: list[tuple[str, bool]]) -> Iterator[None]:
    """Keep the name of the running submodule on top of `scopes`."""

    def enter(scope: tuple[str, bool], *_: Any) -> None:
        scopes.append(scope)

    def leave(*_: Any) -> None:
        scopes.pop()

    with ExitStack() as undo:
        for path, part in _parts(module):
            if isinstance(part, torch.fx.GraphModule) and getattr(part, "_in_spec", None):
                part.forward = _NamingInterpreter(part, scopes).forward
                undo.callback(delattr, part, "forward")
            if path and not isinstance(part, torch.jit.ScriptModule):
                is_leaf = all(name.startswith("_") for name, _ in part.named_children())
                hook = functools.partial(enter, (path, is_leaf))
                undo.enter_context(part.register_forward_pre_hook(hook))
                undo.enter_context(part.register_forward_hook(leave))
        yield
