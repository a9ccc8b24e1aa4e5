"""The two problems. A *set* is the elements that share one mean and variance."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Literal, Self

import jax
import numpy as np

from normjax._problem.operands import Operands

ActivationName = Literal["relu", "silu", "gelu"]
# What back ends fuse. "jax_relu" is a model's own `jax.nn.relu`, whose slope at NaN is 0.
FusedActivation = ActivationName | Literal["jax_relu"]
Activation = ActivationName | Callable[[jax.Array], jax.Array]
Implementation = Literal["xla", "cpu", "gpu"]

# From this set size on, the four moments of a set take under 4% of its bytes in half precision.
_SMALLEST_SET_THAT_KEEPS_MOMENTS = 256
_HINT = {"hint": True}


@dataclasses.dataclass(frozen=True)
class Problem:
    """What is static about a call. A field with a default is an option, which back ends accept."""

    kind: ClassVar[str]
    axes: tuple[int, ...]  # ascending
    dtype: np.dtype  # of y
    _: dataclasses.KW_ONLY
    axis_names: tuple[Hashable, ...] = ()  # sets also span these named axes
    axis_index_groups: tuple[tuple[int, ...], ...] | None = None
    returns_moments: bool = False
    # These two are hints, which change no result and which a back end may ignore.
    sharded: bool = dataclasses.field(default=False, metadata=_HINT)  # XLA has yet to divide x
    # This axis and the next were one axis of channels, before group norm split it.
    channel_axis: int | None = dataclasses.field(default=None, metadata=_HINT)

    def but(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def features(self, operands: Operands) -> dict[str, Any]:
        """The operands that are given and the options that are set, by name."""
        options = {
            field.name: getattr(self, field.name)
            for field in dataclasses.fields(self)
            if field.default is not dataclasses.MISSING
            and field.metadata != _HINT
            and not _same(getattr(self, field.name), field.default)
        }
        return options | {name: v for name, v in operands._asdict().items() if v is not None}

    @property
    def whole_axes(self) -> tuple[int, ...]:
        """The axes that devices cannot divide among themselves."""
        return self.axes

    def keeps_moments(self, operands: Operands) -> bool:
        """Whether the backward pass gets the forward pass's moments, or measures them again."""
        return False

    def mapped(self, name: Hashable) -> Self:
        """The problem with one more axis in front, which `vmap` calls `name`."""
        channel_axis = None if self.channel_axis is None else self.channel_axis + 1
        moved = self.but(axes=tuple(each + 1 for each in self.axes), channel_axis=channel_axis)
        if name not in self.axis_names:
            return moved
        others = tuple(each for each in self.axis_names if each != name)
        return moved.but(axes=(0, *moved.axes), axis_names=others)


@dataclasses.dataclass(frozen=True)
class Norm(Problem):
    """`(x - mean) * inv_std`, with one set along `axes`, between the steps in `steps.py`.

    Batch, layer, RMS, group and instance norm are this one computation on different axes.
    """

    kind = "norm"
    center: bool = True  # False: the mean is 0, and `var` is the mean square
    unit_length: bool = False  # inv_std is rsqrt(max(sum x², epsilon)), not rsqrt(var + epsilon)
    activation: FusedActivation | None = None
    rounding: np.dtype | None = None  # of the whitened value
    # Leaves out normjax's three conventions, for a norm that a model spells out itself. So a NaN
    # outside the mask is not read as 0, an empty set has variance 0 and not 1, and a variance that
    # overflows stays infinite, which scales its set to 0, and does not become NaN.
    as_written: bool = False
    # Devices that share a set may each have another epsilon. No back end sees this option.
    epsilon_may_differ: bool = False
    # A hint: the given moments are x's own, so a back end may measure them again in their place.
    resumed: bool = dataclasses.field(default=False, metadata=_HINT)

    @property
    def whole_axes(self) -> tuple[int, ...]:
        return ()

    def keeps_moments(self, operands: Operands) -> bool:
        size = math.prod(operands.x.shape[axis] for axis in self.axes)
        small = isinstance(size, int) and size < _SMALLEST_SET_THAT_KEEPS_MOMENTS
        # A set that spans devices, as batch norm's do under a sharded jit, is costly to measure.
        worth_it = not small or bool(self.axis_names) or self.returns_moments
        return worth_it and operands.moments is None


@dataclasses.dataclass(frozen=True)
class Response(Problem):
    """`y = x / (kappa + coefficient * S) ** beta`, with S a windowed sum of x² along `axes`."""

    kind = "response"
    before: int  # elements of the window on each side of its centre
    after: int
    coefficient: float
    beta: float
    kappa: float


def _same(value: Any, default: Any) -> bool:
    return value is None if default is None else value == default  # float64 equals None
