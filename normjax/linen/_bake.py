"""Stores the normalized weights of a Linen model, so that inference need not compute them."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import FrozenDict
from flax.traverse_util import flatten_dict, unflatten_dict

from normjax.linen._convert import converted
from normjax.linen._subclass import Model
from normjax.linen._weights import BAKED, BAKING


def bake_weights(
    model: Model, variables: Mapping[str, Any], *example_args: Any, **kwargs: Any
) -> tuple[Model, Mapping[str, Any]]:
    """Gives a module and variables for inference, with weight and spectral norms applied once.

    The wrapped layers' parameters are the normalized ones. In place of its own variables each
    wrapper has a mark, under which it only passes calls on. Flax's own wrappers work too, since the
    module is `convert(model)`.

    Args:
        model: a Linen module.
        variables: its variables.
        *example_args, **kwargs: what `apply` takes for inference, after the variables. Wrappers
            that this call does not reach stay as they are.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> from flax import linen as nn
        >>> layer, x = normjax.linen.WeightNorm(nn.Dense(1)), jnp.eye(2)
        >>> variables = layer.init(jax.random.key(0), x)
        >>> variables["params"]["layer_instance"]["kernel"] = jnp.array([[3.0], [4.0]])
        >>> layer, baked = normjax.linen.bake_weights(layer, variables, x)
        >>> print(baked["params"]["layer_instance"]["kernel"].ravel().round(3))
        [0.6 0.8]
    """
    model = converted(model)

    @jax.jit
    def bake(variables: Mapping[str, Any]) -> tuple[Any, ...]:
        with BAKING(True):
            _, new = model.apply(variables, *example_args, mutable=["params"], **kwargs)
        baked = _without_wrappers_variables({**variables, **new})
        return baked, *(model.apply(each, *example_args, **kwargs) for each in (variables, baked))

    baked, before, after = bake(variables)
    if not any(path[-1] == BAKED for path in flatten_dict(baked)):
        warnings.warn("bake_weights found no WeightNorm or SpectralNorm to bake.", stacklevel=2)
    if not all(jax.tree.leaves(jax.tree.map(_agree, nn.meta.unbox(before), nn.meta.unbox(after)))):
        raise ValueError(
            "Baking would change the model's output. The likely cause is a wrapped layer whose "
            "weights are also used outside its wrapper, where they must stay as they are."
        )
    return model, FrozenDict(baked) if isinstance(variables, FrozenDict) else baked


def _without_wrappers_variables(variables: Mapping[str, Any]) -> dict[str, Any]:
    """They are named by their weight's path, as in "Dense_0/kernel/scale"."""
    flat = flatten_dict(variables)
    wrappers = {path[1:-1] for path in flat if path[0] == "params" and path[-1] == BAKED}
    return unflatten_dict(
        {path: v for path, v in flat.items() if not (path[1:-1] in wrappers and "/" in path[-1])}
    )


def _agree(before: jax.Array, after: jax.Array) -> bool:
    if not jnp.issubdtype(before.dtype, jnp.inexact):
        return bool(jnp.array_equal(before, after))
    largest = jnp.max(jnp.abs(before), where=jnp.isfinite(before), initial=0)
    tolerance = float(jnp.finfo(before.dtype).eps) ** 0.5 * largest
    return bool(jnp.allclose(before, after, rtol=0, atol=tolerance, equal_nan=True))
