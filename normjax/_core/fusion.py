"""Runs a back end on the steps that it accepts, and the other steps around it as ordinary JAX."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from normjax._backends.registry import Backend, Passes
from normjax._backends.xla.moments import cleaning_mask, readable, widened
from normjax._backends.xla.sums import Sets, sum_to_shape
from normjax._problem import steps
from normjax._problem.operands import (
    OPERANDS,
    Cotangents,
    Gradients,
    Moments,
    Operands,
    Results,
    Wanted,
    statistics_dtype,
)
from normjax._problem.problems import Problem

Arrays = dict[str, jax.Array]
_AFFINE = ("scale", "bias")
_MODULATION = ("modulation_scale", "modulation_shift")


class _Steps(NamedTuple):
    """Some consecutive steps, as a function of the array `x` and of their operands."""

    options: dict[str, Any]
    operands: Arrays
    mask: jax.Array | None
    sets: Sets  # the steps run with group norm's channels joined
    one: jax.Array | None = None  # a factor that keeps XLA from sharing this copy of the steps

    @classmethod
    def of(
        cls, names: Iterable[str], features: dict[str, Any], mask: jax.Array | None, sets: Sets
    ) -> "_Steps":
        options = {name: features[name] for name in names}
        arrays = {name: options.pop(name) for name in list(options) if name in OPERANDS}
        return cls(options, arrays, sets.join(mask), sets)

    def __bool__(self) -> bool:
        return bool(self.options or self.operands)

    def apply(self, arrays: Arrays) -> jax.Array:
        wide = statistics_dtype(arrays["x"].dtype)
        arrays = {name: array.astype(wide) for name, array in arrays.items()}
        if self.one is not None:
            arrays = {name: array * self.one for name, array in arrays.items()}
        data = [name for name in self.operands if OPERANDS[name].padded]
        data += ["x"] * any(name in steps.BEFORE for name in self.operands)
        arrays |= {name: readable(arrays[name], self.mask) for name in data}
        return steps.apply(arrays["x"], **self.options, **arrays)

    def on(self, x: jax.Array, dtype: Any = None) -> jax.Array:
        if not self:
            return x.astype(dtype or x.dtype)
        y = self.apply(jax.tree.map(self.sets.join, self.operands | {"x": x}))
        return self.sets.split(y.astype(dtype or y.dtype))

    def pull_back(self, x: jax.Array, cotangent: jax.Array) -> Arrays:
        arrays = jax.tree.map(self.sets.join, self.operands | {"x": x})
        found = _pull_back(
            self.apply, arrays, self.sets.join(cotangent).astype(statistics_dtype(x.dtype))
        )
        # Those of x's size need no sum, and a cast between two reshapes would keep them both.
        found |= {
            n: g.astype(arrays[n].dtype)
            for n, g in found.items()
            if n != "x" and g.shape == arrays[n].shape
        }
        return jax.tree.map(self.sets.split, found)


class _Division(NamedTuple):
    """A call, divided between a back end and ordinary JAX."""

    merged: Arrays  # the operands that became the back end's scale and bias
    adds: bool  # whether the residual is added outside
    adds_bias: bool  # whether the input's bias is: the operands then hold the sum as their x
    before: _Steps
    problem: Problem
    operands: Operands
    after: _Steps


def forward(backend: Backend, problem: Problem, operands: Operands) -> Results:
    passes = backend.passes[problem.kind]
    _, adds, _, before, inner, fused, after = _divide(passes, problem, operands)
    x, total = fused.x, None
    if adds and fused.residual is not None:
        total = x + fused.residual
        # XLA may skip a half-precision sum's rounding, but the backward pass sees the rounded sum.
        stored = backend.is_kernel and not before
        x = total if stored else steps.round_to(widened(total), total.dtype)
        fused = fused._replace(residual=None)
    y, fused_total, moments = passes.forward(inner, fused._replace(x=before.on(x)))
    return Results(after.on(y, problem.dtype), total if adds else fused_total, moments)


def backward(
    backend: Backend,
    problem: Problem,
    operands: Operands,
    saved: Moments | None,
    cotangents: Cotangents,
    wanted: Wanted,
) -> Gradients:
    passes = backend.passes[problem.kind]
    merged, adds, adds_bias, before, inner, fused, after = _divide(passes, problem, operands)
    dtotal = cotangents.total if "x" in wanted else None
    needed = set(wanted) - before.operands.keys() - merged.keys()
    if wanted & before.operands.keys():
        needed.add("x")
    if adds_bias and "input_bias" in wanted:
        needed = needed - {"input_bias"} | {"x"}
    if wanted & merged.keys():
        needed |= _merge(merged).keys() if merged.keys() & _MODULATION else wanted & merged.keys()

    def through_after(after: _Steps, fused: Operands) -> tuple[jax.Array, Gradients]:
        if not after:
            return cotangents.y if after.one is None else widened(cotangents.y) * after.one, {}
        again = inner.but(returns_moments=False)
        if saved is not None:
            again = again.but(axis_names=(), axis_index_groups=None)
        z = passes.forward(again, fused._replace(moments=fused.moments or saved)).y
        gradients = after.pull_back(z, cotangents.y)
        return gradients.pop("x"), gradients

    def copy(one: jax.Array | None) -> tuple[_Steps, Operands]:
        return after._replace(one=one), fused._replace(x=before._replace(one=one).on(fused.x))

    # A GPU would store a wide result of the steps that several passes share. So each gets a copy,
    # or all read the shortcut's gradient: XLA does not fuse the copy into a sum for each sample.
    reuses = passes.repeats_steps and 0 not in problem.axes and _only_selects(after, cotangents.y)
    ones: list[Any] = [None]
    if passes.repeats_steps and (before or (after and not reuses)):
        ones = [*lax.optimization_barrier(jnp.ones(3, statistics_dtype(fused.x.dtype)))]
    copies = [copy(one) for one in ones]
    if fused.moments is None:
        saved = passes.recall(inner, copies[-1][1], saved)
    dy, found = through_after(*copies[0])
    if reuses:
        dy = found["shortcut"] = lax.optimization_barrier(found["shortcut"])
    for_sums = [(each, through_after(its, each)[0]) for its, each in copies[1:]]
    before, fused = before._replace(one=ones[0]), copies[0][1]
    if rest := frozenset(needed - found.keys()):
        received = Cotangents(dy, None if adds else dtotal)
        found |= passes.backward(inner, fused, saved, received, rest, *for_sums)
    if before and "x" in found:
        found |= before.pull_back(operands.x, found["x"])
    if adds_bias and "input_bias" in wanted:
        found["input_bias"] = widened(found["x"].astype(operands.x.dtype))
    if wanted & merged.keys() and merged.keys() & _MODULATION:
        affine = {name: sum_to_shape(found[name], a.shape) for name, a in _merge(merged).items()}
        found |= _pull_back(_merge, merged, affine)
    if adds and dtotal is not None:
        found["x"] = widened(found["x"]) + widened(dtotal)
    return {name: _like(found[name], getattr(operands, name), fused.x) for name in sorted(wanted)}


def _only_selects(after: _Steps, dy: jax.Array) -> bool:
    """Whether the steps pass back dy or 0, which their shortcut's gradient then holds exactly."""
    shortcut = after.operands.get("shortcut")
    alike = shortcut is not None and (shortcut.shape, shortcut.dtype) == (dy.shape, dy.dtype)
    alone = len(after.operands) == 1 and after.mask is None
    return alike and alone and after.options in ({"activation": "relu"}, {"activation": "jax_relu"})


