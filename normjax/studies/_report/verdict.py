"""What a study shows, in words. `normjax train` and `normjax compare` both say it from here."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from normjax.studies._report.contest import RISK, Contest, count_pairs, hold_contest
from normjax.studies._report.differences import Difference, Scores
from normjax.studies._report.results import Setting
from normjax.studies._report.text import counted, escape, markdown_table

_UNCLEAR = "no clear difference"
_METRICS = {"accuracy": "test accuracy", "loss": "test loss", "rmse": "test RMSE"}
_MOST_NAMED = 4


class Verdict(NamedTuple):
    paragraphs: list[str]
    """In Markdown."""
    pairs: list[dict[str, Any]]
    """The rows of `differences.csv`."""


def judge(settings: Sequence[Setting]) -> Verdict:
    """Validation has chosen each setting's learning rate, and the test split compares those."""
    entrants = [setting for setting in settings if setting.chosen]
    if len(entrants) == 1:
        entrants = list(settings)  # There is nothing but the rates to compare.

    by_data: dict[tuple[str, str], dict[Setting, Scores]] = {}
    unscored = []
    for setting in entrants:
        if setting.diverged:
            continue
        scores = _scores(setting)
        if scores is None:
            unscored.append(setting)
        else:
            fingerprint = next(iter(setting.scores.values())).fingerprint
            by_data.setdefault((fingerprint, scores.metric), {})[setting] = scores

    paragraphs = []
    rows: list[dict[str, Any]] = []
    pairs = count_pairs([list(rivals.values()) for rivals in by_data.values()])
    for rivals in by_data.values():
        if len(rivals) > 1:
            names, each = [setting.name for setting in rivals], list(rivals.values())
            contest = hold_contest(each, pairs)
            paragraphs.append(_headline(contest, names, each))
            paragraphs.append(_table(contest, names, each[0].metric))
            paragraphs.append(_method(each, pairs))
            rows += _rows(contest, names, each[0].metric)
        paragraphs += _against_baseline(rivals)

    if len(by_data) > 1:
        paragraphs.append("Settings that have different data or splits are not compared.")
    if len(settings) > 1:
        paragraphs += _left_out(settings, entrants, unscored)
    paragraphs += _edges(settings)
    return Verdict(paragraphs, rows)


def _scores(setting: Setting) -> Scores | None:
    """Of the seeds that have finished every fold."""
    by_seed: dict[int, list[np.ndarray]] = {}
    groups = {}
    for trial, saved in setting.scores.items():
        by_seed.setdefault(trial.seed, []).append(saved.values)
        groups[trial.fold or 0] = saved.groups
    seeds = [seed for seed, folds in by_seed.items() if len(folds) == setting.folds]
    if not seeds:
        return None
    folds = [np.array([by_seed[seed][fold] for seed in seeds]) for fold in range(setting.folds)]
    known = [of_fold for _, of_fold in sorted(groups.items()) if of_fold is not None]
    metric = next(iter(setting.scores.values())).metric
    return Scores(metric, seeds, folds, np.concatenate(known) if known else None)


def _word(found: Difference, metric: str) -> str:
    if not found.is_clear:
        return _UNCLEAR
    return "better" if (found.value > 0) == (metric == "accuracy") else "worse"


def _listed(names: Sequence[str]) -> str:
    shown = [escape(name) for name in names[:_MOST_NAMED]]
    if len(names) > _MOST_NAMED:
        shown.append(f"and {len(names) - _MOST_NAMED} more")
    return "; ".join(shown)


def _headline(contest: Contest, names: list[str], rivals: list[Scores]) -> str:
    metric, leader = rivals[0].metric, escape(names[contest.leader])
    others = contest.against_leader
    close = [names[index] for index, found in others.items() if _word(found, metric) != "worse"]
    if not close:
        return f"Best by {_METRICS[metric]}: {leader}. It is clearly ahead of all the others here."
    if len(close) == len(others):
        text = (
            f"There is {_UNCLEAR} in {_METRICS[metric]} between the leading setting and any other."
        )
    else:
        text = (
            f"There is {_UNCLEAR} in {_METRICS[metric]} between {leader}, which leads, and: "
            f"{_listed(close)}. The others are clearly behind."
        )
    if any(len(scores.seeds) == len(scores.folds) == 1 for scores in rivals):
        text += " With one seed, any difference may be chance: add seeds, or set data.folds."
    return text


