"""Reads a program's values as polynomials in x and in means of x.

Every spelling of a formula comes to the same polynomial. Take these lines, on rows of 8:

    total = x.sum(-1, keepdims=True)          8 Mean(x)
    d = x - total / 8                         x - Mean(x)
    var = (d * d).mean(-1, keepdims=True)     Mean(x²) - Mean(x)²
    y = d * rsqrt(var + 1e-5)                 x B^-½ - Mean(x) B^-½

where B stands for Mean(x²) - Mean(x)² + 1e-5. The third line follows because a mean is linear, and
Mean(x) is the same along the row. A one-pass variance gives the same line directly.

Beside each polynomial goes an alignment, which tells whether `total` was broadcast back along the
axis that it was summed over.

A value that cannot be read so stands for itself, which is always true. So a limit of this module
can hide a norm, but never invent one.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from normjax._sites import alignments, constants, masks
from normjax._sites.alignments import Axis, Shape
from normjax._sites.elementwise import ARITHMETIC, arithmetic, unbroadcast
from normjax._sites.facts import Facts
from normjax._sites.graph import BROADCAST, CAST, SUMS_OVER_DEVICES, Value
from normjax._sites.masks import Mask
from normjax._sites.polynomials import Base, Opaque, Polynomial, number, symbol
from normjax._sites.symbols import MASK, Devices, Divisor, Meaning, OneHot, X
from normjax._sites.variances import as_variance

_DEEPEST = 48  # operations between a value and x

Operands = Sequence[Meaning | None]  # None for one that has nothing of x or the mask in it


class MaskFound(Exception):
    """What has been read so far was read without this mask, and must be read again."""

    def __init__(self, mask: Mask) -> None:
        self.mask = mask


class Interpreter:
    """The meanings of a graph's values, for one choice of x, of its groups and of its mask.

    Attributes:
        counted: The arrays that are summed on their own, and so may be a mask in a product.
        obstacles: The values that read x but have no meaning. They explain a miss.
        assumed_nonzero: The counts that were read as if no set were empty.
        floors_variance: Whether a `maximum(variance, 0)` was passed over.
        selects: Whether the mask was applied with `where`, and not only as a factor.
    """

    def __init__(self, x: Value, facts: Facts, counted: frozenset[Value]) -> None:
        self.x, self.facts, self.counted = x, facts, counted
        self.obstacles: list[Value] = []
        self.assumed_nonzero: list[Polynomial] = []
        self.floors_variance = self.selects = False
        self.looks_for_mask = facts.mask is None
        self.meanings: dict[Value, Meaning | None] = {
            x: Meaning(symbol(X), alignments.of_itself(facts.shape))
        }
        self._earliest = x.index
        if facts.mask is not None:
            self.meanings[facts.mask.value] = _meaning_of_mask(facts.mask, facts.shape)
            self._earliest = min(x.index, facts.mask.value.index)

    def meaning(self, value: Value, depth: int = 0) -> Meaning | None:
        if value in self.meanings:
            return self.meanings[value]
        found = None
        if value.index > self._earliest and depth < _DEEPEST and may_be_in_norm(value):
            operands = [self.meaning(each, depth + 1) for each in value.operands]
            if any(operands):
                try:
                    _check_is_number(value, operands)
                    found = RULES.get(value.operation, _refuse)(self, value, operands)
                except Opaque:
                    self.obstacles.append(value)
        self.meanings[value] = found
        return found

    def is_at_least(self, count: Polynomial, bound: float) -> bool:
        """Whether it is a count that reaches the bound in every set that is not empty."""
        smallest = self.facts.smallest_count(count)
        if smallest is None or smallest < bound * (1 - 1e-9):
            return False
        self.assumed_nonzero.append(count)
        return True

    @functools.cached_property
    def sizes(self) -> set[int]:
        """How many elements a set could have."""
        choices = ({1, size} for size in self.facts.shape)
        return {math.prod(each) for each in itertools.product(*choices)}


def may_be_in_norm(value: Value) -> bool:
    """Whether to look through it. Any elementwise operation is, so that a miss can name it."""
    if value.operation in RULES:
        return True
    shapes = (getattr(each.aval, "shape", None) for each in value.operands)
    return value.operation != "conv_general_dilated" and getattr(value.aval, "shape", 0) in shapes


def _meaning_of_mask(mask: Mask, shape: Shape) -> Meaning:
    sizes = tuple(shape[axis] for axis in mask.axes)
    alignment = {}
    for axis, stride in zip(mask.axes, alignments.strides(sizes), strict=True):
        alignment[Axis(None, axis, shape[axis])] = stride
    return Meaning(number(1) - symbol(MASK) if mask.inverted else symbol(MASK), alignment)


def _check_is_number(value: Value, operands: Operands) -> None:
    """Booleans and integers are read only in counts, where nothing is cut off."""
    if value.operation not in RULES or not value.is_static or not value.size:
        raise Opaque
    if constants.is_real(value.dtype):
        return
    exact = value.dtype == bool or jnp.issubdtype(value.dtype, jnp.integer)
    from_float = jnp.issubdtype(value.operands[-1].dtype, jnp.inexact)
    if not exact or value.operation == "div":
        raise Opaque
    if value.operation not in _COMPARISONS and from_float:
        raise Opaque
    if value.dtype == bool and value.operation in (CAST, "add", "max"):
        raise Opaque


def _spread(operand: Value, meaning: Meaning | None, result: Value) -> Meaning:
    """An operand of an elementwise operation, in the result's shape."""
    if meaning is None and operand.constant is not None:
        return Meaning(number(operand.constant), {})
    if meaning is None:
        source, alignment = unbroadcast(operand, result.shape)
        return Meaning(symbol(source), alignment)
    if operand.shape == result.shape:
        return meaning
    same_dimensions = range(len(operand.shape))
    alignment = alignments.moved(meaning.alignment, operand.shape, result.shape, same_dimensions)
    return Meaning(meaning.polynomial, alignment)


