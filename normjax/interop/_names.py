"""Pairs each variable of a model, and each member of a stack, with its tensor in PyTorch."""

import dataclasses
import fnmatch
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from normjax._tools.view import kinds
from normjax._tools.view.model import Layer, ModelView, NormalizedWeight, Variable
from normjax._tools.view.paths import Path, dotted, listing
from normjax.interop._layout import Layout, Options, as_it_is, layout_of
from normjax.interop._rename import (
    WRAPPED,
    Rename,
    Renaming,
    TorchName,
    unmatched,
    without_wrappers,
)
from normjax.interop._spellings import find_spelling

PerLayer = Mapping[str, Options] | None
Index = tuple[int, ...]  # of one member of a stack, or `()` if there is no stack


class Naming(NamedTuple):
    """The keywords that loading and exporting share."""

    rename: Rename
    stacked: Collection[str]
    per_layer: PerLayer
    for_norms: Options  # `eps`, `momentum` and `zero_centered`, or None where not given


class Wrapping(NamedTuple):
    """A weight norm or spectral norm that acts on a variable."""

    wrapper: Layer
    normalized: NormalizedWeight


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A layer that PyTorch has too, or with `layer=None` one other variable, whose name is ""."""

    path: Path
    layer: Layer | None
    variables: dict[str, Variable]
    wrappings: dict[str, list[Wrapping]]  # by the variable's name

    @property
    def depth(self) -> int:
        """How many leading axes are known to hold a stack."""
        return len(self.layer.stack) if self.layer else 0

    @property
    def is_norm(self) -> bool:
        return self.layer is not None and self.layer.kind.role == "norm"

    @property
    def torch_names(self) -> Mapping[str, str]:
        """PyTorch's name for each variable that such a layer may have."""
        return self.layer.kind.torch.tensors if self.layer and self.layer.kind.torch else {}


@dataclasses.dataclass(frozen=True, eq=False)
class NamedPart(Part):
    """A part, with what the user's keywords say of it."""

    members: dict[Index, str]  # the paths that they would have in a list
    options: Options
    renaming: Renaming

    def names(self, variable: str) -> dict[Index, TorchName]:
        """PyTorch's name for a variable of each member. It is empty if `rename` skips them."""
        found = {}
        for index, path in self.members.items():
            name = _torch_name(self, path, variable, self.renaming)
            if name is not None:
                found[index] = name
        if found and len(found) < len(self.members):
            raise ValueError(f"`rename` must skip all of the stack `{dotted(self.path)}`, or none.")
        return found

    def layout(self, variable: str) -> Layout:
        if self.layer is not None:
            return layout_of(self.layer, variable, self.options)
        depth = len(next(iter(self.members), ()))
        return as_it_is(np.shape(self.variables[variable].value)[depth:])

    def wrapping(self, variable: str) -> Wrapping | None:
        """The wrapper of a variable, which must be one that PyTorch can have too."""
        if not self.wrappings[variable]:
            return None
        wrapping, *more = self.wrappings[variable]
        name, stack = dotted(self.variables[variable].path), wrapping.normalized.stack
        fix = "Load into the model without wrappers, or export `bake_weights` of it."
        if more:
            raise ValueError(f"`{name}` is normalized by more than one wrapper. {fix}")
        if stack is not None and len(stack) != len(next(iter(self.members), ())):
            raise ValueError(
                f"`{name}` and its {wrapping.wrapper.kind.name} are not stacked alike. If the "
                f"wrapper is inside a stack, name that in `stacked`. Otherwise: {fix}"
            )
        return wrapping


