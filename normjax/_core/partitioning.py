"""Runs a kernel on each shard under a sharded `jit`, where XLA would otherwise gather the array."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from normjax._core.array_types import spec_like
from normjax._jax import precision
from normjax._jax.interfaces import private
from normjax._jax.primitives import Tree, automatic_mesh
from normjax._jax.shards import device_grid
from normjax._problem.operands import Results
from normjax._problem.problems import Problem


def on_each_shard(
    compute: Callable[..., Tree], problem: Problem, devices: int, *args: Tree
) -> Tree:
    """`compute(problem, *args)`, divided among devices as x, the first leaf of `args`, is."""
    leaves, tree = jax.tree.flatten(args)
    shape = leaves[0].shape
    whole_axes = problem.whole_axes

    @private.custom_partitioning
    def whole(*leaves: jax.Array) -> Tree:
        return compute(problem, *jax.tree.unflatten(tree, leaves))

    def partition(_: Any, arg_types: Any, result_types: Tree) -> Any:
        """XLA calls this with x's sharding, to learn what each device runs, and on what."""
        grid = device_grid(arg_types[0].sharding, len(shape))
        mesh, names = _mesh_of(grid, len(shape), devices)
        for axis, size in enumerate(shape):
            shards = math.prod(mesh.shape[name] for name in names[axis])
            if axis in whole_axes or size % shards != 0:  # a kernel would count XLA's padding
                names[axis] = ()
        spec = PartitionSpec(*(each or None for each in names))

        def mesh_axes_along(axes: Iterable[int]) -> tuple[str, ...]:
            return tuple(name for axis in axes for name in names[axis])

        def sharding(array: Any) -> NamedSharding:
            return NamedSharding(mesh, spec_like(spec, shape, array.shape))

        def sum_over_shards(gradient: jax.Array, full: Any) -> jax.Array:
            summed = [axis for axis, size in enumerate(shape) if full.shape[axis] != size]
            return lax.psum(gradient, mesh_axes_along(summed))

        def local(*leaves: jax.Array) -> Tree:
            pooled = problem
            if args[0].moments is None:  # inference pools nothing
                pooled = problem.but(axis_names=mesh_axes_along(problem.axes))
            # XLA calls this while compiling, too late for the constraints of an explicit mesh.
            with automatic_mesh(), precision.enough_for(leaves):
                results = compute(pooled, *jax.tree.unflatten(tree, leaves))
                if isinstance(results, Results):
                    return results
                # A parameter's gradient so far covers only this shard's elements.
                return jax.tree.map(sum_over_shards, results, result_types)

        return mesh, local, jax.tree.map(sharding, result_types), jax.tree.map(sharding, arg_types)

    def rule(_: Any, arg_types: Sequence[Any], result_types: Sequence[Any]) -> Any:
        return _sharding_rule(shape, arg_types, result_types, whole_axes)

    whole.def_partition(
        partition,
        sharding_rule=rule,
        infer_sharding_from_operands=lambda *types: partition(*types)[2],  # without Shardy
        decode_shardings=False,
    )
    return whole(*leaves)


def name_of(*facts: Any) -> str:
    """A name for what runs on each shard, from all that decides it.

    XLA asks for that code only while compiling, so a cached program depends on our source too.
    """
    return f"normjax {hashlib.sha256(repr((_source_digest(), facts)).encode()).hexdigest()}"


@functools.cache
def _source_digest() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder in ("_backends", "_core", "_jax", "_problem"):
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _sharding_rule(
    shape: tuple[int, ...], args: Sequence[Any], results: Sequence[Any], whole_axes: tuple[int, ...]
) -> tuple[str, dict[str, Any]]:
    """Shardy's einsum-like rule: x's axes, with a name of its own for each broadcast axis.

    For x, a scale and y, it reads "x0 x1, b1_0 x1 -> x0 x1".
    """
    terms = []
    for index, array in enumerate([*args, *results]):
        factors = []
        for axis, size in enumerate(array.shape):
            factors.append(f"x{axis}" if size == shape[axis] else f"b{index}_{axis}")
        terms.append(" ".join(factors))
    rule = f"{', '.join(terms[: len(args)])} -> {', '.join(terms[len(args) :])}"
    return rule, {"need_replication_factors": tuple(f"x{axis}" for axis in whole_axes)}


def _mesh_of(
    grid: np.ndarray | None, rank: int, devices: int
) -> tuple[AbstractMesh, list[tuple[str, ...]]]:
    """A mesh that can express a grid of devices, and the mesh axes along each axis of the array.

    Each run of evenly spaced device numbers is one mesh axis, and wider spacing comes first. So the
    grid [[0, 1, 2], [3, 4, 5]] has "every_3", of size 2, and then "every_1", of size 3. A grid that
    no mesh can express leaves the array whole on each device.
    """
    no_names: list[tuple[str, ...]] = [()] * rank
    undivided = AbstractMesh((devices,), ("all",)), no_names
    if grid is None:
        return undivided
    sizes: dict[int, int] = {}  # of the mesh axes, by spacing
    names: list[tuple[str, ...]] = []
    for axis in range(rank + 1):  # the last holds replicas
        runs = _even_runs(np.moveaxis(grid, axis, 0).reshape(grid.shape[axis], -1)[:, 0])
        sizes.update(runs)
        names.append(tuple(f"every_{spacing}" for spacing, _ in reversed(runs)))
    if math.prod(sizes.values()) != devices:
        return undivided
    spacings = sorted(sizes, reverse=True)
    mesh = AbstractMesh(tuple(sizes[s] for s in spacings), tuple(f"every_{s}" for s in spacings))
    return mesh, names[:rank]


def _even_runs(numbers: np.ndarray) -> list[tuple[int, int]]:
    """Spacings and lengths, innermost first: [0, 1, 4, 5] gives [(1, 2), (4, 2)]."""
    runs = []
    while len(numbers) > 1:
        spacing = int(numbers[1] - numbers[0])
        even = numbers - numbers[0] == spacing * np.arange(len(numbers))
        length = len(numbers) if even.all() else int(even.argmin())
        runs.append((spacing, length))
        numbers = numbers[::length]
    return runs
