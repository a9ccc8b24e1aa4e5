"""Second checks, run after the derivatives have been compared.

They can fail a gradient that matched, as at a kink, and add a likely cause to one that did not.
Each takes the leaves' standings and returns new ones.
"""

import dataclasses

import numpy as np

from normjax.verify._numbers.judgement import Cause, Hint
from normjax.verify._numbers.kinks import Kinks
from normjax.verify._numbers.measures import join, make_probes
from normjax.verify._numbers.precision import EPSILON32
from normjax.verify._numbers.surrogates import WideMoves
from normjax.verify._pipeline.derivatives import compare_derivatives
from normjax.verify._pipeline.second_opinion import ask_finite_differences
from normjax.verify._pipeline.subject import Standing, Subject, prepare
from normjax.verify._pipeline.truth import Truth, choose_truth
from normjax.verify._programs import traces
from normjax.verify._programs.runner import Runner
from normjax.verify._programs.versions import attempt, with_longer_loops
from normjax.verify._report import Verdict

_REPEATS = 100  # how many times as long a solver runs, to see whether it had converged
_IGNORES_COTANGENT = Hint(
    "the cotangent is ignored: the backward pass gives the same for any. Multiply by it, or for "
    "arrays that were computed elsewhere, use check_arrays."
)
_PART_IGNORES_COTANGENT = Hint(
    "the cotangent is ignored in one term: it is not 0 for a cotangent of 0."
)
_NARROW = "The derivative has narrower arithmetic than the function: look for a narrow cast or sum."
_NOT_CONVERGED = Hint(
    "the solver has not converged, so the rule is not the derivative of what it returns. The rule "
    f"passes once the loops run {_REPEATS} times as long. Give the solver more steps."
)


def review_kinks(subject: Subject, truth: Truth, standings: list[Standing]) -> list[Standing]:
    """A gradient that is right around a kink must, on the kink, be a mixture of those around it."""
    passed = _leaves_with("pass", standings)
    tested = _in_reverse_mode(subject) if passed else None
    if tested is None:
        return standings
    trusted = tested  # it has passed next to the point
    if truth.is_reference and "reverse" in subject.modes:
        trusted = truth.derivative or tested
    # Under a positive cotangent, valid choices for each output are valid for their sum.
    cotangent = subject.native.round_output(np.abs(make_probes(subject.outputs, subject.rng)[0]))
    actual = join(tested.pull(subject.point, cotangent)[0])
    failures = Kinks(trusted, subject.point, cotangent, subject.rng).refute(
        actual, tested.epsilon()
    )

    reviewed = list(standings)
    for leaf in failures.keys() & passed:
        reviewed[leaf] = standings[leaf].with_judgement(subject.modes[0], failures[leaf])
    return reviewed


def review_surrogates(subject: Subject, truth: Truth, standings: list[Standing]) -> list[Standing]:
    """A surrogate must agree, in sign and rough size, with the jumps that it stands for."""
    reviewed = list(standings)
    for leaf in _leaves_with("surrogate", standings):
        tested = _in_reverse_mode(subject)
        if tested is None:
            hint = Hint("a surrogate can be checked only in reverse mode, which does not run.")
            reviewed[leaf] = standings[leaf].ruled("inconclusive", hint)
            continue
        judgement = standings[leaf].first
        cuts = judgement.hint.cause == Cause.STOP_GRADIENT
        trusted = truth.derivative
        if trusted is None and cuts:
            trusted = subject.versions.unstopped
        moves = WideMoves(tested, trusted, subject.point, leaf, subject.rng)
        objection = moves.objection(may_only_cut=cuts)
        if objection and cuts and judgement.worst.expected:
            # A smooth path that is cut stands for no jump, so judge the whole gradient instead.
            moves = WideMoves(tested, None, subject.point, leaf, subject.rng, bands=1)
            objection = moves.objection(may_only_cut=True)
        if objection:
            reviewed[leaf] = standings[leaf].ruled("fail", objection)
    return reviewed


def name_an_ignored_cotangent(subject: Subject, standings: list[Standing]) -> list[Standing]:
    """A gradient is linear in the cotangent, so it must vanish with it."""
    failed = _leaves_with("fail", standings)
    if not failed or "reverse" not in subject.modes:
        return standings
    probe = make_probes(subject.outputs, subject.rng)[0]
    for_zero, _ = subject.native.pull(subject.point, 0 * probe)
    for_probe, _ = subject.native.pull(subject.point, probe)

    reviewed = list(standings)
    for leaf in failed:
        if np.isfinite(for_zero[leaf]).all() and for_zero[leaf].any():
            is_the_same = np.array_equal(for_zero[leaf], for_probe[leaf])
            hint = _IGNORES_COTANGENT if is_the_same else _PART_IGNORES_COTANGENT
            judgement = standings[leaf].first.ruled("fail", hint)
            reviewed[leaf] = standings[leaf].with_judgement("reverse", judgement)
    return reviewed


def name_narrow_arithmetic(subject: Subject, standings: list[Standing]) -> list[Standing]:
    """An error about as large as a dtype's rounding, if only the derivative uses that dtype."""
    reviewed, mode = list(standings), subject.modes[0]
    for leaf in _leaves_with("fail", standings):
        judgement, epsilon = standings[leaf].first, subject.native.epsilon(mode)
        is_narrow = epsilon > subject.native.epsilon() and (judgement.error or 0) < 10 * epsilon
        if is_narrow and judgement.hint.cause != Cause.LOST_PRECISION:
            hint = Hint(f"{judgement.hint.text} {_NARROW}".strip(), Cause.LOST_PRECISION)
            reviewed[leaf] = standings[leaf].with_judgement(mode, judgement.ruled("fail", hint))
    return reviewed


def review_solvers(subject: Subject, standings: list[Standing]) -> list[Standing]:
    """An implicit rule differentiates the solution, which a solver may stop short of."""
    failed, native = _leaves_with("fail", standings), subject.native
    if not failed or not native.is_traceable or not traces.has_solver(native.trace("values")):
        return standings

    def passing_when_longer() -> list[int]:
        function = with_longer_loops(native, subject.modes[0], _REPEATS)
        case = dataclasses.replace(subject.case, function=function)
        longer = prepare(case, subject.modes[:1], subject.rng)
        truth = choose_truth(longer)
        again = ask_finite_differences(longer, truth, compare_derivatives(longer, truth))
        return _leaves_with("pass", again)

    reviewed = list(standings)
    for leaf in attempt(passing_when_longer) or []:
        if leaf in failed:
            reviewed[leaf] = standings[leaf].ruled("inconclusive", _NOT_CONVERGED)
    return reviewed


def _leaves_with(verdict: Verdict, standings: list[Standing]) -> list[int]:
    return [each.leaf for each in standings if each.first.verdict == verdict]


def _in_reverse_mode(subject: Subject) -> Runner | None:
    """The function with its own rules, in at least single precision, if it has a reverse mode."""
    version = subject.native
    if version.epsilon() > EPSILON32:
        version = subject.versions.wide or version
    return attempt(lambda: version.tried(subject.point, ["reverse"]))
