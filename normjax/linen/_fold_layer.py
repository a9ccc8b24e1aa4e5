"""Runs a Linen model on folded variables.

The variables say what is folded, not the paths: `nn.jit` shares one trace between paths.
"""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import jax
from flax import linen as nn

from normjax._layers.calls import as_array, result_dtype
from normjax._tools.folding.layers import check_folded_call, finish
from normjax.linen._calls import FROZEN, STATS
from normjax.linen._convert import is_converting
from normjax.linen._intercept import intercept
from normjax.linen._norms import BatchNorm

# A folded batch norm's only parameter: the output that it gave for an input of 0.
FOLDED = "folded"

# Keyed by function, to find these calls in subclasses and under lifted transformations too.
LINEAR_CALLS = {
    inspect.unwrap(kind.__call__): kind
    for kind in (nn.Dense, nn.DenseGeneral, nn.Einsum, nn.Conv, nn.ConvTranspose)
}
NORM_CALLS = {inspect.unwrap(kind.__call__) for kind in (nn.BatchNorm, BatchNorm)}


def folding() -> contextlib.AbstractContextManager[None]:
    """Within this context, layers make use of what folding has put among their variables."""
    return intercept(_interceptor, FOLDED)


def _interceptor(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    module, function = context.module, context.orig_method.func
    if function in NORM_CALLS and module.has_variable("params", FOLDED):
        x, training, options = read_call(module, *args, **kwargs)
        check_folded_call(module, training, options)
        return stand_in(module, x, options)
    if function not in LINEAR_CALLS or not has_new_bias(module):
        return proceed(*args, **kwargs)
    vars(module)["use_bias"] = True
    try:
        return proceed(*args, **kwargs)
    finally:
        vars(module)["use_bias"] = False


def has_new_bias(module: Any) -> bool:
    return not module.use_bias and module.has_variable("params", "bias")


def runs_as_ours(module: Any) -> bool:
    """Whether a batch norm is normjax's, or is Flax's under `convert`."""
    return isinstance(module, BatchNorm) or is_converting()


def read_call(
    module: Any, /, x: Any, use_running_average: bool | None = None, **options: Any
) -> tuple[jax.Array, bool, dict[str, Any]]:
    """A batch norm's input, whether it trains, and its other keywords."""
    frozen = runs_as_ours(module) and module.has_variable(STATS, FROZEN)
    averages = nn.merge_param(
        "use_running_average", module.use_running_average, use_running_average
    )
    return as_array(x), not (averages or frozen), options


def stand_in(module: Any, x: jax.Array, options: dict[str, Any]) -> jax.Array:
    """What a batch norm returns if the layer before it has done its arithmetic."""
    scale, bias, at_zero = (
        nn.meta.unbox(module.get_variable("params", name)) for name in ("scale", "bias", FOLDED)
    )
    affine = module.use_scale or module.use_bias
    dtype = result_dtype(module.dtype, x, scale, bias, at_zero if affine else None)
    # Flax's batch norm ignores the mask in inference.
    return finish(module, x, at_zero if runs_as_ours(module) else None, dtype, **options)
