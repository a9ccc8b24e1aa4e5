"""Keeps 64-bit arrays 64-bit outside the `jax.enable_x64()` block that made them."""

import contextlib
from collections.abc import Iterable
from contextlib import AbstractContextManager

import jax
import numpy as np

_WIDE = (np.float64, np.complex128, np.int64, np.uint64)


def enough_for(arrays: Iterable[object]) -> AbstractContextManager[object]:
    """Turns x64 on if one of the arrays, or of their types, needs it.

    JAX differentiates and lowers a program after such a block has ended. What is traced then would
    be cut to 32 bits.
    """
    if not jax.enable_x64.value:
        for array in arrays:
            dtype = getattr(array, "dtype", None)
            if isinstance(dtype, np.dtype) and dtype in _WIDE:
                return jax.enable_x64(True)
    return contextlib.nullcontext()
