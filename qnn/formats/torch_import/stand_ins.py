"""Stand-ins for the functions of Python that would make a plain number of a Size.

`len`, `int` and the like cannot be taught to return a Size. Where a run shows that some code has
fixed a size and names one of them, the next run puts the stand-in among that code's globals.
`builtins` stays as it is, since a package that is imported meanwhile would keep what it finds.
"""

import builtins
import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from qnn.formats.torch_import.sizes import Guards, Size, is_symbolic, symbolic, torch

Places = dict[tuple[int, str], dict[str, Any]]
"""The globals in which to replace a name, by their id and that name."""


def length(x: Any) -> Any:
    return x.size(0) if isinstance(x, torch.Tensor) and x.ndim else len(x)


def _extreme(builtin: Any) -> Callable[..., Any]:
    """Return `max` or `min` as one that computes with sizes, where Python's compares them."""

    def extreme(*args: Any, **options: Any) -> Any:
        items = args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args
        numbers = all(isinstance(n, int) for n in items) or all(isinstance(n, float) for n in items)
        if options or not (numbers and any(map(is_symbolic, items))):
            return builtin(*args, **options)
        return functools.reduce(functools.partial(symbolic, builtin.__name__), items)

    return extreme


def _square_root(x: Any) -> Any:
    return symbolic("sqrt", x) if is_symbolic(x) else math.sqrt(x)


class _Conversion(type):
    """Makes a class that passes for `int` or `float`, and converts a size to another."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        if len(args) != 1 or options or not is_symbolic(args[0]):
            return cls.__bases__[0](*args, **options)
        if cls == float:  # noqa: E721 (it is a stand-in)
            return symbolic("float", args[0])
        return args[0] if type(args[0]) is Size else symbolic("trunc", args[0])

    def __instancecheck__(cls, x: Any) -> bool:
        return isinstance(x, cls.__bases__)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, cls.__bases__)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[0]

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])


_STAND_INS = {
    id(len): length,
    id(math): SimpleNamespace(**vars(math) | {"sqrt": _square_root}),
    id(math.sqrt): _square_root,
    **{id(builtin): _extreme(builtin) for builtin in (max, min)},
    **{id(kind): _Conversion(kind.__name__, (kind,), {}) for kind in (int, float)},
}


def _stand_in(scope: dict[str, Any], name: str) -> Any:
    return _STAND_INS.get(id(scope.get(name, vars(builtins).get(name))))


def places_in(guards: Guards, types: bool) -> Places:
    """Return where stand-ins may spare guards. Code can tell those for `types` from the real."""
    return {
        (id(scope), name): scope
        for code, scope in guards.deciders.items()
        for name in code.co_names
        if (found := _stand_in(scope, name)) and (types or not isinstance(found, type))
    }


@contextmanager
def standing_in(places: Places) -> Iterator[None]:
    with ExitStack() as undo:
        for (_, name), scope in places.items():
            if name in scope:
                undo.callback(scope.__setitem__, name, scope[name])
            else:
                undo.callback(scope.pop, name, None)
            scope[name] = _stand_in(scope, name)
        yield
