"""Checks a surrogate gradient against the function's slope over a wide move.

Over a move, a function changes by the integral of its derivative, plus its jumps. What a surrogate
adds to the derivative stands for those jumps, so its integral must have their sign and rough size.
"""

from typing import NamedTuple

import numpy as np

from normjax.verify._numbers.judgement import Hint
from normjax.verify._numbers.measures import Point, dot, is_whole, make_probes, rms, spread
from normjax.verify._numbers.precision import floor
from normjax.verify._numbers.runnable import Runnable

_TRIALS = 8
_STOPS = 6  # along a move, at which the gradient is taken
# A spiking network's surrogates are narrow peaks, which add up to a small part of the jump.
_SMALLEST, _LARGEST = 1 / 16, 8


class _Integrals(NamedTuple):
    """Over the moves of several trials, with a row for each band and a column for each trial."""

    jumps: np.ndarray
    added: np.ndarray  # by the surrogate
    added_size: np.ndarray  # the same without signs
    true_size: np.ndarray  # of the true derivative, without signs


class WideMoves:
    """One leaf's check. `trusted` gives the derivative between jumps, which None says is 0."""

    def __init__(
        self,
        tested: Runnable,
        trusted: Runnable | None,
        point: Point,
        leaf: int,
        rng: np.random.Generator,
        bands: int = 4,  # of the leaf's values, each judged for its sign
    ) -> None:
        self._tested = tested
        self._trusted = trusted
        self._point = point
        self._leaf = leaf
        self._rng = rng
        self._x = point[leaf].ravel()
        self._spread = spread(self._x)
        self._bands = np.array_split(np.argsort(self._x), min(bands, self._x.size))
        self._outputs = tested.values(point)

    def objection(self, *, may_only_cut: bool) -> Hint:
        """Why this is no surrogate, if it is not. A stop_gradient `may_only_cut` a smooth path.

        The moves grow until they cross enough jumps to measure.
        """
        ratios: list[float] = []  # of the surrogate's size to the jumps', at each width
        has_right_size, is_too_large = False, not may_only_cut
        width, wide_enough = self._spread / 2, max(8 * self._spread, 2.0)
        for _ in range(12):
            integrals = self._integrals(width, _TRIALS)
            if self._has_opposite_sign(integrals, width):
                return _objection("has the opposite sign to")
            if has_right_size:  # and now the right sign at the next width too
                return Hint()
            jumps, _, added_size, true_size = (each.sum(axis=0) for each in integrals)
            if _is_significant(jumps, true_size, sigmas=5):
                ratios.append(added_size.mean() / abs(jumps.mean()))
                has_right_size = _SMALLEST <= ratios[-1] <= _LARGEST
            if not added_size.mean() >= _LARGEST * rms(jumps):
                is_too_large = False
            if width >= wide_enough and not has_right_size:
                has_no_jumps = may_only_cut and not ratios and true_size.any()
                if len(ratios) > 1 or has_no_jumps or width > 64 * wide_enough:
                    break
            width *= 3
        if ratios and not has_right_size:
            closest = min(ratios, key=lambda ratio: abs(np.log(ratio)))
            return _objection(f"is about {closest:.2g} times")
        return _objection("is far larger than") if is_too_large else Hint()

    def _has_opposite_sign(self, integrals: _Integrals, width: float) -> bool:
        opposed = _is_opposed(integrals, sigmas=5)
        if not opposed.any():
            return False
        # A network's jumps may run against a right surrogate at one point, but not all around.
        around = self._integrals(width, 2 * _TRIALS, elsewhere=True)
        return bool(np.any(opposed & _is_opposed(around, sigmas=3)))

    def _integrals(self, width: float, count: int, *, elsewhere: bool = False) -> _Integrals:
        trials = []
        for _ in range(count):
            trials.append(self._trial(self._elsewhere() if elsewhere else self._point, width))
        return _Integrals(*np.stack(trials).T)

    def _elsewhere(self) -> Point:
        point = []
        for x in self._point:
            move = spread(x) * self._rng.uniform(-0.75, 0.75, x.shape)
            point.append(x if is_whole(x) else x + move)
        return point

    def _trial(self, point: Point, width: float) -> np.ndarray:
        """For each band, a row with the four integrals."""
        rng = self._rng
        cotangent = self._tested.round_output(make_probes(self._outputs, rng)[0])
        centre = self._x + rng.uniform(-0.25, 0.25, self._x.size) * min(self._spread, width)
        # Each element moves the way that the surrogate points, so that their parts add up.
        _, added = self._gradients(self._at(point, centre), cotangent)
        signs = np.sign(np.nan_to_num(added))
        rows = np.zeros((len(self._bands), len(_Integrals._fields)))
        for row, band in zip(rows, self._bands, strict=True):
            move = np.zeros_like(centre)
            move[band] = signs[band] * width * rng.uniform(0.5, 1, band.size)
            if not move.any():
                continue
            for stop in (np.arange(_STOPS) + rng.uniform()) * 2 / _STOPS - 1:
                true, added = self._gradients(self._at(point, centre + stop * move), cotangent)
                true_part = dot(true[band], move[band]) * 2 / _STOPS
                added_part = dot(added[band], move[band]) * 2 / _STOPS
                row += -true_part, added_part, abs(added_part), abs(true_part)
            end = self._tested.values(self._at(point, centre + move))
            start = self._tested.values(self._at(point, centre - move))
            row[0] += dot(np.where(cotangent == 0, 0, end - start), cotangent)
        return np.where(np.isfinite(rows).all(axis=1, keepdims=True), rows, 0)

    def _at(self, point: Point, x: np.ndarray) -> Point:
        moved = list(point)
        moved[self._leaf] = self._tested.round_input(self._leaf, x).reshape(point[self._leaf].shape)
        return moved

    def _gradients(self, point: Point, cotangent: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The true derivative, and what the surrogate adds to it."""
        claimed = self._tested.pull(point, cotangent)[0][self._leaf]
        true = np.zeros_like(claimed)
        if self._trusted is not None:
            true = self._trusted.pull(point, cotangent)[0][self._leaf]
        added = claimed - true
        return true, added * (np.abs(added) > floor(self._tested.epsilon()) * np.abs(true))


def _objection(relation: str) -> Hint:
    return Hint(f"it is no usable surrogate: it {relation} the function's slope over a wide step.")


def _is_opposed(integrals: _Integrals, sigmas: float) -> np.ndarray:
    """For each band, whether the surrogate keeps one sign and the jumps have the other."""
    added, jumps = integrals.added.mean(axis=1), integrals.jumps.mean(axis=1)
    is_steady = np.abs(added) > integrals.added_size.mean(axis=1) / 2
    is_significant = _is_significant(integrals.jumps, integrals.true_size, sigmas)
    return is_steady & (jumps * added < 0) & is_significant


def _is_significant(jumps: np.ndarray, true_size: np.ndarray, sigmas: float) -> np.ndarray:
    """Whether the trials' mean stands clear of their scatter, and of the integral's own error."""
    scatter = jumps.std(axis=-1, ddof=1) / np.sqrt(jumps.shape[-1])
    return np.abs(jumps.mean(axis=-1)) > sigmas * scatter + 0.02 * true_size.mean(axis=-1)
