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
from normjax._tools.folding.flow import Flow, opaque
from normjax._tools.folding.layers import custom_function, mark_linear, mark_norm
from normjax._tools.folding.plan import Layer
from normjax.nnx._batch_norm import BatchNorm
from normjax.nnx._fold_layer import FoldedNorm, trains

LINEAR = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose)
_KNOWN_CALLS = [kind.__call__ for kind in (*LINEAR, nnx.BatchNorm, BatchNorm, FoldedNorm)]
_ARRAYS = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def find_layers(model: Any) -> dict[str, Any]:
    """The layers that folding is about, by path. A clone gives the same order."""
    return {
        ".".join(map(str, path)): node
        for path, node in nnx.iter_graph(model, graph=True)
        if isinstance(node, (*LINEAR, nnx.BatchNorm, FoldedNorm))
    }


def variables_of(layer: Any) -> dict[str, nnx.Variable]:
    """The variables that folding would read or rewrite."""
    names = ("kernel", "bias") if isinstance(layer, LINEAR) else ("mean", "var", "scale", "bias")
    return {name: getattr(layer, name) for name in names if getattr(layer, name, None) is not None}


def peculiarity(layer: Any) -> str | None:
    """Says why a layer's arithmetic may not be the standard one, or None if it is."""
    if type(layer).__call__ not in _KNOWN_CALLS:
        return f"is a {type(layer).__name__}, which has its own `__call__`"
    for variable in variables_of(layer).values():
        value = variable.get_raw_value() if isinstance(variable, nnx.Variable) else None
        if not (isinstance(value, _ARRAYS) and jnp.issubdtype(value.dtype, jnp.inexact)):
            return "has weights that are not variables holding floating-point arrays"
    return custom_function(layer, promote_dtype)


def describe(model: Any) -> tuple[dict[str, Layer], list[nnx.Variable]]:
    """The layers by path, and the variables of the standard ones as `Flow` counts them."""
    layers = {}
    watched: dict[int, tuple[int, nnx.Variable]] = {}
    for path, layer in find_layers(model).items():
        reason = peculiarity(layer)
        variables = {} if reason else variables_of(layer)
        arrays = {name: variable.get_raw_value() for name, variable in variables.items()}
        numbers = [watched.setdefault(id(v), (len(watched), v))[0] for v in variables.values()]
        layers[path] = Layer(layer, isinstance(layer, nnx.BatchNorm), arrays, numbers, reason)
    return layers, [variable for _, variable in watched.values()]


def probe(model: Any, run: Callable[[Any], Any]) -> Flow:
    """Traces `run(model)`, leaving the model as it is."""
    graph, state = nnx.split(model, graph=True)
    arrays = [variable.get_raw_value() for variable in describe(model)[1]]
    # A model made by `eval_shape` has no values, so its other variables are traced too.
    shapes = list(filter(_is_shape, jax.tree.leaves(state)))

    def program(values: list[jax.Array]) -> tuple[list[jax.Array], list[Any]]:
        others = values[len(arrays) :]
        rest = iter(others)
        own = jax.tree.map(lambda x: next(rest) if _is_shape(x) else x, state)
        copy = nnx.merge(graph, own, copy=True)
        layers, watched = describe(copy)
        for path, layer in layers.items():
            layer.module._fold_path = path
            kind = _marking(layer.module.__class__, standard=layer.peculiarity is None)
            object.__setattr__(layer.module, "__class__", kind)
        for variable, value in zip(watched, values, strict=False):
            variable.set_raw_value(value)
        result = run(copy)
        # What the model keeps, as `sow` does, is as visible as what it returns.
        skipped = set(map(id, watched))
        kept = [
            node.get_raw_value() if isinstance(node, nnx.Variable) else node
            for _, node in nnx.iter_graph((copy, result), graph=True)
            if id(node) not in skipped and not isinstance(node, nnx.Pytree | dict | list | tuple)
        ]
        visible = [x for x in jax.tree.leaves(kept) if isinstance(x, jax.core.Tracer)]
        return [variable.get_raw_value() for variable in watched] + others, visible

    return Flow(program, arrays + shapes)


def _is_shape(leaf: Any) -> bool:
    return isinstance(leaf, jax.ShapeDtypeStruct)


@functools.cache
def _marking(kind: Any, standard: bool) -> type:
    """A subclass of `kind` that marks a linear layer's output, or a norm's input."""

    def call_blank(layer: Any, *args: Any, **kwargs: Any) -> jax.Array:
        # Blank variables leave the mark as the only reader of the real ones.
        def compute() -> jax.Array:
            blank = nnx.clone(layer, graph=True)
            for variable in variables_of(blank).values():
                variable.set_raw_value(jnp.zeros_like(variable.get_raw_value()))
            return kind.__call__(blank, *args, **kwargs)

        return opaque(compute)

    def values(layer: Any) -> list[jax.Array]:
        return [variable[...] for variable in variables_of(layer).values()]

    def call_linear(self: Any, *args: Any, **kwargs: Any) -> jax.Array:
        y = call_blank(self, *args, **kwargs)
        return mark_linear(self, y, values(self), args, kwargs, layer=self._fold_path)

    def call_norm(self: Any, x: Any, use_running_average: Any = None, **options: Any) -> jax.Array:
        training = trains(self, use_running_average)
        x = mark_norm(self, jnp.asarray(x), values(self), training, options, layer=self._fold_path)
        return call_blank(self, x, use_running_average, **options)

    def call_peculiar(self: Any, *args: Any, **kwargs: Any) -> Any:
        y = kind.__call__(self, *args, **kwargs)
        # Marked only so that the report can name this layer.
        return mark(y, [], (), layer=self._fold_path) if isinstance(y, jax.Array) else y

    usual = call_linear if issubclass(kind, LINEAR) else call_norm
    return type(kind)(kind.__name__, (kind,), {"__call__": usual if standard else call_peculiar})
