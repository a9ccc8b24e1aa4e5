"""Stores the normalized weights of an NNX model, so that inference need not compute them."""

import warnings
from typing import TypeVar

from flax import nnx

from normjax._tools.view.model import Layer
from normjax._tools.view.paths import Path, layer_name
from normjax.nnx._graph import check_module
from normjax.nnx._view import view_of
from normjax.nnx._weights import SpectralNorm, WeightNorm, upgrade_wrapper

Model = TypeVar("Model", bound=nnx.Module)


def bake_weights(model: Model) -> Model:
    """Gives a copy of `model` for inference, with its weight and spectral norms applied once.

    Each wrapper's `layer_instance` holds the weights that a call after `eval()` would use. The
    wrapper keeps its place and arguments, has no variables of its own, and only passes calls on.

    Args:
        model: an NNX module, whose wrappers may be normjax's or Flax's.

    Example:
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
    visited: set[Path] = set()
    left = []
    # Outermost first, as in a call. Baking replaces the modules inside a wrapper, so each level of
    # nesting needs a new view.
    wrappers = _outermost_wrappers(model, visited)
    while wrappers:
        for layer in wrappers:
            visited.add(layer.path)
            if not _bake(layer.module):
                left.append(layer_name(layer.path))
        wrappers = _outermost_wrappers(model, visited)
    if left:
        warnings.warn(
            f"bake_weights left {', '.join(left)} to normalize in every call. It cannot bake a "
            "subclass of Flax's wrappers, or Flax's WeightNorm with no scale: use normjax's.",
            stacklevel=2,
        )
    elif not visited:
        warnings.warn("bake_weights found no WeightNorm or SpectralNorm to bake.", stacklevel=2)
    return model


def _outermost_wrappers(model: nnx.Module, visited: set[Path]) -> list[Layer]:
    wrappers = view_of(model).select(lambda kind: kind.role == "wrapper")
    remaining = [layer for layer in wrappers if layer.path not in visited]
    depth = min((len(layer.path) for layer in remaining), default=0)
    return [layer for layer in remaining if len(layer.path) == depth]


def _bake(wrapper: nnx.Module) -> bool:
    """Whether the wrapper is baked now."""
    if type(wrapper) in (nnx.WeightNorm, nnx.SpectralNorm):
        upgrade_wrapper(wrapper)
    if not isinstance(wrapper, WeightNorm | SpectralNorm):
        return False
    wrapper.baked = wrapper.baked or wrapper._bake()
    return wrapper.baked
