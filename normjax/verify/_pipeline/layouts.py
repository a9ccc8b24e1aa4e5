"""Runs a PyTorch function on tensors that are not contiguous. Its results must stay the same."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from normjax.verify._inputs.case import Rearranged
from normjax.verify._numbers import neighbours
from normjax.verify._numbers.comparison import Comparison, Pairing
from normjax.verify._numbers.judgement import Hint, Judgement
from normjax.verify._numbers.precision import EPSILON32
from normjax.verify._numbers.probing import Probing
from normjax.verify._numbers.rounding import Rounding
from normjax.verify._pipeline.subject import Standing, Subject, first_line
from normjax.verify._programs.runner import Runner

_METHOD = "itself, contiguous"
_ADVICE = "Go by the tensor's strides, or call .contiguous() on it first."


class LayoutReview(NamedTuple):
    standings: list[Standing]
    objection: Judgement | None  # to the values
    notes: list[str]


def review_layouts(subject: Subject, standings: list[Standing]) -> LayoutReview:
    reviewed, objection, refused = list(standings), None, []
    for rearranged in subject.case.rearranged if "reverse" in subject.modes else ():
        leaves = [each.leaf for each in reviewed if each.first.verdict != "fail"]
        if not leaves:
            break
        try:
            tested = Runner(rearranged.function, subject.case.arrays)
            tested.tried(subject.point, ["reverse"])
        except Exception as error:
            if rearranged.may_raise:
                refused.append(rearranged.description)
                continue
            hint = Hint(f'it raises "{first_line(error)}" when {rearranged.description}. {_ADVICE}')
            failures = dict.fromkeys(leaves, Judgement("fail", method=_METHOD, hint=hint))
        else:
            usual = Runner(rearranged.contiguous, subject.case.arrays)
            failures = _wrong_gradients(subject, rearranged, tested, usual, leaves)
            objection = objection or _wrong_values(subject, rearranged, tested, usual)
        for leaf, failure in failures.items():
            reviewed[leaf] = reviewed[leaf].with_judgement("reverse", failure)

    notes = []
    if refused:
        notes.append(f"Not checked, since fn raises an error: when {'; when '.join(refused)}.")
    return LayoutReview(reviewed, objection, notes)


def _wrong_gradients(
    subject: Subject, rearranged: Rearranged, tested: Runner, usual: Runner, leaves: Sequence[int]
) -> dict[int, Judgement]:
    probing = Probing("reverse", subject.leaves, usual, subject.point, subject.outputs, subject.rng)
    comparison = Comparison(probing, Pairing(tested, usual, _METHOD, usual.epsilon()))
    hint = Hint(f"it is wrong when {rearranged.description}. {_ADVICE}")
    failures = {}
    for leaf, judgement in neighbours.judge(comparison, leaves).items():
        errors = comparison.errors[leaf]
        if np.any(np.isfinite(errors.expected) & ~np.isfinite(errors.actual)):
            judgement = probing.judge_not_finite(leaf, errors.actual)
        if judgement.verdict == "fail":
            failures[leaf] = judgement.ruled("fail", hint)
    return failures


def _wrong_values(
    subject: Subject, rearranged: Rearranged, tested: Runner, usual: Runner
) -> Judgement | None:
    # Both sides round here, and each layout may be summed in another order.
    epsilon = 4 * usual.epsilon() if usual.epsilon() > EPSILON32 else usual.epsilon()
    rounding = Rounding(usual.values, None, subject.point, usual.dtypes, epsilon, subject.rng)
    outputs = tested.packing.split(tested.values(subject.point))
    for judgement in rounding.judge_outputs(outputs, tested.packing):
        if judgement.verdict == "fail":
            hint = Hint(f"the values differ when {rearranged.description}. {_ADVICE}")
            return dataclasses.replace(judgement, method=_METHOD, hint=hint)
    return None
