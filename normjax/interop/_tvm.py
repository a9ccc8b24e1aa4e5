"""Batch norm with TVM's arguments and conventions."""

import jax

from normjax._ops import arguments
from normjax._ops.arguments import Values
from normjax._ops.batch import MovingStats, batch_norm


def tvm_batch_norm(
    x: Values,
    gamma: Values | None,
    beta: Values | None,
    moving_mean: Values,
    moving_var: Values,
    axis: int | None = None,
    epsilon: float | jax.Array | None = None,
    center: bool | None = None,
    scale: bool | None = None,
    training: bool | None = None,
    momentum: float | jax.Array | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Computes `normjax.batch_norm` from the arguments of TVM's `topi.nn.batch_norm`.

    `y = (x - mean) / sqrt(var + epsilon) * gamma + beta`. Training uses the batch's mean and biased
    variance, and returns `(1 - momentum) * moving + momentum * batch`. Unlike in TVM, a negative
    axis works in training, and statistics that are not finite never reach the moving ones.

    Args:
        x: An array of any rank, with C channels along `axis`.
        gamma, beta, moving_mean, moving_var: Shape `(C,)`.
        axis: The channel axis. None, here and below, means TVM's default: 1.
        epsilon: Added to the variance: 1e-5.
        center, scale: Whether to use beta, and gamma: True.
        training: Whether to use and record the batch's statistics: False.
        momentum: The weight of the batch, the opposite of normjax's meaning elsewhere: 0.1.

    Returns:
        y, the moving mean and the moving variance.

    Example:
        >>> import numpy as np
        >>> from normjax.interop import tvm_batch_norm
        >>> y, mean, var = tvm_batch_norm([[1.0], [5.0]], [1.0], [0.0], [0.0], [1.0], training=True)
        >>> print(np.array(y.ravel()).round(2), np.array(mean).round(2), np.array(var).round(2))
        [-1.  1.] [0.3] [1.3]
    """
    weight = arguments.number(
        "momentum",
        0.1 if momentum is None else momentum,
        most=1,
        hint="In TVM it is the weight of the batch, such as 0.1.",
    )
    y, moving = batch_norm(
        x,
        gamma if scale is None or scale else None,
        beta if center is None or center else None,
        MovingStats(
            arguments.required("moving_mean", moving_mean),
            arguments.required("moving_var", moving_var),
        ),
        training=False if training is None else training,
        channel_axis=1 if axis is None else axis,
        momentum=1 - weight,
        epsilon=1e-5 if epsilon is None else epsilon,
    )
    return y, moving.mean, moving.var
