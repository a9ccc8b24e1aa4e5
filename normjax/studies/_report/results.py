"""Trials gathered over their seeds and folds, and the learning rates that validation prefers."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from normjax.studies import _example_scores as example_scores
from normjax.studies._example_scores import ExampleScores
from normjax.studies._record import Record
from normjax.studies._report.text import show
from normjax.studies._run_folder import RunFolder
from normjax.studies._sweep import Sweep, Trial


@dataclass(eq=False)
class Setting:
    """The ended trials that differ only in seed and fold."""

    trials: list[Trial]
    records: list[Record]
    scores: dict[Trial, ExampleScores]
    """Of the trials that finished, if the run's folder has them."""
    folds: int = 1
    """How many the config has."""
    name: str = ""
    """What tells it from the other settings, as in "norm = batch, batch_size = 8"."""
    chosen: bool = False
    """Whether its learning rate did best on validation."""
    edge: str | None = None
    """If it is chosen at the edge of a grid of rates: "lowest" or "highest"."""

    @property
    def trial(self) -> Trial:
        return self.trials[0]

    @property
    def seeds(self) -> int:
        return len({trial.seed for trial in self.trials})

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.status == "finished"]

    @property
    def diverged(self) -> int:
        return len(self.records) - len(self.finished)

    def final(self, metric: str) -> np.ndarray:
        """The last value of each trial that finished and measured it."""
        last_rows = [record.rows[-1] for record in self.finished]
        return np.array([row[metric] for row in last_rows if metric in row])

    def baseline(self, metric: str) -> np.ndarray:
        """What the commonest class or the mean scores, in each fold."""
        by_fold = {trial.fold: scores.baseline for trial, scores in self.scores.items()}
        return np.array([row[metric] for row in by_fold.values() if metric in row])


def gather(folder: RunFolder, records: dict[Trial, Record]) -> list[Setting]:
    """Of the trials that have ended."""
    config = folder.config
    ended = [trial for trial in config.trials() if trial in records and records[trial].ended]
    settings = []
    for _, group in itertools.groupby(ended, lambda trial: trial.setting):
        trials = list(group)
        scores = {}
        for trial in trials:
            saved = example_scores.read(folder, trial, records[trial].step)
            if saved is not None and records[trial].status == "finished":
                scores[trial] = saved
        folds = config.at(trials[0]).data.folds or 1
        settings.append(Setting(trials, [records[trial] for trial in trials], scores, folds))

    keys = swept_keys(settings)
    for setting in settings:
        values = setting.trial.values
        setting.name = ", ".join(f"{key} = {show(key, values[key])}" for key in keys)
    for _, rates in itertools.groupby(
        settings, lambda s: s.trial.setting._replace(learning_rate=0)
    ):
        _choose_rate(config, list(rates))
    return settings


def swept_keys(settings: Sequence[Setting]) -> list[str]:
    """The norm, and the other keys in which the settings of one run differ."""
    keys = []
    for key in settings[0].trial.values if settings else ():
        if key == "norm" or len({setting.trial.values[key] for setting in settings}) > 1:
            keys.append(key)
    return keys


def _choose_rate(config: Sweep, settings: list[Setting]) -> None:
    """Marks the best on validation, among settings that differ only in learning rate."""

    def rank(setting: Setting) -> tuple[int, float]:
        accuracy = setting.final("validation_accuracy")
        if accuracy.size and config.at(setting.trial).data.kind != "text":
            return setting.diverged, -accuracy.mean()
        return setting.diverged, setting.final("validation_loss").mean()

    candidates = [setting for setting in settings if setting.finished]
    if not candidates:
        return
    best = min(candidates, key=rank)
    best.chosen = True
    rates = [setting.trial.learning_rate for setting in settings]
    if len(rates) > 1:
        best.edge = {min(rates): "lowest", max(rates): "highest"}.get(best.trial.learning_rate)
