"""The final scores of settings, with their spread over seeds and folds, as a table."""

from collections.abc import Sequence

import numpy as np

from normjax.studies._report.results import Setting
from normjax.studies._report.text import counted, markdown_table

_FORMS = {"accuracy": ".2%", "loss": ".3f", "rmse": ".4g", "r2": ".3f", "difference": ".1e"}
_SUMMARIZED = (
    *("validation_loss", "validation_accuracy", "validation_rmse"),
    *("test_loss", "test_accuracy", "test_rmse", "test_r2"),
    *("recalibrated_test_accuracy", "recalibrated_test_rmse"),
    *("stages_test_accuracy", "stages_difference"),
)


def as_numbers(setting: Setting) -> dict[str, float]:
    row = {}
    for metric in _SUMMARIZED:
        values = setting.final(metric)
        if values.size > 0:
            row[f"{metric}_mean"] = float(values.mean())
        if values.size > 1:
            row[f"{metric}_std"] = float(values.std(ddof=1))
    for metric in _SUMMARIZED:
        if setting.baseline(metric).size:
            row[f"baseline_{metric}"] = float(setting.baseline(metric).mean())
    return row


def table(
    settings: Sequence[Setting], before: dict[str, list[str]], after: dict[str, list[str]]
) -> str:
    """A row for each setting, then the baselines. `before` and `after` have escaped columns."""
    columns = dict(before)
    metrics = [name for name in _SUMMARIZED if any(each.final(name).size for each in settings)]
    for metric in metrics:
        columns[metric] = [_spread(metric, setting.final(metric)) for setting in settings]
    if any(setting.diverged for setting in settings):
        columns["diverged"] = [f"{each.diverged} of {len(each.records)}" for each in settings]
    columns = {name: list(cells) for name, cells in (columns | after).items()}

    for index in _one_for_each_data_set(settings):
        for name, cells in columns.items():
            if name == "norm":
                cells.append("baseline")
            elif name in metrics:
                cells.append(_spread(name, settings[index].baseline(name)))
            elif name == "run" or name.startswith("data."):
                cells.append(cells[index])
            else:
                cells.append("")
    return markdown_table(columns)


def _one_for_each_data_set(settings: Sequence[Setting]) -> list[int]:
    first: dict[str, int] = {}
    for index, setting in enumerate(settings):
        if len({trial.fold for trial in setting.scores}) == setting.folds:
            first.setdefault(next(iter(setting.scores.values())).fingerprint, index)
    return list(first.values())


def legend(settings: Sequence[Setting]) -> str:
    """What the table's figures are."""
    sentences = []
    counts = {(setting.seeds, setting.folds) for setting in settings}
    seeds, folds = max(counts)
    if any(folds > 1 for _, folds in counts):
        over = f"{counted(seeds, 'seed')} in each of {folds} folds"
        over = over if len(counts) == 1 else "seeds and any folds"
        sentences.append(f"Mean ± standard deviation of single trials, over {over}.")
    elif seeds > 1:
        over = f"{seeds} seeds" if len(counts) == 1 else "seeds"
        sentences.append(
            f"Mean ± standard deviation over {over}. That covers the initial weights and the "
            "order of the batches, and not the choice of examples, which may matter more."
        )
    if any(setting.scores for setting in settings):
        sentences.append("The baseline predicts the training split's commonest class, or its mean.")
    if any(setting.diverged for setting in settings):
        sentences.append("Trials that diverged are left out of the figures.")
    return " ".join(sentences)


def _spread(metric: str, values: np.ndarray) -> str:
    if values.size == 0:
        return ""
    form = _FORMS[metric.rpartition("_")[2]]
    if metric.endswith("rmse") and values.mean() >= 1000:
        form = ".0f"
    spread = f" ± {values.std(ddof=1):{form}}" if values.size > 1 else ""
    return f"{values.mean():{form}}{spread}"
