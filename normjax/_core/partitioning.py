"""Runs a kernel on each shard under a sharded `jit`, where XLA would otherwise gather the array."""

import functools
import hashlib
from collections.abc import Callable, Sequence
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
        mesh, names = _mesh_of(device_grid(arg_types[0].sharding, len(shape)), len(shape), devices)
        for axis, size in enumerate(shape):
            if axis in whole_axes or size % np.prod([mesh.shape[name] for name in names[axis]]):
                names[axis] = ()
        spec = PartitionSpec(*(each or None for each in names))

        def sharding(array: Any) -> NamedSharding:
            return NamedSharding(mesh, spec_like(spec, shape, array.shape))

        def sum_over_shards(gradient: jax.Array, full: Any) -> jax.Array:
            summed = [axis for axis, size in enumerate(shape) if full.shape[axis] != size]
            return lax.psum(gradient, sum((names[axis] for axis in summed), ()))

        def local(*leaves: jax.Array) -> Tree:
            pooled = problem
            if args[0].moments is None:  # inference pools nothing
                pooled = problem.but(axis_names=sum((names[axis] for axis in problem.axes), ()))
            # XLA calls this while compiling, too late for the constraints of an explicit mesh.
            with automatic_mesh(), precision.enough_for(leaves):
                results = compute(pooled, *jax.tree.unflatten(tree, leaves))
                if not isinstance(results, Results):
                    return jax.tree.map(sum_over_shards, results, result_types)
                return results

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
    """Shardy's einsum-like rule: x's axes, with a name of its own for each broadcast axis."""
    terms = [
        " ".join(
            f"x{axis}" if size == shape[axis] else f"b{index}_{axis}"
            for axis, size in enumerate(array.shape)
        )
        for index, array in enumerate([*args, *results])
    ]
    rule = f"{', '.join(terms[: len(args)])} -> {', '.join(terms[len(args) :])}"
    return rule, {"need_replication_factors": tuple(f"x{axis}" for axis in whole_axes)}


def _mesh_of(
    grid: np.ndarray | None, rank: int, devices: int
) -> tuple[AbstractMesh, list[tuple[str, ...]]]:
    """A mesh that can express a grid of devices, and the mesh axes along each axis of the array.

    Each run of evenly spaced device numbers is one mesh axis, and wider spacing comes first.
    """
    undivided: list[tuple[str, ...]] = [()] * rank
    if grid is None:
        return AbstractMesh((devices,), ("all",)), undivided
    sizes: dict[int, int] = {}
    names: list[tuple[str, ...]] = []
    for axis in range(rank + 1):
        numbers = np.moveaxis(grid, axis, 0).reshape(grid.shape[axis], -1)[:, 0]
        names.append(())
        while len(numbers) > 1:
            spacing = int(numbers[1] - numbers[0])
            even = numbers - numbers[0] == spacing * np.arange(len(numbers))
            sizes[spacing] = size = len(numbers) if even.all() else int(even.argmin())
            names[axis] = (f"every_{spacing}", *names[axis])
            numbers = numbers[::size]
    if np.prod(list(sizes.values())) != devices:
        return AbstractMesh((devices,), ("all",)), undivided
    spacings = sorted(sizes, reverse=True)
    mesh = AbstractMesh(tuple(sizes[s] for s in spacings), tuple(f"every_{s}" for s in spacings))
    return mesh, names[:rank]
