"""Group and instance norm: statistics for each sample, parameters for each channel."""

import jax

from normjax._ops import arguments
from normjax._ops.arguments import AxisName, DType, IndexGroups, Modulation, Values
from normjax._ops.grouping import check_groups, sample_axes
from normjax._ops.standardize import Form, standardize
from normjax._problem.problems import Activation, Implementation


def group_norm(
    x: Values,
    scale: Values | None = None,
    bias: Values | None = None,
    *,
    num_groups: int,
    strided: bool = False,
    channel_axis: int = -1,
    batch_axes: int = 1,
    epsilon: float | jax.Array = 1e-6,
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
) -> jax.Array:
    """Normalizes each group of channels of each sample.

    `y = (x - mean) / sqrt(var + epsilon) * scale + bias`, with statistics over a group's channels
    and all axes but the samples'.

    Args:
        x: An array with the samples first, C channels, and any number of other axes.
        scale, bias: Shape `(C,)`, or of x's rank, or None to leave one out.
        num_groups: How many groups. It must divide C.
        strided: Put channel c in group `c % num_groups`, not in `c // (C / num_groups)`.
        channel_axis: Any axis after the samples'.
        batch_axes: How many leading axes hold samples. 0 serves one image, as under `vmap`.
        epsilon, mask, dtype, implementation: As in `layer_norm`.
        axis_name, axis_index_groups: Pool the statistics across devices, as in `layer_norm`.
        modulation, shortcut, activation, gate, gate_first, round_before_scale: Operations around
            the norm that are fused with it, as in `layer_norm`.

    Returns:
        y, with x's shape.

    Example:
        >>> import numpy as np, normjax
        >>> y = normjax.group_norm([[1.0, 3.0, 10.0, 30.0]], num_groups=2)
        >>> print(np.array(y).round(2))
        [[-1.  1. -1.  1.]]
    """
    data = arguments.required("x", x)
    channel, fields = sample_axes(data.shape, channel_axis, batch_axes)
    groups = check_groups(num_groups, data.shape, channel)
    return standardize(
        Form("group_norm", fields, (channel,), num_groups=groups, strided=strided),
        data,
        scale,
        bias,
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


def instance_norm(
    x: Values,
    scale: Values | None = None,
    bias: Values | None = None,
    *,
    channel_axis: int = -1,
    batch_axes: int = 1,
    epsilon: float | jax.Array = 1e-6,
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
) -> jax.Array:
    """Normalizes each channel of each sample by its own mean and variance.

    `y = (x - mean) / sqrt(var + epsilon) * scale + bias`, with statistics over all axes but the
    samples' and `channel_axis`. This is `group_norm` with one channel in each group.

    Args:
        x: An array with the samples first, C channels, and any number of other axes.
        scale, bias: Shape `(C,)`, or of x's rank, or None to leave one out.
        channel_axis: Any axis after the samples'.
        batch_axes: How many leading axes hold samples. 0 serves one image, as under `vmap`.
        epsilon, mask, dtype, implementation: As in `layer_norm`.
        axis_name, axis_index_groups: Pool the statistics across devices, as in `layer_norm`.
        modulation, shortcut, activation, gate, gate_first, round_before_scale: Operations around
            the norm that are fused with it, as in `layer_norm`.

    Returns:
        y, with x's shape.

    Example:
        >>> import numpy as np, normjax
        >>> y = normjax.instance_norm([[[1.0, 3.0], [10.0, 30.0]]], channel_axis=1)
        >>> print(np.array(y[0, 1]).round(2))
        [-1.  1.]
    """
    data = arguments.required("x", x)
    channel, fields = sample_axes(data.shape, channel_axis, batch_axes)
    return standardize(
        Form("instance_norm", fields, (channel,)),
        data,
        scale,
        bias,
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
