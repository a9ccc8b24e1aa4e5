"""The loss and the scores: cross-entropy for classes, and squared error for quantities."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from normjax.studies._data import Dataset, Examples
from normjax.studies._models.network import Model


def example_scores(model: Model, batch: Examples) -> dict[str, jax.Array]:
    outputs = jnp.asarray(model(jnp.asarray(batch.inputs)))
    outputs = outputs.astype(jnp.promote_types(outputs.dtype, jnp.float32))
    if jnp.issubdtype(batch.labels.dtype, jnp.floating):
        return {"loss": (outputs.reshape(batch.labels.shape) - batch.labels) ** 2}
    return {
        "loss": optax.softmax_cross_entropy_with_integer_labels(outputs, batch.labels),
        "accuracy": outputs.argmax(axis=-1) == batch.labels,
    }


def mean_loss(model: Model, batch: Examples) -> jax.Array:
    return example_scores(model, batch)["loss"].mean()


def baseline_scores(labels: np.ndarray, data: Dataset) -> dict[str, np.ndarray]:
    """`example_scores` of a model that ignores its inputs, and knows the training labels."""
    if not data.classes:
        return {"loss": np.square(labels)}  # They are standardized, so it predicts 0.
    # One more of each, so that a class that training lacks has a finite loss.
    counts = 1 + np.bincount(data.train.labels.ravel(), minlength=len(data.classes))
    return {"loss": -np.log(counts / counts.sum())[labels], "accuracy": labels == counts.argmax()}


def summarize(scores: dict[str, np.ndarray], labels: np.ndarray, data: Dataset) -> dict[str, float]:
    """The means of `example_scores` and, for regression, the error in the labels' units and R²."""
    means = {name: float(values.mean(dtype=np.float64)) for name, values in scores.items()}
    if not data.classes:
        errors = scores["loss"].mean(axis=0, dtype=np.float64)
        means["rmse"] = float(np.sqrt(np.mean(errors * np.square(data.label_std))))
        if np.ptp(labels, axis=0).all():
            means["r2"] = float(np.mean(1 - errors / labels.var(axis=0, dtype=np.float64)))
    return means
