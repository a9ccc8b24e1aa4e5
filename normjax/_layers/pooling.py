"""Pools the moments of several batches, for gradient accumulation and for recalibration.

A pool is a dict of arrays that a batch norm keeps beside its moving statistics. Every array has
their shape, so a pool follows them through `scan`, `vmap` and checkpoints with no rule of its own.
"""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from normjax._ops.moving import (
    BatchMoments,
    MovingStats,
    check_momentum,
    merge_moments,
    update_and_count,
    update_moving,
)

Pool = Mapping[str, jax.Array]


class BatchState(NamedTuple):
    """All that a batch norm stores. Only `debias` and `warmup_steps` need a count of updates."""

    moving: MovingStats
    pool: Pool | None = None
    updates: jax.Array | None = None


def accumulation_pool(moving: MovingStats, steps: int) -> Pool:
    """A pool that makes one update of the moving statistics in every `steps` calls."""
    pool = _empty_pool(moving, "calls", "steps")
    return {**pool, "steps": pool["steps"] + steps}


def recalibration_pool(moving: MovingStats) -> Pool:
    """A pool that replaces the moving statistics with those of all the calls so far."""
    return {**_empty_pool(moving, "skipped"), "origin": _wide_zeros(moving.mean)}


def is_recalibrating(pool: Pool | None) -> bool:
    return pool is not None and "skipped" in pool


def check_steps(steps: Any) -> None:
    if isinstance(steps, bool) or not isinstance(steps, numbers.Integral) or steps < 1:
        raise ValueError(
            f"steps must be a positive integer, the k of optax.MultiSteps, but got {steps!r}."
        )


def add_batch(
    state: BatchState, batch: BatchMoments, *, momentum: Any, unbiased: bool, debias: bool
) -> BatchState:
    """The state after one more batch."""
    moving, pool, updates = state
    if is_recalibrating(pool):
        (batch, pool), momentum = _add_for_recalibration(moving, pool, batch), 0.0
    elif pool is not None:
        batch, pool = _add_for_accumulation(pool, batch)
    if updates is None:
        return BatchState(update_moving(moving, batch, momentum=momentum, unbiased=unbiased), pool)
    moving, updates = update_and_count(
        moving, updates, batch, momentum=check_momentum(momentum), unbiased=unbiased, debias=debias
    )
    return BatchState(moving, pool, updates)


def _empty_pool(moving: MovingStats, *counters: str) -> dict[str, jax.Array]:
    # Counters are floats so that they keep their dtype when users average state across devices.
    real = ("count", "var", *counters)
    return {"mean": _wide_zeros(moving.mean), **{name: _wide_zeros(moving.var) for name in real}}


def _wide_zeros(like: jax.Array) -> jax.Array:
    return jnp.zeros_like(like, dtype=None if like.dtype.itemsize >= 4 else jnp.float32)


def _moments(pool: Pool) -> BatchMoments:
    return BatchMoments(pool["count"], pool["mean"], pool["var"])


def _zero_where(condition: jax.Array, arrays: Any) -> Any:
    return jax.tree.map(lambda array: jnp.where(condition, 0, array), arrays)


@jax.jit
def _add_for_accumulation(pool: Pool, batch: BatchMoments) -> tuple[BatchMoments, Pool]:
    total = merge_moments(_moments(pool), batch)
    calls = pool["calls"] + 1
    due = calls >= pool["steps"]
    pool = {**pool, **_zero_where(due, {**total._asdict(), "calls": calls})}
    return _zero_where(~due, total), pool  # an empty batch leaves the moving statistics alone


@jax.jit
def _add_for_recalibration(
    moving: MovingStats, pool: Pool, batch: BatchMoments
) -> tuple[BatchMoments, Pool]:
    fits = jnp.maximum(jnp.abs(batch.mean), batch.var) <= float(jnp.finfo(moving.var.dtype).max)
    skip = ~fits  # NaN does not fit either
    batch = _zero_where(skip, batch)
    # Means are pooled as distances from the first one. Far from 0, the share of one batch in
    # thousands would otherwise round to nothing.
    origin = jnp.where(pool["count"] > 0, pool["origin"], batch.mean)
    total = merge_moments(_moments(pool), batch._replace(mean=batch.mean - origin))
    skipped = jnp.where(skip, pool["skipped"] + 1, pool["skipped"])
    return (
        total._replace(mean=origin + total.mean),
        {**total._asdict(), "origin": origin, "skipped": skipped},
    )
