"""A program as a graph of values, with its plain `jit` calls opened."""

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
        if not self.is_cast:
            return False
        source = self.operands[0].dtype
        return source == self.dtype or source.itemsize < self.dtype.itemsize


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    name: str
    trail: tuple[Equation, ...]
    index: int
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
            if (twin := self._shared.setdefault(key, node.outputs)) is not node.outputs:
                self.twins.append((trail, twin[0]))
                return twin
        constant = constants.of_result(equation, [each.constant for each in inputs])
        node.outputs += [Value(each.aval, node, constant) for each in equation.outvars]
        if equation.effects and name not in (*SUMS_OVER_DEVICES, "pvary"):
            node.after, self._last_effect = self._last_effect, Value(None, node)
        self.nodes.append(node)
        return node.outputs

    def replace(self, value: Value, producer: Producer) -> None:
        value.replacement = producer
        if (last := max(each.index for each in producer.inputs)) >= value.index:
            self._spans.append((value.index, last))

    def reaches(self, values: Iterable[Value], targets: Collection[Value]) -> bool:
        """Whether computing the values takes one of the targets."""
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
        results = [*self.outputs, *filter(None, [self._last_effect])]
        for value in (*self.inputs, *self.given, *(v for n in self.nodes for v in n.outputs)):
            value.readers = []
        live: dict[Producer, None] = {}
        waiting: list[tuple[Value, Producer | None]] = [(each, None) for each in results]
        while waiting:
            value, reader = waiting.pop()
            value.readers.append(reader)
            if (producer := value.producer) and producer not in live:
                live[producer] = None
                waiting += [(each, producer) for each in producer.inputs]
        return sorted(live, key=lambda each: each.index)

    def schedule(self) -> list[Producer]:
        """What is needed, each after its inputs and otherwise in the program's own order."""
        done: dict[Producer | None, None] = {None: None}
        waiting = self.refresh()[::-1]
        while waiting:
            missing = [each.producer for each in waiting[-1].inputs if each.producer not in done]
            if missing:
                waiting += filter(None, missing)
            else:
                done[waiting.pop()] = None
        return list(filter(None, done))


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
