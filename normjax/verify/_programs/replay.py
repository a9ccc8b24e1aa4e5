"""Runs a traced program again with changes: wider, longer, or without its derivative rules.

Replayed with `Replay(np.float64)`, a bfloat16 function with a `custom_vjp` becomes a plain float64
function, which autodiff can be trusted to differentiate.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.typing import ArrayLike

from normjax._jax import programs
from normjax._jax.programs import Equation, Program, bodies, name_of, opened
from normjax.verify._programs import traces
from normjax.verify._programs.traces import Atom, dtype_of, is_inexact

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_BIT_EXACT = {"bitcast_convert_type", "nextafter"}
_DTYPE_PARAMETERS = ("new_dtype", "dtype", "out_dtype", "preferred_element_type")


@dataclasses.dataclass(frozen=True)
class Replay:
    """How to replay a program. Opaque operations always run as they were traced."""

    dtype: np.dtype | None = None  # run all narrower arithmetic in this, hard-coded casts included
    keep_rules: bool = False  # of custom_jvp and custom_vjp
    keep_stop_gradient: bool = False
    keep_straight_through: bool = False  # rules, for inputs whose derivative would otherwise be 0
    repeats: int = 1  # run a solver's loop this many times as long
    moved: tuple[float, float] | None = None  # a constant's magnitude, and a factor to apply to it

    def widen(self, dtype: np.dtype) -> np.dtype:
        if self.dtype is None or not is_inexact(dtype):
            return dtype
        if jnp.issubdtype(dtype, jnp.complexfloating):
            return np.promote_types(dtype, self.dtype)
        return self.dtype if self.dtype.itemsize > np.dtype(dtype).itemsize else np.dtype(dtype)

    def example(self, aval: ShapedArray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(aval.shape, self.widen(aval.dtype))


def replay(program: Program, how: Replay, *inputs: Array) -> list[Array]:
    def widened(atoms: Sequence[Atom], values: Sequence[Array]) -> list[Array]:
        return [_cast(x, how.widen(dtype_of(atom))) for atom, x in zip(atoms, values, strict=True)]

    def constant(atom: Atom, value: Array) -> ArrayLike:
        wide = how.widen(dtype_of(atom))
        if not programs.is_literal(atom):
            return _cast(value, wide)
        number = np.asarray(value, dtype_of(atom)).astype(wide)
        if how.moved and is_inexact(wide):
            magnitude, factor = how.moved
            number = np.where(abs(number) == magnitude, number * factor, number)
        return number.astype(wide)

    def apply(equation: Equation, operands: list[Array]) -> list[Array]:
        return widened(equation.outvars, _apply(equation, how, operands))

    return programs.interpret(program, widened(opened(program).invars, inputs), apply, constant)


def _apply(equation: Equation, how: Replay, inputs: list[Array]) -> list[Array]:
    name = name_of(equation)
    has_rule = name in programs.DERIVATIVE_RULES
    if name.startswith("debug_"):
        return []
    if name in _BIT_EXACT or traces.is_opaque(equation) or (has_rule and how.keep_rules):
        return _apply_as_traced(equation, inputs)
    if has_rule and how.keep_straight_through:
        return _apply_straight_through(equation, how, inputs)
    if name in traces.INLINED:
        return replay(bodies(equation)[0], how, *inputs)
    if name == "name" or (name == "stop_gradient" and not how.keep_stop_gradient):
        return inputs
    if name == "while" and how.repeats > 1:
        return _longer_while(equation, how, inputs)
    if name == "scan" and how.repeats > 1:
        return _longer_scan(equation, how, inputs)
    if name == "reduce_precision" and how.dtype is not None:
        return inputs

    changes: dict[str, object] = {}
    if how.dtype is not None:
        for key in equation.params.keys() & _DTYPE_PARAMETERS:
            changes[key] = how.widen(equation.params[key])
        if "precision" in equation.params:
            changes["precision"] = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)

    def run(body: Program, operands: Sequence[Array]) -> list[Array]:
        return replay(body, how, *operands)

    return programs.enter(equation, inputs, run, how.example, **changes)


def _apply_as_traced(equation: Equation, inputs: list[Array]) -> list[Array]:
    narrow = [_cast(x, dtype_of(atom)) for x, atom in zip(inputs, equation.invars, strict=True)]
    return programs.bind(equation, narrow)


def _longer_while(equation: Equation, how: Replay, inputs: list[Array]) -> list[Array]:
    """Runs the loop to its end, and then its body some more."""
    start = equation.params["cond_nconsts"]
    constants = inputs[start : start + equation.params["body_nconsts"]]
    once = dataclasses.replace(how, repeats=1)

    def iterate(_: Array, state: list[Array]) -> list[Array]:
        return replay(equation.params["body_jaxpr"], once, *constants, *state)

    return lax.fori_loop(0, 10 * how.repeats, iterate, _apply_as_traced(equation, inputs))


def _longer_scan(equation: Equation, how: Replay, inputs: list[Array]) -> list[Array]:
    body, length = opened(bodies(equation)[0]), equation.params["length"]
    repeated = []
    for x, atom in zip(inputs, body.invars, strict=True):
        is_scanned = np.ndim(x) > atom.aval.ndim
        if is_scanned and is_inexact(x.dtype):  # a loop that walks through data is no solver
            return _apply_as_traced(equation, inputs)
        repeated.append(jnp.concatenate([x] * how.repeats) if is_scanned else x)
    outputs = programs.bind(equation, repeated, length=length * how.repeats)
    for number, atom in enumerate(body.outvars):
        if outputs[number].ndim > atom.aval.ndim:  # stacked over the iterations
            outputs[number] = outputs[number][-length:]
    return outputs


def _apply_straight_through(equation: Equation, how: Replay, inputs: list[Array]) -> list[Array]:
    """The body's own derivative, plus the rule's for the inputs that the body swallows."""
    body = bodies(equation)[0]
    outputs = replay(body, how, *inputs)
    swallowed = _swallowed_inputs(body)
    if not swallowed:
        return outputs
    only_those = [x if i in swallowed else lax.stop_gradient(x) for i, x in enumerate(inputs)]
    for number, ruled in enumerate(_apply_as_traced(equation, only_those)):
        if is_inexact(ruled.dtype):
            only_tangent = ruled - lax.stop_gradient(ruled)
            outputs[number] = outputs[number] + _cast(only_tangent, outputs[number].dtype)
    return outputs


def has_straight_through(program: Program) -> bool:
    with jax.enable_x64(True):
        return any(_swallowed_inputs(body) for body in traces.bodies_under_rules(program))


def _swallowed_inputs(body: Program) -> list[int]:
    """The inputs that change the outputs' values but not their tangents, as `round`'s does."""
    if traces.contains(body, programs.LOOPS):  # a solver that bisects has a derivative all the same
        return []
    examples = [Replay().example(atom.aval) for atom in opened(body).invars]

    def jvp_in(position: int, tangent: Array, *inputs: Array) -> tuple[list[Array], list[Array]]:
        def of_one(x: Array) -> list[Array]:
            outputs = replay(body, Replay(), *inputs[:position], x, *inputs[position + 1 :])
            return [y for y in outputs if is_inexact(y.dtype)]

        return jax.jvp(of_one, (inputs[position],), (tangent,))

    swallowed = []
    for position, example in enumerate(examples):
        if is_inexact(example.dtype):
            jvp = jax.make_jaxpr(functools.partial(jvp_in, position))(example, *examples).jaxpr
            # Its first input is the tangent, and the others are the body's.
            if _reaches_an_output(jvp, 1 + position) and not _reaches_an_output(jvp, 0):
                swallowed.append(position)
    return swallowed


def _reaches_an_output(program: Program, position: int) -> bool:
    def spread_mark(equation: Equation, marks: list[bool]) -> list[bool]:
        return [any(marks)] * len(equation.outvars)

    marks = [index == position for index in range(len(program.invars))]
    return any(programs.interpret(program, marks, spread_mark, lambda atom, value: False))


def _cast(value: Array, dtype: np.dtype) -> Array:
    if not is_inexact(dtype) or getattr(value, "dtype", None) == dtype:
        return value
    return lax.convert_element_type(value, dtype)
