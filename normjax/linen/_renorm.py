"""Batch renormalization for Linen."""

import dataclasses

from normjax.linen._norms import BatchNorm


class BatchRenorm(BatchNorm):
    """A batch norm for small or correlated batches, which trains on what inference will see.

    This is batch renormalization (Ioffe 2017, arXiv:1702.03275), with `BatchNorm`'s arguments.
    Training corrects the batch's statistics toward the moving ones, so that it gives what inference
    does. `normjax.nnx.BatchRenorm` has the formula.

    Attributes:
        r_max, d_max: the limits of the correction. They may be traced, as a schedule's are.
        warmup_steps: act as `BatchNorm` for this many updates of the moving statistics. With
            `debias` the first is always such, as there are no statistics yet to correct toward.
        use_running_average, axis, momentum, force_float32_reductions: as in `BatchNorm`.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: likewise.
        use_scale, use_bias, scale_init, bias_init, unbiased_moving_var, debias: likewise.
        gate_first, round_before_scale, activation, implementation: likewise.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer, x = normjax.linen.BatchRenorm(False, d_max=2.0), jnp.array([[1.0], [5.0]])
        >>> y, new = layer.apply(layer.init(jax.random.key(0), x), x, mutable=["batch_stats"])
        >>> print(y.ravel().round(3))
        [0. 4.]
    """

    _renormalizes = True

    r_max: float = dataclasses.field(default=3.0, kw_only=True)
    d_max: float = dataclasses.field(default=5.0, kw_only=True)
    warmup_steps: int = dataclasses.field(default=0, kw_only=True)
