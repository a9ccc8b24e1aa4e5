"""What it takes to make a call again through its public form, such as `lax.scan`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

from normjax._jax.programs import Equation, opened

T = TypeVar("T")


def scan_counts(equation: Equation) -> tuple[int, int]:
    """How many constants and how many carries a scan has. Its parameters vary between versions."""
    body = opened(equation.params["jaxpr"])
    carries = len(body.outvars) - _count_stacked(equation.outvars, body.outvars)
    return len(body.invars) - carries - _count_stacked(equation.invars, body.invars), carries


def _count_stacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
    pairs = zip(outside, inside, strict=True)
    return sum(stack.aval.shape != one.aval.shape for stack, one in pairs)


def jit_shardings(equation: Equation) -> tuple[list[Any], list[Any]]:
    """Those of a jit's inputs and of its outputs, with None where the compiler chooses."""

    def given(key: str) -> list[Any]:
        return [s if isinstance(s, jax.sharding.Sharding) else None for s in equation.params[key]]

    return given("in_shardings"), given("out_shardings")


def argument_names(equation: Equation) -> Sequence[str]:
    """How a jitted function knows its operands, as in `operands.x`. Transformations may lose it."""
    return opened(equation.params["jaxpr"]).debug_info.arg_names or ()


def manual_axes() -> tuple[Hashable, ...]:
    """The mesh axes of every `shard_map` or `pmap` that is being traced."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def varying_everywhere(array: jax.Array) -> jax.Array:
    """The array, typed as one that differs along every manual axis."""
    varying = jax.typeof(array).manual_axis_type.varying
    missing = tuple(axis for axis in manual_axes() if axis not in varying)
    return lax.pcast(array, missing, to="varying") if missing else array


def with_axes_of(equation: Equation, function: Callable[[], T]) -> T:
    """Calls a function where the axes that a call maps over have their names and sizes."""
    if equation.primitive.name != "shard_map":
        return function()
    results: list[T] = []
    mapped = jax.shard_map(
        lambda: results.append(function()),
        mesh=equation.params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=equation.params["newly_manual_axes"],
    )
    with equation.ctx.manager:
        jax.eval_shape(mapped)
    return results[0]


def in_any_mesh(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function with small results, on arrays that may come from within `auto_axes`.

    There, and in `explicit_axes`, the mesh has other axis types, and JAX refuses to mix the two.
    """
    here = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(each).sharding.mesh for each in jax.tree.leaves(arguments))
    others = [each for each in meshes if not each.empty and each != here]
    if here.empty or all(each.manual_axes != here.manual_axes for each in others):
        return function(*arguments)
    automatic = dict.fromkeys(here.explicit_axes, jax.sharding.AxisType.Auto)
    with jax.sharding.use_abstract_mesh(here.update_axis_types(automatic)):
        # Along automatic axes this changes an array's type, and moves no data.
        results = function(*jax.sharding.reshard(arguments, jax.P()))
    return jax.sharding.reshard(results, jax.P())
