"""Lets the checker call PyTorch code. PyTorch is never imported: whoever holds a tensor has."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

if TYPE_CHECKING:
    from torch import Tensor, device
    from torch.nn import Module

    from normjax.verify._programs.runner import FlatFunction

OfTensors = Callable[[Sequence["Tensor"]], list["Tensor"]]
# From the inputs and the cotangents to the gradients.
Backward = Callable[[Sequence["Tensor"], Sequence["Tensor"]], list["Tensor"]]


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_float(value: object) -> bool:
    return is_tensor(value) and (value.is_floating_point() or value.is_complex())


def is_module(value: object) -> TypeGuard[Module]:
    return isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))


def to_array(value: object) -> object:
    """A tensor as a NumPy array of the same dtype. Anything else stays as it is."""
    if not is_tensor(value):
        return value
    dtype = jnp.dtype(str(value.dtype).removeprefix("torch."))
    # NumPy's own dtypes lack bfloat16 and the 8-bit floats, and widening is exact.
    passable = value.float() if is_float(value) and dtype.itemsize < 4 else value
    return passable.numpy(force=True).astype(dtype)


def to_tensor(array: Array | np.ndarray, device: device | str) -> Tensor:
    torch, copied = sys.modules["torch"], np.array(array)
    passable = copied.astype(np.float32) if copied.dtype.itemsize < 4 else copied
    return torch.from_numpy(passable).to(device, getattr(torch, copied.dtype.name))


def floats_in(outputs: object) -> list[Tensor]:
    """In the order of a pytree's leaves, through containers that JAX does not know as well."""
    if isinstance(outputs, Mapping):
        outputs = [outputs[key] for key in sorted(outputs)]
    if isinstance(outputs, tuple | list):
        return [y for part in outputs for y in floats_in(part)]
    return [outputs] if is_float(outputs) else []


def split_module(module: Module) -> tuple[dict[str, Tensor], Callable[[Iterator[Tensor]], Module]]:
    """A module's parameters and buffers, and a function that copies it around new ones."""
    tensors = dict([*module.named_parameters(), *module.named_buffers()])

    def build(supply: Iterator[Tensor]) -> Module:
        return copy.deepcopy(module, memo={id(x): next(supply) for x in tensors.values()})

    return tensors, build


def dtype_changes(originals: Sequence[object], values: Sequence[Tensor]) -> dict[object, object]:
    """For each dtype among the original tensors, the one that it is now run in."""
    pairs = zip(originals, values, strict=True)
    return {original.dtype: value.dtype for original, value in pairs if is_tensor(original)}


def fixed_copy(value: object, dtypes: Mapping[object, object]) -> object:
    """A tensor that is held fixed, as a copy that follows the others' dtypes and may be changed."""
    if not is_tensor(value):
        return value
    return value.detach().to(dtypes.get(value.dtype, value.dtype), copy=True)


def bridge(
    function: OfTensors, devices: Sequence[device], backward: Backward | None = None
) -> FlatFunction:
    """A function of tensors as one of arrays, whose derivative is `backward` or else autograd's."""
    torch = sys.modules["torch"]

    def by_autograd(inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(function(inputs), cotangents, strict=True)
        live = [(y, u.to(y.device)) for y, u in pairs if y.requires_grad]
        if not live:
            return [torch.zeros_like(x) for x in inputs]
        ys, us = zip(*live, strict=True)
        return list(torch.autograd.grad(ys, inputs, us, create_graph=True, materialize_grads=True))

    @jax.custom_vjp
    def bridged(arrays: Sequence[Array]) -> list[Array]:
        with torch.enable_grad(), _same_random_numbers(devices):
            pairs = zip(arrays, devices, strict=True)
            outputs = function([to_tensor(x, device).requires_grad_() for x, device in pairs])
        return [jnp.asarray(to_array(y)) for y in outputs]

    def pull_back(arrays: Sequence[Array], cotangents: Sequence[Array]) -> tuple[list[Array]]:
        count, rule = len(arrays), backward or by_autograd
        places = [*devices, *(devices[0] for _ in cotangents)]
        # The gradient is a PyTorch function too, so it has a derivative in turn.
        gradient = bridge(lambda both: rule(both[:count], both[count:]), places)
        results = gradient([*arrays, *map(_conjugate, cotangents)])
        return ([_conjugate(g).astype(x.dtype) for g, x in zip(results, arrays, strict=True)],)

    bridged.defvjp(lambda arrays: (bridged(arrays), arrays), pull_back)
    return bridged


def _conjugate(array: Array) -> Array:
    """PyTorch's complex gradients are the conjugates of JAX's."""
    return array.conj() if jnp.iscomplexobj(array) else array


@contextlib.contextmanager
def _same_random_numbers(devices: Collection[device]) -> Iterator[None]:
    """Dropout then draws one mask in every call, and the caller's stream is left where it was."""
    torch = sys.modules["torch"]
    cards = {device.index for device in devices if device.type == "cuda"}
    with torch.random.fork_rng(devices=cards):
        torch.default_generator.manual_seed(0)
        for card in cards:
            torch.cuda.default_generators[card].manual_seed(0)
        yield
