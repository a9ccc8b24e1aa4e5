"""The second stage: asks finite differences, where autodiff gave no truth or a doubtful one."""

import dataclasses

import numpy as np

from normjax.verify._numbers import hints
from normjax.verify._numbers.differences import is_grossly_wrong, judge_by_differences
from normjax.verify._numbers.judgement import Cause, Hint, Judgement
from normjax.verify._numbers.precision import EPSILON32, epsilon_of, floor
from normjax.verify._numbers.runnable import Mode
from normjax.verify._numbers.trials import Allowance, Trials
from normjax.verify._pipeline.subject import Standing, Subject
from normjax.verify._pipeline.truth import Truth
from normjax.verify._programs import traces
from normjax.verify._programs.runner import Runner


def ask_finite_differences(
    subject: Subject, truth: Truth, standings: list[Standing]
) -> list[Standing]:
    return [_second_opinion(subject, truth, standing) for standing in standings]


def _second_opinion(subject: Subject, truth: Truth, standing: Standing) -> Standing:
    leaf, earlier = standing.leaf, standing.by_mode
    if any(each.error == np.inf for each in earlier.values()):  # NaN is wrong whatever the truth
        not_reached = Judgement("inconclusive", hint=Hint("the other mode is not finite."))
        return Standing(leaf, {mode: earlier.get(mode, not_reached) for mode in subject.modes})
    if truth.derivative is not None:
        if _is_in_doubt(subject, truth, truth.derivative, standing):
            return Standing(leaf, _judge(subject, truth, leaf))
        return standing

    # Differences judge the wide version. The first stage held the native one against that.
    by_mode = _judge(subject, truth, leaf)
    for mode, native in earlier.items():
        by_mode[mode] = _combine(native, by_mode[mode], floor(subject.native.epsilon()))
    return Standing(leaf, by_mode)


def _combine(native: Judgement, wide: Judgement, native_floor: float) -> Judgement:
    """One judgement, with the figures of whichever of the two found the larger error."""
    if wide.verdict == "surrogate":
        return wide
    is_further_off = (native.error or 0) > (wide.error or 0)
    if native.verdict == "fail" and (wide.verdict != "fail" or is_further_off):
        return native
    if wide.verdict != "pass":
        return wide
    if native.hint.cause == Cause.LOST_PRECISION:
        return native
    if not native.is_resolved(native_floor):
        hint = Hint("it is right when run wider, but its own dtype gives mostly noise here.")
        return native.ruled("inconclusive", hint)
    resolution = max(native.resolution or 0, wide.resolution or 0)
    figures = native if is_further_off else wide
    return dataclasses.replace(
        wide, error=figures.error, resolution=resolution, worst=figures.worst
    )


def _is_in_doubt(subject: Subject, truth: Truth, derivative: Runner, standing: Standing) -> bool:
    """Autodiff of a bisection, a table or a bit trick is not the derivative that is meant."""
    has_failed = False
    for judgement in standing.by_mode.values():
        if judgement.verdict == "inconclusive" and judgement.resolution is None:
            return True  # the trusted derivative was not finite
        if judgement.verdict == "fail" and judgement.hint.cause != Cause.EXACT_POINT:
            has_failed = True
    if not has_failed or truth.is_reference or not traces.has_jumps(subject.native.trace("values")):
        return False
    modes = list(subject.modes[:1])
    allowance = _allowance(derivative, derivative, modes, promised=1)
    trials = Trials(
        derivative, derivative, subject.point, standing.leaf, modes, allowance, subject.rng
    )
    return is_grossly_wrong(trials)


def _judge(subject: Subject, truth: Truth, leaf: int) -> dict[Mode, Judgement]:
    def judge(tested: Runner) -> dict[Mode, Judgement]:
        modes = list(subject.modes)
        allowance = _allowance(truth.values, tested, modes, subject.native.epsilon())
        trials = Trials(truth.values, tested, subject.point, leaf, modes, allowance, subject.rng)
        return judge_by_differences(trials)

    tested = subject.versions.wider or subject.native
    by_mode = judge(tested)
    has_failed = any(each.verdict == "fail" for each in by_mode.values())
    if not has_failed or truth.is_reference or not tested.contains("stop_gradient"):
        return by_mode
    unstopped = subject.versions.unstopped
    if unstopped is None or any(each.verdict != "pass" for each in judge(unstopped).values()):
        return by_mode
    return {mode: each.ruled("surrogate", hints.STOP_GRADIENT) for mode, each in by_mode.items()}


def _allowance(trusted: Runner, tested: Runner, modes: list[Mode], promised: float) -> Allowance:
    """Derivatives may be as coarse as `promised`, the epsilon of the function's own values.

    They may be no coarser: a backward pass does not get to lower its own bar.
    """
    promised = max(promised, EPSILON32)
    of_rules = min(promised, max(map(tested.constant_epsilon, modes)))
    constants = max(trusted.constant_epsilon(), of_rules)
    arithmetic = min(promised, max(map(tested.epsilon, modes)))
    written_for = min(EPSILON32, *(epsilon_of(x.dtype) for x in tested.examples))
    least = floor(max(constants, arithmetic, written_for))
    if trusted.contains("while"):  # a solver stops short of what its rule differentiates
        least = max(least, 1e-3)
    return Allowance(least, constants)
