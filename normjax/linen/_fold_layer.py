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
from normjax._tools.view.kinds import KINDS
from normjax._tools.view.model import Module
from normjax.linen import _norms
from normjax.linen._calls import FROZEN, STATS
from normjax.linen._convert import is_converting
from normjax.linen._intercept import intercept
from normjax.linen._view import unboxed

# A folded batch norm's only parameter: the output that it gave for an input of 0.
FOLDED = "folded"


def _calls_of(folding: str, *apis: object) -> dict[Callable[..., Any], Any]:
    """The classes of the kinds that fold in this way, by the function that is their `__call__`.

    A function is still found in a subclass, and under a lifted transformation.
    """
    names = [name for kind in KINDS if kind.folding == folding for name in kind.classes]
    classes = [getattr(api, name) for api in apis for name in names if hasattr(api, name)]
    return {inspect.unwrap(cls.__call__): cls for cls in classes}


LINEAR_CALLS = _calls_of("absorbs", nn)
NORM_CALLS = _calls_of("folds", nn, _norms)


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


def has_new_bias(module: Module) -> bool:
    return not module.use_bias and module.has_variable("params", "bias")


def runs_as_ours(module: Module) -> bool:
    """Whether a batch norm is normjax's, or is Flax's under `convert`."""
    return isinstance(module, _norms.BatchNorm) or is_converting()


def read_call(
    module: Module, /, x: Any, use_running_average: bool | None = None, **options: Any
) -> tuple[jax.Array, bool, dict[str, Any]]:
    """A batch norm's input, whether it trains, and its other keywords."""
    frozen = runs_as_ours(module) and module.has_variable(STATS, FROZEN)
    averages = nn.merge_param(
        "use_running_average", module.use_running_average, use_running_average
    )
    return as_array(x), not (averages or frozen), options


def stand_in(module: Module, x: jax.Array, options: dict[str, Any]) -> jax.Array:
    """What a batch norm returns if the layer before it has done its arithmetic."""
    # Only the dtypes of scale and bias matter. A sharding constraint would count as a use of them.
    scale, bias, at_zero = (
        unboxed(module.get_variable("params", name)) for name in ("scale", "bias", FOLDED)
    )
    affine = module.use_scale or module.use_bias
    dtype = result_dtype(module.dtype, x, scale, bias, at_zero if affine else None)
    # Flax's batch norm ignores the mask in inference.
    return finish(module, x, at_zero if runs_as_ours(module) else None, dtype, **options)
