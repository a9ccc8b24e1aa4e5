"""A norm in a program: its problem, where its operands come from, and which values it gives."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax

from normjax._problem import steps
from normjax._problem.operands import Moments, Operands, Results, set_shape
from normjax._problem.problems import Norm
from normjax._sites import alignments
from normjax._sites.alignments import Alignment, Shape
from normjax._sites.graph import BROADCAST, PRODUCTS, Node, Value, before
from normjax._sites.polynomials import Polynomial, symbol
from normjax._sites.probing import Cause
from normjax._sites.variances import Weighting

OWN_CALL = "normjax_forward"


class Placed(NamedTuple):
    """An array whose elements run along these axes of x, slowest first."""

    value: Value
    axes: tuple[int, ...]


class Given(NamedTuple):
    """Which of a norm's results a value of the program is."""

    result: str  # "y", "total", "mean", or a field of `Moments`
    alignment: Alignment
    nan_from: frozenset[Cause] = frozenset()  # what makes the model's own value NaN


class Padding(NamedTuple):
    """How a hand-written norm with a mask differs from one with `Norm.as_written` alone."""

    nan_from: frozenset[Cause] = frozenset()  # what makes a whole set NaN
    zeroed_by: Literal["where", "product"] | None = None  # how x's padding becomes 0, if it does
    weighting: Weighting | None = None


class Readers(NamedTuple):
    """The products that read a site's y, with the operations on the way, if y is to be remade."""

    nodes: list[Node]  # in order
    operands: list[Value]  # all that they read besides y

    @property
    def outputs(self) -> list[Value]:
        return [node.outputs[0] for node in self.nodes if node.name in PRODUCTS]

    @property
    def bytes_kept(self) -> int:
        """The size of the arrays that the products read from the norm, and would keep."""
        sizes = {}
        for value in (each for output in self.outputs for each in output.operands):
            value = before(value, lambda each: each.is_reshaped and each.node in self.nodes)
            if value not in self.operands and value.operation != BROADCAST:
                sizes[value] = value.size * value.dtype.itemsize
        return sum(sizes.values())


@dataclasses.dataclass(eq=False, repr=False)
class Site:
    node: Node  # the root, or normjax's own call
    shape: Shape  # x's, with groups split
    problem: Norm
    operands: dict[str, Any]  # by name: a polynomial in `Placed` arrays, or `Moments` of them
    y: Value
    gives: dict[Value, Given]
    # What else it could give, unless its own operands need that first.
    statistics: Mapping[Value, Given] = dataclasses.field(default_factory=dict)
    implementation: str | None = None
    padding: Padding | None = None
    readers: Readers | None = None

    @property
    def hand_written(self) -> bool:
        return self.node.name != OWN_CALL

    @property
    def index(self) -> int:
        return self.y.index

    @property
    def inputs(self) -> list[Value]:
        found = [] if self.readers is None else list(self.readers.operands)
        for polynomial in jax.tree.leaves(self.operands):
            found += [each.value for each in polynomial.symbols]
        return sorted(found, key=lambda value: value.index)

    @property
    def x(self) -> Value:
        return self.inputs_of("x")[0]

    @property
    def steps(self) -> list[str]:
        """The names of its steps, in order."""
        given = self.operands | vars(self.problem)
        names = ("residual", *steps.BEFORE, *steps.AFTER)
        return [name for name in names if given.get(name) is not None]

    def inputs_of(self, name: str) -> list[Value]:
        return [each.value for each in self._placed(name)]

    def axes_of(self, name: str) -> set[int]:
        """The axes that an operand varies along."""
        return {axis for each in self._placed(name) for axis in each.axes}

    def _placed(self, name: str) -> set[Placed]:
        return self.operands[name].symbols if name in self.operands else set()


def in_order(value: Value, shape: Shape) -> Polynomial:
    """An array that has the elements of `shape`, which is x's or 1 along each axis."""
    return symbol(Placed(value, tuple(axis.number for axis in alignments.of_itself(shape))))


def of_own_call(node: Node) -> Site:
    problem: Norm = node.params["problem"]
    given: Operands = node.params["tree"].unflatten(node.operands)[0]
    placed = jax.tree.map(lambda value: in_order(value, value.shape), given)
    operands = {name: each for name, each in placed._asdict().items() if each is not None}

    shape = given.x.shape
    full = Results._fields[:2] if "residual" in operands else Results._fields[:1]
    results = [Given(name, alignments.of_itself(shape)) for name in full]
    for name in Moments._fields:
        results.append(Given(name, alignments.of_itself(set_shape(shape, problem.axes))))
    gives = dict(zip(node.outputs, results, strict=False))  # it may return no moments
    site = Site(node, shape, problem, operands, node.outputs[0], gives)
    site.implementation = node.params["implementation"]
    return site
