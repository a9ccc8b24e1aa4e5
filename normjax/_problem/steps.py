"""The steps around a norm, each defined once, by the name of its operand or option."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Step = Callable[[jax.Array, Any], jax.Array]  # from the value so far, and the step's setting


def _jax_relu(z: jax.Array) -> jax.Array:
    return jax.nn.relu(z)  # looked up at each call, since exporters put their own in its place


@jax.custom_jvp
def _relu(z: jax.Array) -> jax.Array:
    """Its slope at NaN is NaN, not 0, so that a spoiled output has no plausible gradient."""
    return _jax_relu(z)


@_relu.defjvp
def _relu_jvp(args: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (z,), (tangent,) = args, tangents
    fixed = lax.stop_gradient(z)
    one_or_nan = jnp.where(fixed == fixed, 1, fixed)
    return _relu(z), jnp.where(fixed <= 0, 0, tangent * one_or_nan)


def _gelu(z: jax.Array) -> jax.Array:
    """`jax.nn.gelu` through a sigmoid: the derivative of its tanh loses digits in the tails."""
    return z * jax.nn.sigmoid(2 * math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": _relu,
    "silu": jax.nn.silu,
    "gelu": _gelu,
}
_FUSED_ACTIVATIONS = ACTIVATIONS | {"jax_relu": _jax_relu}


def activate(z: jax.Array, activation: str | Callable[[jax.Array], jax.Array] | None) -> jax.Array:
    if isinstance(activation, str):
        activation = _FUSED_ACTIVATIONS[activation]
    return z if activation is None else activation(z)


def round_to(value: jax.Array, dtype: np.dtype) -> jax.Array:
    """A wide value as a narrower dtype would hold it. Derivatives pass through, and stay wide."""
    if value.dtype.itemsize <= dtype.itemsize:
        return value
    exact = lax.stop_gradient(value)
    rounded = exact.astype(dtype).astype(value.dtype)
    # XLA may drop a pair of casts, but never this.
    rounded = lax.reduce_precision(rounded, 8, jnp.finfo(dtype).nmant)
    return rounded + (value - exact)


def _add_input_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    """The bias of the layer before the norm. That layer rounds the sum to its own dtype."""
    return x + bias.astype(x.dtype)


def _gate(value: jax.Array, z: jax.Array) -> jax.Array:
    return value * jax.nn.silu(z)


# In order. A residual is added before all of these.
BEFORE: dict[str, Step] = {"input_bias": _add_input_bias, "gate_before": _gate}
AFTER: dict[str, Step] = {
    "rounding": round_to,
    "scale": operator.mul,
    "bias": operator.add,
    "modulation_scale": lambda value, scale: value * (1 + scale),
    "modulation_shift": operator.add,
    "shortcut": operator.add,
    "activation": activate,
    "gate": _gate,
}


def apply(value: jax.Array, **settings: Any) -> jax.Array:
    """The value after each step that has a setting."""
    for name, step in (BEFORE | AFTER).items():
        if settings.get(name) is not None:
            value = step(value, settings[name])
    return value
