"""What is known of a tensor at load: its dtype, and sizes that may be products of unknown ones."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from qnn.arrays import Array, DType, Shape
from qnn.runtime.sizes import derive_sizes

MOST_SIZES = 16  # A longer tensor is data, and a longer product is no size.
ENDLESS = 2**31 - 1  # Exporters end a Slice here or later to take all that there is.
_numbers = itertools.count()


class _Symbol(NamedTuple):
    number: int
    sources: frozenset[int]
    """The numbers of the symbols that arithmetic made it from, and its own."""


@dataclass(frozen=True)
class Unknown:
    """A number times a product of unknown sizes. Rules take it for an `int`.

    Other arithmetic gives a new unknown. A comparison is true only if it is so at all sizes, so a
    check of the form `if wrong: raise` waits until the sizes are known.
    """

    factor: int
    symbols: tuple[_Symbol, ...]

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, float):
            return unknown(self)
        factor, symbols = _parts(other)
        return _product(self.factor * factor, self.symbols + symbols)

    def __floordiv__(self, other: Any) -> int:
        return unknown(self, other) if (exact := quotient(self, other)) is None else exact

    def __add__(self, other: Any) -> Any:
        return self if other == 0 else unknown(self, other)

    def __neg__(self) -> Any:
        return self * -1

    def _other(self, other: Any) -> int:
        return unknown(self, other)

    def _undecided(self, other: Any) -> bool:
        return False

    __rmul__, __radd__, __sub__ = __mul__, __add__, __add__
    __rsub__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _other
    __lt__ = __le__ = __gt__ = __ge__ = __ne__ = _undecided


def _parts(size: Any) -> tuple[int, tuple[_Symbol, ...]]:
    return (size.factor, size.symbols) if isinstance(size, Unknown) else (int(size), ())


def _product(factor: int, symbols: Iterable[_Symbol]) -> Any:
    symbols = tuple(sorted(symbols))
    if len(symbols) > MOST_SIZES or abs(factor) >> 63:
        raise OverflowError("no tensor has such a size")
    return Unknown(factor, symbols) if symbols and factor else factor


def _sources(sizes: Iterable[Any]) -> frozenset[int]:
    symbols = (symbol for size in sizes if isinstance(size, Unknown) for symbol in size.symbols)
    return frozenset().union(*(symbol.sources for symbol in symbols))


def unknown(*operands: Any) -> int:
    """Return a size of which it is only known what it was computed from."""
    number = next(_numbers)
    return _product(1, [_Symbol(number, _sources(operands) or frozenset([number]))])  # type: ignore[no-any-return]


def is_known(sizes: Iterable[Any]) -> bool:
    return not any(isinstance(size, Unknown) for size in sizes)


def may_differ(a: Any, b: Any) -> bool:
    """Unlike `!=`, this is true unless the sizes are certainly equal."""
    return not operator.eq(a, b)


def depends_on(sizes: Iterable[Any], source: int) -> bool:
    return not _sources(sizes).isdisjoint(_sources([source]))


def quotient(whole: Any, part: Any) -> int | None:
    """Return whole / part, if that is a whole number at all sizes."""
    (a, above), (b, below) = _parts(whole), _parts(part)
    if not b or a % b or (below and Counter(below) - Counter(above)):
        return None
    return _product(a // b, (Counter(above) - Counter(below)).elements())  # type: ignore[no-any-return]


class Equations:
    """Products that are taken for equal, as far as each gives one unknown size by the others."""

    def __init__(self) -> None:
        self._solved: dict[_Symbol, int] = {}

    def solve(self, size: Any) -> Any:
        while isinstance(size, Unknown) and not self._solved.keys().isdisjoint(size.symbols):
            factors = (self._solved.get(each, _product(1, [each])) for each in size.symbols)
            size = size.factor * math.prod(factors)
        return size

    def add(self, a: Any, b: Any) -> None:
        (p, first), (q, second) = _parts(self.solve(a)), _parts(self.solve(b))
        left, right = Counter(first) - Counter(second), Counter(second) - Counter(first)
        for lone, factor, other in ((right, q, (p, left)), (left, p, (q, right))):
            value = quotient(_product(other[0], other[1].elements()), factor)
            if lone.total() == 1 and value is not None:
                self._solved[next(iter(lone))] = value
                return


def computed(function: Callable[..., int], *sizes: Any) -> int:
    """Apply a function of plain numbers to sizes of any kind: known, unknown or being planned."""
    if not is_known(sizes):
        return unknown(*sizes)
    return derive_sizes(lambda *plain: (function(*plain),), *sizes)[0]


@dataclass(frozen=True, eq=False)
class TensorType:
    """It has enough of an array's interface for the references of the movements to work on it."""

    dtype: DType
    dims: Shape | None = None
    """None if even the rank is unknown."""
    value: Array | None = None
    """A constant; or the result of arithmetic on sizes, as an array of objects."""

    @property
    def shape(self) -> Shape:
        if self.dims is None:
            raise LookupError("the rank is unknown")
        return self.dims

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def rank(self) -> int | None:
        return None if self.dims is None else len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, shape: Shape) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def transpose(self, axes: Sequence[int]) -> "TensorType":
        return self.reshape(tuple(self.shape[axis] for axis in axes))

    def __getitem__(self, cuts: tuple[slice, ...]) -> "TensorType":
        return replace(self, dims=tuple(map(_length, self.shape, cuts)), value=None)


def _length(size: int, cut: slice) -> int:
    bounds = (size, cut.start, cut.stop, cut.step)
    if is_known(bounds):
        return len(range(size)[cut])
    to_the_end = cut.stop is None or cut.stop == size or cut.stop >= ENDLESS
    whole = cut.start in (None, 0) and cut.step in (None, 1) and to_the_end
    return size if whole else unknown(*bounds)
