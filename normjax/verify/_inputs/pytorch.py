"""Lets the checker call PyTorch code. PyTorch is never imported: whoever holds a tensor has."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from normjax.verify._inputs.layouts import CONTIGUOUS, Layout

if TYPE_CHECKING:
    from torch import Generator, Tensor, device
    from torch.nn import Module

    from normjax.verify._programs.runner import FlatFunction

OfTensors = Callable[[Sequence["Tensor"]], list["Tensor"]]


class Backward(Protocol):
    def __call__(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], *, create_graph: bool
    ) -> list[Tensor]:
        """The gradients. With `create_graph`, autograd can differentiate them in turn."""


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


def by_autograd(function: OfTensors) -> Backward:
    torch = sys.modules["torch"]

    def backward(
        inputs: Sequence[Tensor], cotangents: Sequence[Tensor], *, create_graph: bool
    ) -> list[Tensor]:
        pairs = zip(function(inputs), cotangents, strict=True)
        live = [(y, u.to(y.device)) for y, u in pairs if y.requires_grad]
        if not live:
            return [torch.zeros_like(x) for x in inputs]
        ys, us = zip(*live, strict=True)
        options = {"create_graph": create_graph, "materialize_grads": True}
        return list(torch.autograd.grad(ys, inputs, us, **options))

    return backward


def bridge(
    function: OfTensors, backward: Backward, devices: Sequence[device], cotangent_layout: Layout
) -> FlatFunction:
    """A function of tensors as one of arrays, whose derivative is `backward`."""

    @jax.custom_vjp
    def bridged(arrays: Sequence[Array]) -> list[Array]:
        with _as_in_training(devices):
            outputs = function(_to_inputs(arrays, devices))
        return [jnp.asarray(to_array(y)) for y in outputs]

    def pull_back(arrays: Sequence[Array], cotangents: Sequence[Array]) -> tuple[list[Array]]:
        count = len(arrays)

        # A kernel often has a fast backward pass for training, and a slow one for when a graph is
        # wanted. So the gradient comes from the first, and only its own derivative from the second.
        def plain(tensors: Sequence[Tensor]) -> list[Tensor]:
            us = [cotangent_layout.copy(u.detach()) for u in tensors[count:]]
            return backward(tensors[:count], us, create_graph=False)

        def with_graph(tensors: Sequence[Tensor]) -> list[Tensor]:
            us = [cotangent_layout.copy(u) for u in tensors[count:]]
            return backward(tensors[:count], us, create_graph=True)

        places = [*devices, *(devices[0] for _ in cotangents)]
        gradient = bridge(plain, by_autograd(with_graph), places, CONTIGUOUS)
        results = gradient([*arrays, *map(_conjugate, cotangents)])
        return ([_conjugate(g).astype(x.dtype) for g, x in zip(results, arrays, strict=True)],)

    bridged.defvjp(lambda arrays: (bridged(arrays), arrays), pull_back)
    return bridged


def draws_random_numbers(
    function: OfTensors, arrays: Sequence[Array], devices: Sequence[device]
) -> bool:
    with _as_in_training(devices) as generators:
        before = [generator.get_state() for generator in generators]
        function(_to_inputs(arrays, devices))
        pairs = zip(generators, before, strict=True)
        return not all(generator.get_state().equal(state) for generator, state in pairs)


def _to_inputs(arrays: Sequence[Array], devices: Sequence[device]) -> list[Tensor]:
    pairs = zip(arrays, devices, strict=True)
    return [to_tensor(x, device).requires_grad_() for x, device in pairs]


def _conjugate(array: Array) -> Array:
    """PyTorch's complex gradients are the conjugates of JAX's."""
    return array.conj() if jnp.iscomplexobj(array) else array


@contextlib.contextmanager
def _as_in_training(devices: Collection[device]) -> Iterator[list[Generator]]:
    """Turns autograd on, and gives the devices' generators, each at the same state every time.

    Dropout then draws one mask in every call, and the caller's stream is left where it was.
    """
    torch = sys.modules["torch"]
    cards = {device.index for device in devices if device.type == "cuda"}
    generators = [torch.default_generator, *(torch.cuda.default_generators[i] for i in cards)]
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=cards):
        for generator in generators:
            generator.manual_seed(0)
        yield generators
