"""Judges a derivative by finite differences, for a function that cannot be seen into.

The leaf is cut into a few blocks, and each is moved along a random direction. One more move is
aligned with the leaf, to show small errors that add up. Bisection then locates a fault, and
`elements` measures it.
"""

import dataclasses
import functools
import itertools

import numpy as np

from normjax.verify._numbers import hints
from normjax.verify._numbers.elements import Elements
from normjax.verify._numbers.judgement import Hint, Judgement, Worst
from normjax.verify._numbers.measures import index_of, make_probes, rms
from normjax.verify._numbers.precision import RESOLUTION_NEEDED
from normjax.verify._numbers.runnable import Mode
from normjax.verify._numbers.trials import SIGMAS, Trials

_BLOCKS = 8
_METHOD = "finite differences"
_ROUGH = Hint("the function is not finite, or not smooth, next to this input. Try another.")
_SPREAD_OUT = Hint("a small error is spread over all elements, as when a mean's term is wrong.")
_ADVICE = "Pass reference=, or try a smaller or better conditioned input."


def is_grossly_wrong(trials: Trials) -> bool:
    """A quick look, along one direction and in the first mode."""
    move = trials.slopes.length * trials.slopes.direction()
    mode = trials.modes[0]
    is_wrong = any(trial.excess(mode) > 1 for trial in trials.along(move))
    return is_wrong and trials.is_confirmed(move, mode)


def judge_by_differences(trials: Trials) -> dict[Mode, Judgement]:
    sweep = _Sweep(trials)
    if not all(sweep.by_block):
        return dict.fromkeys(trials.modes, Judgement("inconclusive", hint=_ROUGH))
    judge = _Judge(trials, sweep)
    return {mode: judge.judge(mode) for mode in trials.modes}


class _Sweep:
    """The trials that cover a leaf."""

    def __init__(self, trials: Trials) -> None:
        slopes = trials.slopes
        self._move = slopes.length * slopes.direction()
        edges = np.linspace(0, slopes.x.size, _count_blocks(trials) + 1).astype(int)
        self.blocks = [range(start, stop) for start, stop in itertools.pairwise(edges)]
        self.by_block = [list(trials.along(self.move_of(block))) for block in self.blocks]
        self.of_all_blocks = list(itertools.chain(*self.by_block))
        self.is_covered = trials.unchecked <= 0.02 * trials.checked
        self.aligned_move = slopes.length / 2 * make_probes(slopes.x, trials.rng)[2]
        self.aligned = list(trials.along(self.aligned_move, aligned=True))

    def move_of(self, block: range) -> np.ndarray:
        move = np.zeros_like(self._move)
        move[block.start : block.stop] = self._move[block.start : block.stop]
        return move


def _count_blocks(trials: Trials) -> int:
    """One wrong element stands out more in a smaller block, but each costs six evaluations."""
    slopes = trials.slopes
    count = min(slopes.x.size, _BLOCKS)
    if slopes.x.size + slopes.centre.size <= 2**17:
        return count
    needed = slopes.x.size * (SIGMAS * min(slopes.relative_noise, 1) / 0.03) ** 2
    return min(count, max(2, int(needed)))


