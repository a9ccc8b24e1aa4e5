"""Means and variances that stay accurate far from zero: of an array, and of several pooled.

`mean(x²) - mean(x)²` cancels when the mean is large. So a first estimate of the mean, the *shift*,
is subtracted first, and the mean of what is left is the *offset*.
"""

import enum
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from normjax._backends.xla.sums import Sets, nan_if_infinite
from normjax._problem.operands import Moments, Operands, set_shape, statistics_dtype
from normjax._problem.problems import Norm, Problem
from normjax._problem.steps import round_to

# Sums each of several per-set arrays over the parts that are pooled.
SumOverParts = Callable[[tuple[jax.Array, ...]], tuple[jax.Array, ...]]
# What a variance passes through, to decide what an overflow does.
Guard = Callable[[jax.Array], jax.Array]

# The mean of any sixteenth of a set lies within 4 standard deviations of the whole's.
_SAMPLE = 16

# A variance under this share of the squared offset is within the rounding of its own sums.
_NOISE = 2.0**-14


def squared_magnitude(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


def widened(x: jax.Array) -> jax.Array:
    return x.astype(statistics_dtype(x.dtype))


def only_valid(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    return x if mask is None else jnp.where(mask, x, 0)


def readable(x: jax.Array, mask: jax.Array | None) -> jax.Array:
    """x, with 0 for a NaN or infinity outside the mask."""
    return x if mask is None else jnp.where(mask | jnp.isfinite(x), x, 0)


def cleaning_mask(problem: Problem, operands: Operands) -> jax.Array | None:
    """The mask to give `readable`: none, if the model's own NaNs must stay."""
    if isinstance(problem, Norm) and problem.as_written:
        return None
    return operands.mask


def overflow_guard(problem: Norm) -> Guard:
    return (lambda var: var) if problem.as_written else nan_if_infinite


def per_element(total: jax.Array, count: jax.Array) -> jax.Array:
    """`total / count`, where an empty set's total of 0 stays 0."""
    return total / jnp.maximum(count, 1).astype(total.dtype)


class Estimate(enum.Enum):
    """Where the first estimate of a mean comes from."""

    ZERO = enum.auto()  # the one-pass algorithm, which loses digits far from 0
    WHOLE = enum.auto()  # the whole set, at the price of a pass
    SAMPLE = enum.auto()  # a sixteenth of it
    # From the whole, by a chain of reductions with no slice, which a GPU runs as one kernel.
    CHAINED = enum.auto()


def moments_of(
    x: jax.Array,
    sets: Sets,
    mask: jax.Array | None = None,
    *,
    center: bool = True,
    estimate: Estimate = Estimate.WHOLE,
    sharded: bool = False,
    guard: Guard = nan_if_infinite,
) -> Moments:
    """The moments of x, from sums of its differences from a first estimate of the mean.

    `sharded` says that axis 0 may be divided among devices.
    """
    count = _count(x, sets.axes, mask)
    across_devices = sharded and 0 in sets.axes
    shift = offset = jnp.zeros(count.shape, statistics_dtype(x.dtype))
    differences = widened(sets.join(x))
    if center and estimate is not Estimate.ZERO and x.size != 0:
        # The result does not depend on the shift, so no derivative has to pass through it.
        shift = _first_estimate(lax.stop_gradient(x), sets, mask, estimate, across_devices)
        differences -= sets.join(shift)

    if center:
        offset = _mean(differences, sets, mask)
    if center and estimate is Estimate.CHAINED:
        var = _mean(squared_magnitude(differences - sets.join(offset)), sets, mask)
    else:
        var = _mean(squared_magnitude(only_valid(differences, sets.join(mask))), sets, mask)
        if center:
            var = _variance(var, offset)
    moments = Moments(count, shift, offset, guard(var))
    if across_devices and center:
        return _exact_if_constant(moments)
    return moments


def pool(
    parts: Moments,
    sum_over_parts: SumOverParts,
    guard: Guard = nan_if_infinite,
) -> Moments:
    """The moments of the union of several parts, weighted by count, in two rounds of sums."""
    # The first round gives a common shift.
    weight = parts.count.astype(parts.shift.dtype)
    estimate = lax.stop_gradient(parts.shift + parts.offset)
    total_weight, total = sum_over_parts((weight, weight * estimate))
    count = total_weight.real
    shift = _settled(per_element(total, count))

    # The second sums each part's differences from that shift, and their squares.
    distance = jnp.where(parts.count > 0, (parts.shift - shift) + parts.offset, 0)
    squares = (parts.var + squared_magnitude(distance)).astype(weight.dtype)
    first, second = sum_over_parts((weight * distance, weight * squares))
    offset = per_element(first, count)
    var = guard(_variance(per_element(second.real, count), offset))
    return _exact_if_constant(Moments(count, shift, offset, var))


def recentered(moments: Moments) -> Moments:
    """The same moments, with the shift as near to the mean as one float can be."""
    shift = _settled(moments.shift + lax.stop_gradient(moments.offset))
    return moments._replace(shift=shift, offset=(moments.shift - shift) + moments.offset)


def _first_estimate(
    x: jax.Array, sets: Sets, mask: jax.Array | None, estimate: Estimate, across_devices: bool
) -> jax.Array:
    """An estimate of each mean that is exact for a constant set, in any order of summation."""
    samples = estimate is Estimate.SAMPLE and mask is None
    part = _sample(x, sets, across_devices) if samples else x
    values = widened(sets.join(part))
    terms = math.prod(part.shape[axis] for axis in sets.axes)
    digits = jnp.finfo(x.dtype).nmant + 1
    if samples and digits < 12 and isinstance(terms, int) and terms <= 2 ** (24 - digits):
        # So few copies of so short a number add up exactly, and rounding mends the division.
        return round_to(_mean(values, sets, mask), x.dtype)
    if across_devices:  # see `_exact_if_constant`
        return _settled(_mean(values, sets, mask))
    # The differences from one of a constant set's own elements are all 0.
    pivot = _an_element(x, sets, mask, sliced=estimate is not Estimate.CHAINED)
    return pivot + _settled(_mean(values - sets.join(pivot), sets, mask))


def _sample(x: jax.Array, sets: Sets, whole_batch: bool) -> jax.Array:
    """At least a sixteenth of each set, placed so that a trend leaves its mean near the whole's."""
    joined = sets.join(x)
    spare = float(_SAMPLE)  # the factor by which the sample may still shrink
    for axis in sets.joined_axes:
        size = joined.shape[axis]
        if spare < 2:  # a second slice is worth its price only if it leaves much out
            break
        if not isinstance(size, int) or (whole_batch and axis == 0):
            continue
        kept = math.ceil(size / spare)
        # Evenly spaced, except along the last axis, where that would read every cache line.
        stride = 1 if axis == joined.ndim - 1 else size // kept
        span = (kept - 1) * stride + 1
        start = (size - span) // 2
        joined = lax.slice_in_dim(joined, start, start + span, stride, axis)
        spare *= kept / size
    return sets.split(joined)


def _mean(joined: jax.Array, sets: Sets, mask: jax.Array | None) -> jax.Array:
    count = _count(sets.split(joined), sets.axes, mask)
    return per_element(sets.sum_to(only_valid(joined, sets.join(mask)), count.shape), count)


def _an_element(x: jax.Array, sets: Sets, mask: jax.Array | None, sliced: bool) -> jax.Array:
    """A valid element of each set, or 0 if there is none."""
    count = _count(x, sets.axes, mask)
    if mask is not None:
        return jnp.where(count > 0, _largest(widened(x), sets.axes, mask), 0)
    spec = jax.typeof(x).sharding.spec
    if not sliced or any(spec[axis] for axis in sets.axes):  # explicit sharding allows no slice
        return _largest(widened(x), sets.axes, None)
    joined = sets.join(x)
    first = lax.slice(joined, (0,) * joined.ndim, set_shape(joined.shape, sets.joined_axes))
    return lax.slice(sets.split(widened(first)), (0,) * x.ndim, count.shape)


def _largest(x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None) -> jax.Array:
    if jnp.iscomplexobj(x):
        return lax.complex(_largest(x.real, axes, mask), _largest(x.imag, axes, mask))
    return jnp.max(x if mask is None else jnp.where(mask, x, -jnp.inf), axes, keepdims=True)


def _exact_if_constant(moments: Moments) -> Moments:
    """Mends a constant set's moments where devices could not share an element to start from.

    Its shift is then a few units in the last place off, and all differences are the same. The
    derivatives stay as they were.
    """
    count, shift, offset, var = moments
    rounding, noise = lax.stop_gradient((offset, var))
    constant = noise <= _NOISE * finite_square(rounding)
    rounding, noise = jnp.where(constant, rounding, 0), jnp.where(constant, noise, 0)
    return Moments(count, _settled(shift + rounding), offset - rounding, var - noise)


def _settled(shift: jax.Array) -> jax.Array:
    """The same value, rounded once and for all.

    XLA could merge the division that made it into a subtraction that uses it, with no rounding in
    between. Different uses would then see different shifts.
    """
    if jnp.iscomplexobj(shift):
        return nan_if_infinite(shift)
    return jnp.maximum(shift, jnp.finfo(shift.dtype).min)  # keeps more of XLA's CPU fusion


def _variance(mean_square: jax.Array, mean: jax.Array) -> jax.Array:
    var = mean_square - finite_square(mean)
    # Only rounding makes it negative, so the clamp is no part of the derivative.
    return var - jnp.minimum(lax.stop_gradient(var), 0)


def finite_square(x: jax.Array) -> jax.Array:
    """Where squares overflow, the variance should be infinite, and not `inf - inf`."""
    square = squared_magnitude(x)
    return jnp.minimum(square, jnp.full_like(square, jnp.finfo(square.dtype).max))


def _count(x: jax.Array, axes: tuple[int, ...], mask: jax.Array | None) -> jax.Array:
    """The number of valid elements in each set."""
    dtype = jnp.finfo(statistics_dtype(x.dtype)).dtype  # real, even for complex x
    # Along these axes the mask, if any, is broadcast.
    repeats = math.prod(x.shape[axis] for axis in axes if mask is None or mask.shape[axis] == 1)
    count = jnp.asarray(repeats, dtype)
    if mask is not None:
        count = count * jnp.sum(mask.astype(dtype), axes, keepdims=True)
    return jnp.broadcast_to(count, set_shape(x.shape, axes))
