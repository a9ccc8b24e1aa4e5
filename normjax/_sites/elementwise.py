"""Reads a graph's elementwise operations: their arithmetic, and their operands' true sizes."""

from normjax._sites import alignments
from normjax._sites.alignments import Alignment, Shape
from normjax._sites.graph import BROADCAST, Node, Value
from normjax._sites.polynomials import Opaque, Polynomial

ARITHMETIC = ("add", "sub", "mul", "div", "neg", "square", "integer_pow", "pow", "sqrt", "rsqrt")


def arithmetic(node: Node, operands: list[Polynomial]) -> Polynomial:
    """What one of `ARITHMETIC` gives for these operands."""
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
    power = exponent(node)
    if power is None:
        raise Opaque
    return first**power


def exponent(node: Node) -> float | None:
    """The known power that the node raises its operand to, if it does."""
    if node.name == "pow":
        return node.operands[1].constant
    if node.name == "integer_pow":
        return node.params["y"]
    return {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(node.name)


def unbroadcast(value: Value, shape: Shape) -> tuple[Value, Alignment]:
    """The smallest array that holds an operand's numbers, and how it lies in the result's shape."""
    dimensions = list(range(len(value.shape)))
    while value.operation in (BROADCAST, "pvary") or value.is_widened:
        if value.operation == BROADCAST:
            dimensions = [dimensions[each] for each in value.params["broadcast_dimensions"]]
        value = value.operands[0]
    own = alignments.of_itself(value.shape, value)
    return value, alignments.moved(own, value.shape, shape, dimensions)
