"""The switch that keeps normjax's primitives out of traced programs."""

import os
from contextlib import AbstractContextManager

import jax

from normjax._jax import interfaces

_SETTING = os.environ.get("NORMJAX_PLAIN", "")
if _SETTING not in ("", "0", "1"):
    raise ValueError(f"NORMJAX_PLAIN must be 1, 0 or unset, got {_SETTING!r}.")

# Part of the key of each of JAX's caches, so that the two modes never share a trace.
_plain = jax.make_user_context(_SETTING == "1")


def plain() -> AbstractContextManager[None]:
    """Returns a context in which norms trace to JAX's own primitives only, as accurately as ever.

    Use it around any tool that reads JAX programs and does not know normjax, such as an exporter.
    `NORMJAX_PLAIN=1` in the environment does the same for the whole process. No kernel runs, and
    the backward pass keeps what autodiff keeps.

    Example:
        >>> import jax, normjax
        >>> with normjax.plain():
        ...     program = jax.make_jaxpr(normjax.rms_norm)(jax.numpy.ones(3))
        >>> "normjax_forward" in str(program)
        False
    """
    return _plain(True)


def is_plain() -> bool:
    return _plain.value or interfaces.FAILURE is not None
