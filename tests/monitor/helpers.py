import jax
import jax.numpy as jnp
import numpy as np


def normal(shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype)


def rms_norm(x, weight=1.0):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * weight


def sizes(array):
    """The largest magnitude and the root mean square, in float64."""
    magnitudes = np.abs(np.asarray(array).astype(np.complex128))
    return magnitudes.max(), np.sqrt(np.mean(magnitudes**2))


def assert_reads(reading, index=(), rtol=2e-5, **arrays):
    """`arrays` holds what should have been measured, as `input`, `output` and `gradient`."""
    for kind, array in arrays.items():
        read = [getattr(reading, f"{kind}_{size}")[index] for size in ("max", "rms")]
        np.testing.assert_allclose(read, sizes(array), rtol=rtol, err_msg=kind)


def only(readings):
    (reading,) = readings.values()
    return reading


def assert_trees_close(actual, expected, rtol=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol * float(np.max(np.abs(b))))
