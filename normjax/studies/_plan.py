"""How long a trial trains, at what learning rates, and when it is evaluated."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from normjax.studies._config import Train
from normjax.studies._sweep import Trial


class Stop(NamedTuple):
    """A step after which the trial is evaluated."""

    step: int
    end: int
    """Where the trial was to end when this step was planned. The schedule runs up to there."""


def _steps(length: float, train: Train, batch_size: int, examples: int) -> int:
    """`length` is in steps or in epochs, as the config's is."""
    steps_in_a_unit = 1 if train.steps else examples // batch_size
    return max(1, round(length * steps_in_a_unit))


def total_steps(train: Train, batch_size: int, examples: int) -> int:
    return _steps(train.length, train, batch_size, examples)


def stops(train: Train, batch_size: int, examples: int) -> Iterator[Stop]:
    """A seed added to an extended run goes the same way as the others: by each earlier end."""
    reached = 0
    for length in (*train.extended_from, train.length):
        end = _steps(length, train, batch_size, examples)
        count = min(end, train.evaluations)
        for index in range(1, count + 1):
            step = end * index // count
            if step > reached:
                yield Stop(step, end)
        reached = end


def learning_rate(train: Train, trial: Trial, step: int, end: int) -> np.float32:
    """The schedule from step 0 to `end`, times a linear warm-up."""
    done = step / end
    decay = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    warmup = min(1, (step + 1) / max(1, trial.warmup_steps))
    peak = trial.learning_rate * trial.batch_size / (train.reference_batch_size or trial.batch_size)
    return np.float32(peak * warmup * decay[train.schedule])
