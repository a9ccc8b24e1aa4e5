"""Moves one norm layer between PyTorch and NNX: the whole-model tools, on a model of one layer."""

import difflib
from collections.abc import Sequence
from typing import Any

import numpy as np

from normjax._ops.arguments import warn
from normjax._tools.view import kinds
from normjax._tools.view.model import Layer
from normjax.interop._export import export
from normjax.interop._layout import Options
from normjax.interop._load import load, warn_of_unasked_changes
from normjax.interop._names import NamedPart, Naming, name_parts
from normjax.interop._state_dict import StateDict, open_tensors
from normjax.interop._torch_conventions import (
    changed_settings,
    check_arithmetic,
    no_place_message,
    num_features,
    untracked_message,
)
from normjax.nnx import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from normjax.nnx._view import NnxView, view_of

NormLayer = BatchNorm | LayerNorm | RMSNorm | GroupNorm | InstanceNorm


def load_torch(
    layer: NormLayer,
    state_dict: StateDict,
    prefix: str = "",
    *,
    zero_centered: bool | None = None,
    **torch_kwargs: Any,
) -> None:
    """Loads a PyTorch norm layer's tensors and conventions into an NNX layer, in place.

    `weight`, `bias`, `running_mean` and `running_var` go to `scale`, `bias`, `mean` and `var`,
    which keep their dtype and sharding. `eps` sets `epsilon`. A batch norm also gets
    `momentum = 1 - PyTorch's momentum` and `unbiased_moving_var=True`, so that it goes on training
    as it would there. After any error the layer is as it was.

    Those three settings are attributes, which Orbax does not save. Keep `norm_settings(model)`
    beside the state, or build the layer with those values.

    Args:
        layer: A `BatchNorm`, `LayerNorm`, `RMSNorm`, `GroupNorm` or `InstanceNorm` of
            `normjax.nnx`. Its axes and activation stay as they are.
        state_dict: A mapping of names to PyTorch tensors or arrays, or the path of safetensors.
        prefix: The layer's name in the state dict, such as `"layer1.0.bn1"`. A final dot is
            optional.
        zero_centered: Whether `weight` is an offset from 1, as Gemma's is, however the layer
            stores it. By default it is the multiplier, with a warning if that is in doubt.
        **torch_kwargs: The PyTorch layer's constructor arguments, which no state dict records.
            Without `eps`, an `epsilon` that you gave the layer stays, and Flax's default becomes
            PyTorch's, with a warning. `momentum` defaults to PyTorch's, with a warning if that
            replaces your own. The others, such as `num_groups`, are checked against the layer.

    Raises:
        KeyError: A tensor is missing.
        ValueError: A tensor has the wrong shape or no place in the layer, or the PyTorch layer
            does something that ours cannot, as with `momentum=None`.

    Example:
        >>> import normjax.interop, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.LayerNorm(2, rngs=nnx.Rngs(0))
        >>> state_dict = {"ln.weight": [2.0, 3.0], "ln.bias": [0.0, 1.0]}
        >>> normjax.interop.load_torch(layer, state_dict, "ln", eps=1e-5)
        >>> print(layer.scale[...], layer.epsilon)
        [2. 3.] 1e-05
    """
    view = _view_of_one(layer)
    norm, options = view.layers[0], torch_kwargs | {"zero_centered": zero_centered}
    # Unlike a whole model, one layer takes PyTorch's default momentum even over the user's.
    takes_default_momentum = norm.kind is kinds.BATCH_NORM and "momentum" not in options
    if takes_default_momentum:
        options["momentum"] = 0.1
    settings = changed_settings(norm, options)

    with open_tensors(state_dict) as tensors:
        parts = name_parts(view, _naming(prefix, options))
        _check_keys(norm, parts[0], tensors.keys)
        changes, _ = load(parts, tensors, strict=False)
    warn_of_unasked_changes(parts, changes)
    if takes_default_momentum and "momentum" in settings and not norm.has_default("momentum"):
        own = norm.settings["momentum"]
        warn(
            f"load_torch replaces the layer's `momentum={own}` with 0.9, from PyTorch's default. "
            f"To keep it, pass `momentum={1 - own:.15g}`.",
            UserWarning,
        )
    view.write(changes)


