"""The formulas of `norm.py`, arranged so that XLA's GPU compiler moves few bytes.

That compiler decides by a model of costs which values to store and which kernels to merge. Each
workaround here steers one such decision, and says what it buys: bytes moved over Flax's, with it
against without, from `make counts` for an H100, in bfloat16 unless stated. Remove one when a newer
XLA no longer needs it.
"""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from normjax._backends.xla import norm as formulas
from normjax._backends.xla.moments import Estimate, widened
from normjax._backends.xla.norm import Formula, MeasuredNorm, Sums
from normjax._backends.xla.split import SplitProblem, add_input_bias, add_residual, split_steps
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

# It takes the steps too, since their values are among those that XLA would store.
ACCEPTED = (*formulas.ACCEPTED, "residual", *steps.BEFORE, *steps.AFTER)

_SAMPLED = Formula(Estimate.SAMPLE, joins_groups=True)
_CHAINED = Formula(Estimate.CHAINED, joins_groups=True)
_LONGEST_FUSED_ROW = 16384


class _Reader(NamedTuple):
    """The arrays of the backward pass, as one of its kernels reads them."""

    split: SplitProblem
    norm: MeasuredNorm
    dy: jax.Array  # pulled back through the steps after the norm
    after_gradients: Gradients  # of those steps' operands


def forward(problem: Norm, operands: Operands) -> Results:
    operands, total = add_residual(add_input_bias(problem, operands), wide=True)
    split = split_steps(problem, operands, formulas.ACCEPTED)
    y, _, moments = _inner_forward(split.inner, split.inner_operands())
    return Results(split.after.apply(y, problem.dtype), total, moments)


def backward(
    problem: Norm, operands: Operands, saved: Moments | None, cotangents: Cotangents, wanted: Wanted
) -> Gradients:
    split = split_steps(problem, add_input_bias(problem, operands), formulas.ACCEPTED)
    for_x, for_parameters, for_sets = _readers(split, saved, cotangents.y)

    norm = for_sets.norm
    if norm.coefficient_shape:  # one pair of sums serves both the parameters and the sets
        plain = None if split.after else _sum_apart(norm, cotangents.y)
        parameter_sums, set_sums = norm.regroup(
            norm.sums(for_sets.dy, norm.coefficient_shape, plain)
        )
    elif split.after:
        parameter_sums = for_parameters.norm.parameter_sums(for_parameters.dy)
        set_sums = norm.set_sums(for_sets.dy)
    else:
        parameter_sums, set_sums = _rows_before_columns(for_parameters, for_sets)

    dx = norm.sets.split(_input_gradient(for_x.norm, for_x.dy, set_sums))
    gradients = {"x": dx, "scale": parameter_sums.weighted, "bias": parameter_sums.plain}
    gradients |= for_x.after_gradients
    if split.before:
        gradients |= for_x.split.before.pull_back(for_x.split.operands.x, dx)
    if cotangents.total is not None:
        gradients["x"] = widened(gradients["x"]) + widened(cotangents.total)
    gradients["x"] = _cast_for_good(gradients["x"], operands.x.dtype)
    if operands.input_bias is not None:
        gradients["input_bias"] = _sum_as_written(gradients["x"], operands.input_bias)
    return only_wanted(wanted, **gradients)


def _readers(split: SplitProblem, saved: Moments | None, dy: jax.Array) -> list[_Reader]:
    """A reader each for x's gradient, for the parameters' sums and for the sets' sums."""
    reads_shortcut = _can_read_shortcut_gradient(split, dy)
    if split.after.options.get("activation") == "jax_relu" and not reads_shortcut:
        options = split.after.options | {"activation": _wide_relu}
        split = split._replace(after=dataclasses.replace(split.after, options=options))
    if split.before or (split.after and not reads_shortcut):
        copies = _unshared_copies(split, dy)
    else:
        copies = [(split, dy)] * 3

    for_sets, _ = copies[-1]
    measured = _measure_again(split.inner, for_sets.inner_operands(), saved)
    moments = measured.moments if split.operands.moments is None else None
    readers = []
    for copy, its_dy in copies:
        inner_dy, gradients = copy.pull_back_after(_inner_forward, moments, its_dy)
        if reads_shortcut:
            inner_dy = gradients["shortcut"] = lax.optimization_barrier(gradients["shortcut"])
        norm = dataclasses.replace(measured, operands=copy.inner_operands())
        readers.append(_Reader(copy, norm, norm.read(inner_dy), gradients))
    return readers


