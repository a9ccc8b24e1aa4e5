"""The types of an operation's arrays: shape and dtype, explicit sharding, and varying axes."""

import math
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from normjax._jax import interfaces, varying
from normjax._jax.primitives import Tree
from normjax._problem.operands import Moments, Operands, Results, set_shape, statistics_dtype
from normjax._problem.problems import Problem


def spec_like(
    spec: PartitionSpec, x_shape: tuple[int, ...], shape: tuple[int, ...]
) -> PartitionSpec:
    """How an array that broadcasts against x is sharded when x is sharded by `spec`."""
    entries = zip(spec, x_shape, shape, strict=False)
    return PartitionSpec(*(names if size == full else None for names, full, size in entries))


def sharded_like(x: jax.Array, array: jax.Array) -> jax.Array:
    """An array that broadcasts against x, with x's explicit sharding."""
    sharding, own = jax.typeof(x).sharding, jax.typeof(array).sharding
    spec = spec_like(sharding.spec, x.shape, array.shape)
    if _named(spec) == _named(own.spec):
        return array
    mesh = own.mesh if sharding.mesh.empty else sharding.mesh
    return jax.sharding.reshard(array, NamedSharding(mesh, spec))


def align(x: jax.Array, arrays: Tree) -> Tree:
    """Gives the arrays x's explicit sharding, and under shard_map one set of varying axes.

    The casts are plain JAX operations, so their transposes sum a replicated parameter's gradient.
    """
    arrays = jax.tree.map(lambda array: sharded_like(x, array), arrays)
    return arrays if interfaces.FAILURE else varying.alike(arrays)


def gather_axes(x: jax.Array, axes: tuple[int, ...], *, unless_divides: int = 1) -> jax.Array:
    """x with no explicit sharding along `axes`.

    An axis stays sharded if its number of shards divides `unless_divides`.
    """
    sharding = jax.typeof(x).sharding
    spec = list(sharding.spec)
    for axis, names in _named(sharding.spec).items():
        mesh_axes = names if isinstance(names, tuple) else (names,)
        shards = math.prod(sharding.mesh.shape[name] for name in mesh_axes)
        if axis in axes and unless_divides % shards != 0:
            spec[axis] = None
    if spec == list(sharding.spec):
        return x
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))


def result_types(problem: Problem, operands: Operands) -> Results:
    """The results' abstract values, from those of the operands."""
    x: Any = operands.x
    moments = None
    if problem.returns_moments:
        shape = set_shape(x.shape, problem.axes)
        moment = x.update(
            shape=shape,
            dtype=statistics_dtype(x.dtype),
            sharding=x.sharding.update(spec=spec_like(x.sharding.spec, x.shape, shape)),
        )
        if not problem.axis_index_groups:  # all devices along the named axes get the same moments
            moment = varying.without(problem.axis_names, moment)
        moments = Moments(moment, moment, moment, moment)
    total = None if operands.residual is None else x
    return Results(x.update(dtype=problem.dtype), total, moments)


def _named(spec: PartitionSpec) -> dict[int, Any]:
    """The mesh axes along each axis that is sharded."""
    return {axis: names for axis, names in enumerate(spec) if names is not None}
