"""Runs a back end on the steps that it accepts, and the other steps around it as ordinary JAX.

A step is an elementwise operation before or after a norm. `forward` computes these in order, and
`backward` goes through them in reverse:

    x + input_bias  ->  + residual  ->  steps before  ->  the back end  ->  steps after
"""

from typing import NamedTuple

import jax

from normjax._backends.registry import Backend, Passes
from normjax._backends.xla.moments import widened
from normjax._backends.xla.split import SplitProblem, add_input_bias, add_residual, split_steps
from normjax._backends.xla.sums import sum_to_shape
from normjax._core import affine
from normjax._problem import steps
from normjax._problem.operands import Cotangents, Gradients, Moments, Operands, Results, Wanted
from normjax._problem.problems import Problem


class _Plan(NamedTuple):
    """What is left to the back end, and what is done here."""

    split: SplitProblem  # its x has the input's bias added already, if that is done here
    adds_input_bias: bool
    adds_residual: bool


def forward(backend: Backend, problem: Problem, operands: Operands) -> Results:
    passes = backend.passes[problem.kind]
    split, _, adds_residual = _plan(passes, problem, operands)
    total = None
    if adds_residual:
        goes_to_kernel = backend.is_kernel and not split.before  # so it is stored, and rounded
        added, total = add_residual(split.operands, wide=not goes_to_kernel)
        split = split._replace(operands=added)
    results = passes.forward(split.inner, split.inner_operands())
    y = split.after.apply(results.y, problem.dtype)
    return Results(y, total if adds_residual else results.total, results.moments)


def backward(
    backend: Backend,
    problem: Problem,
    operands: Operands,
    saved: Moments | None,
    cotangents: Cotangents,
    wanted: Wanted,
) -> Gradients:
    """The wanted gradients. `operands.x` is the forward pass's x with its residual added."""
    passes = backend.passes[problem.kind]
    split, adds_input_bias, adds_residual = _plan(passes, problem, operands)
    dtotal = cotangents.total if "x" in wanted else None

    # The steps after.
    dy, gradients = split.pull_back_after(passes.forward, saved, cotangents.y)

    # The back end.
    asked = _asked_of_back_end(split, affine.wanted_when_merged(operands, wanted))
    if asked:
        received = Cotangents(dy, None if adds_residual else dtotal)
        gradients |= passes.backward(split.inner, split.inner_operands(), saved, received, asked)

    # The steps before.
    if split.before and "x" in asked:
        gradients |= split.before.pull_back(split.operands.x, gradients["x"])
    if adds_residual and dtotal is not None:
        gradients["x"] = widened(gradients["x"]) + widened(dtotal)
    if adds_input_bias and "input_bias" in wanted:
        # The layer that the bias belongs to would sum x's gradient as rounded to x's dtype.
        gradients["input_bias"] = widened(gradients["x"].astype(operands.x.dtype))

    gradients = affine.pull_back(operands, gradients, wanted)
    return {name: _like_operand(gradients[name], operands, name) for name in sorted(wanted)}


def _plan(passes: Passes, problem: Problem, operands: Operands) -> _Plan:
    operands = affine.merged(operands)
    accepted = passes.accepts(problem, operands)
    adds_input_bias = operands.input_bias is not None and "input_bias" not in accepted
    if adds_input_bias:
        operands = add_input_bias(problem, operands)
    split = split_steps(problem, operands, accepted)
    adds_residual = "residual" not in accepted or bool(split.before)
    return _Plan(split, adds_input_bias, adds_residual)


def _asked_of_back_end(split: SplitProblem, wanted: Wanted) -> Wanted:
    asked = set()
    for name in wanted:
        if getattr(split.operands, name) is not None:
            asked.add(name)
        elif name in steps.BEFORE:  # it runs here, and its gradient is made from x's
            asked.add("x")
    return frozenset(asked)


def _like_operand(gradient: jax.Array, operands: Operands, name: str) -> jax.Array:
    """A gradient, summed to its operand's shape and cast to its dtype."""
    operand = getattr(operands, name)
    gradient = sum_to_shape(gradient, operand.shape)
    if operand.shape != operands.x.shape:
        # After a bare cast, a TPU would give the sum a pass of its own.
        gradient = steps.round_to(gradient, operand.dtype)
    return gradient.astype(operand.dtype)
