"""The forward and backward formulas of batch, layer, RMS, group and instance norm.

With `whitened = (x - mean) * inv_std` and `g = scale * dy`, and means taken over each set:

    y  = whitened * scale + bias
    dx = inv_std * (g - mean(g) - whitened * mean(g * whitened))
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from normjax._backends.xla.devices import pool_over_devices, sum_over_devices
from normjax._backends.xla.moments import (
    Estimate,
    Guard,
    cleaning_mask,
    moments_of,
    only_valid,
    overflow_guard,
    per_element,
    readable,
    recentered,
    widened,
)
from normjax._backends.xla.sums import Sets, sum_to_shape
from normjax._problem import steps
from normjax._problem.operands import (
    Cotangents,
    Gradients,
    Moments,
    Operands,
    Results,
    Wanted,
    only_wanted,
    statistics_dtype,
)
from normjax._problem.problems import Norm

ACCEPTED = (
    *("center", "unit_length", "axis_names", "axis_index_groups", "returns_moments"),
    *("as_written", "epsilon", "mask", "moments", "scale", "bias"),
)


def inverse_std(var: jax.Array, epsilon: jax.Array | float) -> jax.Array:
    return lax.rsqrt(var + epsilon)


def whiten(x: jax.Array, inv_std: jax.Array, *mean_parts: jax.Array) -> jax.Array:
    for part in mean_parts:
        x = x - part
    return x * inv_std.astype(x.dtype)


def input_gradient(
    g: jax.Array,
    whitened: jax.Array,
    inv_std: jax.Array,
    mean_term: jax.Array | float,
    variance_term: jax.Array,
) -> jax.Array:
    """x's gradient, from `g = scale * dy`, `sum(g) / N` and `sum(g * whitened) / D`."""
    return inv_std * (g - (mean_term + whitened * variance_term))


@dataclasses.dataclass(frozen=True)
class Formula:
    """The two passes, with the choices among equally accurate forms that suit one compiler."""

    estimate: Estimate = Estimate.WHOLE
    joins_groups: bool = False  # see `Sets`

    def forward(self, problem: Norm, operands: Operands) -> Results:
        norm = self.measure(problem, operands)
        return norm.results(norm.output())

    def backward(
        self,
        problem: Norm,
        operands: Operands,
        saved: Moments | None,
        cotangents: Cotangents,
        wanted: Wanted,
    ) -> Gradients:
        norm = self.measure(problem, operands, saved)
        dy = norm.read(cotangents.y)
        if shape := norm.coefficient_shape:
            norm = norm.recentered()
            parameter_sums, set_sums = norm.regroup(norm.sums(dy, shape))
        else:
            parameter_sums, set_sums = norm.parameter_sums(dy), norm.set_sums(dy)
        dx = norm.sets.split(norm.input_gradient(dy, set_sums))
        return only_wanted(wanted, x=dx, scale=parameter_sums.weighted, bias=parameter_sums.plain)

    def measure(
        self,
        problem: Norm,
        operands: Operands,
        saved: Moments | None = None,
        guard: Guard | None = None,
    ) -> "MeasuredNorm":
        """The norm with its moments: the constant ones, the saved ones, or else x's own."""
        channel_axis = problem.channel_axis if self.joins_groups else None
        sets = Sets(operands.x.shape, problem.axes, channel_axis)
        moments = operands.moments or saved
        if moments is None:
            local = moments_of(
                operands.x,
                sets,
                operands.mask,
                center=problem.center,
                estimate=self.estimate,
                sharded=problem.sharded,
                guard=guard or overflow_guard(problem),
            )
            moments = pool_over_devices(problem, local)
        inv_std = _inverse_std(problem, moments, operands)
        return MeasuredNorm(problem, operands, sets, moments, inv_std)


class Sums(NamedTuple):
    """The two sums of a cotangent that gradients are made of."""

    plain: jax.Array
    weighted: jax.Array  # by the whitened x


