"""Runs TorchScript in Python, because its own interpreter reads and tests sizes unseen."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from qnn.formats.torch_import.recorder import leaves
from qnn.formats.torch_import.sizes import (
    ARITHMETIC,
    COMPARISONS,
    is_symbolic,
    symbolic,
    torch,
    unchecked,
)
from qnn.formats.torch_import.stand_ins import length


def _fail(message: str, *_: Any) -> None:
    raise RuntimeError(message)


_ANY_OPERANDS: dict[str, Callable[..., Any]] = {
    "aten::__getitem__": operator.getitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::_set_item": operator.setitem,
    "aten::append": list.append,
    "aten::dict": dict,
    "aten::dim": lambda x: x.dim(),
    "aten::extend": list.extend,
    "aten::format": lambda text, *items: text.format(*unchecked(items)),  # for error messages
    "aten::insert": list.insert,
    "aten::len": length,
    "aten::list": list,
    "aten::numel": lambda x: x.numel(),
    "aten::pop": lambda items, *key: items.pop(*key),
    "aten::size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "aten::warn": lambda *_: None,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::ListConstruct": lambda *items: list(items),
    "prim::NumToTensor": lambda n: torch.full(
        (), n, dtype=torch.double if isinstance(n, float) else None
    ),
    "prim::RaiseException": _fail,
    "prim::TupleConstruct": lambda *items: items,
    "prim::TupleIndex": operator.getitem,
    "prim::Uninitialized": lambda: None,
    "prim::shape": lambda x: list(x.shape),
    "prim::unchecked_cast": lambda x: x,
}
_NUMBER_OPERANDS: dict[str, Callable[..., Any]] = {
    **{f"aten::{op}": getattr(operator, op) for op in (*ARITHMETIC, *COMPARISONS, "neg")},
    **{f"aten::{op}": lambda x, op=op: symbolic(op, x) for op in ("floor", "ceil")},
    "aten::Float": lambda x: symbolic("float", x),
    "aten::Int": lambda x: symbolic("trunc", x),
    "aten::div": operator.truediv,
    "aten::remainder": operator.mod,
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
}


def _wrapped(value: Any) -> Any:
    """A submodule is needed as C++ holds it."""
    return value._c if isinstance(value, torch.jit.ScriptModule) else value


class _Interpreter:
    def __init__(self, scopes: list[tuple[str, bool]], item: Callable[[Any], Any]) -> None:
        self._scopes, self._item = scopes, item
        self._values: dict[int, Any] = {}
        self._paths: dict[int, tuple[str, ...]] = {}

    def run(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(zip((x.unique() for x in block.inputs()), arguments, strict=True))
        for node in block.nodes():
            results = self._results(node, [self._values[x.unique()] for x in node.inputs()])
            self._values.update(zip((y.unique() for y in node.outputs()), results, strict=False))
        return [self._values[y.unique()] for y in block.outputs()]

    def _results(self, node: Any, args: list[Any]) -> Sequence[Any]:
        kind = node.kind()
        if kind == "prim::If":
            return self.run(list(node.blocks())[0 if args[0] else 1], [])
        if kind == "prim::Loop":
            (limit, goes_on, *carried), (body,), count = args, node.blocks(), 0
            while goes_on and count < limit:
                (goes_on, *carried), count = self.run(body, [count, *carried]), count + 1
            return carried
        if kind in ("prim::ListUnpack", "prim::TupleUnpack"):
            return list(args[0])
        result = self._result(kind, node, args)
        return [result] if node.outputsSize() < 2 else list(result)

    def _result(self, kind: str, node: Any, args: list[Any]) -> Any:
        if kind == "prim::Constant":
            is_function = node.output().type().kind() == "FunctionType"
            return None if is_function else _wrapped(node.output().toIValue())
        if kind == "prim::GetAttr":
            owner = self._paths.get(node.input().unique(), ())
            self._paths[node.output().unique()] = (*owner, node.s("name"))
            return _wrapped(args[0].getattr(node.s("name")))
        if kind == "prim::SetAttr":
            raise NotImplementedError("a script that sets an attribute")
        if kind in _ANY_OPERANDS:
            return _ANY_OPERANDS[kind](*args)
        has_tensors = any(isinstance(x, torch.Tensor) for x in leaves(args))
        if kind in ("aten::Int", "aten::ScalarImplicit", "aten::IntImplicit") and has_tensors:
            number = self._item(args[0])
            return (
                symbolic("trunc", number) if isinstance(number, float) and "Int" in kind else number
            )
        if kind in _NUMBER_OPERANDS and not has_tensors and any(map(is_symbolic, leaves(args))):
            return _NUMBER_OPERANDS[kind](*args)
        return self._operator(kind, node, args)

    def _operator(self, kind: str, node: Any, args: list[Any]) -> Any:
        schema = torch._C.parse_schema(node.schema())
        if schema.is_mutable and not isinstance(args[0], torch.Tensor):
            raise NotImplementedError(f"{kind} would change a copy of its container")
        namespace, name = kind.split("::")
        packet = getattr(getattr(torch.ops, namespace), name)
        pairs = zip(schema.arguments, args, strict=False)
        keywords = {parameter.name: x for parameter, x in pairs if parameter.kwarg_only}
        # A layer is named after the module that holds its weights.
        owners = [self._paths.get(x.unique(), ())[:-1] for x in node.inputs()]
        owner = [part for part in max(owners, key=len, default=()) if not part.startswith("_")]
        path = ".".join(filter(None, (self._scopes[-1][0], *owner)))
        self._scopes.append((path, bool(owner)))
        try:
            overload = getattr(packet, schema.overload_name or "default")
            return overload(*args[: len(args) - len(keywords)], **keywords)
        finally:
            self._scopes.pop()


def _inlined(graph: Any) -> Any:
    """While optimization is off, one pass inlines only the outermost calls."""
    graph, before = graph.copy(), None
    while (calls := [x.unique() for node in _calls(graph) for x in node.outputs()]) != before:
        torch._C._jit_pass_inline(graph)
        before = calls
    return graph


def _calls(graph: Any) -> list[Any]:
    return [*graph.findAllNodes("prim::CallMethod"), *graph.findAllNodes("prim::CallFunction")]


def run_script(
    script: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    scopes: list[tuple[str, bool]],
    item: Callable[[Any], Any],
) -> Any:
    """Call a script's method or function. `item` returns the number that a tensor holds."""
    args = [script.owner, *args] if isinstance(script, torch.ScriptMethod) else args
    rest = (kwargs.get(p.name, p.default_value) for p in script.schema.arguments[len(args) :])
    (result,) = _Interpreter(scopes, item).run(_inlined(script.graph), [*args, *rest])
    return result
