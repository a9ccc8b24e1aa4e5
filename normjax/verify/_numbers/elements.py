"""Measures how wrong a gradient is, once finite differences have shown that it is wrong.

A trial adds up many elements, so its gap says little about the worst of them. Here elements are
moved one at a time: many with two evaluations each, and the worst few again with six.
"""

from collections.abc import Sequence

import numpy as np

from normjax.verify._numbers.judgement import Worst
from normjax.verify._numbers.measures import finite, index_of, make_probes, natural_scale, rms
from normjax.verify._numbers.runnable import Mode
from normjax.verify._numbers.trials import SIGMAS, Trials

_FEWEST, _MOST = 16, 512  # elements that are screened. Between them, larger arrays get fewer.
_CONFIRMED = 6


class Elements:
    """One leaf's gradients, as claimed and as measured, for the probes that a reference would get.

    Arrays here have a row for each probe, and a column for each element.
    """

    def __init__(self, trials: Trials, *, vanishes: bool) -> None:
        """A true gradient that `vanishes` has no size of its own to measure errors by."""
        self._tested = tested = trials.tested
        self._slopes = slopes = trials.slopes
        probes = make_probes(slopes.centre, trials.rng)
        self._cotangents = np.stack([tested.round_output(probe) for probe in probes])
        self._gradients: np.ndarray | None = None
        if "reverse" in trials.modes:
            pulled = [tested.pull(slopes.point, cotangent)[0] for cotangent in self._cotangents]
            self._gradients = np.stack([gradients[slopes.leaf] for gradients in pulled])

        count = int(np.clip(2**21 // (slopes.x.size + slopes.centre.size), _FEWEST, _MOST))
        self._sample = trials.rng.permutation(slopes.x.size)[:count]
        self._screened = self._roughly(self._sample)
        sizes = _sizes(self._screened)
        if self._gradients is not None and count < slopes.x.size:
            sizes = self._add_the_largest(self._gradients[0])
        # The aligned probe, which is last, may give nearly 0.
        typical = natural_scale(slopes.centre, slopes.x) if vanishes else rms(sizes[:2])
        self._scales = np.maximum(sizes, typical)

    def _add_the_largest(self, claimed: np.ndarray) -> np.ndarray:
        """Screens the few large elements, as of a softmax's gradient, and returns the rows' rms."""
        largest = np.argsort(-np.abs(finite(claimed)))[: _FEWEST // 2]
        of_largest = self._roughly(largest)
        of_others = self._screened[:, ~np.isin(self._sample, largest)]
        self._sample = np.concatenate([self._sample, largest])
        self._screened = np.hstack([self._screened, of_largest])
        share = largest.size / claimed.size
        return np.hypot(_sizes(of_others), np.sqrt(share) * _sizes(of_largest))

    def worst(self, mode: Mode, suspects: Sequence[int]) -> tuple[float, Worst] | None:
        """The largest error that stands clear of the noise, on the scale of `Finding.error`."""
        claimed = np.column_stack([self._claimed(mode, position) for position in self._sample])
        sizes = np.abs(self._screened) + self._scales[:, None]
        errors = finite(np.abs(claimed - self._screened) / sizes).max(axis=0)
        candidates = [*suspects, *self._sample[np.argsort(-errors)[:_CONFIRMED]]]

        found = []
        for position in dict.fromkeys(candidates):
            index = index_of(position, self._slopes.point[self._slopes.leaf].shape)
            rows = (self._claimed(mode, position), *self._precisely(position), self._scales)
            for actual, expected, noise, scale in np.column_stack(rows).tolist():
                if abs(actual - expected) > SIGMAS * noise:
                    error = abs(actual - expected) / ((abs(expected) + scale) or abs(actual))
                    found.append((error, Worst(index, actual, expected)))
        return max(found, key=lambda each: each[0], default=None)

    def _unit(self, position: int) -> np.ndarray:
        unit = np.zeros_like(self._slopes.x)
        unit[position] = 1
        return unit

    def _weighted(self, changes: np.ndarray) -> np.ndarray:
        """An element's gradients, from the outputs' derivative in that element."""
        return np.einsum("ij,j", self._cotangents, finite(changes))

    def _claimed(self, mode: Mode, position: int) -> np.ndarray:
        if mode == "reverse" and self._gradients is not None:
            return self._gradients[:, position]
        point, leaf = self._slopes.point, self._slopes.leaf
        return self._weighted(self._tested.push(point, leaf, self._unit(position)))

    def _roughly(self, positions: np.ndarray) -> np.ndarray:
        derivatives = map(self._slopes.rough_derivative, positions)
        return np.column_stack([self._weighted(derivative) for derivative in derivatives])

    def _precisely(self, position: int) -> tuple[np.ndarray, np.ndarray]:
        """An element's true gradients, and their standard errors."""
        slope = self._slopes.along(self._slopes.length * self._unit(position))
        moved, length = slope.has_moved, slope.move[position]
        noise = np.linalg.norm(self._cotangents[:, moved] * slope.noise[moved], axis=1)
        return self._weighted(slope.change) / length, noise / length


def _sizes(rows: np.ndarray) -> np.ndarray:
    return np.array([rms(row) for row in rows])
