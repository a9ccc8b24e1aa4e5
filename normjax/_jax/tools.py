"""Teaches the JAX tools that keep a table of primitives about ours."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from normjax._jax import programs


def define_float_checks(primitive: Any) -> None:
    """`checkify.float_checks` reports a NaN among the results."""
    try:
        from jax._src.checkify import error_checks, nan_error_check
    except ImportError:
        # The norms run as ever. checkify then reports a NaN at the first operation that reads it.
        return
    error_checks[primitive] = functools.partial(nan_error_check, primitive)


def define_taylor_series(primitive: Any, plain: Callable[..., list[jax.Array]]) -> None:
    """`jax.experimental.jet` expands `plain(*args, **params)` in the primitive's place."""
    try:
        from jax.experimental.jet import jet2, jet_rules
        from jax.extend.core.primitives import remat_p
    except ImportError:  # a JAX without jet has no use for the rule
        return

    def expand(program: programs.Program, args: Sequence[jax.Array], series: Any) -> Any:
        moving = [i for i, arg in enumerate(args) if jnp.issubdtype(arg.dtype, jnp.inexact)]

        def of_moving(*values: jax.Array) -> list[jax.Array]:
            moved = dict(zip(moving, values, strict=True))
            return _run_inlined(program, [moved.get(i, arg) for i, arg in enumerate(args)])

        return jet2(of_moving, [args[i] for i in moving], [series[i] for i in moving])

    def expand_plain(args: Sequence[jax.Array], series: Any, **params: Any) -> Any:
        return expand(jax.make_jaxpr(functools.partial(plain, **params))(*args), args, series)

    def expand_body(args: Sequence[jax.Array], series: Any, *, jaxpr: Any, **_: Any) -> Any:
        return expand(jaxpr, args, series)

    rules: dict[Any, Any] = jet_rules
    rules[primitive] = expand_plain
    # Some norms use `jax.checkpoint` inside, for which jet has no rule of its own.
    rules.setdefault(remat_p, expand_body)


def _run_inlined(program: programs.Program, inputs: Sequence[Any]) -> list[Any]:
    """Runs the bodies of calls in their place. jet loses track of its tracers in a `custom_jvp`."""

    def run(equation: programs.Equation, operands: list[Any]) -> list[Any]:
        if programs.name_of(equation) in programs.CALLS | programs.DERIVATIVE_RULES:
            (body,) = programs.bodies(equation)
            return _run_inlined(body, operands)
        return programs.bind(equation, operands)

    return programs.interpret(program, inputs, run)