def name_parts(view: ModelView, naming: Naming, keys: Collection[str] = ()) -> list[NamedPart]:
    """Leaves out what `rename` skips. In loading, the checkpoint's `keys` settle any doubt."""
    wrappers = view.select(lambda kind: kind.role == "wrapper")
    as_stored = not wrappers or _has_wrappers_as_stored(wrappers, keys)
    parts, renaming = _parts(view, as_stored), Renaming(naming.rename, keeps_wrappers=as_stored)
    stacks = _stacks(parts, naming.stacked, renaming, set(keys))
    renaming.forget_matches()  # those were only trials
    for wrapper in wrappers:
        # Programs for earlier releases name these in `rename`, as they were tensors of their own.
        for variable in _wrappers_variables(wrapper):
            renaming.accept_entries_for(dotted(variable.path))
    _check_patterns(naming.per_layer or {}, parts)

    named = []
    all_paths: list[str] = []
    for part in parts:
        members = _members(part, stacks)
        all_paths += members.values()
        each = NamedPart(
            **vars(part), members=members, options=_options(part, parts, naming), renaming=renaming
        )
        wanted = [name for name in part.variables if each.names(name)]
        is_skipped = all(renaming.module(path) is None for path in members.values())
        if wanted and part.layer and not part.layer.is_stacked_in_front:
            raise ValueError(
                f"`{dotted(part.path)}` is stacked along other than the first axes of its "
                "variables, so its members cannot be told apart. Stack it along axis 0."
            )
        if wanted or not is_skipped:
            named.append(each)
    renaming.check_all_matched(all_paths)
    return named


def _torch_name(part: Part, path: str, variable: str, renaming: Renaming) -> TorchName | None:
    if part.layer is None:
        return renaming.module(path)
    return renaming.tensor(path, variable, part.torch_names.get(variable, variable))


def _has_wrappers_as_stored(wrappers: list[Layer], keys: Collection[str]) -> bool:
    """Whether the keys are Flax's own paths to wrappers' variables, as normjax once exported."""
    if any(WRAPPED in key.split(".") for key in keys):
        return True
    own_names = set()
    for wrapper in wrappers:
        own_names |= {each.path[-1] for each in _wrappers_variables(wrapper)}
    return any(key.rpartition(".")[2] in own_names for key in keys)


def _wrappers_variables(wrapper: Layer) -> list[Variable]:
    extras = {each.key for each in wrapper.extras}
    return [each for each in wrapper.own_variables if each.key not in extras]


def _parts(view: ModelView, wrappers_as_stored: bool) -> list[Part]:
    layers, others = [], list(view.loose)
    wrappings: dict[Path, list[Wrapping]] = {}
    for layer in view.layers:
        if layer.kind.role == "wrapper" and wrappers_as_stored:
            others += _wrappers_variables(layer)
        elif layer.kind.role == "wrapper":
            for normalized in layer.normalizes:
                wrappings.setdefault(normalized.weight.path, []).append(Wrapping(layer, normalized))
        elif layer.kind.torch is None:
            others += layer.variables.values()
        else:
            layers.append(layer)

    def part(path: Path, layer: Layer | None, variables: dict[str, Variable]) -> Part:
        own = {name: wrappings.get(variable.path, []) for name, variable in variables.items()}
        return Part(path, layer, variables, own)

    parts = [part(layer.path, layer, layer.variables) for layer in layers]
    return parts + [part(variable.path, None, {"": variable}) for variable in others]


def _stacks(
    parts: list[Part], stacked: Collection[str], renaming: Renaming, keys: set[str]
) -> list[Path]:
    """The modules that are stacks: those that the user named, and as many more as shapes show."""
    stacks = []
    for text in [stacked] if isinstance(stacked, str) else stacked:
        stack = tuple(name for name in text.split(".") if name)
        if not any(_around(part, [stack]) for part in parts):
            raise unmatched("stacked", text, [dotted(part.path) for part in parts])
        stacks.append(stack)
    for part in parts:
        while len(_around(part, stacks)) < part.depth:
            stacks.append(_next_stack(part, parts, stacks, renaming, keys))
    return stacks


def _around(part: Part, stacks: list[Path]) -> list[Path]:
    """Those of the stacks that hold `part`, outermost first."""
    return sorted(stack for stack in stacks if part.path[: len(stack)] == stack)


