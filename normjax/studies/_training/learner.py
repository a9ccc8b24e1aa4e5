"""One architecture's compiled programs, shared by its seeds, folds, learning rates and warm-ups."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

import normjax
from normjax.studies._config import Config
from normjax.studies._data import Examples
from normjax.studies._models import Mlp, build_network
from normjax.studies._models.network import Shapes, Tree, Variables
from normjax.studies._models.norms import WRAPPERS
from normjax.studies._training import by_stages
from normjax.studies._training.objective import example_scores, mean_loss

EVALUATION_BATCH = 64
_NORMS_WITHOUT_WEIGHTS = ("none", "running", "mean-std", "local-response", "spectral")


class State(NamedTuple):
    variables: Variables
    optimizer: optax.OptState
    twin: Variables | None
    """The same model trained by the explicit stages, if the config measures that."""


class Learner:
    def __init__(self, config: Config, norm: str, shapes: Shapes) -> None:
        self.train = config.train
        self.norm = norm
        self.shapes = shapes
        self.network = build_network(config.model, norm, shapes)
        self._library = config.model.library
        self._decay_mask = self._find_decay_mask()
        self._steps: dict[int, jax.stages.Compiled] = {}  # by batch size
        self._score = jax.jit(self._score_batch, static_argnums=2)
        self._read = jax.jit(self._read_batch, static_argnums=2)
        self._jitted: dict[Callable[..., Any], Callable[..., Any]] = {}

    def _find_decay_mask(self) -> Callable[[Tree], Tree]:
        with warnings.catch_warnings():
            # The mask warns if it spares nothing, which such a trial means to happen.
            if self.norm in _NORMS_WITHOUT_WEIGHTS or not self.train.weight_decay:
                warnings.simplefilter("ignore", UserWarning)
            return self.network.decay_mask()

    def init(self, seed: int) -> State:
        variables = self.network.init(seed)
        twin = variables if "stages" in self.train.measure else None
        state = State(variables, self._optimizer(1.0).init(variables.params), twin)
        # The step reuses its input's memory, so no two leaves may share any.
        return jax.tree.map(np.array, state)

    def _optimizer(self, rate: jax.Array | float) -> optax.GradientTransformation:
        train = self.train
        if train.optimizer == "adam":
            return optax.adamw(rate, weight_decay=train.weight_decay, mask=self._decay_mask)
        return optax.chain(
            optax.add_decayed_weights(train.weight_decay, self._decay_mask),
            optax.sgd(rate, train.momentum or None),
        )

    def loss(self, params: Tree, moving: Tree, batch: Examples) -> tuple[jax.Array, Tree]:
        """The batch's loss in training mode, and the moving variables afterwards."""
        model = self.network.model(Variables(params, moving), training=True)
        return mean_loss(model, batch), self.network.variables_of(model).moving

    def _step(self, state: State, batch: Examples, rate: jax.Array) -> tuple[State, jax.Array]:
        params, moving = state.variables
        loss_and_gradients = jax.value_and_grad(self.loss, has_aux=True)
        (loss, moving), gradients = loss_and_gradients(params, moving, batch)
        updates, optimizer = self._optimizer(rate).update(gradients, state.optimizer, params)
        variables = Variables(optax.apply_updates(params, updates), moving)

        twin = state.twin
        if twin is not None:
            model = self.network.model(twin, training=True)
            assert isinstance(model, Mlp)
            by_stages.sgd_step(model, self.norm, batch, rate)
            twin = self.network.variables_of(model)
        return State(variables, optimizer, twin), loss

    def compiled_step(self, state: State, batch: Examples) -> jax.stages.Compiled:
        """`(state, batch, learning_rate) -> (state, loss)`, for batches of this size."""
        if batch.size not in self._steps:
            step = jax.jit(self._step, donate_argnums=0)
            self._steps[batch.size] = step.lower(state, batch, np.float32(0)).compile()
        return self._steps[batch.size]

    def implementation(self, step: jax.stages.Compiled) -> str:
        """What computes the norms, judged by the custom calls in the compiled program."""
        program = step.as_text() or ""
        if 'custom_call_target="normjax_cpu_' in program:
            return "CPU kernel"
        if 'custom_call_target="mosaic_gpu' in program:
            return "GPU kernel"
        if self.norm == "none":
            return "no norm"
        return "XLA" if self._library == "normjax" else "Flax on XLA"

    def apply(
        self, function: Callable[..., Any], variables: Variables, batch: Examples | np.ndarray
    ) -> Any:
        """Returns `function(model, batch)` in inference mode, as NumPy arrays. It compiles once."""

        def with_model(variables: Variables, batch: Examples | np.ndarray) -> Any:
            return function(self.network.model(variables), batch)

        if function not in self._jitted:
            self._jitted[function] = jax.jit(with_model)
        return jax.device_get(self._jitted[function](variables, batch))

    def readings(self, variables: Variables, batch: Examples, training: bool) -> normjax.Readings:
        """What `monitor_grad` reads at each norm. It changes no variable."""
        with warnings.catch_warnings():
            # It warns if it meets no norm, which a sweep over norms means to happen.
            if self.norm in ("none", *WRAPPERS):
                warnings.simplefilter("ignore", UserWarning)
            return jax.device_get(self._read(variables, batch, training))

    def _read_batch(
        self, variables: Variables, batch: Examples, training: bool
    ) -> normjax.Readings:
        model = self.network.model(variables, training=training)
        return self.network.readings(model, lambda model: mean_loss(model, batch))

    def scores(
        self, variables: Variables, examples: Examples, *, by_batch_statistics: bool = False
    ) -> dict[str, np.ndarray]:
        """Each example's loss and, for classes, whether it is right. In inference mode."""
        batches = []
        for start in range(0, examples.size, EVALUATION_BATCH):
            # The last batch is filled up with repeats, so that one program serves every split.
            batch = examples.take(np.arange(start, start + EVALUATION_BATCH) % examples.size)
            batches.append(jax.device_get(self._score(variables, batch, by_batch_statistics)))
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: examples.size], *batches)

    def _score_batch(
        self, variables: Variables, batch: Examples, by_batch_statistics: bool
    ) -> dict[str, jax.Array]:
        if by_batch_statistics:
            return example_scores(self.network.by_batch_statistics(variables), batch)
        return example_scores(self.network.model(variables), batch)
