"""Upgrades Flax's norm layers in a model that someone else wrote."""

from typing import Any, TypeVar

from flax import linen as nn
from flax import nnx

from normjax._ops.arguments import warn
from normjax._problem.problems import Implementation
from normjax._tools.hand_written import warn_left_by_convert, warn_of_nothing_converted
from normjax._tools.view.paths import layer_name
from normjax.nnx._base import note_passed
from normjax.nnx._batch_norm import BatchNorm
from normjax.nnx._hand_written import norms_in_call
from normjax.nnx._norms import GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from normjax.nnx._view import view_of
from normjax.nnx._weights import SpectralNorm, WeightNorm, upgrade_wrapper

Model = TypeVar("Model")

_REPLACEMENTS: dict[type, type[nnx.Module]] = {
    nnx.BatchNorm: BatchNorm,
    nnx.LayerNorm: LayerNorm,
    nnx.RMSNorm: RMSNorm,
    nnx.GroupNorm: GroupNorm,
    nnx.InstanceNorm: InstanceNorm,
    nnx.WeightNorm: WeightNorm,
    nnx.SpectralNorm: SpectralNorm,
}


def convert(
    model: Model,
    *example_args: Any,
    implementation: Implementation | None = None,
    **example_kwargs: Any,
) -> Model:
    """Gives a copy of `model` with normjax's norm layers in place of Flax's.

    Values, metadata, modes and sharing between layers are kept, so the state has the same tree as
    before, though a `WeightNorm`'s scales become parameters. The original is untouched. A subclass
    of a Flax layer stays as it is, with a warning. There is one too if nothing was converted.

    Args:
        model: an NNX module, or a container of them.
        *example_args, **example_kwargs: optional: what the model is called with. It is then traced,
            and a warning names its hand-written norms, which stay as they are. `normjax.rewrite`
            serves those.
        implementation: that of the new layers.

    Example:
        >>> import normjax.nnx
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), nnx.LayerNorm(3, rngs=rngs))
        >>> isinstance(normjax.nnx.convert(model).layers[1], normjax.nnx.LayerNorm)
        True
    """
    result = converted(model, implementation)
    norms = view_of(model).select(lambda kind: kind.role != "weights")
    modules = [layer.module for layer in norms]
    if not any(type(each) in _REPLACEMENTS or is_foreign_subclass(each) for each in modules):
        warn_of_nothing_converted(has_ours=bool(norms))
    if example_args or example_kwargs:
        warn_left_by_convert(norms_in_call(result, example_args, example_kwargs))
    return result


def converted(model: Model, implementation: Implementation | None = None) -> Model:
    """`convert` for the tools that run a model as normjax's. It warns only of subclasses."""
    if isinstance(model, nn.Module):
        raise TypeError(
            f"{type(model).__name__} is a Linen module: convert it with normjax.linen.convert."
        )
    model = nnx.clone(model, graph=True)
    left = []
    for layer in view_of(model).select(lambda kind: kind.role != "weights"):
        if type(layer.module) in _REPLACEMENTS:
            upgrade(layer.module, implementation)
        elif is_foreign_subclass(layer.module):
            left.append(f"{layer_name(layer.path)} ({type(layer.module).__name__})")
    if left:
        warn(
            f"convert left these subclasses of Flax's layers as they are: {', '.join(left)}. "
            "Derive them from normjax.nnx's layers to upgrade them.",
            UserWarning,
        )
    return model


def is_foreign_subclass(node: Any) -> bool:
    """Whether node's class derives from one of Flax's norms, but not by way of ours."""
    return any(
        isinstance(node, theirs) and type(node) is not theirs and not isinstance(node, ours)
        for theirs, ours in _REPLACEMENTS.items()
    )


def upgrade(layer: Any, implementation: Implementation | None = None) -> None:
    """Makes a layer of Flax's one of ours in place, so every reference to it stays good."""
    theirs, ours = type(layer), _REPLACEMENTS[type(layer)]
    if ours in (WeightNorm, SpectralNorm):
        return upgrade_wrapper(layer)
    # Our constructor alone knows what it adds to Flax's: compare two layers that need no keys.
    bare: dict[str, Any] = {"use_scale": False, "rngs": None}
    if theirs is not nnx.RMSNorm:
        bare["use_bias"] = False
    viewed = view_of(layer).layers[0]
    passed = [name for name in viewed.settings if not viewed.has_default(name)]
    inherited = vars(theirs(32, **bare))
    added = vars(ours(32, **bare, implementation=implementation))  # type: ignore[call-arg]
    object.__setattr__(layer, "__class__", ours)  # NNX would list it among the attributes
    for name, value in added.items():
        if name not in inherited:
            setattr(layer, name, nnx.data(None) if name == "pool" else value)
    note_passed(layer, passed)
