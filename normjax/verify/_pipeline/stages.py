"""The check of one case, from start to end."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from normjax.verify._inputs.case import Case
from normjax.verify._numbers.agreement import judge_agreement
from normjax.verify._numbers.judgement import Hint, Judgement
from normjax.verify._numbers.precision import floor
from normjax.verify._numbers.runnable import Mode
from normjax.verify._pipeline import reviews
from normjax.verify._pipeline.derivatives import compare_derivatives
from normjax.verify._pipeline.layouts import review_layouts
from normjax.verify._pipeline.second_opinion import ask_finite_differences
from normjax.verify._pipeline.second_order import gradient_as_a_case
from normjax.verify._pipeline.subject import Standing, Subject, first_line, prepare
from normjax.verify._pipeline.truth import Truth, choose_truth
from normjax.verify._pipeline.values import measure_output_error, object_to_values
from normjax.verify._report import OUTPUT, Finding, Report

_HOW_TO_ACCEPT = "If it is meant, pass allow_surrogates=True."


def check(
    case: Case, modes: Sequence[Mode] | None, order: int, allow_surrogates: bool, seed: int
) -> Report:
    subject = prepare(case, modes, np.random.default_rng(seed))
    truth = choose_truth(subject)
    first = _first_order(subject, truth)
    report = dataclasses.replace(first, seed=seed, allow_surrogates=allow_surrogates)

    findings, notes = list(report.findings), [*case.notes, *report.notes]
    if order == 2 and report.ok:
        second = _second_order(subject, truth)
        findings += [dataclasses.replace(each, order=2) for each in second.findings]
        notes += [f"At order 2: {note}" for note in second.notes]
    elif order == 2:
        notes.append("The second order was not checked, since the first did not pass.")

    for row, finding in enumerate(findings):
        if finding.verdict == "surrogate" and not allow_surrogates:
            findings[row] = dataclasses.replace(finding, hint=f"{finding.hint} {_HOW_TO_ACCEPT}")
    return dataclasses.replace(report, findings=tuple(findings), notes=tuple(notes))


def _first_order(subject: Subject, truth: Truth) -> Report:
    if not subject.modes:
        return _report(subject, truth, [], [], object_to_values(subject, truth))
    standings = compare_derivatives(subject, truth)
    standings = ask_finite_differences(subject, truth, standings)
    agreements = _compare_modes(subject, standings)
    standings = reviews.review_kinks(subject, truth, standings)
    standings = reviews.review_surrogates(subject, truth, standings)
    standings = reviews.name_an_ignored_cotangent(subject, standings)
    standings = reviews.name_narrow_arithmetic(subject, standings)
    standings = reviews.review_solvers(subject, standings)
    layouts = review_layouts(subject, standings)
    objection = object_to_values(subject, truth) or layouts.objection
    report = _report(subject, truth, layouts.standings, agreements, objection)
    return dataclasses.replace(report, notes=(*report.notes, *layouts.notes))


def check_without_reviews(subject: Subject, truth: Truth) -> Report:
    """The comparisons alone: for the second order, and for the self-test's many rows."""
    standings = compare_derivatives(subject, truth)
    standings = ask_finite_differences(subject, truth, standings)
    return _report(subject, truth, standings, _compare_modes(subject, standings), None)


def _second_order(first: Subject, truth: Truth) -> Report:
    """Checks the first derivative, which has passed, as a function in its own right."""
    case = gradient_as_a_case(first, with_reference=truth.derivative is not None)
    try:
        subject = prepare(case, None, first.rng)
        truth = choose_truth(subject)
    except Exception as error:
        hint = Hint(f"the derivative cannot be differentiated: {first_line(error)}")
        unknown = Judgement("inconclusive", hint=hint)
        return Report(tuple(unknown.as_finding(name, first.modes[0]) for name in case.names))
    return check_without_reviews(subject, truth)


def _compare_modes(subject: Subject, standings: list[Standing]) -> list[Judgement]:
    """For each leaf, whether the two modes agree. Empty unless both run."""
    agreements = []
    for standing in standings if len(subject.modes) == 2 else []:
        of_modes = standing.by_mode.values()
        agreements.append(
            judge_agreement(
                subject.native, subject.point, subject.outputs, standing.leaf, of_modes, subject.rng
            )
        )
    return agreements


def _report(
    subject: Subject,
    truth: Truth,
    standings: list[Standing],
    agreements: list[Judgement],
    objection: Judgement | None,  # to the values
) -> Report:
    findings: list[Finding] = []
    both: list[Mode] = ["reverse", "forward"]
    for leaf, name in enumerate(subject.case.names):
        for mode in both:
            if mode in subject.modes:
                findings.append(standings[leaf].by_mode[mode].as_finding(name, mode))
            elif mode in subject.broken_modes:
                hint = f"this mode does not run: {subject.broken_modes[mode]}."
                findings.append(Finding(name, mode, "inconclusive", hint=hint))
        if agreements:
            findings.append(agreements[leaf].as_finding(name, "agreement"))
    if objection is not None:
        findings.append(objection.as_finding(OUTPUT, "values"))

    notes, error = list(subject.notes), measure_output_error(subject, truth)
    if not truth.is_reference and (error or 0) > max(1e-3, 10 * floor(subject.native.epsilon())):
        notes.append(f"fn's values differ from its own in float64 by {error:.1e}.")
    return Report(tuple(findings), tuple(notes), error)
