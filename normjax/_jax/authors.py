"""Who wrote an equation: a library, or JAX's own backward pass."""

import os
from collections.abc import Sequence

from normjax._jax.programs import Equation


def is_backward(trail: Sequence[Equation]) -> bool:
    """Whether it belongs to a backward pass, which includes what `jax.checkpoint` runs again."""
    names = (each for equation in trail for each in equation.source_info.name_stack.stack)
    return any(type(each).__name__ == "Transform" and each.name == "transpose" for each in names)


def passes_through(trail: Sequence[Equation], *folders: str) -> bool:
    """Whether code in this folder, such as `flax/linen`, was running when it was traced."""
    path = os.sep.join(("", *folders, ""))
    # JAX traces its own jitted functions once, so their frames tell of their first caller.
    frames = getattr(trail[0].source_info.traceback, "frames", ())
    return any(path in frame.file_name for frame in frames)