def _number(value: float, metric: str) -> str:
    if metric == "accuracy":
        return f"{100 * value:+.2f}"
    return f"{value:+.0f}" if abs(value) >= 1000 else f"{value:+.3g}"


def _table(contest: Contest, names: list[str], metric: str) -> str:
    differences, intervals, words = [""], [""], ["leads"]
    for found in contest.against_leader.values():
        differences.append(_number(found.value, metric))
        low, high = (_number(found.value + side * found.margin, metric) for side in (-1, 1))
        intervals.append(f"{low} to {high}" if math.isfinite(found.margin) else "unknown")
        words.append(_word(found, metric))
    unit = " (points)" if metric == "accuracy" else ""
    return markdown_table(
        {
            "setting": [escape(names[i]) for i in (contest.leader, *contest.against_leader)],
            f"difference in {_METRICS[metric]}{unit}": differences,
            f"{1 - RISK:.0%} interval": intervals,
            "verdict": words,
        }
    )


def _method(rivals: list[Scores], pairs: int) -> str:
    folds, groups = rivals[0].folds, rivals[0].groups
    examples = counted(sum(fold.shape[1] for fold in folds), "test example")
    if groups is not None:
        examples += f" in {counted(len(np.unique(groups)), 'group')}"
    text = f"Differences are paired, seed by seed, on the same {examples}"
    if len(folds) > 1:
        text += (
            f" and {len(folds)} folds. An interval covers chance in the seeds, the test examples "
            "and the training examples."
        )
    else:
        text += (
            ". An interval covers chance in the seeds and in the test examples, but not in the "
            "training examples, which are the same throughout."
        )
    if pairs > 1:
        text += f" The intervals are widened so that those of all {pairs:,} pairs hold together."
    return text


def _rows(contest: Contest, names: list[str], metric: str) -> Iterator[dict[str, Any]]:
    for (first, second), found in contest.differences.items():
        yield {
            "setting": names[first],
            "against": names[second],
            "metric": f"test_{metric}",
            "difference": found.value,
            "low": found.value - found.margin,
            "high": found.value + found.margin,
            "verdict": _word(found, metric),
        }


def _against_baseline(rivals: dict[Setting, Scores]) -> list[str]:
    leader = max(rivals, key=lambda setting: rivals[setting].merit)
    scores = rivals[leader]
    gain = scores.mean - leader.baseline(f"test_{scores.metric}").mean()
    if scores.metric != "accuracy":
        gain = -gain
    if gain > 1e-9:  # Equal scores may have been summed in another order.
        return []
    who = "Even the leading setting" if len(rivals) > 1 else "The setting"
    return [
        f"{who}, {escape(leader.name)}, has no better {_METRICS[scores.metric]} than the "
        "baseline, which ignores the inputs."
    ]


def _left_out(
    settings: Sequence[Setting], entrants: list[Setting], unscored: list[Setting]
) -> Iterator[str]:
    diverged = []
    for setting in settings:
        if setting.diverged and (setting in entrants or not setting.finished):
            diverged.append(setting.name)
    if diverged:
        yield f"Not compared, because trials diverged: {_listed(diverged)}."
    if unscored:
        yield (
            "Not compared, because their scores on each example are missing: "
            f"{_listed([setting.name for setting in unscored])}. `normjax train` on the run's "
            "folder finishes any trials, and adds the scores from their checkpoints."
        )


def _edges(settings: Sequence[Setting]) -> Iterator[str]:
    for edge, beyond in (("lowest", "lower"), ("highest", "higher")):
        names = [setting.name for setting in settings if setting.edge == edge]
        if names:
            yield (
                f"The best learning rate lies at the edge of its grid, as the {edge} tried, so a "
                f"{beyond} one may do better still: {_listed(names)}."
            )
