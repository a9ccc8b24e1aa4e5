"""How much error each dtype is allowed."""

import jax.numpy as jnp
from jax.typing import DTypeLike

EPSILON32 = 2.0**-23
EPSILON64 = 2.0**-52
# A check that could not have seen an error of this size is inconclusive, except in half precision.
RESOLUTION_NEEDED = 0.01
# A derivative fails if its rounding error is this many times plain autodiff's in the same dtype.
LOSS_OF_PRECISION = 16
# The rms relative error that a few roundings in bfloat16 stay below. One gives 0.0017.
A_FEW_ROUNDINGS = 0.0075


def epsilon_of(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def floor(epsilon: float) -> float:
    """The relative error that passes without a second look."""
    if epsilon > EPSILON32:  # sums run wider than half precision, so few roundings add up
        return 2 * epsilon
    if epsilon > EPSILON64:
        return 32 * epsilon
    return 1e-11


def underflow(dtype: DTypeLike) -> float:
    """The absolute error that results near 0 may have."""
    info = jnp.finfo(dtype)
    # XLA flushes subnormal results to 0, but for float16's, which are normal as float32.
    is_flushed = info.minexp < -100
    return 4 * float(info.tiny if is_flushed else info.smallest_subnormal)
