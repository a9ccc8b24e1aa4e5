"""What one row of a benchmark computes. Imports neither JAX nor PyTorch."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

FORWARD, TRAINING = PASSES = ("forward", "training")  # training is forward plus backward
DTYPES = ("float32", "bfloat16")
EPSILON = 1e-5
GROUPS = 32


class ArrayType(NamedTuple):
    shape: tuple[int, ...]  # channels last
    dtype: str


@dataclasses.dataclass(frozen=True)
class Row:
    """One norm and the steps around it.

    A new step needs a field and a word in `name`, its arrays in `operands`, and its formula in
    `jax_layers` and `torch_layers`.
    """

    norm: str  # layer, rms, batch, group, instance, response-across or response-within
    shape: tuple[int, ...]  # channels last, wherever they lie in memory
    dtype: str = "float32"
    channels_first: bool = False
    frozen: bool = False  # batch norm by its moving statistics
    masked: bool = False
    adds: bool = False
    gate: Literal["before", "after"] | None = None
    rounds: bool = False  # round_before_scale
    affine: Literal["channel", "sample"] | None = "channel"
    zero_centered: bool = False
    modulated: bool = False
    shortcut: bool = False
    activation: str | None = None
    output_dtype: str | None = None
    mean: float = 0  # of x, in standard deviations
    split_by: Literal["jit", "shard_map"] | None = None  # the batch, over several devices

    @property
    def name(self) -> str:
        notes = {
            "first": self.channels_first,
            "frozen": self.frozen,
            "masked": self.masked,
            "add": self.adds,
            f"gate {self.gate}": self.gate,
            "rounded": self.rounds,
            "per-sample": self.affine == "sample",
            "zero-centered": self.zero_centered,
            "modulated": self.modulated,
            "shortcut": self.shortcut,
            f"{self.activation}": self.activation,
            f"to {self.output_dtype}": self.output_dtype,
            f"mean {self.mean:g}": self.mean,
            f"split by {self.split_by}": self.split_by,
        }
        words = (note for note, applies in notes.items() if applies)
        return " ".join([self.norm, _size(self.shape), self.dtype, *words])

    @property
    def operands(self) -> dict[str, ArrayType]:
        """The arrays that get a gradient. A residual gets x's, so it is not among them."""
        like_x = ArrayType(self.shape, self.dtype)
        inner = (1,) * (len(self.shape) - 2)
        per_sample = ArrayType((self.shape[0], *inner, self.shape[-1]), self.dtype)
        affine = per_sample if self.affine == "sample" else ArrayType(self.shape[-1:], "float32")
        scaled = self.affine and not self.norm.startswith("response")
        arrays = {
            "x": like_x,
            "gate": self.gate and like_x,
            "scale": scaled and affine,
            "bias": scaled and self.norm != "rms" and affine,
            "modulation_scale": self.modulated and per_sample,
            "modulation_shift": self.modulated and per_sample,
            "shortcut": self.shortcut and like_x,
        }
        return {name: each for name, each in arrays.items() if isinstance(each, ArrayType)}

    @property
    def constants(self) -> dict[str, ArrayType]:
        arrays = {}
        if self.adds:
            arrays["residual"] = ArrayType(self.shape, self.dtype)
        if self.masked:
            channels = self.shape[-1] if self.norm in ("layer", "rms") else 1
            arrays["mask"] = ArrayType((*self.shape[:-1], channels), "bool")
        if self.norm == "batch":
            arrays["mean"] = arrays["var"] = ArrayType(self.shape[-1:], "float32")
        return arrays

    @property
    def outputs(self) -> dict[str, ArrayType]:
        y = {"y": ArrayType(self.shape, self.output_dtype or self.dtype)}
        return y | {"total": ArrayType(self.shape, self.dtype)} if self.adds else y

    @property
    def inputs(self) -> dict[str, dict[str, ArrayType]]:
        return {"operands": self.operands, "constants": self.constants, "cotangents": self.outputs}

    def map_inputs(self, make: Callable[[str, ArrayType], Any]) -> dict[str, dict[str, Any]]:
        """`inputs`, with `make(name, type)` for each array."""
        return {
            group: {name: make(name, array) for name, array in arrays.items()}
            for group, arrays in self.inputs.items()
        }

    @property
    def nbytes(self) -> int:
        return _nbytes(self.shape, self.dtype)

    def streams(self, which: str) -> int:
        """The fewest reads and writes of an array like x that a pass can make.

        Batch norm must read its inputs twice. Group and instance norm are held to one read,
        since a sample fits in the cache.
        """
        twice = self.norm == "batch" and not self.frozen
        gated = self.gate is not None
        forward = 2 + twice + 2 * self.adds + gated + self.shortcut
        backward = 3 + 2 * twice + self.adds + 2 * gated + 2 * self.shortcut
        return forward + backward * (which == TRAINING)


@dataclasses.dataclass(frozen=True)
class Network:
    """A training step of one of the models in `networks`, whose width is the shape's last size."""

    model: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    blocks: int | None = None  # or else the model's own few
    scanned: bool = False  # a `scan` of blocks under `remat`, sharded over several devices
    pinned: bool = False  # constraints keep a scanned model's activations split by the batch

    @property
    def name(self) -> str:
        name = f"{self.model} {_size(self.shape)} {self.dtype}"
        if self.pinned:
            return f"{name} pinned"
        return f"{name} scanned" if self.scanned else name

    @property
    def nbytes(self) -> int:
        return _nbytes(self.shape, self.dtype)


def wraps_flax(contender: str) -> bool:
    """Whether the contender is a transformation of a whole model that has Flax's layers."""
    return contender in ("rewritten", "recomputed", "checkpointed", "monitored") or ":" in contender


def _size(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _nbytes(shape: tuple[int, ...], dtype: str) -> int:
    return math.prod(shape) * (4 if dtype == "float32" else 2)
