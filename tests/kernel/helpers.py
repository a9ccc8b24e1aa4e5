import jax
import jax.numpy as jnp
import numpy as np
import pytest

from normjax._backends import cpu
from normjax._backends.cpu import library

needs_kernel = pytest.mark.skipif(bool(cpu.unavailable()), reason="needs the kernel library")


def in_each_variant(function, *args):
    """The function's results under each instruction set that this machine can run."""
    compiled = jax.jit(function)
    results = []
    try:
        for name in library.instruction_sets():
            library.select(name)
            results.append(jax.block_until_ready(compiled(*args)))
    finally:
        library.select(library.instruction_sets()[0])
    return results


def assert_close(found, expected, dtype=np.float32):
    rounding = 0 if dtype == np.float32 else float(jnp.finfo(dtype).eps)
    size = np.sqrt(np.mean(expected**2))
    found = np.asarray(found, np.float64)
    np.testing.assert_allclose(found, expected, rtol=1e-5 + rounding, atol=1e-5 * max(size, 1))


def axes_of(pattern):
    """In a pattern, r is a reduced axis, k a kept one, and a capital has parameters along it."""
    return tuple(axis for axis, letter in enumerate(pattern) if letter in "rR")


def parameter_shape(pattern, shape):
    return tuple(n if letter.isupper() else 1 for letter, n in zip(pattern, shape, strict=True))
