"""Norm layers that take the place of `flax.nnx`'s, and tools for models that hold them."""

from normjax._tools.diagnosis.report import Diagnosis
from normjax.nnx._bake import bake_weights
from normjax.nnx._batch_norm import BatchNorm
from normjax.nnx._convert import convert
from normjax.nnx._diagnose import diagnose
from normjax.nnx._fold import FoldReport, fold_batch_norm, fold_report
from normjax.nnx._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from normjax.nnx._renorm import BatchRenorm
from normjax.nnx._running import RunningNorm
from normjax.nnx._stateless import LocalResponseNorm, MeanStdNorm
from normjax.nnx._training import accumulate, freeze, recalibrate, unfreeze
from normjax.nnx._weights import SpectralNorm, WeightNorm

__all__ = [
    "BatchNorm",
    "BatchRenorm",
    "Diagnosis",
    "FoldReport",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "LocalResponseNorm",
    "MeanStdNorm",
    "RMSNorm",
    "RunningNorm",
    "SpectralNorm",
    "WeightNorm",
    "accumulate",
    "bake_weights",
    "convert",
    "diagnose",
    "fold_batch_norm",
    "fold_report",
    "freeze",
    "recalibrate",
    "unfreeze",
]
