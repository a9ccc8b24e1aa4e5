"""Sums over the devices that share a norm's sets."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normjax._backends.xla.moments import overflow_guard, pool
from normjax._problem.operands import Moments
from normjax._problem.problems import Norm


def sum_over_devices(problem: Norm, values: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """Sums arrays of one shape over the problem's named axes, in one all-reduce."""
    if not problem.axis_names:
        return values
    stacked = jnp.stack(values)
    groups = problem.axis_index_groups
    try:
        return tuple(lax.psum(stacked, problem.axis_names, axis_index_groups=groups))
    except NotImplementedError:
        if groups is None:
            raise
    # vmap, and shard_map with check_vma, have no grouped psum: each group fills a row of a table.
    group_of = np.empty(sum(map(len, groups)), np.int32)
    for index, members in enumerate(groups):
        group_of[list(members)] = index
    own_group = jnp.asarray(group_of)[lax.axis_index(problem.axis_names)]
    rows = lax.broadcasted_iota(np.int32, (len(groups), *stacked.shape), 0)
    table = lax.psum(jnp.where(rows == own_group, stacked[None], 0), problem.axis_names)
    return tuple(jnp.where(rows == own_group, table, 0).sum(0))


def pool_over_devices(problem: Norm, local: Moments) -> Moments:
    if not problem.axis_names:
        return local
    return pool(local, functools.partial(sum_over_devices, problem), overflow_guard(problem))
