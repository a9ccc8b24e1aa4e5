"""A program as a graph of values, in which a norm can take the place of several operations.

Plain `jit` calls are opened, since `jnp.var` and its like would otherwise hide half of a norm.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Protocol

from normjax._jax import equations, programs
from normjax._jax.programs import Equation, Program
from normjax._sites import constants

CAST, BROADCAST = "convert_element_type", "broadcast_in_dim"
SUMS_OVER_DEVICES = ("psum", "psum_invariant")
PRODUCTS = ("dot_general", "conv_general_dilated")
HINTS = ("sharding_constraint", "name")  # they say where a value lies, and whether it is kept
# Programs often compute these twice, once for the statistics and once for the result.
_TESTS = ("not", "is_finite", "eq", "ne", "lt", "le", "gt", "ge")
_SHARED = (CAST, BROADCAST, "reshape", "add", "sub", *_TESTS)


class Producer(Protocol):
    """An operation, or a norm that stands in for several."""

    @property
    def index(self) -> int: ...

    @property
    def inputs(self) -> Sequence["Value"]: ...


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    """An array of the program."""

    aval: Any
    node: "Node | None" = None
    constant: float | None = None  # if one known number fills it
    replacement: Producer | None = None  # computes it in place of `node`
    readers: "list[Producer | None]" = dataclasses.field(default_factory=list)  # None: the caller

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def size(self) -> int:
        return math.prod(self.aval.shape)

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def producer(self) -> Producer | None:
        return self.replacement or self.node

    @property
    def index(self) -> int:
        return -1 if self.node is None else self.node.index

    @property
    def operation(self) -> str | None:
        """The name of the primitive that computes it, unless a norm now does."""
        return None if self.node is None or self.replacement else self.node.name

    @property
    def operands(self) -> list["Value"]:
        return [] if self.node is None else self.node.operands

    @property
    def params(self) -> dict[str, Any]:
        return {} if self.node is None else self.node.params

    @property
    def is_reshaped(self) -> bool:
        """Whether it holds its operand's elements in the same order."""
        if self.node is not None and self.operation == "reshape":
            return self.node.params["dimensions"] is None
        if self.node is not None and self.operation == BROADCAST:
            axes = list(self.node.params["broadcast_dimensions"])
            return axes == sorted(axes) and self.size == self.operands[0].size
        return self.operation in ("squeeze", "copy")

    @property
    def is_cast(self) -> bool:
        """Whether it is its operand in another of the dtypes that norms compute in."""
        pair = (self, *self.operands)
        return self.operation == CAST and all(constants.is_real(each.dtype) for each in pair)

    @property
    def is_widened(self) -> bool:
        """Whether it is a cast that rounds nothing."""
        if not self.is_cast:
            return False
        source = self.operands[0].dtype
        return source == self.dtype or source.itemsize < self.dtype.itemsize

    @property
    def awaits_sum(self) -> bool:
        """Whether it, or its gradient, is typed as terms that the devices have yet to add up."""
        types = self.aval.sharding.spec, self.aval.manual_axis_type
        return any(each.unreduced or each.reduced for each in types)


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """An operation of the program."""

    name: str
    trail: tuple[Equation, ...]  # its equation, after those of the opened calls around it
    index: int  # its place in the program's order
    operands: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    after: Value | None = None  # stands for the effect before this one

    @property
    def equation(self) -> Equation:
        return self.trail[-1]

    @property
    def params(self) -> dict[str, Any]:
        return programs.parameters(self.equation)

    @property
    def inputs(self) -> list[Value]:
        return self.operands if self.after is None else [*self.operands, self.after]


