"""How often a study's verdict names a winner among equal settings, and finds a real one.

`python -m experiments.false_winners` prints the tables of docs/evidence/false-winners.md. Scores
are drawn, not trained, so that the truth is known and thousands of studies take two minutes. They
go through the code that gives `normjax train` its verdict.
"""

import argparse
from typing import NamedTuple

import numpy as np

from normjax.studies._report.contest import count_pairs, hold_contest
from normjax.studies._report.differences import Scores


class Design(NamedTuple):
    """A study, and the standard deviations of what moves an example's score by chance."""

    metric: str = "accuracy"
    settings: int = 2
    seeds: int = 3
    folds: int = 1
    examples: int = 300
    group_size: int = 1
    by_setting_and_example: float = 0.5
    """A setting suits some examples, or groups, better than others."""
    by_trial: float = 0.1
    """One training goes better than another, on all examples."""
    by_trial_and_example: float = 0.5
    erratic: float = 1
    """`by_trial` is so many times smaller for all settings but the first."""


DESIGNS = {
    "3 seeds, 300 test examples": Design(),
    "2 seeds": Design(seeds=2),
    "10 seeds": Design(seeds=10),
    "20 test examples": Design(examples=20),
    "10,000 test examples": Design(examples=10_000),
    "seeds that all agree": Design(by_trial=0, by_trial_and_example=0),
    "seeds that all agree, 20 test examples": Design(
        examples=20, by_trial=0, by_trial_and_example=0
    ),
    "seeds that differ widely": Design(by_trial=1),
    "2 seeds that differ widely": Design(seeds=2, by_trial=1),
    "10,000 test examples, one setting 3 times as erratic": Design(examples=10_000, erratic=3),
    "10,000 test examples, one setting 10 times as erratic": Design(examples=10_000, erratic=10),
    "groups of 10": Design(group_size=10),
    "regression, 80 test examples": Design("rmse", examples=80),
    "regression, seeds that all agree": Design(
        "rmse", examples=80, by_trial=0, by_trial_and_example=0
    ),
    "5 folds, 1 seed": Design(folds=5, seeds=1),
    "5 folds, 3 seeds, regression": Design("rmse", folds=5),
}
WITH_A_BETTER_SETTING = {
    "2 seeds": Design(seeds=2),
    "3 seeds": Design(),
    "3 seeds, 8 settings": Design(settings=8),
    "10 seeds": Design(seeds=10),
    "5 folds of 300, 1 seed": Design(folds=5, seeds=1, examples=1500),
    "5 folds of 300, 3 seeds": Design(folds=5, examples=1500),
}


def draw(design: Design, random: np.random.Generator, advantage: float = 0) -> list[Scores]:
    """The settings' scores. All are equal in truth, but for the first one's `advantage`."""
    settings, seeds, folds = design.settings, design.seeds, design.folds
    size = design.examples // folds

    def by_group(*shape: int) -> np.ndarray:
        values = random.normal(size=(*shape, size // design.group_size))
        return values.repeat(design.group_size, axis=-1)

    # Axes: setting, fold, seed, example.
    difficulty = by_group(1, folds, 1)
    luck = design.by_setting_and_example * by_group(settings, folds, 1)
    luck = luck + design.by_trial_and_example * random.normal(size=(settings, folds, seeds, size))
    skill = design.by_trial * random.normal(size=(settings, folds, seeds, 1))
    skill[1:] /= design.erratic
    skill[0] += advantage
    if design.metric == "accuracy":
        values = (1 + skill + luck > difficulty).astype(float)
    else:
        values = np.square((difficulty + luck) * np.exp(-skill))
    groups = np.arange(folds * size) // design.group_size if design.group_size > 1 else None
    return [Scores(design.metric, list(range(seeds)), list(each), groups) for each in values]


class Rates(NamedTuple):
    winner: float
    """The share of studies that name a best setting."""
    any_difference: float
    """The share in which any interval leaves out 0."""


def simulate(design: Design, studies: int, advantage: float = 0) -> Rates:
    random = np.random.default_rng(0)
    winners = differences = 0
    for _ in range(studies):
        rivals = draw(design, random, advantage)
        contest = hold_contest(rivals, count_pairs([rivals]))
        winners += all(found.is_clear for found in contest.against_leader.values())
        differences += any(found.is_clear for found in contest.differences.values())
    return Rates(winners / studies, differences / studies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000, help="for each figure of 2 settings")
    studies = parser.parse_args().studies

    print("| study | 2 equal: a winner | 8 equal: a winner | 8 equal: any clear pair |")
    print("|---|---|---|---|")
    for name, design in DESIGNS.items():
        two, eight = simulate(design, studies), simulate(design._replace(settings=8), studies // 2)
        print(f"| {name} | {two.winner:.1%} | {eight.winner:.1%} | {eight.any_difference:.1%} |")

    advantages = (0.2, 0.4, 0.8)
    gains = []
    for advantage in advantages:
        large = Design(examples=10**6, seeds=1, by_trial=0)
        better, worse = draw(large, np.random.default_rng(0), advantage)
        gains.append(f"{100 * (better.mean - worse.mean):.0f} points ahead")
    print(f"\n| study | {' | '.join(gains)} |\n|---|---|---|---|")
    for name, design in WITH_A_BETTER_SETTING.items():
        found = [simulate(design, studies // 4, each).winner for each in advantages]
        print(f"| {name} | {' | '.join(f'{share:.0%}' for share in found)} |")


if __name__ == "__main__":
    main()
