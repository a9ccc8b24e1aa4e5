"""Accurate, fast normalization for JAX. Flax layers are in `normjax.nnx` and `normjax.linen`."""

import importlib as _importlib
import typing as _typing

from normjax._core.plain import plain
from normjax._monitor.api import monitor, monitor_grad
from normjax._monitor.fields import Reading
from normjax._monitor.readings import Readings
from normjax._ops.batch import MovingStats, batch_norm
from normjax._ops.fold import fold_batch_norm
from normjax._ops.group import group_norm, instance_norm
from normjax._ops.layer import (
    add_layer_norm,
    add_rms_norm,
    l2_norm,
    layer_norm,
    mean_std_norm,
    rms_norm,
)
from normjax._ops.response import local_response_norm
from normjax._ops.stage_spec import NormSpec, NormType
from normjax._ops.stages import (
    Statistics,
    norm_gradients,
    norm_param_gradients,
    norm_param_update,
    norm_statistics,
    normalize,
)
from normjax._ops.standardize import SingleValueWarning
from normjax._problem.problems import Activation
from normjax._rewrite.api import find_norms, rewrite

__all__ = [
    "Activation",
    "MovingStats",
    "NormSpec",
    "NormType",
    "Reading",
    "Readings",
    "SingleValueWarning",
    "Statistics",
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "find_norms",
    "fold_batch_norm",
    "group_norm",
    "instance_norm",
    "l2_norm",
    "layer_norm",
    "local_response_norm",
    "mean_std_norm",
    "monitor",
    "monitor_grad",
    "norm_gradients",
    "norm_param_gradients",
    "norm_param_update",
    "norm_statistics",
    "normalize",
    "plain",
    "rewrite",
    "rms_norm",
]


def __getattr__(name: str) -> _typing.Any:
    if name == "__version__":
        return _importlib.import_module("importlib.metadata").version(__name__)
    # On first use, so that `import normjax` does not import Flax or optax.
    if name in ("interop", "linen", "nnx", "optim", "studies", "verify"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
