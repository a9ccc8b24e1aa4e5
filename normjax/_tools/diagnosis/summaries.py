"""While a model is traced, reduces each norm layer's input to a few numbers, and notes them."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from normjax._jax.notes import note
from normjax._layers.calls import result_dtype
from normjax._layers.measuring import is_bound
from normjax._layers.watching import Sight
from normjax._ops import arguments
from normjax._ops.batch import batch_norm_with_moments
from normjax._ops.grouping import Grouping
from normjax._ops.moving import BatchMoments, MovingStats
from normjax._problem.operands import statistics_dtype

# A layer's path as far as it knows it, and its tag if it has one: see `positions`.
Identify = Callable[[Any], tuple[str, jax.Array | None]]


class TracedCall(NamedTuple):
    """What is known of a call when it is traced."""

    path: str
    kind: str
    frozen: bool
    training: bool  # whether it is a batch norm that was asked to use the batch's statistics
    debiased: bool
    examples: int  # the length of the first axis that it reduces, over all devices
    tag_size: int


class Summary(NamedTuple):
    """One call's input. A set is the elements that share one mean and variance."""

    channels: BatchMoments
    sets: Any  # how many have a valid element
    faint_sets: Any  # how many of those have a variance below epsilon
    offset: Any  # the largest mean² / (var + epsilon) of a set
    squares_overflow: Any  # in a layer of Flax's that takes them in half precision
    epsilon: Any
    momentum: Any  # None unless it is a batch norm
    moving: MovingStats | None
    tag: tuple[Any, Any] | None  # its first and last element


class NoteLabel(NamedTuple):
    """Of a note, whose arrays are a summary's leaves."""

    site: TracedCall
    structure: Any


@dataclasses.dataclass(frozen=True)
class Summarizer:
    """A `watching.Watcher`."""

    identify: Identify
    by_batch: bool

    def see(self, sight: Sight) -> jax.Array:
        layer = sight.layer
        path, tag = self.identify(layer)
        if tag is not None and tag.dtype != jnp.int32:
            tag = None  # the model has cast its variables, which rounds the tag
        x = arguments.array(sight.x)
        axis_name = getattr(layer, "axis_name", None)
        axis_name = axis_name if is_bound(axis_name) else None
        lengths = [x.shape[axis] for axis in sight.form.reduction_axes]
        devices = 1 if axis_name is None else lax.axis_size(axis_name)
        site = TracedCall(
            path=path,
            kind=type(layer).__name__,
            frozen=sight.frozen,
            training=sight.training,
            debiased=bool(getattr(layer, "debias", False)),
            examples=(lengths[0] if lengths else 1) * devices,
            tag_size=0 if tag is None else tag.size,
        )
        summary = _summarize(sight, lax.stop_gradient(x), axis_name, tag)
        leaves, structure = jax.tree.flatten(summary)
        arrays = [lax.stop_gradient(jnp.asarray(leaf)) for leaf in leaves]
        return note(NoteLabel(site, structure), arrays)


def _squares_overflow(sight: Sight) -> jax.Array | bool:
    """The tool runs Flax's layers as normjax's, which would hide this fault of theirs."""
    layer, x = sight.layer, lax.stop_gradient(arguments.array(sight.x))
    is_flaxs = not hasattr(layer, "implementation")
    if not is_flaxs or getattr(layer, "force_float32_reductions", True) or sight.moving:
        return False
    return jnp.isinf(jnp.square(x.astype(result_dtype(layer.dtype, x)))).any()


def _summarize(sight: Sight, x: jax.Array, axis_name: Any, tag: jax.Array | None) -> Summary:
    layer, form = sight.layer, sight.form
    x = jnp.asarray(x, statistics_dtype(result_dtype(None, x)))
    mask = None if sight.mask is None else arguments.mask_at_rank(jnp.asarray(sight.mask), x.shape)

    def moments(x: jax.Array, mask: Any, kept: Iterable[int]) -> BatchMoments:
        over = {"mask": mask, "axis_name": axis_name, "implementation": "xla"}
        return batch_norm_with_moments(x, None, None, channel_axis=(*kept,), warn=False, **over)[1]

    channels, reduced = moments(x, mask, form.feature_axes), form.reduction_axes
    if form.num_groups is not None:
        (axis,) = form.feature_axes
        grouping = Grouping(axis, x.shape[axis], form.num_groups, form.strided)
        (x, mask), reduced = jax.tree.map(grouping.split, (x, mask)), grouping.set_axes(reduced)
    count, mean, var = channels
    if sight.moving is None:
        count, mean, var = moments(x, mask, (a for a in range(x.ndim) if a not in reduced))
    square = jnp.abs(mean) ** 2
    if not form.center:
        square, var = jnp.zeros_like(square), var + square
    usable = (count > 0) & jnp.isfinite(var)
    if axis_name is not None:  # the devices share these moments, which must count once
        channels = channels._replace(count=channels.count * (lax.axis_index(axis_name) == 0))
    return Summary(
        channels=channels,
        sets=usable.sum(),
        faint_sets=(usable & (var < layer.epsilon)).sum(),
        offset=jnp.where(usable & (square > 0), square / (var + layer.epsilon), 0).max(initial=0),
        squares_overflow=_squares_overflow(sight),
        epsilon=layer.epsilon,
        momentum=getattr(layer, "momentum", None) if sight.moving is not None else None,
        moving=sight.moving,
        tag=None if tag is None else (tag.min(), tag.max()),
    )
