"""Supplies the tools' view of a Linen model, and writes their changes into new variables."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.core import FrozenDict

from normjax._tools.view import kinds
from normjax._tools.view.model import Changes, Layer, ModelView, NormalizedWeight, Variable
from normjax._tools.view.paths import Path, dotted
from normjax.linen._calls import FROZEN, POOL, STATS, UPDATES
from normjax.linen._tracing import Key, TracedLayer, entries, trace_layers
from normjax.linen._weights import BAKED, matches_filter

Variables = Mapping[str, Any]
_REMOVED = object()


@dataclasses.dataclass(frozen=True, eq=False)
class LinenView(ModelView):
    """A variable's key is its collection, followed by its path."""

    variables: Variables

    def written(self, changes: Changes) -> Variables:
        """New variables. Of the settings only "frozen" can change, as a module's fields cannot."""
        stored = entries(self.variables)
        edits: dict[Any, object] = {}
        for key, value in changes.values.items():
            edits[key] = nn.meta.replace_boxed(stored[key], value)  # type: ignore[index]
        for layer in self.layers:
            frozen = changes.settings.get(layer.path, {}).get("frozen")
            if frozen is not None and layer.kind.freezes:
                # The statistics' shape lets the mark follow them through scan and vmap, and into
                # any format.
                mark = jnp.ones_like(layer.moving.var) if frozen else _REMOVED
                edits[STATS, *layer.path, FROZEN] = mark
            if layer.path in changes.pools:
                pool = changes.pools[layer.path]
                edits[STATS, *layer.path, POOL] = _REMOVED if pool is None else dict(pool)
        return _edited(self.variables, edits)


def view_of_statistics(variables: Variables) -> LinenView:
    """The layers that keep statistics, which their variables alone give away."""
    if not isinstance(variables, Mapping) or not {STATS, "params"} & variables.keys():
        found = list(variables) if isinstance(variables, Mapping) else type(variables).__name__
        raise TypeError(
            f"Expected Linen variables, with the collection {STATS!r} or 'params', but got "
            f"{found}. Pass the whole dict, such as {{'params': ..., {STATS!r}: ...}}."
        )
    stored = entries(variables)
    layers = []
    for path, kind in _statistics_in(variables.get(STATS), ()):
        own = {name: _variable(stored, (STATS, *path, name)) for name in kind.statistics}
        layer = Layer(path, kind, None, own, built_shapes={}, settings={})
        layers.append(_with_bookkeeping(layer, stored))
    return LinenView(layers, [], variables)


def kind_of_statistics(tree: object) -> kinds.Kind | None:
    """The kind of layer whose part of `batch_stats` this is, if it is one's."""
    if not isinstance(tree, Mapping):
        return None
    names = {name for name, value in tree.items() if not isinstance(value, Mapping)}
    fitting = [kind for kind in kinds.KINDS if kind.freezes and names.issuperset(kind.statistics)]
    # A running norm has a batch norm's statistics, and more.
    return max(fitting, key=lambda kind: len(kind.statistics), default=None)


def _statistics_in(tree: object, path: Path) -> Iterator[tuple[Path, kinds.Kind]]:
    kind = kind_of_statistics(tree)
    if kind is not None:
        yield path, kind
    elif isinstance(tree, Mapping):
        for name, child in tree.items():
            yield from _statistics_in(child, (*path, name))


def view_of(
    model: nn.Module,
    variables: Variables | None,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    users_norms: tuple[type, ...] = (),
) -> LinenView:
    """All the layers, found by tracing `model.init`. With no variables, it has `init`'s shapes."""
    traced_layers, shapes = trace_layers(model, args, kwargs, users_norms)
    variables = shapes if variables is None else variables
    stored = entries(variables)
    _check_complete(entries(shapes), stored, traced_layers)

    layers = []
    for traced in traced_layers:
        build = _wrapper if traced.kind.role == "wrapper" else _layer
        layers.append(build(traced, stored))
    return LinenView(layers, _loose_variables(layers, stored), variables)


def _check_complete(
    expected: Mapping[Key, object], stored: Mapping[Key, object], layers: list[TracedLayer]
) -> None:
    # A wrapper's variables go when it is baked, and their names depend on the weights' boxes.
    of_wrappers = {key for each in layers if each.kind.role == "wrapper" for key in each.shapes}
    for key in expected:
        if key[0] in ("params", STATS) and key not in stored and key not in of_wrappers:
            raise _lacking(key)


def _lacking(key: Key) -> ValueError:
    return ValueError(
        f"`variables` lacks {dotted(key)}. Pass all that `model.init` returns, or "
        "`jax.eval_shape` of it."
    )


