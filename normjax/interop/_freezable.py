"""A batch norm's settings, in a dict that has `frozen` and a pytree that does not.

Orbax restores only into a target with the very leaves that were saved, and users pass the settings
of a fresh model as that target. Checkpoints of format 1 have no leaf for `frozen`. So that both
formats restore into the same target, the pytree holds `frozen` as the sign of `epsilon`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import serialization
from jax.tree_util import DictKey


class FreezableSettings(dict[str, Any]):
    """Pickles name this class."""


def unpacked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A layer's settings, with `frozen` read back from the sign of `epsilon`."""
    epsilon = settings.get("epsilon")
    # JAX also rebuilds trees around shapes and other stand-ins.
    is_array = isinstance(epsilon, np.ndarray | jax.Array) and np.ndim(epsilon) == 0
    is_known = not isinstance(epsilon, jax.core.Tracer)
    is_number = isinstance(epsilon, float | np.floating) or (is_array and is_known)
    if is_number and math.copysign(1, epsilon) < 0:  # type: ignore[arg-type]
        return {**settings, "epsilon": -epsilon, "frozen": True}  # type: ignore[operator]
    return dict(settings)


def _flatten(settings: FreezableSettings) -> tuple[list[tuple[DictKey, Any]], tuple[str, ...]]:
    packed = dict(settings)
    if packed.pop("frozen", False):
        packed["epsilon"] = -packed["epsilon"]
    names = tuple(sorted(packed))
    return [(DictKey(name), packed[name]) for name in names], names


def _unflatten(names: tuple[str, ...], values: Sequence[Any]) -> FreezableSettings:
    return FreezableSettings(unpacked(dict(zip(names, values, strict=True))))


jax.tree_util.register_pytree_with_keys(FreezableSettings, _flatten, _unflatten)  # type: ignore
serialization.register_serialization_state(
    FreezableSettings, dict, lambda _, saved: FreezableSettings(saved)
)
