"""Pairs a function's rules with the truth, both run wider, and works out how exact that is."""

from collections.abc import Sequence

import numpy as np

from normjax.verify._numbers.comparison import Pairing
from normjax.verify._numbers.precision import EPSILON32, EPSILON64, epsilon_of
from normjax.verify._numbers.runnable import Mode
from normjax.verify._pipeline.subject import Subject
from normjax.verify._programs.runner import Runner
from normjax.verify._programs.traces import ROUND_NUMBER

_MOST_CONSTANTS = 12  # whose effects are measured, since each takes two compilations


def coarsest(runner: Runner, modes: Sequence[Mode]) -> float:
    """The largest epsilon among a runner's arithmetic and its constants."""
    return max(max(runner.epsilon(mode), runner.constant_epsilon(mode)) for mode in modes)


def pair_widened(
    subject: Subject, source: Runner | None, trusted: Runner | None, method: str
) -> Pairing[Runner] | None:
    """Pairs the subject's wide version with `trusted`, which is `source` or was made from it."""
    wide, modes = subject.versions.wide, subject.modes
    if wide is None or source is None or trusted is None:
        return None
    if coarsest(source, modes) > subject.native.epsilon():
        return None

    constants: dict[float, float] = {}
    arithmetic = 0.0
    for runner in (wide, source):
        for mode in modes:
            constants |= runner.rounded_constants(mode)
            arithmetic = max(arithmetic, runner.epsilon(mode))

    # A constant in half precision would make the whole check as coarse. So where there are few,
    # each is moved by its rounding, and only the effect of that is allowed for.
    coarse = [value for value, epsilon in constants.items() if value and epsilon > EPSILON32]
    moved = []
    if arithmetic == EPSILON64 and len(coarse) <= _MOST_CONSTANTS:
        for value in coarse:
            factor = 1 + constants[value] / 4 / np.frexp(value)[0]  # half a unit in the last place
            moved.append((wide.with_constant(value, factor), trusted.with_constant(value, factor)))
            constants[value] *= ROUND_NUMBER

    # Code that was written for float32 may have constants that are good for no more.
    written_for = min(EPSILON32, *map(epsilon_of, subject.native.dtypes))
    epsilon = max(arithmetic, written_for, *constants.values())
    return Pairing(wide, trusted, f"{method}, widened", epsilon, moved)


def gains_by_widening(subject: Subject) -> bool:
    """Whether the subject has a wide version whose derivatives are more exact than its own."""
    wide, native, modes = subject.versions.wide, subject.native, subject.modes
    if wide is None or coarsest(wide, modes) > native.epsilon():
        return False
    return max(map(wide.epsilon, modes)) < max(map(native.epsilon, modes))
