"""Where to look in a program, and in the programs that it calls. Nothing here runs."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from normjax._jax import control, equations, programs
from normjax._jax.programs import Equation, Program
from normjax._monitor.following import earliest_form, stored_origin
from normjax._monitor.norms import is_own_call
from normjax._sites.graph import Graph, Node, Value

Tree = Any  # of arrays
Trail = tuple[Equation, ...]

# Outputs cannot be added to these, since their authors' rules know nothing of them.
SEALED = programs.DERIVATIVE_RULES | programs.BATCHING_RULES
_ENTERED = programs.CALLS | programs.CONTROL | SEALED
_WITHOUT_DERIVATIVES = ("while", "pure_callback", "io_callback", "ffi_call", "pallas_call")


class Tap(NamedTuple):
    """Where a gradient is read: all that reaches a value, or only what one reader sends back."""

    value: Value
    reader: Node | None = None


@dataclasses.dataclass(eq=False)
class Watch:
    """Something to compute from a program's values, and to carry out of it."""

    label: Any
    node: Node  # its place in the order of execution
    values: Sequence[Value]
    read: Callable[..., Tree]  # from those values
    tap: Tap | None = None
    # For a `while_loop`: how an iteration joins those before, and whether to heed no more of them.
    accumulate: Callable[[Tree, Tree], Tree] = lambda before, now: now
    is_final: Callable[[Tree], Any] = lambda values: False


class Body(NamedTuple):
    """One program, with what its callers know of it."""

    graph: Graph
    calls: Trail
    origins: dict[Value, int]  # which of the outermost program's inputs an input is


@dataclasses.dataclass(eq=False)
class Entry:
    """A watch, with its place in the whole program."""

    number: int  # counts up in the program's order
    watch: Watch
    around: tuple[Node, ...]  # the calls that it lies within, outermost first


@dataclasses.dataclass(eq=False)
class Plan:
    program: Program
    graph: Graph
    depth: int  # how many calls it lies within
    own: list[Entry] = dataclasses.field(default_factory=list)
    taps: dict[Entry, Tap] = dataclasses.field(default_factory=dict)
    detached: set[Node] = dataclasses.field(default_factory=set)  # no gradient may enter them
    inner: dict[Node, list["Plan"]] = dataclasses.field(default_factory=dict)

    def walk(self) -> Iterator["Plan"]:
        yield self
        for plan in itertools.chain.from_iterable(self.inner.values()):
            yield from plan.walk()

    def drop_taps(self) -> None:
        for plan in self.walk():
            plan.taps.clear()

    @property
    def entries(self) -> list[Entry]:
        """Its own and those of the programs that it calls, in order."""
        found = (entry for plan in self.walk() for entry in plan.own)
        return sorted(found, key=lambda entry: entry.number)


class Planner:
    """Asks `find` for the watches in each body.

    Attributes:
        out_of_reach: The calls that hold watches, and that nothing can be carried out of.
    """

    def __init__(self, find: Callable[[Body], list[Watch]]) -> None:
        self._find = find
        self._numbers = itertools.count()
        self.out_of_reach: list[Trail] = []

    def plan(self, program: Program) -> Plan:
        return self._plan(program, (), range(len(programs.opened(program).invars)))

    def _plan(
        self, program: Program, around: tuple[Node, ...], origins: Sequence[int | None]
    ) -> Plan:
        graph = Graph(program, keep=is_own_call)
        known = {v: i for v, i in zip(graph.inputs, origins, strict=True) if i is not None}
        calls = tuple(equation for node in around for equation in node.trail)
        body, plan = Body(graph, calls, known), Plan(program, graph, len(around))
        watches: dict[Node, list[Watch]] = {}
        for watch in self._find(body):
            watches.setdefault(watch.node, []).append(watch)
        for node in graph.nodes:
            for watch in watches.get(node, ()):
                plan.own.append(entry := Entry(next(self._numbers), watch, around))
                if watch.tap:
                    plan.taps[entry] = watch.tap
            if programs.bodies(node.equation) and not is_own_call(node.equation):
                self._enter(plan, body, node, around)
        return plan

    def _enter(self, plan: Plan, body: Body, node: Node, around: tuple[Node, ...]) -> None:
        kind = programs.name_of(node.equation)
        if equations.is_backward(node.trail):
            return
        origins = [body.origins.get(stored_origin(each)) for each in node.operands]
        inner = []
        for program in programs.bodies(node.equation):
            count = len(programs.opened(program).invars)
            is_entered = _can_enter(node, program)
            # A body's inputs are the last of the operands.
            own = origins[len(origins) - count :] if is_entered else [None] * count
            plan_body = functools.partial(self._plan, program, (*around, node), own)
            found = control.with_axes_of(node.equation, plan_body)
            if is_entered:
                inner.append(found)
            elif found.entries:
                self.out_of_reach.append(body.calls + node.trail)
        if not any(each.entries for each in inner):
            return
        plan.inner[node] = inner
        is_sealed = any(programs.name_of(each.equation) in SEALED for each in (*around, node))
        for each in inner:
            if kind not in programs.LOOPS:
                plan.taps |= _hoisted_taps(each, node, is_sealed)
            if kind in SEALED or kind == "while":  # `jax.grad` does not look inside these
                each.drop_taps()


