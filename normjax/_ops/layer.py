"""Norms along given axes: layer and RMS norm, their `add_` forms, and two without parameters."""

from typing import Any

import jax

from normjax._ops import arguments
from normjax._ops.arguments import Axes, AxisName, DType, IndexGroups, Modulation, Values
from normjax._ops.standardize import Form, standardize
from normjax._problem.problems import Activation, Implementation


def layer_norm(
    x: Values,
    scale: Values | None = None,
    bias: Values | None = None,
    *,
    axis: Axes = -1,
    zero_centered: bool = False,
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
    """Normalizes to mean 0 and variance 1 along `axis`.

    `y = (x - mean) / sqrt(var + epsilon) * scale + bias`, with statistics in float32 or wider.
    Then come, in this order, the modulation, the shortcut, the activation and the gate.

    Args:
        x: An array of any rank.
        scale, bias: One value for each position along `axis`, or None to leave one out. For values
            that vary by sample or by head, give them x's rank, with size 1 where they do not vary.
        axis: The axis, or axes, to normalize along.
        zero_centered: Multiply by `1 + scale`, as Gemma does.
        epsilon: Added to the variance. It may be traced.
        mask: Booleans, or 0 and 1, that broadcast to x: which elements count toward the statistics.
            The others are still normalized, and read as 0 if they are not finite. Where no
            element counts, the mean is 0 and the variance 1.
        axis_name: Named axes, as of `shard_map` or `vmap`, to pool the statistics over. Each
            device counts by its number of valid elements.
        axis_index_groups: Pool only within these groups of indices along `axis_name`.
        modulation: `(scale, shift)`, for `y * (1 + scale) + shift`. Each is None or of x's rank.
        shortcut: An array of x's rank, to add before the activation.
        gate: An array of x's rank. The result is multiplied by `silu(gate)`.
        gate_first: Normalize `x * silu(gate)` instead, as Mamba-2 does.
        round_before_scale: Round the normalized value to x's dtype before it is scaled, as Llama
            and T5 do.
        activation: "relu", "silu" or "gelu", as `jax.nn` computes them, or any elementwise
            function, which runs as ordinary JAX.
        dtype: The result's dtype. By default x's, or float32 for integers.
        implementation: "xla", "cpu" or "gpu", or None for the fastest that is known to be right.
            One that is named never falls back: it raises if it cannot take the call.

    Returns:
        y, with x's shape.

    Example:
        >>> import numpy as np, normjax
        >>> y = normjax.layer_norm([10000.0, 10001.0, 10002.0])
        >>> print(np.array(y).round(2))
        [-1.22  0.    1.22]
    """
    return _along(
        Form("layer_norm", (), (), zero_centered=zero_centered),
        x,
        scale,
        bias,
        axis,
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


def rms_norm(
    x: Values,
    scale: Values | None = None,
    *,
    axis: Axes = -1,
    zero_centered: bool = False,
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
    """Normalizes to a mean square of 1 along `axis`.

    `y = x / sqrt(mean(x²) + epsilon) * scale`, with statistics in float32 or wider.

    Args:
        x: An array of any rank.
        scale: As in `layer_norm`.
        axis: The axis, or axes, to normalize along.
        zero_centered: Multiply by `1 + scale`, as Gemma does.
        epsilon, mask, dtype, implementation: As in `layer_norm`.
        axis_name, axis_index_groups: Pool the statistics across devices, as in `layer_norm`.
        modulation, shortcut, activation, gate, gate_first, round_before_scale: Operations around
            the norm that are fused with it, as in `layer_norm`.

    Returns:
        y, with x's shape.

    Example:
        >>> import numpy as np, normjax
        >>> y = normjax.rms_norm([1.0, 7.0])
        >>> print(np.array(y).round(2))
        [0.2 1.4]
    """
    return _along(
        Form("rms_norm", (), (), center=False, zero_centered=zero_centered),
        x,
        scale,
        None,
        axis,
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


def add_layer_norm(
    x: Values,
    residual: Values,
    scale: Values | None = None,
    bias: Values | None = None,
    *,
    axis: Axes = -1,
    zero_centered: bool = False,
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
) -> tuple[jax.Array, jax.Array]:
    """Adds a residual to x and applies layer norm to the sum, in one pass over memory.

    Args:
        x: An array of any rank, such as the output of a transformer's block.
        residual: An array of x's shape, such as the residual stream.
        scale, bias: As in `layer_norm`.
        axis: The axis, or axes, to normalize along.
        zero_centered: Multiply by `1 + scale`, as Gemma does.
        epsilon, mask, dtype, implementation: As in `layer_norm`.
        axis_name, axis_index_groups: Pool the statistics across devices, as in `layer_norm`.
        modulation, shortcut, activation, gate, gate_first, round_before_scale: Operations around
            the norm that are fused with it, as in `layer_norm`.

    Returns:
        `(layer_norm(x + residual), x + residual)`. `dtype` applies to the first only.

    Example:
        >>> import numpy as np, normjax
        >>> y, total = normjax.add_layer_norm([1.0, 2.0], [0.0, 3.0])
        >>> print(np.array(y).round(2), total)
        [-1.  1.] [1. 5.]
    """
    return _along(
        Form("add_layer_norm", (), (), zero_centered=zero_centered),
        x,
        scale,
        bias,
        axis,
        residual=_required(residual),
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


def add_rms_norm(
    x: Values,
    residual: Values,
    scale: Values | None = None,
    *,
    axis: Axes = -1,
    zero_centered: bool = False,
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
) -> tuple[jax.Array, jax.Array]:
    """Adds a residual to x and applies RMS norm to the sum, in one pass over memory.

    Args:
        x: An array of any rank, such as the output of a transformer's block.
        residual: An array of x's shape, such as the residual stream.
        scale: As in `layer_norm`.
        axis: The axis, or axes, to normalize along.
        zero_centered: Multiply by `1 + scale`, as Gemma does.
        epsilon, mask, dtype, implementation: As in `layer_norm`.
        axis_name, axis_index_groups: Pool the statistics across devices, as in `layer_norm`.
        modulation, shortcut, activation, gate, gate_first, round_before_scale: Operations around
            the norm that are fused with it, as in `layer_norm`.

    Returns:
        `(rms_norm(x + residual), x + residual)`. `dtype` applies to the first only.

    Example:
        >>> import numpy as np, normjax
        >>> y, total = normjax.add_rms_norm([1.0, 2.0], [0.0, 5.0])
        >>> print(np.array(y).round(2), total)
        [0.2 1.4] [1. 7.]
    """
    return _along(
        Form("add_rms_norm", (), (), center=False, zero_centered=zero_centered),
        x,
        scale,
        None,
        axis,
        residual=_required(residual),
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


def mean_std_norm(
    x: Values,
    *,
    axis: Axes = -1,
    epsilon: float | jax.Array = 1e-8,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Normalizes to mean 0 and variance 1 along `axis`, with no parameters.

    `y = (x - mean) / sqrt(var + epsilon)`.

    Args:
        x: An array of any rank.
        axis: The axis, or axes, to normalize along.
        epsilon: Added to the variance. It may be traced.
        implementation: As in `layer_norm`.

    Returns:
        y, with x's shape and dtype.

    Example:
        >>> import numpy as np, normjax
        >>> print(normjax.mean_std_norm(np.float16([-300, 0, 300])))
        [-1.225  0.     1.225]
    """
    form = Form("mean_std_norm", (), ())
    return _along(form, x, None, None, axis, epsilon=epsilon, implementation=implementation)


def l2_norm(
    x: Values,
    *,
    axis: Axes = -1,
    epsilon: float | jax.Array = 1e-12,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Scales vectors to unit length.

    `y = x / sqrt(max(sum(x²), epsilon))`.

    Args:
        x: An array of any rank.
        axis: The axis, or axes, that each vector lies along.
        epsilon: The least squared length to divide by, so that a vector of zeros stays zero.
        implementation: As in `layer_norm`.

    Returns:
        y, with x's shape and dtype.

    Example:
        >>> import numpy as np, normjax
        >>> y = normjax.l2_norm([3.0, 4.0])
        >>> print(np.array(y).round(2))
        [0.6 0.8]
    """
    form = Form("l2_norm", (), (), center=False, unit_length=True)
    return _along(form, x, None, None, axis, epsilon=epsilon, implementation=implementation)


def _along(form: Form, x: Values, scale: Any, bias: Any, axis: Axes, **options: Any) -> Any:
    data = arguments.required("x", x)
    axes = arguments.some_axes("axis", axis, data.shape)
    return standardize(
        form._replace(reduction_axes=axes, feature_axes=axes), data, scale, bias, **options
    )


def _required(residual: Values | None) -> Values:
    if residual is None:
        raise ValueError("residual must be an array of x's shape, got None. Use the plain norm.")
    return residual