def _layer(traced: TracedLayer, stored: Mapping[Key, object]) -> Layer:
    kind, module = traced.kind, traced.module
    keys = {key[-1]: key for key in traced.shapes if key in stored}
    declared = [name for name in kind.variables if name in keys]
    extras = [key for name, key in keys.items() if name not in declared and key[0] == "params"]
    layer = Layer(
        traced.path,
        kind,
        module,
        variables={name: _variable(stored, keys[name]) for name in declared},
        built_shapes={name: traced.shapes[keys[name]] for name in declared},
        settings={name: getattr(module, name) for name in kind.settings if hasattr(module, name)},
        extras=tuple(_variable(stored, key) for key in extras),
    )
    return _with_bookkeeping(layer, stored)


def _with_bookkeeping(layer: Layer, stored: Mapping[Key, object]) -> Layer:
    """Adds what lies beside a layer's statistics: the frozen mark, a count and a pool."""
    if not layer.kind.freezes:
        return layer
    home = (STATS, *layer.path)
    updates = _variable(stored, (*home, UPDATES)) if (*home, UPDATES) in stored else None
    pool = {key[-1]: unboxed(value) for key, value in stored.items() if key[:-1] == (*home, POOL)}
    settings = layer.settings | {"frozen": (*home, FROZEN) in stored}
    return dataclasses.replace(layer, settings=settings, updates=updates, pool=pool or None)


def _wrapper(traced: TracedLayer, stored: Mapping[Key, object]) -> Layer:
    layer = Layer(traced.path, traced.kind, traced.module, {}, built_shapes={}, settings={})
    baked = ("params", *traced.path, BAKED)
    if baked in stored:
        return dataclasses.replace(layer, variables={BAKED: _variable(stored, baked)})

    normalizes = []
    for name, (key, shape) in traced.wrapped.items():
        own = _wrappers_variables(traced, name, stored)
        if traced.kind is kinds.WEIGHT_NORM:
            is_normalized = matches_filter(traced.module.variable_filter, name)
        else:
            is_normalized = bool(own)
        if is_normalized and key in stored:
            weight = _variable(stored, key)
            stack = np.shape(weight.value)[: np.ndim(weight.value) - len(shape)]
            normalizes.append(NormalizedWeight(weight, own, stack))
    # Flax puts a slash in the name of each variable that belongs to a weight.
    extras = [key for key in traced.shapes if key[0] == "params" and "/" not in key[-1]]
    return dataclasses.replace(
        layer, normalizes=tuple(normalizes), extras=tuple(_variable(stored, key) for key in extras)
    )


def _wrappers_variables(
    traced: TracedLayer, weight_name: str, stored: Mapping[Key, object]
) -> dict[str, Variable]:
    own = {}
    for name in traced.kind.variables:
        # "Dense_0/kernel/scale", with "/value" before the end if the kernel was ever in a box.
        spellings = (f"{weight_name}/{name}", f"{weight_name}/value/{name}")
        for made in traced.shapes:
            if made[-1] not in spellings:
                continue
            keys = [(*made[:-1], each) for each in spellings if (*made[:-1], each) in stored]
            if not keys:
                raise _lacking(made)
            own[name] = _variable(stored, keys[0])
    return own


def _loose_variables(layers: list[Layer], stored: Mapping[Key, object]) -> list[Variable]:
    taken = set()
    for layer in layers:
        taken |= {each.key for each in layer.own_variables} - {each.key for each in layer.extras}
    # A norm's other statistics, such as its pool, are its own bookkeeping.
    norms = {each.path for each in layers if each.kind.role == "norm" and each.kind.torch}
    marks = {(STATS, *each.path, FROZEN) for each in layers if each.kind.freezes}

    loose = []
    for key, value in stored.items():
        in_norm = any(key[1:end] in norms for end in range(1, len(key)))
        is_wanted = key[0] == "params" or (key[0] == STATS and not in_norm and key not in marks)
        if is_wanted and key not in taken and len(jax.tree.leaves(value)) == 1:
            loose.append(_variable(stored, key))
    return loose


def _variable(stored: Mapping[Key, object], key: Key) -> Variable:
    return Variable(key[1:], key, unboxed(stored[key]))


def unboxed(entry: Any) -> Any:
    """`nn.meta.unbox` without its sharding constraint, which fails on a mere shape."""
    return jax.tree.leaves(entry)[0] if isinstance(entry, nn.meta.AxisMetadata) else entry


def _edited(tree: Variables, edits: Mapping[Key, object]) -> Variables:
    """A copy of nested mappings, of the same types, with the entries at some keys replaced."""
    below: dict[str, dict[Key, object]] = {}
    for key, value in edits.items():
        below.setdefault(key[0], {})[key[1:]] = value

    result = {}
    for name in {**tree, **below}:
        own = below.get(name, {})
        if () in own:
            if own[()] is not _REMOVED:
                result[name] = own[()]
        elif own or isinstance(tree[name], dict):
            result[name] = _edited(tree[name], own)
        else:
            result[name] = tree[name]
    return FrozenDict(result) if isinstance(tree, FrozenDict) else result
