"""How large an array is, measured so that neither its squares nor a NaN are lost."""

import math
from collections.abc import Callable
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
    """In float32 or wider."""
    real = jnp.abs(array) if jnp.iscomplexobj(array) else array
    wide = statistics_dtype(real.dtype)
    if real.size == 0:
        return Size(jnp.zeros((), wide), jnp.zeros((), wide))
    top = jnp.max(jnp.abs(real.astype(wide)))

    def rms_in_units_of(unit: float) -> jax.Array:
        return jnp.sqrt(jnp.mean(jnp.square(real.astype(wide) * (1 / unit)))) * unit

    # Dividing by `top` would take a GPU a second pass, so three units share the dtype's range.
    exponent = jnp.finfo(wide).maxexp
    edge, unit = math.ldexp(1, exponent * 5 // 16), math.ldexp(1, exponent * 11 // 16)

    def rescaled() -> jax.Array:
        return jnp.where(top > 1, rms_in_units_of(unit), rms_in_units_of(1 / unit))

    rms = rms_in_units_of(1.0)
    if real.dtype != jnp.float16:  # whose squares all fit
        rms = rarely((top > edge) | ((top < 1 / edge) & (top > 0)), rescaled, rms)
    return Size(jnp.where(jnp.isnan(rms), jnp.nan, top), rms)


def rarely(condition: jax.Array, compute: Callable[[], jax.Array], usual: jax.Array) -> jax.Array:
    """`compute()` if the condition holds, or else `usual`.

    A CPU reads an array once for each sum, and branches for nothing. A GPU takes many sums in one
    pass, and waits for the host at a branch.
    """
    return lax.platform_dependent(
        cpu=lambda: lax.cond(condition, compute, lambda: usual),
        default=lambda: jnp.where(condition, compute(), usual),
    )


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
