"""Sums over sets and parameters, in forms that XLA compiles accurately and cheaply."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_MOST_ROWS_IN_ORDER = 256


def nan_if_infinite(x: jax.Array) -> jax.Array:
    """Keeps an overflowed sum of squares from scaling everything to a plausible 0."""
    return x + 0 * lax.stop_gradient(x)


def sum_along(values: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """A sum that keeps its axes, in a form that XLA adds as a tree.

    XLA's CPU code adds in order, and loses digits, when a kept axis of size 1 comes first or when
    a kept axis lies between many rows and a summed last axis.
    """
    kept = [axis for axis, size in enumerate(values.shape) if axis not in axes and size != 1]
    outer = tuple(axis for axis in range(max(kept, default=0)) if axis not in kept)
    inner = tuple(axis for axis in range(values.ndim) if axis not in (*kept, *outer))
    rows, length = (math.prod(values.shape[axis] for axis in each) for each in (outer, inner))
    if length == 1 or (isinstance(rows, int) and rows <= _MOST_ROWS_IN_ORDER):
        return jnp.sum(values, outer + inner, keepdims=True)
    # Axis 0 is often sharded, and devices should exchange only the final sums.
    first, second = (inner, outer) if 0 in axes else (outer, inner)
    partial = jnp.sum(values, first, keepdims=True)
    # This changes no value, but keeps XLA from merging the two sums.
    partial = jnp.where(partial == partial, partial, partial + 1)
    return jnp.sum(partial, second, keepdims=True)


def sum_to_shape(values: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Undoes a broadcast from `shape`."""
    axes = tuple(axis for axis, size in enumerate(shape) if size != values.shape[axis])
    return sum_along(values, axes) if axes else values


class Sets(NamedTuple):
    """The sets along `axes` of an array of `shape`.

    Group norm splits the channels into `channel_axis` and the axis after it. Arithmetic on large
    arrays runs with the two joined again, since a reshape beside a convolution costs a copy.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    channel_axis: int | None = None

    @property
    def joined_axes(self) -> tuple[int, ...]:
        """The axes of a joined array that lie wholly within a set."""
        if (at := self.channel_axis) is None:
            return self.axes
        return tuple(axis - (axis > at) for axis in self.axes if axis not in (at, at + 1))

    def join(self, array: Any) -> Any:
        if (at := self.channel_axis) is None or array is None:
            return array
        before, pair, after = array.shape[:at], array.shape[at : at + 2], array.shape[at + 2 :]
        pair = pair if pair == (1, 1) else self.shape[at : at + 2]
        array = jnp.broadcast_to(array, before + pair + after)
        return array.reshape(*before, math.prod(pair), *after)

    def split(self, array: jax.Array) -> jax.Array:
        """Undoes `join`, for an array that has every channel."""
        if (at := self.channel_axis) is None:
            return array
        return array.reshape(array.shape[:at] + self.shape[at : at + 2] + array.shape[at + 1 :])

    def sum_to(self, joined: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Sums a joined array to a shape that has the channels split."""
        if (at := self.channel_axis) is not None:
            joined = sum_to_shape(joined, (*shape[:at], joined.shape[at], *shape[at + 2 :]))
        return sum_to_shape(self.split(joined), shape)
