"""Holds a derivative against measured slopes, one number at a time: `cotangent · J · move`."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from normjax.verify._numbers.measures import Point, dot, make_probes, rms, spread
from normjax.verify._numbers.precision import epsilon_of
from normjax.verify._numbers.runnable import Mode, Runnable
from normjax.verify._numbers.slopes import Slope, Slopes, quantile, random_signs

SIGMAS = 6


class Allowance(NamedTuple):
    """The relative errors that are allowed besides the slopes' own noise."""

    floor: float
    constants: float  # the precision of constants that were rounded


@dataclasses.dataclass(frozen=True)
class Trial:
    """`cotangent · J · move`, as measured and as each mode claims it."""

    measured: float
    claimed: dict[Mode, float]
    tolerance: float
    signal: float  # the size that `measured` has for a typical cotangent
    natural: float  # what that would be for a derivative of ordinary size

    def gap(self, mode: Mode) -> float:
        return abs(self.claimed[mode] - self.measured)

    def excess(self, mode: Mode) -> float:
        """The gap in tolerances: above 1, the trial speaks against the derivative."""
        return self.gap(mode) / self.tolerance if self.gap(mode) > 0 else 0.0


class Trials:
    """Trials in one leaf. `trusted` gives the values, and `tested` the derivatives."""

    def __init__(
        self,
        trusted: Runnable,
        tested: Runnable,
        point: Point,
        leaf: int,
        modes: Sequence[Mode],
        allowance: Allowance,
        rng: np.random.Generator,
    ) -> None:
        self.tested = tested
        self.modes = modes
        self.allowance = allowance
        self.rng = rng
        self.checked = self.unchecked = 0  # outputs that moved, over all trials
        self._spread = spread(point[leaf])

        coarser = max(trusted, tested, key=lambda each: epsilon_of(each.dtypes[leaf]))
        dtype = coarser.dtypes[leaf]
        self.slopes = Slopes(trusted, point, leaf, dtype, allowance.floor, rng)
        self.is_beside_the_point = False
        if self.slopes.relative_noise > 1e-3:
            # Exact zeros and ties put kinks at the point itself, where no move is short enough.
            beside = list(point)
            moved = point[leaf] + self._spread / 4 * rng.uniform(0.5, 1, point[leaf].shape)
            beside[leaf] = coarser.round_input(leaf, moved)
            there = Slopes(trusted, beside, leaf, dtype, allowance.floor, rng)
            if there.relative_noise < self.slopes.relative_noise / 10:
                self.slopes, self.is_beside_the_point = there, True
            else:
                self.slopes = Slopes(trusted, point, leaf, dtype, allowance.floor, rng)

    def along(self, move: np.ndarray, *, aligned: bool = False) -> Iterator[Trial]:
        """Pairs of trials with random cotangents, or else one with an aligned cotangent.

        Outputs near a kink get no cotangent, and are tried again with a shorter move.
        """
        centre = self.slopes.centre
        pending = np.isfinite(centre)
        for shortening in (1, 16, 256):
            slope = self.slopes.along(move / shortening)
            limit = 30 * np.maximum(self.slopes.noise, slope.rounding)
            smooth = pending & (slope.noise < np.inf) & (slope.noise <= limit)
            self.checked += int(np.sum(smooth & slope.has_moved))
            if smooth.any():
                weights = smooth * _weights(slope, smooth)
                if aligned:
                    yield self._trial(slope, weights * make_probes(centre, self.rng)[2], norm=1)
                else:
                    # Outputs that did not move add only noise, but may hide a gradient that leaks.
                    for chosen in (slope.has_moved * weights, weights):
                        yield self._trial(slope, chosen * random_signs(centre.size, self.rng), 2)
            pending = pending & ~smooth
            if aligned or not pending.any():
                return
        self.unchecked += int(pending.sum())

    def is_confirmed(self, move: np.ndarray, mode: Mode, *, aligned: bool = False) -> bool:
        """Whether a gap stays at other lengths. One slope's estimate of noise can be too low."""
        for factor in (0.77, 0.59, 0.37):
            varied = move * factor * self.rng.uniform(0.8, 1.2, move.size)
            if not any(each.excess(mode) > 0.5 for each in self.along(varied, aligned=aligned)):
                return False
        return True

    def _trial(self, slope: Slope, cotangent: np.ndarray, norm: int) -> Trial:
        """Errors add in quadrature under random signs (`norm` 2), and otherwise may all add up."""
        point, leaf = self.slopes.point, self.slopes.leaf
        cotangent = self.tested.round_output(np.nan_to_num(cotangent))
        used = slice(None) if cotangent.all() else np.flatnonzero(cotangent)  # others may be NaN
        weights = cotangent[used]
        claimed: dict[Mode, float] = {}
        for mode in self.modes:
            if mode == "reverse":
                claimed[mode] = dot(self.tested.pull(point, cotangent)[0][leaf], slope.move)
            else:
                claimed[mode] = dot(self.tested.push(point, leaf, slope.move)[used], weights)

        signal = _norm(weights * slope.change[used], norm)
        noise = _norm(weights * slope.noise[used], norm) + self.slopes.noise
        outputs = _norm(weights * self.slopes.centre[used], norm)
        longest = float(np.abs(slope.move).max())
        tolerance = SIGMAS * noise + 2 * self.allowance.floor * signal + 1e-300
        tolerance += 8 * self.allowance.constants * outputs * longest / self._spread
        natural = min(outputs, _norm(weights, norm)) * longest / max(self._spread, 1)
        measured = dot(weights, slope.change[used])
        return Trial(measured, claimed, tolerance, signal, natural)


def _weights(slope: Slope, smooth: np.ndarray) -> np.ndarray | float:
    """Less than 1 for the outputs that are noisier than most."""
    usual = quantile(slope.noise[smooth & slope.has_moved], 0.8)
    return usual / np.maximum(slope.noise, usual) if usual else 1.0


def _norm(values: np.ndarray, order: int) -> float:
    if order == 1:
        return float(np.abs(values).sum())
    return float(rms(values) * np.sqrt(values.size))
