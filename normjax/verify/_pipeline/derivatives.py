"""The first stage: compares every element of the derivatives with the truth's.

A leaf that is plainly right in its own dtype is done. For the others there are two questions. Is
the formula right? Running both sides wider answers that. And is the native result right, to within
its dtype's rounding?
"""

from collections.abc import Mapping, Sequence

import numpy as np

from normjax.verify._numbers import hints, neighbours
from normjax.verify._numbers.comparison import Comparison, Pairing
from normjax.verify._numbers.judgement import Cause, Hint, Judgement
from normjax.verify._numbers.measures import rms
from normjax.verify._numbers.precision import EPSILON32, RESOLUTION_NEEDED
from normjax.verify._numbers.probing import Probing
from normjax.verify._numbers.row_factors import describe_row_factors
from normjax.verify._numbers.runnable import Mode
from normjax.verify._pipeline.subject import Standing, Subject
from normjax.verify._pipeline.truth import Truth
from normjax.verify._pipeline.widening import coarsest
from normjax.verify._programs.runner import Runner
from normjax.verify._programs.traces import ROUND_NUMBER

_ByLeaf = dict[int, Judgement]
_RIGHT_WHEN_WIDER = Hint(
    "its formula is right when run wider. In its own dtype, rounding alone is as large as shown."
)


def compare_derivatives(subject: Subject, truth: Truth) -> list[Standing]:
    """Where the truth has no derivative, a standing is provisional or empty."""
    by_mode: list[dict[Mode, Judgement]] = [{} for _ in subject.leaves]
    for mode in subject.modes:
        # One cotangent gives every leaf's gradient, while each leaf needs a tangent of its own.
        groups = [list(subject.leaves)] if mode == "reverse" else [[i] for i in subject.leaves]
        for leaves in groups:
            probing = Probing(
                mode, leaves, subject.native, subject.point, subject.outputs, subject.rng
            )
            for leaf, judgement in _judge(subject, truth, probing).items():
                by_mode[leaf][mode] = judgement
    return [Standing(leaf, by_mode[leaf]) for leaf in subject.leaves]


def _judge(subject: Subject, truth: Truth, probing: Probing) -> _ByLeaf:
    native = subject.native
    actual = probing.at_the_point(native)
    if not np.isfinite(actual).all() and np.float16 in native.dtypes:
        probing.shrink_probes()  # a sum of a right gradient's terms can overflow
        actual = probing.at_the_point(native)

    judgements, leaves = {}, []
    for leaf, columns in probing.columns.items():
        if np.isfinite(actual[:, columns]).all():
            leaves.append(leaf)
        else:
            judgements[leaf] = probing.judge_not_finite(leaf, actual[:, columns])
    if not leaves:
        return judgements

    if truth.derivative is not None:
        epsilon = max(native.epsilon(), truth.derivative.epsilon())
        pairing = Pairing(native, truth.derivative, truth.method, epsilon)
        comparison = Comparison(probing, pairing, actual)
        compared = _against_the_truth(subject, truth, comparison, leaves)
    elif subject.versions.wider is not None:
        # The wide version judges the native one here, and finite differences will judge that.
        pairing = Pairing(native, subject.versions.wider, "itself, widened", native.epsilon())
        comparison = Comparison(probing, pairing, actual)
        compared = neighbours.judge(comparison, leaves)
    else:
        return judgements
    for leaf, judgement in compared.items():
        judgements[leaf] = _unless_rows_are_off(judgement, comparison, leaf)
    return judgements


def _unless_rows_are_off(judgement: Judgement, native: Comparison[Runner], leaf: int) -> Judgement:
    """Withholds a pass in half precision if both random probes show a factor on each row."""
    if judgement.verdict in ("fail", "surrogate") or native.pairing.epsilon <= EPSILON32:
        return judgement
    errors, shaped = native.errors[leaf], native.probing.shaped
    off_the_kinks = np.where(native.on_a_kink(leaf), 0, errors.expected)  # zeros are passed over
    for actual, expected in zip(errors.actual[:2], off_the_kinks[:2], strict=True):
        hint = describe_row_factors(shaped(leaf, actual), shaped(leaf, expected))
        if not hint:
            return judgement
    return judgement.ruled("inconclusive", hint)


def _against_the_truth(
    subject: Subject, truth: Truth, native: Comparison[Runner], leaves: Sequence[int]
) -> _ByLeaf:
    judgements = {}
    if native.pairing.epsilon <= EPSILON32:  # in half precision, the floor could hide a bug
        judgements = {leaf: native.accept(leaf) for leaf in leaves if native.is_plainly_right(leaf)}
    leaves = [leaf for leaf in leaves if leaf not in judgements]
    if not leaves:
        return judgements

    if truth.widened is None:
        for leaf, judgement in _judge_native(truth, native, leaves, floors=1).items():
            judgements[leaf] = _if_resolved(judgement, native, leaf)
        return _excuse_surrogates(subject, truth, native, judgements, slack=None)

    wide = Comparison(native.probing, truth.widened)
    slack = _slack(subject, native, wide, leaves)
    of_formulas = neighbours.judge(wide, leaves, slack=slack)
    wrong = {leaf: of_formulas[leaf] for leaf in leaves if of_formulas[leaf].verdict == "fail"}
    judgements |= _excuse_surrogates(subject, truth, wide, wrong, slack)

    # Once the formula has passed in a finer dtype, a few more roundings need no second look.
    floors = 3 if wide.pairing.epsilon < native.pairing.epsilon else 1
    leaves = [leaf for leaf in leaves if leaf not in wrong]
    for leaf, judgement in _judge_native(truth, native, leaves, floors).items():
        judgements[leaf] = _combine(judgement, of_formulas[leaf], native, leaf)
    return judgements


