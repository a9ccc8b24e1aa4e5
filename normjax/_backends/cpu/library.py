"""Loads the kernel library, registers it with XLA, and calls it."""

import ctypes
import functools
import importlib
import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normjax._jax import interfaces, varying
from normjax._jax.interfaces import private

_TARGETS = ("forward", "backward", "response_forward", "response_backward")

ArrayType = tuple[tuple[int, ...], np.dtype]  # a shape and a dtype


class _Loaded(NamedTuple):
    library: Any = None
    failure: str | None = None


def _find(name: str) -> Path | None:
    # An editable install keeps built files in a second folder of the same package.
    package = importlib.import_module(__package__)
    for folder in package.__path__:
        path = Path(folder, name)
        if path.exists():
            return path
    return None


@functools.cache
def _load() -> _Loaded:
    if interfaces.FAILURE:
        return _Loaded(failure=interfaces.FAILURE)
    path = _find("libnormjax_cpu.so")
    if path is None:
        note = _find("not_built.txt")
        cause = note.read_text() if note else "normjax is running from a source tree"
        return _Loaded(failure=f"the kernel library was not built: {cause}")
    try:
        library = ctypes.CDLL(str(path))
        library.normjax_cpu_variant.restype = ctypes.c_char_p
        library.normjax_cpu_select(library.normjax_cpu_variant(0))
        for name in (f"normjax_cpu_{target}" for target in _TARGETS):
            # jax.ffi would queue it until JAX starts, and there a refusal would stop JAX itself.
            handler = jax.ffi.pycapsule(getattr(library, name))
            private.register_custom_call_target(name, handler, "cpu", api_version=1)
    except (OSError, AttributeError, RuntimeError, TypeError) as error:
        failure = f"the kernel library failed to load: {error}"
        warnings.warn(
            f"normjax will run on XLA alone, because {failure}. Reinstall normjax to rebuild it.",
            RuntimeWarning,
            stacklevel=1,
        )
        return _Loaded(failure=failure)
    return _Loaded(library)


def unavailable() -> str | None:
    return _load().failure


def instruction_sets() -> list[str]:
    """The kernel variants that this machine can run, best first."""
    library = _load().library
    if library is None:
        return []
    names = map(library.normjax_cpu_variant, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def select(instruction_set: str) -> None:
    """Runs another variant from now on, compiled programs included. For tests."""
    _load().library.normjax_cpu_select(instruction_set.encode())


def decline(x: jax.Array) -> str | None:
    complex_input = jnp.issubdtype(x.dtype, jnp.complexfloating)
    return f"it has no complex arithmetic, and x is {x.dtype}" if complex_input else None


def operation_count(source: jax.Array, each: int) -> list[jax.Array]:
    """A last operand for a kernel that does `each` operations on each element of `source`.

    XLA counts -1 operations for a kernel, and has no way to be told better. It counts this whole
    product, but computes and stores only the one element that is used. The index comes from the
    data, so that it neither folds the product nor shares it between layers.
    """
    if not isinstance(source.size, int):
        return []
    shape = (each, source.size)
    product = lax.broadcasted_iota(np.uint8, shape, 0) * lax.broadcasted_iota(np.uint8, shape, 1)
    first = lax.slice(source, (0,) * source.ndim, (1,) * source.ndim).reshape(())
    index = lax.convert_element_type(first, np.uint8)
    return [lax.dynamic_slice(product, (index, index), (1, 1))]


def call(
    target: str, arrays: Sequence[jax.Array], results: Sequence[ArrayType], **attributes: Any
) -> Sequence[jax.Array]:
    """Calls a kernel."""
    arrays = varying.alike(arrays)
    extra = varying.options_like(arrays[0])
    types = [jax.ShapeDtypeStruct(shape, dtype, **extra) for shape, dtype in results]
    return jax.ffi.ffi_call(f"normjax_cpu_{target}", types)(*arrays, **attributes)
