"""Runs a program's equations as they are, and carries what a plan watches out as more outputs.

Each call that holds a watch is traced again through its public form, such as `lax.scan`.
"""

import collections
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from normjax._jax import control, equations, programs
from normjax._jax.programs import Equation
from normjax._monitor.gradients import Probes, tapped
from normjax._monitor.plans import SEALED, Entry, Plan, Trail, Tree
from normjax._sites.graph import Node, Value

Array = Any  # or a reference to one


class Record(NamedTuple):
    """What a watch read. Arrays lead with an axis for each scan around it, then one of devices."""

    values: Tree
    calls: jax.Array  # how often it ran


Records = dict[int, Record]  # by the number of the entry
Outcome = tuple[list[Array], Records]


def run(plan: Plan, inputs: Sequence[Array], probes: Probes) -> Outcome:
    """The program's outputs, and a record for each of the plan's entries."""
    return _Run(plan, probes).run(inputs)


def scans_around(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.name == "scan"]


def _key(trail: Trail) -> tuple[int, ...]:
    return tuple(map(id, trail))


class _Run:
    """Follows the program itself, since its graph has opened `jit` calls and merged twins."""

    def __init__(self, plan: Plan, probes: Probes) -> None:
        self._plan, self._probes = plan, probes
        self._arrays: dict[Value, Array] = {}
        self._records: Records = {}
        self._taps: dict[Any, list[Array]] = collections.defaultdict(list)
        for entry, tap in plan.taps.items():
            self._taps[tap].append(probes[entry.number])

        watched = [value for entry in plan.own for value in entry.watch.values]
        self._wanted = {*watched, *(tap.value for tap in plan.taps.values())}
        nodes = [value.node for value in self._wanted if value.node]
        nodes += [*plan.inner, *(tap.reader for tap in plan.taps.values() if tap.reader)]
        nodes += plan.detached
        self._nodes = {_key(node.trail): node for node in nodes}
        # A model may compute its norm's input twice, and the gradient is then the sum of both.
        with_tap = {tap.value for tap in plan.taps.values()}
        self._twins = {_key(trail): v for trail, v in plan.graph.twins if v in with_tap}
        keys = (*self._nodes, *self._twins)
        self._opened = {key[:depth] for key in keys for depth in range(1, len(key))}
        self._constants: dict[int, Array] = {}

    def run(self, inputs: Sequence[Array]) -> Outcome:
        graph = self._plan.graph
        for value, array in graph.given.items():
            if value in self._wanted:
                # Several of a graph's values may stand for one constant.
                self._constants[id(array)] = self._keep(value, self._constant(None, array))
        inputs = [self._keep(*pair) for pair in zip(graph.inputs, inputs, strict=True)]
        outputs = self._interpret(self._plan.program, inputs, ())
        for entry in self._plan.own:
            arrays = [lax.stop_gradient(self._arrays[each]) for each in entry.watch.values]
            with jax.named_scope("monitor"):
                read = control.in_any_mesh(entry.watch.read, *arrays)
                self._records[entry.number] = _record(read, calls=1)
        return outputs, self._records

    def _constant(self, atom: Any, array: Array) -> Array:
        return self._constants.get(id(array), array)

    def _keep(self, value: Value, array: Array) -> Array:
        array = self._tapped(array, value, None)
        if value in self._wanted:
            self._arrays[value] = array
        return array

    def _tapped(self, array: Array, value: Value, reader: Node | None) -> Array:
        return functools.reduce(tapped, self._taps.get((value, reader), ()), array)

    def _interpret(self, program: Any, inputs: Sequence[Array], calls: Trail) -> list[Array]:
        step = functools.partial(self._step, calls)
        return programs.interpret(program, inputs, step, self._constant)

    def _step(self, calls: Trail, equation: Equation, inputs: list[Array]) -> list[Array]:
        trail = (*calls, equation)
        if _key(trail) in self._opened:
            return self._interpret(equation.params["jaxpr"], inputs, trail)
        if _key(trail) in self._twins:
            return [self._arrays[self._twins[_key(trail)]]]
        node = self._nodes.get(_key(trail))
        with equations.as_at(trail):
            if node is None:
                return programs.bind(equation, inputs)
            if node in self._plan.detached:
                inputs = lax.stop_gradient(inputs)
            for value in dict.fromkeys(node.operands):
                position = node.operands.index(value)
                inputs[position] = self._tapped(inputs[position], value, node)
            if node in self._plan.inner:
                with equation.ctx.manager:
                    rule = _RULES[programs.name_of(equation)]
                    outputs, records = rule(equation, self._plan.inner[node], inputs, self._probes)
                self._records |= records
            else:
                outputs = programs.bind(equation, inputs)
            return [self._keep(*pair) for pair in zip(node.outputs, outputs, strict=True)]


