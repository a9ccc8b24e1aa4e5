"""The one computation behind batch, layer, RMS, group and instance norm, from users' arrays."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from normjax._backends.xla.moments import readable, widened
from normjax._core import operations
from normjax._core.array_types import sharded_like
from normjax._core.plain import is_plain
from normjax._ops import arguments, operands
from normjax._ops.arguments import Options
from normjax._ops.grouping import Grouping, check_groups
from normjax._problem import steps
from normjax._problem.operands import Operands, Results, statistics_dtype
from normjax._problem.problems import Norm

# Kernels convert among these; any other result is a cast of its own.
_CONVERTED = ("float32", "bfloat16", "float16")


class SingleValueWarning(UserWarning):
    """Warns that each mean is taken over a single value, so the output says next to nothing.

    The usual causes are a batch of one in batch norm, and a wrong axis.

    Example:
        >>> import warnings, normjax
        >>> with warnings.catch_warnings(action="ignore", category=normjax.SingleValueWarning):
        ...     print(normjax.layer_norm([5.0]))
        [0.]
    """


class Form(NamedTuple):
    """Which norm it is. Axes are ascending and not negative."""

    name: str  # for profiles and messages
    reduction_axes: tuple[int, ...]
    feature_axes: tuple[int, ...]
    center: bool = True
    unit_length: bool = False
    zero_centered: bool = False
    num_groups: int | None = None  # splits the one feature axis, and reduces its part in a group
    strided: bool = False
    returns_moments: bool = False


def standardize(form: Form, x: jax.Array, scale: Any, bias: Any, **keywords: Any) -> Any:
    """Returns y, or `(y, x + residual)`. The keywords are those of `operands.describe`."""
    form = form._replace(
        zero_centered=arguments.flag("zero_centered", form.zero_centered),
        strided=arguments.flag("strided", form.strided),
    )
    if form.num_groups is not None:
        form = form._replace(num_groups=check_groups(form.num_groups, x.shape, *form.feature_axes))
    options, given = operands.describe(x, scale, bias, **keywords)
    warn_of_single_value(form, options, x.shape)
    y, total, _ = evaluate(_compiled, form, options, given)
    return y if total is None else (y, total)


def evaluate(
    compiled: Callable[..., Any], form: Form, options: Options, given: Operands, *rest: Any
) -> Any:
    """`compiled(form, options, given, *rest)`, whose first result is y.

    A function given as the activation stays out of our `jit`, as it may close over anything.
    """
    if not callable(function := options.activation):
        return compiled(form, options, given, *rest)
    dtype = operands.result_dtype(given, options)
    inner = options._replace(activation=None, dtype=statistics_dtype(dtype))

    def whole(given: Operands, *rest: Any) -> tuple[Any, ...]:
        z, *others = compiled(form, inner, given._replace(gate=None), *rest)
        y = function(z)
        if getattr(y, "shape", None) != z.shape:
            raise ValueError(
                f"activation must be elementwise, but {function!r} turned shape {z.shape} into "
                f"{getattr(y, 'shape', y)!r}. Apply it to the result yourself."
            )
        last = Operands(y, mask=given.mask, gate=given.gate)
        return _gated(form, dtype, last), *others

    # A Linen module makes its variables in its first call, which no transformation may enclose.
    return (whole if hasattr(function, "scope") else _recomputed(whole))(given, *rest)


def compute(form: Form, options: Options, given: Operands) -> Results:
    """Traces a norm of operands as users shape them; only `moments` must have x's rank already."""
    dtype, own = operands.result_dtype(given, options), operands.input_dtype(given)
    arrays = operands.at_rank(operands.with_dtypes(given, dtype), form.feature_axes)
    if form.zero_centered and arrays.scale is not None:
        arrays = arrays._replace(scale=1 + widened(arrays.scale))
    total = None
    if arrays.residual is not None and own.itemsize == 1:  # no back end has 8-bit floats
        total = steps.round_to(arrays.x + arrays.residual, own)
        arrays = arrays._replace(x=total, residual=None)
    pools = arrays.moments is None
    if pools and options.axis_names:
        _check_named_axes(options)
    wide = statistics_dtype(arrays.x.dtype)
    assert not callable(options.activation)
    problem = Norm(
        axes=form.reduction_axes,
        dtype=dtype if wide == np.float32 and dtype.name in _CONVERTED else wide,
        center=form.center,
        unit_length=form.unit_length,
        activation=options.activation,
        rounding=own if options.round_before_scale and own.itemsize < wide.itemsize else None,
        axis_names=options.axis_names if pools else (),
        axis_index_groups=options.axis_index_groups if pools else None,
        returns_moments=form.returns_moments,
        epsilon_may_differ=pools and bool(options.axis_names) and options.traced_epsilon,
    )
    run: Any = functools.partial(operations.run, problem, implementation=options.implementation)
    if form.num_groups is not None:
        run = functools.partial(_run_in_groups, form, problem, options.implementation)
        if arrays.mask is not None:
            # Keeps x itself for the backward pass, where a reshaped copy with NaN under the mask
            # would trip jax_debug_nans.
            run = _recomputed(run, policy=operations.saving_forward_results)
    with jax.named_scope(form.name):
        results = run(arrays)
    total = results.total if total is None else total
    return Results(
        results.y.astype(dtype), None if total is None else total.astype(own), results.moments
    )