class Graph:
    """A `jit` for which `keep` is true stays one node, as every other kind of call does."""

    def __init__(
        self, program: Program, keep: Callable[[Equation], bool] = lambda _: False
    ) -> None:
        self._keep = keep
        self.inputs = [Value(each.aval) for each in programs.opened(program).invars]
        self.positions = {value: position for position, value in enumerate(self.inputs)}
        self.given: dict[Value, Any] = {}  # literals and constants
        self.nodes: list[Node] = []
        # The equations that only repeat a node, and so have none, each with that node's output.
        self.twins: list[tuple[tuple[Equation, ...], Value]] = []
        self._last_effect: Value | None = None
        self._shared: dict[Any, list[Value]] = {}
        self._spans: list[tuple[int, int]] = []  # of replacements, which may read later values
        self.outputs = self._open(program, self.inputs, ())
        del self._keep  # it may hold the program, which a cache of graphs must not keep alive

    def _open(self, program: Program, inputs: list[Value], calls: tuple[Any, ...]) -> list[Value]:
        return programs.interpret(program, inputs, functools.partial(self._add, calls), self._give)

    def _give(self, atom: Any, array: Any) -> Value:
        value = Value(atom.aval, constant=constants.of_array(array, atom.aval))
        self.given[value] = array
        return value

    def _add(self, calls: tuple[Any, ...], equation: Equation, inputs: list[Value]) -> list[Value]:
        name, trail = programs.name_of(equation), (*calls, equation)
        if equations.is_plain_call(equation) and not self._keep(equation):
            return self._open(equation.params["jaxpr"], inputs, trail)
        node = Node(name, trail, len(self.nodes), inputs)
        if name in _SHARED:
            axes = [equation.params.get(key) for key in ("broadcast_dimensions", "dimensions")]
            key = (name, equation.outvars[0].aval, *map(_identity, inputs), *axes)
            if key in self._shared:
                self.twins.append((trail, self._shared[key][0]))
                return self._shared[key]
            self._shared[key] = node.outputs
        constant = constants.of_result(equation, [each.constant for each in inputs])
        node.outputs += [Value(each.aval, node, constant) for each in equation.outvars]
        # A chain of stand-in values keeps effects alive and in order. Naming an axis is no effect.
        if equation.effects and name not in (*SUMS_OVER_DEVICES, "pvary"):
            node.after, self._last_effect = self._last_effect, Value(None, node)
        self.nodes.append(node)
        return node.outputs

    def replace(self, value: Value, producer: Producer) -> None:
        value.replacement = producer
        last = max(each.index for each in producer.inputs)
        if last >= value.index:
            self._spans.append((value.index, last))

    def reaches(self, values: Iterable[Value], targets: Collection[Value]) -> bool:
        """Whether computing the values takes one of the targets."""
        # Nothing before the targets can need them, except a norm that has taken a later operand.
        earliest = min(each.index for each in targets)
        for first, last in sorted(self._spans, reverse=True):
            if first < earliest <= last:
                earliest = first
        waiting, seen = list(values), set()
        while waiting:
            value = waiting.pop()
            if value in targets:
                return True
            if value.producer and value.index >= earliest and value.producer not in seen:
                seen.add(value.producer)
                waiting += value.producer.inputs
        return False

    def refresh(self) -> list[Producer]:
        """Finds what the results and effects need, and records those readers of each value."""
        results = list(self.outputs)
        if self._last_effect is not None:
            results.append(self._last_effect)
        for value in (*self.inputs, *self.given):
            value.readers = []
        for node in self.nodes:
            for value in node.outputs:
                value.readers = []
        live: dict[Producer, None] = {}
        waiting: list[tuple[Value, Producer | None]] = [(each, None) for each in results]
        while waiting:
            value, reader = waiting.pop()
            value.readers.append(reader)
            producer = value.producer
            if producer is not None and producer not in live:
                live[producer] = None
                waiting += [(each, producer) for each in producer.inputs]
        return sorted(live, key=lambda each: each.index)

    def schedule(self) -> list[Producer]:
        """What is needed, each after its inputs and otherwise in the program's own order."""
        done: dict[Producer, None] = {}  # a set that keeps its order
        waiting = self.refresh()[::-1]
        while waiting:
            needed = (each.producer for each in waiting[-1].inputs)
            missing = [each for each in needed if each is not None and each not in done]
            if missing:
                waiting += missing
            else:
                done[waiting.pop()] = None
        return list(done)


def _identity(value: Value) -> object:
    """Each use of a literal is a value of its own. A float holds small ones exactly."""
    if value.constant is None or not abs(value.constant) < 2**53:
        return value
    return value.aval, repr(value.constant)  # the text tells 0.0 from -0.0


def before(value: Value, passes: Callable[[Value], bool]) -> Value:
    """The value that this one comes from, through the first operands of those that pass."""
    while passes(value):
        value = value.operands[0]
    return value


def reading_nodes(value: Value) -> list[Node]:
    found = {each for each in value.readers if isinstance(each, Node)}
    return sorted(found, key=lambda node: node.index)