def export_torch(
    layer: NormLayer,
    prefix: str = "",
    *,
    normalized_shape: Sequence[int] | None = None,
    zero_centered: bool = False,
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """Gives an NNX norm's tensors and settings in PyTorch's terms: the way back from loading.

    Args:
        layer: One of the layers that `load_torch` takes. Its `activation` is not exported: in
            PyTorch that is a module of its own.
        prefix: The layer's name in the state dict.
        normalized_shape: For a layer or RMS norm with several feature axes, their sizes.
        zero_centered: Whether to write `weight` as an offset from 1, as Gemma reads it.

    Returns:
        `(state_dict, torch_kwargs)`: new NumPy arrays under PyTorch's keys, in float32 or wider,
        and the arguments with which to build the PyTorch layer.

    Example:
        >>> import normjax.interop, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.BatchNorm(2, rngs=nnx.Rngs(0))
        >>> state_dict, torch_kwargs = normjax.interop.export_torch(layer, "bn")
        >>> print(state_dict["bn.running_var"], torch_kwargs)
        [1. 1.] {'num_features': 2, 'affine': True, 'eps': 1e-05, 'momentum': 0.01}
    """
    options = {"normalized_shape": normalized_shape, "zero_centered": zero_centered}
    parts = name_parts(_view_of_one(layer), _naming(prefix, options))
    state_dict, arguments = export(parts, "baked")
    (torch_kwargs,) = arguments.values()
    return state_dict, torch_kwargs


def _view_of_one(layer: NormLayer) -> NnxView:
    """The view of the norm itself, without any further variables that a subclass has."""
    if not isinstance(layer, NormLayer):
        kind = kinds.kind_of(layer)
        fix = "For other layers and whole models, use `load_torch_model`."
        if kind is not None and kind.role == "norm" and kind.torch is not None:
            fix = "Upgrade an NNX layer with `normjax.nnx.convert`."
        raise TypeError(
            "`layer` must be a BatchNorm, LayerNorm, RMSNorm, GroupNorm or InstanceNorm of "
            f"normjax.nnx, but is a {type(layer).__module__}.{type(layer).__name__}. {fix}"
        )
    view = view_of(layer)
    norm = view.layers[0]
    check_arithmetic(norm)
    for variable in norm.variables.values():
        if variable.value.shape != (num_features(norm),):
            raise ValueError(
                f"This layer has {num_features(norm)} features but a variable of shape "
                f"{variable.value.shape}. For a stack of layers, use `load_torch_model`."
            )
    return NnxView([norm], [], view.setters)


def _naming(prefix: str, options: Options) -> Naming:
    if not isinstance(prefix, str):
        raise TypeError(f"`prefix` must be a string such as 'layer1.0.bn1', but is {prefix!r}.")
    return Naming(rename=lambda _: prefix, stacked=(), per_layer={"": options}, for_norms={})


def _check_keys(layer: Layer, part: NamedPart, present: list[str]) -> None:
    """Other layers' keys are expected here, so each of this one's gets a closer look."""
    keys = {name: part.names(name)[()].key for name in part.torch_names}
    for name, key in keys.items():
        if name in layer.variables and key not in present:
            similar = difflib.get_close_matches(key, present, cutoff=0.4)
            if name in layer.kind.parameters:
                cause = f"If the PyTorch layer has none, build ours with `use_{name}=False`."
            else:
                cause = untracked_message(layer) if keys["var"] not in present else ""
            raise KeyError(
                f"The state dict has no `{key}`; the nearest keys are {similar}. "
                f"Check `prefix`. {cause}".strip()
            )
        if key in present and name not in layer.variables:
            raise ValueError(no_place_message(layer, name, key))
