"""Reads PyTorch's tensors into new values for all the variables of a model. It changes nothing."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from normjax._ops.arguments import warn
from normjax._tools.view import kinds
from normjax._tools.view.model import Changes, Variable
from normjax._tools.view.paths import dotted, layer_name, listing
from normjax.interop import _weight_norms
from normjax.interop._checkpoint import LoadReport
from normjax.interop._layout import Layout, cast, long_count, placed_like
from normjax.interop._names import Index, NamedPart
from normjax.interop._offsets import warn_of_offsets
from normjax.interop._rename import TorchName, incomplete_fusion
from normjax.interop._spellings import Spelling, find_spelling
from normjax.interop._state_dict import Tensors
from normjax.interop._torch_conventions import (
    ALONG_LAST_AXES,
    COUNTER,
    changed_settings,
    no_place_message,
)
from normjax.interop._weight_norms import TorchWeight


class _Source(NamedTuple):
    """Where the checkpoint holds one variable: for each member of its stack, a name and keys."""

    part: NamedPart
    name: str
    torch_names: dict[Index, TorchName]
    spellings: dict[Index, Spelling]  # of the members that are there

    @property
    def variable(self) -> Variable:
        return self.part.variables[self.name]

    @property
    def missing(self) -> list[str]:
        return [name.key for index, name in self.torch_names.items() if index not in self.spellings]


def load(parts: list[NamedPart], tensors: Tensors, strict: bool) -> tuple[Changes, LoadReport]:
    sources = _sources(parts, set(tensors.keys))
    found = [source for source in sources if not source.missing]
    loaded, missing, unused = _account(parts, sources, tensors.keys)
    if strict and missing:
        raise KeyError(
            f"The state dict lacks {listing(missing)}. Nothing reads its {listing(unused)}. Match "
            "the names with `rename`, or pass `strict=False` to load what there is."
        )
    if strict:
        _check_places(parts, set(unused))

    changes = Changes()
    read_parts = {source.part for source in found}
    for part in parts:
        if part.layer and part.is_norm and (part in read_parts or not part.variables):
            try:
                settings = changed_settings(part.layer, part.options)
            except (TypeError, ValueError) as error:
                error.add_note(f"The layer is {layer_name(part.path)}.")
                raise
            if settings:
                changes.settings[part.path] = settings

    reader = _Reader(tensors, _piece_sizes(sources), changes)
    for source in found:
        reader.read(source)
    for caveat, keys in reader.caveats.items():
        warn(f"{listing(keys, 3)} {caveat}.", UserWarning)
    warn_of_offsets(_read_as_multipliers(found), tensors)

    settings_by_path = {dotted(path): dict(own) for path, own in changes.settings.items()}
    return changes, LoadReport(loaded, missing, unused, settings_by_path)


def warn_of_unasked_changes(parts: list[NamedPart], changes: Changes) -> None:
    """Warns of the settings that change in a way that the user may not expect."""
    _warn_of_default_epsilons(parts, changes)
    overruled = []
    for part in parts:
        layer, name = part.layer, "unbiased_moving_var"
        is_changed = name in changes.settings.get(part.path, {})
        if layer and is_changed and name in layer.settings and not layer.has_default(name):
            overruled.append(dotted(part.path) or layer.kind.name)
    if overruled:
        warn(
            f"Loading replaces `unbiased_moving_var=False` with PyTorch's True in "
            f"{listing(overruled, 3)}. To keep it, set that attribute again afterwards.",
            UserWarning,
        )


def _warn_of_default_epsilons(parts: list[NamedPart], changes: Changes) -> None:
    """One warning for all the norms whose epsilon changes though the user gave no `eps`."""
    paths: dict[str, list[str]] = {}
    for part in parts:
        new = changes.settings.get(part.path, {}).get("epsilon")
        if part.layer and new is not None and "eps" not in part.options:
            change = f"from {part.layer.settings['epsilon']:.3g} to {new:.3g}"
            paths.setdefault(change, []).append(dotted(part.path) or part.layer.kind.name)
    if paths:
        changed = "; ".join(f"{change} in {listing(own, 3)}" for change, own in paths.items())
        warn(
            f"Loading changes `epsilon` from Flax's default to PyTorch's: {changed}. No checkpoint "
            "records it, and many models have another, so look it up in the model's config. Pass "
            "it as `eps=`, or build the layers with `epsilon=`.",
            UserWarning,
        )


def _sources(parts: list[NamedPart], present: set[str]) -> list[_Source]:
    sources = []
    for part in parts:
        for name in part.variables:
            torch_names, spellings = part.names(name), {}
            for index, torch_name in torch_names.items():
                spelling = find_spelling(torch_name.key, present)
                if spelling is not None:
                    spellings[index] = spelling
            if torch_names:
                sources.append(_Source(part, name, torch_names, spellings))
    return sources


def _account(
    parts: list[NamedPart], sources: list[_Source], keys: list[str]
) -> tuple[list[str], list[str], list[str]]:
    """The keys that are loaded, missing and unused."""
    # A shared variable needs only one of its names.
    served = {source.variable.key for source in sources if not source.missing}
    loaded: list[str] = []
    missing: list[str] = []
    for source in sources:
        if source.variable.key not in served:
            missing += source.missing
        elif not source.missing:
            for spelling in source.spellings.values():
                loaded += spelling.keys.values()

    expected = set(loaded)
    for part in parts:
        if part.layer and part.layer.kind is kinds.BATCH_NORM:
            expected |= {name.key for name in part.names(COUNTER).values()}
    unused = [key for key in keys if key not in expected]
    return list(dict.fromkeys(loaded)), list(dict.fromkeys(missing)), unused


def _check_places(parts: list[NamedPart], unused: set[str]) -> None:
    """Leaving out one of a layer's own tensors, such as its bias, would change its result."""
    for part in parts:
        for name in part.torch_names:
            for torch_name in part.names(name).values():
                if part.layer and torch_name.key in unused:
                    raise ValueError(no_place_message(part.layer, name, torch_name.key))


