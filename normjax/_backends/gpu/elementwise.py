"""The arithmetic on a tile that both kinds of kernel share."""

import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax

from normjax._backends.gpu.matrices import STREAMS, Matrices
from normjax._backends.gpu.mosaic import Tile
from normjax._backends.xla.norm import input_gradient
from normjax._problem import steps
from normjax._problem.operands import Gradients, Operands, Wanted
from normjax._problem.problems import FusedActivation, Norm

# gelu's tanh form is z * sigmoid(_LINEAR * z + _CUBIC * z³).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def step_inputs(
    problem: Norm, operands: Operands, backward: bool = False
) -> dict[str, jax.Array | None]:
    """What the steps after whitening read. The terms matter to a gradient only through a curve."""
    inputs = {name: getattr(operands, name) for name in ("scale", "bias", *STREAMS)}
    if backward and problem.activation is None and operands.gate is None:
        inputs |= {"bias": None, "shortcut": None}
    return inputs


def stream_gradient_types(
    operands: Operands, wanted: Wanted, matrices: Matrices
) -> dict[str, jax.ShapeDtypeStruct | None]:
    """The outputs that `before_activation` writes."""
    return {
        f"d{name}": jax.ShapeDtypeStruct(matrices.shape, getattr(operands, name).dtype)
        if name in wanted
        else None
        for name in STREAMS
    }


def stream_gradients(out: SimpleNamespace, wanted: Wanted, matrices: Matrices) -> Gradients:
    return {n: getattr(out, f"d{n}").reshape(matrices.original) for n in STREAMS if n in wanted}


def load_total(tile: Tile, refs: SimpleNamespace) -> jax.Array:
    """x, or x + residual, which is also stored. What is normalized is the sum as rounded."""
    x = tile.load(refs.x)
    if refs.residual is None:
        return x
    total = (x + tile.load(refs.residual)).astype(refs.total.dtype).astype(jnp.float32)
    tile.store(refs.total, total)
    return total


def average(total: jax.Array, count: int) -> jax.Array:
    """`total / count`, exact where it can be, so that a constant set is whitened to exactly 0.

    A GPU's division is off by up to two units in the last place. The remainder corrects it.
    """
    quotient = total * (1 / count)
    return quotient + (total - quotient * float(count)) * (1 / count)


def rounded(estimate: jax.Array) -> jax.Array:
    """An estimate of a mean, as one float32 that all its uses see.

    A compiler may fuse the product that makes it into the subtraction that uses it, and so
    subtract more bits than get stored. Clearing the last bit stops that.
    """
    bits = lax.bitcast_convert_type(estimate, jnp.int32)
    return lax.bitcast_convert_type(bits & -2, jnp.float32)


def as_scaled(whitened: jax.Array, problem: Norm) -> jax.Array:
    """The whitened value as the scale meets it. Mosaic keeps a pair of casts."""
    if problem.rounding is None:
        return whitened
    return whitened.astype(problem.rounding).astype(jnp.float32)


def store_y(tile: Tile, refs: SimpleNamespace, whitened: jax.Array, problem: Norm) -> None:
    y = _activated(tile, _linear(tile, refs, whitened, problem), problem.activation)
    if refs.gate is not None:
        y = y * _activated(tile, tile.load(refs.gate), "silu")
    tile.store(refs.y, y)


def before_activation(
    tile: Tile,
    refs: SimpleNamespace,
    whitened: jax.Array,
    dy: jax.Array,
    problem: Norm,
) -> jax.Array:
    """The cotangent of `whitened * scale + bias`. Stores those of a gate and a shortcut too."""
    activation = problem.activation
    if activation is not None or refs.gate is not None:
        z = _linear(tile, refs, whitened, problem)
        if refs.gate is not None:
            gate = tile.load(refs.gate)
            if refs.dgate is not None:
                ungated = _activated(tile, z, activation)
                tile.store(refs.dgate, _pulled_back(tile, gate, "silu", dy * ungated))
            dy = dy * _activated(tile, gate, "silu")
        dy = _pulled_back(tile, z, activation, dy)
    if refs.dshortcut is not None:
        tile.store(refs.dshortcut, dy)
    return dy


def scaled(tile: Tile, refs: SimpleNamespace, values: jax.Array) -> jax.Array:
    return steps.apply(values, scale=tile.load_optional(refs.scale))


def dx(
    whitened: jax.Array,
    g: jax.Array,
    inv_std: jax.Array,
    mean_g: jax.Array | None,
    mean_gw: jax.Array | None,
    dtotal: jax.Array | None,
) -> jax.Array:
    """From g, the cotangent of `whitened`, and the set's means of g and of `g * whitened`."""
    if mean_gw is None:  # the moments were given
        own = g * inv_std
    else:
        own = input_gradient(g, whitened, inv_std, 0.0 if mean_g is None else mean_g, mean_gw)
    return own if dtotal is None else own + dtotal


def _linear(tile: Tile, refs: SimpleNamespace, whitened: jax.Array, problem: Norm) -> jax.Array:
    """The activation's input."""
    terms = {n: tile.load_optional(getattr(refs, n)) for n in ("scale", "bias", "shortcut")}
    return steps.apply(as_scaled(whitened, problem), **terms)


def _activated(tile: Tile, z: jax.Array, activation: FusedActivation | None) -> jax.Array:
    if activation is None:
        return z
    if activation in ("relu", "jax_relu"):
        return lax.max(z, tile.zeros())
    return z * _sigmoid(z, activation)[0]


def _pulled_back(
    tile: Tile, z: jax.Array, activation: FusedActivation | None, dy: jax.Array
) -> jax.Array:
    if activation is None:
        return dy
    if activation == "relu":
        return lax.select(z > 0, dy, lax.max(z, tile.zeros()))  # 0, or NaN
    if activation == "jax_relu":
        return lax.select(z > 0, dy, tile.zeros())
    sigmoid, slope = _sigmoid(z, activation)
    inner_slope = 1.0 if activation == "silu" else _LINEAR + 3 * _CUBIC * (z * z)
    return dy * (sigmoid + z * slope * inner_slope)


def _sigmoid(z: jax.Array, activation: FusedActivation) -> tuple[jax.Array, jax.Array]:
    """The sigmoid that multiplies z, and the sigmoid's slope there, neither with cancellation."""
    inner = z if activation == "silu" else z * (_LINEAR + _CUBIC * (z * z))
    tail = lax.exp(-lax.abs(inner))
    upper = 1 / (1 + tail)
    lower = tail * upper
    return lax.select(z > 0, upper, lower), upper * lower
