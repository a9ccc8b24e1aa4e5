"""Makes any function of a call's arguments into a function of the chosen leaves alone."""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from normjax.verify._inputs import pytorch
from normjax.verify._inputs.layouts import CONTIGUOUS, Layout
from normjax.verify._inputs.leaves import (
    Function,
    Leaf,
    Value,
    argument_names,
    flatten,
    is_float,
    is_module,
)
from normjax.verify._programs.runner import FlatFunction

if TYPE_CHECKING:
    import torch

OfLeaves = Callable[[Sequence[Value]], Value]  # a function of the chosen leaves


class Arguments:
    """A call's arguments, of which the `chosen` leaves vary.

    If the function is a module or one's method, the module is a last argument, named "self".
    """

    def __init__(self, fn: Function, args: Sequence[Value]) -> None:
        self.count = len(args)
        self.names = argument_names(fn, len(args))
        if is_module(owner_of(fn)):
            args = [*args, owner_of(fn)]
            self.names.append("self")
        self.leaves, self._rebuild = flatten(args, self.names)
        self._tensors = [leaf.value for leaf in self.leaves if pytorch.is_tensor(leaf.value)]
        self.chosen: list[int] = []
        self._layouts: dict[int, Layout] = {}  # of the tensors that are not to be contiguous

    def with_layout(self, index: int, layout: Layout) -> "Arguments":
        other = copy.copy(self)
        other._layouts = {index: layout}
        return other

    @property
    def chosen_leaves(self) -> list[Leaf]:
        return [self.leaves[index] for index in self.chosen]

    def arrays(self) -> list[Array]:
        return [jnp.asarray(pytorch.to_array(leaf.value)) for leaf in self.chosen_leaves]

    def around(self, values: Sequence[Value]) -> list[Value]:
        """Fresh arguments, with these values for the chosen leaves. A function may change them."""
        if pytorch.is_tensor(values[0]):
            merged = self._fixed_copies(self.leaves, values)
            pairs = zip(self.chosen, values, strict=True)
            values = [self._layouts.get(index, CONTIGUOUS).copy(x) for index, x in pairs]
        else:
            merged = [pytorch.to_array(leaf.value) for leaf in self.leaves]
        for index, value in zip(self.chosen, values, strict=True):
            merged[index] = value
        return self._rebuild(merged)

    def _fixed_copies(self, leaves: Sequence[Leaf], values: Sequence[Value]) -> list[Value]:
        originals = [leaf.value for leaf in self.chosen_leaves]
        dtypes = pytorch.dtype_changes(originals, values) if pytorch.is_tensor(values[0]) else {}
        return [pytorch.fixed_copy(leaf.value, dtypes) for leaf in leaves]

    def bind(self, fn: Function, *, shares_state: bool) -> OfLeaves:
        """`fn` of the chosen leaves. A module takes the state of "self", or keeps its own."""
        owner = owner_of(fn)
        if not is_module(owner):
            return lambda values: fn(*self.around(values)[: self.count])
        own_state, rebuild = flatten([owner], ["self"])

        def call_a_copy(values: Sequence[Value]) -> Value:
            args = self.around(values)
            if shares_state:
                state = [leaf.value for leaf in flatten([args[-1]], ["self"])[0]]
            else:
                state = self._fixed_copies(own_state, values)
            (module,) = rebuild(state)
            method = module if fn is owner else getattr(module, fn.__name__)
            return method(*args[: self.count])

        return call_a_copy

    def takes_tensors(self, function: OfLeaves) -> bool:
        """With tensors for arguments, a function may still be written in JAX or NumPy."""
        if not self._tensors:
            return False
        try:
            return bool(self.bridged(function)(self.arrays()))
        except Exception as error:
            try:
                function(self.arrays())
            except Exception as other:
                error.add_note(f"Given JAX arrays in place of tensors, it raised {other!r}.")
                raise error from None
            return False

    def bridged(
        self,
        function: OfLeaves,
        backward: pytorch.Backward | None = None,
        cotangent_layout: Layout = CONTIGUOUS,
    ) -> OfLeaves:
        """A function of tensors as one of JAX arrays, differentiated by `backward` or autograd."""

        def floats(values: Sequence[Value]) -> list[Value]:
            return pytorch.floats_in(function(values))

        backward = backward or pytorch.by_autograd(floats)
        return pytorch.bridge(floats, backward, self.devices(), cotangent_layout)

    def devices(self) -> list["torch.device"]:
        devices = []
        for leaf in self.chosen_leaves:
            tensor = leaf.value if pytorch.is_tensor(leaf.value) else self._tensors[0]
            devices.append(tensor.device)
        return devices

    def flat(self, function: OfLeaves) -> FlatFunction:
        """A function of JAX arrays as one from real arrays to real arrays."""
        complex_leaves = [leaf for leaf, x in enumerate(self.arrays()) if jnp.iscomplexobj(x)]

        def of_reals(reals: Sequence[Array]) -> list[Array]:
            values = list(reals)
            for leaf in complex_leaves:
                values[leaf] = lax.complex(reals[leaf][..., 0], reals[leaf][..., 1])
            return [as_real(y) for y in jax.tree.leaves(function(values)) if is_float(y)]

        return of_reals

    def flat_in_any_framework(self, function: OfLeaves) -> FlatFunction:
        return self.flat(self.bridged(function) if self.takes_tensors(function) else function)


def owner_of(fn: Function) -> object:
    """The object of a bound method, or else the function itself."""
    return getattr(fn, "__self__", fn)


def as_real(array: Array | np.ndarray) -> Array:
    """A complex array as a real one with a last axis of 2."""
    if jnp.iscomplexobj(array):
        return jnp.stack([array.real, array.imag], -1)
    return array  # type: ignore[return-value]


def precision_for(fn: Function, args: Sequence[Value]) -> contextlib.AbstractContextManager[None]:
    """Keeps PyTorch's float64 tensors in float64, whatever JAX's setting."""
    leaves, _ = flatten([args, owner_of(fn)], ["args", "self"])
    dtypes = {str(leaf.value.dtype) for leaf in leaves if pytorch.is_tensor(leaf.value)}
    if dtypes & {"torch.float64", "torch.complex128"}:
        return jax.enable_x64(True)
    return contextlib.nullcontext()
