"""Running a sweep: every trial that has not ended, then the report."""

import contextlib
from typing import Any

import jax
from tqdm import tqdm

from normjax.studies import _example_scores as example_scores
from normjax.studies._checkpoints import Checkpoints
from normjax.studies._data import Dataset, Datasets, describe_all
from normjax.studies._errors import StudyError
from normjax.studies._models import shapes_of
from normjax.studies._models.network import Shapes, Variables
from normjax.studies._plan import total_steps
from normjax.studies._record import Record
from normjax.studies._report import metrics, plots, summary
from normjax.studies._report.results import gather
from normjax.studies._report.tensorboard import logging_to
from normjax.studies._run_folder import RunFolder
from normjax.studies._sweep import Sweep, Trial, Variant
from normjax.studies._training.learner import Learner
from normjax.studies._training.measures import final_scores
from normjax.studies._training.trainer import train


def run_study(
    folder: RunFolder, data: Datasets, notices: list[str], *, extended: bool, tensorboard: bool
) -> None:
    """Starts or resumes the run in `folder`, which is locked, and writes its tables and plots."""
    study = _Study(folder, data)
    if extended:
        folder.describe(data)
        study.write_metrics()
    study.run_trials(tensorboard)

    config, records = folder.config, study.records
    settings = gather(folder, records)
    files: dict[str, str | bytes] = {"metrics.csv": metrics.as_csv(config, records)}
    files.update(summary.files(config, settings, describe_all(data), notices))
    files.update(plots.draw(config, settings))
    for name, content in files.items():
        folder.write(name, content)
    if "differences.csv" not in files:  # An extended run may have lost its rivals to divergence.
        (folder.path / "differences.csv").unlink(missing_ok=True)


class _Learners:
    """Keeps the compiled programs of the latest architecture, and lets earlier ones go."""

    def __init__(self, config: Sweep) -> None:
        self._config = config
        self._architecture: tuple[str, Variant] | None = None
        self._by_shapes: dict[Shapes, Learner] = {}  # A fold may lack a category, and so an input.

    def of(self, trial: Trial, data: Dataset) -> Learner:
        if self._architecture != (trial.norm, trial.variant):
            self._architecture = (trial.norm, trial.variant)
            self._by_shapes.clear()
        shapes = shapes_of(data)
        if shapes not in self._by_shapes:
            self._by_shapes[shapes] = Learner(self._config.at(trial), trial.norm, shapes)
        return self._by_shapes[shapes]


class _Study:
    def __init__(self, folder: RunFolder, data: Datasets) -> None:
        """Reads every record and writes nothing, so that a damaged one changes no file."""
        self._folder = folder
        self._learners = _Learners(folder.config)
        self._data: dict[Trial, Dataset] = {}
        self._steps: dict[Trial, int] = {}
        self.records: dict[Trial, Record] = {}
        for trial in folder.config.trials():
            config = folder.config.at(trial)
            self._data[trial] = data[config.data]
            examples = self._data[trial].train.size
            self._steps[trial] = total_steps(config.train, trial.batch_size, examples)
            record = Checkpoints(folder.checkpoints(trial)).record()
            if record is not None:
                record.extend_to(self._steps[trial])
                self.records[trial] = record

        self._reported: dict[Trial, Record] = {}
        with contextlib.suppress(StudyError):  # It is absent or damaged, and checkpoints will do.
            self._reported = metrics.read(folder)

    def run_trials(self, tensorboard: bool) -> None:
        total = sum(self._steps.values())
        with tqdm(total=total, unit="step", mininterval=0.5, dynamic_ncols=True) as bar:
            for trial, steps in self._steps.items():
                bar.set_description(trial.name)
                end = bar.n + steps
                self._run_trial(trial, bar, tensorboard)
                bar.update(end - bar.n)
                bar.write(summary.outcome(trial, self.records[trial]))

    def _run_trial(self, trial: Trial, bar: tqdm, tensorboard: bool) -> None:
        data, record = self._data[trial], self.records.get(trial)
        steps = self._steps[trial]

        def save_scores(variables: Variables) -> None:
            scores = final_scores(self._learners.of(trial, data), variables, data, steps)
            example_scores.write(self._folder, trial, scores)

        logs = self._folder.path / "tensorboard" / trial.name if tensorboard else None
        with logging_to(logs) as log:
            if record is None or not record.ended:
                learner = self._learners.of(trial, data)
                checkpoints = Checkpoints(self._folder.checkpoints(trial))
                self.records[trial] = train(
                    learner, trial, data, record, checkpoints, bar.update, log, save_scores
                )
                self.write_metrics()
            elif record.status == "finished" and not example_scores.read(
                self._folder, trial, steps
            ):
                # Folders of formats 1 and 2 have no such scores, but their checkpoints give them.
                learner = self._learners.of(trial, data)
                save_scores(_saved_variables(self._folder, trial, learner))
            log(self.records[trial])

    def write_metrics(self) -> None:
        """A trial that lost its checkpoint keeps the rows it had, until it is trained again."""
        shown = dict(self.records)
        for trial, reported in self._reported.items():
            record = self.records.get(trial)
            if record is None or (not record.ended and reported.step > record.step):
                shown[trial] = reported
        self._folder.write("metrics.csv", metrics.as_csv(self._folder.config, shown))


def _saved_variables(folder: RunFolder, trial: Trial, learner: Learner) -> Variables:
    state = Checkpoints(folder.checkpoints(trial)).state(like=learner.init(trial.training_seed))
    return jax.device_put(state.variables)


def load_model(folder: RunFolder, trial: Trial, data: Dataset) -> Any:
    """Returns a trial's model at its latest checkpoint, in inference mode.

    Args:
        folder: the run.
        trial: one of `folder.config.trials()`.
        data: the trial's data, from `load_data(folder.config.at(trial).data)`.

    Returns:
        The NNX module. For a Linen factory, an object that is called on a batch in the same way,
        and has the attributes `module` and `variables`.

    Example:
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
    if data.fold != trial.fold:
        raise StudyError(
            f"The trial is of fold {trial.fold} and the data of fold {data.fold}, so the model may "
            "have trained on these test examples. Use load_data(folder.config.at(trial).data)."
        )
    learner = Learner(folder.config.at(trial), trial.norm, shapes_of(data))
    return learner.network.model(_saved_variables(folder, trial, learner))