def _record(values: Tree, calls: int, scans: tuple[int, ...] = (), devices: int = 1) -> Record:
    def spread(array: jax.Array) -> jax.Array:
        # Loops and branches want one type, whichever devices' data a reading came from.
        return control.varying_everywhere(
            jnp.broadcast_to(array, (*scans, devices, *jnp.shape(array)))
        )

    return jax.tree.map(spread, Record(values, jnp.float32(calls)))


def leading_shape(nodes: Sequence[Node]) -> tuple[tuple[int, ...], int]:
    """The lengths of the scans among these calls, and the number of devices that they map over."""
    lengths = tuple(node.params["length"] for node in scans_around(nodes))
    maps = [node.params for node in nodes if node.name == "shard_map"]
    sizes = (each["mesh"].shape[axis] for each in maps for axis in each["newly_manual_axes"])
    return lengths, math.prod(sizes)


def _blanks(plan: Plan) -> Records:
    """The records of a body that has not run."""
    blanks = {}
    for entry in plan.entries:
        types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in entry.watch.values]
        read = jax.eval_shape(entry.watch.read, *types)
        zeros = jax.tree.map(lambda each: jnp.zeros(each.shape, each.dtype), read)
        blanks[entry.number] = _record(zeros, 0, *leading_shape(entry.around[plan.depth :]))
    return blanks


def _probes_in(plan: Plan, probes: Probes) -> Probes:
    return {entry.number: probes[entry.number] for each in plan.walk() for entry in each.taps}


def _call(equation: Equation, plans: list[Plan], inputs: list[Array], probes: Probes) -> Outcome:
    return run(plans[0], inputs, probes)


def _jit(equation: Equation, plans: list[Plan], inputs: list[Array], probes: Probes) -> Outcome:
    if equations.is_plain_call(equation):
        return run(plans[0], inputs, probes)
    of_inputs, of_outputs = control.jit_shardings(equation)
    body = functools.partial(run, plans[0])
    compiled = jax.jit(body, in_shardings=(of_inputs, None), out_shardings=(of_outputs, None))
    return compiled(inputs, _probes_in(plans[0], probes))


def _remat(equation: Equation, plans: list[Plan], inputs: list[Array], probes: Probes) -> Outcome:
    given = programs.parameters(equation)
    options = {name: given[name] for name in ("policy", "prevent_cse") if name in given}
    return jax.checkpoint(lambda *xs: run(plans[0], xs, probes), **options)(*inputs)


def _sealed(equation: Equation, plans: list[Plan], inputs: list[Array], probes: Probes) -> Outcome:
    """The call stays as it is. XLA merges this copy of its body with it, or drops what is idle."""
    _, records = run(plans[0], lax.stop_gradient(inputs), {})
    return programs.bind(equation, inputs), records


def _scan(equation: Equation, plans: list[Plan], inputs: list[Array], probes: Probes) -> Outcome:
    constant_count, carry_count = control.scan_counts(equation)
    constants, rest = inputs[:constant_count], inputs[constant_count:]

    def step(carry: list[Array], slices: tuple[list[Array], Probes]) -> tuple[list[Array], Outcome]:
        outputs, records = run(plans[0], [*constants, *carry, *slices[0]], slices[1])
        return outputs[:carry_count], (outputs[carry_count:], records)

    options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
    stacks = (rest[carry_count:], _probes_in(plans[0], probes))
    stacked: Outcome
    carry, stacked = lax.scan(step, rest[:carry_count], stacks, **options)
    return [*carry, *stacked[0]], stacked[1]


