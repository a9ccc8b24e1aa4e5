"""The norms in textbook form. They share no code with the library, which they are there to test.

Each takes the library's names and defaults, and returns its results by name. What it takes as
`**rest` is listed in `steps`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

Mask = Array | np.ndarray | None  # concrete, since it sets the counts
Axes = int | tuple[int, ...]
Results = dict[str, Array]

# The activations that the library takes as functions, under names that a flag or a file can hold.
FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
    "leaky_relu": jax.nn.leaky_relu,
}


def steps(
    x: Array,
    whiten: Callable[[Array], Results],
    features: Axes,
    mask: Mask,
    /,
    scale: Array | None = None,
    bias: Array | None = None,
    modulation_scale: Array | None = None,
    modulation_shift: Array | None = None,
    shortcut: Array | None = None,
    gate: Array | None = None,
    *,
    zero_centered: bool = False,
    gate_first: bool = False,
    round_before_scale: bool = False,
    activation: str | None = None,
    x_dtype: DTypeLike | None = None,
) -> Results:
    """Whitens x, with the steps around that which every function with a scale has.

    `x_dtype` is no option of the library's: it is the dtype that x had before it was widened.
    """
    x = _readable(x, mask)
    if gate_first:
        if gate is None:
            raise ValueError("gate_first places the gate, but there is no gate.")
        results = whiten(x * jax.nn.silu(_readable(gate, mask)))
    else:
        results = whiten(x)
    y = results["whitened"]
    if round_before_scale:
        y = _round(y, jnp.dtype(x_dtype or x.dtype))
    if scale is not None:
        y = y * _along(1 + scale if zero_centered else scale, features, x)
    if bias is not None:
        y = y + _along(bias, features, x)
    if modulation_scale is not None:
        y = y * (1 + modulation_scale)
    if modulation_shift is not None:
        y = y + modulation_shift
    if shortcut is not None:
        y = y + _readable(shortcut, mask)
    if activation:
        y = (FUNCTIONS.get(activation) or getattr(jax.nn, activation))(y)
    if gate is not None and not gate_first:
        y = y * jax.nn.silu(_readable(gate, mask))
    return results | {"y": y}


def _readable(values: Array, mask: Mask) -> Array:
    """Where the mask is off, an array may hold NaN or infinity, which is read as 0."""
    if mask is None:
        return values
    return jnp.where((np.asarray(mask) != 0) | jnp.isfinite(values), values, 0)


def _round(values: Array, dtype: np.dtype) -> Array:
    """The gradient passes straight through. From float32 up, the arithmetic itself has rounded."""
    if dtype.itemsize >= min(4, values.dtype.itemsize):
        return values
    constant = jax.lax.stop_gradient(values)
    return jax.lax.reduce_precision(constant, 8, jnp.finfo(dtype).nmant) + (values - constant)


def _others(axes: Axes, x: Array) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis not in np.ravel(axes) % x.ndim)


def _along(values: Array, axes: Axes, x: Array) -> Array:
    return values if values.ndim == x.ndim else jnp.expand_dims(values, _others(axes, x))


def _squared(x: Array) -> Array:
    return (x * x.conj()).real


def _whiten(
    x: Array, axes: Axes, epsilon: float, mask: Mask = None, center: bool = True, ddof: int = 0
) -> Results:
    counts = np.broadcast_to(True if mask is None else np.asarray(mask) != 0, x.shape)
    count = counts.sum(axes, keepdims=True)

    def average(values: Array, divisor: np.ndarray, if_empty: float) -> Array:
        values = values if mask is None else jnp.where(counts, values, 0)
        wide = values.astype(jnp.promote_types(values.dtype, np.float32))
        quotient = wide.sum(axes, keepdims=True) / np.maximum(divisor, 1).astype(wide.dtype)
        return jnp.where(divisor > 0, quotient, if_empty).astype(values.dtype)

    mean = average(x, count, 0) * center
    var = average(_squared(x - mean), count - ddof, 1)
    std = jnp.sqrt(var + epsilon)
    statistics = {"mean": mean, "var": var, "inv_std": 1 / std}
    return {"whitened": (x - mean) / std} | {k: v.squeeze(axes) for k, v in statistics.items()}


def _whiten_groups(
    x: Array,
    axis: int,
    groups: int,
    strided: bool,
    epsilon: float,
    mask: Mask,
    ddof: int = 0,
    batch_axes: int = 1,
) -> Results:
    if groups < 1 or x.shape[axis] % groups:
        raise ValueError(f"num_groups must divide the {x.shape[axis]} channels, but is {groups}.")
    if axis % x.ndim < batch_axes:
        raise ValueError(f"channel_axis {axis} must come after the {batch_axes} axes of samples.")
    split, members = ((-1, groups), -2) if strided else ((groups, -1), -1)
    last = jnp.moveaxis(x, axis, -1)
    grouped = last.reshape(*x.shape[:batch_axes], math.prod(last.shape[batch_axes:-1]), *split)
    if mask is not None:
        mask = np.moveaxis(np.broadcast_to(mask, x.shape), axis, -1).reshape(grouped.shape)
    results = _whiten(grouped, (-3, members), epsilon, mask, ddof=ddof)
    return results | {"whitened": jnp.moveaxis(results["whitened"].reshape(last.shape), -1, axis)}


def batch_norm(
    x: Array,
    moving_mean: Array | None = None,
    moving_var: Array | None = None,
    mask: Mask = None,
    *,
    training: bool = True,
    channel_axis: Axes = -1,
    momentum: float = 0.99,
    unbiased_moving_var: bool = False,
    epsilon: float = 1e-5,
    **rest: Any,
) -> Results:
    def whiten(x: Array) -> Results:
        if training:
            axes = _others(channel_axis, x)
            results = _whiten(x, axes, epsilon, mask)
            if moving_mean is not None and moving_var is not None:
                mean = results["mean"]
                var = _whiten(x, axes, epsilon, mask, ddof=unbiased_moving_var)["var"]
                results["new_moving_mean"] = momentum * moving_mean + (1 - momentum) * mean
                results["new_moving_var"] = momentum * moving_var + (1 - momentum) * var
            return results
        if moving_mean is None or moving_var is None:
            raise ValueError("batch_norm needs moving_mean and moving_var when it is not training.")
        moving = (jnp.asarray(each).astype(x.real.dtype) for each in (moving_mean, moving_var))
        mean, var = (_along(each, channel_axis, x) for each in moving)
        return {"whitened": (x - mean) / jnp.sqrt(var + epsilon)}

    return steps(x, whiten, channel_axis, mask, **rest)


def layer_norm(
    x: Array, mask: Mask = None, *, axis: Axes = -1, epsilon: float = 1e-6, **rest: Any
) -> Results:
    return steps(x, lambda x: _whiten(x, axis, epsilon, mask), axis, mask, **rest)


def rms_norm(
    x: Array, mask: Mask = None, *, axis: Axes = -1, epsilon: float = 1e-6, **rest: Any
) -> Results:
    results = steps(x, lambda x: _whiten(x, axis, epsilon, mask, center=False), axis, mask, **rest)
    return {name: value for name, value in results.items() if name not in ("mean", "var")}


def add_layer_norm(x: Array, residual: Array, **rest: Any) -> Results:
    return layer_norm(x + residual, **rest) | {"sum": x + residual}


def add_rms_norm(x: Array, residual: Array, **rest: Any) -> Results:
    return rms_norm(x + residual, **rest) | {"sum": x + residual}


def mean_std_norm(x: Array, *, axis: Axes = -1, epsilon: float = 1e-8) -> Results:
    return layer_norm(x, axis=axis, epsilon=epsilon)


def l2_norm(x: Array, *, axis: Axes = -1, epsilon: float = 1e-12) -> Results:
    return {"y": x / jnp.sqrt(jnp.maximum(_squared(x).sum(axis, keepdims=True), epsilon))}


def group_norm(
    x: Array,
    mask: Mask = None,
    *,
    num_groups: int,
    strided: bool = False,
    channel_axis: int = -1,
    batch_axes: int = 1,
    epsilon: float = 1e-6,
    **rest: Any,
) -> Results:
    def whiten(x: Array) -> Results:
        return _whiten_groups(x, channel_axis, num_groups, strided, epsilon, mask, 0, batch_axes)

    return steps(x, whiten, channel_axis, mask, **rest)


def instance_norm(
    x: Array,
    mask: Mask = None,
    *,
    channel_axis: int = -1,
    batch_axes: int = 1,
    epsilon: float = 1e-6,
    **rest: Any,
) -> Results:
    rest |= {"channel_axis": channel_axis, "batch_axes": batch_axes, "epsilon": epsilon}
    return group_norm(x, mask, num_groups=x.shape[channel_axis], **rest)


def local_response_norm(
    x: Array,
    *,
    size: int = 5,
    axis: Axes = -1,
    alpha: float = 1e-4,
    beta: float = 0.75,
    kappa: float = 1.0,
    scaled: bool = True,
    even: str | None = None,
) -> Results:
    if size % 2 == 0 and even is None:
        raise ValueError(f"A window of even size {size} needs `even`: after, or before.")
    total, before = _squared(x), (size - (even == "after")) // 2
    for each in np.ravel(axis):
        offsets = np.subtract.outer(*[np.arange(x.shape[each])] * 2)
        window = (-before <= offsets) & (offsets < size - before)
        total = jnp.moveaxis(jnp.moveaxis(total, each, -1) @ window, -1, each)
    base = kappa + alpha / (size ** np.size(axis) if scaled else 1) * total
    return {"y": jnp.where(base == 0, 0, x / jnp.where(base == 0, 1, base) ** beta)}


def stages(
    x: Array,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    norm_type: str,
    channel_axis: int = -1,
    num_groups: int | None = None,
    strided: bool = False,
    epsilon: float = 1e-5,
    unbiased: bool = False,
    stable: bool = True,  # both ways have the same exact result
) -> Results:
    if (norm_type == "group") != (num_groups is not None):
        raise ValueError("The stages need num_groups for the norm_type group, and only for it.")

    def whiten(x: Array) -> Results:
        if norm_type == "batch":
            return _whiten(x, _others(channel_axis, x), epsilon, ddof=unbiased)
        groups = {"layer": 1, "instance": x.shape[channel_axis]}.get(norm_type, num_groups or 0)
        return _whiten_groups(x, channel_axis, groups, strided, epsilon, None, unbiased)

    return steps(x, whiten, channel_axis, None, scale, bias)


# The layers' arithmetic, with the features last. In the first two, x is the weight.


def weight_norm(x: Array, scale: Array, *, epsilon: float) -> Results:
    return {"y": scale * x / jnp.sqrt(_squared(x).sum(_others(-1, x)) + epsilon)}


def spectral_norm(x: Array) -> Results:
    matrix = x.reshape(-1, x.shape[-1]).astype(jnp.promote_types(x.dtype, np.float32))
    return {"y": x / jnp.linalg.svd(matrix, compute_uv=False)[0].astype(x.dtype)}


def batch_renorm(
    x: Array,
    scale: Array,
    bias: Array,
    moving_mean: Array,
    moving_var: Array,
    *,
    r_max: float,
    d_max: float,
    epsilon: float,
) -> Results:
    batch = _whiten(x, _others(-1, x), epsilon)
    std = jnp.sqrt(moving_var.astype(x.dtype) + epsilon)
    r = jnp.clip(1 / (batch["inv_std"] * std), 1 / r_max, r_max)
    d = jnp.clip((batch["mean"] - moving_mean.astype(x.dtype)) / std, -d_max, d_max)
    r, d = jax.lax.stop_gradient((r, d))
    return {"y": (batch["whitened"] * r + d) * scale + bias}


def running_norm(
    x: Array, moving_mean: Array, moving_var: Array, *, count: int, epsilon: float
) -> Results:
    """The moving statistics are those of `count` earlier samples."""
    seen = jax.lax.stop_gradient(x).reshape(-1, x.shape[-1])
    old_mean, old_var = moving_mean.astype(x.dtype), moving_var.astype(x.dtype)
    total = count + len(seen)
    mean = (count * old_mean + seen.sum(0)) / total
    var = (count * (old_var + (old_mean - mean) ** 2) + ((seen - mean) ** 2).sum(0)) / total
    return {"y": (x - mean) / jnp.sqrt(var + epsilon)}
