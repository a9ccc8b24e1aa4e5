"""What a PyTorch norm layer's constructor arguments mean for one of ours, and the reverse."""

import math
import numbers
from typing import Any

import numpy as np

from normjax._tools.view import kinds
from normjax._tools.view.model import Layer, Setting, Shape
from normjax.interop._layout import Options, layout_of, weight_rank

COUNTER = "num_batches_tracked"
ALONG_LAST_AXES = (kinds.LAYER_NORM, kinds.RMS_NORM)
# Every norm takes these. The last two only so that a constructor's arguments can be passed whole.
_COMMON_ARGUMENTS = ("eps", "zero_centered", "device", "dtype")


def torch_layer(layer: Layer) -> kinds.TorchLayer:
    assert layer.kind.torch is not None
    return layer.kind.torch


def num_features(layer: Layer) -> int | None:
    """A norm's. Linen's layers know theirs only from their variables."""
    module = layer.module
    if layer.kind is kinds.GROUP_NORM and module.num_groups and module.group_size:
        return module.num_groups * module.group_size
    if hasattr(module, "num_features"):
        return module.num_features
    return next((math.prod(shape) for shape in layer.shapes.values()), None)


def check_arithmetic(layer: Layer) -> None:
    """Refuses a norm whose arithmetic no PyTorch layer has."""
    module = layer.module
    if getattr(module, "strided", False):
        raise ValueError("PyTorch's groups are runs of adjacent channels. Use `strided=False`.")
    if layer.kind in ALONG_LAST_AXES and not _may_be_same_axes(module):
        raise ValueError(
            "PyTorch normalizes over exactly the axes that its weight spans, but this layer has "
            f"reduction_axes={module.reduction_axes} and feature_axes={module.feature_axes}. "
            "Give both the same value."
        )


def _may_be_same_axes(module: Any) -> bool:
    reduced, spanned = ({*np.ravel(axes)} for axes in (module.reduction_axes, module.feature_axes))
    # Whether 2 and -1 are one axis depends on the input.
    comparable = len({axis < 0 for axis in reduced | spanned}) == 1
    return reduced == spanned if comparable else len(reduced) == len(spanned)


def settings_from_torch(layer: Layer, kwargs: Options) -> dict[str, Setting]:
    """The attributes that make `layer` behave as the PyTorch layer built with `kwargs`."""
    accepted = {*torch_layer(layer).arguments, *_COMMON_ARGUMENTS}
    unknown = sorted(kwargs.keys() - accepted)
    if unknown:
        raise TypeError(
            f"PyTorch's {layer.kind.name} has no argument `{unknown[0]}`. "
            f"It takes: {', '.join(sorted(accepted))}."
        )
    _check_structure(layer, kwargs)

    epsilon = kwargs.get("eps", None if layer.kind is kinds.RMS_NORM else 1e-5)
    if epsilon is None and layer.kind is kinds.RMS_NORM:
        module = layer.module
        dtype = module.param_dtype if module.dtype is None else module.dtype
        epsilon = np.finfo(np.float64 if np.dtype(dtype) == np.float64 else np.float32).eps
    settings: dict[str, Setting] = {"epsilon": number("eps", epsilon, math.inf)}
    if layer.kind is kinds.BATCH_NORM:
        momentum = kwargs.get("momentum", 0.1)
        if momentum is None:
            raise ValueError(
                "`momentum=None`, PyTorch's cumulative average, is not supported. Leave it out: "
                "inference does not depend on it, and `normjax.nnx.recalibrate` averages the "
                "statistics over a data set."
            )
        settings.update(momentum=1 - number("momentum", momentum, 1), unbiased_moving_var=True)
    return settings


def changed_settings(layer: Layer, options: Options) -> dict[str, Setting]:
    """The settings that must change. PyTorch's default never replaces a value of the user's."""
    check_arithmetic(layer)
    changed = {}
    for name, value in settings_from_torch(layer, options).items():
        argument = {"epsilon": "eps", "momentum": "momentum"}.get(name)
        is_only_a_default = argument is not None and argument not in options
        if is_only_a_default and not layer.has_default(name):
            continue
        if layer.settings.get(name, False) != value:
            changed[name] = value
    return changed


def number(name: str, value: object, limit: float) -> float:
    if not (
        isinstance(value, numbers.Real) and math.isfinite(value) and 0 <= float(value) <= limit
    ):
        raise ValueError(f"`{name}` must be a number from 0 to {limit}, but is {value!r}.")
    return float(value)


