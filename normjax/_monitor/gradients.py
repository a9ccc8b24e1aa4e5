"""Reads a gradient in the backward pass, and hands its size out as the cotangent of a probe."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from normjax._jax import control
from normjax._monitor.sizes import Size, size_of
from normjax._problem.operands import statistics_dtype

# By the number of the entry. Each has a record's leading axes, then the two numbers of a `Size`.
Probes = dict[int, jax.Array]


def probe(leading: tuple[int, ...], dtype: Any) -> jax.Array:
    """For the gradient of an array of this dtype."""
    wide = statistics_dtype(jnp.finfo(dtype).dtype)
    return control.varying_everywhere(jnp.zeros((*leading, len(Size._fields)), wide))


def size_in(cotangent: jax.Array) -> Size:
    """What the backward pass left in a probe's cotangent."""
    return Size(cotangent[..., 0], cotangent[..., 1])


def tapped(array: jax.Array, probe: jax.Array) -> jax.Array:
    """The array itself, with its own gradient."""
    # The probe must have the type of the cotangent that is made for it under the present mesh.
    return _tapped(array, control.in_any_mesh(lambda each: each, probe))


@jax.custom_vjp
def _tapped(array: jax.Array, probe: jax.Array) -> jax.Array:
    return array


def _forward(array: CustomVJPPrimal, probe: CustomVJPPrimal) -> tuple[jax.Array, None]:
    return array.value, None


def _backward(_: None, gradient: jax.Array | SymbolicZero) -> tuple[Any, Any]:
    # Zeros that were written out would turn an infinity before them into NaN.
    if isinstance(gradient, SymbolicZero):
        return None, None
    with jax.named_scope("monitor"):
        size = control.in_any_mesh(size_of, lax.stop_gradient(gradient))
        return gradient, control.varying_everywhere(jnp.stack(size)[None])


_tapped.defvjp(_forward, _backward, symbolic_zeros=True)
