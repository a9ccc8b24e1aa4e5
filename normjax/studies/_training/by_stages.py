"""One step of SGD on an MLP with a backward pass written out, through the norm's stages."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

import normjax
from normjax.studies._data import Examples
from normjax.studies._models import Mlp


class _Saved(NamedTuple):
    """What a block's forward pass keeps for its backward pass."""

    spec: normjax.NormSpec
    x: jax.Array
    whitened: jax.Array
    inv_std: jax.Array
    through_activation: Callable[[jax.Array], tuple[jax.Array]]


def sgd_step(model: Mlp, norm: str, batch: Examples, rate: jax.Array) -> None:
    """Updates `model` in place. Autodiff gives the activation's slope and nothing else."""
    x = model.prepare(jnp.asarray(batch.inputs))
    saved = []
    for block in model.blocks:
        layer = block.norm
        groups = layer.num_groups if norm == "group" else None
        kind = normjax.NormType[norm.upper()]
        spec = normjax.NormSpec(kind, num_groups=groups, epsilon=layer.epsilon)
        z = block.linear(x)
        statistics = normjax.norm_statistics(z, spec)
        y, whitened = normjax.normalize(z, statistics, layer.scale[...], layer.bias[...], spec)
        if norm == "batch":
            _update_moving(layer, statistics.mean, statistics.inv_std)
        activated, through_activation = jax.vjp(block.activation, y)
        saved.append(_Saved(spec, x, whitened, statistics.inv_std, through_activation))
        x = activated

    logits = model.head(x)
    targets = jax.nn.one_hot(batch.labels, logits.shape[-1])
    d_logits = (jax.nn.softmax(logits) - targets) / batch.size
    dx = _dense_step(model.head, x, d_logits, rate)
    for block in reversed(list(model.blocks)):
        spec, x, whitened, inv_std, through_activation = saved.pop()
        scale, bias = block.norm.scale, block.norm.bias
        (dy,) = through_activation(dx)
        dz = normjax.norm_gradients(whitened, dy, inv_std, scale[...], spec)
        scale[...], bias[...] = normjax.norm_param_update(
            whitened, dy, rate, scale[...], bias[...], spec
        )
        dx = _dense_step(block.linear, x, dz, rate)


def _dense_step(layer: nnx.Linear, x: jax.Array, dy: jax.Array, rate: jax.Array) -> jax.Array:
    dx = dy @ layer.kernel[...].T
    layer.kernel[...] -= rate * (x.T @ dy)
    if layer.bias is not None:
        layer.bias[...] -= rate * dy.sum(axis=0)
    return dx


def _update_moving(layer: nnx.BatchNorm, mean: jax.Array, inv_std: jax.Array) -> None:
    var = jnp.maximum(inv_std**-2 - layer.epsilon, 0)
    for moving, batch in ((layer.mean, mean), (layer.var, var)):
        moving[...] = layer.momentum * moving[...] + (1 - layer.momentum) * batch
