"""Fused kernels for NVIDIA GPUs, in Pallas' Mosaic GPU. Pallas is imported at their first use."""

import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from normjax._backends.gpu.matrices import STREAMS, Matrices, as_matrices
from normjax._backends.gpu.tiling import Tuning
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


def accepts(problem: Norm, operands: Operands) -> list[str]:
    accepted = list(_ACCEPTED)
    for name in STREAMS:
        array = getattr(operands, name)
        if array is not None and array.shape == operands.x.shape and array.dtype in _DTYPES:
            accepted.append(name)
    if problem.rounding is not None and problem.rounding in _DTYPES:
        matrices = as_matrices(problem, operands)
        # Elsewhere one sum serves both the scale's gradient and x's, which ignores the rounding.
        if matrices is not None and matrices.rows_are_sets:
            accepted.append("rounding")
    return accepted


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
    if as_matrices(problem, operands) is None:
        return "it needs the channels last, and here scale and bias vary along an earlier axis"
    return None


def forward(problem: Norm, operands: Operands) -> Results:
    kernels, matrices = _kernels(problem, operands, TUNING.widest_forward)
    return kernels.forward(problem, operands, matrices, TUNING)


def backward(
    problem: Norm,
    operands: Operands,
    saved: Moments | None,
    cotangents: Cotangents,
    wanted: Wanted,
) -> Gradients:
    kernels, matrices = _kernels(problem, operands, TUNING.widest_backward)
    return kernels.backward(problem, operands, saved, cotangents, wanted, matrices, TUNING)


def _kernels(problem: Norm, operands: Operands, widest: int) -> tuple[ModuleType, Matrices]:
    from normjax._backends.gpu import resident, streamed

    matrices = as_matrices(problem, operands)
    assert matrices is not None
    alone = operands.moments is None and not problem.axis_names
    fits = alone and matrices.rows_are_sets and matrices.set_size <= widest
    return resident if fits else streamed, matrices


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
