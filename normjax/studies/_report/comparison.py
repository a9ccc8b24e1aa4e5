"""The results of several runs in one table and one plot."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from normjax.studies._errors import StudyError
from normjax.studies._report import metrics, scores
from normjax.studies._report.drawing import SCORES, history, panels, png, score
from normjax.studies._report.results import Setting, gather
from normjax.studies._report.text import csv_table, escape, one_line, show
from normjax.studies._report.verdict import judge
from normjax.studies._run_folder import RunFolder
from normjax.studies._sweep import AXES, dotted

# These change no result, or have their own place.
_UNSHOWN = ("title", "data.path", "data.task", "train.checkpoint_seconds", "train.measure")
_MOST_LINES = 40


class Row(NamedTuple):
    run: str
    keys: dict[str, Any]
    setting: Setting


def compare(folders: Sequence[RunFolder]) -> dict[str, str | bytes]:
    """The files of the comparison. A row is a setting, named by the keys in which rows differ."""
    rows, notes = _read_rows(folders)
    if len({folder.fingerprint for folder in folders}) > 1:
        notes.append("These runs have different data or splits, so their scores may not compare.")
    settings = [row.setting for row in rows]
    keys = _differing_keys(rows)

    columns = {"run": [escape(row.run) for row in rows]}
    for key in keys:
        columns[key] = [escape(show(key, row.keys.get(key))) for row in rows]
    columns["seeds"] = [str(setting.seeds) for setting in settings]
    verdict = judge(settings)
    legend = " ".join([scores.legend(settings), *notes]).strip()
    paragraphs = [scores.table(settings, columns, after={}), legend, *verdict.paragraphs]

    numbers = []
    for row in rows:
        values = {key: row.keys.get(key) for key in keys}
        counts = {"seeds": row.setting.seeds, "diverged": row.setting.diverged}
        numbers.append({"run": row.run} | values | counts | scores.as_numbers(row.setting))

    title = "Comparison"
    if len(rows) > _MOST_LINES:
        title += f" of the first {_MOST_LINES} rows"
    files: dict[str, str | bytes] = {
        "comparison.md": "\n\n".join(filter(None, paragraphs)) + "\n",
        "comparison.csv": csv_table(numbers),
        "comparison.png": png(title, _plot, rows[:_MOST_LINES]),
    }
    if verdict.pairs:
        files["differences.csv"] = csv_table(verdict.pairs)
    return files


def _read_rows(folders: Sequence[RunFolder]) -> tuple[list[Row], list[str]]:
    """The rows, and notes on what they leave out."""
    rows, notes = [], []
    names = [folder.path.resolve().name for folder in folders]
    for folder, name in zip(folders, names, strict=True):
        if names.count(name) > 1:
            name = str(folder.path)
        settings = gather(folder, metrics.read(folder))
        if not settings:
            raise StudyError(f"No trial of {folder.path} has ended. Resume it first.")
        for setting in settings:
            if len(folders) > 1:
                setting.name = f"{name}: {setting.name}"
            rows.append(Row(name, _keys(folder, setting), setting))
        waiting = len(folder.config.trials()) - sum(len(each.trials) for each in settings)
        if waiting:
            notes.append(f"Trials of {escape(name)} that have not ended are left out: {waiting}.")
    return rows, notes


def _differing_keys(rows: list[Row]) -> list[str]:
    values: dict[str, set[Any]] = {}
    for row in rows:
        for key, value in row.keys.items():
            values.setdefault(key, set()).add(value)
    return [key for key in values if key == "norm" or len(values[key]) > 1]


def _keys(folder: RunFolder, setting: Setting) -> dict[str, Any]:
    keys = dotted(folder.config.at(setting.trial).model_dump())
    shown = {key: value for key, value in keys.items() if key not in (*_UNSHOWN, *AXES)}
    return setting.trial.values | shown


def _plot(rows: list[Row]) -> Figure:
    """The curves, and each trial's final score around the mean."""
    figure, ((curves, finals),) = panels(1, 2, width=6)
    figure.set_figheight(max(4, 1.2 + 0.28 * len(rows)))
    metric = score([row.setting for row in rows])
    label, scale = SCORES[metric]
    for index, row in enumerate(rows):
        color, dashes = f"C{index % 10}", ("-", "--", ":", "-.")[index // 10]
        history(curves, row.setting.finished, metric, scale, color=color, linestyle=dashes)
        values = scale * row.setting.final(metric)
        if values.size:
            finals.plot(values, [index] * len(values), ".", color=color, linestyle=dashes)
            finals.plot(values.mean(), index, "|", color=color, markersize=14)
    curves.set_ylabel(label)
    finals.set_xlabel(f"final {label}: each trial, and their mean")
    names = [one_line(row.setting.name) for row in rows]
    finals.set_yticks(range(len(rows)), names, fontsize="small")
    finals.set_ylim(len(rows) - 0.5, -0.5)
    return figure
