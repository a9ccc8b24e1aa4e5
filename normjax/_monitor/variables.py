"""The arrays that `monitor_grad` differentiates, as each framework's own `grad` chooses them."""

import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from normjax._calls.nnx_objects import is_nnx_object
from normjax._calls.tracing import is_array


class Variables:
    """Takes them out of a call's positional arguments, and puts them back.

    Attributes:
        arrays: Those to differentiate.
        paths: Where each of them lies in its argument.
        rest: The arguments without them, but with their NNX models whole.
    """

    def __init__(self, args: Sequence[Any], argnums: Any) -> None:
        self._is_several = isinstance(argnums, Sequence)
        chosen = [_position_and_filter(each, len(args)) for each in _listed(argnums)]
        self._positions = [position for position, _ in chosen]
        if not chosen or len(set(self._positions)) != len(chosen):
            raise ValueError(f"argnums must name one argument or more, each once, got {argnums}.")
        self.rest = list(args)
        trees = []
        seen: set[int] = set()
        for position, kind in chosen:
            tree, self.rest[position] = _divided(args[position], kind, seen)
            trees.append(tree)
        leaves, self._structure = jax.tree.flatten_with_path(trees)
        self.paths: list[KeyPath] = [path[1:] for path, _ in leaves]
        self.arrays = [self._checked(path, leaf) for path, leaf in leaves]

    def merged(self, arrays: Sequence[jax.Array], rest: Sequence[Any]) -> list[Any]:
        """The arguments, with these arrays."""
        args = list(rest)
        trees = jax.tree.unflatten(self._structure, arrays)
        for position, tree in zip(self._positions, trees, strict=True):
            args[position] = jax.tree.map(_joined, args[position], tree, is_leaf=_is_whole_or_none)
        return args

    def shaped(self, gradients: Sequence[jax.Array]) -> Any:
        """The arrays' gradients, as the caller expects them."""
        trees = jax.tree.unflatten(self._structure, gradients)
        return tuple(trees) if self._is_several else trees[0]

    def _checked(self, path: KeyPath, leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Ref):
            where = self._described(path)
            raise TypeError(f"Only arrays have gradients, but {where} is a ref. Pass its value.")
        is_number = is_array(leaf) or isinstance(leaf, numbers.Number)
        if not (is_number and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)):
            raise TypeError(
                f"Only floating-point values have gradients, but {self._described(path)} is "
                f"{getattr(leaf, 'dtype', type(leaf).__name__)}. Pass it in another argument."
            )
        return jnp.asarray(leaf)

    def _described(self, path: KeyPath) -> str:
        return f"argument {self._positions[path[0].idx]}{jax.tree_util.keystr(path[1:])}"


def _listed(argnums: Any) -> Sequence[Any]:
    return argnums if isinstance(argnums, Sequence) else [argnums]


def _position_and_filter(argnum: Any, count: int) -> tuple[int, Any]:
    """`argnum` is a position, or an `nnx.DiffState`."""
    position = operator.index(getattr(argnum, "argnum", argnum))
    if not -count <= position < count:
        raise TypeError(
            f"argnums names argument {position}, but the call has {count} positional arguments."
        )
    return position % count, getattr(argnum, "filter", None)


def _divided(argument: Any, kind: Any, seen: set[int]) -> tuple[Any, Any]:
    """What is differentiated of an argument, and the rest of it. Each has None for the other.

    `seen` gathers the ids of NNX variables. One that models share is the first's, as in `nnx.grad`.
    """

    def is_new(path: Any, variable: Any) -> bool:
        return id(variable) not in seen

    def differentiated(part: Any) -> Any:
        if _is_nnx_model(part):
            nnx = sys.modules["flax.nnx"]
            state = nnx.state(part, nnx.All(nnx.Param if kind is None else kind, is_new))
            seen.update(id(variable) for _, variable in nnx.to_flat_state(state))
            return state
        if _is_equinox_model(part):
            return jax.tree.map(lambda leaf: leaf if _is_inexact(leaf) else None, part)
        return part

    def rest(part: Any) -> Any:
        if _is_equinox_model(part):
            return jax.tree.map(lambda leaf: None if _is_inexact(leaf) else leaf, part)
        return part if _is_nnx_model(part) else None

    def is_model(part: Any) -> bool:
        return _is_nnx_model(part) or _is_equinox_model(part)

    if not any(map(is_model, jax.tree.leaves(argument, is_leaf=is_model))):
        return argument, None
    return tuple(jax.tree.map(f, argument, is_leaf=is_model) for f in (differentiated, rest))


def _joined(rest: Any, differentiated: Any) -> Any:
    if _is_nnx_model(rest):
        sys.modules["flax.nnx"].update(rest, differentiated)
    return differentiated if rest is None else rest


def _is_whole_or_none(value: Any) -> bool:
    return value is None or _is_nnx_model(value)


def _is_nnx_model(value: Any) -> bool:
    return is_nnx_object(value) and not isinstance(value, sys.modules["flax.nnx"].Variable)


def _is_equinox_model(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("equinox"), "Module", ()))


def _is_inexact(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)
