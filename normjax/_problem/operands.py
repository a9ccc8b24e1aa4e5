"""A problem's arrays. Each has x's rank, and along each axis either x's size or 1."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Moments(NamedTuple):
    """The statistics of each set: x's shape, with 1 along the problem's axes.

    The mean is `shift + offset`. One float cannot hold it to a small part of a standard deviation
    when the data lie far from 0. A set with no valid element has zeros here.
    """

    count: jax.Array  # type: ignore[assignment]
    shift: jax.Array
    offset: jax.Array
    var: jax.Array


class Operands(NamedTuple):
    """A problem's inputs. `OPERANDS` describes each."""

    x: jax.Array
    scale: jax.Array | None = None
    bias: jax.Array | None = None
    epsilon: jax.Array | None = None
    mask: jax.Array | None = None
    residual: jax.Array | None = None
    moments: Moments | None = None  # constants to use in place of x's own: inference
    modulation_scale: jax.Array | None = None
    modulation_shift: jax.Array | None = None
    shortcut: jax.Array | None = None
    gate_before: jax.Array | None = None
    gate: jax.Array | None = None
    input_bias: jax.Array | None = None  # never beside a mask, a residual or a gate before

    def but(self, changes: Mapping[str, Any]) -> "Operands":
        return self._replace(**changes)

    @property
    def small_modulation(self) -> list[jax.Array]:
        """The modulation, if it can become part of a scale and bias that are smaller than x."""
        parts = [
            each for each in (self.modulation_scale, self.modulation_shift) if each is not None
        ]
        shapes = (each.shape for each in (self.scale, self.bias, *parts) if each is not None)
        return [] if not parts or jnp.broadcast_shapes(*shapes) == self.x.shape else parts


class Role(NamedTuple):
    """How casts, batching and gradients treat an operand."""

    broadcasts: bool  # or else it has an entry for every element, or for every set
    # "wide" is that of statistics, though a large operand in half precision stays as it is.
    dtype: Literal["x", "wide", "real", "own"]
    gradient: Literal["backward", "autodiff"] | None  # from a back end, or from the plain formula
    padded: bool = False  # like x, it may hold a NaN outside the mask, which is read as 0


OPERANDS = {
    "x": Role(False, "x", "backward"),
    "scale": Role(True, "wide", "backward"),
    "bias": Role(True, "wide", "backward"),
    "epsilon": Role(True, "real", "autodiff"),
    "mask": Role(True, "own", None),
    "residual": Role(False, "x", None),  # shares x's
    "moments": Role(False, "wide", "autodiff"),
    "modulation_scale": Role(True, "wide", "backward"),
    "modulation_shift": Role(True, "wide", "backward"),
    "shortcut": Role(True, "wide", "backward", padded=True),
    "gate_before": Role(True, "wide", "backward", padded=True),
    "gate": Role(True, "wide", "backward", padded=True),
    "input_bias": Role(True, "wide", "backward"),
}

Wanted = frozenset[str]  # the operands whose gradients a backward pass has to compute
Gradients = dict[str, jax.Array]  # those gradients, each in its operand's shape and dtype


class Results(NamedTuple):
    """A problem's outputs."""

    y: jax.Array
    total: jax.Array | None = None  # x + residual, when there is a residual
    moments: Moments | None = None  # when the problem returns moments


class Cotangents(NamedTuple):
    """What a backward pass receives. Its x is the forward pass's total, and it has no residual."""

    y: jax.Array
    total: jax.Array | None = None  # added to x's gradient


def only_wanted(wanted: Wanted, **gradients: Any) -> Gradients:
    return {name: gradients[name] for name in sorted(wanted)}


def statistics_dtype(dtype: Any) -> np.dtype:
    """The dtype that arithmetic on an array of `dtype` runs in: float32 or wider."""
    dtype = np.dtype(dtype)
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def set_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of an array with one value for each set."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
