"""Turns PyTorch's tensors into Flax's variables and back: their axes, dtypes and devices."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from normjax._ops import arguments
from normjax._tools.view import kinds
from normjax._tools.view.model import Layer, Shape, Value

# What the user said of one layer: the keywords of `load_torch`, `transposed` or `dim`.
Options = Mapping[str, Any]


class Layout(NamedTuple):
    """How one variable of one layer lies in PyTorch's tensor."""

    shape: Shape  # the variable's
    merged: Shape  # the same, with the axes merged that PyTorch has as one
    order: tuple[int, ...]  # for each of the tensor's axes, the axis of `merged` that it is
    flipped: tuple[int, ...] = ()  # axes of `merged` that run the other way
    offset: int = 0  # what the tensor exceeds the variable by
    output_axis: int = 0  # the tensor's, along which a fused one holds several layers
    flat_rank: int | None = None  # the tensor's rank, if the variable holds it flat
    hint: str = ""  # for a tensor whose axes are reversed

    @property
    def torch_shape(self) -> Shape:
        return tuple(self.merged[axis] for axis in self.order)

    def from_torch(self, tensor: np.ndarray, key: str) -> np.ndarray:
        self._check(tensor, key)
        array = tensor.reshape(self.torch_shape).transpose(np.argsort(self.order))
        return _shifted(np.flip(array, self.flipped), -self.offset).reshape(self.shape)

    def to_torch(self, value: np.ndarray) -> np.ndarray:
        """The way back, but for the axes of a norm's weight that is stored flat."""
        array = np.flip(value.reshape(self.merged), self.flipped).transpose(self.order)
        return exportable(_shifted(array, self.offset), value.dtype)

    def _check(self, tensor: np.ndarray, key: str) -> None:
        size = math.prod(self.shape)
        if self.flat_rank is None:
            fits, needed = tensor.shape == self.torch_shape, f"shape {self.torch_shape}"
        else:
            fits = tensor.ndim == self.flat_rank and tensor.size == size
            needed = f"{size} values along {self.flat_rank} axes"
        if not fits:
            hint = self.hint if tensor.shape == self.torch_shape[::-1] else ""
            raise ValueError(
                f"`{key}` has shape {tensor.shape}, but the layer needs {needed}. Check the name, "
                f"and the layer's sizes and axes.{hint}"
            )


def as_it_is(shape: Shape) -> Layout:
    return Layout(shape, shape, tuple(range(len(shape))))


def layout_of(layer: Layer, name: str, options: Options) -> Layout:
    shape = layer.shapes[name]
    if layer.kind.role == "norm":
        rank = weight_rank(layer)
        offset = _scale_offset(layer, options) if name == "scale" else 0
        flat_rank = None if len(shape) == rank else rank
        return as_it_is(shape)._replace(offset=offset, flat_rank=flat_rank)

    if layer.kind is kinds.LINEAR and name == "bias":
        return Layout(shape, (math.prod(shape),), (0,))
    if layer.kind is kinds.LINEAR:
        inputs = np.size(getattr(layer.module, "axis", -1))
        matrix = (math.prod(shape[:inputs]), math.prod(shape[inputs:]))
        if options.get("transposed"):
            return Layout(shape, matrix, (0, 1), output_axis=1)
        hint = " GPT-2's `Conv1D` layers need the option `transposed`, the square ones too."
        return Layout(shape, matrix, (1, 0), hint=hint)

    if name != "kernel":
        return as_it_is(shape)
    *window, first, second = range(len(shape))
    if layer.kind is kinds.CONV:
        return Layout(shape, shape, (second, first, *window))
    if layer.module.transpose_kernel:
        return Layout(shape, shape, (second, first, *window), output_axis=1)
    return Layout(shape, shape, (first, second, *window), tuple(window), output_axis=1)


def weight_rank(layer: Layer) -> int:
    """The number of axes of a norm's weight in PyTorch. NNX stores it flat all the same."""
    spans_axes = layer.kind in (kinds.LAYER_NORM, kinds.RMS_NORM)
    return np.size(layer.module.feature_axes) if spans_axes else 1


def _scale_offset(layer: Layer, options: Options) -> int:
    """A scale that is zero-centered on one side only differs by 1."""
    ours = bool(getattr(layer.module, "zero_centered", False))
    theirs = options.get("zero_centered")
    theirs = theirs is not None and arguments.flag("zero_centered", theirs)
    return ours - theirs


def _shifted(array: np.ndarray, offset: int) -> np.ndarray:
    return widened(array) + offset if offset else array


def widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.result_type(array, np.float64))


def exportable(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A contiguous copy in `dtype`, or in float32 if `torch.from_numpy` may not take that."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.array(array, np.float32 if narrow else dtype, order="C")


# Each kind of number holds the kinds before it.
_NUMBERS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def _generality(dtype: DTypeLike) -> int:
    for place, number in enumerate(_NUMBERS):
        if jnp.issubdtype(dtype, number):
            return place
    return len(_NUMBERS)


def cast(tensor: np.ndarray, dtype: DTypeLike, key: str) -> np.ndarray:
    """A copy in a variable's dtype, which must be able to hold it."""
    is_mask_for_numbers = tensor.dtype == bool and np.dtype(dtype) != bool
    if _generality(tensor.dtype) > _generality(dtype) or is_mask_for_numbers:
        raise ValueError(f"`{key}` has dtype {tensor.dtype}, but the layer holds {dtype}.")
    with np.errstate(over="ignore"):
        value = tensor.astype(dtype, order="C")
    if jnp.issubdtype(dtype, jnp.inexact):
        fits = bool(np.isfinite(value).all() or not np.isfinite(tensor).all())
    else:
        fits = np.array_equal(value, tensor)
    if not fits:
        raise ValueError(f"`{key}` overflows the layer's {dtype}. Use a wider `param_dtype`.")
    return value


def placed_like(old: Value, value: np.ndarray) -> jax.Array:
    """`value`, on the devices that `old` is committed to."""
    placed = old.committed if isinstance(old, jax.Array) else True
    sharding = getattr(old, "sharding", None) if placed else None
    if isinstance(sharding, jax.NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        # `eval_shape` keeps the mesh's axes, but not its devices.
        mesh = jax.sharding.get_mesh()
        if mesh.empty and any(sharding.spec):
            raise ValueError(
                f"A variable made by `eval_shape` is sharded as {sharding.spec}, but no mesh is "
                "set. Load under the `jax.set_mesh` that the model was made under."
            )
        sharding = None if mesh.empty else jax.NamedSharding(mesh, sharding.spec)
    return jax.device_put(value, sharding)


def long_count(old: Value) -> jax.Array:
    """A count of updates under which `debias` and warm-up do not write over loaded statistics."""
    return placed_like(old, np.full(old.shape, 2**24, old.dtype))
