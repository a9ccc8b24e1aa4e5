"""Takes a call's arguments apart into named leaves, and chooses those to differentiate."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from normjax.verify._inputs import pytorch
from normjax.verify._programs.traces import is_inexact

if TYPE_CHECKING:
    from flax import nnx

Value = Any  # whatever a user passes: an array or a tensor, a number, a string, a module
Function = Callable[..., Value]
Wrt = str | int | Sequence[str | int] | None
_Build = Callable[[Iterator[Value]], Value]  # takes as many leaves as it needs


@dataclasses.dataclass(frozen=True)
class Leaf:
    position: int  # of the argument that holds it
    name: str
    value: Value
    in_module: bool = False


def is_float(value: object) -> bool:
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return is_inexact(value.dtype)
    return pytorch.is_float(value)


def is_module(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")  # whoever holds a module has imported it
    is_nnx = nnx is not None and isinstance(value, nnx.Module | nnx.Rngs)
    return is_nnx or pytorch.is_module(value)


def parameters_of(fn: Function) -> list[inspect.Parameter]:
    signature = inspect.signature(fn.forward if pytorch.is_module(fn) else fn)
    return list(signature.parameters.values())


def argument_names(fn: Function, count: int) -> list[str]:
    try:
        parameters = parameters_of(fn)
    except (TypeError, ValueError):  # as for some built-in functions
        parameters = []
    names, rest = [], "args"
    for parameter in parameters:
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
        elif parameter.kind == parameter.VAR_POSITIONAL:
            rest = parameter.name
    names += [f"{rest}[{index}]" for index in range(count - len(names))]
    return names[:count]


def flatten(
    args: Sequence[Value], names: Sequence[str]
) -> tuple[list[Leaf], Callable[[Sequence[Value]], list[Value]]]:
    """The leaves of the arguments, and a function that builds fresh arguments from new leaves."""
    paths, tree = jax.tree.flatten_with_path(list(args), is_leaf=is_module)
    leaves: list[Leaf] = []
    builders: list[_Build] = []
    for (first, *path), value in paths:
        name = names[first.idx] + jax.tree_util.keystr(tuple(path))
        if is_module(value):
            split = pytorch.split_module if pytorch.is_module(value) else _split_nnx_module
            parameters, build = split(value)
            leaves += [Leaf(first.idx, f"{name}.{key}", x, True) for key, x in parameters.items()]
            builders.append(build)
        else:
            leaves.append(Leaf(first.idx, name, value))
            builders.append(next)

    def rebuild(values: Sequence[Value]) -> list[Value]:
        supply = iter(values)
        return jax.tree.unflatten(tree, [build(supply) for build in builders])

    return leaves, rebuild


def _split_nnx_module(module: "nnx.Module") -> tuple[dict[str, Value], _Build]:
    """An NNX module's parameters, and a function that makes a copy of it around new ones."""
    from flax import nnx

    graph, state, *rest = nnx.split(module, nnx.Param, ...)
    paths, tree = jax.tree.flatten_with_path(state)
    parameters = {}
    for path, x in paths:
        key = jax.tree_util.keystr(path, simple=True, separator=".")
        parameters[key.removesuffix(".value")] = x

    def build(supply: Iterator[Value]) -> nnx.Module:
        values = jax.tree.unflatten(tree, [next(supply) for _ in paths])
        return nnx.merge(graph, values, *rest, copy=True)

    return parameters, build


def choose(leaves: list[Leaf], names: list[str], wrt: Wrt) -> tuple[list[int], list[str]]:
    """The indices of the leaves to differentiate, and notes on the floats that are left out."""
    arrays = [i for i, leaf in enumerate(leaves) if is_float(leaf.value) and all(leaf.value.shape)]
    numbers = [i for i, leaf in enumerate(leaves) if type(leaf.value) in (float, complex)]
    if wrt is not None:
        return _named(leaves, sorted(arrays + numbers), names, wrt), []

    frozen = _frozen(leaves, arrays)
    chosen = [index for index in arrays if index not in frozen] or numbers
    if not chosen:
        raise ValueError(
            "There is nothing to differentiate: no argument holds a non-empty floating-point "
            "array. Pass the function's arguments after it, as in check_gradients(fn, x)."
        )
    notes = []
    for kind, indices in [("Python numbers", numbers), ("Tensors without requires_grad", frozen)]:
        left_out = [leaves[index].name for index in indices if index not in chosen]
        if left_out:
            notes.append(f"{kind} held fixed, unless named in wrt: {', '.join(left_out)}.")
    return chosen, notes


def _named(
    leaves: list[Leaf],
    candidates: list[int],
    names: list[str],
    wrt: str | int | Sequence[str | int],
) -> list[int]:
    wanted = [wrt] if isinstance(wrt, str | int) else list(wrt)
    chosen: set[int] = set()
    for each in wanted or [""]:  # an empty list names nothing, which is an error too
        name = names[each] if isinstance(each, int) and 0 <= each < len(names) else each
        prefixes = (f"{name}.", f"{name}[")
        found = [index for index in candidates if f"{leaves[index].name}.".startswith(prefixes)]
        if not found:
            raise ValueError(
                f"wrt must give floating-point arguments by name or position, but got {wrt!r}. "
                f"This call has {', '.join(leaves[index].name for index in candidates) or 'none'}."
            )
        chosen.update(found)
    return sorted(chosen)


def _frozen(leaves: list[Leaf], arrays: list[int]) -> list[int]:
    """Tensors without `requires_grad`: in a module, or where another argument does have it."""
    tensors = {index: leaves[index] for index in arrays if pytorch.is_tensor(leaves[index].value)}
    is_marked = any(leaf.value.requires_grad and not leaf.in_module for leaf in tensors.values())
    frozen = []
    for index, leaf in tensors.items():
        if not leaf.value.requires_grad and (is_marked or leaf.in_module):
            frozen.append(index)
    return frozen


def match_gradients(
    given: Value, leaves: list[Leaf], names: list[str], complaint: str
) -> dict[str, Value]:
    """The leaves of the gradients that a user supplied, by the names of the arguments' leaves.

    There may be one for every argument, or for every floating-point one. One needs no tuple.
    """
    with_floats = {leaf.position for leaf in leaves if is_float(leaf.value)}
    float_names = [name for position, name in enumerate(names) if position in with_floats]
    is_sequence = isinstance(given, tuple | list)
    for gradients in [given, [given]] if is_sequence else [[given]]:
        for owners in (names, float_names):
            if len(owners) == len(gradients):
                return {leaf.name: leaf.value for leaf in flatten(gradients, owners)[0]}
    raise ValueError(
        f"{complaint} a tuple with a gradient for each of ({', '.join(float_names)}), "
        f"but got {f'{len(given)} values' if is_sequence else 'a single value'}."
    )
