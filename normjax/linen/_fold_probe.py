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
from normjax._layers.running import RunningStats
from normjax._tools.folding.flow import Flow, opaque
from normjax._tools.folding.layers import custom_function, mark_linear, mark_norm, unserved
from normjax._tools.folding.plan import Layer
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

Key = tuple[str, ...]  # a collection, a module's path and a variable's name


@dataclasses.dataclass(frozen=True, eq=False)
class _Site:
    """A layer as the trace met it."""

    module: Any
    variables: list[tuple[str, str]]  # the collection and name of each that it reads
    peculiarity: str | None


class Probe:
    """The data flow of `model.apply(variables, *args, **kwargs)`, and the layers that it meets."""

    def __init__(self, model: nn.Module, variables: Any, args: Any, kwargs: Any) -> None:
        leaves = _leaves(variables)
        self._keys, self._arrays = [key for key, _ in leaves], [leaf for _, leaf in leaves]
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
        owners = {number: _dotted(key[1:-1]) for number, key in enumerate(self._keys)}
        self.flow = Flow(program, self._arrays, owners)

    def layers(self) -> dict[str, Layer]:
        numbers = {(k[0], _dotted(k[1:-1]), k[-1]): number for number, k in enumerate(self._keys)}
        layers: dict[str, Layer] = {}
        for call in self.flow.calls:
            path, site = call.mark.layer, call.facts["site"]
            own = {name: numbers.get((group, path, name), -1) for group, name in site.variables}
            arrays = {name: self._arrays[number] for name, number in own.items() if number >= 0}
            is_norm = isinstance(site.module, nn.BatchNorm) and FOLDED not in own
            layer = Layer(site.module, is_norm, arrays, list(own.values()), site.peculiarity)
            first = layers.setdefault(path, layer)
            if len({(x.is_norm, getattr(x.module, "epsilon", 0)) for x in (first, layer)}) > 1:
                reason = "shares its scope with another layer"
                layers[path] = first._replace(is_norm=first.is_norm or is_norm, peculiarity=reason)
            elif site.peculiarity:
                layers[path] = layer
        for group, path, name in numbers:
            is_running_norm = all((STATS, path, each) in numbers for each in RunningStats._fields)
            if (group, name) == (STATS, "var") and not is_running_norm:
                layers.setdefault(path, Layer(None, True, {}, [], self._custom_norms.get(path)))
        return layers

    def _interceptor(self, proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module, function = context.module, context.orig_method.func
        if self._muted or module.scope is None or module.is_initializing():
            return proceed(*args, **kwargs)
        if function in LINEAR_CALLS and not isinstance(module, nn.ConvLocal):
            return self._call_linear(module, LINEAR_CALLS[function], proceed, args, kwargs)
        if function in NORM_CALLS:
            return self._call_norm(module, proceed, args, kwargs)
        if isinstance(module, nn.BatchNorm) and context.method_name == "__call__":
            reason = f"is a {type(module).__name__}, which has its own `__call__`"
            self._custom_norms[_dotted(module.path)] = reason
        return proceed(*args, **kwargs)

    def _call_linear(self, module: Any, kind: Any, proceed: Any, args: Any, kwargs: Any) -> Any:
        if has_new_bias(module) and FOLDED not in _ACTIVE.value:
            raise ValueError(
                f"`{_dotted(module.path)}` has `use_bias=False`, but the variables hold a bias for "
                "it, which a folded model would use. Remove it, or pass the model that it is for."
            )
        biased = module.use_bias or has_new_bias(module)
        names = [("params", "kernel"), *[("params", "bias")] * biased]
        values, facts = self._read(module, proceed, names)
        if facts["site"].peculiarity:
            return mark(proceed(*args, **kwargs), [], (), **facts)

        def call_blank() -> Any:
            # Blank variables leave the mark as the only reader of the real ones.
            blank = jax.tree.map(jnp.zeros_like, module.variables)
            return facts["site"].module.apply(blank, *args, method=kind.__call__, **kwargs)

        self._muted = True
        try:
            return mark_linear(module, opaque(call_blank), values, args, kwargs, **facts)
        finally:
            self._muted = False

    def _call_norm(self, module: Any, proceed: Any, args: Any, kwargs: Any) -> Any:
        x, training, options = read_call(module, *args, **kwargs)
        names = [(STATS, "mean"), (STATS, "var")]
        names += [("params", name) for name in ("scale", "bias") if getattr(module, f"use_{name}")]
        if module.has_variable("params", FOLDED):
            names = [("params", FOLDED)]
        values, facts = self._read(module, proceed, names)
        x = mark_norm(module, jnp.asarray(x), values, training, options, **facts)
        others = {name: value for name, value in kwargs.items() if name != "x"}
        call = functools.partial(proceed, x, *args[1:], **others)
        if facts["site"].peculiarity or unserved(module, options):
            return call()
        # Only the result's type matters, and what it depends on. Training would write variables.
        if training:
            return opaque(lambda: stand_in(module, x, options))
        dtype = jax.eval_shape(call).dtype
        return opaque(lambda: stand_in(module, x, options).astype(dtype))

    def _read(self, module: Any, proceed: Any, names: list[Any]) -> tuple[list[Any], Any]:
        values = [nn.meta.unbox(module.get_variable(*name)) for name in names]
        reason = custom_function(module, promote_dtype)
        if type(module).param is not nn.Module.param:
            reason = f"is a {type(module).__name__}, which reads its variables in its own way"
        if _depth(proceed) > _ACTIVE.value[::-1].index(self._key):
            reason = "runs under `nn.intercept_methods`, which may change its arithmetic"
        if not all(jnp.issubdtype(getattr(v, "dtype", int), jnp.inexact) for v in values):
            reason = "has variables that are missing or are not floating-point arrays"
        site = _Site(module.clone(parent=None, name=None), names, reason)
        return [] if reason else values, {"layer": _dotted(module.path), "site": site}


def _depth(proceed: Callable[..., Any]) -> int:
    """How many more interceptors, normjax's or not, a call has to pass."""
    return 1 + _depth(proceed.__wrapped__) if hasattr(proceed, "__wrapped__") else 0


def _leaves(variables: Any) -> list[tuple[Key, Any]]:
    return [
        (tuple(entry.key for entry in path if isinstance(entry, jax.tree_util.DictKey)), leaf)
        for path, leaf in jax.tree.leaves_with_path(variables)
    ]


def _dotted(path: Key) -> str:
    return ".".join(map(str, path))
