"""The exact statistics of everything that a running norm has seen."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normjax._layers import watching
from normjax._layers.calls import result_dtype
from normjax._layers.measuring import moments_about
from normjax._ops import arguments
from normjax._ops.batch import batch_norm
from normjax._ops.moving import BatchMoments, MovingStats
from normjax._problem.operands import statistics_dtype


class RunningStats(NamedTuple):
    """Each channel's mean, biased variance and count, and what rounding has left out of each.

    Without the rests, a batch's share would soon be too small to change a float32.
    """

    mean: jax.Array
    var: jax.Array
    count: jax.Array  # type: ignore[assignment]
    mean_rest: jax.Array
    var_rest: jax.Array
    count_rest: jax.Array


def starting_value(name: str, shape: tuple[int, ...]) -> jax.Array:
    return jnp.full(shape, name == "var", jnp.float32)


def check_clip(clip: Any) -> None:
    if not isinstance(clip, jax.core.Tracer | None) and not (np.ndim(clip) == 0 and clip > 0):
        raise ValueError(
            f"clip must be None or one positive number, got {clip!r}. "
            "clip=5 keeps the output from -5 to 5."
        )


def call_running_norm(
    layer: Any,
    x: jax.Array,
    stats: RunningStats,
    *,
    axes: tuple[int, ...],
    mask: Any,
    use_running_average: bool,
    frozen: bool,
) -> tuple[jax.Array, RunningStats | None]:
    """`y`, and the statistics to store, if there are any."""
    check_clip(layer.clip)
    center = arguments.flag("center", layer.center)
    x = watching.show_channels(layer, x, x, axes, mask=mask, moving=_moving(stats), frozen=frozen)
    pools = watching.WATCHER.value is None and not (use_running_average or frozen)
    if pools:
        _warn_if_narrow(stats)
        groups = None if layer.axis_name is None else layer.axis_index_groups
        stats = pool_batch(
            stats, x, axes, mask=mask, axis_name=layer.axis_name, axis_index_groups=groups
        )
    y, _ = batch_norm(
        x,
        moving=_applied(stats, center),
        training=False,
        channel_axis=axes,
        epsilon=layer.epsilon,
        mask=mask,
        dtype=result_dtype(layer.dtype, x),
        implementation=layer.implementation,
    )
    if layer.clip is not None:
        y = jnp.clip(y, -layer.clip, layer.clip).astype(y.dtype)
    return y, stats if pools else None


def denormalize(
    y: jax.Array, stats: RunningStats, *, axes: tuple[int, ...], epsilon: Any, center: bool
) -> jax.Array:
    """`y * sqrt(var + epsilon) + mean`, in float32 or wider."""
    wide = arguments.promoted(*map(statistics_dtype, (result_dtype(None, y), stats.var.dtype)))
    mean, var = (
        arguments.feature_at_rank(name, value, y.shape, axes).astype(wide)
        for name, value in _applied(stats, center)._asdict().items()
    )
    return jnp.asarray(y, wide) * jnp.sqrt(var + arguments.epsilon(epsilon)) + mean


def pool_batch(
    stats: RunningStats, x: jax.Array, axes: tuple[int, ...], **over: Any
) -> RunningStats:
    """The statistics with x's added. `over` is as in `moments_about`."""
    origin = moments_about(x, jnp.zeros_like(stats.mean), axes, **over).mean
    return pool_moments(stats, origin, moments_about(x, origin, axes, **over))


@jax.jit
def pool_moments(stats: RunningStats, origin: jax.Array, batch: BatchMoments) -> RunningStats:
    """The statistics with a batch's added, which were measured about `origin`.

    A channel stays as it is if the batch has no valid element there, or a result is not finite.
    Every array keeps its dtype, as the carry of a `scan` must.
    """
    stored = statistics_dtype(stats.mean.dtype)
    old = RunningStats(*(each.astype(stored) for each in stats))
    # In half precision a rest is large enough to matter to the shares below.
    old_count, old_count_rest = _sum_and_rest(old.count, old.count_rest)
    old = old._replace(count=old_count, count_rest=old_count_rest)
    count, offset, var = (each.astype(stored) for each in batch)
    offset += (origin - origin.astype(stored).astype(origin.dtype)).astype(stored)
    origin = origin.astype(stored)

    # The smaller part moves the larger, so no step cancels what it is added to.
    from_batch = count > old.count
    sign = jnp.where(from_batch, -1, 1).astype(stored)
    share = jnp.minimum(count, old.count) / jnp.maximum(count + old.count, 1)
    distance = (origin - old.mean) + (offset - old.mean_rest)
    spread = share * distance * (1 - share) * distance
    mean, mean_rest = _sum_and_rest(
        jnp.where(from_batch, origin, old.mean),
        jnp.where(from_batch, offset, old.mean_rest) + sign * share * distance,
    )
    var, var_rest = _sum_and_rest(
        jnp.where(from_batch, var, old.var),
        jnp.where(from_batch, 0, old.var_rest)
        + (sign * share * ((var - old.var) - old.var_rest) + spread),
    )
    total, count_rest = _sum_and_rest(old.count, old.count_rest + count)
    total = jnp.minimum(total, float(min(jnp.finfo(stats.count.dtype).max, jnp.finfo(stored).max)))
    mean, mean_rest = _narrowed(mean, mean_rest, stats.mean.dtype)
    var, var_rest = _narrowed(var, var_rest, stats.var.dtype)
    total, count_rest = _narrowed(total, count_rest, stats.count.dtype)
    new = RunningStats(mean, var, total, mean_rest, var_rest, count_rest)
    usable = (count > 0) & jnp.isfinite(mean) & jnp.isfinite(var)
    return jax.tree.map(lambda new, old: jnp.where(usable, new.astype(old.dtype), old), new, stats)


def _narrowed(value: jax.Array, rest: jax.Array, dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """`value` rounded to what `dtype` holds, and `rest` with what that loses."""
    if dtype.itemsize >= value.dtype.itemsize:
        return value, rest
    # XLA may drop a cast there and back, which would lose the rest.
    rounded = lax.reduce_precision(value, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)
    return rounded, (value - rounded) + rest


def _warn_if_narrow(stats: RunningStats) -> None:
    narrow = [each.dtype for each in stats if each.dtype.itemsize < 4]
    if narrow:
        arguments.warn(
            f"This RunningNorm's statistics are {narrow[0]}, too narrow for a long run: bfloat16 "
            "follows some ten thousand batches, and float16 counts 65,504 values. Keep them in "
            "float32, and cast only the parameters.",
            RuntimeWarning,
        )


def _sum_and_rest(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`a + b` rounded, and exactly what the rounding lost: Knuth's two-sum."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def _moving(stats: RunningStats) -> MovingStats:
    return MovingStats(stats.mean, stats.var)


def _applied(stats: RunningStats, center: bool) -> MovingStats:
    return MovingStats(stats.mean if center else jnp.zeros_like(stats.mean), stats.var)