def _inner_forward(problem: Norm, operands: Operands) -> Results:
    without_moments = operands._replace(moments=None)
    if problem.resumed and _is_one_kernel(problem, without_moments):
        # Reading the first pass's moments would split its kernel. MLP: 1.00 against 1.18.
        operands = without_moments
    if _is_one_kernel(problem, operands):
        guard = None if problem.as_written else _nan_if_inf
        norm = _CHAINED.measure(problem, operands, guard=guard)
        return norm.results(norm.unfolded_output())
    norm = _SAMPLED.measure(problem, operands)
    if operands.moments is None:  # here and not later, so that both passes read the same shift
        norm = norm.recentered()
    return norm.results(norm.output())


def _is_one_kernel(problem: Norm, operands: Operands) -> bool:
    """Whether the sets are rows short enough for XLA to normalize them in one kernel.

    It does so for a chain of whole reductions, if nothing else reads their results.
    Layer norm, forward: 0.67 against 1.02. RMS norm: 1.00 against 1.50.
    """
    shape = operands.x.shape
    first = len(shape) - len(problem.axes)
    length = math.prod(shape[first:])
    are_rows = problem.axes == tuple(range(first, len(shape))) and problem.channel_axis is None
    measured_here = operands.moments is None and not problem.axis_names
    return are_rows and measured_here and isinstance(length, int) and length <= _LONGEST_FUSED_ROW


def _nan_if_inf(x: jax.Array) -> jax.Array:
    """`nan_if_infinite` that reads x once, since a second read would split that one kernel.

    RMS norm, forward: 1.00 against 1.50.
    """
    return lax.rem(x, jnp.asarray(jnp.finfo(x.dtype).max))


def _measure_again(problem: Norm, operands: Operands, saved: Moments | None) -> MeasuredNorm:
    """Leaves the moments of such rows unread, so that their forward pass stays one kernel.

    Measuring them again is nearly free, since the sets' sums read x anyway.
    Layer norm, training: 0.88 against 1.37. RMS norm: 0.88 against 1.00.
    """
    if _is_one_kernel(problem, operands):
        saved = None
        if not problem.center:  # XLA would see the forward pass's very sum, and keep that
            (one,) = _hidden_ones(1, operands.x.dtype)
            operands = operands._replace(x=operands.x * one)
    norm = _SAMPLED.measure(problem, operands, saved)
    return norm.recentered() if saved is None and norm.coefficient_shape else norm


def _unshared_copies(split: SplitProblem, dy: jax.Array) -> list[tuple[SplitProblem, jax.Array]]:
    """Three copies of the arrays that XLA cannot see to be equal, so that each repeats the steps.

    It would store a result of the steps that several passes share, and in float32.
    Gated RMS norm: 0.85 against 1.31. Batch norm with a shortcut and ReLU: 1.01 against 1.42.
    """

    def copy(one: jax.Array) -> tuple[SplitProblem, jax.Array]:
        def times_one(array: jax.Array) -> jax.Array:
            return array * one.astype(array.dtype)

        before, inner, operands, after = split
        before = dataclasses.replace(before, operands=jax.tree.map(times_one, before.operands))
        after = dataclasses.replace(after, operands=jax.tree.map(times_one, after.operands))
        operands = operands._replace(x=times_one(operands.x))
        return SplitProblem(before, inner, operands, after), times_one(dy)

    return [copy(one) for one in _hidden_ones(3, dy.dtype)]


@jax.custom_jvp
def _wide_relu(z: jax.Array) -> jax.Array:
    """`jax.nn.relu`, with a slope that reads z itself, and not only whether it is positive.

    XLA would work out `z > 0` in the forward pass, and keep it.
    ResNet through `rewrite`, in peak memory: 1.00 against 1.07.
    """
    return jax.nn.relu(z)


_wide_relu.defjvps(lambda tangent, _, z: jnp.where(z > 0, tangent * jnp.sign(z), 0))


def _can_read_shortcut_gradient(split: SplitProblem, dy: jax.Array) -> bool:
    """Whether the steps are a shortcut and a ReLU, on a norm with sets for each sample.

    They pass back dy or 0, which the shortcut's gradient holds exactly and must store anyway. XLA
    does not merge a copy of these steps into a sum for each sample.
    Group norm with both: 1.01 against 1.31.
    """
    after = split.after
    if 0 in split.inner.axes or after.mask is not None or after.operands.keys() != {"shortcut"}:
        return False
    shortcut = after.operands["shortcut"]
    is_relu = after.options in ({"activation": "relu"}, {"activation": "jax_relu"})
    return is_relu and (shortcut.shape, shortcut.dtype) == (dy.shape, dy.dtype)