def _next_stack(
    part: Part, parts: list[Part], stacks: list[Path], renaming: Renaming, keys: set[str]
) -> Path:
    """The outermost module that holds nothing but stacked layers, unless the keys say another."""
    known = _around(part, stacks)
    outer = len(known[-1]) if known else 0
    # The module that is a stack already comes last: it may be a stack of stacks.
    lengths = [*range(outer + 1, len(part.path) + 1), outer]
    unstacked = [p for p in parts if p.layer and p.variables and p.depth <= len(known)]

    candidates = []
    for length in lengths:
        module = part.path[:length]
        if not any(_around(each, [module]) for each in unstacked):
            candidates.append(module)

    if len(known) + 1 == part.depth:  # only then does a candidate give whole names to look up
        for module in candidates:
            first_member = next(iter(_members(part, [*stacks, module]).values()))
            name = _torch_name(part, first_member, next(iter(part.variables)), renaming)
            if name is None or find_spelling(name.key, keys):
                return module
    return candidates[0] if candidates else part.path


def _members(part: Part, stacks: list[Path]) -> dict[Index, str]:
    """The paths that a stack's members would have in a list."""
    if not part.variables:
        return {(): dotted(part.path)}
    around = _around(part, stacks)
    shape = np.shape(next(iter(part.variables.values())).value)
    fits = len(around) == part.depth if part.layer else len(around) <= len(shape)
    if not fits:
        raise ValueError(
            f"`{dotted(part.path)}` has a variable of shape {shape}, which does not fit the stacks "
            f"{list(map(dotted, around))}. Name the stacked modules in `stacked`."
        )
    members = {}
    for index in np.ndindex(shape[: len(around)]):
        path = list(part.path)
        # Innermost first, so that the places of the others stay where they are.
        for stack, number in reversed(list(zip(around, index, strict=True))):
            path.insert(len(stack), str(number))
        members[index] = dotted(path)
    return members


def _matches(part: Part, pattern: str) -> bool:
    path = dotted(part.path)
    return any(fnmatch.fnmatchcase(each, pattern) for each in (path, without_wrappers(path)))


def _check_patterns(per_layer: Mapping[str, Options], parts: list[Part]) -> None:
    layers = [part for part in parts if part.layer]
    for pattern in per_layer:
        if not any(_matches(part, pattern) for part in layers):
            raise unmatched("per_layer", pattern, [dotted(part.path) for part in layers])


def _main_path(layer: Layer) -> Path:
    return layer.path if layer.same_as is None else layer.same_as


def _options(part: Part, parts: list[Part], naming: Naming) -> dict[str, Any]:
    if part.layer is None:
        return {}
    kind, options = part.layer.kind, {}
    applies = {
        "eps": part.is_norm,
        "momentum": "momentum" in kind.settings,
        "zero_centered": kind in (kinds.LAYER_NORM, kinds.RMS_NORM),
    }
    for name, value in naming.for_norms.items():
        if value is not None and applies[name]:
            options[name] = value
    # A shared norm has one set of settings, whichever of its paths a pattern names.
    aliases, main = [part], _main_path(part.layer)
    if part.is_norm and naming.per_layer:
        aliases = [each for each in parts if each.layer and _main_path(each.layer) == main]
    for pattern, own in (naming.per_layer or {}).items():
        if any(_matches(each, pattern) for each in aliases):
            options.update(own)

    allowed = ["dim", "transposed"] if kind is kinds.LINEAR else ["dim"]
    unknown = sorted(options.keys() - allowed)
    if unknown and not part.is_norm:  # a norm's are checked against PyTorch's constructor
        raise TypeError(
            f"`per_layer` gives `{unknown[0]}` to `{dotted(part.path)}`, but a {kind.name} takes "
            f"{listing(allowed)}. Narrow the pattern."
        )
    return options
