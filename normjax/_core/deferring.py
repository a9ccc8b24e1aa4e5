"""A linear function whose fixed part is computed no sooner than its argument is known.

Autodiff would compute that part in the forward pass and keep it. XLA, given it in the backward
pass, would run it as early as it could, or share it with the forward pass, and keep it likewise.
So the function stays one primitive through every transformation, and is held back when lowered.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normjax._core.plain import is_plain
from normjax._jax import interfaces, programs, varying
from normjax._jax.primitives import Lowered, MappedAxis, Operation, Target, Tree, jvp_rule_from
from normjax._jax.programs import Program

Arrays = list[jax.Array]
Names = tuple[Hashable, ...]


def deferred(
    function: Callable[[Tree, Tree], Tree], fixed: Tree, argument: Tree, axis_names: Names = ()
) -> Tree:
    """`function(fixed, argument)`, which must be linear in `argument` and close over no array.

    `axis_names` lists the named axes that it sums over.
    """
    if is_plain():
        return jax.checkpoint(function)(fixed, argument)
    program, shapes = jax.make_jaxpr(function, return_shape=True)(fixed, argument)
    leaves = jax.tree.leaves(fixed), jax.tree.leaves(argument)
    results = _deferred(*leaves, program=_without_unused(program), axis_names=axis_names)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _without_unused(program: Program) -> Program:
    """A tangent's program holds the primal results too, which must not be computed again."""
    every_result = [True] * len(program.out_avals)
    jaxpr, _ = interfaces.private.dce_jaxpr(program.jaxpr, every_result, instantiate=True)
    return program.replace(jaxpr=jaxpr) if program.jaxpr is not program else jaxpr


def _run(fixed: Arrays, argument: Arrays, *, program: Program, **_: Any) -> Arrays:
    return programs.run(program, [*fixed, *argument])


def _transpose(
    cotangents: list[jax.Array | None],
    args: Any,
    linear: Any,
    *,
    program: Program,
    axis_names: Names,
) -> tuple[None, list[jax.Array | None]]:
    fixed, argument = args  # with None for each linear array
    types = program.in_avals[len(fixed) :]
    unknown = {i: types[i] for i, is_linear in enumerate(linear[1]) if is_linear}
    given = {i: each for i, each in enumerate(cotangents) if each is not None}
    if not given:
        return None, [None] * len(argument)

    def transposed(known: tuple[Arrays, Any], given: dict[int, jax.Array]) -> Arrays:
        fixed, argument = known

        def forward(values: dict[int, jax.Array]) -> dict[int, jax.Array]:
            whole = [values.get(i, each) for i, each in enumerate(argument)]
            results = _run(fixed, whole, program=program)
            return {i: results[i] for i in given}

        (found,) = jax.linear_transpose(forward, unknown)(given)
        return [found[i] for i in unknown]

    results = deferred(transposed, (fixed, argument), given, axis_names)
    found = dict(zip(unknown, results, strict=True))
    return None, [found.get(i) for i in range(len(argument))]


def _batch(
    axis: MappedAxis, args: Any, positions: Any, *, program: Program, axis_names: Names
) -> tuple[Arrays, list[int]]:
    def mapped(fixed: Arrays, argument: Arrays) -> Arrays:
        one = functools.partial(_run, program=program)
        return jax.vmap(one, positions, axis_name=axis.name, axis_size=axis.size)(fixed, argument)

    other_names = tuple(name for name in axis_names if name != axis.name)
    results = deferred(mapped, args[0], args[1], other_names)
    return results, [0] * len(results)


def _run_when_ready(fixed: Arrays, argument: Arrays, *, program: Program, **_: Any) -> Arrays:
    return _run(*_ready(fixed, argument), program=program)


def _lower_ready(target: Target, *types: Any) -> Lowered:
    return Lowered(_after_argument if target.platform == "cpu" else _behind_barrier)


def _behind_barrier(fixed: Arrays, argument: Arrays) -> tuple[Arrays, Arrays]:
    return lax.optimization_barrier((fixed, argument))


def _after_argument(fixed: Arrays, argument: Arrays) -> tuple[Arrays, Arrays]:
    """On a CPU, XLA drops barriers before it plans memory, so the small arrays wait by reading."""
    awaited = next((each for each in argument if each.size), None)
    if awaited is None:
        return fixed, argument
    first = lax.slice(awaited, (0,) * awaited.ndim, (1,) * awaited.ndim).reshape(())
    never = first < first
    smallest = min(each.size for each in fixed if jnp.issubdtype(each.dtype, jnp.floating))
    tied = []
    for each in fixed:
        if each.size == smallest:
            condition, each = varying.alike((never, each))
            each = jnp.where(condition, jnp.zeros_like(each), each)
        tied.append(each)
    return tied, argument


_deferred = Operation("normjax_deferred", lambda *_, program, **__: list(program.out_avals))
_ready = Operation("normjax_ready", lambda fixed, argument: (fixed, argument))

if not interfaces.FAILURE:
    _deferred.define(_run)
    _deferred.define_jvp(jvp_rule_from(_run))
    _deferred.define_transpose(_transpose)
    _deferred.define_batching(_batch)
    _deferred.define_expansion(_run, _run_when_ready)
    # It appears only while the other is lowered, so no transformation meets it.
    _ready.define(lambda fixed, argument: (fixed, argument))
    _ready.define_lowering(_lower_ready)
