"""Supplies the tools' view of an NNX model, and writes their changes back."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx

from normjax._layers.weights import kept_axes
from normjax._tools.view import kinds
from normjax._tools.view.model import (
    Changes,
    Layer,
    ModelView,
    NormalizedWeight,
    Shape,
    Variable,
)
from normjax._tools.view.paths import Path
from normjax.nnx._batch_norm import set_pool
from normjax.nnx._graph import graph_nodes

Setter = Callable[[jax.Array], None]


@dataclasses.dataclass(frozen=True, eq=False)
class NnxView(ModelView):
    """A variable's key is the `id` of its `nnx.Variable`."""

    setters: dict[Hashable, Setter]

    def write(self, changes: Changes) -> None:
        """Changes the model in place. A layer of Flax's gets only the settings that it has."""
        for key, value in changes.values.items():
            self.setters[key](value)
        for layer in self.layers:
            for name, setting in changes.settings.get(layer.path, {}).items():
                if name in layer.settings:
                    setattr(layer.module, name, setting)
            if layer.path in changes.pools:
                set_pool(layer.module, changes.pools[layer.path])


def view_of(model: object, users_norms: tuple[type, ...] = ()) -> NnxView:
    """The view of a module, or of a container of modules, as it is now."""
    walk = _Walk(users_norms)
    walk.visit(model, path=(), parents=(), in_norm=False)

    paths_in_state = {id(node): tuple(map(str, path)) for path, node in graph_nodes(model).items()}
    main_paths: dict[int, Path] = {}
    for layer in walk.layers:
        identity = id(layer.module)
        if identity not in main_paths or layer.path == paths_in_state.get(identity):
            main_paths[identity] = layer.path

    layers = []
    for layer in walk.layers:
        main_path = main_paths[id(layer.module)]
        is_alias = layer.path != main_path
        layers.append(dataclasses.replace(layer, same_as=main_path) if is_alias else layer)
    return NnxView(layers, walk.loose, walk.setters)


class _Walk:
    """Follows every path through a model. `nnx.iter_graph` gives only one to what is shared."""

    def __init__(self, users_norms: tuple[type, ...]) -> None:
        self.users_norms = users_norms
        self.layers: list[Layer] = []
        self.loose: list[Variable] = []
        self.setters: dict[Hashable, Setter] = {}

    def visit(self, node: object, path: Path, parents: tuple[int, ...], in_norm: bool) -> None:
        if isinstance(node, nnx.Variable):
            # A norm's other statistics, such as its pool, are its own bookkeeping.
            if isinstance(node, nnx.Param) or (isinstance(node, nnx.BatchStat) and not in_norm):
                self.loose.append(self.variable(node, path))
            return
        if id(node) in parents:
            return

        taken: Iterable[str] = ()
        kind = kinds.kind_of(node, self.users_norms) if isinstance(node, nnx.Module) else None
        if kind is not None:
            layer = self.layer(node, kind, path)
            self.layers.append(layer)
            taken = ("scales", "batch_stats") if kind.role == "wrapper" else layer.variables
            in_norm = kind.role == "norm" and kind.torch is not None
        for name, child in _children(node):
            if name not in taken:
                self.visit(child, (*path, name), (*parents, id(node)), in_norm)

    def variable(self, variable: nnx.Variable, path: Path) -> Variable:
        self.setters[id(variable)] = variable.set_value
        return Variable(path, id(variable), variable.get_raw_value())

    def entry(self, holder: Any, name: Hashable, path: Path) -> Variable:
        """`holder[name]`, which may be a bare array, as the scales of Flax's `WeightNorm` are."""
        found = holder[name]
        if isinstance(found, nnx.Variable):
            return self.variable(found, (*path, str(name)))
        self.setters[id(found)] = functools.partial(operator.setitem, holder, name)
        return Variable((*path, str(name)), id(found), found)

    def layer(self, module: Any, kind: kinds.Kind, path: Path) -> Layer:
        attributes = vars(module)
        declared = () if kind.role == "wrapper" else kind.variables
        names = [name for name in declared if attributes.get(name) is not None]
        extras = [
            self.entry(attributes, name, path)
            for name, value in attributes.items()
            if name not in names and isinstance(value, nnx.Param | jax.Array)
        ]
        updates = pool = None
        if kind.pools and attributes.get("updates") is not None:
            updates = self.entry(attributes, "updates", path)
        if kind.pools and attributes.get("pool") is not None:
            pool = {name: each.get_raw_value() for name, each in module.pool.items()}
        return Layer(
            path,
            kind,
            module,
            variables={name: self.entry(attributes, name, path) for name in names},
            built_shapes=_built_shapes(module, kind, names),
            settings={name: attributes[name] for name in kind.settings if name in attributes},
            updates=updates,
            pool=pool,
            extras=tuple(extras),
            normalizes=self.normalized_weights(module, kind, path),
        )

    def normalized_weights(
        self, wrapper: Any, kind: kinds.Kind, path: Path
    ) -> tuple[NormalizedWeight, ...]:
        if kind.role != "wrapper" or getattr(wrapper, "baked", False):
            return ()
        found = []
        parameters = nnx.state(wrapper.layer_instance, nnx.Param, graph=True)
        for key, parameter in nnx.to_flat_state(parameters):
            weight = self.variable(parameter, (*path, "layer_instance", *map(str, key)))
            if kind is kinds.SPECTRAL_NORM and (*key, "u") in wrapper.batch_stats:
                own = {
                    name: self.entry(wrapper.batch_stats, (*key, name), (*path, "batch_stats"))
                    for name in kind.statistics
                }
                found.append(NormalizedWeight(weight, own, np.shape(own["sigma"].value)))
            elif kind is kinds.WEIGHT_NORM and wrapper.variable_filter(key, parameter):
                own = {}
                if key in (wrapper.scales or {}):
                    own["scale"] = self.entry(wrapper.scales, key, (*path, "scales"))
                found.append(
                    NormalizedWeight(weight, own, _weight_norm_stack(wrapper, weight, own))
                )
        return tuple(found)


