"""The stages of a norm, for those who write their own backward pass or test a device's."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normjax._backends.xla import norm as formulas
from normjax._backends.xla.moments import Estimate, moments_of, per_element
from normjax._backends.xla.sums import Sets, sum_along
from normjax._ops import arguments
from normjax._ops.arguments import Values
from normjax._ops.stage_spec import Grouped, NormSpec
from normjax._problem import steps
from normjax._problem.operands import statistics_dtype


class Statistics(NamedTuple):
    """What `norm_statistics` measures, and `normalize` applies.

    Attributes:
        mean: Shape `[C]` for batch norm, else `[B, G]`: B samples, and G groups of channels.
        inv_std: `1 / sqrt(var + epsilon)`, in the same shape.

    Example:
        >>> import jax.numpy as jnp, normjax
        >>> statistics = normjax.Statistics(mean=jnp.array([1.0]), inv_std=jnp.array([0.5]))
        >>> spec = normjax.NormSpec(normjax.NormType.BATCH)
        >>> print(normjax.normalize([[5.0]], statistics, None, None, spec)[0])
        [[2.]]
    """

    mean: jax.Array
    inv_std: jax.Array


def norm_statistics(x: Values, spec: NormSpec) -> Statistics:
    """Measures the means and inverse standard deviations: the first stage of a norm.

    Args:
        x: An array of B samples and C channels, with any number of spatial axes.
        spec: The `NormSpec` that describes the norm.

    Returns:
        `Statistics` in float32 or wider. Their shape is `[C]` for BATCH, else `[B, G]`, where G is
        the number of groups, 1 for LAYER, and C for INSTANCE.

    Example:
        >>> import normjax
        >>> spec = normjax.NormSpec(normjax.NormType.BATCH, epsilon=0)
        >>> mean, inv_std = normjax.norm_statistics([[1.0], [5.0]], spec)
        >>> print(mean, inv_std)
        [3.] [0.5]
    """
    return _statistics(arguments.required("x", x), _checked(spec))


def normalize(
    x: Values, statistics: Statistics, scale: Values | None, bias: Values | None, spec: NormSpec
) -> tuple[jax.Array, jax.Array]:
    """Normalizes x by statistics that were measured before, then scales and shifts it.

    The mean is one float, and its rounding shifts `whitened` by up to `6e-8 * abs(mean) * inv_std`
    in float32. The whole norms, such as `layer_norm`, keep a second part and have no such error.

    Args:
        x: An array of B samples and C channels, with any number of spatial axes.
        statistics: As `norm_statistics` returns them.
        scale, bias: Shape `[C]`, or None to leave one out.
        spec: The `NormSpec` that describes the norm.

    Returns:
        `(y, whitened)`, where `whitened = (x - mean) * inv_std` and `y = whitened * scale + bias`.
        y has x's dtype. `whitened` is float32 or wider, so that gradients computed from it are
        rounded only once.

    Example:
        >>> import normjax
        >>> x, spec = [[1.0], [5.0]], normjax.NormSpec(normjax.NormType.BATCH, epsilon=0)
        >>> statistics = normjax.norm_statistics(x, spec)
        >>> y, whitened = normjax.normalize(x, statistics, [2.0], [10.0], spec)
        >>> print(y.ravel(), whitened.ravel())
        [ 8. 12.] [-1.  1.]
    """
    mean, inv_std = arguments.pair("statistics", statistics, "Statistics(mean, inv_std)")
    parameters = map(arguments.array, (scale, bias))
    return _normalize(arguments.required("x", x), mean, inv_std, *parameters, _checked(spec))


def norm_gradients(
    whitened: Values, dy: Values, inv_std: Values, scale: Values | None, spec: NormSpec
) -> jax.Array:
    """Computes the gradient of a norm's input in closed form, through its statistics too.

    `dx = inv_std * (g - sum(g) / N - whitened * sum(g * whitened) / D)`, where `g = scale * dy`,
    each sum runs over the N elements that share a mean, and D is N, or N - 1 if `spec.unbiased`.

    Args:
        whitened: The second result of `normalize`.
        dy: The loss's gradient with respect to y, in the same shape.
        inv_std: From `norm_statistics`.
        scale: Shape `[C]`, or None.
        spec: The `NormSpec` that describes the norm.

    Returns:
        dx, in dy's shape and dtype.

    Example:
        >>> import numpy as np, normjax
        >>> x, spec = [[1.0, 2.0, 4.0]], normjax.NormSpec(normjax.NormType.LAYER)
        >>> statistics = normjax.norm_statistics(x, spec)
        >>> _, whitened = normjax.normalize(x, statistics, None, None, spec)
        >>> dy = [[1.0, 0.0, 0.0]]
        >>> dx = normjax.norm_gradients(whitened, dy, statistics.inv_std, None, spec)
        >>> print(np.array(dx).round(2))
        [[ 0.23 -0.34  0.11]]
    """
    inverse = arguments.required("inv_std", inv_std)
    return _gradients(*_matched(whitened, dy), inverse, arguments.array(scale), _checked(spec))


def norm_param_gradients(
    whitened: Values, dy: Values, spec: NormSpec
) -> tuple[jax.Array, jax.Array]:
    """Computes the gradients of a norm's scale and bias.

    Args:
        whitened: The second result of `normalize`.
        dy: The loss's gradient with respect to y, in the same shape.
        spec: The `NormSpec` that describes the norm.

    Returns:
        `dscale = sum(dy * whitened)` and `dbias = sum(dy)`, summed over all axes but the channels'.
        Both have shape `[C]`, and are float32 or wider.

    Example:
        >>> import normjax
        >>> spec = normjax.NormSpec(normjax.NormType.BATCH)
        >>> print(*normjax.norm_param_gradients([[-1.0], [1.0]], [[1.0], [3.0]], spec))
        [2.] [4.]
    """
    return _parameter_gradients(*_matched(whitened, dy), _checked(spec))


def norm_param_update(
    whitened: Values,
    dy: Values,
    learning_rate: float | jax.Array,
    scale: Values | None,
    bias: Values | None,
    spec: NormSpec,
) -> tuple[Any, Any]:
    """Takes one step of gradient descent on a norm's scale and bias.

    Args:
        whitened: The second result of `normalize`.
        dy: The loss's gradient with respect to y, in the same shape.
        learning_rate: The step's size, at least 0. It may be traced.
        scale, bias: Shape `[C]`, or None.
        spec: The `NormSpec` that describes the norm.

    Returns:
        `scale - learning_rate * dscale` and `bias - learning_rate * dbias`, with the gradients of
        `norm_param_gradients`. Each keeps its shape and dtype, and None stays None.

    Example:
        >>> import normjax
        >>> spec = normjax.NormSpec(normjax.NormType.BATCH)
        >>> whitened, dy = [[-1.0], [1.0]], [[1.0], [3.0]]
        >>> print(*normjax.norm_param_update(whitened, dy, 0.25, [1.0], [0.0], spec))
        [0.5] [-1.]
    """
    rate = arguments.number("learning_rate", learning_rate, hint="The step subtracts it already.")
    parameters = map(arguments.array, (scale, bias))
    return _update(*_matched(whitened, dy), rate, *parameters, _checked(spec))


def _checked(spec: object) -> NormSpec:
    if not isinstance(spec, NormSpec):
        raise ValueError(
            f"spec must be a NormSpec, such as NormSpec(NormType.BATCH), got {spec!r}."
        )
    return spec


def _matched(whitened: Values, dy: Values) -> tuple[jax.Array, jax.Array]:
    whitened, dy = arguments.required("whitened", whitened), arguments.required("dy", dy)
    if dy.shape != whitened.shape:
        raise ValueError(f"dy must have whitened's shape {whitened.shape}, got shape {dy.shape}.")
    return whitened, dy


def _widest(*arrays: jax.Array | None) -> np.dtype:
    dtypes = (arguments.floating(each).dtype for each in arrays if each is not None)
    return arguments.promoted(*map(statistics_dtype, dtypes))


def _rounded(result: jax.Array, like: jax.Array) -> jax.Array:
    dtype = arguments.floating(like).dtype
    if jnp.iscomplexobj(result):
        dtype = arguments.promoted(statistics_dtype(dtype), np.complex64)
    return result.astype(dtype)


def _parameter(
    grouped: Grouped, name: str, values: jax.Array | None, dtype: np.dtype
) -> jax.Array | None:
    return None if values is None else grouped.per_channel(name, values.astype(dtype))


@jax.jit
def _statistics(x: jax.Array, spec: NormSpec) -> Statistics:
    grouped = Grouped.of(spec, x.shape)
    split = grouped.grouping.split(x.astype(_widest(x)))
    count, shift, offset, var = moments_of(
        split,
        Sets(split.shape, grouped.axes),
        estimate=Estimate.WHOLE if spec.stable else Estimate.ZERO,
    )
    divisor = count - 1 if spec.unbiased else count
    var = jnp.where(divisor > 0, var * per_element(count, divisor), 1)
    values = (shift + offset, formulas.inverse_std(var, spec.epsilon))
    return Statistics(*(each.squeeze(grouped.axes) for each in values))


@jax.jit
def _normalize(
    x: jax.Array,
    mean: jax.Array,
    inv_std: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    spec: NormSpec,
) -> tuple[jax.Array, jax.Array]:
    grouped, wide = Grouped.of(spec, x.shape), _widest(x, mean, inv_std, scale, bias)
    split = grouped.grouping.split(x.astype(wide))
    whitened = formulas.whiten(
        split,
        grouped.per_set("statistics.inv_std", inv_std, split),
        grouped.per_set("statistics.mean", mean.astype(wide), split),
    )
    y = steps.apply(
        whitened,
        scale=_parameter(grouped, "scale", scale, wide),
        bias=_parameter(grouped, "bias", bias, wide),
    )
    return _rounded(grouped.grouping.join(y, x), x), grouped.grouping.join(whitened, x)


@jax.jit
def _gradients(
    whitened: jax.Array, dy: jax.Array, inv_std: jax.Array, scale: jax.Array | None, spec: NormSpec
) -> jax.Array:
    grouped, wide = Grouped.of(spec, dy.shape), _widest(whitened, dy, inv_std, scale)
    whitened, g = (grouped.grouping.split(each.astype(wide)) for each in (whitened, dy))
    g = steps.apply(g, scale=_parameter(grouped, "scale", scale, wide))
    inv_std = grouped.per_set("inv_std", inv_std.astype(wide), g)
    count = jnp.asarray(grouped.set_size(g), jnp.finfo(wide).dtype)
    g_sum, g_whitened_sum = (sum_along(each, grouped.axes) for each in (g, g * whitened))
    # The real part and the conjugate make this jax.grad's gradient for complex arrays too.
    variance_term = per_element(g_whitened_sum.real, count - 1 if spec.unbiased else count)
    dx = formulas.input_gradient(
        g, whitened.conj(), inv_std, per_element(g_sum, count), variance_term.astype(wide)
    )
    return _rounded(grouped.grouping.join(dx, dy), dy)


@jax.jit
def _parameter_gradients(
    whitened: jax.Array, dy: jax.Array, spec: NormSpec
) -> tuple[jax.Array, jax.Array]:
    channel, wide = Grouped.of(spec, dy.shape).grouping.axis, _widest(whitened, dy)
    others = tuple(axis for axis in range(dy.ndim) if axis != channel)
    dy = dy.astype(wide)
    dscale, dbias = (sum_along(each, others) for each in (dy * whitened.astype(wide), dy))
    return dscale.squeeze(others), dbias.squeeze(others)


@jax.jit
def _update(
    whitened: jax.Array,
    dy: jax.Array,
    rate: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    spec: NormSpec,
) -> tuple[Any, Any]:
    grouped = Grouped.of(spec, dy.shape)
    dscale, dbias = _parameter_gradients(whitened, dy, spec)

    def step(name: str, value: jax.Array | None, gradient: jax.Array) -> jax.Array | None:
        if value is None:
            return None
        grouped.per_channel(name, value)
        gradient = gradient if jnp.iscomplexobj(value) else gradient.real
        wide = _widest(value, gradient)
        change = jnp.asarray(rate).astype(wide) * gradient.astype(wide)
        return _rounded(value.astype(wide) - change, value)

    return step("scale", scale, dscale), step("bias", bias, dbias)
