"""Judges arrays that are already computed, by how far rounding could have moved them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from normjax.verify._numbers import hints
from normjax.verify._numbers.judgement import Hint, Judgement, Worst
from normjax.verify._numbers.measures import Packing, Point, agree, finite, index_of, rms
from normjax.verify._numbers.noise import Evaluate, Noise, measure_noise
from normjax.verify._numbers.precision import (
    EPSILON32,
    LOSS_OF_PRECISION,
    RESOLUTION_NEEDED,
    floor,
    underflow,
)
from normjax.verify._report import Verdict

_SIGMAS = 4
_MANY = 16  # elements, from which an average over them says more than each does


@dataclasses.dataclass(frozen=True)
class _Errors:
    actual: np.ndarray
    expected: np.ndarray
    error: np.ndarray  # 0 where it is not finite
    scale: float  # of a typical element

    @functools.cached_property
    def size(self) -> np.ndarray:
        """What each element's error is relative to."""
        return finite(np.abs(self.expected)) + self.scale

    @functools.cached_property
    def relative(self) -> np.ndarray:
        return np.abs(self.error) / self.size


class _Ruling(NamedTuple):
    verdict: Verdict
    among: np.ndarray | bool  # the elements that it is about
    resolution: float | None
    hint: Hint = Hint()
    excess: float = 1  # as in `_Bias`, for a failure that an average showed


class _Bias(NamedTuple):
    hint: Hint  # which may be empty
    excess: float  # how many times its limit the average is


