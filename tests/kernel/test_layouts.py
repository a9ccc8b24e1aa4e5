"""Every way the kernel packs and cuts up an array, in every variant, against float64 NumPy."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from normjax._backends.cpu import layout, norm, response
from normjax._problem.operands import Cotangents, Operands
from normjax._problem.problems import Norm, Response
from tests.kernel.helpers import (
    assert_close,
    axes_of,
    in_each_variant,
    needs_kernel,
    parameter_shape,
)

pytestmark = needs_kernel

# Each letter is an axis: r is reduced, k is kept, and a capital has parameters along it.
NORMS = [
    ("kR", (1031, 67)),  # many tasks, each with its own parameter sums
    ("kR", (3, 70001)),  # long rows, in pieces
    ("kR", (300, 3)),  # rows shorter than a vector
    ("KkR", (3, 700, 40)),  # parameters for each sample
    ("kRk", (3, 70, 1100)),  # layer norm, channels first
    ("Rk", (2100, 37)),
    ("krR", (5, 90, 33)),
    ("rK", (9001, 19)),  # batch norm, in pieces
    ("rK", (9000, 3)),  # few channels: several rows to a line
    ("rK", (70, 1100)),  # several units
    ("rKr", (9, 70, 49)),
    ("rKr", (2, 3, 20011)),
    ("rKr", (50, 40, 4)),  # planes shorter than a vector
    ("KrK", (3, 100, 20)),
    ("krK", (37, 50, 24)),  # instance norm
    ("kKr", (37, 24, 50)),
    ("krKR", (3, 1500, 4, 6)),  # group norm
    ("krKR", (2, 9, 40, 33)),
    ("krRK", (3, 700, 6, 4)),  # strided
    ("kKRr", (3, 5, 7, 900)),
    ("kRKr", (3, 7, 5, 130)),
    ("kKR", (3000, 4, 5)),
    ("kRrK", (2, 3, 5, 7)),
    ("rkRkr", (3, 4, 5, 6, 7)),  # needs a transpose
]


def norm_in_float64(x, scale, bias, mask, dy, axes):
    def total(values, over=axes):
        return values.sum(over, keepdims=True)

    x, dy, mask = x.astype(np.float64), dy.astype(np.float64), np.broadcast_to(mask, x.shape)
    count = np.maximum(total(mask), 1)
    centered = x - total(x * mask) / count
    inv_std = (np.where(total(mask) > 0, total(centered**2 * mask) / count, 1) + 1e-2) ** -0.5
    whitened, g = centered * inv_std, dy * scale
    dx = inv_std * (g - mask * (total(g) + whitened * total(g * whitened)) / count)
    shared = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    return whitened * scale + bias, dx, total(dy * whitened, shared), total(dy, shared)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("case", range(len(NORMS)), ids=[f"{p}{s}" for p, s in NORMS])
def test_norm(case, masked):
    pattern, shape = NORMS[case]
    rng = np.random.default_rng([case, masked])
    dtype = (np.float32, jnp.bfloat16, np.float32, np.float16)[(case + masked) % 4]
    axes = axes_of(pattern)
    x = (
        rng.normal(size=shape) + 9 * rng.integers(2, size=shape[:1] + (1,) * (len(shape) - 1))
    ).astype(dtype)
    dy = rng.normal(size=shape).astype(dtype)
    scale, bias = rng.normal(size=(2, *parameter_shape(pattern, shape))).astype(np.float32)
    mask = rng.random([n if rng.random() < 0.6 else 1 for n in shape]) < 0.8 if masked else None
    problem = Norm(axes, np.dtype(dtype), returns_moments=True)

    def both_passes(operands, dy):
        y, _, moments = norm.forward(problem, operands)
        saved = moments if case % 2 else None
        names = ("x", "scale", "bias")
        found = norm.backward(problem, operands, saved, Cotangents(dy), frozenset(names))
        return y, *map(found.get, names)

    operands = Operands(x, scale, bias, np.full((1,) * len(shape), 1e-2, np.float32), mask)
    expected = norm_in_float64(x, scale, bias, True if mask is None else mask, dy, axes)
    for results in in_each_variant(both_passes, operands, dy):
        for found, right in zip(results, expected, strict=True):
            assert_close(found, right, found.dtype)


def test_only_the_last_pattern_is_transposed():
    for index, (pattern, shape) in enumerate(NORMS):
        planned = layout.plan(shape, axes_of(pattern), parameter_shape(pattern, shape))
        assert planned.transposes == (index == len(NORMS) - 1)


def window_sum(values, axes, before, after):
    padding = [(before, after) if axis in axes else (0, 0) for axis in range(values.ndim)]
    padded, total = np.pad(values, padding), 0
    for starts in itertools.product(range(before + after + 1), repeat=len(axes)):
        index = [slice(None)] * values.ndim
        for axis, start in zip(axes, starts, strict=True):
            index[axis] = slice(start, start + values.shape[axis])
        total = total + padded[tuple(index)]
    return total


@pytest.mark.parametrize(
    ("shape", "axes", "before", "after", "beta"),
    [
        ((301, 37), (1,), 2, 2, 0.75),
        ((2, 9001), (1,), 1, 2, 0.5),  # tiles along the window
        ((2, 45, 333), (1,), 2, 1, 1.0),  # tiles along inner
        ((2, 27, 27, 70), (1, 2), 2, 2, 0.6),
        ((1, 150, 700), (1, 2), 1, 2, 0.75),  # tiles along both windows
        ((5, 3, 2), (1, 2), 4, 4, 2.0),  # a window larger than the array
        ((4, 1, 9), (1, 2), 1, 1, 0.75),
        ((4, 9, 1), (1, 2), 0, 1, 0.75),
        ((6, 3, 7), (0, 2), 1, 1, 0.75),  # needs a transpose
    ],
)
def test_response(shape, axes, before, after, beta):
    x, dy = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    problem = Response(axes, x.dtype, before, after, 0.3, beta, 0.7)

    def both_passes(x, dy):
        return response.run(problem, x), response.run(problem, x, dy)

    wide = x.astype(np.float64)
    base = 0.7 + 0.3 * window_sum(wide**2, axes, before, after)
    spread = window_sum(dy * wide * base ** (-beta - 1), axes, after, before)
    for y, dx in in_each_variant(both_passes, x, dy):
        assert_close(y, wide * base**-beta)
        assert_close(dx, dy * base**-beta - 0.6 * beta * wide * spread)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_every_half_value_converts_and_rounds_as_numpy_does(dtype):
    x = np.arange(65536, dtype=np.uint16).view(dtype).reshape(-1, 64)
    residual = np.random.default_rng(0).permutation(x.ravel()).reshape(x.shape)
    operands = Operands(x, epsilon=np.ones((1, 1), np.float32), residual=residual)
    with np.errstate(all="ignore"):
        a, b = x.astype(np.float32), residual.astype(np.float32)
        expected = (a + b).astype(dtype).astype(np.float32)
    flushed = (np.abs(np.stack([a, b, expected])) < np.finfo(np.float32).tiny).any(0)
    for results in in_each_variant(lambda o: norm.forward(Norm((1,), x.dtype), o), operands):
        total = np.asarray(results.total).astype(np.float32)
        np.testing.assert_array_equal(total[~flushed], expected[~flushed])
