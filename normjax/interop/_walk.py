"""Lists the layers and the loose variables of an NNX or a Linen model."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import core, nnx, traverse_util
from flax import linen as nn

from normjax._jax.shapes import traceable
from normjax.interop._layer import (
    NORMS,
    Layer,
    describe_nnx,
    kind_of,
    nnx_variables,
    tensor_names,
)
from normjax.linen._intercept import intercept

Path = tuple[str, ...]


class Slot(NamedTuple):
    """A variable. Shared ones have equal handles."""

    handle: Any
    value: Any


class Part(NamedTuple):
    """A layer with its variables, or with `layer=None` a loose variable, whose name is `""`."""

    path: Path
    layer: Layer | None
    slots: dict[str, Slot]
    updates: Slot | None = None  # a batch norm's count, if it keeps one

    @property
    def depth(self) -> int:
        """How many leading axes of a layer's variables hold a stack of layers."""
        shapes = self.layer.shapes if self.layer else {}
        return next((len(self.slots[n].value.shape) - len(s) for n, s in shapes.items()), 0)


def nnx_parts(model: nnx.Module) -> tuple[list[Part], dict[int, nnx.Variable]]:
    """The parts, once for each path that leads to them, and the variables by handle."""
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be an `nnx.Module`, but is a {type(model).__name__}. Linen models have "
            "`load_torch_variables` and `export_torch_variables`."
        )
    variables: dict[int, nnx.Variable] = {}

    def slot(variable: nnx.Variable) -> Slot:
        variables[id(variable)] = variable
        return Slot(id(variable), variable.get_raw_value())

    def visit(node: Any, path: Path, parents: tuple[int, ...], in_norm: bool) -> Iterator[Part]:
        if isinstance(node, nnx.Param if in_norm else nnx.Param | nnx.BatchStat):
            yield Part(path, None, {"": slot(node)})
        if id(node) in parents:
            return
        own = {}
        if isinstance(node, nnx.Module) and (kind := kind_of(node)):
            own, in_norm = nnx_variables(node, kind), kind in NORMS
            slots, updates = {name: slot(v) for name, v in own.items()}, nnx_updates(node)
            yield Part(
                path, describe_nnx(node, kind), slots, None if updates is None else slot(updates)
            )
        for name, child in _children(node):
            if name not in own:
                yield from visit(child, (*path, str(name)), (*parents, id(node)), in_norm)

    return list(visit(model, (), (), False)), variables


def nnx_updates(module: Any) -> nnx.Variable | None:
    return getattr(module, "updates", None) if isinstance(module, nnx.BatchNorm) else None


def _children(node: Any) -> Any:
    if isinstance(node, nnx.Pytree):
        return vars(node).items()
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, list | tuple) else ()


def flatten(variables: Mapping[str, Any]) -> dict[Path, Any]:
    if not isinstance(variables, Mapping):
        raise TypeError(
            "`variables` must be the mapping that `model.init` returns, but is a "
            f"{type(variables).__name__}."
        )
    return traverse_util.flatten_dict(core.unfreeze(dict(variables)), keep_empty_nodes=True)


def linen_parts(model: nn.Module, flat: dict[Path, Any], args: Any, kwargs: Any) -> list[Part]:
    """The parts, with keys of `flat` as handles. Only a call shows a Linen model's layers."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`model` must be an instance of a Linen module, but is a {type(model).__name__}. NNX "
            "models have `load_torch_model` and `export_torch_model`."
        )
    layers: dict[Path, Layer] = {}

    def record(proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
        result, module = proceed(*args, **kwargs), context.module
        if (kind := kind_of(module)) and module.scope is not None:
            found = {name: module.get_variable(_group(name), name) for name in tensor_names(kind)}
            shapes = {n: np.shape(_unboxed(v)) for n, v in found.items() if v is not None}
            layers[module.path] = Layer(module.clone(parent=None), kind, shapes)
        return result

    def initialize() -> Any:
        own_args, own_kwargs = jax.tree.map(traceable, (args, kwargs))
        return model.init(jax.random.key(0), *own_args, **own_kwargs)

    # `nn.jit` would trace only the first of several like blocks.
    with jax.disable_jit(), intercept(record, object()):
        try:
            expected = flatten(jax.eval_shape(initialize))
        except Exception as error:
            error.add_note("The layers are found by tracing `model.init` on the example arguments.")
            raise
    keys = [k for k, v in flat.items() if k[0] in ("params", "batch_stats") and _is_array(v)]
    if lacking := [k for k in expected if k[0] in ("params", "batch_stats") and k not in flat]:
        raise ValueError(
            f"`variables` lacks {'/'.join(lacking[0])}. Pass all that `model.init` returns, or "
            "`jax.eval_shape` of it."
        )
    slots = {key: Slot(key, _unboxed(flat[key])) for key in keys}
    parts = []
    for path, layer in layers.items():
        own = {name: slots.pop((_group(name), *path, name)) for name in layer.shapes}
        parts.append(Part(path, layer, own, slots.get(("batch_stats", *path, "updates"))))
    norms = {path for path, layer in layers.items() if layer.kind in NORMS}
    return parts + [
        Part(key[1:], None, {"": slot})
        for key, slot in slots.items()
        if key[0] == "params" or not any(key[1:end] in norms for end in range(1, len(key)))
    ]


def _group(name: str) -> str:
    return "batch_stats" if name in ("mean", "var") else "params"


def _unboxed(variable: Any) -> Any:
    # `unbox` would constrain the sharding, which a mere shape cannot have done to it.
    return jax.tree.leaves(variable)[0]


def _is_array(variable: Any) -> bool:
    return variable is not traverse_util.empty_node and len(jax.tree.leaves(variable)) == 1
