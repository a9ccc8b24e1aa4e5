"""How large an array is, measured so that neither its squares nor a NaN are lost."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from normjax._problem.operands import statistics_dtype


class Size(NamedTuple):
    """The largest magnitude, and the root mean square. Both are NaN if any element is."""

    max: jax.Array
    rms: jax.Array


@jax.jit
def size_of(array: jax.Array) -> Size:
    """In float32 or wider, and in one pass over the array."""
    magnitudes = jnp.abs(array)
    magnitudes = magnitudes.astype(statistics_dtype(magnitudes.dtype))
    top = jnp.max(magnitudes, initial=0)

    def rms_in_units_of(unit: float) -> jax.Array:
        total = jnp.sum(jnp.square(magnitudes * (1 / unit)))
        return jnp.sqrt(total / jnp.maximum(magnitudes.size, 1.0)) * unit

    rms = rms_in_units_of(1.0)
    if array.dtype != jnp.float16:  # whose squares all fit
        # Dividing by `top` would take a second pass, so three units share the dtype's range.
        exponent = jnp.finfo(magnitudes.dtype).maxexp
        edge, unit = math.ldexp(1, exponent * 5 // 16), math.ldexp(1, exponent * 11 // 16)
        rms = jnp.where(top > edge, rms_in_units_of(unit), rms)
        rms = jnp.where(top < 1 / edge, rms_in_units_of(1 / unit), rms)
    return Size(jnp.where(jnp.isnan(rms), jnp.nan, top), rms)


def largest(values: jax.Array, axis: int | None = None) -> jax.Array:
    """`jnp.max` of values that are not negative. XLA's own can pass over a NaN on a CPU."""
    spoiled = jnp.isnan(values).any(axis)
    return jnp.where(spoiled, jnp.nan, jnp.max(values, axis, initial=0))


def pooled(parts: Size) -> Size:
    """The size of a whole, from those of its equal parts along the last axis."""
    top = largest(parts.rms, -1)
    unit = jnp.where(jnp.isfinite(top) & (top > 0), top, 1)
    # XLA divides by multiplying with a reciprocal, which is 0 for the very largest numbers.
    root = jnp.sqrt(unit)[..., None]
    shares = lax.optimization_barrier(parts.rms / root) / root
    return Size(largest(parts.max, -1), jnp.sqrt(jnp.mean(jnp.square(shares), -1)) * unit)
