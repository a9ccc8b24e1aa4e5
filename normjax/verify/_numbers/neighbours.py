"""Judges an error above the floor, by measuring it again at points close by.

Rounding errors and kinks change from point to point, while a wrong formula stays wrong. So the
error's mean over those points is the evidence, and its scatter sets the tolerance.
"""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from normjax.verify._numbers import hints
from normjax.verify._numbers.comparison import Comparison
from normjax.verify._numbers.judgement import Cause, Hint, Judgement
from normjax.verify._numbers.measures import (
    Point,
    finite,
    index_of,
    is_like_rounding,
    is_whole,
    reach,
    rms,
)
from normjax.verify._numbers.precision import A_FEW_ROUNDINGS, LOSS_OF_PRECISION, epsilon_of
from normjax.verify._numbers.runnable import Runnable

_SAMPLES = 10
_SIGMAS = 5  # with 10 samples, Gaussian noise exceeds this once in 10 million elements
_SUSPICIOUS_LOSS = 4  # times plain autodiff's error
_AT_THE_POINT = Hint(
    "it is wrong at exactly this input, though right next to it. Look for a `where`.",
    Cause.EXACT_POINT,
)


def judge(
    comparison: Comparison,
    leaves: Sequence[int],
    *,
    slack: Mapping[int, float] | None = None,
    baseline: Runnable | None = None,
) -> dict[int, Judgement]:
    """Judges each leaf.

    `slack` is a further absolute error to allow each. `baseline` is plain autodiff in the tested
    dtype, which shows how much rounding is normal.
    """
    judgements, doubtful = {}, []
    for leaf in leaves:
        if comparison.is_plainly_right(leaf):
            judgements[leaf] = comparison.accept(leaf)
        else:
            doubtful.append(leaf)
    if doubtful:
        for leaf, survey in _survey(comparison, doubtful, baseline).items():
            judgements[leaf] = _judge_leaf(comparison, leaf, survey, slack[leaf] if slack else 0.0)
    return judgements


class _Samples:
    """The running mean and deviation of each element of an array, but for non-finite values."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.count = np.zeros(shape)
        self.mean = np.zeros(shape)
        self._squares = np.zeros(shape)

    def add(self, values: np.ndarray) -> None:
        is_finite = np.isfinite(values)
        self.count += is_finite
        distance = np.where(is_finite, values - self.mean, 0)
        shift = distance / np.maximum(self.count, 1)
        self.mean += shift
        self._squares += distance * (distance - shift)

    def deviation(self) -> np.ndarray:
        return np.sqrt(self._squares / np.maximum(self.count - 1, 1))


class _Survey:
    """One leaf's errors around the point."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.errors = _Samples(shape)
        self.gains = _Samples(shape[:1])
        self.usual_errors = _Samples(shape)  # the baseline's, or 0 without one
        # The relative rms error at each point, if there is a baseline to hold it against.
        self.sizes: list[float] = []
        self.usual_sizes: list[float] = []
        self.smooth_sizes: list[float] = []  # `sizes`, without the errors that ties may cause
        # What each constant's rounding may have added to the error. Most cancel out of it.
        self.effects: list[np.ndarray] = []


