"""What is computed at each norm, inside the program."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from normjax._jax import varying
from normjax._monitor import names, norms
from normjax._monitor.fields import WORST_VARIANCE_ERROR, Dtypes
from normjax._monitor.following import earliest_form, stored_origin
from normjax._monitor.plans import Body, Tap, Watch
from normjax._monitor.sizes import Size, largest, rarely, size_of
from normjax._problem import steps
from normjax._problem.operands import statistics_dtype


class Measures(NamedTuple):
    """A `Reading` of one device's data, without the gradient."""

    input: Size
    output: Size
    variance_max: jax.Array | None
    variance_error: jax.Array | None


class Label(NamedTuple):
    """What is known of a norm while tracing."""

    clues: names.Clues
    dtypes: Dtypes
    hand_written: bool


def watches(body: Body) -> list[Watch]:
    """One for each norm."""
    return [_watch(body, found) for found in norms.find(body.graph)]


def _watch(body: Body, found: norms.FoundNorm) -> Watch:
    origins = (body.origins.get(stored_origin(each)) for each in found.weights)
    clues = names.clues(body.calls + found.node.trail, [i for i in origins if i is not None])
    squares = found.variance.dtype.name if found.variance else None
    dtypes = Dtypes(found.x.dtype.name, found.y.dtype.name, squares)

    one_pass = found.one_pass
    parts = one_pass and (one_pass.mean_square, one_pass.difference, one_pass.summed)
    arrays = (found.x, found.y, found.input_bias, found.mask, found.variance, parts)
    values, structure = jax.tree.flatten(arrays)
    settings = one_pass and (one_pass.epsilon, one_pass.axes, one_pass.is_masked)
    return Watch(
        Label(clues, dtypes, hand_written=not norms.is_own_call(found.node.equation)),
        found.node,
        values,
        lambda *values: _measure(settings, *jax.tree.unflatten(structure, values)),
        Tap(found.first_term, found.node) if found.first_term else Tap(earliest_form(found.x)),
        accumulate=functools.partial(jax.tree.map, jnp.maximum),
        is_final=_is_at_fault,
    )


@functools.partial(jax.jit, static_argnums=0)
def _measure(
    one_pass_settings: tuple[float, tuple[int, ...], bool] | None,
    x: jax.Array,
    y: jax.Array,
    input_bias: jax.Array | None,
    mask: jax.Array | None,
    variance: jax.Array | None,
    one_pass_parts: tuple[jax.Array, jax.Array, jax.Array | None] | None,
) -> Measures:
    x = steps.apply(x, input_bias=input_bias)
    if mask is not None:  # normjax reads what is not finite as 0, outside a mask
        x = jnp.where((mask != 0) | jnp.isfinite(x), x, 0)
    variance_max = variance_error = None
    if variance is not None:
        variance_max = largest(jnp.abs(variance).astype(statistics_dtype(variance.dtype)))
    if one_pass_parts and one_pass_settings:
        variance_error = _variance_error(*one_pass_parts, *one_pass_settings)
    return Measures(size_of(x), size_of(y), variance_max, variance_error)


def _variance_error(
    mean_square: jax.Array,
    difference: jax.Array,
    x: jax.Array | None,
    epsilon: float,
    axes: tuple[int, ...],
    is_masked: bool,
) -> jax.Array:
    """The rounding of `mean(x²)`, as a share of the variance that is left of it."""
    wide = statistics_dtype(difference.dtype)
    rounding = mean_square.astype(wide) * float(jnp.finfo(mean_square.dtype).eps)
    left = jnp.maximum(difference.astype(wide), 0) + epsilon
    error = jnp.where(rounding < left, rounding / left, jnp.sign(rounding))
    worst = largest(error)
    if x is None:
        return worst
    worst, x = varying.alike((worst, x))  # statistics may be pooled over devices that x differs on
    closer_look = functools.partial(_worst_that_varies, error, x, axes, is_masked)
    return rarely(worst > WORST_VARIANCE_ERROR, closer_look, worst)


def _worst_that_varies(
    error: jax.Array, x: jax.Array, axes: tuple[int, ...], is_masked: bool
) -> jax.Array:
    """A set of equal values has no digits to lose. Nor has a padded one with a single value."""
    if is_masked:
        are_equal = x.max(axes) <= jnp.where(x == 0, jnp.inf, x).min(axes)
        return largest(jnp.where(are_equal.reshape(error.shape), 0, error))
    # Each of these two tests joins a pass that a GPU makes anyway, for its kind of set.
    are_rows = axes == tuple(range(x.ndim - len(axes), x.ndim))
    if are_rows or any(jax.typeof(x).sharding.spec):  # an explicit shard cannot be sliced
        return largest(jnp.where((x.max(axes) == x.min(axes)).reshape(error.shape), 0, error))
    first = x[tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))]
    return jnp.max(jnp.where(x == first, 0, error.reshape(first.shape)), initial=0)


def _is_at_fault(measures: Measures) -> jax.Array:
    is_finite = jnp.isfinite(jnp.stack(jax.tree.leaves(measures))).all()
    if measures.variance_error is None:
        return ~is_finite
    return ~is_finite | (measures.variance_error > WORST_VARIANCE_ERROR).any()
