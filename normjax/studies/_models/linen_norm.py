"""The Linen layer that a config's `norm` names."""

import jax
from flax import linen as nn
from flax import nnx

import normjax.linen
from normjax.studies._models.norms import WRAPPERS, NormKeys


class TrialNorm(nn.Module):
    """The trial's norm, alone or together with the `layer` before it.

    Linen's norms each take their mode in another way, and a model must not need to know which norm
    it has. So this one is in training mode whenever `batch_stats` may change, unless it is told.
    """

    norm: str
    keys: NormKeys
    layer: nn.Module | None = None
    use_running_average: bool | None = None

    @nn.compact
    def __call__(self, x: jax.Array, use_running_average: bool | None = None) -> jax.Array:
        inference = use_running_average
        if inference is None:
            inference = self.use_running_average
        if inference is None:
            inference = not self.is_mutable_collection("batch_stats")

        keys = self.keys
        library = nn if keys.library is nnx else normjax.linen
        if self.norm in WRAPPERS and self.layer is not None and self.is_initializing():
            self.layer(x)  # Inside a wrapper, the layer would draw other initial weights.
        if self.norm == "weight":
            return library.WeightNorm(self.layer)(x)
        if self.norm == "spectral":
            return library.SpectralNorm(self.layer)(x, update_stats=not inference)
        if self.layer is not None:
            x = self.layer(x)
        match self.norm:
            case "batch":
                return library.BatchNorm(inference, **keys.for_batch_norm)(x)
            case "batch-renorm":
                return library.BatchRenorm(inference, **keys.for_batch_renorm)(x)
            case "running":
                return library.RunningNorm(inference)(x)
            case "layer":
                return library.LayerNorm()(x)
            case "rms":
                return library.RMSNorm()(x)
            case "group":
                return library.GroupNorm(keys.groups)(x)
            case "instance":
                return library.InstanceNorm()(x)
            case "mean-std":
                return library.MeanStdNorm()(x)
            case "local-response":
                return library.LocalResponseNorm()(x)
        assert self.norm == "none"
        return x