@dataclasses.dataclass
class Rounding:
    """The judge of some results, which `truth` gives exactly and `baseline` as plain code would.

    `dtypes` are those of the leaves, followed by any others that are involved.
    """

    truth: Evaluate
    baseline: Evaluate | None
    point: Point
    dtypes: Sequence[np.dtype]
    epsilon: float
    rng: np.random.Generator
    pairs: int = 6

    def __post_init__(self) -> None:
        self.expected = self.truth(self.point)
        self._floor = floor(self.epsilon)
        # Half-precision kernels sum in float32. Wider ones lose digits in long sums.
        self._is_half = self.epsilon > EPSILON32
        self._loss = 1 if self._is_half else LOSS_OF_PRECISION

    @functools.cached_property
    def _noise(self) -> Noise:
        return measure_noise(
            self.truth, self.baseline, self.point, self.dtypes, self.epsilon, self.pairs, self.rng
        )

    def judge_outputs(
        self, outputs: Sequence[np.ndarray | None], packing: Packing
    ) -> list[Judgement]:
        """Judges each of a function's outputs that is given and not empty."""
        judgements = []
        for number, (y, columns) in enumerate(zip(outputs, packing.columns, strict=True)):
            if y is not None and y.size:
                judgement = self.judge(y, columns, natural=1.0)
                worst = dataclasses.replace(judgement.worst, output=number)
                judgements.append(dataclasses.replace(judgement, worst=worst))
        return judgements

    def judge(
        self, actual: np.ndarray, columns: slice, natural: float, leaf: np.ndarray | None = None
    ) -> Judgement:
        """Judges the one array that lies at `columns` among the results.

        `natural` is the size to go by if it should be zero. A gradient comes with its `leaf`, and
        what it holds at a kink is left to `Kinks`.
        """
        expected = self.expected[columns].reshape(actual.shape)
        scale = rms(expected) if rms(expected) > 1e-12 * natural else natural
        scale += max(map(underflow, set(self.dtypes))) / self._floor
        error = np.where(agree(actual, expected), 0, actual - expected)
        if self.baseline and np.isinf(actual).any():  # an overflow of plain code's is no fault
            usual = self.baseline(self.point)[columns].reshape(actual.shape)
            error = np.where(np.isinf(actual) & (actual == usual), 0, error)
        errors = _Errors(actual, expected, finite(error), scale)

        unknown = ~np.isfinite(error)
        broken = unknown & ~np.isfinite(actual)
        if broken.any():
            ruling = _Ruling("fail", broken, None, hints.describe_not_finite(actual, broken))
        else:
            ruling = self._rule(errors, columns, leaf)
        if ruling.verdict == "pass" and unknown.any():
            ruling = _Ruling(
                "inconclusive", unknown, None, Hint("the reference is not finite here.")
            )

        if not np.any(ruling.among):  # all of it lies on a kink, which has no one true value
            return Judgement("pass", None, ruling.resolution, method="reference", hint=ruling.hint)
        relative = np.where(unknown, np.inf, errors.relative)
        index = index_of(np.argmax(np.where(ruling.among, relative, -1)), actual.shape)
        worst = Worst(index, float(actual[index]), float(expected[index]))
        error_there = float(relative[index])
        measured = Judgement("pass", error_there, ruling.resolution, worst, "reference")
        if ruling.verdict == "fail":
            return measured.failed(ruling.hint, ruling.excess)
        return measured.ruled(ruling.verdict, ruling.hint)

    def _rule(self, errors: _Errors, columns: slice, leaf: np.ndarray | None) -> _Ruling:
        allowed, shape = self._loss * self._floor, errors.error.shape
        no_noise = np.zeros((1, *shape))
        if np.all(errors.relative <= allowed) and self._bias(errors, no_noise, 0) is None:
            return _Ruling("pass", True, allowed)

        noise = self._noise.part(columns, shape)
        deviation = np.maximum(noise.from_inputs, max(1, self._loss / 2) * noise.from_arithmetic)
        deviation = np.maximum(deviation, noise.from_sums)
        tolerance = allowed * errors.size + _SIGMAS * np.maximum(deviation, np.median(deviation))
        resolution = float(np.median(tolerance / errors.size))
        drift = rms(noise.from_sums) / errors.scale
        sums_matter = drift > allowed

        gap = np.abs(errors.error)
        on_kink = np.zeros(shape, bool)
        if leaf is not None:  # in a wide tie, most elements never win in a sample
            is_tied = np.isin(leaf, leaf[noise.jump_here > tolerance])
            on_kink = is_tied & (np.maximum(gap, noise.jump_here) > tolerance)
        beyond = (gap > tolerance) & (errors.relative > resolution) & ~on_kink
        wrong = beyond & (gap > tolerance + 2 * noise.jump_nearby)
        across_a_jump = on_kink | (beyond & ~wrong)

        # An error like all the others is judged with them, by their averages.
        stands_out = wrong
        if gap.size >= _MANY:
            stands_out = wrong & (gap > 2 * _SIGMAS * np.median(gap))
        smooth = dataclasses.replace(errors, error=np.where(across_a_jump, 0, errors.error))
        bias = self._bias(smooth, np.where(on_kink, 0, noise.samples), drift)
        if stands_out.any() or bias is not None:
            hint = _describe(errors, wrong, resolution, bias, stands_out.any())
            if sums_matter:
                hint = Hint(f"{hint.text} {hints.MAYBE_LOST_IN_A_SUM}".strip())
            among = wrong if wrong.any() else ~across_a_jump
            return _Ruling("fail", among, resolution, hint, bias.excess if bias else 1)

        large = ~on_kink & (errors.relative > max(RESOLUTION_NEEDED, 4 * self._floor))
        if large.mean() <= 0.02:  # few enough for jumps to be the reason
            large = large & ~across_a_jump
        if large.any():
            hint = hints.LOST_IN_A_SUM if sums_matter else hints.ILL_CONDITIONED
            return _Ruling("inconclusive", large, resolution, hint)
        if np.any(across_a_jump & (errors.relative > allowed)):
            return _Ruling("pass", ~across_a_jump, resolution, hints.ON_A_KINK)
        return _Ruling("pass", True, resolution, hints.LOST_IN_A_SUM if sums_matter else Hint())

    def _bias(self, errors: _Errors, samples: np.ndarray, drift: float) -> _Bias | None:
        """What an average shows that no single element does, if anything.

        Most rounding cancels in an average. `drift` is the relative size of that which does not,
        since it comes from a sum that many elements share.
        """
        error, usual = errors.error / errors.scale, samples / errors.scale
        if error.size < _MANY:
            return None

        # The gain is the fraction by which the whole array is too large.
        unit = finite(errors.expected) / errors.scale
        gain = float(np.mean(error * unit))
        rest = error - gain * unit
        gain_limit = self._floor * (0.35 if self._is_half else 2) + drift
        gain_limit += _SIGMAS * rms(rest * unit) / np.sqrt(error.size)
        if not self._is_half or np.median([rms(each) for each in usual]) > self._floor:
            gain_limit += 2 * np.median([abs(np.mean(each * unit)) for each in usual])
        if abs(gain) > gain_limit and rms(rest) < abs(gain):
            digits = max(2, 2 - int(np.log10(abs(gain))))
            hint = Hint(f"it is about {1 + gain:.{digits}g} times the right value.")
            return _Bias(hint, abs(gain) / gain_limit)

        allowed, factor = self._loss * self._floor, max(2, self._loss)
        for axis, size in enumerate(error.shape):
            if size >= 4 * _MANY:
                usual_mean = max(rms(each.mean(axis)) for each in usual)
                limit = allowed / 8 + factor * usual_mean + _SIGMAS * drift
                mean = rms(error.mean(axis))
                if mean > max(limit, rms(error) / 2):
                    return _Bias(hints.along_axis(axis), mean / limit)

        limit = allowed + factor * max(map(rms, usual)) + _SIGMAS * drift
        excess = max(abs(gain) / gain_limit, rms(error) / limit)
        return _Bias(Hint(), excess) if excess > 1 else None


def _describe(
    errors: _Errors, wrong: np.ndarray, resolution: float, bias: _Bias | None, stands_out: np.bool_
) -> Hint:
    """The pattern of an error. If no element `stands_out`, an average says more than a place."""
    pattern = hints.describe(errors.actual, errors.expected, wrong, resolution)
    if bias is None:
        return pattern
    if stands_out:
        return pattern or bias.hint
    return hints.describe_factor(errors.actual, errors.expected, resolution) or bias.hint or pattern
