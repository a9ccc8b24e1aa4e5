"""Reads values as polynomials in x and in means over x's axes.

What cannot be read so becomes a symbol that stands for itself, which is always true. So a limit
of this module can hide a norm, but never invent one.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from jax import lax

from normjax._sites import alignment, constants
from normjax._sites.alignment import Alignment, Digit, Shape
from normjax._sites.graph import BROADCAST, CAST, SUMS_OVER_DEVICES, Node, Value, before
from normjax._sites.polynomials import Base, Monomial, Opaque, Polynomial, Symbol, number, symbol

X, MASK = "x", "mask"
_DEEPEST = 48

# Named axes, with the groups that divide them or None.
Devices = frozenset[tuple[tuple[Hashable, ...], Any]]


class Mean(NamedTuple):
    of: Monomial
    axes: frozenset[int]
    devices: Devices


class Part(NamedTuple):
    """1 at a position along a stack's axis, and 0 elsewhere."""

    digit: Digit
    position: int


class Meaning(NamedTuple):
    polynomial: Polynomial
    view: Alignment


class Variance(NamedTuple):
    """A polynomial that is `factor * var + rest`, with no x in the rest."""

    over: Mean
    center: bool
    masked: bool
    mean: Polynomial  # 0 if it does not center
    var: Polynomial
    factor: float
    rest: Polynomial


def arithmetic(node: Node, operands: list[Polynomial]) -> Polynomial:
    first, last = operands[0], operands[-1]
    match node.name:
        case "add":
            return first + last
        case "sub":
            return first - last
        case "neg":
            return first * -1.0
        case "mul":
            return first * last
        case "div":
            return first * last**-1
    if (power := exponent(node)) is None:
        raise Opaque
    return first**power


