"""Stores the normalized weights of an NNX model, so that inference need not compute them."""

import warnings
from typing import TypeVar

from flax import nnx

from normjax._tools.view.paths import layer_name
from normjax.nnx._graph import check_module, graph_nodes
from normjax.nnx._weights import SpectralNorm, WeightNorm, upgrade_wrapper

Model = TypeVar("Model", bound=nnx.Module)


def bake_weights(model: Model) -> Model:
    """A copy of `model` for inference, in which weight and spectral norms have done their work.

    Each wrapper's `layer_instance` holds the weights that a call after `eval()` would use. The
    wrapper keeps its place and arguments, has no variables of its own, and only passes calls on.
    Flax's own wrappers work too.

    >>> import jax.numpy as jnp, normjax.nnx
    >>> from flax import nnx
    >>> linear = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    >>> linear.kernel[...] = jnp.array([[3.0], [4.0]])
    >>> baked = normjax.nnx.bake_weights(normjax.nnx.WeightNorm(linear, rngs=nnx.Rngs(0)))
    >>> print(baked.layer_instance.kernel[...].ravel().round(3))
    [0.6 0.8]
    """
    check_module(model)
    model = nnx.clone(model, graph=True)
    visited: set[tuple[object, ...]] = set()
    left = []
    # Outermost first, as in a call. Baking replaces the modules inside a wrapper.
    while wrappers := {
        path: node
        for path, node in graph_nodes(model).items()
        if isinstance(node, nnx.WeightNorm | nnx.SpectralNorm) and path not in visited
    }:
        path = min(wrappers, key=len)
        visited.add(path)
        wrapper = wrappers[path]
        if type(wrapper) in (nnx.WeightNorm, nnx.SpectralNorm):
            upgrade_wrapper(wrapper)
        if isinstance(wrapper, WeightNorm | SpectralNorm) and (wrapper.baked or wrapper._bake()):
            wrapper.baked = True
        else:
            left.append(layer_name(path))
    if left:
        warnings.warn(
            f"bake_weights left {', '.join(left)} to normalize in every call. It cannot bake a "
            "subclass of Flax's wrappers, or Flax's WeightNorm with no scale: use normjax's.",
            stacklevel=2,
        )
    elif not visited:
        warnings.warn("bake_weights found no WeightNorm or SpectralNorm to bake.", stacklevel=2)
    return model
