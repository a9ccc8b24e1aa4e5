"""A norm in a program: its problem, where its operands come from, and which values it gives."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from normjax._problem import steps
from normjax._problem.operands import Moments, Operands, Results, set_shape
from normjax._problem.problems import Norm
from normjax._sites import alignment
from normjax._sites.alignment import Alignment, Shape
from normjax._sites.graph import Node, Value
from normjax._sites.polynomials import Polynomial, symbol


class Placed(NamedTuple):
    """An array whose elements run along these axes of x, slowest first."""

    value: Value
    axes: tuple[int, ...]


class Given(NamedTuple):
    """A value of the program, as a multiple of one of a norm's results."""

    result: str  # "y", "total", "mean", or a field of `Moments`
    view: Alignment
    factor: float = 1.0


@dataclasses.dataclass(eq=False, repr=False)
class Site:
    node: Node  # the root, or normjax's own call
    shape: Shape  # x's, with groups split
    problem: Norm
    operands: dict[str, Any]  # by name, polynomials in `Placed` arrays
    y: Value
    gives: dict[Value, Given]
    # What else it could give, unless its own operands need that first.
    statistics: Mapping[Value, Given] = dataclasses.field(default_factory=dict)
    implementation: str | None = None

    @property
    def hand_written(self) -> bool:
        return self.node.name != OWN_CALL

    @property
    def index(self) -> int:
        return self.y.index

    @property
    def inputs(self) -> list[Value]:
        polynomials = jax.tree.leaves(self.operands)
        found = (each.value for polynomial in polynomials for each in polynomial.symbols)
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
        return [each.value for each in self.operands[name].symbols] if name in self.operands else []

    def axes_of(self, name: str) -> set[int]:
        """The axes that an operand varies along."""
        placed = self.operands[name].symbols if name in self.operands else ()
        return {axis for each in placed for axis in each.axes}


OWN_CALL = "normjax_forward"


def in_order(value: Value, shape: Shape) -> Polynomial:
    """An array that has the elements of `shape`, which is x's or 1 along each axis."""
    return symbol(Placed(value, tuple(digit.axis for digit in alignment.whole(shape))))


def of_own_call(node: Node) -> Site:
    problem: Norm = node.params["problem"]
    given: Operands = node.params["tree"].unflatten(node.operands)[0]
    placed = jax.tree.map(lambda value: in_order(value, value.shape), given)
    operands = {name: each for name, each in placed._asdict().items() if each is not None}
    shape = given.x.shape
    names = [*Results._fields[: 1 + ("residual" in operands)], *Moments._fields]
    shapes = dict.fromkeys(Moments._fields, set_shape(shape, problem.axes))
    gives = {
        value: Given(name, alignment.whole(shapes.get(name, shape)))
        for value, name in zip(node.outputs, names, strict=False)
    }
    implementation = node.params["implementation"]
    return Site(node, shape, problem, operands, node.outputs[0], gives, {}, implementation)
