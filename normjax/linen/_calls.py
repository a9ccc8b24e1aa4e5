"""The bodies of the Linen layers, as functions that can run on Flax's layers too.

`layer` is a bound module with Flax's attributes, and `options` has normjax's additions.
"""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from flax import linen as nn

from normjax._layers.calls import (
    Param,
    Steps,
    as_array,
    call_batch_norm,
    call_standardize,
    counts_updates,
    result_dtype,
)
from normjax._layers.forms import (
    Form,
    group_channels,
    group_form,
    instance_form,
    layer_form,
    resolve_axes,
    sizes,
)
from normjax._layers.pooling import BatchState
from normjax._ops.arguments import Values, promoted
from normjax._ops.moving import MovingStats
from normjax._problem.operands import statistics_dtype

STATS = "batch_stats"
# Entries beside a batch norm's "mean" and "var". Only the presence of FROZEN counts, not its value.
FROZEN = "frozen"
POOL = "pool"
UPDATES = "updates"


def batch_norm(
    layer: Any,
    options: Any,
    x: Values,
    use_running_average: bool | None = None,
    *,
    mask: Values | None = None,
    **steps: Unpack[Steps],
) -> jax.Array:
    use_running_average = nn.merge_param(
        "use_running_average", layer.use_running_average, use_running_average
    )
    x = as_array(x)
    axes = resolve_axes("axis", layer.axis, x.shape)
    shape = sizes(x.shape, axes)
    stored_dtype = jnp.float32 if layer.force_float32_reductions else layer.param_dtype
    mean = layer.variable(STATS, "mean", jnp.zeros, shape, stored_dtype)
    var = layer.variable(STATS, "var", jnp.ones, shape, stored_dtype)
    pool, updates = nn.meta.unbox(layer.get_variable(STATS, POOL)), None
    if counts_updates(options):
        updates = nn.meta.unbox(layer.get_variable(STATS, UPDATES, jnp.zeros(shape, jnp.float32)))
        if layer.is_initializing():
            layer.put_variable(STATS, UPDATES, updates)
    scale, bias = _params(layer, shape)
    y, state = call_batch_norm(
        layer,
        options,
        x,
        scale,
        bias,
        BatchState(_moving(layer, x, mean.value, var.value), pool, updates),
        axes=axes,
        dtype=result_dtype(layer.dtype, x, scale, bias),
        mask=mask,
        use_running_average=use_running_average,
        frozen=layer.has_variable(STATS, FROZEN),
        steps=steps,
        initializing=layer.is_initializing(),
    )
    if state is not None:
        mean.value, var.value = state.moving
        if state.pool is not None:
            layer.put_variable(STATS, POOL, dict(state.pool))
        if state.updates is not None:
            layer.put_variable(STATS, UPDATES, state.updates)
    return y


def layer_norm(
    layer: Any,
    options: Any,
    x: Values,
    *,
    mask: Values | None = None,
    residual: jax.Array | None = None,
    **steps: Unpack[Steps],
) -> Any:
    """Layer norm or RMS norm, by the type of `layer`."""
    x = as_array(x)
    center = not isinstance(layer, nn.RMSNorm)
    form = layer_form(layer, x.shape, center=center, zero_centered=options.zero_centered)
    return _standardize(layer, options, form, x, mask, steps, residual)


def group_norm(
    layer: Any, options: Any, x: Values, *, mask: Values | None = None, **steps: Unpack[Steps]
) -> jax.Array:
    x = as_array(x)
    num_groups = _num_groups(layer, group_channels(options, x.shape))
    form = group_form(layer, options, x.shape, num_groups)
    return _standardize(layer, options, form, x, mask, steps)


def instance_norm(
    layer: Any, options: Any, x: Values, *, mask: Values | None = None, **steps: Unpack[Steps]
) -> jax.Array:
    x = as_array(x)
    return _standardize(layer, options, instance_form(layer, options, x.shape), x, mask, steps)


def _standardize(
    layer: Any,
    options: Any,
    form: Form,
    x: jax.Array,
    mask: Values | None,
    steps: Steps,
    residual: jax.Array | None = None,
) -> Any:
    shape = sizes(x.shape, form.feature_axes)
    scale, bias = _params(layer, shape, form.zero_centered)
    return call_standardize(
        layer, options, form, x, scale, bias, mask=mask, residual=residual, steps=steps
    )


def _params(layer: Any, shape: tuple[int, ...], zero_centered: bool = False) -> tuple[Param, Param]:
    """Declares scale, then bias: the order decides which random key each one gets."""
    scale = bias = None
    if layer.use_scale:
        init = layer.scale_init
        if zero_centered and init is nn.initializers.ones:
            init = nn.initializers.zeros
        scale = layer.param("scale", init, shape, layer.param_dtype)
    if not isinstance(layer, nn.RMSNorm) and layer.use_bias:
        bias = layer.param("bias", layer.bias_init, shape, layer.param_dtype)
    return scale, bias


def _moving(layer: Any, x: jax.Array, mean: jax.Array, var: jax.Array) -> MovingStats:
    """As in Flax, the statistics widen to the dtype in which it would measure the batch."""
    batch = jnp.finfo(result_dtype(layer.dtype, x)).dtype
    if layer.force_float32_reductions:
        batch = statistics_dtype(batch)
    return MovingStats(
        *(a if a.dtype == batch else a.astype(promoted(a.dtype, batch)) for a in (mean, var))
    )


def _num_groups(layer: Any, channels: int) -> int:
    num_groups, group_size = layer.num_groups, layer.group_size
    if (num_groups is None) == (group_size is None):
        raise ValueError(
            f"Either `num_groups` or `group_size` should be specified, but got {num_groups=} and "
            f"{group_size=}. To use `group_size`, pass `num_groups=None` too."
        )
    if group_size is None:
        if num_groups <= 0 or channels % num_groups:
            raise ValueError(
                f"Number of groups ({num_groups}) does not divide the number of channels "
                f"({channels})."
            )
        return num_groups
    if group_size <= 0 or channels % group_size:
        raise ValueError(
            f"Number of channels ({channels}) is not multiple of the group size ({group_size})."
        )
    return channels // group_size
