"""Runs a model on batches under the monitor, and collects what each norm received."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normjax._jax.notes import label_of
from normjax._layers.watching import WATCHER
from normjax._monitor.observing import Note, observe
from normjax._monitor.readings import Readings
from normjax._monitor.rows import Row
from normjax._tools.batches import stream
from normjax._tools.diagnosis.positions import Member, Positions
from normjax._tools.diagnosis.summaries import Identify, NoteLabel, Summarizer, Summary, TracedCall

Tree = Any  # of arrays


class PreparedModel(NamedTuple):
    """A model that is ready to be diagnosed.

    Attributes:
        bind: Makes a function of one batch from `variables`. Equal ones share compiled programs.
        variables: With the tags that `positions` gave.
        unpacking: As in `stream`.
    """

    bind: Callable[[Tree], Callable[[Tree], Tree]]
    variables: Tree
    identify: Identify
    positions: Positions
    unpacking: str | None


class Call(NamedTuple):
    """One call of a norm layer, on one device or in one lane of a `vmap`."""

    order: tuple[int, ...]  # sorts with the monitor's rows
    member: Member
    site: TracedCall
    summary: Summary

    @property
    def key(self) -> Hashable:
        """The same for the calls that make one row."""
        return self.member, self.summary.channels.var.size


class Run(NamedTuple):
    """What one batch showed.

    Attributes:
        calls: As in evaluation, where batch norms use their moving statistics.
        calls_by_batch: As in training, where each uses the batch's.
        readings: The monitor's, as in evaluation, which cover hand-written norms too.
        unread: The source lines of calls that the monitor could not look into.
        in_output: Which of "NaN", "inf" and "-inf" the model's output holds, if it has an array.
    """

    calls: list[Call]
    calls_by_batch: list[Call]
    readings: tuple[Row, ...]
    unread: tuple[str, ...]
    in_output: list[str] | None


@dataclasses.dataclass
class Received:
    """All that one layer received.

    Attributes:
        uses: The summaries of its first call in every batch, of its second, and so on.
    """

    member: Member
    site: TracedCall
    uses: dict[int, list[Summary]]

    @property
    def summaries(self) -> list[Summary]:
        return [summary for use in self.uses.values() for summary in use]

    @property
    def follows_batches(self) -> bool:
        """Whether it is a batch norm that would use each batch's statistics in training."""
        return self.uses[0][0].momentum is not None and not self.site.frozen


def run_all(subject: PreparedModel, batches: Iterable[Tree]) -> list[Run]:
    runs = []
    step = functools.partial(_step, subject.bind, subject.identify, subject.variables)

    def add(_: None, batch: Tree) -> None:
        notes, readings, in_output = jax.device_get(step(batch, by_batch=False))
        calls = calls_by_batch = _calls(notes, subject.positions)
        if any(each.summary.momentum is not None and not each.site.frozen for each in calls):
            notes = jax.device_get(step(batch, by_batch=True)[0])
            calls_by_batch = _calls(notes, subject.positions)
        found = [name for name, is_there in in_output.items() if is_there] if in_output else None
        runs.append(Run(calls, calls_by_batch, readings.report().rows, readings.unread, found))

    stream(add, None, batches, tool="diagnose", unpacking=subject.unpacking)
    return runs


def by_layer(batches: Iterable[list[Call]]) -> dict[Hashable, Received]:
    """By the calls' keys, in the order of the first call."""
    found: dict[Hashable, Received] = {}
    for calls in batches:
        uses: dict[Hashable, dict[tuple[int, ...], int]] = collections.defaultdict(dict)
        for call in calls:
            # Devices and lanes run side by side, so they have one order and make one use.
            use = uses[call.key].setdefault(call.order, len(uses[call.key]))
            received = found.setdefault(call.key, Received(call.member, call.site, {}))
            received.uses.setdefault(use, []).append(call.summary)
    return found


@functools.partial(jax.jit, static_argnums=(0, 1), static_argnames="by_batch")
def _step(
    bind: Callable[[Tree], Callable[[Tree], Tree]],
    identify: Identify,
    variables: Tree,
    batch: Tree,
    *,
    by_batch: bool,
) -> tuple[list[Note], Readings | None, dict[str, jax.Array]]:
    with WATCHER(Summarizer(identify, by_batch)):
        result, readings, notes = observe(bind(variables), (batch,), {}, label_of)
    if by_batch:
        return notes, None, {}
    arrays = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]
    if not arrays:
        return notes, readings, {}
    floats = [each.real for each in arrays if jnp.issubdtype(each.dtype, jnp.inexact)]
    in_output = {}
    for name, test in (("NaN", jnp.isnan), ("inf", jnp.isposinf), ("-inf", jnp.isneginf)):
        in_output[name] = jnp.array([test(each).any() for each in floats], bool).any()
    return notes, readings, in_output


def _calls(notes: list[Note], positions: Positions) -> list[Call]:
    calls = [call for note in notes for call in _calls_in(note, positions)]
    return sorted(calls, key=lambda call: call.order)


def _calls_in(note: Note, positions: Positions) -> Iterator[Call]:
    assert isinstance(note.label, NoteLabel)
    site, lengths = note.label.site, [loop.length for loop in note.place.loops]
    stacked: Summary = note.label.structure.unflatten(note.values)
    # The leading axes are the scans', then the devices', then those that `vmap` added.
    for index in np.ndindex(stacked.sets.shape):
        if not note.calls[index[: note.calls.ndim]]:
            continue
        summary = note.label.structure.unflatten(each[index] for each in note.values)
        steps = index[: len(lengths)]
        if summary.tag is None:
            member = positions.by_loops(site.path, lengths, steps)
        else:
            first, last = summary.tag
            member = positions.by_tag(int(first), int(last), site.tag_size)
        yield Call(note.place.order(steps), member, site, summary)
