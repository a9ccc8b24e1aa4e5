"""Batch norm."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normjax._ops import arguments
from normjax._ops.arguments import Axes, AxisName, DType, IndexGroups, Modulation, Options, Values
from normjax._ops.moving import (
    BatchMoments,
    MovingStats,
    check_momentum,
    update_moving,
    warn_if_too_narrow,
)
from normjax._ops.operands import describe
from normjax._ops.standardize import Form, compute, evaluate, warn_of_single_value
from normjax._problem.operands import Moments, Operands, Results
from normjax._problem.problems import Activation, Implementation


def batch_norm(
    x: Values,
    scale: Values | None = None,
    bias: Values | None = None,
    moving: MovingStats | None = None,
    *,
    training: bool,
    channel_axis: Axes = -1,
    momentum: float | jax.Array = 0.99,
    unbiased_moving_var: bool = False,
    epsilon: float | jax.Array = 1e-5,
    mask: Values | None = None,
    axis_name: AxisName | None = None,
    axis_index_groups: IndexGroups | None = None,
    modulation: Modulation | None = None,
    shortcut: Values | None = None,
    gate: Values | None = None,
    gate_first: bool = False,
    round_before_scale: bool = False,
    activation: Activation | None = None,
    dtype: DType | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, MovingStats]:
    """Normalizes each channel by its mean and variance over the whole batch.

    `y = (x - mean) / sqrt(var + epsilon) * scale + bias`. Training uses the batch's mean and biased
    variance, and returns `momentum * moving + (1 - momentum) * batch`. A channel whose batch
    statistics are not finite, or that had no valid element, keeps its moving statistics. Inference
    uses `moving`, and returns it.

    Args:
        x: An array of any rank.
        scale, bias: One value for each channel, or arrays of x's rank, or None to leave one out.
        moving: The `MovingStats` so far. In training, None starts from mean 0 and variance 1.
        training: Whether to use and record the batch's statistics. Static under `jax.jit`.
        channel_axis: The axis, or axes, that keep statistics of their own.
        momentum: The weight of the old statistics, as in Flax. PyTorch's 0.1 is 0.9 here.
        unbiased_moving_var: Record the batch's variance times N / (N - 1), as PyTorch does.
        epsilon, mask, dtype, implementation: As in `layer_norm`.
        axis_name, axis_index_groups: Pool the statistics across devices, as in `layer_norm`.
        modulation, shortcut, activation, gate, gate_first, round_before_scale: Operations around
            the norm that are fused with it, as in `layer_norm`.

    Returns:
        y, with x's shape, and the moving statistics.

    Example:
        >>> import normjax
        >>> y, moving = normjax.batch_norm([[1.0], [3.0]], training=True, momentum=0.5, epsilon=0)
        >>> print(y.ravel(), moving.mean, moving.var)
        [-1.  1.] [1.] [1.]
    """
    training = arguments.flag("training", training)
    unbiased = arguments.flag("unbiased_moving_var", unbiased_moving_var)
    form, options, operands = _describe(
        x,
        scale,
        bias,
        channel_axis,
        epsilon=epsilon,
        mask=mask,
        axis_name=axis_name,
        axis_index_groups=axis_index_groups,
        modulation=modulation,
        shortcut=shortcut,
        gate=gate,
        gate_first=gate_first,
        round_before_scale=round_before_scale,
        activation=activation,
        dtype=dtype,
        implementation=implementation,
    )
    momentum = check_momentum(momentum)
    if moving is not None:
        moving = MovingStats(*arguments.pair("moving", moving, "MovingStats(mean, var)"))
    if training:
        warn_of_single_value(form, options, operands.x.shape)
        if moving is not None:
            warn_if_too_narrow(moving, momentum)
        return evaluate(
            functools.partial(_train, unbiased), form, options, operands, moving, momentum
        )
    if moving is None:
        raise ValueError(
            "Inference needs moving statistics, got training=False and moving=None. "
            "Pass the MovingStats that training returned."
        )
    return evaluate(_infer, form, options, operands, moving)[0], moving


def batch_norm_with_moments(
    x: Values,
    scale: Values | None,
    bias: Values | None,
    *,
    channel_axis: Axes = -1,
    epsilon: float | jax.Array = 1e-5,
    warn: bool = True,
    **common: Any,
) -> tuple[jax.Array, BatchMoments]:
    """Training's output, and the batch's own statistics."""
    form, options, operands = _describe(x, scale, bias, channel_axis, epsilon=epsilon, **common)
    if warn:
        warn_of_single_value(form, options, operands.x.shape)
    return evaluate(_measure, form, options, operands)


def _describe(
    x: Any, scale: Any, bias: Any, channel_axis: Axes, **keywords: Any
) -> tuple[Form, Options, Operands]:
    x = arguments.required("x", x)
    channels = arguments.axes("channel_axis", channel_axis, x.shape)
    others = tuple(axis for axis in range(x.ndim) if axis not in channels)
    return Form("batch_norm", others, channels), *describe(x, scale, bias, **keywords)


def _at_rank(form: Form, shape: tuple[int, ...], moving: MovingStats) -> list[jax.Array]:
    return [
        arguments.feature_at_rank(f"moving.{name}", value, shape, form.feature_axes)
        for name, value in zip(moving._fields, moving, strict=True)
    ]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _infer(form: Form, options: Options, operands: Operands, moving: MovingStats) -> Results:
    mean, var = _at_rank(form, operands.x.shape, moving)
    moments = Moments(jnp.ones_like(var.real), mean, jnp.zeros_like(mean), var.real)
    return compute(form, options, operands._replace(moments=moments))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _measure(form: Form, options: Options, operands: Operands) -> tuple[jax.Array, BatchMoments]:
    y, _, moments = compute(form._replace(returns_moments=True), options, operands)
    assert moments is not None
    count, shift, offset, var = (each.squeeze(form.reduction_axes) for each in moments)
    return y, BatchMoments(lax.stop_gradient(count), shift + offset, var)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _train(
    unbiased: bool,
    form: Form,
    options: Options,
    operands: Operands,
    moving: MovingStats | None,
    momentum: jax.Array,
) -> tuple[jax.Array, MovingStats]:
    if moving is not None:
        _at_rank(form, operands.x.shape, moving)
    y, moments = _measure(form, options, operands)
    if moving is None:
        moving = MovingStats(jnp.zeros_like(moments.mean), jnp.ones_like(moments.var))
    return y, update_moving(moving, moments, momentum=momentum, unbiased=unbiased)