def _weight_norm_stack(wrapper: Any, weight: Variable, own: dict[str, Variable]) -> Shape | None:
    shape = np.shape(weight.value)
    if "scale" in own:
        return shape[: np.ndim(own["scale"].value) - len(kept_axes(wrapper.feature_axes, shape))]
    rank = getattr(wrapper, "weight_rank", None)  # which Flax's wrapper does not record
    return None if rank is None else shape[: len(shape) - rank]


def _children(node: object) -> list[tuple[str, object]]:
    if isinstance(node, nnx.Pytree):
        return list(vars(node).items())
    if isinstance(node, dict):
        return [(str(name), child) for name, child in node.items()]
    if isinstance(node, list | tuple):
        return [(str(index), child) for index, child in enumerate(node)]
    # One level of any other pytree. A leaf gives itself, with no keys.
    children = jax.tree.leaves_with_path(node, is_leaf=lambda each: each is not node)
    return [(jax.tree_util.keystr(keys, simple=True), child) for keys, child in children if keys]


def _built_shapes(module: Any, kind: kinds.Kind, names: list[str]) -> dict[str, Shape]:
    """The shapes that the constructor gave the variables, before `vmap` or `scan` stacked them."""
    attributes = vars(module)

    def sizes(*wanted: str) -> Shape | None:
        if any(attributes.get(name) is None for name in wanted):
            return None  # a subclass that does not call Flax's constructor
        return tuple(int(size) for name in wanted for size in np.ravel(attributes[name]))

    shapes: dict[str, Shape | None]
    if kind is kinds.GROUP_NORM:
        shapes = dict.fromkeys(names, (module.num_groups * module.group_size,))
    elif kind.role == "norm":
        shapes = dict.fromkeys(names, sizes("num_features"))
    elif kind is kinds.LINEAR:
        shapes = {"kernel": sizes("in_features", "out_features"), "bias": sizes("out_features")}
    elif kind is kinds.EMBED:
        shapes = {"embedding": sizes("num_embeddings", "features")}
    elif kind is kinds.EINSUM:
        shapes = {"kernel": sizes("kernel_shape"), "bias": sizes("bias_shape")}
    else:
        shapes = {"kernel": sizes("kernel_shape"), "bias": sizes("out_features")}
    return {name: shape for name, shape in shapes.items() if name in names and shape is not None}
