"""Makes a fused norm treat its padding as the hand-written one did."""

import functools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import lax

from normjax._backends.xla.devices import sum_over_devices
from normjax._problem.operands import Moments, Operands, statistics_dtype
from normjax._problem.problems import Norm
from normjax._sites.probing import Cause
from normjax._sites.sites import Padding
from normjax._sites.variances import Weighting

# For each cause of NaN, a function that marks the sets that have it. Most are never asked for.
Spoiled = dict[Cause, Callable[[], jax.Array]]


def spoiled_sets(problem: Norm, operands: Operands) -> Spoiled:
    x, mask = operands.x, operands.mask
    assert mask is not None

    def is_empty() -> jax.Array:
        return _total(problem, x, mask.astype(jnp.float32)) == 0

    def has_nan() -> jax.Array:
        # A product as in the model, since XLA may turn either into a `where` that drops the NaN.
        masked = abs(lax.stop_gradient(x)) * mask
        return jnp.isnan(_total(problem, x, masked))

    return {"empty set": functools.cache(is_empty), "NaN in padding": functools.cache(has_nan)}


def nan_where(spoiled: Spoiled, causes: Iterable[Cause], per_set: jax.Array) -> jax.Array:
    for cause in sorted(causes):
        per_set = jnp.where(spoiled[cause](), jnp.nan, per_set)
    return per_set


def as_model(
    padding: Padding, problem: Norm, operands: Operands, spoiled: Spoiled
) -> tuple[Norm, Operands]:
    """The problem and operands that give the model's results."""
    x, mask, epsilon = operands.x, operands.mask, operands.epsilon
    assert mask is not None and epsilon is not None
    if padding.zeroed_by == "where":
        x = jnp.where(mask, x, 0)
    elif padding.zeroed_by == "product":
        x = x * mask

    if padding.weighting is not None:
        moments = _weighted_moments(padding.weighting, problem, x, mask)
        alone = problem.but(axis_names=(), axis_index_groups=None, epsilon_may_differ=False)
        return alone, operands._replace(x=x, mask=None, moments=moments)
    # A NaN for a set's epsilon spoils its results and gradients, and costs no pass over x.
    epsilon = nan_where(spoiled, padding.nan_from, epsilon)
    return problem, operands._replace(x=x, mask=mask, epsilon=epsilon)


def _weighted_moments(
    weighting: Weighting, problem: Norm, x: jax.Array, weights: jax.Array
) -> Moments:
    """The model's statistics, summed around a first estimate of the mean to keep their digits."""
    wide = statistics_dtype(jnp.promote_types(x.dtype, problem.dtype))
    x, weights = x.astype(wide), weights if weights.dtype == bool else weights.astype(wide)
    total = functools.partial(_total, problem, x)

    # The divisor is the count and an excess. In float32, a sum of the two may lose the excess.
    count, divisor = total(weights.astype(wide)), weighting.divisor
    elements_per_count = _set_size(problem, x) / divisor.size
    excess = jnp.full_like(count, divisor.added * elements_per_count)
    if divisor.floor is not None:
        excess += jnp.maximum(divisor.floor * elements_per_count - count, 0)

    def average(values: jax.Array) -> jax.Array:
        return total(values) / (count + excess)

    def mean_square(values: jax.Array) -> jax.Array:
        # Weights go in first, so that padding with a huge square stays 0.
        first = values * weights if weighting.square_power >= 1 else values
        return average(first * (first if weighting.square_power == 2 else values))

    if not problem.center:
        var = mean_square(x)
        shift = offset = jnp.zeros_like(var)
    elif weighting.mean_power == 0:
        mean = average(x)
        shift, offset = mean, jnp.zeros_like(mean)
        var = mean_square(x) - mean**2 if weighting.one_pass else mean_square(x - mean)
    else:
        missing = excess / (count + excess)  # the share of the divisor that no element has
        shift = lax.stop_gradient(average(x * weights))
        offset = average((x - shift) * weights) - shift * missing
        var = mean_square(x - shift - offset)
        if weighting.one_pass:
            var += (shift + offset) * missing * (shift + offset)
    if weighting.floored:
        var = jnp.maximum(var, 0)
    return Moments(jnp.ones_like(var), shift, offset, var)


def _total(problem: Norm, x: jax.Array, values: jax.Array) -> jax.Array:
    """Each set's sum of values that broadcast against x."""
    repeats = math.prod(x.shape[axis] for axis in problem.axes if values.shape[axis] == 1)
    dtype = statistics_dtype(values.dtype)
    local = values.sum(problem.axes, dtype=dtype, keepdims=True) * repeats
    return sum_over_devices(problem, (local,))[0]


def _set_size(problem: Norm, x: jax.Array) -> int:
    size = math.prod(x.shape[axis] for axis in problem.axes)
    if problem.axis_index_groups is not None:
        return size * len(problem.axis_index_groups[0])
    return size * lax.axis_size(problem.axis_names)
