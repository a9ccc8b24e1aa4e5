"""Running a sweep: every trial that has not ended, then the report."""

import contextlib
import itertools
from typing import Any

import jax
from tqdm import tqdm

from normjax.studies._checkpoints import Checkpoints
from normjax.studies._data import Dataset, Datasets
from normjax.studies._errors import StudyError
from normjax.studies._models import shapes_of
from normjax.studies._plan import total_steps
from normjax.studies._record import Record
from normjax.studies._report import metrics, plots, summary
from normjax.studies._report.tensorboard import logging_to
from normjax.studies._run_folder import RunFolder
from normjax.studies._sweep import Trial
from normjax.studies._training.learner import Learner
from normjax.studies._training.trainer import train


def run_study(
    folder: RunFolder, data: Datasets, notices: list[str], *, extended: bool, tensorboard: bool
) -> None:
    """Starts or resumes the run in `folder`, which is locked, and writes its tables and plots."""
    config, steps, records = folder.config, {}, {}
    # Every record is read before anything is written, so that a damaged one changes no file.
    for trial in config.trials():
        variant = config.at(trial)
        steps[trial] = total_steps(variant.train, trial.batch_size, data[variant.data].train.size)
        if record := Checkpoints(folder.checkpoints(trial)).record():
            record.extend_to(steps[trial])
            records[trial] = record
    reported: dict[Trial, Record] = {}
    with contextlib.suppress(StudyError):  # It is absent or damaged, and checkpoints will do.
        reported = metrics.read(folder)
    if extended:
        folder.describe(data)
        _write_metrics(folder, records, reported)

    logs = folder.path / "tensorboard" if tensorboard else None
    with tqdm(total=sum(steps.values()), unit="step", mininterval=0.5, dynamic_ncols=True) as bar:
        for (norm, _), trials in itertools.groupby(steps, lambda t: (t.norm, t.variant)):
            learner = None
            for trial in trials:
                bar.set_description(trial.name)
                end, record = bar.n + steps[trial], records.get(trial)
                with logging_to(logs and logs / trial.name) as log:
                    if record is None or not record.ended:
                        variant = config.at(trial)
                        split = data[variant.data]
                        learner = learner or Learner(variant, norm, shapes_of(split))
                        checkpoints = Checkpoints(folder.checkpoints(trial))
                        records[trial] = train(
                            learner, trial, split, record, checkpoints, bar.update, log
                        )
                        _write_metrics(folder, records, reported)
                    log(records[trial])
                bar.update(end - bar.n)
                bar.write(summary.outcome(trial, records[trial]))

    files: dict[str, str | bytes] = {
        "metrics.csv": metrics.as_csv(config, records),
        "summary.csv": summary.as_csv(config, records),
        "summary.md": summary.as_markdown(config, records, notices),
        **dict(plots.draw(config, records)),
    }
    for name, content in files.items():
        folder.write(name, content)


def _write_metrics(
    folder: RunFolder, records: dict[Trial, Record], reported: dict[Trial, Record]
) -> None:
    """A trial that lost its checkpoint keeps the rows it had, until it has been trained again."""
    ahead = {t: r for t, r in reported.items() if t not in records or r.step > records[t].step}
    ended = {t: r for t, r in records.items() if r.ended}
    folder.write("metrics.csv", metrics.as_csv(folder.config, records | ahead | ended))


def load_model(folder: RunFolder, trial: Trial, data: Dataset) -> Any:
    """A trial's model at its latest checkpoint, in inference mode.

    >>> from pathlib import Path
    >>> from tempfile import mkdtemp
    >>> from normjax.studies import RunFolder, load_data, load_model, main
    >>> config = Path(mkdtemp(), "tiny.toml")
    >>> _ = config.write_text('''data.kind = "digits"
    ... model = {kind = "mlp", norm = "layer", widths = 8}
    ... train.steps = 1''')
    >>> _ = main([str(config), "--out", str(config.parent / "run")])
    tiny: 1 trial...
    >>> run = RunFolder.open(config.parent / "run")
    >>> data = load_data(run.config.data)
    >>> load_model(run, run.config.trials()[0], data)(data.test.inputs[:3]).shape
    (3, 10)
    """
    learner = Learner(folder.config.at(trial), trial.norm, shapes_of(data))
    state = Checkpoints(folder.checkpoints(trial)).state(like=learner.init(trial.seed))
    return learner.network.model(jax.device_put(state.variables))
