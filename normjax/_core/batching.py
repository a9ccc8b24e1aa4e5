"""`vmap` of an operation is the same operation, on arrays with one more axis.

A rule takes `positions`, which says where each argument has the mapped axis, or None if it has
none. It returns the results, and the same for them.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from normjax._core.array_types import align
from normjax._jax.primitives import MappedAxis, Operation, Tree
from normjax._problem.operands import OPERANDS, Operands, Wanted
from normjax._problem.problems import Problem


def by_vmap(
    plain: Callable[..., Tree], axis: MappedAxis, args: Tree, positions: Tree, **static: Any
) -> tuple[Tree, Tree]:
    """Maps the plain formula instead."""
    function = functools.partial(plain, **static)
    results = jax.vmap(function, positions, axis_name=axis.name, axis_size=axis.size)(*args)
    return results, _in_front(results)


def forward(
    operation: Operation,
    plain: Callable[..., Tree],
    axis: MappedAxis,
    args: tuple[Operands],
    positions: tuple[Any],
    *,
    problem: Problem,
    **static: Any,
) -> tuple[Tree, Tree]:
    if _needs_plain(axis, problem, positions[0]):
        return by_vmap(plain, axis, args, positions, problem=problem)
    operands = _operands(axis, args[0], positions[0], frozenset())
    results = operation(align(operands.x, operands), problem=problem.mapped(axis.name), **static)
    result_positions = _in_front(results)
    if axis.name in problem.axis_names:  # the examples share their statistics
        results = results._replace(moments=jax.tree.map(lambda each: each[0], results.moments))
        result_positions = result_positions._replace(moments=None)
    return results, result_positions


def backward(
    operation: Operation,
    plain: Callable[..., Tree],
    axis: MappedAxis,
    args: tuple[Operands, Any, Any],
    positions: tuple[Any, Any, Any],
    *,
    problem: Problem,
    wanted: Wanted,
    **static: Any,
) -> tuple[Tree, Tree]:
    if _needs_plain(axis, problem, positions[0]):
        return by_vmap(plain, axis, args, positions, problem=problem, wanted=wanted)
    operands = _operands(axis, args[0], positions[0], wanted)
    saved = jax.tree.map(axis.to_front, args[1], positions[1])
    if axis.name in problem.axis_names:  # the examples share their statistics
        saved = jax.tree.map(lambda each: each[:1], saved)
    cotangents = jax.tree.map(axis.to_front, args[2], positions[2])
    aligned = align(operands.x, (operands, saved, cotangents))
    gradients = operation(*aligned, problem=problem.mapped(axis.name), wanted=wanted, **static)
    return gradients, _in_front(gradients)


def _in_front(results: Tree) -> Tree:
    return jax.tree.map(lambda _: 0, results)


def _needs_plain(axis: MappedAxis, problem: Problem, positions: Any) -> bool:
    """Whether the mapped problem is one that `Problem` cannot describe."""
    if axis.name in problem.axis_names:
        return problem.axis_index_groups is not None or positions.epsilon is not None
    return axis.size == 0


def _operands(axis: MappedAxis, operands: Operands, positions: Any, wanted: Wanted) -> Operands:
    """Operands with the axis in front; it has size 1 in those that all examples can share."""

    def share(array: jax.Array, position: int | None) -> jax.Array:
        return array[None] if position is None else axis.to_front(array, position)

    moved = {}
    for name, role in OPERANDS.items():
        # A gradient has its operand's shape, and each example needs its own.
        move = share if role.broadcasts and name not in wanted else axis.to_front
        moved[name] = jax.tree.map(move, getattr(operands, name), getattr(positions, name))
    return Operands(**moved)
