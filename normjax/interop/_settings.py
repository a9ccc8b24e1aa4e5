"""Keeps the norms' settings, which no variable holds, across a checkpoint."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from flax import nnx

from normjax._tools.view.model import Changes, ModelView, Setting
from normjax._tools.view.paths import Path, dotted, listing
from normjax.interop._freezable import FreezableSettings, unpacked
from normjax.interop._torch_conventions import number
from normjax.nnx._view import NnxView, view_of

Settings = dict[str, dict[str, Setting]]

_LIMITS = {"epsilon": math.inf, "momentum": 1}  # the other settings are flags
_ADDED_IN_VERSION_2 = {"frozen"}


def norm_settings(model: nnx.Module, *, version: Literal[1, 2] = 2) -> Settings:
    """Gives the attributes of an NNX model's norms that tools change and `nnx.state` leaves out.

    Loading from PyTorch sets `epsilon`, `momentum` and `unbiased_moving_var`, and `freeze` sets
    `frozen`. Save the result beside the state, with Orbax or as JSON, and hand it to
    `restore_norm_settings`.

    Args:
        model: Its norms may be normjax's or Flax's.
        version: 1 leaves out `frozen`. Orbax needs that as the target for settings that were saved
            without it, if the model has a `RunningNorm`.

    Returns:
        Each norm's settings, by its dotted path.

    Example:
        >>> import normjax.interop, normjax.nnx
        >>> from flax import nnx
        >>> model = nnx.Sequential(normjax.nnx.RMSNorm(2, epsilon=1e-5, rngs=nnx.Rngs(0)))
        >>> normjax.interop.norm_settings(model)
        {'layers.0': {'epsilon': 1e-05}}
    """
    if version not in (1, 2):
        raise ValueError(f"`version` must be 1 or 2, but is {version!r}.")
    return _settings(_view_of(model), version)


def restore_norm_settings(model: nnx.Module, settings: Mapping[str, Mapping[str, Any]]) -> None:
    """Sets, in place, what `norm_settings` returned for a model of the same structure.

    Args:
        model: After any error it is as it was.
        settings: Of either version. Those without `frozen` leave that as it is.

    Example:
        >>> import normjax.interop, normjax.nnx
        >>> from flax import nnx
        >>> model = nnx.Sequential(normjax.nnx.RMSNorm(2, rngs=nnx.Rngs(0)))
        >>> normjax.interop.restore_norm_settings(model, {"layers.0": {"epsilon": 1e-5}})
        >>> model.layers[0].epsilon
        1e-05
    """
    view = _view_of(model)
    freezable = {_key(layer.path) for layer in view.layers if "frozen" in layer.settings}
    settings = {key: unpacked(own) if key in freezable else own for key, own in settings.items()}
    optional = {f"{key}: frozen" for key in freezable}
    ours, theirs = _names(_settings(view, 2)) - optional, _names(settings) - optional
    if ours != theirs:
        raise ValueError(
            f"These settings are another model's: they lack {listing(sorted(ours - theirs))}, and "
            f"the model lacks {listing(sorted(theirs - ours))}. Build and convert it as it was."
        )
    changes = Changes()
    for layer in view.layers:
        own = settings.get(_key(layer.path), {}) if layer.settings else {}
        changes.settings[layer.path] = {name: _plain(name, value) for name, value in own.items()}
    view.write(changes)


def _view_of(model: nnx.Module) -> NnxView:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be an `nnx.Module`, but is a {type(model).__name__}. A Linen module's "
            "fields hold its settings, and `normjax.linen.restore` keeps its norms frozen."
        )
    return view_of(model)


def _settings(view: ModelView, version: int) -> Settings:
    left_out = _ADDED_IN_VERSION_2 if version == 1 else set()
    settings: Settings = {}
    for layer in view.layers:
        names = [name for name in layer.settings if name not in left_out]
        own = {name: _plain(name, layer.settings[name]) for name in names}
        if own:
            has_both = own.keys() >= {"epsilon", "frozen"}
            settings[_key(layer.path)] = FreezableSettings(own) if has_both else own
    return settings


def _key(path: Path) -> str:
    return dotted(path) or "."  # Orbax takes no empty key


def _names(settings: Mapping[str, Mapping[str, object]]) -> set[str]:
    return {f"{path}: {name}" for path, own in settings.items() for name in own}


def _plain(name: str, value: Any) -> Setting:
    """A Python scalar, whatever type a checkpoint gave it."""
    value = value.item() if hasattr(value, "item") else value
    if name in _LIMITS:
        return number(name, value, _LIMITS[name])
    return bool(number(name, value, 1))
