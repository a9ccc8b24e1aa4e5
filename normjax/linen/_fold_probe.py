"""Traces a Linen model while its layers mark their calls."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.dtypes import promote_dtype

from normjax._jax.marks import mark
from normjax._jax.shapes import traceable
from normjax._tools.folding.flow import Flow, opaque
from normjax._tools.folding.layers import custom_function, mark_linear, mark_norm, unserved
from normjax._tools.folding.plan import Candidate, Candidates
from normjax._tools.view.model import Module
from normjax._tools.view.paths import dotted
from normjax.linen._calls import STATS
from normjax.linen._fold_layer import (
    FOLDED,
    LINEAR_CALLS,
    NORM_CALLS,
    has_new_bias,
    read_call,
    stand_in,
)
from normjax.linen._intercept import _ACTIVE, intercept
from normjax.linen._tracing import Key
from normjax.linen._view import Variables, view_of_statistics


@dataclasses.dataclass(frozen=True, eq=False)
class _Met:
    """A layer as the trace met it."""

    module: Module
    variables: list[tuple[str, str]]  # the collection and name of each that it reads
    peculiarity: str | None


class Probe:
    """The data flow of `model.apply(variables, *args, **kwargs)`, and the layers that it meets."""

    def __init__(self, model: nn.Module, variables: Variables, args: Any, kwargs: Any) -> None:
        leaves = _leaves(variables)
        self._keys, self._arrays = [key for key, _ in leaves], [leaf for _, leaf in leaves]
        self._numbers = {
            (key[0], dotted(key[1:-1]), key[-1]): number for number, key in enumerate(self._keys)
        }
        stored = view_of_statistics({STATS: variables.get(STATS, {})})
        norms = stored.select(lambda kind: kind.folding == "folds")
        self._stored_norms = [dotted(layer.path) for layer in norms]
        self._custom_norms: dict[str, str] = {}
        self._muted = False

        def program(values: list[Any]) -> tuple[list[Any], list[Any]]:
            own_args, own_kwargs = jax.tree.map(traceable, (args, kwargs))
            # A key of its own, or `nn.jit` would skip the layers that an earlier probe has met.
            self._key = object()
            with intercept(self._interceptor, self._key):
                given = jax.tree.unflatten(jax.tree.structure(variables), values)
                result = model.apply(given, *own_args, **own_kwargs)
            mutated = {}
            if kwargs.get("mutable", False) is not False:
                result, state = result
                mutated = dict(_leaves(state))
            after = [mutated.pop(key, value) for key, value in zip(self._keys, values, strict=True)]
            kept = jax.tree.leaves((result, list(mutated.values())))
            return after, [x for x in kept if isinstance(x, jax.core.Tracer)]

        # `nn.jit` traces one of several like blocks, so only its variables tell which one runs.
        owners = {number: dotted(key[1:-1]) for number, key in enumerate(self._keys)}
        self.flow = Flow(program, self._arrays, owners)

    def layers(self) -> Candidates:
        """The layers that the trace met, and the batch norms that it did not."""
        layers: Candidates = {}
        for call in self.flow.calls:
            path = call.mark.layer
            layer = self._candidate(path, call.facts["met"])
            first = layers.setdefault(path, layer)
            if first.is_norm != layer.is_norm or _epsilon(first) != _epsilon(layer):
                is_norm, reason = (
                    first.is_norm or layer.is_norm,
                    "shares its scope with another layer",
                )
                layers[path] = first._replace(is_norm=is_norm, peculiarity=reason)
            elif layer.peculiarity:
                layers[path] = layer
        for path in (*self._stored_norms, *self._custom_norms):
            layers.setdefault(path, Candidate(None, True, {}, [], self._custom_norms.get(path)))
        return layers

    def _candidate(self, path: str, met: _Met) -> Candidate:
        # -1 stands for a variable that the layer reads, and that is not stored under its path.
        own = {name: self._numbers.get((group, path, name), -1) for group, name in met.variables}
        arrays = {name: self._arrays[number] for name, number in own.items() if number >= 0}
        is_norm = isinstance(met.module, nn.BatchNorm) and FOLDED not in own
        return Candidate(met.module, is_norm, arrays, list(own.values()), met.peculiarity)

    def _interceptor(
        self, proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        module, function = context.module, context.orig_method.func
        if self._muted or module.scope is None or module.is_initializing():
            return proceed(*args, **kwargs)
        if function in LINEAR_CALLS and not isinstance(module, nn.ConvLocal):
            return self._call_linear(module, LINEAR_CALLS[function], proceed, args, kwargs)
        if function in NORM_CALLS:
            return self._call_norm(module, proceed, args, kwargs)
        if isinstance(module, nn.BatchNorm) and context.method_name == "__call__":
            reason = f"is a {type(module).__name__}, which has its own `__call__`"
            self._custom_norms[dotted(module.path)] = reason
        return proceed(*args, **kwargs)

    def _call_linear(
        self, module: Module, cls: Any, proceed: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if has_new_bias(module) and FOLDED not in _ACTIVE.value:
            raise ValueError(
                f"`{dotted(module.path)}` has `use_bias=False`, but the variables hold a bias for "
                "it, which a folded model would use. Remove it, or pass the model that it is for."
            )
        names = [("params", "kernel")]
        if module.use_bias or has_new_bias(module):
            names.append(("params", "bias"))
        values, facts = self._read(module, proceed, names)
        if facts["met"].peculiarity:
            return mark(proceed(*args, **kwargs), [], (), **facts)

        def call_blank() -> Any:
            # Blank variables leave the mark as the only reader of the real ones.
            blank = jax.tree.map(jnp.zeros_like, module.variables)
            return facts["met"].module.apply(blank, *args, method=cls.__call__, **kwargs)

        self._muted = True
        try:
            return mark_linear(module, opaque(call_blank), values, args, kwargs, **facts)
        finally:
            self._muted = False

    def _call_norm(
        self, module: Module, proceed: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        x, training, options = read_call(module, *args, **kwargs)
        names = [(STATS, "mean"), (STATS, "var")]
        names += [("params", name) for name in ("scale", "bias") if getattr(module, f"use_{name}")]
        if module.has_variable("params", FOLDED):
            names = [("params", FOLDED)]
        values, facts = self._read(module, proceed, names)
        x = mark_norm(module, jnp.asarray(x), values, training, options, **facts)
        others = {name: value for name, value in kwargs.items() if name != "x"}
        call = functools.partial(proceed, x, *args[1:], **others)
        if facts["met"].peculiarity or unserved(module, options):
            return call()
        # Only the result's type matters, and what it depends on. Training would write variables.
        if training:
            return opaque(lambda: stand_in(module, x, options))
        dtype = jax.eval_shape(call).dtype
        return opaque(lambda: stand_in(module, x, options).astype(dtype))

    def _read(
        self, module: Module, proceed: Callable[..., Any], names: list[Any]
    ) -> tuple[list[Any], Any]:
        values = [nn.meta.unbox(module.get_variable(*name)) for name in names]
        reason = custom_function(module, promote_dtype)
        if type(module).param is not nn.Module.param:
            reason = f"is a {type(module).__name__}, which reads its variables in its own way"
        ours_inside = _ACTIVE.value[::-1].index(self._key)
        if _depth(proceed) > ours_inside:
            reason = "runs under `nn.intercept_methods`, which may change its arithmetic"
        if not all(jnp.issubdtype(getattr(v, "dtype", int), jnp.inexact) for v in values):
            reason = "has variables that are missing or are not floating-point arrays"
        met = _Met(module.clone(parent=None, name=None), names, reason)
        return [] if reason else values, {"layer": dotted(module.path), "met": met}


def _epsilon(layer: Candidate) -> float | None:
    return getattr(layer.module, "epsilon", None)


def _depth(proceed: Callable[..., Any]) -> int:
    """How many more interceptors, normjax's or not, a call has to pass."""
    return 1 + _depth(proceed.__wrapped__) if hasattr(proceed, "__wrapped__") else 0


def _leaves(variables: Any) -> list[tuple[Key, Any]]:
    return [
        (tuple(entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey)), leaf)
        for path, leaf in jax.tree.leaves_with_path(variables)
    ]