def _survey(
    comparison: Comparison, leaves: Sequence[int], baseline: Runnable | None
) -> dict[int, _Survey]:
    probing, pairing = comparison.probing, comparison.pairing
    surveys = {leaf: _Survey(comparison.errors[leaf].error.shape) for leaf in leaves}
    for _ in range(4 if comparison.is_exact else _SAMPLES):
        point = _neighbour(comparison, leaves)
        factor = probing.rng.uniform(0.7, 1)  # changes every rounding that depends on the probes
        probes = probing.scaled_probes(factor)
        expected = probing.evaluate(pairing.trusted, point, probes)
        error = (probing.evaluate(pairing.tested, point, probes) - expected) / factor
        for leaf, survey in surveys.items():
            own = error[:, probing.columns[leaf]]
            survey.errors.add(own)
            survey.gains.add(comparison.gain(leaf, own))
        if baseline is None:
            continue
        usual = (probing.evaluate(baseline, point, probes) - expected) / factor
        for leaf, survey in surveys.items():
            columns, scale = probing.columns[leaf], comparison.errors[leaf].scale
            survey.usual_errors.add(usual[:, columns])
            survey.sizes.append(rms(error[:, columns] / scale))
            is_smooth = is_like_rounding(factor * error[:, columns], expected[:, columns])
            survey.smooth_sizes.append(rms(is_smooth * error[:, columns] / scale))
            survey.usual_sizes.append(rms(usual[:, columns] / scale))

    for tested, trusted in pairing.moved:
        error = probing.at_the_point(tested) - probing.at_the_point(trusted)
        for leaf, survey in surveys.items():
            effect = error[:, probing.columns[leaf]] - comparison.errors[leaf].error
            survey.effects.append(np.nan_to_num(effect))
    return surveys


def _neighbour(comparison: Comparison, doubtful: Sequence[int]) -> Point:
    """A point close by. It lies toward 0, so as to stay within domains such as [0, 1]."""
    rng, tested = comparison.probing.rng, comparison.pairing.tested
    fraction = 2.0**-16 if comparison.is_exact else 2.0**-7
    point = []
    for leaf, x in enumerate(comparison.probing.point):
        if leaf not in doubtful and is_whole(x):
            point.append(x)
            continue
        unit = reach(x, move_zeros=leaf in doubtful) * fraction
        least = 4 * epsilon_of(tested.dtypes[leaf]) * np.abs(np.nan_to_num(x))
        inward = np.where(x == 0, 1, -np.sign(x))
        amount = rng.uniform() * 0.5 + rng.uniform(size=x.shape)
        point.append(tested.round_input(leaf, x + inward * amount * np.maximum(unit, least)))
    return point


def _judge_leaf(comparison: Comparison, leaf: int, survey: _Survey, slack: float) -> Judgement:
    errors, floor = comparison.errors[leaf], comparison.floor
    noise = _SIGMAS * _at_least_median(survey.errors.deviation()) + slack
    noise += 1.25 * sum(map(np.abs, survey.effects))
    noise += 4 * _at_least_median(np.abs(survey.usual_errors.mean))
    tolerance = floor * errors.size + noise
    resolution = floor + float(np.median(noise / errors.size))

    is_known = survey.errors.count >= 3
    excess = np.where(is_known, np.abs(survey.errors.mean) / tolerance, 0)
    wrong = excess > 1
    if wrong.any():
        if not np.any(wrong & (np.abs(errors.error) > tolerance)):
            return _failure_close_by(comparison, leaf, survey, resolution, excess)
        return _failure(comparison, leaf, resolution, wrong, excess.max())

    gain_limit = comparison.gain_floor + 3 * survey.gains.deviation()
    gain_limit += 2 * np.abs(comparison.gain(leaf, survey.usual_errors.mean))
    for effect in survey.effects:
        gain_limit += np.abs(comparison.gain(leaf, effect))
    gain_excess = np.abs(survey.gains.mean) / gain_limit
    if np.any(gain_excess > 1):
        return _failure(comparison, leaf, resolution, np.ones_like(wrong), np.nanmax(gain_excess))

    if survey.sizes:
        measured, usual = comparison.measured(leaf, errors, resolution), max(survey.usual_sizes)
        least, typical = min(survey.sizes), float(np.median(survey.smooth_sizes))
        limit = LOSS_OF_PRECISION * (usual + floor)
        if least > limit:
            return measured.failed(_lost_precision(least, usual), least / limit)
        # In half precision that limit is up to 25%, so a smaller loss must not pass either.
        if typical > max(A_FEW_ROUNDINGS, _SUSPICIOUS_LOSS * usual):
            return measured.ruled("inconclusive", _lost_precision(typical, usual))

    if not np.all(is_known | (errors.relative <= floor)):
        hint = Hint("the trusted derivative is not finite here.")
        return comparison.measured(leaf, errors, None).ruled("inconclusive", hint)
    return _judge_the_point(comparison, leaf, resolution, tolerance)


