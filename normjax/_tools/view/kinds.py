"""What each kind of layer is to the tools. A new layer is declared here, once for both frameworks.

No field has a default, so a kind has an answer for every tool.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Literal

from normjax._layers.running import RunningStats


@dataclasses.dataclass(frozen=True, eq=False)
class TorchLayer:
    """The PyTorch layer that computes the same."""

    name: str  # less its `1d` or `2d`
    tensors: Mapping[str, str]  # its name for each of Flax's variables
    arguments: tuple[str, ...] = ()  # of a norm's constructor, besides `eps`


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Kind:
    """One kind of layer.

    Attributes:
        classes: The names of its classes in NNX and Linen, normjax's or Flax's.
        role: A "norm" normalizes its input, and a "wrapper" the weights of another layer. Weight
            decay spares the parameters of both. A "weights" layer is one that tools must look into.
        parameters: The names of the trained variables that it may have.
        statistics: The names of the other variables that it always has.
        settings: The attributes that tools change, and that `norm_settings` therefore keeps.
            `freeze` holds the layers that have "frozen" among them.
        pools: Whether `accumulate` and `recalibrate` pool the moments of its batches.
        folding: Whether it "folds" into the layer before it, "absorbs" one that does, "stays" as
            it is, or is what is left once one has "folded".
        torch: With None, its variables are loaded and exported as they are, under their own paths.
    """

    classes: tuple[str, ...]
    role: Literal["norm", "wrapper", "weights"]
    parameters: tuple[str, ...]
    statistics: tuple[str, ...]
    settings: tuple[str, ...]
    pools: bool
    folding: Literal["folds", "absorbs", "stays", "folded"]
    torch: TorchLayer | None

    @property
    def name(self) -> str:
        return self.classes[0]

    @property
    def variables(self) -> tuple[str, ...]:
        return self.parameters + self.statistics

    @property
    def freezes(self) -> bool:
        return "frozen" in self.settings

    def __repr__(self) -> str:
        return f"<kind {self.name}>"


# Every norm lists all four, so that a tensor with no place in the layer is noticed.
_NORM_TENSORS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
_KERNEL_TENSORS = {"kernel": "weight", "bias": "bias"}
_TRACKING = ("num_features", "momentum", "affine", "bias", "track_running_stats")

BATCH_NORM = Kind(
    classes=("BatchNorm", "BatchRenorm"),
    role="norm",
    parameters=("scale", "bias"),
    statistics=("mean", "var"),
    settings=("epsilon", "momentum", "unbiased_moving_var", "frozen"),
    pools=True,
    folding="folds",
    torch=TorchLayer("BatchNorm", _NORM_TENSORS, _TRACKING),
)
LAYER_NORM = Kind(
    classes=("LayerNorm",),
    role="norm",
    parameters=("scale", "bias"),
    statistics=(),
    settings=("epsilon",),
    pools=False,
    folding="stays",
    torch=TorchLayer(
        "LayerNorm", _NORM_TENSORS, ("normalized_shape", "elementwise_affine", "bias")
    ),
)
RMS_NORM = dataclasses.replace(
    LAYER_NORM,
    classes=("RMSNorm",),
    parameters=("scale",),
    torch=TorchLayer("RMSNorm", _NORM_TENSORS, ("normalized_shape", "elementwise_affine")),
)
GROUP_NORM = dataclasses.replace(
    LAYER_NORM,
    classes=("GroupNorm",),
    torch=TorchLayer("GroupNorm", _NORM_TENSORS, ("num_groups", "num_channels", "affine", "bias")),
)
INSTANCE_NORM = dataclasses.replace(
    LAYER_NORM,
    classes=("InstanceNorm",),
    torch=TorchLayer("InstanceNorm", _NORM_TENSORS, _TRACKING),
)
RUNNING_NORM = Kind(
    classes=("RunningNorm",),
    role="norm",
    parameters=(),
    statistics=RunningStats._fields,
    settings=("frozen",),
    pools=False,  # its statistics are already those of all that it has seen
    folding="stays",
    torch=None,
)
STATELESS_NORM = Kind(
    classes=("LocalResponseNorm", "MeanStdNorm"),
    role="norm",
    parameters=(),
    statistics=(),
    settings=(),
    pools=False,
    folding="stays",
    torch=None,
)
# What is left of an NNX batch norm once it is folded.
FOLDED_NORM = dataclasses.replace(STATELESS_NORM, classes=("FoldedNorm",), folding="folded")

# A wrapper has a set of these variables for each weight that it normalizes.
WEIGHT_NORM = Kind(
    classes=("WeightNorm",),
    role="wrapper",
    parameters=("scale",),
    statistics=(),
    settings=(),
    pools=False,
    folding="stays",
    torch=TorchLayer("weight_norm", {}),
)
SPECTRAL_NORM = dataclasses.replace(
    WEIGHT_NORM,
    classes=("SpectralNorm",),
    parameters=(),
    statistics=("u", "sigma"),
    torch=TorchLayer("spectral_norm", {}),
)

LINEAR = Kind(
    classes=("Linear", "LinearGeneral", "Dense", "DenseGeneral"),
    role="weights",
    parameters=("kernel", "bias"),
    statistics=(),
    settings=(),
    pools=False,
    folding="absorbs",
    torch=TorchLayer("Linear", _KERNEL_TENSORS),
)
CONV = dataclasses.replace(LINEAR, classes=("Conv",), torch=TorchLayer("Conv", _KERNEL_TENSORS))
CONV_TRANSPOSE = dataclasses.replace(
    LINEAR, classes=("ConvTranspose",), torch=TorchLayer("ConvTranspose", _KERNEL_TENSORS)
)
EINSUM = dataclasses.replace(LINEAR, classes=("Einsum",), torch=None)
EMBED = dataclasses.replace(
    LINEAR,
    classes=("Embed",),
    parameters=("embedding",),
    folding="stays",
    torch=TorchLayer("Embedding", {"embedding": "weight"}),
)

# A type that the user has said is a norm. Nothing is known of its variables.
USERS_NORM = dataclasses.replace(STATELESS_NORM, classes=("norm",))

KINDS = (
    *(BATCH_NORM, LAYER_NORM, RMS_NORM, GROUP_NORM, INSTANCE_NORM, RUNNING_NORM),
    *(STATELESS_NORM, FOLDED_NORM, WEIGHT_NORM, SPECTRAL_NORM),
    *(LINEAR, CONV, CONV_TRANSPOSE, EINSUM, EMBED),
)


def kind_of(module: object, users_norms: tuple[type, ...] = ()) -> Kind | None:
    """The kind of an NNX or Linen module, or None if it is no layer that the tools look into."""
    its_class: type = type(module)
    kind = _kind_of_class(its_class)
    if isinstance(module, users_norms) and (kind is None or kind.role == "weights"):
        return USERS_NORM
    has_batch_axes = getattr(module, "batch_axis", None) or getattr(module, "batch_dims", None)
    if kind is LINEAR and has_batch_axes:
        return EINSUM  # a kernel for each sample, which no PyTorch layer has
    return kind


def library_classes(cls: type) -> list[type]:
    """Those of Flax's and normjax's classes that `cls` is or derives from, nearest first."""
    packages = ("flax.", "normjax.nnx.", "normjax.linen.")
    return [base for base in cls.__mro__ if base.__module__.startswith(packages)]


# Bounded, since Linen's transformations make new classes as a model runs.
@functools.lru_cache(maxsize=256)
def _kind_of_class(cls: type) -> Kind | None:
    for base in library_classes(cls):
        for kind in KINDS:
            if base.__name__ in kind.classes:
                return kind
        if base.__module__.startswith("normjax."):
            raise TypeError(
                f"The tools do not know what to do with a {base.__name__}. Every layer of "
                "normjax's must be declared in normjax/_tools/view/kinds.py."
            )
    return None