@dataclasses.dataclass(frozen=True)
class MeasuredNorm:
    """A norm whose moments are known: the pieces that both passes are made of.

    Its methods take and give arrays of x's size with group norm's channels joined. See `Sets`.
    """

    problem: Norm
    operands: Operands
    sets: Sets
    moments: Moments
    inv_std: jax.Array

    @property
    def coefficient_shape(self) -> tuple[int, ...] | None:
        """The shape along which statistics or parameters vary, if that is smaller than x's.

        It is (channels,) in batch norm and (samples, channels) in group norm. Layer norm has none.
        """
        shape = jnp.broadcast_shapes(self.inv_std.shape, self._parameter_shape)
        return None if shape == self.operands.x.shape else shape

    @property
    def _parameter_shape(self) -> tuple[int, ...]:
        for parameter in (self.operands.scale, self.operands.bias):
            if parameter is not None:
                return parameter.shape
        return self.inv_std.shape

    def recentered(self) -> Self:
        """With the least offset, which spares digits in sums over many elements."""
        if not self.problem.center:
            return self
        return dataclasses.replace(self, moments=recentered(self.moments))

    def differences(self) -> jax.Array:
        """x less the shift, which is the larger part of the mean."""
        mask = self.sets.join(cleaning_mask(self.problem, self.operands))
        x = readable(widened(self.sets.join(self.operands.x)), mask)
        return x - self.sets.join(self.moments.shift) if self.problem.center else x

    def whitened(self) -> jax.Array:
        mean_parts = [self.sets.join(self.moments.offset)] if self.problem.center else []
        return whiten(self.differences(), self.sets.join(self.inv_std), *mean_parts)

    # The forward pass.

    def output(self) -> jax.Array:
        """y, with the statistics folded into the scale and bias if those stay smaller than x."""
        if self.coefficient_shape is None:
            return self.unfolded_output()
        differences = self.differences()
        scale = steps.apply(self.inv_std.astype(differences.dtype), scale=self.operands.scale)
        bias = self.operands.bias
        if self.problem.center:
            bias = steps.apply(-self.moments.offset * scale, bias=bias)
        return _affine(differences, self.sets.join(scale), self.sets.join(bias))

    def unfolded_output(self) -> jax.Array:
        scale, bias = self.sets.join(self.operands.scale), self.sets.join(self.operands.bias)
        return _affine(self.whitened(), scale, bias)

    def results(self, output: jax.Array) -> Results:
        y = self.sets.split(output.astype(self.problem.dtype))
        return Results(y, None, self.moments if self.problem.returns_moments else None)

    # The backward pass.

    def read(self, dy: jax.Array) -> jax.Array:
        """A cotangent, as the methods below take it."""
        return self.sets.join(dy).astype(statistics_dtype(self.operands.x.dtype))

    def sums(
        self, values: jax.Array, shape: tuple[int, ...], plain: jax.Array | None = None
    ) -> Sums:
        """Sums to a shape that the statistics broadcast to. `plain` may be known already.

        The offset and `inv_std` come in afterwards, so these sums can share a pass with theirs.
        """
        if plain is None:
            plain = self.sets.sum_to(values, shape)
        products = self.sets.sum_to(values * self.differences(), shape)
        if self.problem.center:
            products -= self.moments.offset * plain
        return Sums(plain, products * self.inv_std)

    def set_sums(self, dy: jax.Array) -> Sums:
        """Sums of `scale * dy` over each set."""
        return self.sums(self._scaled(dy), self.inv_std.shape)

    def parameter_sums(self, dy: jax.Array) -> Sums:
        """The gradients of the bias and the scale."""
        shape = self._parameter_shape
        return Sums(self.sets.sum_to(dy, shape), self.sets.sum_to(dy * self.whitened(), shape))

    def regroup(self, sums: Sums) -> tuple[Sums, Sums]:
        """`parameter_sums` and `set_sums`, both from dy's sums to `coefficient_shape`."""

        def to_parameters(partial: jax.Array) -> jax.Array:
            return sum_to_shape(partial, self._parameter_shape)

        def to_sets(partial: jax.Array) -> jax.Array:
            scaled = steps.apply(partial, scale=self.operands.scale)
            return sum_to_shape(scaled, self.inv_std.shape)

        return jax.tree.map(to_parameters, sums), jax.tree.map(to_sets, sums)

    def through_statistics(self, set_sums: Sums) -> tuple[jax.Array, jax.Array]:
        """The slope and intercept in `dx = inv_std * (g - slope * differences - intercept)`."""
        plain, weighted = sum_over_devices(self.problem, set_sums)
        count = self.moments.count
        if self.problem.unit_length:
            slope = jnp.where(_above_floor(self.moments, self.operands), weighted, 0) * self.inv_std
        else:
            slope = per_element(weighted, count) * self.inv_std
        return slope, per_element(plain, count) - slope * self.moments.offset

    def input_gradient(self, dy: jax.Array, set_sums: Sums) -> jax.Array:
        x, mask = self.sets.join(self.operands.x), self.sets.join(self.operands.mask)
        g = self._scaled(dy)
        if self.operands.moments is None:  # or else the statistics are constants
            slope, intercept = self.through_statistics(set_sums)
            correction = self.differences() * self.sets.join(slope)
            if self.problem.center:
                correction += self.sets.join(intercept)
            g -= only_valid(correction, mask)
        dx = g * self.sets.join(self.inv_std)
        if cleaning_mask(self.problem, self.operands) is not None:
            dx = jnp.where(mask | jnp.isfinite(x), dx, 0)  # those elements were read as 0
        if self.sets.channel_axis is not None:  # a cast between two reshapes would keep them both
            dx = dx.astype(x.dtype)
        return dx

    def _scaled(self, dy: jax.Array) -> jax.Array:
        return steps.apply(dy, scale=self.sets.join(self.operands.scale))


def _affine(y: jax.Array, scale: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    """`y * scale + bias`, without y's leading axes of size 1.

    Those spoil the sums that autodiff makes of this on a CPU: see `sum_along`.
    """
    spec = jax.typeof(y).sharding.spec
    leading = 0
    # An axis with explicit sharding stays, since it would lose that.
    while leading < y.ndim and y.shape[leading] == 1 and not spec[leading]:
        leading += 1
    axes = tuple(range(leading))
    y, scale, bias = jax.tree.map(lambda each: lax.squeeze(each, axes), (y, scale, bias))
    return lax.expand_dims(steps.apply(y, scale=scale, bias=bias), axes)


def _above_floor(moments: Moments, operands: Operands) -> jax.Array:
    """Where an L2 norm divides by the length, and not by the root of epsilon."""
    assert operands.epsilon is not None
    return ~(moments.var * moments.count <= operands.epsilon)  # true for NaN, which must spread


def _inverse_std(problem: Norm, moments: Moments, operands: Operands) -> jax.Array:
    assert operands.epsilon is not None
    if problem.unit_length:
        squares = moments.var * moments.count
        return lax.rsqrt(jnp.where(_above_floor(moments, operands), squares, operands.epsilon))
    var = moments.var
    if operands.mask is not None and not problem.as_written:
        var = jnp.where(moments.count > 0, var, 1)  # a set may be empty
    return inverse_std(var, operands.epsilon)
