"""Compares a derivative with a trusted one at the point itself, element by element.

An error within the dtype's floor passes here. `neighbours` judges a larger one.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from normjax.verify._numbers.judgement import Judgement
from normjax.verify._numbers.measures import Point, finite, index_of, reach, rms
from normjax.verify._numbers.precision import (
    A_FEW_ROUNDINGS,
    EPSILON32,
    EPSILON64,
    floor,
    underflow,
)
from normjax.verify._numbers.probing import Probing
from normjax.verify._numbers.runnable import Runnable

R = TypeVar("R", bound=Runnable, covariant=True)


@dataclasses.dataclass(frozen=True)
class Pairing(Generic[R]):
    """A derivative under test, and what it is compared with."""

    tested: R
    trusted: R
    method: str  # what the report calls `trusted`
    epsilon: float  # sets the floor
    # For each constant that was rounded to half precision: both, with it moved by as much.
    moved: Sequence[tuple[R, R]] = ()


@dataclasses.dataclass(frozen=True)
class Errors:
    """One leaf's derivative beside the trusted one, with a row for each probe."""

    actual: np.ndarray
    expected: np.ndarray
    scale: np.ndarray  # of a typical element, in each row
    least_size: np.ndarray  # the same, or more where results underflow

    @functools.cached_property
    def error(self) -> np.ndarray:
        return self.actual - self.expected

    @functools.cached_property
    def size(self) -> np.ndarray:
        """What each element's error is relative to."""
        return np.abs(finite(self.expected)) + self.least_size

    @functools.cached_property
    def relative(self) -> np.ndarray:
        return np.abs(self.error) / self.size


class Comparison(Generic[R]):
    """Both sides of a pairing, applied to the same probes."""

    def __init__(
        self, probing: Probing, pairing: Pairing[R], actual: np.ndarray | None = None
    ) -> None:
        self.probing = probing
        self.pairing = pairing
        self.floor = floor(pairing.epsilon)
        # A kernel in half precision computes in float32, while a trace has rounded constants.
        self.gain_floor = self.floor * (
            0.5 if pairing.tested.is_transparent(probing.mode) else 0.35
        )
        self.is_exact = pairing.tested.epsilon(probing.mode) == EPSILON64
        self.actual = probing.at_the_point(pairing.tested) if actual is None else actual
        self.expected = probing.at_the_point(pairing.trusted)
        self.errors = {leaf: self._errors_of(leaf) for leaf in probing.leaves}
        self._nudges = [probing.rng.uniform(-1, 1, x.shape) for x in probing.point]

    def _errors_of(self, leaf: int) -> Errors:
        columns = self.probing.columns[leaf]
        expected = self.expected[:, columns]
        sizes = np.array([rms(row) for row in expected])
        # The aligned probe, which is last, may give nearly 0. So may all, for some functions.
        typical, natural = rms(sizes[:2]), self.probing.natural_scale(leaf)
        scale = np.maximum(sizes, typical if typical > 1e-12 * natural else natural)[:, None]
        dtypes = {*self.pairing.tested.dtypes, *self.pairing.tested.output_dtypes}
        least_size = scale + max(map(underflow, dtypes)) / self.floor
        return Errors(self.actual[:, columns], expected, scale, least_size)

    def gain(self, leaf: int, error: np.ndarray) -> np.ndarray:
        """By what fraction `error` makes each row too large. Rounding averages out of this."""
        if self.pairing.epsilon <= EPSILON32:  # the floor is low enough without it
            return np.zeros(len(error))
        errors = self.errors[leaf]
        unit = finite(errors.expected / errors.scale)
        return np.mean(np.nan_to_num(error) * unit, axis=1) / errors.scale[:, 0]

    def is_plainly_right(self, leaf: int, floors: float = 1) -> bool:
        errors = self.errors[leaf]
        if not errors.relative.max() <= floors * self.floor:  # written so that NaN is not right
            return False
        # In bfloat16 one element may be a few percent off, but not all of them.
        if rms(errors.error / errors.least_size) > A_FEW_ROUNDINGS:
            return False
        if np.any(np.abs(self.gain(leaf, errors.error)) > self.gain_floor):
            return False
        # Both can be wrong at the very point, as autodiff of a `where` or a `sign` can be.
        return not self.on_a_kink(leaf).any()

    def on_a_kink(self, leaf: int) -> np.ndarray:
        """Where the trusted derivative at the point is not the one just beside it."""
        errors = self.errors[leaf]
        jump = np.abs(self.beside[self.probing.columns[leaf]] - errors.expected[0])
        return jump > 0.01 * errors.size[0]

    def accept(self, leaf: int, floors: float = 1) -> Judgement:
        return self.measured(leaf, self.errors[leaf], floors * self.floor)

    def measured(
        self, leaf: int, errors: Errors, resolution: float | None, among: np.ndarray | bool = True
    ) -> Judgement:
        """A pass, with the figures of the worst element `among` those given."""
        relative = np.nan_to_num(errors.relative)
        place = index_of(np.argmax(np.where(among, relative, -1)), relative.shape)
        actual, expected = float(errors.actual[place]), float(errors.expected[place])
        worst = self.probing.locate(leaf, place[1], actual, expected)
        return Judgement("pass", float(relative[place]), resolution, worst, self.pairing.method)

    def _nudged(self, sign: int) -> Point:
        point = []
        for leaf, x in enumerate(self.probing.point):
            unit = reach(x, move_zeros=leaf in self.probing.leaves)
            point.append(x + sign * 2.0**-20 * self._nudges[leaf] * unit)
        return point

    def _trusted_at(self, point: Point) -> np.ndarray:
        return self.probing.evaluate(self.pairing.trusted, point, self.probing.probes[:1])[0]

    @functools.cached_property
    def beside(self) -> np.ndarray:
        """The trusted derivative just off the point, for the first probe."""
        return self._trusted_at(self._nudged(1))

    @functools.cached_property
    def is_smooth(self) -> bool:
        """Whether the function's values and derivative are the same on both sides of the point."""
        jump = np.abs(self._trusted_at(self._nudged(-1)) - self.beside)
        for leaf, columns in self.probing.columns.items():
            if not np.all(jump[columns] <= 1e-3 * self.errors[leaf].size[0]):
                return False
        here = self.pairing.trusted.values(self.probing.point)
        there = self.pairing.trusted.values(self._nudged(1))
        return not np.any(np.abs(there - here) > 1e-3 * (np.abs(here) + (rms(here) or 1)))