class _Judge:
    def __init__(self, trials: Trials, sweep: _Sweep) -> None:
        self.trials = trials
        self.sweep = sweep
        # Of each pair of trials, the first weighs only the outputs that moved, and the second all.
        strongest = [max(block[::2], key=lambda trial: trial.signal) for block in sweep.by_block]
        signal = rms(np.array([trial.signal for trial in strongest]))
        tolerance = rms(np.array([trial.tolerance for trial in strongest]))
        natural = rms(np.array([block[1].natural for block in sweep.by_block]))
        self.vanishes = signal <= tolerance
        self.scale = (natural if self.vanishes else signal) or 1.0
        self.resolution = tolerance / self.scale
        self._suspect: int | None = None  # located once, for both modes

    def judge(self, mode: Mode) -> Judgement:
        trials, sweep = self.trials, self.sweep
        error = max(each.gap(mode) / (each.signal + self.scale) for each in sweep.of_all_blocks)
        measured = Judgement("pass", error, self.resolution, method=_METHOD)

        excesses = [max(trial.excess(mode) for trial in block) for block in sweep.by_block]
        block = sweep.blocks[int(np.argmax(excesses))]
        if max(excesses) > 1 and trials.is_confirmed(sweep.move_of(block), mode):
            if self._suspect is None:
                self._suspect = self._bisect(block, mode)
            index = index_of(self._suspect, trials.slopes.point[trials.slopes.leaf].shape)
            located = dataclasses.replace(measured, worst=Worst(index))
            return self._explain(self._at_the_worst(located, [self._suspect], mode), excesses, mode)

        for trial in sweep.aligned:
            excess = trial.excess(mode)
            if excess > 1 and trials.is_confirmed(sweep.aligned_move, mode, aligned=True):
                spread = dataclasses.replace(measured, error=trial.gap(mode) / (trial.signal or 1))
                return self._at_the_worst(spread, [], mode).failed(_SPREAD_OUT, excess)

        claimed = np.array([trial.claimed[mode] for trial in sweep.of_all_blocks])
        if not sweep.is_covered or not np.isfinite(claimed).all():
            return measured.ruled("inconclusive", _ROUGH)
        if trials.slopes.is_flat and not claimed.any():
            return measured
        return self._pass_if_resolved(measured)

    def _pass_if_resolved(self, measured: Judgement) -> Judgement:
        dtype = self.trials.slopes.dtype
        # A gap that was not confirmed is noise too.
        noise = np.maximum(self.resolution, measured.error or 0)
        if not noise <= max(RESOLUTION_NEEDED, 3 * self.trials.allowance.floor):
            text = f"finite differences of this function in {dtype} are too noisy. {_ADVICE}"
            return measured.ruled("inconclusive", Hint(text))
        if not self.vanishes and self.resolution * np.sqrt(len(self.sweep.blocks[0])) > 1:
            text = f"finite differences in {dtype} would miss one wrong element here. {_ADVICE}"
            return measured.ruled("inconclusive", Hint(text))
        if self.trials.is_beside_the_point:
            text = "the function is not smooth at the input, so it was judged next to it."
            return measured.ruled("pass", Hint(text))
        return measured

    def _excess(self, block: range, mode: Mode) -> float:
        trials = self.trials.along(self.sweep.move_of(block))
        return max((trial.excess(mode) for trial in trials), default=-1.0)

    def _bisect(self, block: range, mode: Mode) -> int:
        """Halves a failing block down to one element, and returns its position."""
        excess = self._excess(block, mode)
        while len(block) > 1:
            first, second = block[: len(block) // 2], block[len(block) // 2 :]
            of_first = self._excess(first, mode)
            if of_first < 1 and excess > 4:  # it must be in the other half
                block = second
            elif of_first >= 0.7 * excess:
                block, excess = first, of_first
            else:
                of_second = self._excess(second, mode)
                block = second if of_second > of_first else first
                excess = max(of_first, of_second)
        return block.start

    @functools.cached_property
    def _elements(self) -> Elements:
        return Elements(self.trials, vanishes=self.vanishes)

    def _at_the_worst(self, of_sums: Judgement, suspects: list[int], mode: Mode) -> Judgement:
        """The worst element's figures, unless the error shows only in sums over many."""
        found = self._elements.worst(mode, suspects)
        if found is None:
            return of_sums
        error, worst = found
        return dataclasses.replace(of_sums, error=error, worst=worst)

    def _explain(self, located: Judgement, excesses: list[float], mode: Mode) -> Judgement:
        claimed = np.array([trial.claimed[mode] for trial in self.sweep.of_all_blocks])
        measured = np.array([trial.measured for trial in self.sweep.of_all_blocks])
        if self.vanishes:
            measured = np.zeros_like(measured)
        if not measured.any() and not self.trials.slopes.is_flat:  # it moves by jumps alone
            return located.ruled("surrogate", hints.STRAIGHT_THROUGH)
        hint = hints.describe_factor(claimed, measured, self.resolution)
        if not hint and len(excesses) == _BLOCKS and sum(each > 1 for each in excesses) == 1:
            hint = Hint("the error is confined to the elements at or near this index.")
        return located.failed(hint, max(excesses))
