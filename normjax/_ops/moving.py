"""Batch norm's moving statistics, and their update."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from normjax._backends.xla.moments import pool
from normjax._core.array_types import sharded_like
from normjax._ops import arguments
from normjax._problem.operands import Moments, statistics_dtype

MOST_UPDATES = 2**24  # where a float32 stops counting
_TOLERATED_SHORTFALL = 0.01


class MovingStats(NamedTuple):
    """Batch norm's moving mean and variance, which training updates and inference uses.

    Attributes:
        mean: One value for each channel.
        var: The same. Keep both in float32, where a small update is not lost to rounding.

    Example:
        >>> import jax.numpy as jnp, normjax
        >>> moving = normjax.MovingStats(mean=jnp.array([1.0]), var=jnp.array([4.0]))
        >>> y, _ = normjax.batch_norm([[5.0]], moving=moving, training=False, epsilon=0)
        >>> print(y)
        [[2.]]
    """

    mean: jax.Array
    var: jax.Array


class BatchMoments(NamedTuple):
    """One batch's count of valid elements, mean and biased variance, for each channel."""

    count: jax.Array  # type: ignore[assignment]
    mean: jax.Array
    var: jax.Array


def update_moving(
    moving: MovingStats, moments: BatchMoments, *, momentum: float | jax.Array, unbiased: bool
) -> MovingStats:
    """Moves the statistics toward a batch's, in the channels where those are usable."""
    return _update(moving, moments, check_momentum(momentum), bool(unbiased))[0]


@functools.partial(jax.jit, static_argnames=("unbiased", "debias"))
def update_and_count(
    moving: MovingStats,
    updates: jax.Array,
    moments: BatchMoments,
    *,
    momentum: float | jax.Array,
    unbiased: bool,
    debias: bool,
) -> tuple[MovingStats, jax.Array]:
    """`update_moving`, and each channel's count of `updates` after it.

    With `debias`, update n gives the batch the weight `(1 - momentum) / (1 - momentum ** n)`. The
    result is Adam's corrected average, in which the starting values have no weight.
    """
    updates = updates.astype(statistics_dtype(updates.dtype))
    if debias:
        rate = jnp.asarray(1 - momentum, updates.dtype)
        total = -jnp.expm1((updates + 1) * jnp.log1p(-rate))
        share = jnp.where(rate > 0, rate / jnp.where(rate > 0, total, 1), 1 / (updates + 1))
        momentum = jnp.where(updates > 0, 1 - share, 0)
    moving, moved = _update(moving, moments, momentum, unbiased)
    return moving, jnp.where(sharded_like(updates, moved), updates + 1, updates)


@jax.jit
def merge_moments(a: BatchMoments, b: BatchMoments) -> BatchMoments:
    """The moments of two batches taken together."""
    count, mean, var = (jnp.stack(pair) for pair in zip(a, b, strict=True))
    parts = Moments(count.astype(var.dtype), mean, jnp.zeros_like(mean), var)
    pooled = pool(parts, lambda values: tuple(each.sum(0) for each in values))
    return BatchMoments(pooled.count, pooled.shift + pooled.offset, pooled.var)


def check_momentum(value: Any) -> Any:
    return arguments.number(
        "momentum", value, most=1, hint="It is the weight of the old statistics, such as 0.99."
    )


def warn_if_too_narrow(moving: MovingStats, momentum: float | jax.Array) -> None:
    """Warns of state that rounding would stop short of its target. A traced momentum passes."""
    narrow = [
        array.dtype
        for array in moving
        if array.dtype.itemsize < 4 and jnp.issubdtype(array.dtype, jnp.floating)
    ]
    if not narrow or isinstance(check_momentum(momentum), jax.core.Tracer) or float(momentum) == 1:
        return
    dtype = max(narrow, key=lambda each: float(jnp.finfo(each).eps))
    # An update is lost once it is less than half the distance to the next float.
    shortfall = float(jnp.finfo(dtype).eps) / 2 / (1 - float(momentum))
    if shortfall > _TOLERATED_SHORTFALL:
        arguments.warn(
            f"The moving statistics are {dtype}, too narrow for momentum={momentum}: updates round "
            f"to nothing up to {min(shortfall, 1):.0%} short of the true values. Keep them in "
            "float32, and cast only the parameters.",
            RuntimeWarning,
        )


@functools.partial(jax.jit, static_argnums=3)
def _update(
    moving: MovingStats, moments: BatchMoments, momentum: jax.Array, unbiased: bool
) -> tuple[MovingStats, jax.Array]:
    count, mean, var = moments
    if unbiased:
        var = var * (count / jnp.maximum(count - 1, 1)).astype(var.dtype)
    usable = (count > 0) & jnp.isfinite(mean) & jnp.isfinite(var)

    def blend(old: jax.Array, batch: jax.Array) -> jax.Array:
        stored = (
            arguments.promoted(old.dtype, "complex64") if jnp.iscomplexobj(batch) else old.dtype
        )
        wide = arguments.promoted(statistics_dtype(stored), batch.dtype)
        kept, taken = (jnp.asarray(weight).astype(wide) for weight in (momentum, 1 - momentum))
        # State keeps its sharding from step to step, however x is sharded.
        batch = sharded_like(old, jnp.where(usable, batch, 0))
        forgotten = (kept == 0) & ~jnp.isfinite(old)  # 0 * NaN would not clear it
        old = jnp.where(forgotten, 0, old)
        return (kept * old.astype(wide) + taken * batch.astype(wide)).astype(stored)

    before = MovingStats(*map(arguments.floating, moving))
    after = MovingStats(blend(before.mean, mean), blend(before.var, var))
    # Tested after the cast, since a finite value may overflow the dtype that stores it.
    moves = sharded_like(before.mean, usable)
    for new in after:
        moves &= sharded_like(before.mean, jnp.isfinite(new))
    moving = jax.tree.map(
        lambda old, new: jnp.where(sharded_like(old, moves), new, old.astype(new.dtype)),
        before,
        after,
    )
    return moving, moves
