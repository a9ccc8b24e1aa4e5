"""`metrics.csv`: a row for each evaluation of each trial."""

import csv
import io
from typing import Any

from normjax.studies._errors import StudyError, read_text
from normjax.studies._record import Record
from normjax.studies._report.text import csv_table
from normjax.studies._run_folder import RunFolder
from normjax.studies._sweep import Sweep, Trial

_MOST_BYTES = 2**31


def _identity(trial: Trial) -> dict[str, Any]:
    """The columns that say which trial a row is of."""
    columns = trial.values | {"seed": trial.seed}
    if trial.fold is not None:
        columns["fold"] = trial.fold
    if trial.variant or trial.fold is not None:
        columns["trial"] = trial.name
    return columns


def as_csv(config: Sweep, records: dict[Trial, Record]) -> str:
    rows = []
    for trial in config.trials():
        if trial in records:
            start = _identity(trial) | {"status": records[trial].status}
            for row in records[trial].rows:
                rows.append(start | dict(sorted(row.items(), key=_order)))
    return csv_table(rows)


def _order(item: tuple[str, float]) -> tuple[bool, bool, int, str]:
    """A fixed order of columns, as a checkpoint need not keep a row's."""
    name = item[0]
    return name != "step", name.startswith("monitor/"), len(name), name


def read(folder: RunFolder) -> dict[Trial, Record]:
    """The rows and status of the trials in a run's `metrics.csv`. It needs no checkpoint."""
    path = folder.path / "metrics.csv"
    records = {}
    trials = {trial.name: trial for trial in folder.config.trials()}
    if not path.exists():
        raise StudyError(f"{folder.path} has no results yet. Resume it with `normjax train`.")
    try:
        for row in csv.DictReader(io.StringIO(read_text(path, _MOST_BYTES))):
            # Without a column of names, the five axes name the trial.
            plain = Trial._make([*map(row.get, Trial._fields[:5]), (), None])
            trial = trials[row.get("trial") or plain.name]
            status = row.pop("status")
            others = row.keys() - _identity(trial).keys()
            values = {name: float(row[name]) for name in others if row[name] != ""}
            if trial not in records:
                records[trial] = Record([], status)  # type: ignore[arg-type]
            records[trial].rows.append(values | {"step": int(row["step"])})
    except (csv.Error, KeyError, TypeError, ValueError) as error:
        raise StudyError(
            f"{path} is not as the run wrote it ({error!r}). `normjax train {folder.path}` "
            "writes it again from the checkpoints."
        ) from None
    return records
