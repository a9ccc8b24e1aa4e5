"""Lets a tool see what each norm layer receives, in either framework, while a model is traced."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from normjax._ops import arguments
from normjax._ops.moving import MovingStats
from normjax._ops.standardize import Form

# A Watcher, or None. It is part of every jit's cache key, so no trace goes unwatched.
WATCHER = jax.make_user_context(None)
# The name of a variable that a watcher may give a layer, to know it again. It is no weight.
TAG = "diagnosed_position"


class Sight(NamedTuple):
    """One call of a norm layer."""

    layer: Any
    x: jax.Array
    form: Form
    mask: Any = None
    moving: MovingStats | None = None
    frozen: bool = False
    training: bool = False  # whether a batch norm was asked to use the batch's statistics


class Watcher(Protocol):
    @property
    def by_batch(self) -> bool:
        """Whether batch norms use each batch's statistics. It outranks their mode."""

    def see(self, sight: Sight) -> jax.Array:
        """Gives a zero, which the layer must use, or `jax.grad` would drop the watcher's work."""


def show(layer: Any, x: Any, seen: jax.Array, form: Form, **more: Any) -> Any:
    """Shows `seen`, which the layer measures. Returns its input x, for it to go on with."""
    if WATCHER.value is None:
        return x
    zero = WATCHER.value.see(Sight(layer, seen, form, **more))
    x = arguments.array(x)
    return x + zero.astype(jnp.result_type(x))


def show_along(layer: Any, x: Any, axis: Any) -> Any:
    """`show`, for a layer with no parameters, whose channels are taken to lie on the last axis."""
    if WATCHER.value is None:
        return x
    x = arguments.array(x)
    axes = arguments.some_axes("axis", axis, x.shape)
    return show(layer, x, x, Form("mean_std_norm", axes, (x.ndim - 1,)))


def show_channels(
    layer: Any, x: jax.Array, seen: jax.Array, axes: tuple[int, ...], **more: Any
) -> jax.Array:
    """`show`, for a layer that stores statistics. While it is watched, it must store nothing."""
    if WATCHER.value is None:
        return x
    others = tuple(axis for axis in range(x.ndim) if axis not in axes)
    return show(layer, x, seen, Form("batch_norm", others, axes), **more)