def _spread_all(value: Value, operands: Operands) -> list[Meaning]:
    return [_spread(*pair, value) for pair in zip(value.operands, operands, strict=True)]


def _arithmetic(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    spread = _spread_all(value, operands)
    if value.operation == "mul" and interpreter.looks_for_mask:
        for factor, meaning, other in zip(value.operands, operands, spread[::-1], strict=True):
            if meaning is None and masks.origin(factor) in interpreter.counted:
                raise MaskFound(masks.mask_in(factor, value.shape, other.alignment))

    polynomials = [each.polynomial for each in spread]
    if value.operation in ("mul", "div"):
        polynomials = [_unrounded(interpreter, each, value) for each in polynomials]
    alignment = alignments.joined(each.alignment for each in spread)
    if value.operation == "add":
        for count, term in (polynomials, polynomials[::-1]):
            divisor, added = interpreter.facts.as_divisor(count), term.constant
            if divisor and added and added > 0:
                return Meaning(symbol(divisor._replace(added=divisor.added + added)), alignment)
    assert value.node is not None
    return Meaning(interpreter.facts.simplified(arithmetic(value.node, polynomials)), alignment)


def _unrounded(interpreter: Interpreter, polynomial: Polynomial, result: Value) -> Polynomial:
    """A count or its reciprocal, for the constant that it was rounded to: bfloat16 lacks 771."""
    constant = polynomial.constant
    if not constant or constant in interpreter.sizes or not constants.is_real(result.dtype):
        return polynomial
    for size in interpreter.sizes:
        for exact in (size, 1 / size):
            is_near = math.isclose(exact, constant, rel_tol=0.01)
            if is_near and constants.rounded(exact, result.dtype) == constant:
                return number(exact)
    return polynomial


def _only(operands: Operands) -> Meaning:
    if len(operands) != 1 or operands[0] is None:
        raise Opaque
    return operands[0]


def _same(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    if value.operation == "reshape" and not value.is_reshaped:
        raise Opaque
    return _only(operands)


def _broadcast(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    polynomial, alignment = _only(operands)
    shape, dimensions = value.operands[0].shape, value.params["broadcast_dimensions"]
    return Meaning(polynomial, alignments.moved(alignment, shape, value.shape, dimensions))


def _transpose(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    polynomial, alignment = _only(operands)
    shape, order = value.operands[0].shape, value.params["permutation"]
    return Meaning(polynomial, alignments.transposed(alignment, shape, order))


def _abs(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    polynomial, alignment = _only(operands)
    square = interpreter.facts.simplified(polynomial * polynomial)
    return Meaning(symbol(Base(square), 0.5), alignment)


def _not(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    polynomial, alignment = _only(operands)
    if value.dtype != bool:
        raise Opaque
    return Meaning(number(1) - polynomial, alignment)


def _max(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    """A floor under a count, or a floor of 0 under a variance, which only rounding can reach."""
    spread = _spread_all(value, operands)
    for kept, other in (spread, spread[::-1]):
        floor = other.polynomial.constant
        if floor is None:
            continue
        if interpreter.is_at_least(kept.polynomial, floor):
            return kept
        divisor = interpreter.facts.as_divisor(kept.polynomial)
        if divisor and divisor == Divisor(divisor.mean, divisor.size):
            return Meaning(symbol(divisor._replace(floor=floor)), kept.alignment)
        variance = as_variance(kept.polynomial, interpreter.facts)
        if floor == 0 and variance and not variance.rest.terms:
            interpreter.floors_variance = True
            return kept
    raise Opaque


def _compare(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    """A test of whether a set is empty, as `jnp.var` makes, is answered as if it were not."""
    count, bound = (each.polynomial for each in _spread_all(value, operands))
    if bound.constant is None or not interpreter.is_at_least(count, 1):
        raise Opaque
    outcome = _COMPARISONS[value.operation].get(bound.constant)
    if outcome is None:
        raise Opaque
    return Meaning(number(outcome), {})


# What each comparison of a count of 1 or more gives, by the bound.
_COMPARISONS: dict[str | None, dict[float, int]] = {
    "gt": {0: 1},
    "ne": {0: 1},
    "ge": {1: 1},
    "le": {0: 0},
    "eq": {0: 0},
    "lt": {1: 0},
}


def _select(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    which, *cases = value.operands
    if which.dtype != bool:
        raise Opaque
    condition, if_false, if_true = _spread_all(
        value, [operands[0], *map(_finite, cases, operands[1:])]
    )
    known = condition.polynomial.constant
    if known is not None:
        chosen, other = (2, 1) if known else (1, 2)
        # What empty sets get in its place must be a number, for `probing.py` to find.
        is_simple = which.constant is not None or value.operands[other].constant is not None
        if operands[chosen] is None or not is_simple:
            raise Opaque
        return if_true if known else if_false

    if cases[0].constant == 0 and operands[2]:
        kept, weight = if_true, condition.polynomial
    elif cases[1].constant == 0 and operands[1]:
        kept, weight = if_false, number(1) - condition.polynomial
    else:
        raise Opaque
    if operands[0] is None:
        if not interpreter.looks_for_mask:
            raise Opaque
        mask = masks.mask_in(which, value.shape, kept.alignment)
        raise MaskFound(mask._replace(inverted=mask.inverted != (kept is if_false)))
    interpreter.selects = True
    alignment = alignments.joined([condition.alignment, kept.alignment])
    return Meaning(interpreter.facts.simplified(weight * kept.polynomial), alignment)


def _finite(case: Value, meaning: Meaning | None) -> Meaning | None:
    """A polynomial cannot hold NaN. A case that is NaN is never the one that is read."""
    is_finite = case.constant is None or math.isfinite(case.constant)
    return meaning if is_finite else Meaning(number(0), {})


def _reduce(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    dimensions = [each for each in value.params["axes"] if hasattr(each, "__index__")]
    names = tuple(each for each in value.params["axes"] if not hasattr(each, "__index__"))
    groups = value.params.get("axis_index_groups")
    if groups is None:
        devices: Devices = frozenset(((name,), None) for name in names)
        device_count = lax.axis_size(names) if names else 1
    elif len({len(group) for group in groups}) == 1:
        devices = frozenset([(names, tuple(tuple(group) for group in groups))])
        device_count = len(groups[0])
    else:
        raise Opaque
    varying = interpreter.x.aval.manual_axis_type.varying
    if value.operation == "psum_invariant" and not varying >= set(names):
        raise Opaque
    total = _sum(interpreter, _only(operands), value.operands[0].shape, dimensions, devices)
    return Meaning(total.polynomial * device_count, total.alignment)


def _dot(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    """An elementwise product with the result's dimensions and the summed ones, and then its sum."""
    summed, shared = value.params["dimension_numbers"]
    shape = (*value.shape, *(value.operands[0].shape[each] for each in summed[0]))
    own_places = iter(range(len(shared[0]), len(value.shape)))
    factors, places = [], []
    for side, (operand, meaning) in enumerate(zip(value.operands, operands, strict=True)):
        place = {dimension: i for i, dimension in enumerate(shared[side])}
        place |= {dimension: len(value.shape) + i for i, dimension in enumerate(summed[side])}
        places.append(
            [place[d] if d in place else next(own_places) for d in range(len(operand.shape))]
        )
        polynomial, alignment = _spread(operand, meaning, operand)
        factors.append(
            Meaning(polynomial, alignments.moved(alignment, operand.shape, shape, places[-1]))
        )

    for side, operand in enumerate(value.operands):
        is_mask = operands[side] is None and masks.origin(operand) in interpreter.counted
        if is_mask and interpreter.looks_for_mask:
            x = factors[1 - side].alignment
            raise MaskFound(masks.mask_in(operand, shape, x, places[side]))
    product = interpreter.facts.simplified(factors[0].polynomial * factors[1].polynomial)
    both = Meaning(product, alignments.joined(each.alignment for each in factors))
    if not summed[0]:
        return both
    return _sum(interpreter, both, shape, list(range(len(value.shape), len(shape))), frozenset())


def _sum(
    interpreter: Interpreter,
    meaning: Meaning,
    shape: Shape,
    dimensions: list[int],
    devices: Devices,
) -> Meaning:
    axes = set()
    for axis, place in alignments.places(meaning.alignment, shape).items():
        if place.dimension in dimensions:
            if axis.owner is not None:
                raise Opaque
            axes.add(axis.number)
    mean = interpreter.facts.mean(meaning.polynomial, frozenset(axes), devices)

    kept = [each for each in range(len(shape)) if each not in dimensions]
    new_shape = tuple(shape[each] for each in kept)
    new_dimensions = [kept.index(each) if each in kept else None for each in range(len(shape))]
    alignment = alignments.moved(meaning.alignment, shape, new_shape, new_dimensions)
    return Meaning(mean * math.prod(shape[each] for each in dimensions), alignment)


def _stack(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    """Statistics are often stacked, to share one sum over devices."""
    dimension = value.params["axis" if value.operation == "stack" else "dimension"]
    part_shape = (*value.shape[:dimension], 1, *value.shape[dimension + 1 :])
    parts = [each for each in operands if each is not None]
    sizes = {each.size for each in value.operands}
    if len(parts) != len(operands) or len(parts) == 1 or sizes != {math.prod(part_shape)}:
        raise Opaque
    axis = Axis(value.node, dimension, len(parts))
    polynomial = number(0)
    for position, part in enumerate(parts):
        polynomial += part.polynomial * symbol(OneHot(axis, position))
    alignment = alignments.joined(each.alignment for each in parts)
    alignment = alignments.moved(alignment, part_shape, value.shape, range(len(part_shape)))
    return Meaning(polynomial, alignment | {axis: alignments.strides(value.shape)[dimension]})


def _pick(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    """One part of such a stack."""
    polynomial, alignment = _only(operands)
    shape = value.operands[0].shape
    others = [axis for axis in alignment if axis.owner is not None]
    if len(others) != 1 or isinstance(others[0].owner, Value):
        raise Opaque
    (axis,) = others
    dimension = alignments.places(alignment, shape)[axis].dimension
    part_shape = (*shape[:dimension], 1, *shape[dimension + 1 :])
    assert value.node is not None
    if shape[dimension] != axis.size:
        raise Opaque
    if any(each.size != math.prod(part_shape) for each in value.node.outputs):
        raise Opaque
    along_stack = value.shape == part_shape or value.params.get("axis") == dimension
    if not along_stack:
        raise Opaque

    terms = []
    for monomial, coefficient in polynomial.terms.items():
        parts = {pair for pair in monomial if isinstance(pair[0], OneHot)}
        hides_part = any(isinstance(name, Base) for name, _ in monomial)
        if hides_part or any(power < 0 for _, power in parts):
            raise Opaque
        if all(part.position == picked_position(value) for part, _ in parts):
            terms.append((monomial - parts, coefficient))
    rest = {each: stride for each, stride in alignment.items() if each != axis}
    rest = alignments.moved(rest, shape, part_shape, range(len(shape)))
    return Meaning(Polynomial(terms), rest)


def picked_position(value: Value) -> int:
    """Which part of a stack one of `PICKS` is. A slice takes all of every other dimension."""
    assert value.node is not None
    if value.operation == "slice":
        return max(value.params["start_indices"])
    return value.node.outputs.index(value)


def _refuse(interpreter: Interpreter, value: Value, operands: Operands) -> Meaning:
    raise Opaque


SUMS = ("reduce_sum", "dot_general", *SUMS_OVER_DEVICES)
STACKS, PICKS = ("stack", "concatenate"), ("slice", "unstack", "split")
RULES: dict[str | None, Callable[[Interpreter, Value, Operands], Meaning]] = {
    **dict.fromkeys(ARITHMETIC, _arithmetic),
    **dict.fromkeys((CAST, "reshape", "squeeze", "copy", "pvary", "reshard"), _same),
    **dict.fromkeys(("reduce_sum", *SUMS_OVER_DEVICES), _reduce),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(STACKS, _stack),
    **dict.fromkeys(PICKS, _pick),
    BROADCAST: _broadcast,
    "transpose": _transpose,
    "dot_general": _dot,
    "abs": _abs,
    "not": _not,
    "max": _max,
    "select_n": _select,
}
