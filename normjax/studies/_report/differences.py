"""The difference between two settings' test scores, with an interval.

It is paired: both are scored on the same examples, after training on the same folds with the same
seeds, so what they have in common cancels. The interval has to cover all that is left to chance.

With one split, that is the seeds and the choice of test examples. Each gives a t interval, and the
half-widths add in squares (Banerjee's rule, which stays safe with only two or three seeds).

With folds, each fold has its own test examples, training examples and random draws, so the spread
of the folds covers everything. Their training splits overlap, which makes them agree too well, so
the variance gets Nadeau and Bengio's correction.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import stats


class Scores(NamedTuple):
    """One setting's scores on the test examples."""

    metric: str
    seeds: list[int]
    folds: list[np.ndarray]
    """For each fold, or for the only split, `ExampleScores.values` as [seeds, examples]."""
    groups: np.ndarray | None = None
    """The group of each example, fold after fold."""

    @property
    def mean(self) -> float:
        """Over the trials, as in the summary's table."""
        means = np.array([fold.mean(axis=1) for fold in self.folds])
        return float(np.mean(np.sqrt(means) if self.metric == "rmse" else means))

    @property
    def merit(self) -> float:
        """Higher is better."""
        return self.mean if self.metric == "accuracy" else -self.mean


class Difference(NamedTuple):
    value: float
    margin: float
    """Half the interval's width. It is infinite if chance could not be measured."""

    @property
    def is_clear(self) -> bool:
        return abs(self.value) > self.margin


def difference(first: Scores, second: Scores, risk: float) -> Difference:
    """`first` minus `second`. The interval misses the truth in at most about `risk` of all runs."""
    rows_of_first, rows_of_second = _pair_seeds(first.seeds, second.seeds)
    folds = []
    for a, b in zip(first.folds, second.folds, strict=True):
        folds.append(_by_example(a[rows_of_first], b[rows_of_second], first.metric))
    fold_means = np.array([fold.mean() for fold in folds])
    differences = np.concatenate(folds, axis=1)  # [seeds, examples]

    shares = _shares_of_units(differences, first.groups)
    seeds, units = shares.shape
    if units == 1 or seeds == len(folds) == 1:
        return Difference(float(fold_means.mean()), math.inf)
    variance_of_examples = units * shares.mean(axis=0).var(ddof=1)
    # Among a few right-or-wrong answers all may go one way, and their variance is then 0. So, as
    # Agresti and Min do, we imagine half an example more that goes each way.
    least_variance = 1 / units**2 if first.metric == "accuracy" else 0

    if len(folds) > 1:
        count = len(folds)
        variance_of_folds = (1 / count + 1 / (count - 1)) * fold_means.var(ddof=1)
        # A few folds may agree by luck, so the examples set a floor.
        margin = max(
            _margin(variance_of_folds, count, risk),
            _margin(variance_of_examples + least_variance, units, risk),
        )
    else:
        # What one seed does on one example is in both variances, and must count once.
        in_both = units / (units - 1) * shares.var(axis=0, ddof=1).sum() / seeds
        variance_of_examples = max(0, variance_of_examples - in_both)
        # It is a floor too, since two seeds may get just as many examples right by luck.
        variance_of_seeds = max(in_both, differences.mean(axis=1).var(ddof=1) / seeds)
        margin = math.hypot(
            _margin(variance_of_seeds, seeds, risk),
            _margin(variance_of_examples + least_variance, units, risk),
        )
    return Difference(float(fold_means.mean()), margin)


def _margin(variance: float, samples: int, risk: float) -> float:
    return _critical_t(samples - 1, risk) * math.sqrt(variance)


@functools.cache
def _critical_t(degrees_of_freedom: int, risk: float) -> float:
    return float(stats.t.isf(risk / 2, degrees_of_freedom))


def _pair_seeds(first: list[int], second: list[int]) -> tuple[list[int], list[int]]:
    """Indices into each: the seeds that both have, then others in order, as any pairing is fair."""
    shared = [seed for seed in first if seed in second]
    count = min(len(first), len(second))

    def indices(seeds: list[int]) -> list[int]:
        ordered = shared + [seed for seed in seeds if seed not in shared]
        return [seeds.index(seed) for seed in ordered[:count]]

    return indices(first), indices(second)


def _by_example(first: np.ndarray, second: np.ndarray, metric: str) -> np.ndarray:
    """Values whose mean over the examples is, for each seed, the difference in the metric."""
    if metric != "rmse":
        return first - second
    # These are squared errors, and sqrt(a) - sqrt(b) = (a - b) / (sqrt(a) + sqrt(b)).
    roots = np.sqrt(first.mean(axis=1)) + np.sqrt(second.mean(axis=1))
    return (first - second) / np.where(roots > 0, roots, 1)[:, None]


def _shares_of_units(differences: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """What each independent unit, an example or a group, adds to the error of a seed's mean."""
    shares = (differences - differences.mean(axis=1, keepdims=True)) / differences.shape[1]
    if groups is None:
        return shares
    _, numbers = np.unique(groups, return_inverse=True)
    return np.array([np.bincount(numbers, weights=row) for row in shares])