def detach(plan: Plan, moving_inputs: Sequence[bool]) -> None:
    """Keeps taps from sending gradients through what has none, where `jax.grad` would send none.

    `moving_inputs` says which inputs depend on the arrays that the caller differentiates.
    """
    moving = set(itertools.compress(plan.graph.inputs, moving_inputs))
    for node in plan.graph.nodes:
        moves = [each in moving for each in node.operands]
        if any(moves) and node.name != "stop_gradient":
            moving.update(each for each in node.outputs if _has_gradient(each))
            moving.update(node.operands if node.equation.effects else ())  # it may write to a ref
        if node in plan.inner and node.name != "while":
            # A loop's carry may come to depend on any of its operands.
            moves = [any(moves)] * len(moves) if node.name == "scan" else moves
            for inner in plan.inner[node]:
                detach(inner, moves[len(moves) - len(inner.graph.inputs) :])
        elif not any(moves) and _has_no_derivative(node.equation):
            plan.detached.add(node)


def _has_gradient(value: Value) -> bool:
    return jnp.issubdtype(getattr(value.aval, "dtype", float), jnp.inexact)


def _has_no_derivative(equation: Equation) -> bool:
    if equation.primitive.name in _WITHOUT_DERIVATIVES:
        return True
    bodies = [] if equation.primitive.name in SEALED else programs.bodies(equation)
    return any(_has_no_derivative(each) for body in bodies for each in programs.opened(body).eqns)


def _can_enter(node: Node, body: Program) -> bool:
    kind = programs.name_of(node.equation)
    if kind in SEALED:
        return not node.equation.effects  # its body runs a second time
    return kind in _ENTERED and body is not node.params.get("cond_jaxpr")


def _hoisted_taps(plan: Plan, call: Node, is_sealed: bool) -> dict[Entry, Tap]:
    """Takes the taps on a body's inputs out to its caller, which may read those arrays too."""
    inputs = plan.graph.inputs
    operands = dict(zip(inputs, call.operands[len(call.operands) - len(inputs) :], strict=True))
    hoisted = {}
    for entry, tap in plan.taps.items():
        if tap.reader is None and tap.value in operands:
            hoisted[entry] = Tap(earliest_form(operands[tap.value]))
        elif is_sealed and (term := _input_with_same_gradient(tap, inputs)):
            hoisted[entry] = Tap(operands[term], call)
    for entry in hoisted:
        del plan.taps[entry]
    return hoisted


def _input_with_same_gradient(tap: Tap, inputs: list[Value]) -> Value | None:
    """An input that is added to the tapped value, and that nothing else reads."""
    terms = [tap.value] if tap.reader else tap.value.operands * (tap.value.operation == "add")
    for term in terms:
        while len(term.readers) == 1 and (term.is_widened or term.is_reshaped):
            term = term.operands[0]
        if term in inputs and len(term.readers) == 1 and term.size == tap.value.size:
            return term
    return None
