"""Fused kernels for NVIDIA GPUs, in Pallas' Mosaic GPU. Pallas is imported at their first use."""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from normjax._backends.gpu.tiling import Tuning
from normjax._backends.gpu.view import STREAMS, View, find_view
from normjax._backends.registry import Backend, Passes
from normjax._problem.operands import Cotangents, Gradients, Moments, Operands, Results, Wanted
from normjax._problem.problems import Norm

TUNING = Tuning()  # read as a program is lowered; the sweep in experiments/gpu replaces it

_OLDEST_JAX = (0, 11, 2)
_OLDEST_COMPUTE_CAPABILITY = 9.0
_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_MOST_ELEMENTS = 2**31 - 1  # the kernels index in 32 bits
_ACCEPTED = (
    *("center", "axis_names", "axis_index_groups", "returns_moments", "as_written"),
    *("epsilon", "moments", "residual", "scale", "bias", "activation"),
)


def unavailable() -> str | None:
    return unusable() or _absent()


def accepts(problem: Norm, operands: Operands) -> tuple[str, ...]:
    rounds = problem.rounding is not None and problem.rounding in _DTYPES
    # Elsewhere one sum serves both the scale's gradient and x's, which does not see the rounding.
    view = find_view(problem, operands) if rounds else None
    streams = [
        name
        for name in STREAMS
        if (array := getattr(operands, name)) is not None
        and array.shape == operands.x.shape
        and array.dtype in _DTYPES
    ]
    return (*_ACCEPTED, *streams, *["rounding"] * bool(view and view.rows_are_sets))


def decline(problem: Norm, operands: Operands) -> str | None:
    x = operands.x
    if x.dtype not in _DTYPES or problem.dtype not in _DTYPES:
        return (
            "it takes float32, bfloat16 and float16, "
            f"and x is {x.dtype} and the result {problem.dtype}"
        )
    if not all(isinstance(size, int) for size in x.shape):
        return f"it needs fixed sizes, and x has shape {x.shape}"
    if math.prod(x.shape) > _MOST_ELEMENTS:
        return f"it takes fewer than 2**31 elements, and x has {math.prod(x.shape)}"
    if find_view(problem, operands) is None:
        return "it needs the channels last, and here scale and bias vary along an earlier axis"
    return None


def forward(problem: Norm, operands: Operands) -> Results:
    kernels, view = _kernels(problem, operands, TUNING.widest_forward)
    return kernels.forward(problem, operands, view, TUNING)


def backward(
    problem: Norm,
    operands: Operands,
    saved: Moments | None,
    cotangents: Cotangents,
    wanted: Wanted,
) -> Gradients:
    kernels, view = _kernels(problem, operands, TUNING.widest_backward)
    return kernels.backward(problem, operands, saved, cotangents, wanted, view, TUNING)


def _kernels(problem: Norm, operands: Operands, widest: int) -> tuple[ModuleType, View]:
    from normjax._backends.gpu import resident, streamed

    view = find_view(problem, operands)
    assert view is not None
    alone = operands.moments is None and not problem.axis_names
    fits = alone and view.rows_are_sets and view.set_size <= widest
    return resident if fits else streamed, view


def unusable() -> str | None:
    """What rules out even lowering. Having no GPU does not: a program can be exported for one."""
    if jax.__version_info__ < _OLDEST_JAX:
        oldest = ".".join(map(str, _OLDEST_JAX))
        return f"it needs JAX {oldest} or later, and this is {jax.__version__}"
    for device in _cuda_devices():
        if float(device.compute_capability) < _OLDEST_COMPUTE_CAPABILITY:
            return (
                f"it needs compute capability {_OLDEST_COMPUTE_CAPABILITY} (Hopper) or later, "
                f"and the {device.device_kind} has {device.compute_capability}"
            )
    return None


def _cuda_devices() -> list[Any]:
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError:
        return []


def _absent() -> str | None:
    return None if _cuda_devices() else "JAX finds no NVIDIA GPU"


BACKEND = Backend(
    "gpu",
    platform="cuda",
    priority=None,  # opt-in until the kernels have passed on a device
    passes={"norm": Passes(forward, backward, accepts, decline)},
    unusable=unusable,
    absent=_absent,
    settings=lambda: TUNING,
)
