"""Finds a Linen model's layers, which exist only while it runs, by tracing `init`.

A module's own `path` cannot be trusted: `nn.jit` traces only the first of several like blocks. So
each layer leaves a note beside its variables, which travels with them through every transformation.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import linen as nn
from flax.traverse_util import unflatten_dict

from normjax._jax.shapes import traceable
from normjax._tools.view import kinds
from normjax._tools.view.model import Shape
from normjax._tools.view.paths import Path
from normjax.linen._intercept import intercept

Key = tuple[str, ...]  # a collection, a module's path and a variable's name


class TracedLayer(NamedTuple):
    """A layer as `init` met it. Its shapes are those inside any `scan` or `vmap` around it."""

    path: Path
    kind: kinds.Kind
    module: Any
    shapes: dict[Key, Shape]  # of the variables that it made
    wrapped: dict[str, tuple[Key, Shape]]  # a wrapped layer's parameters, by Flax's name for them


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Note:
    """Says who made some of the variables beside it. It holds no array."""

    kind: kinds.Kind
    shapes: tuple[tuple[str, Shape], ...]
    # For a wrapper: how many modules up from it the way to the wrapped layer turns, the way down
    # from there, and that layer's parameters.
    way_up: int
    way_down: Path
    wrapped: tuple[tuple[Path, Shape], ...]
    module: Any = dataclasses.field(compare=False)


def entries(tree: Mapping[str, Any], path: Key = ()) -> dict[Key, Any]:
    """Everything in nested mappings, by its keys."""
    found = {}
    for name, child in tree.items():
        if isinstance(child, Mapping):
            found.update(entries(child, (*path, name)))
        else:
            found[*path, name] = child
    return found


def trace_layers(
    model: nn.Module,
    args: Sequence[object],
    kwargs: Mapping[str, Any],
    users_norms: tuple[type, ...],
) -> tuple[list[TracedLayer], dict[str, Any]]:
    """The layers, and the shapes of the variables that `init` returns."""
    # Layers with no variables are known by path after all. A note of theirs would set the
    # branches of an `nn.cond` apart.
    met: dict[tuple[Path, kinds.Kind], TracedLayer] = {}

    def leave_notes(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        kind = kinds.kind_of(module, users_norms)
        if kind is None or module.scope is None:
            return proceed(*args, **kwargs)
        before = _own_shapes(module)
        result = proceed(*args, **kwargs)
        met[module.path, kind] = TracedLayer(module.path, kind, module.clone(parent=None), {}, {})
        _leave_note(module, kind, before)
        return result

    def initialize() -> Any:
        own_args, own_kwargs = jax.tree.map(traceable, (args, kwargs))
        return model.init(jax.random.key(0), *own_args, **own_kwargs)

    with intercept(leave_notes, key=leave_notes):
        try:
            found = entries(jax.eval_shape(initialize))
        except Exception as error:
            error.add_note(
                "The layers are found by tracing, with the arguments that model.init takes after "
                "its keys."
            )
            raise

    for key, note in found.items():
        if isinstance(note, _Note):
            path = key[1:-1]
            layer = met.setdefault(
                (path, note.kind), TracedLayer(path, note.kind, note.module, {}, {})
            )
            _read_note(note, key[0], layer)
    shapes = {key: value for key, value in found.items() if not isinstance(value, _Note)}
    return list(met.values()), unflatten_dict(shapes)


def _own_shapes(module: nn.Module) -> dict[tuple[str, str], Shape]:
    """By collection and name, what lies in the module's scope itself, not in a submodule's."""
    shapes = {}
    for collection, tree in module.variables.items():
        for name, value in tree.items():
            if not isinstance(value, Mapping) and jax.tree.leaves(value):
                shapes[collection, name] = np.shape(jax.tree.leaves(value)[0])
    return shapes


def _leave_note(module: Any, kind: kinds.Kind, before: Mapping[tuple[str, str], Shape]) -> None:
    # Only what this call made is the layer's: `nn.share_scope` may have put more in its scope.
    made: dict[str, list[tuple[str, Shape]]] = {}
    for (collection, name), shape in _own_shapes(module).items():
        if (collection, name) not in before:
            made.setdefault(collection, []).append((name, shape))

    way_up, way_down, wrapped = 0, (), []
    if kind.role == "wrapper" and module.is_mutable_collection("params"):
        inner = module.layer_instance
        shared = len(module.path)
        while inner.path[:shared] != module.path[:shared]:
            shared -= 1
        way_up, way_down = len(module.path) - shared, inner.path[shared:]
        for path, value in entries(inner.variables.get("params", {})).items():
            wrapped += [(path, np.shape(leaf)) for leaf in jax.tree.leaves(value)]
        made.setdefault("params", [])

    name = f"a note of {kind.name}"
    for collection, shapes in made.items():
        earlier = module.get_variable(collection, name)
        all_shapes = (*(earlier.shapes if earlier else ()), *shapes)
        note = _Note(kind, all_shapes, way_up, way_down, tuple(wrapped), module.clone(parent=None))
        module.put_variable(collection, name, note)


def _read_note(note: _Note, collection: str, layer: TracedLayer) -> None:
    for name, shape in note.shapes:
        layer.shapes[collection, *layer.path, name] = shape
    inner = (*layer.path[: len(layer.path) - note.way_up], *note.way_down)
    for path, shape in note.wrapped:
        layer.wrapped["/".join((*inner[-1:], *path))] = ("params", *inner, *path), shape
