"""Notices norm weights that may be offsets from 1, as Gemma's are, and not multipliers.

Values alone cannot settle it, so the warning asks, and says how to find out.
"""

import re

import numpy as np

from normjax._ops.arguments import warn
from normjax._tools.view.paths import listing
from normjax.interop._state_dict import Tensors


def warn_of_offsets(keys: dict[str, bool], tensors: Tensors) -> None:
    """`keys` has the weights that were read as multipliers, and if their layer is zero-centered."""
    centered = [key for key, is_centered in keys.items() if is_centered]
    # Here the user's own layer suggests offsets, so that small values are reason enough to ask.
    doubtful = [key for key in centered if np.median(_values(key, tensors)) < 0.5]
    if doubtful:
        _ask(f"{listing(doubtful, 3)} lie near 0, and go into layers that are zero-centered")
        return

    near_zero = [key for key in keys if _straddles_zero(_values(key, tensors))]
    if not near_zero:
        return
    # One such tensor shows nothing: SmolLM2, a plain Llama, has one among its 61. So the same
    # norms in the checkpoint's other blocks have a say too, even if they are not being loaded.
    roles = {_role(key) for key in keys}
    alike = [key for key in tensors.keys if _role(key) in roles]
    votes = [_straddles_zero(_values(key, tensors)) for key in alike]
    if np.mean(votes) > 0.5:
        _ask(f"{listing(near_zero, 3)} lie near 0, on both sides of it")


def _values(key: str, tensors: Tensors) -> np.ndarray:
    return tensors.read(key).real.astype(np.float64)


def _straddles_zero(weight: np.ndarray) -> bool:
    # Small multipliers are common, as in T5 and Llama, but nearly all of those are positive.
    return bool(np.abs(weight).mean() < 0.25 and (weight <= 0).mean() >= 0.25)


def _role(key: str) -> str:
    return re.sub(r"\d+", "#", key)


def _ask(observation: str) -> None:
    warn(
        f"The values of {observation}. They were read as multipliers, and the values cannot show "
        "whether that is right. The PyTorch norm's `forward` does: if it multiplies by `weight`, "
        "as most do, pass `zero_centered=False`. Only if it multiplies by `1 + weight`, as Gemma's "
        "does, pass `zero_centered=True`. The wrong choice ruins the model's outputs, so compare "
        "them with PyTorch's.",
        UserWarning,
    )
