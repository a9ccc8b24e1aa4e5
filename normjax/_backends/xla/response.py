"""The forward and backward formulas of local response norm."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import lax

from normjax._backends.xla.moments import squared_magnitude
from normjax._backends.xla.sums import nan_if_infinite
from normjax._problem.operands import (
    Cotangents,
    Gradients,
    Operands,
    Results,
    Wanted,
    statistics_dtype,
)
from normjax._problem.problems import Response

# Shifted slices fuse into one loop, but the program grows with the window.
_MOST_SLICES = 16


def forward(problem: Response, operands: Operands) -> Results:
    x = operands.x.astype(statistics_dtype(operands.x.dtype))
    _, factor = _base_and_factor(problem, x)
    return Results((x * factor.astype(x.dtype)).astype(problem.dtype))


def backward(
    problem: Response, operands: Operands, saved: None, cotangents: Cotangents, wanted: Wanted
) -> Gradients:
    x, dy = operands.x, cotangents.y
    wide = x.astype(statistics_dtype(x.dtype))
    base, factor = _base_and_factor(problem, wide)
    direct = dy.astype(wide.dtype) * factor
    # An element lies in the windows of the mirror image of its own.
    spread = _window_sum(direct * wide / base, problem.axes, problem.after, problem.before)
    return {"x": (direct - 2 * problem.coefficient * problem.beta * wide * spread).astype(x.dtype)}


def _base_and_factor(problem: Response, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`base = kappa + coefficient * S`, and `base ** -beta`, which multiplies x."""
    squares = _window_sum(squared_magnitude(x), problem.axes, problem.before, problem.after)
    base = nan_if_infinite(problem.kappa + problem.coefficient * squares)
    if problem.kappa > 0:
        return base, _inverse_power(base, problem.beta)
    # Without kappa, a window of zeros would give 0 / 0.
    all_zero = (base == 0) & (x == 0)
    base = jnp.where(all_zero, 1, base)
    return base, jnp.where(all_zero, 0, _inverse_power(base, problem.beta))


def _inverse_power(base: jax.Array, beta: float) -> jax.Array:
    """`base ** -beta`, by roots for the usual values, since a general power is slow."""
    if beta == 0.5:
        return lax.rsqrt(base)
    if beta == 0.75:
        root = lax.rsqrt(base)
        return root * lax.sqrt(root)
    return 1 / base if beta == 1 else base**-beta


def _window_sum(values: jax.Array, axes: tuple[int, ...], before: int, after: int) -> jax.Array:
    """Sums each window afresh: a running sum would cancel after one large value."""
    size = before + after + 1
    for axis in axes:
        padding = [(before, after) if each == axis else (0, 0) for each in range(values.ndim)]
        if size > _MOST_SLICES:
            window = [size if each == axis else 1 for each in range(values.ndim)]
            values = lax.reduce_window(values, 0.0, lax.add, window, [1] * values.ndim, padding)
        else:
            padded, length = jnp.pad(values, padding), values.shape[axis]
            slices = (lax.slice_in_dim(padded, i, i + length, axis=axis) for i in range(size))
            values = functools.reduce(operator.add, slices)
    return values
