"""A run's summary: its scores, its verdict, and what went wrong."""

import textwrap

from normjax.studies._record import Record
from normjax.studies._report import scores
from normjax.studies._report.results import Setting, swept_keys
from normjax.studies._report.text import csv_table, escape, show
from normjax.studies._report.verdict import judge
from normjax.studies._sweep import Sweep, Trial


def outcome(trial: Trial, record: Record) -> str:
    last = record.rows[-1]
    if record.status == "diverged":
        result = f"diverged at step {record.step}"
        if record.divergence:
            result += f" ({record.divergence.splitlines()[0]})"
    elif "test_accuracy" in last:
        result = f"held-out accuracy {last['test_accuracy']:.2%} in inference mode"
    else:
        result = f"held-out RMSE {last['test_rmse']:.6g} in inference mode"
    return f"{trial.name}: {result}; implementation: {', '.join(record.implementations)}"


def files(
    config: Sweep, settings: list[Setting], data_lines: list[str], notices: list[str]
) -> dict[str, str]:
    """By name. `data_lines` describe the data."""
    verdict = judge(settings)
    paragraphs = [f"# {escape(config.title)}", *_scores(settings)]
    paragraphs += [f"Data: {escape(line)}." for line in data_lines]
    paragraphs += _section("Verdict", verdict.paragraphs)
    paragraphs += _section("Where divergence began", _divergences(settings))
    paragraphs += _section("Training and inference disagree", _diagnoses(settings))
    if notices:
        paragraphs += ["## Notices", "\n".join(f"- {escape(notice)}" for notice in notices)]

    written = {
        "summary.csv": _as_csv(settings),
        "summary.md": "\n\n".join(filter(None, paragraphs)) + "\n",
    }
    if verdict.pairs:
        written["differences.csv"] = csv_table(verdict.pairs)
    return written


def _section(title: str, paragraphs: list[str]) -> list[str]:
    return [f"## {title}", *paragraphs] if paragraphs else []


def _as_csv(settings: list[Setting]) -> str:
    rows = []
    for setting in settings:
        facts = {
            "chosen": setting.chosen,
            "seeds": setting.seeds,
            "diverged": setting.diverged,
            "implementation": _implementation(setting),
        }
        rows.append(setting.trial.values | facts | scores.as_numbers(setting))
    return csv_table(rows)


def _scores(settings: list[Setting]) -> list[str]:
    """The table and its legend."""
    keys = {}
    for key in swept_keys(settings):
        keys[key] = [escape(show(key, setting.trial.values[key])) for setting in settings]
    legend = scores.legend(settings)
    if "learning_rate" in keys:
        for index, setting in enumerate(settings):
            if setting.chosen:
                keys["learning_rate"][index] += " *"
        legend += " A * marks the learning rate that did best on the validation split."
    implementations = [escape(_implementation(setting)) for setting in settings]
    return [scores.table(settings, keys, {"implementation": implementations}), legend.strip()]


def _divergences(settings: list[Setting]) -> list[str]:
    paragraphs = []
    for setting in settings:
        paragraphs += _first_of(setting, [record.divergence for record in setting.records])
    return paragraphs


def _diagnoses(settings: list[Setting]) -> list[str]:
    paragraphs = []
    for setting in settings:
        paragraphs += _first_of(setting, [record.diagnosis for record in setting.records])
    return paragraphs


def _first_of(setting: Setting, reports: list[str | None]) -> list[str]:
    """Says how many of the setting's trials have a report, and quotes the first."""
    found = [report for report in reports if report]
    if not found:
        return []
    heading = f"With {escape(setting.name)}"
    if len(reports) > 1:
        heading += f", in {len(found)} of {len(reports)} trials. The first"
    return [f"{heading}:", textwrap.indent("\n".join(found[0].splitlines()), "    ")]


def _implementation(setting: Setting) -> str:
    names = {name for record in setting.records for name in record.implementations}
    return ", ".join(sorted(names))
