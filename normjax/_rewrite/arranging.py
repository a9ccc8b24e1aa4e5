"""Moves arrays between the model's shapes and the shape that a site gives x."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normjax._sites import alignments
from normjax._sites.alignments import Alignment, Shape


def at_rank(array: jax.Array, axes: tuple[int, ...], shape: Shape) -> jax.Array:
    """An array whose elements run along these axes of x, with 1 for each of x's other axes."""
    if list(axes) != sorted(axes):
        array = _reshape(array, [shape[axis] for axis in axes])
        array = lax.transpose(array, np.argsort(axes).tolist())
    return _reshape(array, [size if axis in axes else 1 for axis, size in enumerate(shape)])


def as_value(array: jax.Array, alignment: Alignment, aval: jax.core.ShapedArray) -> jax.Array:
    """An array of x's rank, in the shape and type of a value that lines up with x in this way."""
    axes = alignments.slowest_first(alignment)
    order = [axis.number for axis in axes]
    if order != sorted(order):
        array = lax.transpose(array, [*order, *(a for a in range(array.ndim) if a not in order)])
    if array.size != aval.size:
        # The value repeats itself in the gaps before, between and after x's axes.
        own_shape, full_shape, above = [], [], aval.size
        for axis in axes:
            own_shape += [1, axis.size]
            full_shape += [above // (alignment[axis] * axis.size), axis.size]
            above = alignment[axis]
        array = jnp.broadcast_to(_reshape(array, [*own_shape, 1]), (*full_shape, above))
    return _with_type(_reshape(array, aval.shape), aval)


def _with_type(array: jax.Array, aval: jax.core.ShapedArray) -> jax.Array:
    if any(jax.typeof(array).sharding.spec) or any(aval.sharding.spec):
        array = jax.sharding.reshard(array, aval.sharding)
    if (array.dtype, array.weak_type) != (aval.dtype, aval.weak_type):
        array = lax.convert_element_type_p.bind(
            array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    missing = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(missing), to="varying") if missing else array


def _reshape(array: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Keeps the explicit sharding of each axis that begins where one of the new shape's does."""
    aval = jax.typeof(array)
    if not any(aval.sharding.spec):
        return lax.reshape(array, shape)
    spec = [None] * len(shape)
    starts = {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size != 1}
    for old, names in enumerate(aval.sharding.spec):
        new = starts.get(math.prod(aval.shape[:old]))
        shards = aval.shape[old] // aval.sharding.shard_shape(aval.shape)[old]
        if new is not None and shards != 1 and shape[new] % shards == 0:
            spec[new] = names
    return lax.reshape(array, shape, out_sharding=aval.sharding.update(spec=jax.P(*spec)))