def _while(equation: Equation, plans: list[Plan], inputs: list[Array], probes: Probes) -> Outcome:
    first = equation.params["cond_nconsts"]
    last = first + equation.params["body_nconsts"]

    def goes_on(carry: list[Array]) -> jax.Array:
        arguments = [*inputs[:first], *carry]
        return programs.interpret(equation.params["cond_jaxpr"], arguments, programs.bind)[0]

    def step(state: Outcome) -> Outcome:
        carry, before = state
        outputs, now = run(plans[0], [*inputs[first:last], *carry], {})
        if equation.params["cond_jaxpr"].out_avals[0].shape:
            outputs = _where_lanes(goes_on(carry), outputs, carry)
        return outputs, _accumulated(plans[0].entries, before, now)

    start = (inputs[last:], _blanks(plans[0]))
    return lax.while_loop(lambda state: goes_on(state[0]).any(), step, start)


def _where_lanes(going: jax.Array, new: list[Array], old: list[Array]) -> list[Array]:
    """Under `vmap` a loop has a condition for each lane, and a lane that is done stands still."""
    lanes = tuple(range(going.ndim))
    masks = [lax.broadcast_in_dim(going, each.shape, lanes) for each in old]
    return list(map(lax.select, masks, new, old))


def _accumulated(entries: list[Entry], before: Records, now: Records) -> Records:
    """Stands still after the first fault, since the next iteration spreads it to every watch."""
    ended = [jnp.any(each.watch.is_final(before[each.number].values)) for each in entries]
    is_over = functools.reduce(jnp.logical_or, ended)
    found = {}
    for entry in entries:
        old, new = before[entry.number], now[entry.number]
        joined = Record(entry.watch.accumulate(old.values, new.values), old.calls + new.calls)
        stays = is_over | (new.calls == 0)
        found[entry.number] = jax.tree.map(functools.partial(_where_leading, stays), old, joined)
    return found


def _where_leading(mask: jax.Array, chosen: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, chosen.ndim)), chosen, other)


def _cond(equation: Equation, plans: list[Plan], inputs: list[Array], probes: Probes) -> Outcome:
    def branch(taken: Plan, *operands: Array) -> Outcome:
        outputs, records = run(taken, operands, probes)
        for other in plans:
            if other is not taken:
                records |= _blanks(other)
        return outputs, records

    branches = [functools.partial(branch, plan) for plan in plans]
    if (platforms := equation.params.get("branches_platforms")) is None:
        return lax.switch(inputs[0], branches, *inputs[1:])
    by_platform: dict[str, Any] = {}
    for names, function in zip(platforms, branches, strict=True):
        by_platform |= dict.fromkeys(names or ["default"], function)
    return lax.platform_dependent(*inputs[1:], **by_platform)


def _shard_map(
    equation: Equation, plans: list[Plan], inputs: list[Array], probes: Probes
) -> Outcome:
    given, plan = equation.params, plans[0]
    axes: tuple[Hashable, ...] = tuple(
        name for name in given["mesh"].axis_names if name in given["newly_manual_axes"]
    )

    def on_device(inputs: tuple[Array, ...], probes: Probes) -> tuple[tuple[Array, ...], Records]:
        def own_part(probe: jax.Array) -> jax.Array:
            parts = probe.reshape(*probe.shape[:-2], lax.axis_size(axes), -1, probe.shape[-1])
            parts = control.varying_everywhere(parts)
            return lax.dynamic_index_in_dim(parts, lax.axis_index(axes), -3, keepdims=False)

        outputs, records = run(plan, inputs, jax.tree.map(own_part, probes))
        return tuple(outputs), records

    specs = {}
    for entry in plan.entries:
        scans = scans_around(entry.around[plan.depth :])
        specs[entry.number] = jax.P(*[None] * len(scans), axes)
    mapped = jax.shard_map(
        on_device,
        mesh=given["mesh"],
        in_specs=(tuple(given["in_specs"]), jax.P()),
        out_specs=(tuple(given["out_specs"]), specs),
        axis_names=given["newly_manual_axes"],
        check_vma=given["check_vma"],
    )
    outputs, records = jax.jit(mapped)(tuple(inputs), _probes_in(plan, probes))
    return list(outputs), records


_RULES: dict[str, Callable[[Equation, list[Plan], list[Array], Probes], Outcome]] = {
    **dict.fromkeys(programs.CALLS, _call),
    **dict.fromkeys(SEALED, _sealed),
    **dict.fromkeys(("remat2", "remat3"), _remat),
    "jit": _jit,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