def _lost_precision(error: float, usual: float) -> Hint:
    return Hint(
        f"its error varies from point to point, and is {error:.1e} where plain autodiff in the "
        f"same dtype has {usual:.1e}. Look for a narrow cast, a cancellation or a race.",
        Cause.LOST_PRECISION,
    )


def _judge_the_point(
    comparison: Comparison, leaf: int, resolution: float, tolerance: np.ndarray
) -> Judgement:
    """The derivative is right close by. Is it right at the very point, if it exists there?"""
    errors = comparison.errors[leaf]
    beside = comparison.beside[comparison.probing.columns[leaf]]
    jump = np.abs(errors.actual[0] - beside)
    jumps = jump > 0.01 * errors.size[0] + 4 * tolerance[0]
    if jumps.any() and comparison.is_exact and comparison.is_smooth:
        against_beside = dataclasses.replace(
            errors, expected=np.vstack([beside, errors.expected[1:]])
        )
        largest = np.zeros(errors.error.shape, bool)
        largest[0, np.argmax(np.where(jumps, jump, 0))] = True
        measured = comparison.measured(leaf, against_beside, resolution, largest)
        return measured.failed(_AT_THE_POINT, excess=4)
    if not jumps.any() and not np.any(np.abs(errors.error) > 10 * tolerance):
        return comparison.measured(leaf, errors, resolution)

    # On a kink there is no one true value, and so no error to show.
    on_a_kink = jumps | comparison.on_a_kink(leaf) | (np.abs(errors.error) > tolerance)
    off_the_kinks = ~on_a_kink
    if not off_the_kinks.any():
        return Judgement(
            "pass", None, resolution, method=comparison.pairing.method, hint=hints.ON_A_KINK
        )
    return comparison.measured(leaf, errors, resolution, off_the_kinks).ruled(
        "pass", hints.ON_A_KINK
    )


def _failure_close_by(
    comparison: Comparison, leaf: int, survey: _Survey, resolution: float, excess: np.ndarray
) -> Judgement:
    """The point itself happens not to show the error, so the figures are its neighbours'."""
    errors = comparison.errors[leaf]
    expected = finite(errors.expected)
    close_by = dataclasses.replace(errors, actual=expected + survey.errors.mean, expected=expected)
    measured = comparison.measured(leaf, close_by, resolution, excess > 1)
    located = dataclasses.replace(measured.worst, actual=None, expected=None)
    hint = Hint("it is wrong next to this input, and the error shown was measured there.")
    return dataclasses.replace(measured, worst=located).failed(hint, excess.max())


def _failure(
    comparison: Comparison, leaf: int, resolution: float, wrong: np.ndarray, excess: float
) -> Judgement:
    errors = comparison.errors[leaf]
    row, _ = index_of(np.argmax(np.where(wrong, np.nan_to_num(errors.relative), -1)), wrong.shape)
    # A random probe shows patterns best: the aligned one can make a derivative nearly constant.
    if row == 2 and wrong[:2].any():
        row = 1 if wrong[1].any() else 0
    shaped = comparison.probing.shaped
    actual, expected = shaped(leaf, errors.actual[row]), shaped(leaf, errors.expected[row])
    extent = shaped(leaf, np.asarray(wrong.any(axis=0)))
    hint = hints.describe(actual, expected, extent, resolution)
    return comparison.measured(leaf, errors, resolution, wrong).failed(hint, excess)


def _at_least_median(values: np.ndarray) -> np.ndarray:
    """A few samples can understate one element's noise, but not the row's."""
    return np.maximum(values, np.median(values, axis=1, keepdims=True))
