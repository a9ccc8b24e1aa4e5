"""What `rewrite` asks of the kernels: an input bias, JAX's own relu, and no conventions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from normjax._backends import cpu, registry
from normjax._backends.cpu import norm
from normjax._core import fusion
from normjax._problem.operands import Cotangents, Moments, Operands, set_shape
from normjax._problem.problems import Norm
from tests.kernel.helpers import (
    assert_close,
    axes_of,
    in_each_variant,
    needs_kernel,
    parameter_shape,
)

pytestmark = needs_kernel

EPSILON = 1e-2


def both_passes(backend, problem, names):
    def run(operands, dy):
        y = fusion.forward(backend, problem, operands).y
        found = fusion.backward(backend, problem, operands, None, Cotangents(dy), frozenset(names))
        return {"y": y, **found}

    return run


def with_xla(problem, names, operands, dy, platform="cpu"):
    backend = registry.choose("xla", platform, False, problem, operands)
    return jax.jit(both_passes(backend, problem, names))(operands, dy)


def with_kernels(problem, names, operands, dy):
    return in_each_variant(both_passes(cpu.BACKEND, problem, names), operands, dy)


def in_float64(problem, operands, dy):
    """A norm of x + input_bias, with its gradients from the textbook's formulas."""
    x = operands.x + operands.input_bias.astype(operands.x.dtype)
    x, dy = x.astype(np.float64), dy.astype(np.float64)

    def mean(values):
        return values.mean(problem.axes, keepdims=True)

    def summed_like(parameter, values):
        return values.sum(tuple(np.flatnonzero(np.equal(parameter.shape, 1))), keepdims=True)

    if operands.moments is None:
        centered = x - mean(x)
        inv_std = (mean(centered**2) + EPSILON) ** -0.5
    else:
        centered = x - operands.moments.shift
        inv_std = (operands.moments.var.astype(np.float64) + EPSILON) ** -0.5
    whitened = centered * inv_std
    y = whitened * operands.scale + operands.bias
    if problem.activation == "jax_relu":
        y, dy = np.maximum(y, 0), dy * (y > 0)
    elif problem.activation == "silu":
        sigmoid = 1 / (1 + np.exp(-y))
        y, dy = y * sigmoid, dy * sigmoid * (1 + y * (1 - sigmoid))
    g = dy * operands.scale
    if operands.moments is None:
        g = g - mean(g) - whitened * mean(g * whitened)
    return {
        "y": y,
        "x": g * inv_std,
        "scale": summed_like(operands.scale, dy * whitened),
        "bias": summed_like(operands.bias, dy),
        "input_bias": summed_like(operands.input_bias, g * inv_std),
    }


ALL = ("x", "scale", "bias", "input_bias")


@pytest.mark.parametrize(
    ("pattern", "shape", "dtype", "activation", "names", "special"),
    [
        ("kR", (301, 67), np.float32, "jax_relu", ALL, None),
        ("kR", (301, 67), jnp.bfloat16, None, ALL, None),
        ("kR", (40, 5), np.float16, "silu", ALL, None),
        ("kR", (40, 70), np.float32, None, ("input_bias",), None),
        ("kRk", (3, 20, 50), jnp.bfloat16, "jax_relu", ALL, None),
        ("rK", (300, 37), np.float32, "jax_relu", ALL, None),
        ("rK", (300, 3), jnp.bfloat16, None, ALL, "constant moments"),
        ("krKR", (3, 50, 8, 5), np.float32, "silu", ALL, "a bias for each sample"),
        ("krKR", (3, 50, 8, 5), jnp.bfloat16, "silu", ("scale", "input_bias"), None),
        ("kKRr", (3, 4, 5, 70), np.float32, None, ALL, None),
        ("RrK", (3, 40, 20), np.float32, None, ALL, None),
        ("RKr", (3, 20, 40), np.float32, None, ALL, None),
    ],
)
def test_input_bias(pattern, shape, dtype, activation, names, special):
    rng = np.random.default_rng(0)
    x, dy = rng.normal(size=(2, *shape)).astype(dtype)
    scale, bias = rng.normal(size=(2, *parameter_shape(pattern, shape))).astype(np.float32)
    varies = "K" + pattern[1:] if special == "a bias for each sample" else pattern
    input_bias = rng.normal(3, 1, parameter_shape(varies, shape)).astype(np.float32)
    problem = Norm(axes_of(pattern), np.dtype(dtype), activation=activation)
    epsilon = np.full((1,) * len(shape), EPSILON, np.float32)
    operands = Operands(x, scale, bias, epsilon, input_bias=input_bias)
    if special == "constant moments":
        ones = np.ones(set_shape(shape, problem.axes), np.float32)
        operands = operands._replace(moments=Moments(ones, 3 * ones, 0 * ones, 2 * ones))
    assert "input_bias" in norm.accepts(problem, operands)

    expected = in_float64(problem, operands, dy)
    for results in with_kernels(problem, names, operands, dy):
        assert results.keys() == {"y", *names}
        for name, found in results.items():
            assert_close(found, expected[name], found.dtype)
    if dtype == np.float32:  # in half precision, XLA rounds dx before it sums it
        for platform in ("cpu", "cuda"):
            for name, found in with_xla(problem, names, operands, dy, platform).items():
                assert_close(found, expected[name])


