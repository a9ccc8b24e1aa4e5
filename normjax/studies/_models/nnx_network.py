"""An NNX model as a `Network`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

import normjax.nnx
import normjax.optim
from normjax.studies._models.network import Model, Score, Tree, Variables


class NnxNetwork:
    def __init__(self, build: Callable[[int], nnx.Module]) -> None:
        """`build` makes the model from a seed."""
        self._build = build
        self._abstract = nnx.eval_shape(lambda: build(0))
        self._is_key = jax.tree.map(_is_key, _split(self._abstract))
        self._abstract.train()
        self._training_graph = nnx.graphdef(self._abstract)
        self._abstract.eval()
        self._inference_graph = nnx.graphdef(self._abstract)
        self.has_batch_norms = bool(_batch_norms(self._abstract))

    def init(self, seed: int) -> Variables:
        return self.variables_of(self._build(seed))

    def model(self, variables: Variables, *, training: bool = False) -> Any:
        def restore_key(is_key: bool, array: jax.Array) -> jax.Array:
            return jax.random.wrap_key_data(array) if is_key else array

        graph = self._training_graph if training else self._inference_graph
        return nnx.merge(graph, *jax.tree.map(restore_key, self._is_key, variables))

    def variables_of(self, model: nnx.Module) -> Variables:
        # A random key, such as dropout's, is held as its plain array, which NumPy can store.
        def plain(array: jax.Array) -> jax.Array:
            return jax.random.key_data(array) if _is_key(array) else array

        return jax.tree.map(plain, _split(model))

    def by_batch_statistics(self, variables: Variables) -> Model:
        model = self.model(variables)
        for layer in _batch_norms(model):
            layer.use_running_average = False
        return model

    def readings(self, model: nnx.Module, loss: Callable[[Model], jax.Array]) -> normjax.Readings:
        _, readings = normjax.monitor_grad(loss)(model)
        return readings

    def decay_mask(self) -> Callable[[Tree], Tree]:
        return normjax.optim.weight_decay_mask(self._abstract)

    def recalibrated(self, variables: Variables, batches: Sequence[np.ndarray]) -> Variables:
        model = self.model(variables)
        normjax.nnx.recalibrate(model, batches)
        return self.variables_of(model)

    def diagnose(self, variables: Variables, batches: Sequence[np.ndarray], score: Score) -> str:
        report = normjax.nnx.diagnose(
            self.model(variables),
            batches,
            show=False,
            score=lambda model: score(self.variables_of(model)),
        )
        return str(report)


def _split(model: nnx.Module) -> Variables:
    params, others = nnx.state(model, nnx.Param, ...)
    return Variables(nnx.to_pure_dict(params), nnx.to_pure_dict(others))


def _is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _batch_norms(model: nnx.Module) -> list[nnx.BatchNorm]:
    return [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.BatchNorm)]
