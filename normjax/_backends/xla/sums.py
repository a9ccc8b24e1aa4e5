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
    last_kept = max(kept, default=-1)
    outer = tuple(axis for axis in range(last_kept) if axis not in kept)
    inner = tuple(range(last_kept + 1, values.ndim))
    rows = math.prod(values.shape[axis] for axis in outer)
    length = math.prod(values.shape[axis] for axis in inner)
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
    """The sets along `axes` of an array of `shape`. A set's elements share a mean and variance.

    Group norm splits the channels into `channel_axis` and the axis after it. Arithmetic on large
    arrays runs with the two joined again, since a reshape beside a convolution costs a copy.
    """

    shape: tuple[int, ...]
    axes: tuple[int, ...]
    channel_axis: int | None = None

    @property
    def joined_axes(self) -> tuple[int, ...]:
        """The axes of a joined array that lie wholly within a set."""
        at = self.channel_axis
        if at is None:
            return self.axes
        before = [axis for axis in self.axes if axis < at]
        after = [axis - 1 for axis in self.axes if axis > at + 1]
        return (*before, *after)

    def join(self, array: Any) -> Any:
        """An array, or None, with one axis of channels. A group's value is repeated for each."""
        at = self.channel_axis
        if at is None or array is None:
            return array
        before, pair, after = array.shape[:at], array.shape[at : at + 2], array.shape[at + 2 :]
        if pair != (1, 1):
            pair = self.shape[at : at + 2]
        array = jnp.broadcast_to(array, before + pair + after)
        return array.reshape(*before, math.prod(pair), *after)

    def split(self, array: jax.Array) -> jax.Array:
        """Undoes `join`, for an array that has every channel."""
        at = self.channel_axis
        if at is None:
            return array
        return array.reshape(array.shape[:at] + self.shape[at : at + 2] + array.shape[at + 1 :])

    def sum_to(self, joined: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Sums a joined array to a shape that has the channels split."""
        at = self.channel_axis
        if at is not None:  # first by channel, so that only a small array is reshaped
            joined = sum_to_shape(joined, (*shape[:at], joined.shape[at], *shape[at + 2 :]))
        return sum_to_shape(self.split(joined), shape)
