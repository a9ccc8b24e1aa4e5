"""Answers questions about a traced program, without running it."""

import functools
import itertools
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from normjax._jax import programs
from normjax._jax.programs import Equation, Program, bodies, name_of, walk
from normjax.verify._numbers.precision import epsilon_of

Atom = Any  # a variable or a literal, whose classes JAX does not keep in one place

CALLBACKS = frozenset({"pure_callback", "io_callback"})
# A replay can put the body of one of these in its place.
INLINED = programs.CALLS | programs.BATCHING_RULES | programs.DERIVATIVE_RULES
# The types in these bodies follow the operands', so a body can be traced again, wider.
_RETRACED = (programs.CONTROL - {"shard_map"}) | {"reduce", "reduce_window", "select_and_scatter"}
_KERNELS = CALLBACKS | {"ffi_call", "call_exported", "call_hi_primitive", "custom_lin"}
ROUND_NUMBER = 1 / 8  # of an epsilon: how far off a constant such as 1 or 0.5 is taken to be


def is_inexact(dtype: np.dtype | None) -> bool:
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact)


def dtype_of(atom: Atom) -> np.dtype:
    """None for a token, which `is_inexact` takes too."""
    return getattr(atom.aval, "dtype", None)  # type: ignore[return-value]


def contains(program: Program, names: Collection[str]) -> bool:
    return any(name_of(equation) in names for equation in walk(program))


def bodies_under_rules(program: Program) -> list[Program]:
    """The functions that have a `custom_jvp` or a `custom_vjp`."""
    return [bodies(each)[0] for each in walk(program) if name_of(each) in programs.DERIVATIVE_RULES]


def has_solver(program: Program) -> bool:
    """Whether a loop has a derivative rule around it."""
    return any(contains(body, programs.LOOPS) for body in bodies_under_rules(program))


def has_jumps(program: Program) -> bool:
    """Whether values can depend on an input in a way that autodiff does not see."""
    if contains(program, {"round", "floor", "ceil", "sign"}):
        return True
    for equation in walk(program):
        takes_floats = bool(equation.invars) and is_inexact(dtype_of(equation.invars[0]))
        gives_floats = all(is_inexact(dtype_of(each)) for each in equation.outvars)
        if takes_floats and not gives_floats and not bodies(equation):
            return True
    return False


def is_opaque(equation: Equation) -> bool:
    """Whether an operation brings its own derivative, or has types that cannot be changed."""
    name = name_of(equation)
    if name in _KERNELS or not _is_built_in(equation.primitive):
        return True
    is_understood = name in INLINED or name in _RETRACED or name.startswith("scatter")
    return bool(bodies(equation)) and not is_understood


@functools.cache
def _is_built_in(primitive: object) -> bool:
    """Whether this is one of JAX's array operations, whose derivatives are taken on trust."""
    for name, module in list(sys.modules.items()):
        holds_kernels = name.startswith(("jax._src.pallas", "jax._src.cud"))
        is_trusted = name.startswith("jax._src.") and not holds_kernels
        if is_trusted and any(value is primitive for value in list(vars(module).values())):
            return True
    return False


def _opaque_equations(program: Program) -> list[Equation]:
    outermost = walk(program, descend=lambda equation: not is_opaque(equation))
    return [equation for equation in outermost if is_opaque(equation)]


def is_transparent(program: Program) -> bool:
    return not _opaque_equations(program)


def arithmetic_epsilon(program: Program) -> float:
    """The machine epsilon of the narrowest float that a program's results depend on, or 0."""
    return _coarsest(_live_dtypes(program))


def opaque_epsilon(program: Program) -> float:
    """The same, for the operations that a replay cannot widen."""
    dtypes: set[np.dtype] = set()
    for equation in _opaque_equations(program):
        dtypes.update(map(dtype_of, [*equation.invars, *equation.outvars]))
        for body in bodies(equation):
            dtypes |= _live_dtypes(body)
    return _coarsest(dtypes)


def _live_dtypes(program: Program, used: Sequence[bool] | None = None) -> set[np.dtype]:
    """The dtypes of all that the `used` outputs, by default all, and any side effects depend on.

    A `custom_vjp` is often written as `forward(x)[0]`. What `forward` saves for the backward pass
    is then in the trace, but says nothing about the precision of the function.
    """
    jaxpr = programs.opened(program)
    outputs = jaxpr.outvars if used is None else itertools.compress(jaxpr.outvars, used)
    live = {id(atom) for atom in outputs}  # by identity, since a literal has no hash
    dtypes: set[np.dtype] = set()
    for equation in reversed(jaxpr.eqns):
        is_used = [id(atom) in live for atom in equation.outvars]
        if not any(is_used) and not equation.effects:
            continue
        live.update(map(id, equation.invars))
        dtypes.update(
            map(dtype_of, [*equation.invars, *itertools.compress(equation.outvars, is_used)])
        )
        for body in bodies(equation):
            dtypes |= _live_dtypes(body, is_used if name_of(equation) in INLINED else None)
    return dtypes


def _coarsest(dtypes: Iterable[np.dtype]) -> float:
    return max((epsilon_of(dtype) for dtype in dtypes if is_inexact(dtype)), default=0.0)


def rounded_constants(program: Program, suspects: Sequence[np.dtype]) -> dict[float, float]:
    """The magnitudes of the constants that were rounded, each with its epsilon.

    A wider replay cannot undo that rounding. Tracing folds casts of constants away, so a constant
    that fills the mantissa of one of the `suspects`, and no more, is taken to have been rounded to
    it. In half precision, even a round number may have been another. Those are listed under 0.
    """
    found: dict[float, float] = {}
    for equation in walk(program):
        for atom in equation.invars:
            if programs.is_literal(atom) and is_inexact(dtype_of(atom)):
                magnitude, epsilon = _rounding_of(atom, suspects)
                if epsilon:
                    found[magnitude] = max(found.get(magnitude, 0), epsilon)
    return found


def _rounding_of(literal: Atom, suspects: Sequence[np.dtype]) -> tuple[float, float]:
    magnitude = float(abs(np.asarray(literal.val).astype(np.complex128)).max(initial=0))
    if magnitude == 0 or not np.isfinite(magnitude):
        return magnitude, 0.0
    digits = f"{magnitude.as_integer_ratio()[0]:b}".rstrip("0")  # of the mantissa
    epsilon = 0.0
    for info in map(jnp.finfo, suspects):
        if not magnitude.is_integer() and 0.6 * info.nmant < len(digits) <= info.nmant + 1:
            epsilon = max(epsilon, float(info.eps))
    if np.dtype(dtype_of(literal)).itemsize >= 4:
        return magnitude, epsilon
    own = epsilon_of(dtype_of(literal))
    if len(digits) == 1 or (magnitude.is_integer() and magnitude <= 32):
        return 0, max(epsilon, own * ROUND_NUMBER)
    return magnitude, max(epsilon, own)
