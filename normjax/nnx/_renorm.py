"""Batch renormalization for NNX."""

from typing import Any

from normjax._layers.renorm import check_limits
from normjax.nnx._base import extends
from normjax.nnx._batch_norm import BatchNorm, count_updates


class BatchRenorm(BatchNorm):
    """A batch norm for small or correlated batches, which trains on what inference will see.

    This is batch renormalization (Ioffe 2017, arXiv:1702.03275), with `BatchNorm`'s arguments.
    In training, `y = ((x - batch_mean) / batch_std * r + d) * scale + bias`, with
    `r = clip(batch_std / std, 1 / r_max, r_max)` and
    `d = clip((batch_mean - mean) / std, -d_max, d_max)` from the moving statistics before the call.
    Within those limits y is what inference gives, however small or correlated the batch, while the
    gradient is batch norm's, with r and d constant. Inference is `BatchNorm`'s.

    Args:
        r_max, d_max: the limits of the correction.
        warmup_steps: act as `BatchNorm` for this many updates of the moving statistics. With
            `debias` the first is always such, as there are no statistics yet to correct toward.
        num_features, use_running_average, axis, momentum: as in `BatchNorm`.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: likewise.
        use_scale, use_bias, scale_init, bias_init, unbiased_moving_var, debias: likewise.
        gate_first, round_before_scale, activation, implementation: likewise.
        promote_dtype, rngs, scale_metadata, bias_metadata: likewise.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.BatchRenorm(1, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([[1.0], [5.0]])).ravel().round(3))
        [1. 5.]
    """

    _renormalizes = True

    @extends(BatchNorm)
    def __init__(
        self,
        *args: Any,
        r_max: float = 3.0,
        d_max: float = 5.0,
        warmup_steps: int = 0,
        **kwargs: Any,
    ) -> None:
        check_limits(r_max, d_max, warmup_steps)
        super().__init__(*args, **kwargs)
        self.r_max = r_max
        self.d_max = d_max
        self.warmup_steps = warmup_steps
        if warmup_steps:
            count_updates(self)