def test_an_input_bias_as_large_as_x_is_added_outside():
    x = np.zeros((30, 40), np.float32)
    operands = Operands(x, scale=x[:1], input_bias=x)
    assert "input_bias" not in norm.accepts(Norm((1,), x.dtype), operands)


def lines_with_faults(dtype):
    """Sets along the last axis: sound, NaN outside the mask, empty, overflowing, far from 0."""
    x, dy = np.random.default_rng(0).normal(size=(2, 5, 40))
    mask = np.ones(x.shape, bool)
    mask[1, 7] = mask[2] = False
    x[1, 7] = np.nan
    x[3] *= 1e30
    x[4] = 2.0**70 + 2.0**63 * np.sign(x[4]) * (np.arange(40) < 2)
    return x.astype(dtype), dy.astype(dtype), mask


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("axis", [0, 1])
def test_as_written_has_none_of_the_conventions(dtype, axis):
    x, dy, mask = lines_with_faults(dtype)
    wide = x.astype(np.float64)
    count = np.maximum(mask.sum(1, keepdims=True), 1)
    centered = wide - np.where(mask, wide, 0).sum(1, keepdims=True) / count
    var = np.where(mask, centered**2, 0).sum(1, keepdims=True) / count
    var[3] = np.inf
    y = centered / np.sqrt(var + EPSILON)
    assert np.isnan(y).sum() == 1
    if axis == 0:  # enough sets to fill vectors
        x, dy, mask, y = (np.tile(each.T, 4) for each in (x, dy, mask, y))

    problem = Norm((axis,), np.dtype(dtype), as_written=True)
    operands = Operands(x, epsilon=np.full((1, 1), EPSILON, np.float32), mask=mask)
    tolerance = max(2 * float(jnp.finfo(dtype).eps), 1e-5)
    dx = np.asarray(with_xla(problem, ["x"], operands, dy)["x"], np.float64)
    for results in with_kernels(problem, ["x"], operands, dy):
        for name, expected in {"y": y, "x": dx}.items():
            found = np.asarray(results[name], np.float64)
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=1e-5)


def test_as_written_keeps_an_overflow_infinite_where_parts_are_pooled():
    x = 1e30 * np.random.default_rng(0).normal(size=(3, 4, 20, 6)).astype(np.float32)
    scale = np.ones((3, 1, 20, 1), np.float32)
    operands = Operands(x, scale, epsilon=np.ones((1,) * 4, np.float32))
    problem = Norm((0, 1, 3), x.dtype, as_written=True)
    assert norm._plan(problem, operands).parts
    np.testing.assert_array_equal(jax.jit(norm.forward, static_argnums=0)(problem, operands).y, 0)


@pytest.mark.parametrize("width", [3, 40])  # for the general loops, and for relu's own
@pytest.mark.parametrize(("activation", "slope"), [("relu", np.nan), ("jax_relu", 0)])
def test_the_slope_of_each_relu_at_nan(activation, slope, width):
    x = np.random.default_rng(0).normal(size=(2, width)).astype(np.float32)
    bias = np.full((1, width), 10, np.float32)
    bias[0, :2] = np.nan, -10
    operands = Operands(x, bias=bias, epsilon=np.ones((1, 1), np.float32))
    arguments = (Norm((1,), x.dtype, activation=activation), ["bias"], operands, np.ones_like(x))
    for results in [with_xla(*arguments), *with_kernels(*arguments)]:
        assert np.isnan(results["y"][:, 0]).all()
        np.testing.assert_array_equal(results["bias"][0], [slope, 0] + [2] * (width - 2))
