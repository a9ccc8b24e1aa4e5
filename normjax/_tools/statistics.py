"""The changes that `freeze`, `accumulate` and `recalibrate` make to a model's norms."""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from normjax._layers import pooling
from normjax._layers.pooling import BatchState
from normjax._tools.view.model import Changes, Layer, ModelView
from normjax._tools.view.paths import Path, dotted, is_at_or_below, layer_name

States = Mapping[Path, BatchState]


def set_frozen(view: ModelView, frozen: bool, modules: Sequence[str] = ()) -> Changes:
    """Freezes or thaws the layers at or below the paths in `modules`, or all of them."""
    layers = view.select(lambda kind: kind.freezes)
    if modules:
        layers = [layer for module in modules for layer in _layers_below(module, layers)]
    if not layers:
        _warn_of_no_layers("freeze" if frozen else "unfreeze")
    return Changes(settings={layer.path: {"frozen": frozen} for layer in layers})


def _layers_below(module: str, layers: list[Layer]) -> list[Layer]:
    if not isinstance(module, str):
        raise TypeError(f"A path is a string such as 'backbone.block_0', but got {module!r}.")
    found = [layer for layer in layers if is_at_or_below(layer.path, module)]
    if not found:
        known = ", ".join(dotted(layer.path) for layer in layers) or "none"
        raise ValueError(f"There is no batch norm at or below {module!r}. There are: {known}.")
    return found


def accumulate(view: ModelView, steps: int) -> Changes:
    """Gives each batch norm an empty pool for `steps` calls. One step needs none."""
    changes = Changes()
    for layer in view.select(lambda kind: kind.pools):
        pool = pooling.accumulation_pool(layer.moving, steps) if steps > 1 else None
        changes.pools[layer.path] = pool
    if not changes.pools:
        _warn_of_no_layers("accumulate")
    return changes


def start_recalibration(view: ModelView) -> Changes:
    """Readies a copy of the model: its batch norms measure, and all other statistics hold still."""
    changes = Changes()
    for layer in view.select(lambda kind: kind.freezes):
        if layer.kind.pools and not layer.frozen:
            changes.pools[layer.path] = pooling.recalibration_pool(layer.moving)
        else:
            changes.settings[layer.path] = {"frozen": True}
    return changes


def measuring_states(view: ModelView) -> States:
    """The state of each batch norm that a recalibration measures."""
    layers = view.select(lambda kind: kind.pools)
    return {layer.path: layer.state for layer in layers if pooling.is_recalibrating(layer.pool)}


def store_states(view: ModelView, states: States) -> Changes:
    """Puts these states in the batch norms. A layer keeps its pool if its state has none."""
    changes = Changes()
    for layer in view.select(lambda kind: kind.pools):
        if layer.path not in states:
            continue
        moving, pool, updates = states[layer.path]
        changes.values[layer.variables["mean"].key] = moving.mean
        changes.values[layer.variables["var"].key] = moving.var
        if layer.updates is not None and updates is not None:
            changes.values[layer.updates.key] = updates
        if pool is not None:
            changes.pools[layer.path] = pool
    return changes


def finish_recalibration(view: ModelView, states: States, has_spectra: bool) -> Changes:
    """What the original model takes over from the copy, with a warning for what went unmeasured."""
    measured, spoiled = {}, []
    for path, state in states.items():
        assert state.pool is not None
        if np.any(state.pool["count"]):
            measured[path] = state._replace(pool=None)
        if np.any(state.pool["skipped"]):
            spoiled.append(layer_name(path))

    if spoiled:
        warnings.warn(
            f"Some batches had non-finite statistics in {', '.join(spoiled)}. recalibrate left "
            "them out, in the channels concerned. Look for NaN or inf in the data.",
            RuntimeWarning,
            stacklevel=3,
        )
    elif states and not measured:
        warnings.warn(
            "recalibrate measured nothing, and changed no batch norm: no valid element reached "
            f"{', '.join(map(layer_name, states))}.",
            stacklevel=3,
        )
    elif not states and not has_spectra:
        warnings.warn(
            "recalibrate measured nothing, and changed nothing: the model has no batch norm that "
            "is not frozen.",
            stacklevel=3,
        )
    return store_states(view, measured)


def _warn_of_no_layers(tool: str) -> None:
    warnings.warn(f"{tool} found no batch norm to act on, and changed nothing.", stacklevel=4)
