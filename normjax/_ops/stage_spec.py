"""Which norm the stages compute, and how it divides an array into sets."""

import dataclasses
import enum
import math
from typing import Any, NamedTuple

import jax

from normjax._ops import arguments
from normjax._ops.grouping import Grouping, check_groups, sample_axes
from normjax._problem.operands import set_shape


class NormType(enum.Enum):
    """Which elements share one mean and variance, in the stages of a norm.

    An array has B samples, C channels, and any number of spatial axes, which are always pooled.

    Attributes:
        BATCH: Each channel, over all samples.
        GROUP: Each of `num_groups` groups of channels, in each sample.
        INSTANCE: Each channel, in each sample.
        LAYER: All channels, in each sample.

    Example:
        >>> import normjax
        >>> normjax.NormType("group")
        <NormType.GROUP: 'group'>
    """

    BATCH = "batch"
    GROUP = "group"
    INSTANCE = "instance"
    LAYER = "layer"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NormSpec:
    """Describes the norm that `norm_statistics`, `normalize` and the other stages compute.

    It passes through `jax.jit` as a static value.

    Args:
        norm_type: Which elements share statistics.
        channel_axis: Any axis for BATCH; otherwise any but the first, which holds the samples.
        num_groups: For GROUP, and only for it. It must divide the channels.
        strided: Put channel c in group `c % num_groups`, not in `c // (C / num_groups)`.
        epsilon: Added to the variance.
        unbiased: Multiply the variance of N elements by N / (N - 1), and use 1 where N is 1.
        stable: False computes the variance in one pass, as `max(E[x²] - mean², 0)`, which loses
            its digits when the mean is far from 0.

    Example:
        >>> import normjax
        >>> normjax.NormSpec(normjax.NormType.GROUP, num_groups=8, strided=True).epsilon
        1e-05
    """

    norm_type: NormType
    _: dataclasses.KW_ONLY
    channel_axis: int = -1
    num_groups: int | None = None
    strided: bool = False
    epsilon: float = 1e-5
    unbiased: bool = False
    stable: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.norm_type, NormType):
            raise ValueError(
                f"norm_type must be one of {', '.join(map(str, NormType))}, got {self.norm_type!r}."
            )
        if not arguments.is_int(self.channel_axis):
            raise ValueError(f"channel_axis must be one int, got {self.channel_axis!r}.")
        groups: Any = self.num_groups
        if self.norm_type is NormType.GROUP and not (arguments.is_int(groups) and groups > 0):
            raise ValueError(f"NormType.GROUP needs a positive int as num_groups, got {groups!r}.")
        if self.norm_type is not NormType.GROUP and groups is not None:
            raise ValueError(
                f"num_groups is only for NormType.GROUP, got {groups!r} with {self.norm_type}. "
                "Leave it out."
            )
        object.__setattr__(self, "epsilon", arguments.constant("epsilon", self.epsilon))


class Grouped(NamedTuple):
    """An array of `shape`, with its channel axis split so that each set lies along `axes`."""

    shape: tuple[int, ...]
    grouping: Grouping
    axes: tuple[int, ...]
    statistics_shape: tuple[int, ...]

    @classmethod
    def of(cls, spec: NormSpec, shape: tuple[int, ...]) -> "Grouped":
        if spec.norm_type is NormType.BATCH:
            (channel,) = arguments.axes("channel_axis", spec.channel_axis, shape)
            pooled, samples = tuple(range(len(shape))), shape[:0]
        else:
            channel, pooled = sample_axes(shape, spec.channel_axis)
            samples = shape[:1]
        groups = 1 if spec.norm_type is NormType.LAYER else shape[channel]
        if spec.norm_type is NormType.GROUP:
            groups = check_groups(spec.num_groups, shape, channel)
        strided = spec.strided and spec.norm_type is NormType.GROUP
        grouping = Grouping(channel, shape[channel], groups, strided)
        return cls(shape, grouping, grouping.set_axes(pooled), (*samples, groups))

    def set_size(self, split: jax.Array) -> int:
        return math.prod(split.shape[axis] for axis in self.axes)

    def per_channel(self, name: str, values: jax.Array) -> jax.Array:
        """A `[C]` array that broadcasts against the split array."""
        at_rank = arguments.feature_at_rank(name, values, self.shape, (self.grouping.axis,))
        return self.grouping.split(at_rank)

    def per_set(self, name: str, values: jax.Array, split: jax.Array) -> jax.Array:
        """A `[C]` or `[B, G]` array that broadcasts against the split array."""
        if values.shape != self.statistics_shape:
            raise ValueError(
                f"{name} must have shape {self.statistics_shape}, as norm_statistics gives for "
                f"this spec and an array of shape {self.shape}, got shape {values.shape}."
            )
        return values.reshape(set_shape(split.shape, self.axes))
