"""A primitive that takes pytrees, and keeps its rules clear of JAX's private interfaces."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from normjax._jax import precision, shards, tools
from normjax._jax.interfaces import private

Tree = Any


class Target(NamedTuple):
    """What a program is being lowered for."""

    platform: str | None  # None for several at once
    exported: bool
    automatic_devices: int  # how many XLA has yet to divide the arrays among
    inside_shard_map: bool


class Lowered(NamedTuple):
    """What an operation becomes: a function of its arguments, traced when it is lowered."""

    function: Callable[..., Tree]
    # If it calls `custom_partitioning`: a name that tells it from every other such function.
    shard_name: str | None = None


class MappedAxis(NamedTuple):
    """The axis that a `vmap` adds."""

    name: Hashable
    size: int
    mesh_axis: Any

    def to_front(self, array: jax.Array, position: int | None) -> jax.Array:
        """Moves the axis to the front, or broadcasts an array that lacks it."""
        return private.bdim_at_front(array, position, self.size, self.mesh_axis)


class Operation:
    """A JAX primitive whose arguments and results are pytrees, and whose keywords are static.

    In every rule, None stands for a tangent or cotangent that is known to be zero.
    """

    def __init__(self, name: str, result_types: Callable[..., Tree]) -> None:
        self._name, self._result_types = name, result_types

    def define(self, plain: Callable[..., Tree]) -> None:
        """Creates the primitive. `plain` computes the same with JAX's own primitives."""
        self.primitive = primitive = private.Primitive(self._name)
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(private.apply_primitive, primitive))
        primitive.def_abstract_eval(
            lambda *types, tree, **static: jax.tree.leaves(self._types(types, tree, static))
        )
        tools.define_float_checks(primitive)
        tools.define_taylor_series(
            primitive,
            lambda *leaves, tree, **static: jax.tree.leaves(
                plain(*tree.unflatten(leaves), **static)
            ),
        )

    def __call__(self, *args: Tree, **static: Hashable) -> Tree:
        leaves, tree = jax.tree.flatten(args)
        types = self._types([jax.typeof(leaf) for leaf in leaves], tree, static)
        results = self.primitive.bind(*leaves, tree=tree, **static)
        return jax.tree.unflatten(jax.tree.structure(types), results)

    def _types(self, types: Sequence[Any], tree: Any, static: dict[str, Any]) -> Tree:
        return self._result_types(*tree.unflatten(types), **static)

    def define_jvp(self, rule: Callable[..., tuple[Tree, Tree]]) -> None:
        """`rule(args, tangents, **static)` returns the results and all their tangents."""

        def flat_rule(primals: Any, tangents: Any, *, tree: Any, **static: Any) -> Any:
            dots = tree.unflatten(map(_none_if_zero, tangents))
            with precision.enough_for(primals):
                results, result_dots = rule(tree.unflatten(primals), dots, **static)
            return jax.tree.leaves(results), jax.tree.leaves(result_dots)

        private.primitive_jvps[self.primitive] = flat_rule

    def define_transpose(self, rule: Callable[..., Tree]) -> None:
        """`rule(cotangents, args, linear, **static)` returns cotangents shaped like `args`.

        `linear` marks the leaves that need one; in `args` those are None.
        """

        def flat_rule(cotangents: Any, *leaves: Any, tree: Any, **static: Any) -> Any:
            linear = [private.is_undefined_primal(leaf) for leaf in leaves]
            pairs = list(zip(leaves, linear, strict=True))
            types = [leaf.aval if unknown else jax.typeof(leaf) for leaf, unknown in pairs]
            result_tree: Any = jax.tree.structure(self._types(types, tree, static))
            with precision.enough_for(types):
                found = rule(
                    result_tree.unflatten(map(_none_if_zero, cotangents)),
                    tree.unflatten(None if unknown else leaf for leaf, unknown in pairs),
                    tree.unflatten(linear),
                    **static,
                )
            return [
                ct if keep else None for ct, keep in zip(_up_to(tree, found), linear, strict=True)
            ]

        private.primitive_transposes[self.primitive] = flat_rule

    def define_batching(self, rule: Callable[..., tuple[Tree, Tree]]) -> None:
        """`rule(axis, args, positions, **static)` returns the results and the axis' positions."""

        def flat_rule(data: Any, leaves: Any, positions: Any, *, tree: Any, **static: Any) -> Any:
            names = static["problem"].axis_names if "problem" in static else static["axis_names"]
            if all(position is None for position in positions) and data.name not in names:
                flat = self.primitive.bind(*leaves, tree=tree, **static)
                return flat, [None] * len(flat)
            axis = MappedAxis(data.name, data.size, data.explicit_mesh_axis)
            args, positions = tree.unflatten(leaves), tree.unflatten(positions)
            with precision.enough_for(leaves):
                results, found = rule(axis, args, positions, **static)
            flat, result_tree = jax.tree.flatten(results)
            return flat, _up_to(result_tree, found)

        private.fancy_primitive_batchers[self.primitive] = flat_rule

    def define_pruning(self, rule: Callable[..., Any]) -> None:
        """`rule(used, args, **static)` returns what computes no more than the used results.

        That is new keywords, or a pair of arguments to add. `args` holds variables.
        """

        def flat_rule(used: list[bool], *rest: Any) -> Any:
            equation = rest[-1]  # newer versions of JAX pass more before it
            if not any(used):
                return [False] * len(equation.invars), None
            static = dict(equation.params)
            tree = static.pop("tree")
            types = [each.aval for each in equation.invars]
            results: Any = jax.tree.structure(self._types(types, tree, static))
            found = rule(results.unflatten(used), tree.unflatten(equation.invars), **static)
            outputs = results.unflatten(equation.outvars)
            if isinstance(found, dict):
                kept = dict(jax.tree.leaves_with_path(self._types(types, tree, found)))
                outvars = [v for path, v in jax.tree.leaves_with_path(outputs) if path in kept]
                changes = {"params": found | {"tree": tree}, "outvars": outvars}
                return [True] * len(types), equation.replace(**changes)
            outvars = list(itertools.compress(equation.outvars, used))
            added = equation.replace(
                primitive=jax.lax.add_p, params={}, invars=list(found), outvars=outvars
            )
            return [any(each is term for term in found) for each in equation.invars], added

        private.dce_rules[self.primitive] = flat_rule

    def define_expansion(self, eager: Callable[..., Tree], compiled: Callable[..., Tree]) -> None:
        """For an operation that is no more than a call of these functions, as its mode asks."""

        def flat(function: Callable[..., Tree], *leaves: Any, tree: Any, **static: Any) -> Any:
            with precision.enough_for(leaves):
                return jax.tree.leaves(function(*tree.unflatten(leaves), **static))

        def lower(ctx: Any, *values: Any, **static: Any) -> Any:
            with precision.enough_for(ctx.avals_in):
                return private.lower_fun(functools.partial(flat, compiled, **static))(ctx, *values)

        self.primitive.def_impl(functools.partial(flat, eager))
        private.register_lowering(self.primitive, lower)

    def define_lowering(self, rule: Callable[..., Lowered]) -> None:
        """`rule(target, *types, **static)` is called once the platform and devices are known."""

        def lower(ctx: Any, *values: Any, tree: Any, **static: Any) -> Any:
            context = ctx.module_context
            platform, *others = ctx.platforms or context.platforms
            devices = _automatic_devices(context.axis_context)
            target = Target(
                None if others else platform,
                context.lowering_parameters.for_export,
                devices,
                isinstance(context.axis_context, private.SPMDAxisContext),
            )
            function, shard_name = rule(target, *tree.unflatten(ctx.avals_in), **static)
            lowering = (
                shards.named(ctx, devices, shard_name)
                if shard_name
                else contextlib.nullcontext(ctx)
            )

            def flat(*leaves: jax.Array) -> list[jax.Array]:
                return jax.tree.leaves(function(*tree.unflatten(leaves)))

            # Explicit shardings have done their work, and would bar a kernel's reshapes.
            types = [
                each.update(sharding=_automatic_sharding(each.sharding)) for each in ctx.avals_in
            ]
            with automatic_mesh(), precision.enough_for(types), lowering as ctx:
                return private.lower_fun(flat)(ctx.replace(avals_in=types), *values)

        private.register_lowering(self.primitive, lower)


