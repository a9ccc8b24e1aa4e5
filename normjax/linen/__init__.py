"""Norm layers that take the place of `flax.linen`'s, and tools for models that hold them."""

from normjax._tools.diagnosis.report import Diagnosis
from normjax._tools.folding.plan import FoldReport
from normjax.linen._bake import bake_weights
from normjax.linen._convert import convert
from normjax.linen._diagnose import diagnose
from normjax.linen._fold import fold_batch_norm, fold_report
from normjax.linen._norms import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from normjax.linen._renorm import BatchRenorm
from normjax.linen._restore import restore
from normjax.linen._running import RunningNorm
from normjax.linen._stateless import LocalResponseNorm, MeanStdNorm
from normjax.linen._training import accumulate, freeze, recalibrate, unfreeze
from normjax.linen._weights import SpectralNorm, WeightNorm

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
    "restore",
    "unfreeze",
]