def _judge_native(
    truth: Truth, native: Comparison[Runner], leaves: Sequence[int], floors: int
) -> _ByLeaf:
    plain = {
        leaf: native.accept(leaf, floors)
        for leaf in leaves
        if native.is_plainly_right(leaf, floors)
    }
    doubtful = [leaf for leaf in leaves if leaf not in plain]
    if not doubtful:  # and the baseline need not be compiled
        return plain
    return plain | neighbours.judge(native, doubtful, baseline=truth.baseline)


def _slack(
    subject: Subject, native: Comparison[Runner], wide: Comparison[Runner], leaves: Sequence[int]
) -> dict[int, float]:
    """Where the function magnifies rounding, it magnifies its constants' rounding as much."""
    epsilon = coarsest(wide.pairing.tested, subject.modes)
    is_allowed_for = wide.pairing.moved or epsilon <= ROUND_NUMBER * native.pairing.epsilon
    if is_allowed_for and wide.is_exact:
        epsilon = min(epsilon, EPSILON32)
    slack = {}
    for leaf in leaves:
        rounding = rms(native.errors[leaf].error - wide.errors[leaf].error)
        slack[leaf] = 8 * epsilon / native.pairing.epsilon * rounding
    return slack


def _combine(own: Judgement, wide: Judgement, native: Comparison[Runner], leaf: int) -> Judgement:
    """One judgement, from that in the function's own dtype and a wider one that did not fail."""
    if wide.verdict != "pass":
        return _if_resolved(own, native, leaf)
    if own.verdict == "fail":
        text = "it is right when run wider, but not in its own dtype"
        text += f": {own.hint.text}" if own.hint else "."
        return own.ruled("fail", Hint(text, own.hint.cause))
    if own.hint.cause == Cause.LOST_PRECISION:  # which a wider run would hide
        return own
    if own.resolution is None:  # the truth is finite only when it is widened too
        return _if_resolved(wide, native, leaf)
    is_half = native.pairing.epsilon > EPSILON32
    is_close = is_half or (own.error or 0) <= RESOLUTION_NEEDED
    if not own.is_resolved(native.floor) and wide.is_resolved(native.floor) and is_close:
        return own.ruled("pass", own.hint or _RIGHT_WHEN_WIDER)
    return _if_resolved(own, native, leaf)


def _if_resolved(judgement: Judgement, comparison: Comparison[Runner], leaf: int) -> Judgement:
    """Turns a pass that is too coarse to mean anything into "inconclusive"."""
    if judgement.verdict != "pass" or judgement.is_resolved(comparison.floor):
        return judgement
    # If the derivative should be 0, its scale is noise too, and only the absolute tolerance counts.
    resolution = judgement.resolution or 0
    tolerance = resolution * float(comparison.errors[leaf].scale[0, 0])
    if resolution > 0.3 and tolerance < 1e-3 * comparison.probing.natural_scale(leaf):
        return judgement.ruled("pass", Hint("it is zero, to within rounding."))
    return judgement.ruled("inconclusive", hints.ILL_CONDITIONED)


def _excuse_surrogates(
    subject: Subject,
    truth: Truth,
    comparison: Comparison[Runner],
    judgements: _ByLeaf,
    slack: Mapping[int, float] | None,
) -> _ByLeaf:
    """Turns into surrogates the failures that go away once the truth honours what looks meant."""
    failed = []
    for leaf, judgement in judgements.items():
        if judgement.verdict == "fail" and judgement.hint.cause != Cause.FLIPPED_SIGN:
            failed.append(leaf)
    if not failed:
        return judgements

    judgements, pairing = dict(judgements), comparison.pairing
    for trusted, hint in truth.as_meant(pairing.tested):
        epsilon = coarsest(pairing.tested, subject.modes) if pairing.moved else pairing.epsilon
        if hint.cause == Cause.STRAIGHT_THROUGH:  # such a rule runs in the dtype it was traced in
            epsilon = max(epsilon, trusted.epsilon())
        as_meant = Pairing(pairing.tested, trusted, pairing.method, epsilon)
        again = Comparison(comparison.probing, as_meant, comparison.actual)
        for leaf, judgement in neighbours.judge(again, failed, slack=slack).items():
            if judgement.verdict == "pass" and judgement.is_resolved(again.floor):
                judgements[leaf] = judgements[leaf].ruled("surrogate", hint)
                failed.remove(leaf)
    return judgements
