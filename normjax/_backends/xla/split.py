"""Splits a problem into a smaller one, and the steps that run around it as ordinary JAX.

A step is an elementwise operation before or after a norm, such as a gate or an activation.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from normjax._backends.xla.moments import cleaning_mask, readable, widened
from normjax._backends.xla.sums import Sets
from normjax._problem import steps
from normjax._problem.operands import (
    OPERANDS,
    Gradients,
    Moments,
    Operands,
    Results,
    statistics_dtype,
)
from normjax._problem.problems import Problem

AnyProblem = TypeVar("AnyProblem", bound=Problem)

Arrays = dict[str, jax.Array]
Output = TypeVar("Output")


@dataclasses.dataclass(frozen=True)
class StepChain:
    """Consecutive steps, computed in float32 or wider. False if there are none."""

    options: dict[str, object]  # the steps that have a static setting, such as the activation
    operands: Arrays  # those that have an array
    mask: jax.Array | None  # outside it, a NaN in the data is read as 0
    sets: Sets  # the steps run with group norm's channels joined

    def __bool__(self) -> bool:
        return bool(self.options or self.operands)

    def apply(self, x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
        """x after the steps. The result is wide unless a dtype is given."""
        if not self:
            return x if dtype is None else x.astype(dtype)
        y = self._compute(self._joined(x))
        return self.sets.split(y if dtype is None else y.astype(dtype))

    def pull_back(self, x: jax.Array, cotangent: jax.Array) -> Gradients:
        """The gradients of x and of the steps' operands, all still of x's shape."""
        arrays = self._joined(x)
        cotangent = self.sets.join(cotangent).astype(statistics_dtype(x.dtype))
        gradients = wide_vjp(self._compute, arrays, cotangent)
        for name in self.operands:
            # One that needs no sum is cast now: a cast between two reshapes would keep them both.
            if gradients[name].shape == arrays[name].shape:
                gradients[name] = gradients[name].astype(arrays[name].dtype)
        return jax.tree.map(self.sets.split, gradients)

    def _joined(self, x: jax.Array) -> Arrays:
        return jax.tree.map(self.sets.join, self.operands | {"x": x})

    def _compute(self, arrays: Arrays) -> jax.Array:
        wide = statistics_dtype(arrays["x"].dtype)
        arrays = {name: array.astype(wide) for name, array in arrays.items()}
        padded = [name for name in self.operands if OPERANDS[name].padded]
        if self.operands.keys() & steps.BEFORE.keys():
            padded.append("x")  # the norm has yet to clean it
        for name in padded:
            arrays[name] = readable(arrays[name], self.sets.join(self.mask))
        x = arrays.pop("x")
        return steps.apply(x, **self.options, **arrays)


class SplitProblem(NamedTuple, Generic[AnyProblem]):
    """A problem as `after(inner(before(x)))`."""

    before: StepChain
    inner: AnyProblem
    operands: Operands  # those of `inner`, except that x has yet to pass through `before`
    after: StepChain

    def inner_operands(self) -> Operands:
        return self.operands._replace(x=self.before.apply(self.operands.x))

    def pull_back_after(
        self, forward: Callable[..., Results], saved: Moments | None, dy: jax.Array
    ) -> tuple[jax.Array, Gradients]:
        """The cotangent of the inner problem's output, and the gradients of `after`'s operands."""
        if not self.after:
            return dy, {}
        # The slopes of the steps depend on their input, which was not kept: make it again.
        problem, operands = self.inner.but(returns_moments=False), self.inner_operands()
        if saved is not None:
            problem = problem.but(axis_names=(), axis_index_groups=None)
            operands = operands._replace(moments=saved)
        gradients = self.after.pull_back(forward(problem, operands).y, dy)
        return gradients.pop("x"), gradients


def split_steps(
    problem: AnyProblem, operands: Operands, accepted: Collection[str]
) -> SplitProblem[AnyProblem]:
    """Goes outwards from the norm, and leaves it the steps up to the first that is not accepted."""
    features = problem.features(operands)
    mask = cleaning_mask(problem, operands)
    sets = Sets(operands.x.shape, problem.axes, problem.channel_axis)

    def from_first_refused(names: Iterable[str]) -> StepChain:
        refused = StepChain({}, {}, mask, sets)
        for name in names:
            if name in features and (refused or name not in accepted):
                settings = refused.operands if name in OPERANDS else refused.options
                settings[name] = features[name]
        return refused

    before, after = from_first_refused(reversed(steps.BEFORE)), from_first_refused(steps.AFTER)
    inner = problem.but(**dict.fromkeys(before.options | after.options))
    if after:  # the result is rounded once, after the last step
        inner = inner.but(dtype=statistics_dtype(operands.x.dtype))
    remaining = operands.but(dict.fromkeys(before.operands | after.operands))
    return SplitProblem(before, inner, remaining, after)


def add_input_bias(problem: Problem, operands: Operands) -> Operands:
    """Operands whose x has the input's bias added: unlike the other steps, in x's own dtype."""
    if operands.input_bias is None:
        return operands
    # With the channels joined, XLA can give the bias back to the convolution that it came from.
    sets = Sets(operands.x.shape, problem.axes, problem.channel_axis)
    x = steps.apply(sets.join(operands.x), input_bias=sets.join(operands.input_bias))
    return operands._replace(x=sets.split(x), input_bias=None)


def add_residual(operands: Operands, *, wide: bool) -> tuple[Operands, jax.Array | None]:
    """Operands whose x has the residual added, and that sum, if there is a residual.

    XLA may skip a half-precision sum's rounding where it computes on with it, but the backward
    pass sees the rounded sum. With `wide`, x is widened and that rounding is forced.
    """
    if operands.residual is None:
        return operands, None
    total = operands.x + operands.residual
    x = steps.round_to(widened(total), total.dtype) if wide else total
    return operands._replace(x=x, residual=None), total


def wide_vjp(function: Callable[[Arrays], Output], arrays: Arrays, cotangent: Output) -> Gradients:
    """Wide gradients, at the arrays' common shape: autodiff's own sums would lose digits."""
    _, pull_back = jax.vjp(function, wide_and_alike(arrays))
    return pull_back(cotangent)[0]


def wide_and_alike(arrays: Arrays) -> Arrays:
    """The arrays in float32 or wider, broadcast to one shape."""
    broadcast = jnp.broadcast_arrays(*map(widened, arrays.values()))
    return dict(zip(arrays, broadcast, strict=True))
