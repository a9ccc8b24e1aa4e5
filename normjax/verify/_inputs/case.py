"""What `check_gradients` was asked to check, in the one form that the pipeline takes."""

import dataclasses
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from normjax.verify._inputs import pytorch
from normjax.verify._inputs.arguments import Arguments, OfLeaves, as_real, owner_of
from normjax.verify._inputs.layouts import BROADCAST, CONTIGUOUS, STRIDED, Layout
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
class Rearranged:
    """A PyTorch function, with one tensor or the cotangents laid out otherwise in memory."""

    description: str  # as in "x is transposed"
    function: FlatFunction
    contiguous: FlatFunction  # the same, with the same values in contiguous tensors
    may_raise: bool  # whether refusing this layout is no fault


@dataclasses.dataclass(frozen=True)
class Case:
    """A function of real arrays, and the arrays to check it at."""

    names: Sequence[str]
    arrays: Sequence[Array]
    function: FlatFunction
    reference: FlatFunction | None = None
    notes: Sequence[str] = ()
    is_pytorch: bool = False
    rearranged: Sequence[Rearranged] = ()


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

    names = [leaf.name for leaf in arguments.chosen_leaves]
    arrays = [as_real(x) for x in arguments.arrays()]
    function = _with_advice(arguments.bind(fn, shares_state=True))
    if not arguments.takes_tensors(function):
        if backward is not None:
            function = _in_jax(arguments, function, backward)
        return Case(names, arrays, arguments.flat(function), flat_reference, notes)

    rearranged = _with_other_cotangents(arguments, fn, backward)
    if pytorch.draws_random_numbers(function, arguments.arrays(), arguments.devices()):
        notes.append("Strided inputs were not tried, since fn's random numbers would follow them.")
    else:
        rearranged += _with_other_inputs(arguments, fn, backward)
    flat = _in_pytorch(arguments, fn, backward)
    return Case(names, arrays, flat, flat_reference, notes, is_pytorch=True, rearranged=rearranged)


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


def _in_pytorch(
    arguments: Arguments,
    fn: Function,
    backward: Function | None,
    cotangent_layout: Layout = CONTIGUOUS,
) -> FlatFunction:
    function = arguments.bind(fn, shares_state=True)
    explicit = None if backward is None else _explicit_in_pytorch(arguments, function, backward)
    return arguments.flat(arguments.bridged(function, explicit, cotangent_layout))


def _explicit_in_pytorch(
    arguments: Arguments, function: OfLeaves, backward: Function
) -> pytorch.Backward:
    def pull_back(
        inputs: Sequence[Value], cotangents: Sequence[Value], *, create_graph: bool
    ) -> list[Value]:
        supply = iter(cotangents)
        cotangent = jax.tree.map(lambda y: next(supply) if is_float(y) else None, function(inputs))
        try:
            with sys.modules["torch"].set_grad_enabled(create_graph):
                gradients = _call_backward(arguments, backward, cotangent, inputs)
        except RuntimeError:  # a backward pass that calls autograd itself needs it on
            gradients = _call_backward(arguments, backward, cotangent, inputs)
        return [each if pytorch.is_tensor(each) else jnp.asarray(each) for each in gradients]

    return pull_back


def _with_other_cotangents(
    arguments: Arguments, fn: Function, backward: Function | None
) -> list[Rearranged]:
    """Autograd hands a backward pass whatever layout the next operation's gradient has."""
    rearranged = []
    for layout in (*STRIDED, BROADCAST):
        function = _in_pytorch(arguments, fn, backward, layout)
        contiguous = _in_pytorch(arguments, fn, backward, layout.made_contiguous())
        # PyTorch refuses to overwrite a tensor whose elements share their memory.
        may_raise = layout is BROADCAST
        description = f"the cotangent is {layout.name}"
        rearranged.append(Rearranged(description, function, contiguous, may_raise))
    return rearranged


def _with_other_inputs(
    arguments: Arguments, fn: Function, backward: Function | None
) -> list[Rearranged]:
    """The caller chooses the inputs' layouts, so a function may refuse some."""
    contiguous = _in_pytorch(arguments, fn, backward)
    rearranged = []
    for index, leaf in zip(arguments.chosen, arguments.chosen_leaves, strict=True):
        for layout in () if leaf.in_module else STRIDED:
            function = _in_pytorch(arguments.with_layout(index, layout), fn, backward)
            description = f"{leaf.name} is {layout.name}"
            rearranged.append(Rearranged(description, function, contiguous, may_raise=True))
    return rearranged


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