def _like(gradient: jax.Array, operand: jax.Array, x: jax.Array) -> jax.Array:
    """A gradient in its operand's shape and dtype."""
    gradient = sum_to_shape(gradient, operand.shape)
    if operand.shape != x.shape:
        # After a bare cast, a TPU would give the sum a pass of its own.
        gradient = steps.round_to(gradient, operand.dtype)
    return gradient.astype(operand.dtype)


def _divide(passes: Passes, problem: Problem, operands: Operands) -> _Division:
    features = problem.features(operands)
    names = (*_AFFINE, *_MODULATION) if operands.small_modulation else _AFFINE
    merged = {name: features[name] for name in names if name in features}
    operands = operands.but(dict.fromkeys(merged) | _merge(merged))

    accepted = passes.accepts(problem, operands)
    adds_bias = operands.input_bias is not None and "input_bias" not in accepted
    if adds_bias:
        total = steps.apply(operands.x, input_bias=operands.input_bias)
        operands = operands._replace(x=total, input_bias=None)
    features = problem.features(operands)
    sets = Sets(operands.x.shape, problem.axes, problem.channel_axis)

    def from_first_refused(names: Iterable[str]) -> _Steps:
        present = (name for name in names if name in features)
        refused = itertools.dropwhile(accepted.__contains__, present)
        return _Steps.of(refused, features, cleaning_mask(problem, operands), sets)

    before, after = from_first_refused(reversed(steps.BEFORE)), from_first_refused(steps.AFTER)
    if after:
        problem = problem.but(dtype=statistics_dtype(operands.x.dtype))
    problem = problem.but(**dict.fromkeys(before.options | after.options))
    operands = operands.but(dict.fromkeys(before.operands | after.operands))
    adds = bool(before) or "residual" not in accepted
    return _Division(merged, adds, adds_bias, before, problem, operands, after)


def _merge(arrays: Arrays) -> Arrays:
    """A wide scale and bias of one shape. A modulation that is smaller than x goes into them."""
    arrays = _alike({name: widened(array) for name, array in arrays.items()})
    factor, shift = map(arrays.get, _MODULATION)
    found = {name: arrays[name] for name in _AFFINE if name in arrays}
    if factor is not None:
        found.setdefault("scale", jnp.ones_like(factor))
        found = {name: steps.apply(each, modulation_scale=factor) for name, each in found.items()}
    if shift is not None:
        found["bias"] = steps.apply(
            found.get("bias", jnp.zeros_like(shift)), modulation_shift=shift
        )
    return found


def _alike(arrays: Arrays) -> Arrays:
    return dict(zip(arrays, jnp.broadcast_arrays(*arrays.values()), strict=True))


def _pull_back(function: Callable[[Arrays], Any], arrays: Arrays, cotangent: Any) -> Arrays:
    """Wide gradients, at the arrays' common shape: autodiff's own sums would lose digits."""
    wide = {name: widened(array) for name, array in arrays.items()}
    return jax.vjp(function, _alike(wide))[1](cotangent)[0]
