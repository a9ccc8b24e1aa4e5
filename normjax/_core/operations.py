"""The three primitives that every norm is made of, and how JAX differentiates them.

`forward` is the norm. Its tangent is the linear operation `tangent`, whose transpose is `backward`.
So reverse mode runs the forward and backward kernels, and keeps only x for the second, while
forward mode and higher derivatives come from differentiating the XLA back end.

    forward(operands)                     -> results
    tangent(operands, saved, tangents)    -> the results' tangents
    backward(operands, saved, cotangents) -> the operands' gradients

`saved` is the forward pass's moments, or None. Each primitive also has a `_plain_` function, which
computes it in ordinary JAX, for the transformations that have no rule of their own.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from normjax._backends import registry, xla
from normjax._core import array_types, batching, fusion, lowering
from normjax._core.plain import is_plain
from normjax._jax import interfaces
from normjax._jax.primitives import Lowered, Operation, jvp_along, jvp_rule_from
from normjax._problem import steps
from normjax._problem.operands import (
    OPERANDS,
    Cotangents,
    Gradients,
    Moments,
    Operands,
    Results,
    Wanted,
)
from normjax._problem.problems import Norm, Problem


def run(problem: Problem, operands: Operands, implementation: str | None) -> Results:
    """Computes a problem, under any JAX transformation."""
    if isinstance(problem, Norm) and problem.epsilon_may_differ:
        return _measure_then_apply(problem.but(epsilon_may_differ=False), operands, implementation)
    if is_plain() and implementation not in (None, "xla"):
        cause = interfaces.FAILURE or "normjax.plain() or NORMJAX_PLAIN is in force"
        warnings.warn(f"implementation={implementation!r} is set aside: {cause}.", stacklevel=1)
    elif implementation is not None:
        registry.require(implementation, problem, operands)
    x = operands.x
    operands = operands._replace(x=array_types.gather_axes(x, problem.whole_axes))
    operands = array_types.align(operands.x, operands)
    if is_plain() or x.size == 0 or jnp.iscomplexobj(x):
        results = _norm_in_plain_mode(operands, problem)
    else:
        results = _forward(operands, problem=problem, implementation=implementation)
    return results._replace(y=array_types.sharded_like(x, results.y))


def _measure_then_apply(problem: Norm, operands: Operands, implementation: str | None) -> Results:
    """A norm in two calls, so that autodiff carries the gradient through its statistics.

    A back end's backward pass takes `inv_std` out of its sums over devices, which is right only if
    they all have the same epsilon.
    """
    after = {name: None for name in steps.AFTER if name in OPERANDS}
    measuring = problem.but(returns_moments=True, activation=None, rounding=None)
    _, total, moments = run(measuring, operands.but(after), implementation)
    if total is not None:
        operands = operands._replace(x=total, residual=None)
    applying = problem.but(returns_moments=False, axis_names=(), axis_index_groups=None)
    y = run(applying, operands._replace(moments=moments), implementation).y
    return Results(y, total, moments if problem.returns_moments else None)


def resume(
    problem: Norm,
    operands: Operands,
    saved: Moments | None,
    dots: Operands,
    implementation: str | None,
    has_total: bool,
) -> tuple[jax.Array, Results]:
    """A norm's y again, and its results' tangents, from what its backward pass keeps."""
    problem = problem.but(returns_moments=False)
    if is_plain() or problem.epsilon_may_differ:
        again = functools.partial(run, problem, implementation=implementation)
        results, result_dots = jvp_along(again, (operands,), (dots,))
        return results.y, result_dots._replace(total=dots.x if has_total else None)

    static: dict[str, Any] = {"problem": problem, "implementation": implementation}
    result_dots = _tangent(operands, saved, dots, has_total=has_total, **static)
    result_dots = result_dots._replace(y=array_types.sharded_like(operands.x, result_dots.y))
    if saved is not None:
        problem = problem.but(axis_names=(), axis_index_groups=None, resumed=not problem.axis_names)
        operands = operands._replace(moments=saved)
    return run(problem, operands, implementation).y, result_dots


def saving_forward_results(primitive: object, *_: object, **__: object) -> bool:
    """A `jax.checkpoint` policy that never runs the forward kernel twice."""
    return primitive is _forward.primitive


def _plain_forward(operands: Operands, *, problem: Problem, **_: object) -> Results:
    return fusion.forward(xla.PORTABLE, problem, operands)


@functools.partial(jax.jit, static_argnums=1)
def _norm_in_plain_mode(operands: Operands, problem: Problem) -> Results:
    """A call with a name, by which `monitor` knows a norm that is no primitive."""
    return _plain_forward(operands, problem=problem)


PLAIN_CALL = _norm_in_plain_mode.__name__  # type: ignore[attr-defined]


def _prune_forward(used: Results, args: tuple[Operands], *, problem: Problem, **static: Any) -> Any:
    """Settings that leave out unused moments. If only the total is used, its two terms."""
    returns_moments = any(jax.tree.leaves(used.moments))
    if not (used.y or returns_moments):
        return args[0].x, args[0].residual
    return static | {"problem": problem.but(returns_moments=returns_moments)}


def _forward_jvp(
    args: tuple[Operands], tangents: tuple[Operands], *, problem: Problem, **static: Any
) -> tuple[Results, Results]:
    (operands,), (dots,) = args, tangents
    saved = None
    if problem.keeps_moments(operands):
        results = _forward(operands, problem=problem.but(returns_moments=True), **static)
        saved = results.moments
        if not problem.returns_moments:
            results = results._replace(moments=None)
    else:
        results = _forward(operands, problem=problem, **static)

    has_total = results.total is not None
    if results.total is not None:
        # The derivatives need only the sum, so the backward pass keeps one array and not two.
        operands = operands._replace(x=results.total, residual=None)
        dots = dots._replace(x=_add(dots.x, dots.residual), residual=None)
    return results, _tangent(operands, saved, dots, problem=problem, has_total=has_total, **static)


def _tangent_types(
    operands: Operands, *_: object, problem: Problem, has_total: bool, **__: object
) -> Results:
    types = array_types.result_types(problem, operands)
    return types._replace(total=operands.x if has_total else None)


def _plain_tangent(
    operands: Operands,
    _: object,
    dots: Operands,
    *,
    problem: Problem,
    has_total: bool,
    **__: object,
) -> Results:
    def plain(operands: Operands) -> Results:
        results = _plain_forward(operands, problem=problem)
        return results._replace(total=operands.x if has_total else None)

    return jvp_along(plain, (operands,), (dots,))[1]


def _tangent_transpose(
    cotangents: Results,
    args: tuple[Operands, Moments | None, Any],
    linear: tuple[Any, Any, Any],
    *,
    problem: Problem,
    has_total: bool,
    implementation: str | None,
) -> tuple[None, None, Operands]:
    operands, saved, _ = args
    needed = [name for name, flags in linear[2]._asdict().items() if any(jax.tree.leaves(flags))]
    wanted = frozenset(name for name in needed if OPERANDS[name].gradient == "backward")
    gradients: dict[str, Any] = {"x": cotangents.total}  # all of it, if y has no cotangent
    if cotangents.y is not None and wanted:
        received = Cotangents(cotangents.y, cotangents.total if "x" in wanted else None)
        aligned = array_types.align(operands.x, (operands, saved, received))
        static = {"problem": problem, "wanted": wanted, "implementation": implementation}
        gradients |= _backward(*aligned, **static)

    # The rest is rare, so it comes from autodiff, and no kernel has to know of it.
    constants = [name for name in needed if OPERANDS[name].gradient == "autodiff"]
    if cotangents.y is not None and constants:  # epsilon, and statistics given in place of x's own
        _, pull_back = _plain_vjp(problem, operands, constants, "y")
        gradients |= pull_back(cotangents.y)[0]
    measured = [name for name in ("x", *steps.BEFORE) if name in wanted]
    if measured and jax.tree.leaves(cotangents.moments):  # the loss reads the statistics too
        moments, pull_back = _plain_vjp(problem, operands, measured, "moments")
        (through_moments,) = pull_back(_zeros_for_none(moments, cotangents.moments))
        for name, gradient in through_moments.items():
            gradients[name] = _add(gradients.get(name), gradient)
    return None, None, Operands(**gradients)


def _plain_vjp(
    problem: Problem, operands: Operands, names: list[str], result: str
) -> tuple[Any, Callable[..., tuple[Gradients]]]:
    """`jax.vjp` of one result of the plain formula, with respect to the named operands."""

    def plain(changes: dict[str, jax.Array]) -> jax.Array | Moments:
        return getattr(_plain_forward(operands.but(changes), problem=problem), result)

    return jax.vjp(plain, {name: getattr(operands, name) for name in names})


def _plain_backward(
    operands: Operands,
    _: object,
    cotangents: Cotangents,
    *,
    problem: Problem,
    wanted: Wanted,
    **__: object,
) -> Gradients:
    # Saved moments are only a cache: derivatives must see that they depend on x.
    return fusion.backward(xla.PORTABLE, problem, operands, None, cotangents, wanted)


def _backward_transpose(
    gradients: Gradients,
    args: tuple[Operands, Moments | None, Any],
    linear: tuple[Any, Any, Any],
    *,
    wanted: Wanted,
    **static: Any,
) -> tuple[None, None, Cotangents]:
    """`backward` is linear in its cotangents, and its transpose is `tangent` again."""
    operands, saved, _ = args
    dots = Operands(**{"x": None} | gradients)  # type: ignore[arg-type]
    results = _tangent(operands, saved, dots, has_total=bool(linear[2].total), **static)
    return None, None, Cotangents(results.y, results.total)


def _prune_backward(used: Gradients, _: object, **static: Any) -> dict[str, Any]:
    return static | {"wanted": frozenset(name for name in used if used[name])}


def _add(a: jax.Array | None, b: jax.Array | None) -> Any:
    """The sum of two derivatives, where None is 0."""
    if a is None:
        return b
    return a if b is None else a + b


def _zeros_for_none(values: Any, cotangents: Any) -> Moments:
    pairs = zip(values, cotangents, strict=True)
    return Moments(*(jnp.zeros_like(value) if ct is None else ct for value, ct in pairs))


_forward = Operation(
    "normjax_forward",
    lambda operands, *, problem, **_: array_types.result_types(problem, operands),
)
_tangent = Operation("normjax_tangent", _tangent_types)
_backward = Operation(
    "normjax_backward",
    lambda operands, *_, wanted, **__: {name: getattr(operands, name) for name in wanted},
)


def _define_rules() -> None:
    _forward.define(_plain_forward)
    _forward.define_jvp(_forward_jvp)
    _forward.define_batching(functools.partial(batching.forward, _forward, _plain_forward))
    _forward.define_pruning(_prune_forward)
    _forward.define_lowering(functools.partial(lowering.lower, fusion.forward))

    _tangent.define(_plain_tangent)
    _tangent.define_jvp(jvp_rule_from(_plain_tangent))
    _tangent.define_transpose(_tangent_transpose)
    _tangent.define_batching(functools.partial(batching.by_vmap, _plain_tangent))
    _tangent.define_lowering(
        lambda *_, **static: Lowered(functools.partial(_plain_tangent, **static))
    )

    _backward.define(_plain_backward)
    _backward.define_jvp(jvp_rule_from(_plain_backward))
    _backward.define_transpose(_backward_transpose)
    _backward.define_batching(functools.partial(batching.backward, _backward, _plain_backward))
    _backward.define_pruning(_prune_backward)
    _backward.define_lowering(functools.partial(lowering.lower, fusion.backward))


def _rehearse() -> None:
    """Traces through the rules, since an interface can change and keep its name."""

    def gradient(x: jax.Array, epsilon: jax.Array) -> Any:
        static: dict[str, Any] = {"problem": Norm((0,), x.dtype), "implementation": None}
        return jax.vjp(lambda x: _forward(Operands(x, epsilon=epsilon), **static).y, x)[1](x)

    types = (jax.ShapeDtypeStruct((2, size), jnp.float32) for size in (3, 1))
    interfaces.private.dce_jaxpr(jax.make_jaxpr(jax.vmap(gradient))(*types).jaxpr, [True])


if not interfaces.FAILURE:
    try:
        _define_rules()
        _rehearse()
    except Exception as error:
        interfaces.give_up(f"has changed how primitives are defined ({error!r})")