def jvp_along(function: Callable[..., Tree], args: Tree, tangents: Tree) -> tuple[Tree, Tree]:
    """`jax.jvp` along the leaves of `args` whose tangent is not None."""
    leaves, tree = jax.tree.flatten(args)
    dots = dict(jax.tree.leaves_with_path(tangents))
    paths = [path for path, _ in jax.tree.leaves_with_path(args)]
    moving = {index: dots[path] for index, path in enumerate(paths) if path in dots}

    def of_moving(values: dict[int, jax.Array]) -> Tree:
        moved = [values.get(index, leaf) for index, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(tree, moved))

    return jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))


def jvp_rule_from(plain: Callable[..., Tree]) -> Callable[..., tuple[Tree, Tree]]:
    """A rule for `Operation.define_jvp` that differentiates the operation's plain form."""

    def rule(args: Tree, tangents: Tree, **static: Any) -> tuple[Tree, Tree]:
        return jvp_along(functools.partial(plain, **static), args, tangents)

    return rule


def automatic_mesh() -> AbstractContextManager[Any]:
    """Traces as if the current mesh had no explicit axes."""
    return jax.sharding.use_abstract_mesh(_automatic(jax.sharding.get_abstract_mesh()))


def _automatic(mesh: Any) -> Any:
    changes = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Auto)
    return mesh.update_axis_types(changes) if changes else mesh


def _automatic_sharding(sharding: Any) -> Any:
    return jax.NamedSharding(_automatic(sharding.mesh), jax.P(*[None] * len(sharding.spec)))


def _automatic_devices(axis_context: Any) -> int:
    if not isinstance(axis_context, private.SPMDAxisContext):
        return getattr(axis_context, "num_devices", 1)
    sizes = axis_context.mesh.shape
    return int(np.prod([sizes[name] for name in sizes if name not in axis_context.manual_axes]))


def _none_if_zero(tangent: Any) -> Any:
    return None if type(tangent) is private.Zero else tangent


def _up_to(tree: Any, values: Tree) -> list[Any]:
    """One value for each leaf of `tree`, where a None in `values` covers a whole subtree."""
    template = tree.unflatten(range(tree.num_leaves))
    found: dict[int, Any] = {}

    def record(value: Any, indices: Tree) -> None:
        found.update(dict.fromkeys(jax.tree.leaves(indices), value))

    jax.tree.map(record, values, template, is_leaf=lambda value: value is None)
    return [found[index] for index in range(tree.num_leaves)]
