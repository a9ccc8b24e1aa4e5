"""Measures how wrong a gradient is, once finite differences have shown that it is wrong.

A trial adds up many elements, so its gap says little about the worst of them. Here elements are
moved one at a time: many with two evaluations each, and the worst few again with six.
"""

from collections.abc import Sequence

import numpy as np

from normjax.verify._numbers.judgement import Worst
from normjax.verify._numbers.measures import dot, finite, index_of, make_probes, natural_scale, rms
from normjax.verify._numbers.runnable import Mode
from normjax.verify._numbers.trials import SIGMAS, Trials

_FEWEST, _MOST = 16, 512  # elements that are screened. Between them, larger arrays get fewer.
_CONFIRMED = 6


class Elements:
    """One leaf's gradient for one random cotangent, as claimed and as measured."""

    def __init__(self, trials: Trials, *, vanishes: bool) -> None:
        """A true gradient that `vanishes` has no size of its own to measure errors by."""
        self._tested = trials.tested
        self._slopes = slopes = trials.slopes
        self._cotangent = trials.tested.round_output(make_probes(slopes.centre, trials.rng)[0])
        self._gradient: np.ndarray | None = None
        if "reverse" in trials.modes:
            self._gradient = self._tested.pull(slopes.point, self._cotangent)[0][slopes.leaf]

        count = int(np.clip(2**21 // (slopes.x.size + slopes.centre.size), _FEWEST, _MOST))
        self._sample = trials.rng.permutation(slopes.x.size)[:count]
        self._screened = np.array([self._roughly(position) for position in self._sample])
        self._scale = rms(self._screened)
        if self._gradient is not None and count < slopes.x.size:
            self._add_the_largest(self._gradient)
        if vanishes:
            self._scale = natural_scale(slopes.centre, slopes.x)

    def _add_the_largest(self, claimed: np.ndarray) -> None:
        """A sample misses the few large elements of a softmax's or an embedding's gradient."""
        largest = np.argsort(-np.abs(finite(claimed)))[: _FEWEST // 2]
        of_largest = np.array([self._roughly(position) for position in largest])
        of_others = self._screened[~np.isin(self._sample, largest)]
        share = largest.size / claimed.size
        self._scale = float(np.hypot(rms(of_others), np.sqrt(share) * rms(of_largest)))
        self._sample = np.concatenate([self._sample, largest])
        self._screened = np.concatenate([self._screened, of_largest])

    def worst(self, mode: Mode, suspects: Sequence[int]) -> tuple[float, Worst] | None:
        """The largest error that stands clear of the noise, on the scale of `Finding.error`."""
        claimed = np.array([self._claimed(mode, position) for position in self._sample])
        errors = finite(np.abs(claimed - self._screened) / (np.abs(self._screened) + self._scale))
        candidates = [*suspects, *self._sample[np.argsort(-errors)[:_CONFIRMED]]]

        found = []
        for position in dict.fromkeys(candidates):
            actual = self._claimed(mode, position)
            expected, noise = self._precisely(position)
            if abs(actual - expected) > SIGMAS * noise:
                error = abs(actual - expected) / ((abs(expected) + self._scale) or abs(actual))
                index = index_of(position, self._slopes.point[self._slopes.leaf].shape)
                found.append((float(error), Worst(index, actual, expected)))
        return max(found, key=lambda each: each[0], default=None)

    def _unit(self, position: int) -> np.ndarray:
        unit = np.zeros_like(self._slopes.x)
        unit[position] = 1
        return unit

    def _claimed(self, mode: Mode, position: int) -> float:
        if mode == "reverse" and self._gradient is not None:
            return float(self._gradient[position])
        tangent = self._tested.push(self._slopes.point, self._slopes.leaf, self._unit(position))
        return dot(finite(tangent), self._cotangent)

    def _roughly(self, position: int) -> float:
        return dot(finite(self._slopes.rough_derivative(position)), self._cotangent)

    def _precisely(self, position: int) -> tuple[float, float]:
        """An element of the true gradient, and its standard error."""
        slope = self._slopes.along(self._slopes.length * self._unit(position))
        length, weights = slope.move[position], self._cotangent[slope.has_moved]
        change = weights @ slope.change[slope.has_moved]
        noise = np.linalg.norm(weights * slope.noise[slope.has_moved])
        return float(change / length), float(noise / length)
