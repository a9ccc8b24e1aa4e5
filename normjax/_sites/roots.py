"""Where to look: at roots that divide something, and at what was squared and summed for them."""

import collections
from collections.abc import Iterator

from normjax._sites import constants
from normjax._sites.algebra import HINTS, RULES, SUMS, exponent
from normjax._sites.graph import BROADCAST, Node, Value, before, reading_nodes

ROOTS = ("sqrt", "rsqrt", "pow")
_FARTHEST = 64  # operations that a search visits
_ON_THE_WAY = (
    *("convert_element_type", BROADCAST, "reshape", "squeeze", "transpose", "pvary"),
    *("add", "max", "mul", "div", "select_n", "stop_gradient"),
)


def divides(node: Node) -> bool:
    """Whether it is a square root that some array is divided by, as in every norm."""
    if node.name not in ROOTS or node.operands[0].constant is not None:
        return False
    if exponent(node) != 0.5:
        return exponent(node) == -0.5
    argument = node.operands[0]
    if argument.operation == "div" and argument.operands[0].constant is not None:
        return True
    values = [node.outputs[0]]
    for value in values:
        for reader in reading_nodes(value):
            if (reader.name == "div" and reader.operands[1] is value) or exponent(reader) == -1:
                return True
            if reader.name in _ON_THE_WAY and len(values) < 8:
                values.append(reader.outputs[0])
    return False


def squared(root: Node) -> list[Value]:
    """The arrays whose squares are summed under the root, nearest first."""
    found = []
    waiting = collections.deque([(root.operands[0], False)])
    seen: set[tuple[Value, bool]] = set()
    while waiting and len(seen) < _FARTHEST:
        value, summed = entry = waiting.popleft()
        if entry in seen or value.node is None or value.operation not in RULES:
            continue
        seen.add(entry)
        summed |= value.operation in SUMS
        if summed and _is_square(value.node):
            found.append(value.operands[0])
        elif value.operation != "dot_general":
            waiting += [(each, summed) for each in value.operands]
    return found[:3]


def choices_of_x(value: Value) -> Iterator[Value]:
    """What x may be, if this is squared: the best first."""
    value = before(value, lambda each: each.operation == "abs")
    if (uncentered := _uncentered(value)) is not None:
        yield from _forms(uncentered)
    yield from _forms(value)


def _is_square(node: Node) -> bool:
    if node.name not in ("mul", "dot_general"):
        return exponent(node) == 2
    first, second = (before(_uncentered(each) or each, _is_same) for each in node.operands)
    return first is second


def _is_same(value: Value) -> bool:
    return value.is_cast or value.is_reshaped or value.operation in ("transpose", *HINTS)


def _uncentered(value: Value) -> Value | None:
    value = before(value, _is_same)
    if value.operation == "sub":
        return value.operands[0]
    negated = [before(each, _is_same).operation == "neg" for each in value.operands]
    if value.operation == "add" and any(negated):
        return value.operands[not negated[1]]
    return None


def _forms(value: Value) -> list[Value]:
    """First the earliest that holds the very same numbers, so that no wide copy is made."""
    forms = [value]
    while forms[-1].is_widened or forms[-1].is_reshaped:
        forms.append(forms[-1].operands[0])
    earlier = [forms[-1]]
    while _is_same(earlier[-1]):
        earlier.append(earlier[-1].operands[0])
    return [each for each in (*forms[::-1], *earlier[1:]) if constants.is_real(each.dtype)]
