"""Checks the function's values: against the reference's, and between a plain call and each mode."""

import dataclasses
import functools

from normjax.verify._numbers.judgement import Hint, Judgement
from normjax.verify._numbers.measures import largest_error
from normjax.verify._numbers.precision import EPSILON32, floor
from normjax.verify._numbers.rounding import Rounding
from normjax.verify._numbers.runnable import Run
from normjax.verify._pipeline.subject import Subject
from normjax.verify._pipeline.truth import Truth
from normjax.verify._programs import traces
from normjax.verify._programs.runner import Runner

_SOURCES = {
    "values": "fn's values",
    "reverse": "the values that fn gives in reverse mode",
    "forward": "the values that fn gives in forward mode",
}
_WORST_FIRST = ("fail", "inconclusive", "pass")


def measure_output_error(subject: Subject, truth: Truth) -> float | None:
    """The error of the native values, if there are more exact ones to hold them against."""
    if truth.derivative is None and truth.is_reference:
        return largest_error(subject.outputs, truth.values.values(subject.point))
    exact = truth.derivative or subject.versions.wider
    if exact is None:
        return None
    run: Run = "reverse" if "reverse" in subject.modes else "values"  # which is compiled already
    return largest_error(subject.outputs, exact.values(subject.point, run))


def object_to_values(subject: Subject, truth: Truth) -> Judgement | None:
    """The first judgement against the values, or None if they are right."""
    for run in _runs_to_judge(subject, truth):
        judgement = _judge(subject, truth, run)
        is_unsure = judgement.verdict == "inconclusive" and truth.is_reference
        if judgement.verdict == "fail" or is_unsure:
            other = "the reference's" if truth.is_reference else "those of a plain call"
            pattern = judgement.hint.text[:1].upper() + judgement.hint.text[1:]
            text = f"the values differ: {_SOURCES[run]} are not {other}. {pattern}".strip()
            method = "reference" if truth.is_reference else "itself"
            return dataclasses.replace(judgement, method=method, hint=Hint(text))
    return None


def _runs_to_judge(subject: Subject, truth: Truth) -> list[Run]:
    native = subject.native
    # Without rules or kernels, JAX itself sees to it that each mode gives the plain call's values.
    if native.is_transparent() and not traces.bodies_under_rules(native.trace("values")):
        return ["values"] if truth.is_reference else []
    if truth.is_reference:
        return ["values", *subject.modes]
    plain = native.values(subject.point)
    runs: list[Run] = []
    for mode in subject.modes:
        if largest_error(native.values(subject.point, mode), plain) > floor(native.epsilon()) / 4:
            runs.append(mode)
    return runs


def _judge(subject: Subject, truth: Truth, run: Run) -> Judgement:
    exact = truth.derivative or truth.values
    epsilon = max(subject.native.epsilon(), exact.epsilon())
    judge_native = functools.partial(
        _worst_output, subject, run, subject.native, exact, truth.plain
    )
    native = judge_native(epsilon)
    is_half = epsilon > EPSILON32
    if (native.verdict == "pass" and not is_half) or truth.widened is None:
        return native

    wide = truth.widened
    constants = max(wide.tested.constant_epsilon(run), wide.trusted.constant_epsilon())
    wide_epsilon = max(wide.epsilon, constants)
    widened = _worst_output(subject, run, wide.tested, wide.trusted, None, wide_epsilon)
    if widened.verdict == "fail":
        return widened
    if widened.verdict == "pass" and wide_epsilon < epsilon and native.verdict != "pass":
        # The formula is right, so only an error far beyond rounding is left to find.
        native = judge_native(4 * epsilon if is_half else epsilon)
        return native if native.verdict == "fail" else widened
    return native


def _worst_output(
    subject: Subject, run: Run, tested: Runner, exact: Runner, plain: Runner | None, epsilon: float
) -> Judgement:
    baseline = plain.values if plain else None
    rounding = Rounding(exact.values, baseline, subject.point, tested.dtypes, epsilon, subject.rng)
    outputs = tested.packing.split(tested.values(subject.point, run))
    judgements = rounding.judge_outputs(outputs, tested.packing)
    return min(judgements, key=lambda each: _WORST_FIRST.index(each.verdict))
