"""Functions of one tensor in a normal form, in which different spellings come out equal.

A Formula is a sum of terms, each a coefficient times powers of atoms. An atom is the tensor itself,
or a function such as erf, or the mean along a row, of another Formula.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

Powers = tuple[tuple[int, float], ...]
"""Atoms by their number, in order, each with its exponent."""

# Models write sqrt(2) as 1.4142 and sqrt(2 / pi) as 0.79788.
_TOLERANCE = 2e-5
_MOST_TERMS = 8


class NoFormula(Exception):
    """An operation has no normal form here."""


class Atom(NamedTuple):
    function: str
    argument: "Formula | None"
    varies: bool
    """Whether it differs between the elements of a row."""


@dataclass(frozen=True, eq=False)
class Formula:
    """A coefficient is a number, or a vector with a number for each element of a row."""

    terms: dict[Powers, Any]
    atoms: list[Atom] = field(repr=False)
    """Shared by all the formulas of one tensor."""

    @staticmethod
    def variable() -> "Formula":
        return Formula({((0, 1),): 1.0}, [Atom("x", None, True)])

    def lifted(self, value: Any) -> "Formula":
        return value if isinstance(value, Formula) else self._sum([((), value)])

    def _sum(self, terms: list[tuple[Powers, Any]]) -> "Formula":
        total: dict[Powers, Any] = {}
        for powers, coefficient in terms:
            total[powers] = total.get(powers, 0) + coefficient
        total = {k: c for k, c in total.items() if isinstance(c, np.ndarray) or c}
        if len(total) > _MOST_TERMS:
            raise NoFormula
        return Formula(total, self.atoms)

    def __add__(self, other: Any) -> "Formula":
        return self._sum([*self.terms.items(), *self.lifted(other).terms.items()])

    def __mul__(self, other: Any) -> "Formula":
        factors = self.lifted(other).terms.items()
        return self._sum([(_times(p, q), a * b) for p, a in self.terms.items() for q, b in factors])

    def __pow__(self, exponent: float) -> "Formula":
        if exponent in (1, 2, 3):
            return self if exponent == 1 else self * self ** (exponent - 1)
        if exponent == -1 and len(self.terms) == 1:
            ((powers, coefficient),) = self.terms.items()
            if not np.all(coefficient):
                raise NoFormula
            return self._sum([(tuple((atom, -n) for atom, n in powers), 1 / coefficient)])
        return self.through("", exponent)

    def __neg__(self) -> "Formula":
        return self * -1.0

    def __sub__(self, other: Any) -> "Formula":
        return self + -self.lifted(other)

    def __rsub__(self, other: Any) -> "Formula":
        return self.lifted(other) - self

    def __truediv__(self, other: Any) -> "Formula":
        return self * self.lifted(other) ** -1

    __radd__, __rmul__ = __add__, __mul__

    def is_like(self, other: "Formula") -> bool:
        return self.terms.keys() == other.terms.keys() and all(
            np.all(abs(value - other.terms[powers]) <= _TOLERANCE * abs(value))
            for powers, value in self.terms.items()
        )

    def through(self, function: str, exponent: float = 1, reduces: bool = False) -> "Formula":
        """Return a power of a function of this formula. The empty name leaves it as it is."""
        if any(isinstance(coefficient, np.ndarray) for coefficient in self.terms.values()):
            raise NoFormula
        for number, atom in enumerate(self.atoms):
            if atom.function == function and atom.argument and self.is_like(atom.argument):
                return self._sum([(((number, exponent),), 1.0)])
        varies = any(self.atoms[atom].varies for powers in self.terms for atom, _ in powers)
        self.atoms.append(Atom(function, self, varies and not reduces))
        return self._sum([(((len(self.atoms) - 1, exponent),), 1.0)])

    def mean(self) -> "Formula":
        """Average along the row. What is the same for all of a row moves out of the mean."""
        result = self.lifted(0)
        for powers, coefficient in self.terms.items():
            if isinstance(coefficient, np.ndarray):
                raise NoFormula
            inner = tuple(power for power in powers if self.atoms[power[0]].varies)
            outer = self._sum([(tuple(p for p in powers if p not in inner), coefficient)])
            if inner:
                outer *= self._sum([(inner, 1.0)]).through("mean", reduces=True)
            result += outer
        return result

    def clip(self, low: float, high: float) -> "Formula":
        if not -np.inf < low < high < np.inf:
            raise NoFormula
        return ((self - low) / (high - low)).through("clip") * (high - low) + low


def _times(first: Powers, second: Powers) -> Powers:
    exponents = dict(first)
    for atom, exponent in second:
        exponents[atom] = exponents.get(atom, 0) + exponent
    return tuple(sorted(power for power in exponents.items() if power[1]))
