"""What `check_gradients` was asked to check, in the one form that the pipeline takes."""

import dataclasses
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from normjax.verify._inputs import pytorch
from normjax.verify._inputs.arguments import Arguments, OfLeaves, as_real, owner_of
from normjax.verify._inputs.leaves import (
    Function,
    Leaf,
    Value,
    Wrt,
    choose,
    flatten,
    is_float,
    match_gradients,
)
from normjax.verify._programs.runner import FlatFunction


@dataclasses.dataclass(frozen=True)
class Case:
    """A function of real arrays, and the arrays to check it at."""

    names: Sequence[str]
    arrays: Sequence[Array]
    function: FlatFunction
    reference: FlatFunction | None = None
    notes: Sequence[str] = ()
    is_pytorch: bool = False


def make_case(
    fn: Function,
    args: Sequence[Value],
    reference: Function | None = None,
    backward: Function | None = None,
    wrt: Wrt = None,
) -> Case:
    arguments = Arguments(fn, args)
    arguments.chosen, notes = choose(arguments.leaves, arguments.names, wrt)
    flat_reference = None
    if reference is not None:
        shares_state = _settle_parameters(arguments, reference, notes)
        bound = arguments.bind(reference, shares_state=shares_state)
        flat_reference = arguments.flat_in_any_framework(bound)

    function = _with_advice(arguments.bind(fn, shares_state=True))
    is_pytorch = arguments.takes_tensors(function)
    if is_pytorch:
        function = _in_pytorch(arguments, function, backward)
    elif backward is not None:
        function = _in_jax(arguments, function, backward)
    names = [leaf.name for leaf in arguments.chosen_leaves]
    arrays = [as_real(x) for x in arguments.arrays()]
    return Case(names, arrays, arguments.flat(function), flat_reference, notes, is_pytorch)


def _settle_parameters(arguments: Arguments, reference: Function, notes: list[str]) -> bool:
    """Whether the reference can run with fn's parameters. If not, they are no longer chosen."""

    def shapes(leaves: Sequence[Leaf]) -> list[tuple[str, tuple[int, ...]]]:
        return [(leaf.name, tuple(getattr(leaf.value, "shape", ()))) for leaf in leaves]

    own = [leaf for leaf in arguments.leaves if leaf.position == arguments.count]
    theirs, _ = flatten([owner_of(reference)], ["self"])
    if own and shapes(own) == shapes(theirs):
        notes.append("The reference ran with fn's parameters in place of its own.")
        return True
    others = [i for i in arguments.chosen if arguments.leaves[i].position < arguments.count]
    if not others:
        raise ValueError(
            "To check a module's parameters, reference must be a module with parameters of the "
            "same names and shapes. Or pass the module as an argument to both functions."
        )
    if others != arguments.chosen:
        notes.append("fn's parameters were not checked, since the reference does not have them.")
        arguments.chosen = others
    return False


def _with_advice(function: OfLeaves) -> OfLeaves:
    def advised(values: Sequence[Value]) -> Value:
        try:
            return function(values)
        except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:
            error.add_note(
                "fn changes an NNX module that it closes over. Pass the module as an argument, as "
                "in check_gradients(lambda model, x: model(x), model, x), and the check will work "
                "on a copy."
            )
            raise

    return advised


def _in_jax(arguments: Arguments, function: OfLeaves, backward: Function) -> OfLeaves:
    def pull_back(values: Sequence[Value], cotangent: Value) -> tuple[list[Array]]:
        pairs = zip(_call_backward(arguments, backward, cotangent, values), values, strict=True)
        return ([jnp.asarray(gradient).astype(x.dtype) for gradient, x in pairs],)

    ruled = jax.custom_vjp(function)
    ruled.defvjp(lambda values: (function(values), values), pull_back)
    return ruled


def _in_pytorch(arguments: Arguments, function: OfLeaves, backward: Function | None) -> OfLeaves:
    if backward is None:
        return arguments.bridged(function)

    def pull_back(values: Sequence[Value], cotangents: Sequence[Value]) -> list[Value]:
        supply = iter(cotangents)
        cotangent = jax.tree.map(lambda y: next(supply) if is_float(y) else None, function(values))
        gradients = _call_backward(arguments, backward, cotangent, values)
        return [each if pytorch.is_tensor(each) else jnp.asarray(each) for each in gradients]

    return arguments.bridged(function, pull_back)


def _call_backward(
    arguments: Arguments, backward: Function, cotangent: Value, values: Sequence[Value]
) -> list[Value]:
    """The gradients of the chosen leaves, from a backward pass that the user wrote."""
    returned = backward(cotangent, *arguments.around(values)[: arguments.count])
    names = arguments.names[: arguments.count]
    by_name = match_gradients(returned, arguments.leaves, names, "backward must return")
    gradients = []
    for leaf, x in zip(arguments.chosen_leaves, values, strict=True):
        gradient = by_name.get(leaf.name)
        if gradient is None:
            raise ValueError(
                f"backward returned no gradient for {leaf.name}. Return one, or list the arguments "
                "to check in wrt."
            )
        if jnp.shape(gradient) != x.shape:
            raise ValueError(
                f"backward must return a gradient of shape {tuple(x.shape)} for {leaf.name}, but "
                f"returned one of shape {tuple(jnp.shape(gradient))}."
            )
        gradients.append(gradient)
    return gradients