def warn_of_single_value(form: Form, options: Options, shape: tuple[int, ...]) -> None:
    sizes = dict(enumerate(shape))
    axes = set(form.reduction_axes)
    if form.num_groups is not None:
        sizes[form.feature_axes[0]] //= form.num_groups
        axes |= {*form.feature_axes}
    if math.prod(sizes[axis] for axis in axes) != 1:
        return
    if options.axis_index_groups is not None:
        devices = min(map(len, options.axis_index_groups), default=1)
    else:
        devices = lax.axis_size(options.axis_names) if options.axis_names else 1
    if devices != 1:
        return
    if form.name == "batch_norm":
        cause = "Batch norm is training on one value per channel"
        fix = "Use a larger batch, inference mode, or group norm."
    else:
        cause, fix = f"{form.name} has one value in each set", "Check its axes, or its groups."
    effect = "is the bias whatever x is" if form.center else "depends only on x's sign"
    message = f"{cause} (x has shape {shape}), so its output {effect}. {fix}"
    arguments.warn(message, SingleValueWarning)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(form: Form, options: Options, given: Operands) -> Results:
    return compute(form, options, given)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gated(form: Form, dtype: np.dtype, given: Operands) -> jax.Array:
    arrays = operands.at_rank(given, form.feature_axes)
    if arrays.gate is None:
        return arrays.x.astype(dtype)
    gate = readable(arrays.gate.astype(arrays.x.dtype), arrays.mask)
    return steps.apply(arrays.x, gate=sharded_like(arrays.x, gate)).astype(dtype)


def _recomputed(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """The function, with a backward pass that keeps only its arguments."""
    return function if is_plain() else jax.checkpoint(function, prevent_cse=False, **options)


def _check_named_axes(options: Options) -> None:
    size = lax.axis_size(options.axis_names)  # an unbound name raises now, not when lowering
    groups = options.axis_index_groups
    if groups is not None and sorted(sum(groups, ())) != list(range(size)):
        raise ValueError(
            f"axis_index_groups must hold each index from 0 to {size - 1} of axis "
            f"{options.axis_names} once, got {groups}."
        )


def _run_in_groups(
    form: Form, problem: Norm, implementation: str | None, arrays: Operands
) -> Results:
    """Splits the channel axis into a group axis and a reduced axis within the group."""
    assert form.num_groups is not None
    (channel,) = form.feature_axes
    grouping = Grouping(channel, arrays.x.shape[channel], form.num_groups, form.strided)
    grouped = problem.but(axes=grouping.set_axes(problem.axes), channel_axis=channel)
    results = operations.run(grouped, jax.tree.map(grouping.split, arrays), implementation)
    return jax.tree.map(lambda each: grouping.join(each, arrays.x), results)
