"""Where to look: at roots that divide something, and at what was squared and summed for them."""

import collections
from collections.abc import Iterator

from normjax._jax import programs
from normjax._sites import constants, masks
from normjax._sites.algebra import SUMS, may_be_in_norm
from normjax._sites.elementwise import exponent
from normjax._sites.graph import HINTS, Node, Value, before, reading_nodes

ROOTS = ("sqrt", "rsqrt", "pow")
_FARTHEST_BACK = 96  # values that a search under a root visits
_FARTHEST_ON = 16  # and one after it
_MOST_SQUARES = 3


def divides(node: Node) -> bool:
    """Whether it is a square root that some array is divided by, as in every norm."""
    if node.name not in ROOTS or node.operands[0].constant is not None:
        return False
    if exponent(node) != 0.5:
        return exponent(node) == -0.5
    argument = node.operands[0]
    is_reciprocal = argument.operation == "div" and argument.operands[0].constant is not None
    if is_reciprocal or (argument.node and (exponent(argument.node) or 0) < 0):
        return True
    for value in _forms_of_root(node):
        for reader in reading_nodes(value):
            if reader.name == "div" and reader.operands[1] is value:
                return True
            if (exponent(reader) or 0) < 0 or (_divides_inside(reader) and squared(node)):
                return True
    return False


def is_returned(node: Node) -> bool:
    """Whether it is a root of squares that its program returns. The caller may divide by it."""
    if node.name not in ROOTS or exponent(node) != 0.5 or not squared(node):
        return False
    return any(None in value.readers for value in _forms_of_root(node))


def _forms_of_root(root: Node) -> Iterator[Value]:
    """The root, and what is made of it by clipping, scaling, reshaping and the like."""
    values = [root.outputs[0]]
    for value in values:
        yield value
        for reader in reading_nodes(value):
            if exponent(reader) is not None:
                continue
            for result in reader.outputs:
                passes = _passes(result) or reader.name == "gather"
                if passes and result not in values and len(values) < _FARTHEST_ON:
                    values.append(result)


def _passes(value: Value) -> bool:
    """Whether a search goes through it. A matrix product ends one, but a weighted sum does not."""
    if value.operation != "dot_general":
        return may_be_in_norm(value)
    summed, shared = value.params["dimension_numbers"]
    return any(len(each.shape) == len(summed[0]) + len(shared[0]) for each in value.operands)


def _divides_inside(call: Node) -> bool:
    for body in programs.bodies(call.equation):
        if any(each.primitive.name == "div" for each in programs.walk(body)):
            return True
    return False


def _under(root: Node) -> Iterator[tuple[Value, bool]]:
    """What the root is computed from, nearest first, and whether each is summed on the way."""
    waiting = collections.deque([(root.operands[0], False)])
    seen: set[tuple[Value, bool]] = set()
    while waiting and len(seen) < _FARTHEST_BACK:
        value, is_summed = waiting.popleft()
        if (value, is_summed) in seen or value.constant is not None:
            continue
        seen.add((value, is_summed))
        is_summed |= value.operation in SUMS
        yield value, is_summed
        is_square = is_summed and _squared_in(value, frozenset()) is not None
        if _passes(value) and not is_square:
            waiting += [(each, is_summed) for each in value.operands]


def counted(root: Node) -> frozenset[Value]:
    """The arrays that are summed for a divisor under the root. Each may be a mask."""
    found = set()
    for value, _ in _under(root):
        if value.operation == "div" and value.operands[1].constant is None:
            found |= _summed_in(value.operands[1], depth=8)
    return frozenset(found)


def _summed_in(value: Value, depth: int) -> set[Value]:
    if value.operation == "reduce_sum" and masks.origin(value.operands[0]).operation not in SUMS:
        return {masks.origin(value.operands[0])}
    if depth == 0 or not may_be_in_norm(value):
        return set()
    return set().union(*(_summed_in(each, depth - 1) for each in value.operands))


def has_sum(root: Node) -> bool:
    return any(value.operation == "reduce_sum" for value, _ in _under(root))


def squared(root: Node) -> list[Value]:
    """The arrays whose squares are summed under the root, nearest first."""
    weights = counted(root)
    found: list[Value] = []
    for value, is_summed in _under(root):
        base = _squared_in(value, weights) if is_summed else None
        if base is not None and base not in found:
            found.append(base)
    return found[:_MOST_SQUARES]


def choices_of_x(value: Value, weights: frozenset[Value] = frozenset()) -> Iterator[Value]:
    """What x may be, if this is squared and those may be masks. The likeliest comes first."""
    value = before(value, lambda each: each.operation == "abs")
    bare = masks.unmasked(before(value, _is_same), weights)
    choices = [value, bare]
    uncentered = _uncentered(bare)
    if uncentered is not None:
        choices.insert(0, uncentered)
    if weights:  # x may have been masked before anything else
        choices.insert(0, masks.unmasked(before(uncentered or bare, _is_same), weights))
    yield from dict.fromkeys(form for each in choices for form in _forms(each))


def _squared_in(value: Value, weights: frozenset[Value]) -> Value | None:
    if value.operation not in ("mul", "dot_general"):
        return value.operands[0] if value.node and exponent(value.node) == 2 else None

    def stripped(factor: Value) -> Value:
        factor = masks.unmasked(before(factor, _is_same), weights)
        return before(_uncentered(factor) or factor, _is_same)

    first, second = value.operands
    return first if stripped(first) is stripped(second) else None


def _is_same(value: Value) -> bool:
    rearranged = value.operation in ("transpose", "reshard", *HINTS)
    return rearranged or value.is_cast or value.is_reshaped


def _uncentered(value: Value) -> Value | None:
    """`a`, if the value is `a - b` or `a + -b`."""
    value = before(value, _is_same)
    if value.operation == "sub":
        return value.operands[0]
    if value.operation == "add":
        for kept, other in (value.operands, value.operands[::-1]):
            if before(other, _is_same).operation == "neg":
                return kept
    return None


def _forms(value: Value) -> list[Value]:
    """First the earliest that holds the very same numbers, so that no wide copy is made."""
    same_numbers = [value]
    while same_numbers[-1].is_widened or same_numbers[-1].is_reshaped:
        same_numbers.append(same_numbers[-1].operands[0])
    earlier = [same_numbers[-1]]
    while _is_same(earlier[-1]):
        earlier.append(earlier[-1].operands[0])
    forms = [*reversed(same_numbers), *earlier[1:]]
    return [each for each in forms if constants.is_real(each.dtype)]
