"""Packs a norm's arrays into the kernel's six axes, by reshapes that move no data where possible.

The kernel's x is [samples, rows, outer, groups, inner, length]. Samples and groups tell the sets
apart, and the other four are reduced. Parameters vary along the three middle axes (the channels),
or *elementwise*: along length, or along rows when length is 1. Either kind may vary by sample too.
"""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normjax._backends.xla.sums import sum_to_shape

SAMPLES, ROWS, OUTER, GROUPS, INNER, LENGTH = range(6)
_CHANNELS = (OUTER, GROUPS, INNER)
_KEPT = (SAMPLES, GROUPS)
_REDUCED = (ROWS, OUTER, INNER, LENGTH)
_SHORT_LINE = 16  # lines below this length leave much of each vector empty


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which of the kernel's six axes, its slots, each of x's axes becomes part of."""

    shape: tuple[int, ...]
    slots: tuple[int | None, ...]  # None for an axis of size 1
    parameter_slots: tuple[int, ...]
    rows_per_line: int = 1  # rows moved into `outer`, to fill the vectors when channels are few

    @property
    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: self.slots[axis] or 0)

    @property
    def transposes(self) -> bool:
        used = [slot for slot in self.slots if slot is not None]
        return used != sorted(used)

    @property
    def elementwise(self) -> bool:
        return GROUPS not in self.parameter_slots

    @property
    def runs_along_channels(self) -> bool:
        """Whether adjacent elements are different channels, enough of them to fill vectors."""
        return self.size(LENGTH) == 1 and _known(self.size(*_CHANNELS)) >= _SHORT_LINE

    def size(self, *slots: int) -> Any:
        """The product of these slots' sizes: an int, or under `jax.export` a symbol."""
        return math.prod(n for n, slot in zip(self.shape, self.slots, strict=True) if slot in slots)

    def _shape_along(self, slots: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n if s in slots else 1 for n, s in zip(self.shape, self.slots, strict=True))

    def arrange(self, array: jax.Array) -> jax.Array:
        """An array of x's rank with its axes in the kernel's order."""
        return array.transpose(self.order) if self.transposes else array

    def restore(self, array: jax.Array) -> jax.Array:
        return array.transpose(np.argsort(self.order)) if self.transposes else array

    @property
    def arranged_slots(self) -> np.ndarray:
        order = self.order if self.transposes else range(len(self.shape))
        return np.array([self.slots[axis] or 0 for axis in order], np.int64)

    def pack(self, array: jax.Array, slots: tuple[int, ...]) -> jax.Array:
        """`array`, broadcast along `slots`, in the kernel's six axes."""
        array = self.arrange(jnp.broadcast_to(array, self._shape_along(slots)))
        sizes = [self.size(slot) if slot in slots else 1 for slot in range(6)]
        if ROWS in slots:
            sizes[ROWS] //= self.rows_per_line
            sizes[OUTER] *= self.rows_per_line
        elif OUTER in slots and self.rows_per_line > 1:
            return jnp.tile(array.reshape(sizes), (1, 1, self.rows_per_line, 1, 1, 1))
        return array.reshape(sizes)

    def unpack(self, array: jax.Array, slots: tuple[int, ...]) -> jax.Array:
        shape = self._shape_along(slots)
        if not self.transposes:
            return array.reshape(shape)
        return self.restore(array.reshape([shape[axis] for axis in self.order]))

    def pack_sets(self, array: jax.Array) -> jax.Array:
        return self.pack(array, _KEPT)

    def unpack_sets(self, array: jax.Array) -> jax.Array:
        return self.unpack(array, _KEPT)

    def pack_parameter(self, array: jax.Array) -> jax.Array:
        return self.pack(array, self.parameter_slots)

    def unpack_gradient(self, gradient: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        if self.rows_per_line > 1:
            gradient = gradient.reshape(gradient.shape[0], self.rows_per_line, -1).sum(1)
        return sum_to_shape(self.unpack(gradient, self.parameter_slots), shape)

    def pack_mask(self, mask: jax.Array) -> jax.Array:
        """The mask as [samples, rows, channels, length], with 1 where it is constant."""
        varies = {slot for size, slot in zip(mask.shape, self.slots, strict=True) if size != 1}
        if varies & set(_CHANNELS) or (ROWS in varies and self.rows_per_line > 1):
            varies |= set(_CHANNELS)
        packed = self.pack(mask, tuple(slot for slot in range(6) if slot in varies))
        return packed.reshape(*packed.shape[:2], math.prod(packed.shape[2:5]), packed.shape[5])


def plan(
    shape: tuple[int, ...], axes: tuple[int, ...], parameter_shape: tuple[int, ...] | None
) -> Layout:
    """The cheapest layout for a norm along `axes`."""
    runs = _runs(shape, axes, parameter_shape or (1,) * len(shape))
    candidates = []
    for assignment in (*_assignments_in_order(runs), _assignment_by_transposing(runs)):
        slots: list[int | None] = [None] * len(shape)
        needed = set()  # the slots along which the parameters vary
        for run, slot in zip(runs, assignment, strict=True):
            for axis in run.axes:
                slots[axis] = slot
            if run.has_parameters:
                needed.add(slot)
        per_sample = (SAMPLES,) if SAMPLES in needed else ()
        for offered in _parameter_slots(set(assignment)):
            if needed <= {SAMPLES, *offered}:
                candidates.append(Layout(shape, tuple(slots), (*per_sample, *offered)))
    return _with_full_lines(min(candidates, key=_cost))


class _Run(NamedTuple):
    """Adjacent axes of x that play one part, and so go to the same slot."""

    reduced: bool
    has_parameters: bool
    axes: list[int]


def _runs(
    shape: tuple[int, ...], axes: tuple[int, ...], parameter_shape: tuple[int, ...]
) -> list[_Run]:
    def part(axis: int) -> tuple[bool, bool]:
        return axis in axes, parameter_shape[axis] != 1

    used = [axis for axis, size in enumerate(shape) if size != 1]
    return [_Run(*key, list(run)) for key, run in itertools.groupby(used, part)]


def _assignments_in_order(runs: list[_Run]) -> list[tuple[int, ...]]:
    """Every way to give each run a slot that moves no data."""
    assignments: list[tuple[int, ...]] = [()]
    for run in runs:
        longer = []
        for head in assignments:
            for slot in _REDUCED if run.reduced else _KEPT:
                if not head or slot >= head[-1]:
                    longer.append((*head, slot))
        assignments = longer
    return assignments


def _assignment_by_transposing(runs: list[_Run]) -> tuple[int, ...]:
    """A slot for each run that serves every pattern, but may need a transposed copy of x."""
    slots = []
    for run in runs:
        if run.reduced:
            slots.append(INNER if run.has_parameters else ROWS)
        else:
            slots.append(GROUPS if run.has_parameters else SAMPLES)
    return tuple(slots)


def _parameter_slots(taken: set[int]) -> list[tuple[int, ...]]:
    """Where the kernel lets parameters vary: along the channels, or along a lone reduced axis."""
    if not taken & {OUTER, INNER, LENGTH}:
        return [_CHANNELS, (ROWS,)]
    if not taken & {ROWS, OUTER, INNER}:
        return [_CHANNELS, (LENGTH,)]
    return [_CHANNELS]


def _known(size: Any) -> int:
    return size if isinstance(size, int) else 1024  # a symbolic size, as under jax.export


def _cost(layout: Layout) -> float:
    """Rough work for each element, beyond that of streaming it."""
    sizes = [_known(layout.size(slot)) for slot in range(6)]
    elements, channels = math.prod(sizes), math.prod(sizes[OUTER:LENGTH])
    across = sizes[LENGTH] == 1
    line = channels if across else sizes[LENGTH]
    widening = 0
    if across and not layout.elementwise and line < _SHORT_LINE:
        line *= _rows_per_line(layout)
        widening = 1
    line_overhead = 4 if across else 16
    if line < 8:  # shorter than a vector
        line_overhead = 64
    per_line = line_overhead / line
    per_channel = 8 / (sizes[ROWS] * sizes[LENGTH])
    per_unit = 256 * sizes[SAMPLES] / elements
    per_parameter = 4 * _known(layout.size(*layout.parameter_slots)) / elements
    unblocked = 0.01 * (sizes[OUTER] > 1) + 0.5 * (sizes[OUTER] > 1 and channels > 4096)
    extras = 1000 * layout.transposes + widening + unblocked
    return per_line + per_channel + per_unit + per_parameter + extras


def _rows_per_line(layout: Layout) -> int:
    """The most rows that divide them evenly and make a line of at most 128 elements."""
    rows, channels = layout.size(ROWS), layout.size(*_CHANNELS)
    if not (isinstance(rows, int) and isinstance(channels, int)):
        return 1
    return max(k for k in range(1, max(128 // channels, 1) + 1) if rows % k == 0)


def _with_full_lines(layout: Layout) -> Layout:
    across = layout.size(LENGTH) == 1
    if across and not layout.elementwise and _known(layout.size(*_CHANNELS)) < _SHORT_LINE:
        return dataclasses.replace(layout, rows_per_line=_rows_per_line(layout))
    return layout
