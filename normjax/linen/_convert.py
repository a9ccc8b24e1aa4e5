"""Runs the Flax norm layers inside a Linen model as ours.

A Linen model builds its layers anew in every call, so there is no object to replace.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from flax import linen as nn

from normjax._problem.problems import Implementation
from normjax._tools.hand_written import warn_left_by_convert
from normjax.linen import _calls, _weights
from normjax.linen._hand_written import norms_in_call
from normjax.linen._idle import note_call, warning_if_idle
from normjax.linen._intercept import _ACTIVE, intercept
from normjax.linen._subclass import Model, running_under
from normjax.linen._view import view_of

# Keyed by function, not by class, to catch `nn.remat(nn.LayerNorm)` and `super().__call__(x)` too.
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    inspect.unwrap(nn.BatchNorm.__call__): _calls.batch_norm,
    inspect.unwrap(nn.LayerNorm.__call__): _calls.layer_norm,
    inspect.unwrap(nn.RMSNorm.__call__): _calls.layer_norm,
    inspect.unwrap(nn.GroupNorm.__call__): _calls.group_norm,
    inspect.unwrap(nn.InstanceNorm.__call__): _calls.instance_norm,
}
_WRAPPERS: dict[Any, Callable[..., Any]] = {
    inspect.unwrap(nn.WeightNorm.__call__): _weights.weight_norm,
    inspect.unwrap(nn.SpectralNorm.__call__): _weights.spectral_norm,
}


@dataclasses.dataclass(frozen=True)
class _Options:
    """normjax's additions, set to what Flax's layers do. A call gives the converting context."""

    implementation: Implementation | None
    activation: None = None
    unbiased_moving_var: bool = False
    debias: bool = False
    _renormalizes: bool = False
    zero_centered: bool = False
    strided: bool = False
    channel_axis: int = -1
    batch_axes: int = 1
    gate_first: bool = False
    round_before_scale: bool = False

    def __call__(self) -> contextlib.AbstractContextManager[None]:
        return _converting(self)


def convert(
    model: Model,
    *example_args: Any,
    implementation: Implementation | None = None,
    **example_kwargs: Any,
) -> Model:
    """Gives a module like `model` in which Flax's norm layers, at any depth, compute as normjax's.

    It has the same attributes, methods, automatic name and variables, and `model` is untouched.
    If it runs and none of Flax's norm layers was in it, it warns.

    Args:
        model: a Linen module: an unbound one, or a submodule that is being defined.
        *example_args, **example_kwargs: optional: what `init` takes after its keys. The model is
            then traced, and a warning names its hand-written norms, which stay as they are.
            `normjax.rewrite` serves those.
        implementation: that of the converted layers.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> from flax import linen as nn
        >>> model, x = nn.Sequential([nn.LayerNorm()]), jnp.array([10000.0, 10002.0])
        >>> variables = model.init(jax.random.key(0), x)
        >>> print(normjax.linen.convert(model).apply(variables, x).round(3))
        [-1.  1.]
    """
    quiet = converted(model, implementation)
    result = running_under(quiet, warning_if_idle)
    if example_args or example_kwargs:
        shapes = view_of(result, None, example_args, example_kwargs).variables
        warn_left_by_convert(norms_in_call(quiet, shapes, example_args, example_kwargs))
    return result


def converted(model: Model, implementation: Implementation | None = None) -> Model:
    """`convert` with no warnings, for the tools that run a model as normjax's."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"Expected an instance of a Linen module, but got {model!r}. "
            "For an NNX model use normjax.nnx.convert."
        )
    return running_under(model, _Options(implementation))


def is_converting() -> bool:
    return any(isinstance(key, _Options) for key in _ACTIVE.value)


def _converting(options: _Options) -> contextlib.AbstractContextManager[None]:
    """Within this context, Flax's norm layers compute as ours."""

    def interceptor(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        method = context.orig_method.func
        note_call(context.module, is_converted=method in _REPLACEMENTS or method in _WRAPPERS)
        if method in _REPLACEMENTS:
            return _REPLACEMENTS[method](context.module, options, *args, **kwargs)
        if method in _WRAPPERS:
            return _WRAPPERS[method](context.module, *args, **kwargs)
        return proceed(*args, **kwargs)

    return intercept(interceptor, options)
