"""The symbols that a norm's polynomials are written in. Any other array stands for itself."""

from collections.abc import Hashable
from typing import NamedTuple

from normjax._sites.alignments import Alignment, Axis
from normjax._sites.graph import Value
from normjax._sites.polynomials import Monomial, Polynomial

X, MASK = "x", "mask"

Groups = tuple[tuple[int, ...], ...]
# Named axes, each with the groups that divide it, or None.
Devices = frozenset[tuple[tuple[Hashable, ...], Groups | None]]


class Mean(NamedTuple):
    """The plain mean of a product of symbols, over some of x's axes and some devices."""

    of: Monomial
    axes: frozenset[int]
    devices: Devices


class Divisor(NamedTuple):
    """A count of the mask that is kept from 0: `max(size * mean, floor) + added`."""

    mean: Mean
    size: float
    floor: float | None = None
    added: float = 0.0


class OneHot(NamedTuple):
    """1 at one position along a stack's axis, and 0 elsewhere."""

    axis: Axis
    position: int


class Meaning(NamedTuple):
    """What a value holds, and where."""

    polynomial: Polynomial
    alignment: Alignment


def is_outside(polynomial: Polynomial) -> bool:
    """Whether it holds only arrays that stand for themselves, and so nothing of x."""
    return all(isinstance(each, Value) for each in polynomial.symbols)