def _sum_apart(norm: MeasuredNorm, dy: jax.Array) -> jax.Array | None:
    """Batch norm's plain sum of dy, in a form that XLA merges with the weighted sum only last.

    The kernel that makes dy, such as the gradient of a ReLU outside the norm, can take in one sum,
    but XLA refuses it two that are merged already. The barrier hides that both read dy. If nothing
    takes in the weighted sum, they still merge, because both read the shift.
    ResNet: 1.00 against 1.05.
    """
    if 0 not in norm.problem.axes or not norm.problem.center or norm.operands.moments is not None:
        return None
    assert norm.coefficient_shape
    dy, shift = norm.read(lax.optimization_barrier(dy)), norm.sets.join(norm.moments.shift)
    return norm.sets.sum_to(jnp.where(dy == shift, shift, dy), norm.coefficient_shape)


def _rows_before_columns(for_parameters: _Reader, for_sets: _Reader) -> tuple[Sums, Sums]:
    """The parameters' sums and the sets', with the first made to wait for the second.

    In the other order, the moments that `_measure_again` makes would need a pass of their own.
    MLP in float32: 1.02 against 1.06.
    """
    set_sums = for_sets.norm.set_sums(for_sets.dy)
    inv_std, set_sums = lax.optimization_barrier((for_sets.norm.inv_std, set_sums))
    waiting = dataclasses.replace(for_parameters.norm, inv_std=inv_std)
    return waiting.parameter_sums(for_parameters.dy), set_sums


def _input_gradient(norm: MeasuredNorm, dy: jax.Array, set_sums: Sums) -> jax.Array:
    """x's gradient, in bfloat16 as `a * dy - b * x - c`: from three small arrays, and not five.

    With more than three, XLA does not merge this pass with the sum for a convolution's bias.
    Leaving the shift in x costs 2**-13 of the largest `a * dy` at worst, a small part of the
    result's rounding: a set of bfloat16 values cannot lie much closer together than their spacing.
    U-Net: 1.00 against 1.03.
    """
    operands, join = norm.operands, norm.sets.join
    whole_sets = norm.problem.center and operands.mask is None and operands.moments is None
    if not (whole_sets and norm.coefficient_shape and operands.x.dtype == jnp.bfloat16):
        return norm.input_gradient(dy, set_sums)
    slope, intercept = norm.through_statistics(set_sums)
    # b is slope * inv_std, which could underflow, so the array holds its root, with its sign.
    root = jnp.sign(slope) * jnp.sqrt(abs(slope)) * jnp.sqrt(norm.inv_std)

    def times_b(value: jax.Array, root: jax.Array) -> jax.Array:
        return jnp.copysign(value * root, value) * root

    a = steps.apply(norm.inv_std, scale=operands.scale)
    c = intercept * norm.inv_std - times_b(norm.moments.shift, root)
    x = join(operands.x)
    return (dy * join(a) - (times_b(widened(x), join(root)) + join(c))).astype(x.dtype)


def _cast_for_good(dx: jax.Array, dtype: np.dtype) -> jax.Array:
    """A cast that XLA keeps, since it cannot see through `reduce_precision`.

    The norm before this one widens dx again. XLA would drop that pair of casts, and carry the
    gradient of a whole residual stream in float32.
    Modulated U-Net through `rewrite`: 1.00 against 1.07.
    """
    if dtype.itemsize >= 4:
        return dx
    info = jnp.finfo(dtype)
    return lax.reduce_precision(dx.astype(dtype), info.nexp, info.nmant)


def _sum_as_written(dx: jax.Array, input_bias: jax.Array) -> jax.Array:
    """The input bias's gradient, summed in x's dtype, as the layer that it belongs to would.

    The pass that makes dx has no room for a third sum in float32, beside the scale's and bias's.
    MLP through `rewrite`: 0.89 against 1.00.
    """
    axes = [axis for axis, size in enumerate(input_bias.shape) if size != dx.shape[axis]]
    return widened(lax.expand_dims(lax.reduce_sum(dx, axes), axes))


def _hidden_ones(count: int, dtype: DTypeLike) -> list[jax.Array]:
    """Ones that XLA cannot see to be ones, or to be equal."""
    return lax.optimization_barrier([jnp.ones((), dtype)] * count)
