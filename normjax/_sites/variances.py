"""Tells whether a polynomial is a variance of x, and of which kind."""

from collections.abc import Iterator
from typing import NamedTuple

from normjax._sites.facts import Facts
from normjax._sites.polynomials import Polynomial, number, symbol
from normjax._sites.symbols import MASK, Divisor, Mean, X, is_outside


class Weighting(NamedTuple):
    """Statistics that no back end takes: the mask may hold any weights, or its count is altered.

    With w the mask and D the divisor, the mean is `sum(w ** mean_power * x) / D`. The variance is
    `sum(w ** square_power * (x - mean) ** 2) / D`, or the same of x² less the mean's square.
    """

    divisor: Divisor
    mean_power: int  # 0 where x is already 0 in the padding
    square_power: int
    one_pass: bool
    floored: bool = False  # at 0


class Variance(NamedTuple):
    """A polynomial that is `factor * var + rest`, with nothing of x in the rest."""

    over: Mean  # its axes and devices are the set's
    mean: Polynomial  # 0 if x is not centred
    var: Polynomial
    weighting: Weighting | None
    factor: float = 1.0
    rest: Polynomial = number(0)

    @property
    def center(self) -> bool:
        return bool(self.mean.terms)


def as_variance(polynomial: Polynomial, facts: Facts) -> Variance | None:
    squares = [each for each in polynomial.symbols if isinstance(each, Mean) and (X, 2) in each.of]
    if len(squares) != 1:
        return None
    for candidate in _candidates(squares[0], polynomial, facts):
        leading = next(term for term in candidate.var.terms if (squares[0], 1) in term)
        factor = polynomial.terms.get(leading, 0) / candidate.var.terms[leading]
        rest = polynomial - candidate.var * factor
        if factor > 0 and is_outside(rest):
            return candidate._replace(factor=factor, rest=rest)
    return None


def _candidates(over: Mean, polynomial: Polynomial, facts: Facts) -> Iterator[Variance]:
    """Each variance that has this mean of squares in it. Those that back ends take come first."""

    def average(of: Polynomial) -> Polynomial:
        return facts.mean(facts.simplified(of), over.axes, over.devices)

    x = symbol(X)
    weight = number(1) if facts.mask is None else symbol(MASK)
    share = average(weight)  # of the set that is valid
    square = average(weight * x**2) * share**-1
    if (facts.mask is None or facts.mask.is_boolean) and over in square.symbols:
        mean = average(weight * x) * share**-1
        yield Variance(over, mean, square - mean**2, None)
        yield Variance(over, number(0), square, None)

    plain_count = facts.as_divisor(share)
    square_power = dict(over.of).get(MASK, 0)
    if plain_count is None or square_power not in (0, 1, 2):
        return
    altered = [each for each in polynomial.symbols if isinstance(each, Divisor)]
    divisor = altered[0] if altered else plain_count
    per_count = symbol(divisor, -1) * divisor.size if altered else share**-1
    square_weight = symbol(MASK, square_power)
    square = average(square_weight * x**2) * per_count
    if divisor.mean != plain_count.mean or over not in square.symbols:
        return
    for mean_power in (1, 0):
        mean = average(symbol(MASK, mean_power) * x) * per_count
        weighting = Weighting(divisor, mean_power, int(square_power), one_pass=False)
        yield Variance(over, mean, average(square_weight * (x - mean) ** 2) * per_count, weighting)
        if mean_power == square_power:
            yield Variance(over, mean, square - mean**2, weighting._replace(one_pass=True))
    yield Variance(over, number(0), square, weighting)
