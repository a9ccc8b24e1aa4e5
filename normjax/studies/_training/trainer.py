"""The training loop of one trial."""

import math
import time
from collections.abc import Callable

import jax
import numpy as np

from normjax.studies import _plan as plan
from normjax.studies._checkpoints import Checkpoints
from normjax.studies._data import Dataset
from normjax.studies._models.network import Variables
from normjax.studies._record import Record
from normjax.studies._sweep import Trial
from normjax.studies._training.divergence import Start, find_beginning, not_finite
from normjax.studies._training.learner import Learner
from normjax.studies._training.measures import measure
from normjax.studies._training.modes import diagnosis


def train(
    learner: Learner,
    trial: Trial,
    data: Dataset,
    record: Record | None,
    checkpoints: Checkpoints,
    advance: Callable[[int], object],
    evaluated: Callable[[Record], object],
    finished: Callable[[Variables], object],
) -> Record:
    """Goes on from the checkpoint of `record`, or starts.

    `advance` is told of the steps done, `evaluated` of each evaluation, and `finished` of the final
    variables, before the checkpoint that says that they are final.

    A step depends only on the state and the step's number, which is why a resumed trial ends
    exactly as an unbroken one does.
    """
    settings = learner.train
    total = plan.total_steps(settings, trial.batch_size, data.train.size)
    state = learner.init(trial.training_seed)
    if record is None:
        record = Record([{"step": 0, **measure(learner, state, data, trial, 0, last=False)}])
    else:
        state = checkpoints.state(like=state)
    advance(record.step)
    evaluated(record)

    batches = data.train.batches(trial.batch_size, trial.training_seed, record.step)
    step = learner.compiled_step(state, data.train.take(slice(trial.batch_size)))
    record.ran_on(learner.implementation(step))
    saved_at = time.monotonic()
    for stop in plan.stops(settings, trial.batch_size, data.train.size):
        if stop.step <= record.step:
            continue
        # A copy, since the step overwrites its input. If the trial diverges, we replay from here.
        start = Start(record.step, jax.tree.map(np.array, state), stop.end)
        reached, losses = record.step, 0.0
        while reached < stop.step and math.isfinite(losses):
            rate = plan.learning_rate(settings, trial, reached, stop.end)
            state, loss = step(state, next(batches), rate)
            reached += 1
            losses += float(loss)
            advance(1)
        row = {"step": reached, "train_loss": losses / (reached - record.step)}
        row |= measure(learner, state, data, trial, reached, last=reached == stop.end)
        record.rows.append(row)

        if not_finite(state) or not math.isfinite(row["train_loss"] + row["validation_loss"]):
            record.status = "diverged"
            record.divergence = find_beginning(learner, trial, data, start, reached)
        elif reached == total:
            record.status = "finished"
            record.diagnosis = diagnosis(learner, state.variables, data)
            finished(state.variables)
        if record.ended or time.monotonic() - saved_at >= settings.checkpoint_seconds:
            checkpoints.save(state, record)
            saved_at = time.monotonic()
        evaluated(record)
        if record.ended:
            break
    return record
