"""Runs a traced call with a watch on each of its norms, and turns the records into readings."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import KeyPath

from normjax._calls.tracing import Traced, trace
from normjax._jax import control, equations
from normjax._jax.programs import Equation, Program
from normjax._monitor import gradients, names, running, watching
from normjax._monitor.fields import SIZES, NormSite, Reading
from normjax._monitor.gradients import Probes
from normjax._monitor.places import Loop, Place
from normjax._monitor.plans import Body, Entry, Planner, Watch, detach
from normjax._monitor.readings import Readings
from normjax._monitor.running import Record, Records
from normjax._monitor.sizes import Size, largest, pooled
from normjax._sites.graph import Node

LabelOf = Callable[[Equation], Hashable | None]


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "calls"],
    meta_fields=["label", "place"],
)
@dataclasses.dataclass(frozen=True)
class Note:
    """The operands of an equation that a tool asked for, with the leading axes of a `Record`."""

    label: Hashable
    place: Place
    values: list[jax.Array]  # in a `while_loop`, those of the last iteration that was heeded
    calls: jax.Array


def observe(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    label_of: LabelOf = lambda equation: None,
) -> tuple[Any, Readings, list[Note]]:
    """The function's result, its readings, and a note of each equation that has a label."""
    traced = trace(fn, args, kwargs)
    observer = Observer(traced.program, paths_of(traced), label_of)
    outputs, records = observer.run(traced.inputs, {})
    return traced.finish(outputs), observer.readings(records, {}), observer.notes(records)


def paths_of(traced: Traced) -> list[list[KeyPath]]:
    """Where each input lies in the model, whether that is the function or an argument."""
    pairs = zip(traced.paths_in_fn, traced.paths, strict=True)
    return [[*in_fn, *(path[1:] for path in in_arguments)] for in_fn, in_arguments in pairs]


class Observer:
    def __init__(
        self,
        program: Program,
        paths: Sequence[Sequence[KeyPath]],
        label_of: LabelOf = lambda equation: None,
        *,
        differentiated: int | None = None,
    ) -> None:
        """To read gradients, say how many of the first inputs are `differentiated`."""

        def find(body: Body) -> list[Watch]:
            return watching.watches(body) + _noting(body, label_of)

        planner = Planner(find)
        self._plan = planner.plan(program)
        if differentiated is None:
            self._plan.drop_taps()
        else:
            detach(self._plan, [True] * differentiated)
        self._unread = tuple(dict.fromkeys(map(equations.source_line, planner.out_of_reach)))
        self._paths = paths
        self._entries = self._plan.entries
        self._starts: dict[Node, int] = {}
        for entry in self._entries:
            for node in entry.around:
                self._starts.setdefault(node, entry.number)

    def probes(self) -> Probes:
        """Zeros. Their cotangents, after `run`, are what `readings` needs."""
        probes = {}
        for plan in self._plan.walk():
            for entry, tap in plan.taps.items():
                scans, devices = running.leading_shape(entry.around[: plan.depth])
                probes[entry.number] = gradients.probe((*scans, devices), tap.value.dtype)
        return probes

    def run(self, inputs: Sequence[Any], probes: Probes) -> tuple[list[Any], Records]:
        return running.run(self._plan, inputs, probes)

    def readings(self, records: Records, cotangents: Probes) -> Readings:
        entries = [each for each in self._entries if isinstance(each.watch.label, watching.Label)]
        found = names.names([each.watch.label.clues for each in entries], self._paths)
        sites, values = [], []
        for name, entry in zip(found, entries, strict=True):
            clues, dtypes, hand_written = entry.watch.label
            sites.append(NormSite(name, clues.source, dtypes, hand_written, self._place(entry)))
            cotangent = cotangents.get(entry.number)
            gradient = None if cotangent is None else gradients.size_in(cotangent)
            values.append((records[entry.number], gradient))
        readings = [control.in_any_mesh(_reading, *each) for each in _from_every_device(values)]
        return Readings(tuple(sites), tuple(readings), self._unread)

    def notes(self, records: Records) -> list[Note]:
        entries = (e for e in self._entries if not isinstance(e.watch.label, watching.Label))
        return [Note(e.watch.label, self._place(e), *records[e.number]) for e in entries]

    def _place(self, entry: Entry) -> Place:
        loops = (
            Loop(self._starts[scan], scan.params["length"], scan.params["reverse"])
            for scan in running.scans_around(entry.around)
        )
        return Place(entry.number, tuple(loops))


def _noting(body: Body, label_of: LabelOf) -> list[Watch]:
    found = []
    for node in body.graph.nodes:
        if (label := label_of(node.equation)) is not None:
            found.append(Watch(label, node, node.operands, lambda *values: list(values)))
    return found


def _from_every_device(values: Any) -> Any:
    """Inside the caller's own `shard_map`, widens each array's last axis to all of its devices."""
    axes = control.manual_axes()
    if not axes:
        return values
    is_here = jnp.arange(lax.axis_size(axes)) == lax.axis_index(axes)

    def placed(array: jax.Array) -> jax.Array:
        return jnp.where(is_here[:, None], array[..., None, :], 0)

    # A sum gives the type that `out_specs=P()` asks for, and XLA joins all of these into one.
    gathered = lax.psum(jax.tree.map(placed, values), axes)
    return jax.tree.map(lambda array: array.reshape(*array.shape[:-2], -1), gathered)


@jax.jit
def _reading(record: Record, gradient: Size | None) -> Reading:
    """Pools the devices."""

    def whole(size: Size) -> Size:
        return pooled(size) if size.max.shape[-1] > 1 else Size(*(each[..., 0] for each in size))

    measures: watching.Measures = record.values
    calls = record.calls.max(-1)
    sizes: list[Any] = [*whole(measures.input), *whole(measures.output), None, None]
    if gradient:  # an array has one even if the branch with its norm was not taken
        sizes[-2:] = (jnp.where(calls > 0, each, 0) for each in whole(gradient))
    variances = {"variance_max": measures.variance_max, "variance_error": measures.variance_error}
    worst = jax.tree.map(functools.partial(largest, axis=-1), variances)
    return Reading(**dict(zip(SIZES, sizes, strict=True)), **worst, calls=calls)
