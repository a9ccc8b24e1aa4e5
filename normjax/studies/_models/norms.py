"""The NNX layers that a config's `norm` names."""

import dataclasses
from collections.abc import Callable
from types import ModuleType

import jax
from flax import nnx

import normjax.nnx

Layer = Callable[[jax.Array], jax.Array]  # and an `nnx.Module`, which has no `__call__` of its own

# These wrap the layer before them, in place of following it.
WRAPPERS = ("weight", "spectral")


@dataclasses.dataclass(frozen=True)
class NormKeys:
    """The keys of `[model]` that the norms take."""

    library: ModuleType = normjax.nnx  # or `flax.nnx`
    groups: int = 4
    momentum: float = 0.9
    debias: bool = False
    r_max: float = 3.0
    d_max: float = 5.0
    renorm_warmup_steps: int = 0

    @property
    def for_batch_norm(self) -> dict[str, float]:
        if self.debias:  # Flax's layer has no such argument.
            return {"momentum": self.momentum, "debias": True}
        return {"momentum": self.momentum}

    @property
    def for_batch_renorm(self) -> dict[str, float]:
        own = {"r_max": self.r_max, "d_max": self.d_max, "warmup_steps": self.renorm_warmup_steps}
        return self.for_batch_norm | own


def make_norm(name: str, features: int, keys: NormKeys, rngs: nnx.Rngs) -> Layer | None:
    """The layer over the last axis, or None for "none"."""
    library = keys.library
    match name:
        case "none":
            return None
        case "batch":
            return library.BatchNorm(features, **keys.for_batch_norm, rngs=rngs)
        case "batch-renorm":
            return library.BatchRenorm(features, **keys.for_batch_renorm, rngs=rngs)
        case "running":
            return library.RunningNorm(features)
        case "layer":
            return library.LayerNorm(features, rngs=rngs)
        case "rms":
            return library.RMSNorm(features, rngs=rngs)
        case "group":
            return library.GroupNorm(features, num_groups=keys.groups, rngs=rngs)
        case "instance":
            return library.InstanceNorm(features, rngs=rngs)
        case "mean-std":
            return library.MeanStdNorm()
        case "local-response":
            return library.LocalResponseNorm()
    raise KeyError(f'There is no norm named {name!r}. Try "batch", "layer", "rms" or "group".')


def with_norm(
    name: str, linear: nnx.Linear | nnx.Conv, keys: NormKeys, rngs: nnx.Rngs
) -> tuple[Layer, Layer | None]:
    """The layer, wrapped if the norm is of its weights, and the norm that follows it, if any."""
    if name == "weight":
        return keys.library.WeightNorm(linear, rngs=rngs), None
    if name == "spectral":
        return keys.library.SpectralNorm(linear, rngs=rngs), None
    return linear, make_norm(name, linear.out_features, keys, rngs)
