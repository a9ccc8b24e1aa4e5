"""What is recorded at an evaluation: the scores, and what `train.measure` adds."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from normjax.studies._config import BATCH_NORMS
from normjax.studies._data import Dataset, Examples
from normjax.studies._example_scores import ExampleScores
from normjax.studies._models import ConvNet, Mlp, Transformer
from normjax.studies._models.network import Variables
from normjax.studies._sweep import Trial
from normjax.studies._training.learner import Learner, State
from normjax.studies._training.objective import baseline_scores, mean_loss, summarize

_GRADIENT_BATCHES = 8
_RECALIBRATION_EXAMPLES = 4096
_RECALIBRATION_BATCH = 256


def measure(
    learner: Learner, state: State, data: Dataset, trial: Trial, step: int, last: bool
) -> dict[str, float]:
    """One row of `metrics.csv`. `last` says whether the trial was planned to end at this step."""
    wanted = learner.train.measure
    variables = state.variables

    def coming_batches() -> Iterator[Examples]:
        return data.train.batches(trial.batch_size, trial.training_seed, step)

    row = _held_out_scores(learner, variables, data)
    if "statistics" in wanted and trial.norm in BATCH_NORMS:
        row |= learner.apply(_first_channel_statistics, variables, next(coming_batches()).inputs)
    if "monitor" in wanted:
        readings = learner.readings(variables, next(coming_batches()), training=True)
        for name, value in readings.scalars().items():
            row[f"monitor/{name}"] = value
    if "percentiles" in wanted:
        values = learner.apply(_last_unit_input, variables, data.validation.inputs)
        for percent in (15, 50, 85):
            row[f"percentile_{percent}"] = np.percentile(values, percent)
    if "layer-gradients" in wanted and step == 0:
        batches = itertools.islice(coming_batches(), _GRADIENT_BATCHES)
        gradients = [learner.apply(_layer_gradients, variables, batch) for batch in batches]
        for layer, gradient in enumerate(np.mean(gradients, axis=0), 1):
            row[f"gradient_norm_{layer}"] = float(np.linalg.norm(gradient))
    if "recalibrated" in wanted and trial.norm in BATCH_NORMS and last:
        recalibrated = _recalibrated(learner, variables, data)
        row |= _held_out_scores(learner, recalibrated, data, "recalibrated_")
    if state.twin is not None:
        row |= _held_out_scores(learner, state.twin, data, "stages_")
        row["stages_difference"] = _largest_difference(state.twin, variables)
    return {name: float(value) for name, value in row.items()}


def final_scores(learner: Learner, variables: Variables, data: Dataset, step: int) -> ExampleScores:
    """What a comparison with other trials needs: the score on each test example."""
    scores = learner.scores(variables, data.test)
    if not data.classes:
        metric, values = "rmse", scores["loss"] * np.square(data.label_std)
    elif data.test.labels.ndim > 1:
        metric, values = "loss", scores["loss"]  # a text, with a label at each position
    else:
        metric, values = "accuracy", scores["accuracy"]
    values = values.reshape(data.test.size, -1).mean(axis=1, dtype=np.float64)

    baseline: dict[str, float] = {}
    for split, examples in (("validation", data.validation), ("test", data.test)):
        means = summarize(baseline_scores(examples.labels, data), examples.labels, data)
        baseline |= {f"{split}_{name}": value for name, value in means.items()}
    return ExampleScores(step, data.fingerprint, metric, values, data.test_groups, baseline)


def _held_out_scores(
    learner: Learner, variables: Variables, data: Dataset, prefix: str = ""
) -> dict[str, float]:
    row = {}
    for split, examples in (("validation", data.validation), ("test", data.test)):
        scores = summarize(learner.scores(variables, examples), examples.labels, data)
        for name, score in scores.items():
            row[f"{prefix}{split}_{name}"] = score
    return row


def _largest_difference(first: Variables, second: Variables) -> float:
    differences = jax.tree.map(lambda a, b: np.abs(a - b).max(), *jax.device_get((first, second)))
    return np.max(jax.tree.leaves(differences))


def _first_channel_statistics(model: Mlp | ConvNet, inputs: jax.Array) -> dict[str, jax.Array]:
    block = model.blocks[0]
    channel = block.linear(model.prepare(inputs))[..., 0]
    return {
        "batch_mean": channel.mean(),
        "batch_std": channel.std(),
        "moving_mean": block.norm.mean[0],
        "moving_std": jnp.sqrt(block.norm.var[0]),
    }


def _last_unit_input(model: Mlp, inputs: jax.Array) -> jax.Array:
    """What the activation of the last hidden layer's first unit receives, for each example."""
    x = model.prepare(inputs)
    *earlier, last = model.blocks
    for block in earlier:
        x = block(x)
    return last.preactivation(x)[:, 0]


def _layer_gradients(model: Transformer, batch: Examples) -> jax.Array:
    """The gradient of each layer's second feed-forward matrix."""
    layers = nnx.grad(mean_loss)(model, batch)["layers"]
    return jnp.stack([layers[i]["contract"]["kernel"][...] for i in range(len(model.layers))])


def _recalibrated(learner: Learner, variables: Variables, data: Dataset) -> Variables:
    # Large batches, whatever the trial's: the aim is the statistics that inference will meet.
    size = min(_RECALIBRATION_BATCH, data.train.size)
    count = min(_RECALIBRATION_EXAMPLES, data.train.size) // size
    batches = itertools.islice(data.train.batches(size, seed=0), count)
    return learner.network.recalibrated(variables, [batch.inputs for batch in batches])
