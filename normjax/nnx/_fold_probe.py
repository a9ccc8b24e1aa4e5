"""Traces a copy of a model whose layers mark their calls."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from normjax._jax.marks import mark
from normjax._jax.shapes import is_abstract
from normjax._tools.folding.flow import Flow, opaque
from normjax._tools.folding.layers import custom_function, mark_linear, mark_norm
from normjax._tools.folding.plan import Candidate, Candidates
from normjax._tools.view.kinds import KINDS, Kind, kind_of, library_classes
from normjax._tools.view.model import Layer
from normjax._tools.view.paths import dotted
from normjax.nnx._fold_layer import trains
from normjax.nnx._view import view_of

_ARRAYS = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def find_layers(model: nnx.Module) -> dict[str, Layer]:
    """The layers that folding is about, by path. A clone gives the same order."""
    layers = view_of(model).select(lambda kind: kind.folding != "stays")
    return {dotted(layer.path): layer for layer in sorted(layers, key=_place_in_state)}


def _place_in_state(layer: Layer) -> list[tuple[int, str]]:
    """Sorts `layers.2` before `layers.10`."""
    return [(len(name) if name.isdigit() else 0, name) for name in layer.path]


def variables_of(module: nnx.Module, kind: Kind) -> dict[str, nnx.Variable]:
    """The variables that folding would read or rewrite."""
    found = {name: getattr(module, name, None) for name in kind.variables}
    return {name: variable for name, variable in found.items() if variable is not None}


def peculiarity(layer: Layer) -> str | None:
    """Says why a layer's arithmetic may not be the standard one, or None if it is."""
    cls = type(layer.module)
    standard_calls = [base.__call__ for base in library_classes(cls) if _is_declared(base)]
    if cls.__call__ not in standard_calls:
        return f"is a {cls.__name__}, which has its own `__call__`"
    for variable in variables_of(layer.module, layer.kind).values():
        value = variable.get_raw_value() if isinstance(variable, nnx.Variable) else None
        if not (isinstance(value, _ARRAYS) and jnp.issubdtype(value.dtype, jnp.inexact)):
            return "has weights that are not variables holding floating-point arrays"
    return custom_function(layer.module, promote_dtype)


def _is_declared(cls: type) -> bool:
    """Flax has subclasses of its own that compute something else, such as `LoRALinear`."""
    return any(cls.__name__ in kind.classes for kind in KINDS)


def describe(model: nnx.Module) -> tuple[Candidates, list[nnx.Variable]]:
    """The layers by path, and the variables of the standard ones as `Flow` counts them."""
    candidates = {}
    watched: list[nnx.Variable] = []
    numbers: dict[int, int] = {}  # by identity, as layers may share a variable
    for path, layer in find_layers(model).items():
        reason = peculiarity(layer)
        variables = {} if reason else variables_of(layer.module, layer.kind)
        for variable in variables.values():
            if id(variable) not in numbers:
                numbers[id(variable)] = len(watched)
                watched.append(variable)
        candidates[path] = Candidate(
            layer.module,
            is_norm=layer.kind.folding == "folds",
            arrays={name: variable.get_raw_value() for name, variable in variables.items()},
            numbers=[numbers[id(variable)] for variable in variables.values()],
            peculiarity=reason,
        )
    return candidates, watched


def probe(model: nnx.Module, run: Callable[[Any], object]) -> Flow:
    """Traces `run(model)`, leaving the model as it is."""
    graphdef, state = nnx.split(model, graph=True)
    arrays = [variable.get_raw_value() for variable in describe(model)[1]]
    # A model made by `eval_shape` has no values, so its other variables are traced too.
    shapes = [leaf for leaf in jax.tree.leaves(state) if is_abstract(leaf)]

    def program(values: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        for_layers, for_shapes = values[: len(arrays)], values[len(arrays) :]
        unused = iter(for_shapes)
        filled = jax.tree.map(lambda leaf: next(unused) if is_abstract(leaf) else leaf, state)
        copy = nnx.merge(graphdef, filled, copy=True)

        candidates, watched = describe(copy)
        for path, candidate in candidates.items():
            module = candidate.module
            module._fold_path = path
            marking = _marking(module.__class__, kind_of(module), candidate.peculiarity is None)
            object.__setattr__(module, "__class__", marking)
        for variable, value in zip(watched, for_layers, strict=True):
            variable.set_raw_value(value)

        result = run(copy)
        afterwards = [variable.get_raw_value() for variable in watched]
        # What the model keeps, as `sow` does, is as visible as what it returns.
        return afterwards + for_shapes, _tracers_in((copy, result), but=watched)

    return Flow(program, arrays + shapes)


def _tracers_in(graph: object, but: list[nnx.Variable]) -> list[jax.Array]:
    skipped = {id(variable) for variable in but}
    tracers: list[jax.Array] = []
    for _, node in nnx.iter_graph(graph, graph=True):
        if id(node) in skipped or isinstance(node, nnx.Pytree | dict | list | tuple):
            continue
        value = node.get_raw_value() if isinstance(node, nnx.Variable) else node
        tracers += [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, jax.core.Tracer)]
    return tracers


@functools.cache
def _marking(cls: Any, kind: Kind, is_standard: bool) -> type:
    """A subclass of `cls` that marks a linear layer's output, or a norm's input."""

    def call_blank(layer: nnx.Module, *args: Any, **kwargs: Any) -> jax.Array:
        # Blank variables leave the mark as the only reader of the real ones.
        def compute() -> jax.Array:
            blank = nnx.clone(layer, graph=True)
            for variable in variables_of(blank, kind).values():
                variable.set_raw_value(jnp.zeros_like(variable.get_raw_value()))
            return cls.__call__(blank, *args, **kwargs)

        return opaque(compute)

    def values(layer: nnx.Module) -> list[jax.Array]:
        return [variable[...] for variable in variables_of(layer, kind).values()]

    def call_linear(self: Any, *args: Any, **kwargs: Any) -> jax.Array:
        y = call_blank(self, *args, **kwargs)
        return mark_linear(self, y, values(self), args, kwargs, layer=self._fold_path)

    def call_norm(
        self: Any, x: jax.Array, use_running_average: bool | None = None, **options: Any
    ) -> jax.Array:
        training = trains(self, use_running_average)
        x = mark_norm(self, jnp.asarray(x), values(self), training, options, layer=self._fold_path)
        return call_blank(self, x, use_running_average, **options)

    def call_peculiar(self: Any, *args: Any, **kwargs: Any) -> object:
        y = cls.__call__(self, *args, **kwargs)
        # Marked only so that the report can name this layer.
        return mark(y, [], (), layer=self._fold_path) if isinstance(y, jax.Array) else y

    usual = call_linear if kind.folding == "absorbs" else call_norm
    members = {"__call__": usual if is_standard else call_peculiar, "__module__": cls.__module__}
    return type(cls)(cls.__name__, (cls,), members)
