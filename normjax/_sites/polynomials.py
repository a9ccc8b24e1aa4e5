"""Sums of products of powers of symbols, in which every spelling of a formula is the same."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

Symbol = Any  # hashable
Monomial = frozenset[tuple[Symbol, float]]  # each symbol with its exponent
UNIT: Monomial = frozenset()
ROUNDING = 1e-12  # of the coefficients' own arithmetic
_MOST_TERMS = 24


class Opaque(Exception):
    """The value has no expression here, and has to be taken as it is."""


class Base(NamedTuple):
    """A polynomial as a symbol, for powers that cannot be multiplied out."""

    polynomial: "Polynomial"


class Polynomial:
    """`terms` maps each monomial to its coefficient. Exponents may be negative, or fractions."""

    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[tuple[Monomial, float]] = ()) -> None:
        self.terms: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            total = self.terms.pop(monomial, 0.0) + coefficient
            if not math.isfinite(total):
                raise Opaque
            if abs(total) > ROUNDING * abs(coefficient):
                self.terms[monomial] = total
        if len(self.terms) > _MOST_TERMS:
            raise Opaque

    def __hash__(self) -> int:
        return hash(frozenset(self.terms))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.is_close(other, ROUNDING)

    def is_close(self, other: "Polynomial", tolerance: float) -> bool:
        return self.terms.keys() == other.terms.keys() and all(
            math.isclose(c, other.terms[m], rel_tol=tolerance) for m, c in self.terms.items()
        )

    def __add__(self, other: "Polynomial") -> "Polynomial":
        return Polynomial([*self.terms.items(), *other.terms.items()])

    def __sub__(self, other: "Polynomial") -> "Polynomial":
        return self + other * -1.0

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        if not isinstance(other, Polynomial):
            return Polynomial((m, c * other) for m, c in self.terms.items())
        pairs = itertools.product(self.terms.items(), other.terms.items())
        return Polynomial((product(m, n), c * d) for (m, c), (n, d) in pairs)

    def __pow__(self, exponent: float) -> "Polynomial":
        whole = float(exponent).is_integer()
        if not self.terms or abs(exponent) > 4:
            raise Opaque
        if len(self.terms) == 1:
            ((monomial, coefficient),) = self.terms.items()
            # A root of a square is not the number, unless that is known to be positive.
            positive = coefficient > 0 and all(isinstance(s, Base) for s, _ in monomial)
            if (whole or positive) and 1e-60 < abs(coefficient) < 1e60:
                result = number(coefficient**exponent)
                for name, power in monomial:
                    result *= symbol(name, power * exponent)
                return result
        if whole and exponent >= 0:
            result = number(1)
            for _ in range(int(exponent)):
                result *= self
            return result
        return symbol(Base(self), exponent)

    @property
    def symbols(self) -> set[Symbol]:
        return {each for monomial in self.terms for each, _ in monomial}

    @property
    def constant(self) -> float | None:
        """Its value, if it has no symbols."""
        return None if self.symbols else self.terms.get(UNIT, 0.0)

    def cofactor(self, monomial: Monomial) -> "Polynomial":
        """What multiplies exactly these powers."""
        return Polynomial((m - monomial, c) for m, c in self.terms.items() if monomial <= m)

    def multiple_of(self, other: "Polynomial") -> float | None:
        """How many times the other it is, if it is a multiple."""
        if not self.terms or self.terms.keys() != other.terms.keys():
            return None
        first = next(iter(self.terms))
        ratio = self.terms[first] / other.terms[first]
        return ratio if self == other * ratio else None

    def substituted(self, values: Mapping[Symbol, "Polynomial"]) -> "Polynomial":
        total = number(0)
        for monomial, coefficient in self.terms.items():
            term = number(coefficient)
            for name, exponent in monomial:
                term *= values[name] ** exponent
            total += term
        return total


def number(value: float) -> Polynomial:
    return Polynomial([(UNIT, value)])


def symbol(name: Symbol, exponent: float = 1) -> Polynomial:
    if exponent == 1 and isinstance(name, Base):
        return name.polynomial
    return Polynomial([(frozenset([(name, exponent)] if exponent else []), 1.0)])


def product(a: Monomial, b: Monomial) -> Monomial:
    if not (a and b):
        return a or b
    exponents = dict(a)
    for name, exponent in b:
        exponents[name] = exponents.get(name, 0) + exponent
    return frozenset(pair for pair in exponents.items() if pair[1])