def exponent(node: Node) -> float | None:
    if node.name == "pow":
        return node.operands[1].constant
    if node.name == "integer_pow":
        return node.params["y"]
    return {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(node.name)


def unbroadcast(value: Value, shape: Shape) -> tuple[Value, Alignment]:
    """The smallest array that holds an elementwise operand, and its place in the result's shape."""
    axes = list(range(len(value.shape)))
    while value.node and (value.operation in (BROADCAST, "pvary") or value.is_widened):
        if value.operation == BROADCAST:
            axes = [axes[axis] for axis in value.node.params["broadcast_dimensions"]]
        value = value.operands[0]
    return value, alignment.moved(alignment.whole(value.shape, value), value.shape, shape, axes)


def is_outside(polynomial: Polynomial) -> bool:
    """Whether it holds only arrays that are taken as they are."""
    return all(isinstance(each, Value) for each in polynomial.symbols)


class Reading:
    """The meanings of a graph's values, for one choice of x and of how its axes split."""

    def __init__(self, x: Value, shape: Shape) -> None:
        self.x, self.shape = x, shape
        self.meanings: dict[Value, Meaning | None] = {x: Meaning(symbol(X), alignment.whole(shape))}
        self.obstacles: list[Node] = []  # they read x, but have no meaning
        self.mask: tuple[Value, tuple[int, ...]] | None = None  # with the axes it runs along
        self._earliest = x.index

    def meaning(self, value: Value, depth: int = 0) -> Meaning | None:
        if value in self.meanings:
            return self.meanings[value]
        node, found = value.node, None
        if node and node.name in RULES and value.index > self._earliest and depth < _DEEPEST:
            operands = [self.meaning(each, depth + 1) for each in node.operands]
            if any(operands):
                try:
                    is_number = constants.is_real(value.dtype) or self._is_mask(operands)
                    if not (is_number and value.is_static and value.size):
                        raise Opaque
                    found = RULES[node.name](self, node, value, operands)
                except Opaque:
                    self.obstacles.append(node)
        self.meanings[value] = found
        return found

    def variance(self, polynomial: Polynomial) -> Variance | None:
        squares = (s for s in polynomial.symbols if isinstance(s, Mean) and (X, 2) in s.of)
        if (over := next(squares, None)) is None:
            return None
        masked = (MASK, 1) in over.of
        weight = symbol(MASK) if masked else number(1)
        count, total, square = (
            self._mean(weight * symbol(X, power), over.axes, over.devices) for power in range(3)
        )
        mean, square = total * count**-1, square * count**-1
        factor = polynomial.terms.get(next(iter(square.terms)), 0)
        for center, var in ((True, square - mean * mean), (False, square)):
            if factor > 0 and is_outside(rest := polynomial - var * factor):
                return Variance(over, center, masked, mean * float(center), var, factor, rest)
        return None

    def _is_mask(self, operands: list[Meaning | None]) -> bool:
        return all(each and each.polynomial.symbols == {MASK} for each in operands)

    def _spread(self, value: Value, meaning: Meaning | None, result: Value) -> Meaning:
        """An operand of an elementwise operation, in the result's shape."""
        if meaning is None and value.constant is not None:
            return Meaning(number(value.constant), {})
        if meaning is None:
            source, view = unbroadcast(value, result.shape)
            return Meaning(symbol(source), view)
        if value.shape == result.shape:
            return meaning
        view = alignment.moved(meaning.view, value.shape, result.shape, range(len(value.shape)))
        return Meaning(meaning.polynomial, view)

    def _elementwise(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        spread = [self._spread(*pair, value) for pair in zip(node.operands, operands, strict=True)]
        polynomials = [each.polynomial for each in spread]
        if node.name in ("mul", "div"):
            polynomials = [self._unrounded(each, value.dtype) for each in polynomials]
        return Meaning(
            arithmetic(node, polynomials), alignment.joined(each.view for each in spread)
        )

    def _unrounded(self, polynomial: Polynomial, dtype: Any) -> Polynomial:
        """A count of elements, or its reciprocal, for the constant that it was rounded to."""
        if not (constant := polynomial.constant) or constant in self._counts:
            return polynomial
        exact = (each for count in self._counts for each in (count, 1 / count))
        near = (each for each in exact if math.isclose(each, constant, rel_tol=0.01))
        return number(next((n for n in near if constants.rounded(n, dtype) == constant), constant))

    @functools.cached_property
    def _counts(self) -> set[int]:
        return {math.prod(each) for each in itertools.product(*({1, n} for n in self.shape))}

    def _same(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        if node.name == "reshape" and not value.is_reshaped:
            raise Opaque
        return operands[0]

    def _broadcast(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        (polynomial, view), axes = operands[0], node.params["broadcast_dimensions"]
        return Meaning(polynomial, alignment.moved(view, node.operands[0].shape, value.shape, axes))

    def _transpose(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        (polynomial, view), order = operands[0], node.params["permutation"]
        return Meaning(polynomial, alignment.transposed(view, node.operands[0].shape, order))

    def _abs(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        polynomial, view = operands[0]
        return Meaning(symbol(Base(polynomial * polynomial), 0.5), view)

    def _max(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        """Only rounding makes a variance negative, so a floor of 0 means nothing."""
        for floor, kept, meaning in zip(node.operands[::-1], node.operands, operands, strict=True):
            found = meaning and floor.constant == 0 and self.variance(meaning.polynomial)
            if found and not found.rest.terms:
                return self._spread(kept, meaning, value)
        raise Opaque

    def _select(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        which, *cases = node.operands
        if which.constant is not None and 0 <= which.constant < len(cases):
            chosen = operands[1 + int(which.constant)]
        elif math.isnan(cases[0].constant or 0) and self._says_not_empty(which):  # as in jnp.var
            chosen = operands[2]
        elif which.dtype == bool and cases[0].constant == 0 and operands[2]:
            # Reading the other operand may have met the mask first.
            mask = self.meaning(which) or self._take_mask(which, operands[2].view, value.shape)
            view = alignment.joined([mask.view, operands[2].view])
            chosen = Meaning(mask.polynomial * operands[2].polynomial, view)
        else:
            chosen = None
        if chosen is None:
            raise Opaque
        return chosen

    def _says_not_empty(self, which: Value) -> bool:
        which = before(which, lambda each: each.operation == BROADCAST)
        if which.operation != "gt" or which.operands[1].constant != 0:
            return False
        count = self.meaning(which.operands[0])
        if count is None or len(count.polynomial.terms) != 1:
            return False
        of_mask = (isinstance(s, Mean) and s.of == {(MASK, 1)} for s in count.polynomial.symbols)
        return all(of_mask) and min(count.polynomial.terms.values()) > 0

    def _take_mask(self, which: Value, view: Alignment, shape: Shape) -> Meaning:
        if self.mask is not None:
            raise Opaque
        source, own = unbroadcast(which, shape)
        axes = alignment.along_x(view | own, source)
        sizes = tuple(self.shape[axis] for axis in axes)
        digits = map(Digit, itertools.repeat(None), axes, sizes)
        meaning = Meaning(symbol(MASK), dict(zip(digits, alignment.strides(sizes), strict=True)))
        # What was read of the mask so far was read without this.
        origin = before(source, lambda each: each.is_reshaped)
        self.meanings = {key: known for key, known in self.meanings.items() if known}
        self.meanings[origin] = meaning
        self.mask, self._earliest = (origin, axes), min(self._earliest, origin.index)
        return Meaning(meaning.polynomial, {d: s for d, s in view.items() if d in meaning.view})

    def _reduce(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        if len(operands) != 1:
            raise Opaque
        axes = [axis for axis in node.params["axes"] if _is_position(axis)]
        names = tuple(axis for axis in node.params["axes"] if not _is_position(axis))
        groups = node.params.get("axis_index_groups")
        devices: Devices = frozenset(((name,), None) for name in names)
        count = lax.axis_size(names) if names else 1
        if groups is not None:
            if len(set(map(len, groups))) != 1:
                raise Opaque
            devices, count = frozenset([(names, tuple(map(tuple, groups)))]), len(groups[0])
        if node.name == "psum_invariant" and not self.x.aval.manual_axis_type.varying >= {*names}:
            raise Opaque
        polynomial, view = self._sum(operands[0], node.operands[0].shape, axes, devices)
        return Meaning(polynomial * count, view)

    def _dot(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        """A sum of products, if every axis is either summed or shared."""
        sides = zip(node.operands, operands, *node.params["dimension_numbers"], strict=True)
        found = []
        for operand, meaning, summed, shared in sides:
            if meaning is None or len(order := [*shared, *summed]) != len(operand.shape):
                raise Opaque
            found.append(alignment.transposed(meaning.view, operand.shape, order))
        shape = tuple(operand.shape[axis] for axis in order)
        both = Meaning(operands[0].polynomial * operands[1].polynomial, alignment.joined(found))
        return self._sum(both, shape, list(range(len(shared), len(shape))), frozenset())

    def _sum(self, meaning: Meaning, shape: Shape, axes: list[int], devices: Devices) -> Meaning:
        summed = [
            d for d, (axis, _) in alignment.located(meaning.view, shape).items() if axis in axes
        ]
        if any(digit.owner is not None for digit in summed):
            raise Opaque
        mean = self._mean(meaning.polynomial, frozenset(digit.axis for digit in summed), devices)
        kept = [axis for axis in range(len(shape)) if axis not in axes]
        places = [kept.index(axis) if axis in kept else None for axis in range(len(shape))]
        view = alignment.moved(meaning.view, shape, tuple(shape[axis] for axis in kept), places)
        return Meaning(mean * math.prod(shape[axis] for axis in axes), view)

    def _mean(self, polynomial: Polynomial, axes: frozenset[int], devices: Devices) -> Polynomial:
        def varies(name: Symbol) -> bool:
            if isinstance(name, Part):
                return False
            pooled = name.devices if isinstance(name, Mean) else frozenset()
            return bool(self._axes(name) & axes or devices - pooled)

        terms = []
        for monomial, coefficient in polynomial.terms.items():
            if varying := frozenset(pair for pair in monomial if varies(pair[0])):
                own = axes & frozenset().union(*(self._axes(name) for name, _ in varying))
                mean, (inner, power) = Mean(varying, own, devices), next(iter(varying))
                if len(varying) == 1 and power == 1 and isinstance(inner, Mean):
                    mean = Mean(inner.of, inner.axes | own, inner.devices | devices)
                (monomial,) = (Polynomial([(monomial - varying, 1)]) * symbol(mean)).terms
            terms.append((monomial, coefficient))
        return Polynomial(terms)

    def _axes(self, name: Symbol) -> frozenset[int]:
        """Those of x's that a symbol varies along."""
        if isinstance(name, Mean):
            return frozenset().union(*(self._axes(each) for each, _ in name.of)) - name.axes
        if name == MASK and self.mask is not None:
            return frozenset(self.mask[1])
        if name == X:
            return frozenset(axis for axis, size in enumerate(self.shape) if size != 1)
        raise Opaque

    def _stack(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        """Statistics are often stacked to share one sum over devices."""
        axis = node.params["axis" if node.name == "stack" else "dimension"]
        shape = (*value.shape[:axis], 1, *value.shape[axis + 1 :])
        sizes = {each.size for each in node.operands}
        if not all(operands) or sizes != {math.prod(shape)} or len(operands) == 1:
            raise Opaque
        digit = Digit(node, axis, len(operands))
        view = alignment.joined(each.view for each in operands)
        view = alignment.moved(view, shape, value.shape, range(len(shape)))
        parts = (each.polynomial * symbol(Part(digit, i)) for i, each in enumerate(operands))
        return Meaning(sum(parts, number(0)), view | {digit: alignment.strides(value.shape)[axis]})

    def _pick(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        (polynomial, view), shape = operands[0], node.operands[0].shape
        stacks = [
            pair for pair in alignment.located(view, shape).items() if pair[0].owner is not None
        ]
        if len(stacks) != 1 or not isinstance(stacks[0][0].owner, Node):
            raise Opaque
        ((digit, (axis, _)),) = stacks
        to = (*shape[:axis], 1, *shape[axis + 1 :])
        if node.name == "slice" and value.shape == to:
            position = node.params["start_indices"][axis]
        elif node.params.get("axis") == axis and len(node.outputs) == digit.size:
            position = node.outputs.index(value)
        else:
            raise Opaque
        if shape[axis] != digit.size or any(
            each.size * digit.size != math.prod(shape) for each in node.outputs
        ):
            raise Opaque
        terms = []
        for monomial, coefficient in polynomial.terms.items():
            parts = {pair for pair in monomial if isinstance(pair[0], Part)}
            if any(isinstance(name, Base) for name, _ in monomial) or any(e < 0 for _, e in parts):
                raise Opaque
            if all(part.position == position for part, _ in parts):
                terms.append((monomial - parts, coefficient))
        rest = {each: stride for each, stride in view.items() if each != digit}
        return Meaning(Polynomial(terms), alignment.moved(rest, shape, to, range(len(shape))))

    def _refuse(self, node: Node, value: Value, operands: list[Any]) -> Meaning:
        raise Opaque


def _is_position(axis: Any) -> bool:
    return hasattr(axis, "__index__")


ARITHMETIC = ("add", "sub", "mul", "div", "neg", "square", "integer_pow", "pow", "sqrt", "rsqrt")
HINTS = ("reshard", "sharding_constraint", "name")  # where a value lies, and whether it is kept
SUMS = ("reduce_sum", "dot_general", *SUMS_OVER_DEVICES)
RULES: dict[str, Callable[[Reading, Node, Value, list[Any]], Meaning]] = {
    **dict.fromkeys(ARITHMETIC, Reading._elementwise),
    **dict.fromkeys((CAST, "reshape", "squeeze", "copy", "pvary"), Reading._same),
    **dict.fromkeys(HINTS, Reading._same),
    **dict.fromkeys(("reduce_sum", *SUMS_OVER_DEVICES), Reading._reduce),
    **dict.fromkeys(("stack", "concatenate"), Reading._stack),
    **dict.fromkeys(("slice", "unstack", "split"), Reading._pick),
    # Listed so that a near miss can name them.
    **dict.fromkeys(("stop_gradient", "min", "clamp", "custom_jvp_call"), Reading._refuse),
    **dict.fromkeys(("custom_vjp_call", "reduce_precision"), Reading._refuse),
    BROADCAST: Reading._broadcast,
    "transpose": Reading._transpose,
    "dot_general": Reading._dot,
    "abs": Reading._abs,
    "max": Reading._max,
    "select_n": Reading._select,
}
