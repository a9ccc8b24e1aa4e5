"""Compares a rewritten function with the original."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np

import normjax

# Optimizing is most of a tiny program's cost.
quickly = {"compiler_options": {"xla_backend_optimization_level": 0}}


def normal(*shapes, dtype=np.float64, seed=0):
    random = np.random.default_rng(seed)
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


def rewrite(function):
    """`normjax.rewrite`, which may find nothing."""

    def quiet(*args):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "rewrite found no norm")
            return normjax.rewrite(function)(*args)

    return quiet


def with_gradients(function):
    def both(*args):
        results, pull_back = jax.vjp(function, *args)
        return results, pull_back(jax.tree.map(_cotangent, results))

    return both


def _cotangent(result):
    return np.cos(np.arange(result.size)).reshape(result.shape).astype(result.dtype)


def assert_close(actual, expected, tolerance):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = (np.asarray(each, np.float64) for each in (ours, theirs))
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, 0, tolerance * max(1, np.abs(theirs).max()))


def check(function, *args):
    """The report, once values and gradients are the original's, in the first argument's dtype."""
    wide = jax.tree.leaves(args)[0].dtype == np.float64
    with jax.enable_x64(wide):

        def both(*args):
            return [with_gradients(each)(*args) for each in (rewrite(function), function)]

        assert_close(*jax.jit(both, **quickly)(*args), 1e-10 if wide else 3e-5)
        return normjax.find_norms(function, *args)


def mean(x, axes=-1):
    return jnp.mean(x, axes, keepdims=True)


def rms(x, axes=-1):
    return x * jax.lax.rsqrt(mean(x * x, axes) + 1e-3)


def layer(x, axes=-1):
    return (x - mean(x, axes)) * jax.lax.rsqrt(mean(x * x, axes) - mean(x, axes) ** 2 + 1e-3)


def assert_rule(actual, expected, tolerance, nan_stays=True):
    """What is finite is the same to rounding, and what is not stays so."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ours, theirs = (np.asarray(each, np.float64) for each in (ours, theirs))
        finite = np.isfinite(theirs)
        if nan_stays:
            np.testing.assert_array_equal(np.isfinite(ours), finite)
        largest = np.abs(theirs[finite]).max(initial=1)
        np.testing.assert_allclose(ours[finite], theirs[finite], 0, tolerance * largest)
