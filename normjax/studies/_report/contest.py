"""Which of several settings on the same data scored best, and whether that is more than chance."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from normjax.studies._report.differences import Difference, Scores, difference, pool_of

RISK = 0.05
"""At most about this share of all studies have any interval that misses the truth."""
_MOST_IN_ALL_PAIRS = 32


class Contest(NamedTuple):
    leader: int
    """The index of the setting with the best score."""
    differences: dict[tuple[int, int], Difference]
    """`differences[a, b]` is a minus b, where b scored better. All that have the leader are there,
    and unless the settings are very many, all the others."""

    @property
    def against_leader(self) -> dict[int, Difference]:
        return {a: found for (a, b), found in self.differences.items() if b == self.leader}


def count_pairs(contests: Sequence[Sequence[Scores]]) -> int:
    return sum(math.comb(len(rivals), 2) for rivals in contests)


def hold_contest(rivals: Sequence[Scores], pairs: int) -> Contest:
    """`pairs` counts the pairs of all the study's contests.

    Among many equal settings some lead by luck, and any pair could have come out as first and last.
    So the risk is divided among all pairs (Bonferroni's rule), not only among the leader's.
    """
    ranking = sorted(range(len(rivals)), key=lambda index: -rivals[index].merit)
    wanted = itertools.combinations(ranking, 2)  # The leader's pairs come first.
    count = len(rivals) - 1 if len(rivals) > _MOST_IN_ALL_PAIRS else None
    pool = pool_of(rivals)
    differences = {}
    for better, worse in itertools.islice(wanted, count):
        differences[worse, better] = difference(rivals[worse], rivals[better], RISK / pairs, pool)
    return Contest(ranking[0], differences)
