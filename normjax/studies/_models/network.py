"""What training needs of a model, whether it is written in NNX or in Linen."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

import normjax

Tree = dict[str, Any]  # nested dicts of arrays
# Maps a batch of inputs to outputs. In training mode, a call updates its own moving variables.
Model = Callable[[jax.Array], jax.Array]


class Variables(NamedTuple):
    """Plain dicts of arrays: they cost little to pass to `jit`, and outlive Flax's classes."""

    params: Tree
    moving: Tree
    """All that changes without a gradient: moving statistics, and the keys for dropout."""


Score = Callable[[Variables], float]  # Higher is better.


class Shapes(NamedTuple):
    """What a model must know of its data."""

    input_shape: tuple[int, ...]
    input_dtype: np.dtype
    outputs: int


class Network(Protocol):
    """An architecture with its norm, apart from the values of its variables."""

    has_batch_norms: bool

    def init(self, seed: int) -> Variables: ...

    def model(self, variables: Variables, *, training: bool = False) -> Model: ...

    def variables_of(self, model: Any) -> Variables:
        """The variables of a model that `model` returned, as they are after its calls."""

    def by_batch_statistics(self, variables: Variables) -> Model:
        """The model in inference mode, but for its batch norms. Dropout stays off."""

    def readings(self, model: Any, loss: Callable[[Model], jax.Array]) -> normjax.Readings:
        """What `monitor_grad` reads at each norm, for the loss of a model that `model` returned."""

    def decay_mask(self) -> Callable[[Tree], Tree]: ...

    def recalibrated(self, variables: Variables, batches: Sequence[np.ndarray]) -> Variables: ...

    def diagnose(self, variables: Variables, batches: Sequence[np.ndarray], score: Score) -> str:
        """The report of `diagnose`, which tries its advice by `score`."""
