"""The forward and backward formulas of batch, layer, RMS, group and instance norm."""

import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax

from normjax._backends.xla.devices import pool_over_devices, sum_over_devices
from normjax._backends.xla.moments import (
    Estimate,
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
    """The choices among equally accurate forms that suit one platform's compiler."""

    estimate: Estimate = Estimate.WHOLE
    joins_groups: bool = False
    # Along rows up to this long, the forward pass is one kernel, provided that it keeps nothing.
    longest_fused_row: int = 0

    def forward(self, problem: Norm, operands: Operands) -> Results:
        sets = self._sets(problem, operands)
        fused = self._fuses(problem, operands)
        moments = operands.moments or self._measure(
            problem, operands, Estimate.CHAINED if fused else self.estimate
        )
        inv_std = _inverse_std(problem, moments, operands)
        scale, bias = operands.scale, operands.bias
        y = _differences(problem, operands, moments, sets)
        if fused or _coefficient_shape(operands, inv_std) is None:
            y = _whitened(problem, y, moments, inv_std, sets)
        else:
            scale = steps.apply(inv_std.astype(y.dtype), scale=scale)
            if problem.center:
                bias = steps.apply(-moments.offset * scale, bias=bias)
        scale, bias = jax.tree.map(sets.join, (scale, bias))
        y = sets.split(_affine(y, scale, bias).astype(problem.dtype))
        return Results(y, None, moments if problem.returns_moments else None)

    def backward(
        self,
        problem: Norm,
        operands: Operands,
        saved: Moments | None,
        cotangents: Cotangents,
        wanted: Wanted,
        *copies: tuple[Operands, jax.Array],
    ) -> Gradients:
        sets = self._sets(problem, operands)
        moments = operands.moments or saved
        assert moments is not None
        inv_std = _inverse_std(problem, moments, operands)
        scale, mask = jax.tree.map(sets.join, (operands.scale, operands.mask))
        shared = _coefficient_shape(operands, inv_std)
        if shared and problem.center:
            moments = recentered(moments)
        offset = moments.offset

        def read(operands: Operands, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
            d = _differences(problem, operands, moments, sets)
            return d, sets.join(dy).astype(d.dtype)

        d, dy = read(operands, cotangents.y)
        g = steps.apply(dy, scale=scale)
        (column_d, column_dy), (summed_d, summed_dy) = [read(*c) for c in copies] or [(d, dy)] * 2
        parameters = operands.bias if operands.scale is None else operands.scale
        parameter_shape = inv_std.shape if parameters is None else parameters.shape

        def times_whitened(values: jax.Array, total: jax.Array) -> jax.Array:
            """The sum of `values * whitened`. It can share a pass with the offset's own sums."""
            products = sets.sum_to(values * summed_d, total.shape)
            return (products - offset * total if problem.center else products) * inv_std

        if shared:
            # Sums along axes where neither statistics nor parameters vary serve every gradient.
            dy_sum = sets.sum_to(summed_dy, shared)
            whitened_sum = times_whitened(summed_dy, dy_sum)
            dscale, dbias = (sum_to_shape(each, parameter_shape) for each in (whitened_sum, dy_sum))
            g_sum, g_whitened_sum = (
                sum_to_shape(steps.apply(each, scale=operands.scale), inv_std.shape)
                for each in (dy_sum, whitened_sum)
            )
        else:
            # The two kinds of sum share no product, or a GPU would store it.
            whitened = _whitened(problem, column_d, moments, inv_std, sets)
            terms = (column_dy * whitened, column_dy)
            dscale, dbias = (sets.sum_to(each, parameter_shape) for each in terms)
            summed_g = steps.apply(summed_dy, scale=scale)
            g_sum = sets.sum_to(summed_g, inv_std.shape)
            g_whitened_sum = times_whitened(summed_g, g_sum)

        if operands.moments is None:
            g_sum, g_whitened_sum = sum_over_devices(problem, (g_sum, g_whitened_sum))
            if problem.unit_length:
                slope = jnp.where(_above_floor(moments, operands), g_whitened_sum, 0) * inv_std
            else:
                slope = per_element(g_whitened_sum, moments.count) * inv_std
            through = d * sets.join(slope)
            if problem.center:
                through += sets.join(per_element(g_sum, moments.count) - slope * offset)
            g -= only_valid(through, mask)
        dx = g * sets.join(inv_std)
        if cleaning_mask(problem, operands) is not None:
            dx = jnp.where(mask | jnp.isfinite(sets.join(operands.x)), dx, 0)
        if sets.channel_axis is not None:  # a cast between two reshapes would keep them both
            dx = dx.astype(operands.x.dtype)
        return only_wanted(wanted, x=sets.split(dx), scale=dscale, bias=dbias)

    def recall(self, problem: Norm, operands: Operands, saved: Moments | None) -> Moments:
        """The moments for the backward pass."""
        if self._fuses(problem, operands):
            saved = None
            if not problem.center:  # XLA would see the forward pass's very sum, and keep that
                one = lax.optimization_barrier(jnp.ones((), operands.x.dtype))
                operands = operands._replace(x=operands.x * one)
        return saved or self._measure(problem, operands, self.estimate)

    def _fuses(self, problem: Norm, operands: Operands) -> bool:
        shape, length = operands.x.shape, len(problem.axes)
        size = math.prod(shape[len(shape) - length :])
        rows = problem.axes == tuple(range(len(shape) - length, len(shape)))
        alone = operands.moments is None and not problem.axis_names and problem.channel_axis is None
        return rows and alone and isinstance(size, int) and size <= self.longest_fused_row

    def _sets(self, problem: Norm, operands: Operands) -> Sets:
        channel_axis = problem.channel_axis if self.joins_groups else None
        guard = overflow_guard(problem)
        if self._fuses(problem, operands) and not problem.as_written:
            guard = _nan_by_remainder
        return Sets(operands.x.shape, problem.axes, channel_axis, guard)

    def _measure(self, problem: Norm, operands: Operands, estimate: Estimate) -> Moments:
        local = moments_of(
            operands.x,
            self._sets(problem, operands),
            operands.mask,
            center=problem.center,
            estimate=estimate,
            sharded=problem.sharded,
        )
        return pool_over_devices(problem, local)


def _affine(y: jax.Array, scale: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    """Drops leading axes of size 1, which spoil autodiff's sums on a CPU: see `sum_along`."""
    spec = jax.typeof(y).sharding.spec  # an axis would lose its explicit sharding
    ones = tuple(itertools.takewhile(lambda a: y.shape[a] == 1 and not spec[a], range(y.ndim)))
    y, scale, bias = jax.tree.map(lambda each: lax.squeeze(each, ones), (y, scale, bias))
    return lax.expand_dims(steps.apply(y, scale=scale, bias=bias), ones)


def _nan_by_remainder(x: jax.Array) -> jax.Array:
    """`nan_if_infinite` that reads x once, and so does not split a GPU's fused kernel."""
    return lax.rem(x, jnp.asarray(jnp.finfo(x.dtype).max))


def _coefficient_shape(operands: Operands, inv_std: jax.Array) -> tuple[int, ...] | None:
    """The shape along which statistics or parameters vary, if that is smaller than x's."""
    shapes = [each.shape for each in (inv_std, operands.scale, operands.bias) if each is not None]
    shape = jnp.broadcast_shapes(*shapes)
    return None if shape == operands.x.shape else shape


def _differences(problem: Norm, operands: Operands, moments: Moments, sets: Sets) -> jax.Array:
    """x - shift, joined."""
    x, mask = jax.tree.map(sets.join, (operands.x, cleaning_mask(problem, operands)))
    x = readable(widened(x), mask)
    return x - sets.join(moments.shift) if problem.center else x


def _whitened(
    problem: Norm, differences: jax.Array, moments: Moments, inv_std: jax.Array, sets: Sets
) -> jax.Array:
    mean_parts = [sets.join(moments.offset)] if problem.center else []
    return whiten(differences, sets.join(inv_std), *mean_parts)


def _above_floor(moments: Moments, operands: Operands) -> jax.Array:
    assert operands.epsilon is not None
    return ~(moments.var * moments.count <= operands.epsilon)  # true for NaN, which must spread


def _inverse_std(problem: Norm, moments: Moments, operands: Operands) -> jax.Array:
    assert operands.epsilon is not None
    if problem.unit_length:
        squares = moments.var * moments.count
        return lax.rsqrt(jnp.where(_above_floor(moments, operands), squares, operands.epsilon))
    may_be_empty = operands.mask is not None and not problem.as_written
    var = jnp.where(moments.count > 0, moments.var, 1) if may_be_empty else moments.var
    return inverse_std(var, operands.epsilon)
