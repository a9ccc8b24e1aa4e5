"""Runs a model on batches, and collects a summary of what each call of a norm layer receives.

Summaries leave the program through callbacks, the one way out of any scan, vmap or inner jit.
"""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normjax._layers.calls import result_dtype
from normjax._layers.measuring import is_bound
from normjax._layers.watching import WATCHER, Sight
from normjax._ops import arguments
from normjax._ops.batch import batch_norm_with_moments
from normjax._ops.grouping import Grouping
from normjax._ops.moving import BatchMoments, MovingStats
from normjax._problem.operands import statistics_dtype
from normjax._tools.batches import stream


class Site(NamedTuple):
    """What is known of a call when it is traced."""

    order: int
    path: str
    kind: str
    frozen: bool


class Summary(NamedTuple):
    """One call's input. A set is the elements that share one mean and variance."""

    channels: BatchMoments
    sets: Any  # how many have a valid element
    faint_sets: Any  # how many of those have a variance below epsilon
    offset: Any  # the largest mean² / (var + epsilon) of a set
    epsilon: Any
    momentum: Any  # None unless it is a batch norm
    moving: MovingStats | None
    position: Any


Call = tuple[Site, Summary]
# Kinds of callback, best first. JAX orders callbacks on one device only, and in newer versions of
# Flax, Linen's scan refuses a body that has any effect.
Way = Literal["ordered", "unordered", "pure"]

# One list for all programs, so that a compiled program can serve the next diagnosis too.
_calls: list[Call] = []
_receipts: list[jax.Array] = []
_calls_lock = threading.RLock()
_sites = itertools.count()


def observe(
    step: Callable[[Any], Any],
    batches: Iterable[Any],
    path_of: Callable[[Any], str],
    *,
    unpacking: str | None,
) -> list[list[Call]]:
    """For each batch, the calls that the jitted `step(batch)` makes, in order."""

    def watch(batch: Any, way: Way) -> list[Call]:
        with _calls_lock, WATCHER(_Watcher(path_of, way)):
            _calls.clear()
            _receipts.clear()
            jax.block_until_ready(step(batch))
            jax.effects_barrier()
            calls = _calls.copy()
        return sorted(calls, key=lambda call: call[0].order) if way == "unordered" else calls

    way: Way = "ordered"
    found = []

    def add(_: None, batch: Any) -> None:
        nonlocal way
        try:
            found.append(watch(batch, way))
        except (ValueError, NotImplementedError) as error:
            if way == "ordered" and "ordered" in str(error).lower():
                way = "unordered"
            elif way != "pure" and "data dependency on the scan body" in str(error):
                way = "pure"
            else:
                raise
            add(None, batch)

    stream(add, None, batches, tool="diagnose", unpacking=unpacking)
    return found


def with_receipts(result: Any) -> Any:
    """A layer's result, made to depend on its pure callbacks, which JAX would otherwise drop."""
    while _receipts:
        result = jax.tree.map(functools.partial(_add_zero, _receipts.pop()), result)
    return result


def _add_zero(zero: jax.Array, array: jax.Array) -> jax.Array:
    return array + zero.astype(array.dtype)


@dataclasses.dataclass(frozen=True)
class _Watcher:
    path_of: Callable[[Any], str]
    way: Way

    def __call__(self, sight: Sight) -> None:
        layer = sight.layer
        site = Site(next(_sites), self.path_of(layer), type(layer).__name__, sight.frozen)
        record, summary = functools.partial(_record, site), jax.lax.stop_gradient(_summarize(sight))
        if self.way == "pure":
            zero = jax.ShapeDtypeStruct((), jnp.float32)
            _receipts.append(jax.pure_callback(record, zero, summary, vmap_method="sequential"))
        else:
            jax.debug.callback(record, summary, ordered=self.way == "ordered")


def _record(site: Site, summary: Summary) -> Any:
    _calls.append((site, jax.tree.map(np.array, summary)))
    return np.float32(0)


def _summarize(sight: Sight) -> Summary:
    layer, x, form = sight.layer, arguments.array(sight.x), sight.form
    x = jnp.asarray(x, statistics_dtype(result_dtype(None, x)))
    mask = None if sight.mask is None else arguments.mask_at_rank(jnp.asarray(sight.mask), x.shape)
    axis_name = getattr(layer, "axis_name", None)
    axis_name = axis_name if is_bound(axis_name) else None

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
    return Summary(
        channels=channels,
        sets=usable.sum(),
        faint_sets=(usable & (var < layer.epsilon)).sum(),
        offset=jnp.where(usable & (square > 0), square / (var + layer.epsilon), 0).max(initial=0),
        epsilon=layer.epsilon,
        momentum=getattr(layer, "momentum", None) if sight.moving is not None else None,
        moving=sight.moving,
        position=None if sight.position is None else sight.position.min(),
    )
