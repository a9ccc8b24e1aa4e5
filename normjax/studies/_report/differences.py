"""The difference between two settings' test scores, with an interval.

It is paired: both are scored on the same examples, after training on the same folds with the same
seeds, so what they have in common cancels. The interval has to cover all that is left to chance.

With one split, that is the seeds and the choice of test examples. Each gives a t interval, and the
half-widths add in squares (Banerjee's rule, which stays safe with only two or three seeds).

With folds, each fold has its own test examples, training examples and random draws, so the spread
of the folds covers everything. Their training splits overlap, which makes them agree too well, so
the variance gets Nadeau and Bengio's correction.

Three seeds say little about their own spread, so a t interval over them is very wide. The study's
other settings say more, and a pair may borrow from them: see `Pool`.
"""

import functools
import math
from collections.abc import Sequence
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
    def by_trial(self) -> np.ndarray:
        """The metric, as [folds, seeds]."""
        means = np.array([fold.mean(axis=1) for fold in self.folds])
        return np.sqrt(means) if self.metric == "rmse" else means

    @property
    def mean(self) -> float:
        """Over the trials, as in the summary's table."""
        return float(self.by_trial.mean())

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


class Pool(NamedTuple):
    """How much a typical pair's difference varies from fold to fold, or else from seed to seed.

    This is the residual of a two-way analysis of variance. That assumes equally steady settings,
    which a study seldom has, so there are two safeguards. Uneven variances lower the degrees of
    freedom, by Satterthwaite's rule. And a pair that varies more than the pool keeps its variance.
    """

    variance: float
    degrees_of_freedom: float


def pool_of(rivals: Sequence[Scores]) -> Pool | None:
    if len(rivals) < 3 or any(each.seeds != rivals[0].seeds for each in rivals):
        return None
    table = np.array([_by_fold_or_seed(each.by_trial) for each in rivals])
    settings, repeats = table.shape
    if repeats == 1:
        return None
    variances = (table - table.mean(axis=0)).var(axis=1, ddof=1)
    if not variances.any():
        return None
    evenness = variances.mean() ** 2 / np.square(variances).mean()  # 1 if they are all equal
    return Pool(2 * variances.sum() / (settings - 1), evenness * (settings - 1) * (repeats - 1))


def _by_fold_or_seed(by_trial: np.ndarray) -> np.ndarray:
    return by_trial.mean(axis=1) if len(by_trial) > 1 else by_trial[0]


def difference(first: Scores, second: Scores, risk: float, pool: Pool | None = None) -> Difference:
    """`first` minus `second`. The interval misses the truth in at most about `risk` of all runs."""
    rows_of_first, rows_of_second = _pair_seeds(first.seeds, second.seeds)
    folds = []
    for a, b in zip(first.folds, second.folds, strict=True):
        folds.append(_by_example(a[rows_of_first], b[rows_of_second], first.metric))
    repeats = _by_fold_or_seed(np.array([fold.mean(axis=1) for fold in folds]))
    value, count = float(repeats.mean()), len(repeats)

    shares = _shares_of_units(np.concatenate(folds, axis=1), first.groups)
    seeds, units = shares.shape
    if units == 1 or count == 1:
        return Difference(value, math.inf)
    variance_of_examples = units * shares.mean(axis=0).var(ddof=1)
    # Among a few right-or-wrong answers all may go one way, and their variance is then 0. So, as
    # Agresti and Min do, we imagine half an example more that goes each way.
    least_variance = 1 / units**2 if first.metric == "accuracy" else 0

    if len(folds) > 1:
        correction = math.sqrt(1 / count + 1 / (count - 1))
        of_folds = correction * _margin_of_one_repeat(repeats.var(ddof=1), count, risk, pool)
        of_examples = _margin(variance_of_examples + least_variance, units - 1, risk)
        # A few folds may agree by luck, so the examples set a floor.
        return Difference(value, max(of_folds, of_examples))

    # What one seed does on one example is part of both variances, and must count once.
    in_both = units / (units - 1) * shares.var(axis=0, ddof=1).sum()
    variance_of_examples = max(0, variance_of_examples - in_both / seeds)
    # It is a floor too, since two seeds may get just as many examples right by luck.
    variance_of_a_seed = max(in_both, repeats.var(ddof=1))
    of_seeds = _margin_of_one_repeat(variance_of_a_seed, seeds, risk, pool) / math.sqrt(seeds)
    of_examples = _margin(variance_of_examples + least_variance, units - 1, risk)
    return Difference(value, math.hypot(of_seeds, of_examples))


def _margin_of_one_repeat(variance: float, repeats: int, risk: float, pool: Pool | None) -> float:
    if pool is None:
        return _margin(variance, repeats - 1, risk)
    # Alone is the narrower if this pair is steady, and some other setting is erratic. Taking the
    # narrower gives two chances to miss, so each gets half the risk.
    alone = _margin(variance, repeats - 1, risk / 2)
    pooled = _margin(max(variance, pool.variance), pool.degrees_of_freedom, risk / 2)
    return min(alone, pooled)


def _margin(variance: float, degrees_of_freedom: float, risk: float) -> float:
    return _critical_t(degrees_of_freedom, risk) * math.sqrt(variance)


@functools.lru_cache(16)
def _critical_t(degrees_of_freedom: float, risk: float) -> float:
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
