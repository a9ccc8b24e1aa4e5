"""Turns a layer's attributes and arrays into one call of a function.

`layer` has the attributes of Flax's layer. `options` has normjax's additions, and is the same
object unless a layer of Flax's own is being run as ours.
"""

from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from normjax._backends.xla.moments import widened
from normjax._layers import pooling, watching
from normjax._layers.measuring import is_bound, moments_about
from normjax._layers.pooling import BatchState
from normjax._layers.renorm import check_limits, renorm_affine
from normjax._ops import arguments
from normjax._ops.batch import batch_norm, batch_norm_with_moments
from normjax._ops.moving import warn_if_too_narrow
from normjax._ops.standardize import Form, standardize
from normjax._problem.steps import apply as apply_steps

Param = jax.Array | None


class Steps(TypedDict, total=False):
    """The arrays of the steps around a norm, as `normjax.layer_norm` describes them."""

    modulation: arguments.Modulation | None
    shortcut: arguments.Values | None
    gate: arguments.Values | None


def as_array(x: arguments.Values) -> Any:
    return x if isinstance(x, jax.Array | np.ndarray) else jnp.asarray(x)


def result_dtype(dtype: arguments.DType | None, *arrays: Param) -> np.dtype:
    """Flax's rule for the dtype of a layer's result, worked out without touching the arrays."""
    if dtype is None:
        given = [array for array in arrays if array is not None]
        if all(array.dtype == np.float32 for array in given):
            return given[0].dtype  # the usual case, and result_type is slow
        dtype = jnp.result_type(*given)
        return dtype if jnp.issubdtype(dtype, jnp.inexact) else np.dtype(np.float32)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"Dtype must be inexact: {dtype}. Pass a floating or complex dtype.")
    return jax.dtypes.canonicalize_dtype(dtype)


def call_standardize(
    layer: Any,
    options: Any,
    form: Form,
    x: jax.Array,
    scale: Param,
    bias: Param,
    *,
    mask: arguments.Values | None,
    residual: jax.Array | None,
    steps: Steps,
) -> Any:
    """Layer, RMS, group or instance norm: `y`, or `(y, x + residual)`."""
    if watching.WATCHER.value is not None:
        total = x if residual is None else x + residual
        x = watching.show(layer, x, _measured(total, options, steps), form, mask=mask)
    dtype = result_dtype(layer.dtype, x, residual, scale, bias)
    return standardize(
        form,
        x,
        scale,
        bias,
        residual=residual,
        **_common(layer, options, mask, dtype, layer.axis_name, steps),
    )


def call_batch_norm(
    layer: Any,
    options: Any,
    x: jax.Array,
    scale: Param,
    bias: Param,
    state: BatchState,
    *,
    axes: tuple[int, ...],
    dtype: np.dtype,
    mask: arguments.Values | None,
    use_running_average: bool,
    frozen: bool,
    steps: Steps,
    initializing: bool = False,
) -> tuple[jax.Array, BatchState | None]:
    """Batch norm or renorm: `y`, and the state to store, if there is any."""
    moving, pool, updates = state
    watcher = watching.WATCHER.value
    measures = options._renormalizes or watcher is not None
    seen = _measured(x, options, steps) if measures else x
    training = not (frozen or use_running_average)
    x = watching.show_channels(
        layer, x, seen, axes, mask=mask, moving=moving, frozen=frozen, training=training
    )
    for_tool = watcher is not None or pooling.is_recalibrating(pool)
    if for_tool:
        training = not frozen and (watcher is None or watcher.by_batch)
    axis_name = layer.axis_name if training and not initializing else None
    if for_tool and not is_bound(axis_name):
        axis_name = None  # a model trained on many devices may be measured on one
    common = {"channel_axis": axes, **_common(layer, options, mask, dtype, axis_name, steps)}
    momentum, unbiased = layer.momentum, options.unbiased_moving_var
    if counts_updates(options) and updates is None:
        raise ValueError(
            "debias and warmup_steps need a count of updates, which this layer was made without. "
            "Pass them to the constructor."
        )

    if not training:
        return batch_norm(x, scale, bias, moving, training=False, **common)[0], None
    if initializing or watcher is not None:
        return batch_norm_with_moments(x, scale, bias, warn=False, **common)[0], None
    if options._renormalizes and not for_tool:
        scale, bias = _renormalized(options, seen, scale, bias, state, common)
    if pool is None and updates is None:
        common.update(momentum=momentum, unbiased_moving_var=unbiased)
        y, moving = batch_norm(x, scale, bias, moving, training=True, **common)
        return y, _constant(BatchState(moving))
    if not for_tool:
        warn_if_too_narrow(moving, momentum)
    y, moments = batch_norm_with_moments(x, scale, bias, **common)
    unbiased = arguments.flag("unbiased_moving_var", unbiased)
    state = pooling.add_batch(
        state, _constant(moments), momentum=momentum, unbiased=unbiased, debias=options.debias
    )
    return y, _constant(state)


def counts_updates(options: Any) -> bool:
    """Whether a batch norm with these options, which are checked here, stores `updates`."""
    if options._renormalizes:
        check_limits(options.r_max, options.d_max, options.warmup_steps)
    warms_up = options._renormalizes and options.warmup_steps > 0
    return (options.debias is not False and arguments.flag("debias", options.debias)) or warms_up


def _renormalized(
    options: Any, x: jax.Array, scale: Param, bias: Param, state: BatchState, common: dict[str, Any]
) -> tuple[jax.Array, jax.Array]:
    """The scale and bias that make batch norm renormalize. x must be what the norm measures."""
    over = {name: common[name] for name in ("mask", "axis_name", "axis_index_groups")}
    moving, _, updates = state
    # With debias the starting values have no weight, so the first batch has nothing to go toward.
    warmup_steps = max(options.warmup_steps, 1 if options.debias else 0)
    return renorm_affine(
        scale,
        bias,
        moving,
        moments_about(x, moving.mean, common["channel_axis"], **over),
        epsilon=arguments.epsilon(common["epsilon"]),
        r_max=options.r_max,
        d_max=options.d_max,
        active=updates is None or updates >= warmup_steps,
    )


def _measured(x: jax.Array, options: Any, steps: Steps) -> jax.Array:
    """The array whose statistics the norm takes."""
    gate = steps.get("gate")
    if not options.gate_first or gate is None:
        return x
    x, gate = (widened(arguments.floating(as_array(each))) for each in (x, gate))
    return apply_steps(x, gate_before=gate.astype(x.dtype))


def _common(
    layer: Any,
    options: Any,
    mask: arguments.Values | None,
    dtype: np.dtype,
    axis_name: arguments.AxisName | None,
    steps: Steps,
) -> dict[str, Any]:
    return {
        "epsilon": layer.epsilon,
        "mask": mask,
        "axis_name": axis_name,
        "axis_index_groups": None if axis_name is None else layer.axis_index_groups,
        **steps,
        "gate_first": steps.get("gate") is not None and options.gate_first,
        "round_before_scale": options.round_before_scale,
        "activation": options.activation,
        "dtype": dtype,
        "implementation": options.implementation,
    }


def _constant(arrays: Any) -> Any:
    # Outside a trace stop_gradient does nothing, but costs as much as the norm of a small array.
    return jax.tree.map(
        lambda a: jax.lax.stop_gradient(a) if isinstance(a, jax.core.Tracer) else a, arrays
    )