def _check_structure(layer: Layer, kwargs: Options) -> None:
    """Loading sets values and conventions. It cannot add variables or change the grouping."""
    tracks = layer.kind is kinds.BATCH_NORM
    if bool(kwargs.get("track_running_stats", tracks)) != tracks:
        raise ValueError(untracked_message(layer))
    affine = kwargs.get("affine", kwargs.get("elementwise_affine"))
    wanted = {name: kwargs.get(name) for name in ("num_groups", "num_features")}
    if "num_channels" in kwargs:
        wanted["num_features"] = kwargs["num_channels"]
    if kwargs.get("normalized_shape") is not None:
        wanted["num_features"] = int(np.prod(kwargs["normalized_shape"]))
        if np.size(kwargs["normalized_shape"]) != weight_rank(layer):
            raise ValueError(
                f"`normalized_shape={kwargs['normalized_shape']}` needs one size for each of the "
                f"layer's feature_axes={layer.module.feature_axes}."
            )
    wanted["use_scale"] = affine
    wanted["use_bias"] = False if affine is False else kwargs.get("bias")
    sizes = {"num_features": num_features(layer), "num_groups": _num_groups(layer)}
    for name, value in wanted.items():
        actual = sizes.get(name, getattr(layer.module, name, None))
        if value is not None and actual is not None and value != actual:
            raise ValueError(
                f"The PyTorch layer, built with {kwargs}, corresponds to `{name}={value}`, but "
                f"this layer has `{name}={actual}`. Build it with `{name}={value}`."
            )


def _num_groups(layer: Layer) -> int | None:
    size, features = getattr(layer.module, "group_size", None), num_features(layer)
    return features // size if size and features else getattr(layer.module, "num_groups", None)


def no_place_message(layer: Layer, name: str, key: str) -> str:
    if hasattr(layer.module, f"use_{name}"):
        fix = f"Build the layer with `use_{name}=True`."
    elif layer.kind is kinds.INSTANCE_NORM:
        fix = untracked_message(layer)
    else:
        fix = "Check that the PyTorch layer is of the same kind."
    return f"This {layer.kind.name} has no place for `{key}`. {fix}"


def untracked_message(layer: Layer) -> str:
    if layer.kind is kinds.BATCH_NORM:
        return (
            "A batch norm with `track_running_stats=False` uses the batch's statistics even after "
            "`eval()`, and ours would not. Call `normjax.batch_norm(..., training=True)` instead."
        )
    return (
        "An instance norm with `track_running_stats=True` uses running statistics after `eval()`, "
        "and ours keeps none. For inference, load it into a BatchNorm."
    )


def export_norm(
    layer: Layer, arrays: dict[str, np.ndarray], options: Options
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """A norm's tensors, by the names of Flax's variables, and the arguments of PyTorch's layer."""
    check_arithmetic(layer)
    shape = _weight_shape(layer, options.get("normalized_shape"))
    tensors = {
        name: layout_of(layer, name, options).to_torch(value).reshape(shape)
        for name, value in arrays.items()
    }
    if "bias" in tensors:  # PyTorch has no bias alone.
        neutral = 0 if options.get("zero_centered") else 1
        tensors.setdefault("scale", np.full_like(tensors["bias"], neutral))
    if layer.kind is kinds.BATCH_NORM:
        tensors[COUNTER] = np.array(0, np.int64)
    return tensors, _torch_arguments(layer, shape)


def _weight_shape(layer: Layer, given: Any) -> tuple[Any, ...]:
    size, rank = num_features(layer), weight_rank(layer)
    stored = next((shape for shape in layer.shapes.values() if len(shape) == rank), (size,))
    shape = stored if given is None else tuple(map(int, np.ravel(given)))
    if size is not None and (len(shape) != rank or math.prod(shape) != size):  # type: ignore[arg-type]
        raise ValueError(
            f"This layer has {size} features along {rank} axes, which {shape} does not describe. "
            "Pass the sizes of those axes as `normalized_shape`."
        )
    return shape


def _torch_arguments(layer: Layer, shape: Shape) -> dict[str, Any]:
    has_bias = "bias" in layer.shapes
    affine = has_bias or "scale" in layer.shapes
    kwargs: dict[str, Any]
    if layer.kind in ALONG_LAST_AXES:
        kwargs = {"normalized_shape": shape, "elementwise_affine": affine}
    elif layer.kind is kinds.GROUP_NORM:
        kwargs = {"num_groups": _num_groups(layer), "num_channels": shape[0], "affine": affine}
    else:
        kwargs = {"num_features": shape[0], "affine": affine}
    kwargs["eps"] = float(layer.module.epsilon)
    if affine and not has_bias and layer.kind is not kinds.RMS_NORM:
        kwargs["bias"] = False  # Only when needed: older PyTorch lacks it for most layers.
    if layer.kind is kinds.BATCH_NORM:
        kwargs["momentum"] = round(1 - float(layer.module.momentum), 15)
    return kwargs
