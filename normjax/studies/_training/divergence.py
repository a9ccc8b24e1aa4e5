"""Finding where a trial began to diverge, by replaying its steps since the last evaluation."""

import math
from typing import NamedTuple

import jax
import numpy as np

import normjax
from normjax.studies import _plan as plan
from normjax.studies._checkpoints import by_name
from normjax.studies._data import Dataset
from normjax.studies._limits import brief
from normjax.studies._models.network import Variables
from normjax.studies._sweep import Trial
from normjax.studies._training.learner import EVALUATION_BATCH, Learner, State


class Start(NamedTuple):
    """The last evaluation at which all was finite."""

    step: int
    state: State
    schedule_end: int


def not_finite(state: State) -> list[str]:
    """The names of the arrays that hold an inf or a NaN."""
    arrays = by_name(jax.device_get(state))
    return [name for name, array in arrays.items() if not np.isfinite(array).all()]


def find_beginning(learner: Learner, trial: Trial, data: Dataset, start: Start, stop: int) -> str:
    """A line that says where, then the evidence. `stop` is the step at which the trial ended."""
    try:
        return _replay(learner, trial, data, start, stop)
    except Exception as error:
        # The trial's last checkpoint is not yet saved, and must not be lost for a report's sake.
        return f"It began after step {start.step}.\nThe model could not be examined: {error!r}"


def _replay(learner: Learner, trial: Trial, data: Dataset, start: Start, stop: int) -> str:
    state = start.state
    batches = data.train.batches(trial.batch_size, trial.training_seed, start.step)
    for step, batch in zip(range(start.step, stop), batches, strict=False):
        before = jax.tree.map(np.array, state.variables)  # The step overwrites its input.
        rate = plan.learning_rate(learner.train, trial, step, start.schedule_end)
        state, loss = learner.compiled_step(state, batch)(state, batch, rate)
        broken = not_finite(state)
        if not math.isfinite(loss):
            symptom = f"with a loss of {float(loss)}"
        elif broken:
            symptom = f"whose loss was finite, but whose update broke {brief(broken)}"
        else:
            continue
        readings = learner.readings(before, batch, training=True)
        return _describe(f"It began in step {step + 1}", symptom, readings)
    return _in_inference(learner, state.variables, data, stop)


def _in_inference(learner: Learner, variables: Variables, data: Dataset, step: int) -> str:
    losses = learner.scores(variables, data.validation)["loss"]
    finite = np.isfinite(losses).reshape(len(losses), -1).all(axis=1)
    if finite.all():
        return f"It had diverged by step {step}, but did not when its steps were replayed."
    batch = data.validation.take(np.flatnonzero(~finite)[:EVALUATION_BATCH])
    readings = learner.readings(variables, batch, training=False)
    when = f"Training stayed finite, and it began on the validation split after step {step}"
    return _describe(when, "with a loss that is not finite", readings)


def _describe(when: str, symptom: str, readings: normjax.Readings) -> str:
    report = readings.report()
    where = f"at the norm {report.first}" if report.first else symptom
    return f"{when}, {where}.\n`monitor_grad` reports:\n\n{report}"
