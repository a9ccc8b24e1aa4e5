"""A finished trial's score on each test example: `example_scores/TRIAL.npz` in the run's folder."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from normjax.studies._errors import StudyError
from normjax.studies._files import write_whole
from normjax.studies._run_folder import RunFolder
from normjax.studies._sweep import Trial


class ExampleScores(NamedTuple):
    step: int
    fingerprint: str
    """Of the data. Trials with the same one, and the same fold, have the same test examples."""
    metric: str
    """One of "accuracy", "loss" and "rmse", without the split."""
    values: np.ndarray
    """For each example: 1 if it is right, or its loss, or its squared error in label units."""
    groups: np.ndarray | None
    baseline: dict[str, float]
    """What the commonest class or the mean scores on the same splits, by the names of metrics."""


def _path(folder: RunFolder, trial: Trial) -> Path:
    return folder.path / "example_scores" / f"{trial.name}.npz"


def write(folder: RunFolder, trial: Trial, scores: ExampleScores) -> None:
    arrays: dict[str, Any] = scores._asdict() | {"baseline": json.dumps(scores.baseline)}
    if scores.groups is None:
        del arrays["groups"]
    file = io.BytesIO()
    np.savez_compressed(file, **arrays)
    path = _path(folder, trial)
    path.parent.mkdir(exist_ok=True)
    write_whole(path, file.getvalue())


def read(folder: RunFolder, trial: Trial, step: int) -> ExampleScores | None:
    """None if the trial has none at this step, as in a folder of format 1 or 2."""
    path = _path(folder, trial)
    if not path.exists():
        return None
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as saved:
            scores = ExampleScores(
                int(saved["step"]),
                str(saved["fingerprint"]),
                str(saved["metric"]),
                saved["values"],
                saved.get("groups"),
                json.loads(str(saved["baseline"])),
            )
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError) as error:
        raise StudyError(
            f"{path} is damaged ({error!r}). Delete it, and `normjax train {folder.path}` writes "
            "it again from the trial's checkpoint."
        ) from None
    return scores if scores.step == step else None