def _piece_sizes(sources: list[_Source]) -> dict[str, dict[int, int]]:
    """For each fused tensor, how many outputs each of its pieces has."""
    sizes: dict[str, dict[int, int]] = {}
    for source in sources:
        for name in source.torch_names.values():
            if name.pieces > 1:
                layout = source.part.layout(source.name)
                sizes.setdefault(name.key, {})[name.piece] = layout.torch_shape[layout.output_axis]
    return sizes


def _read_as_multipliers(sources: list[_Source]) -> dict[str, bool]:
    """The weights of which the user has not said whether they are offsets from 1."""
    keys = {}
    for part, name, _, spellings in sources:
        is_weight = part.layer and part.layer.kind in ALONG_LAST_AXES and name == "scale"
        if part.layer and is_weight and part.options.get("zero_centered") is None:
            is_centered = bool(getattr(part.layer.module, "zero_centered", False))
            keys.update({spelling.keys["weight"]: is_centered for spelling in spellings.values()})
    return keys


class _Reader:
    """Adds one variable at a time to `changes`, so the host never holds the whole checkpoint."""

    def __init__(
        self, tensors: Tensors, piece_sizes: dict[str, dict[int, int]], changes: Changes
    ) -> None:
        self.tensors, self.piece_sizes, self.changes = tensors, piece_sizes, changes
        self.caveats: dict[str, list[str]] = {}

    def read(self, source: _Source) -> None:
        part, layout = source.part, source.part.layout(source.name)
        wrapping = part.wrapping(source.name)
        # The variable's members, and those of its wrapper's variables.
        members: dict[Hashable, list[np.ndarray]] = {}
        targets = {"": source.variable} | (wrapping.normalized.variables if wrapping else {})

        for index, torch_name in source.torch_names.items():
            weight = self._weight(part, torch_name, source.spellings[index], layout)
            if wrapping is None:
                arrays = {"": layout.from_torch(weight.effective, weight.key)}
            else:
                fitted = _weight_norms.fit(wrapping.wrapper, weight, layout)
                arrays = {"": fitted.weight} | fitted.variables
                if fitted.caveat:
                    self.caveats.setdefault(fitted.caveat, []).append(weight.key)
            for name, target in targets.items():
                value = cast(arrays[name], target.value.dtype, weight.key)
                members.setdefault(target.key, []).append(value)

        for target in targets.values():
            own = members[target.key]
            whole = own[0] if len(own) == 1 else np.stack(own)
            self._store(target, whole.reshape(target.value.shape), weight.key)
        if source.name == "var" and part.layer and part.layer.updates:
            self.changes.values[part.layer.updates.key] = long_count(part.layer.updates.value)

    def _store(self, variable: Variable, value: np.ndarray, key: str) -> None:
        earlier = self.changes.values.get(variable.key)
        if earlier is not None and not np.array_equal(earlier, value, equal_nan=True):
            raise ValueError(
                f"`{dotted(variable.path)}` is shared, but `{key}` differs from the tensor under "
                "its other name. Untie the two in the model."
            )
        self.changes.values[variable.key] = placed_like(variable.value, value)

    def _weight(
        self, part: NamedPart, name: TorchName, spelling: Spelling, layout: Layout
    ) -> TorchWeight:
        tensors = {role: self.tensors.read(key) for role, key in spelling.keys.items()}
        is_transposed = part.layer is not None and part.layer.kind is kinds.CONV_TRANSPOSE
        weight = _weight_norms.assemble(
            spelling.method,
            tensors,
            spelling.keys["weight"],
            dim=part.options.get("dim"),
            usual_dim=1 if is_transposed else 0,
        )
        if name.pieces == 1:
            return weight
        piece = self._piece(weight.effective, name, layout.output_axis)
        return TorchWeight(weight.key, "plain", piece, piece)

    def _piece(self, fused: np.ndarray, name: TorchName, axis: int) -> np.ndarray:
        by_piece = self.piece_sizes[name.key]
        if len(by_piece) < name.pieces:
            raise incomplete_fusion(name.key, len(by_piece), name.pieces)
        sizes = [by_piece[piece] for piece in range(name.pieces)]
        if fused.ndim <= axis or fused.shape[axis] != sum(sizes):
            raise ValueError(
                f"`{name.key}` has shape {fused.shape}, but the layers that share it have {sizes} "
                f"outputs, {sum(sizes)} in all, along axis {axis}. Check their sizes. GPT-2's "
                "`Conv1D` layers need the option `transposed`."
            )
        return np.split(fused, np.cumsum(sizes)[:-1], axis)[name.piece]
