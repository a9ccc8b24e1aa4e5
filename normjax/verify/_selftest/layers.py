"""Calls of the layers' arithmetic, which take their formulas' arguments."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

import normjax
from normjax._layers import weights
from normjax._layers.running import RunningStats
from normjax._problem.operands import statistics_dtype

if TYPE_CHECKING:
    from flax import linen

_UNTIL_CONVERGED = 100  # steps of power iteration, after which the gradient is the true one


def _weight_norm(x: Array, scale: Array, *, epsilon: float, implementation: str) -> Array:
    return weights.weight_norm(x, scale, axes=(x.ndim - 1,), epsilon=epsilon, dtype=x.dtype)


def _spectral_norm(x: Array, *, implementation: str) -> Array:
    u = jnp.ones((1, x.shape[-1]), statistics_dtype(x.dtype))
    start = weights.Spectrum(u, u[0, 0].real)
    y, _ = weights.spectral_norm(x, start, n_steps=_UNTIL_CONVERGED, epsilon=1e-12, dtype=x.dtype)
    return y


def _batch_renorm(
    x: Array, scale: Array, bias: Array, moving: tuple[Array, Array], **options: Any
) -> Array:
    layer = normjax.linen.BatchRenorm(use_running_average=False, dtype=x.dtype, **options)
    return _train(layer, x, {"scale": scale, "bias": bias}, {"mean": moving[0], "var": moving[1]})


def _running_norm(x: Array, moving: tuple[Array, Array], *, count: int, **options: Any) -> Array:
    stats = dict.fromkeys(RunningStats._fields, 0) | {"mean": moving[0], "var": moving[1]}
    return _train(normjax.linen.RunningNorm(**options), x, {}, stats | {"count": count})


def _train(
    layer: "linen.Module", x: Array, params: dict[str, Array], stats: Mapping[str, ArrayLike]
) -> Array:
    stats = {k: jnp.full(x.shape[-1:], v, statistics_dtype(x.dtype)) for k, v in stats.items()}
    return layer.apply({"params": params, "batch_stats": stats}, x, mutable=["batch_stats"])[0]


CALLS: dict[str, Callable[..., Array]] = {
    "weight_norm": _weight_norm,
    "spectral_norm": _spectral_norm,
    "batch_renorm": _batch_renorm,
    "running_norm": _running_norm,
}
OF_WEIGHTS = ("weight_norm", "spectral_norm")  # which have no implementation but XLA
