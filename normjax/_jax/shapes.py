"""Helpers for models and inputs that may be only shapes, as those of `eval_shape` are."""

from typing import Any

import jax
import jax.numpy as jnp


def is_abstract(leaf: object) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


def traceable(leaf: Any) -> Any:
    """An array for what may be only its shape and dtype. Under a trace it takes no memory."""
    return jnp.zeros_like(leaf) if is_abstract(leaf) else leaf
