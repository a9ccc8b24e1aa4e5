"""The arithmetic of weight norm and spectral norm, as functions of a weight."""

import functools
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normjax._core.array_types import sharded_like
from normjax._layers.forms import resolve_axes
from normjax._ops import arguments
from normjax._problem.operands import statistics_dtype

MATCHING = "the parameters that match variable_filter"
MATRICES = f"{MATCHING} and have two or more axes, if n_steps is at least 1"

_LINEAR_MAP = re.compile(r"kernel|weight|^w(_|\d*$)", re.IGNORECASE)
_OFFSET = re.compile(r"bias|scale|^(b|beta|gamma|offset|shift)$", re.IGNORECASE)
_ADAPTER = re.compile(r"(^|_)lora", re.IGNORECASE)


class Spectrum(NamedTuple):
    """Where the power iteration stands: Flax's `u`, of shape (1, outputs), and `sigma`."""

    u: jax.Array
    sigma: jax.Array


def kept_axes(feature_axes: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of a weight along which weight norm has one length and one scale each."""
    return () if feature_axes is None else resolve_axes("feature_axes", feature_axes, shape)


@functools.partial(jax.jit, static_argnames=("axes", "dtype"))
def weight_norm(
    weight: jax.Array,
    scale: jax.Array | None,
    *,
    axes: tuple[int, ...],
    epsilon: float | jax.Array,
    dtype: np.dtype,
) -> jax.Array:
    """`scale * weight / sqrt(sum(|weight|²) + epsilon)`, summed over all but `axes`."""
    weight = _widened(weight, dtype)
    summed = tuple(axis for axis in range(weight.ndim) if axis not in axes)
    factor = lax.rsqrt(_squared_length(weight, summed) + epsilon).astype(weight.dtype)
    if scale is not None:
        factor *= arguments.feature_at_rank("scale", scale, weight.shape, axes).astype(weight.dtype)
    return (weight * factor).astype(dtype)


@functools.partial(jax.jit, static_argnames=("n_steps", "dtype"))
def spectral_norm(
    weight: jax.Array,
    spectrum: Spectrum,
    *,
    n_steps: int,
    epsilon: float | jax.Array,
    dtype: np.dtype,
) -> tuple[jax.Array, Spectrum]:
    """`weight / sigma` after `n_steps` of power iteration, and where the iteration then stands.

    The matrix has one column for each index of the weight's last axis. Gradients pass through
    sigma, with the singular vectors held constant, which is exact once they have converged.
    """
    if spectrum.u.shape != (1, weight.shape[-1]):
        raise ValueError(
            f"u must have shape {(1, weight.shape[-1])} for a weight of shape {weight.shape}, got "
            f"shape {spectrum.u.shape}. Wrap the layer again after changing its size."
        )
    weight = _widened(weight, dtype)
    constant, rows = lax.stop_gradient(weight), tuple(range(weight.ndim - 1))

    def unit(vector: jax.Array) -> jax.Array:
        length = jnp.maximum(jnp.sqrt(_squared_length(vector)), epsilon)
        return vector / jnp.where(length > 0, length, 1).astype(vector.dtype)

    # Sums, as a reshape or a matrix product would need to be told how to shard its result.
    def iterate(u: jax.Array) -> tuple[jax.Array, jax.Array]:
        v = unit(jnp.sum(constant * u, -1, keepdims=True))
        return unit(jnp.sum(constant.conj() * v, rows, keepdims=True)), v

    start = lax.stop_gradient(spectrum.u).astype(weight.dtype)
    u, v = iterate(jnp.expand_dims(start, rows[1:]))
    if n_steps > 1:
        u, v = lax.fori_loop(1, n_steps, lambda _, pair: iterate(pair[0]), (u, v))
    sigma = jnp.sum(jnp.sum(v.conj() * weight, rows, keepdims=True) * u).real
    normalized = weight / jnp.where(sigma != 0, sigma, 1).astype(weight.dtype)
    return normalized.astype(dtype), _stored(spectrum, Spectrum(u.squeeze(rows[1:]), sigma))


@jax.jit
def converged_spectrum(weight: jax.Array, spectrum: Spectrum) -> Spectrum:
    """Where the power iteration would end. A weight of zeros or NaN leaves `spectrum` as it is.

    It comes from an SVD, as an iteration never leaves a `u` that is another singular vector.
    """
    whole = sharded_like(jnp.zeros(weight.shape), _widened(weight, weight.dtype))
    _, values, vectors = jnp.linalg.svd(whole.reshape(-1, whole.shape[-1]), full_matrices=False)
    return _stored(spectrum, Spectrum(vectors[:1].conj(), values[0]))


def has_spectrum(shape: tuple[int, ...], n_steps: int, error_on_non_matrix: bool) -> bool:
    """Whether spectral norm acts on a parameter of this shape."""
    if len(shape) > 2 and n_steps > 0 and error_on_non_matrix:
        raise ValueError(
            f"A parameter of shape {shape} is {len(shape)}D but error_on_non_matrix is True. "
            "With False, its leading axes count as one."
        )
    return len(shape) > 1 and n_steps > 0


def warn_of_no_weights(wrapper: Any, rule: str) -> None:
    warnings.warn(
        f"{type(wrapper).__name__} finds nothing to normalize in this "
        f"{type(wrapper.layer_instance).__name__}: it acts on {rule}.",
        stacklevel=3,
    )


def warn_of_unlikely_weights(paths: Iterable[Sequence[object]], example: str) -> None:
    """Names those of a spectral norm's parameters that do not seem to be a layer's linear map."""
    names = [tuple(map(str, path)) for path in paths]
    owners = [name[:-1] for name in names]
    unlikely = []
    for name in names:
        one_of_several = owners.count(name[:-1]) > 1 and not _LINEAR_MAP.search(name[-1])
        if one_of_several or _OFFSET.search(name[-1]) or any(map(_ADAPTER.search, name)):
            unlikely.append(".".join(name))
    if unlikely:
        arguments.warn(
            f"SpectralNorm rescales each parameter with two or more axes by itself, here "
            f"{', '.join(unlikely)} too. That distorts a bias or an adapter's factors, and does "
            f"not bound the layer's gain. Say which to normalize, as in variable_filter={example}.",
            UserWarning,
        )


def _stored(spectrum: Spectrum, found: Spectrum) -> Spectrum:
    """`found`, with the dtypes and sharding of `spectrum`."""
    # A u of zeros or NaN would stay so for ever, whatever the weight became.
    usable = (found.sigma > 0) & jnp.isfinite(found.sigma.astype(spectrum.sigma.dtype))

    def stored(old: jax.Array, new: jax.Array) -> jax.Array:
        new = sharded_like(old, new if jnp.iscomplexobj(new) else new.astype(old.dtype))
        return lax.stop_gradient(jnp.where(usable, new, old.astype(new.dtype)))

    return jax.tree.map(stored, spectrum, found)


def _widened(weight: jax.Array, dtype: np.dtype) -> jax.Array:
    return weight.astype(arguments.promoted(*map(statistics_dtype, (weight.dtype, dtype))))


def _squared_length(array: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    return jnp.sum((array * array.conj()).real, axes, keepdims=True)
