"""Follows values through a graph, to where a norm's input, output and weights are."""

from collections.abc import Collection

from normjax._jax import equations, programs
from normjax._sites.elementwise import exponent
from normjax._sites.graph import BROADCAST, CAST, HINTS, Node, Value, before, reading_nodes

_MOVING = (CAST, BROADCAST, "reshape", "squeeze", "transpose", "pvary", "copy")
_HINTS = (*HINTS, "reshard", "stop_gradient")
_PASSED = ("transpose", "pvary", *_HINTS)
_PICKING = ("slice", "dynamic_slice", "unstack", "get")
_ARITHMETIC = ("add", "sub", "mul", "div", "max", "min", "clamp", "select_n", "integer_pow")
_FARTHEST = 32  # values that a search visits


def earliest_form(value: Value) -> Value:
    """The first array that held the very same numbers."""

    def keeps_numbers(each: Value) -> bool:
        if each.operation == "reshard":
            return not each.operands[0].awaits_sum
        return each.is_widened or each.is_reshaped or each.operation in ("transpose", "name")

    return before(value, keeps_numbers)


def unmoved(value: Value) -> Value:
    """The value before casts, broadcasts and changes of layout."""
    return before(value, lambda each: each.operation in (*_MOVING, *_HINTS))


def stored_origin(value: Value) -> Value:
    """The one array that the value is made from, as `1 + weights[3]` is from `weights`."""
    while True:
        value = before(value, lambda each: each.operation in (*_MOVING, *_HINTS, *_PICKING))
        unknown = [each for each in value.operands if each.constant is None]
        if value.operation not in ("add", "mul") or len(unknown) != 1:
            return value
        value = unknown[0]


def is_stored(value: Value) -> bool:
    """Whether it was given to the program, as weights are, and not computed in it."""
    return stored_origin(value).node is None


def true_size(value: Value) -> int:
    """Its number of elements before it was broadcast."""
    return before(value, lambda each: each.operation in (BROADCAST, CAST, "pvary")).size


def forward_readers(value: Value) -> list[Node]:
    """Without those in a backward pass, which a training step holds too."""
    return [node for node in reading_nodes(value) if not equations.is_backward(node.trail)]


def roots_in(call: Node) -> set[str]:
    """The names of the roots that a call takes."""
    inside = (each for body in programs.bodies(call.equation) for each in programs.walk(body))
    return {each.primitive.name for each in inside} & {"sqrt", "rsqrt"}


def products_with(root: Node) -> list[tuple[Value, Value]]:
    """Each array that is divided by the root, or by what is made of it, with the quotient."""
    found = []
    starts_inverted = exponent(root) == -0.5 or "rsqrt" in roots_in(root)
    factors = [(root.outputs[0], starts_inverted)]  # each with whether it is a reciprocal
    for factor, is_reciprocal in factors:
        for node in forward_readers(factor):
            if node.name not in (*_MOVING, *_HINTS, *_ARITHMETIC) or len(factors) > _FARTHEST:
                continue
            is_divisor = node.name == "div" and node.operands[1] is factor
            if (node.name == "mul" and is_reciprocal) or (is_divisor and not is_reciprocal):
                found += [(each, node.outputs[0]) for each in node.operands if each is not factor]
            inverts = is_divisor or exponent(node) == -1
            factors.append((node.outputs[0], is_reciprocal != inverts))
    return found


def uncentered(value: Value) -> Value:
    """The value before something smaller, such as a mean, was taken from it."""
    source = unmoved(value)
    if source.operation == "sub" and true_size(source.operands[1]) < source.size:
        return source.operands[0]
    return value


def unscaled(value: Value) -> Value:
    """The value before it was multiplied by a weight, such as a norm's scale."""
    source = unmoved(value)
    if source.operation == "mul":
        for data, weight in (source.operands, source.operands[::-1]):
            if true_size(data) == source.size and _is_weight(weight, data):
                return data
    return value


def through_affine(y: Value, x: Value, done: Collection[str]) -> tuple[Value, list[Value]]:
    """A norm's result after rounding, and after its scale and bias unless they are `done`.

    Returns that value, and the weights that were applied on the way.
    """
    left = [] if "bias" in done else [step for step in ("scale", "bias") if step not in done]
    value, weights = y, []
    while len(readers := forward_readers(value)) == 1 and len(readers[0].outputs) == 1:
        node, result = readers[0], readers[0].outputs[0]
        others = [each for each in node.operands if each is not value]
        if result.size != y.size:
            break
        step = _affine_step(node)
        if step in left and len(others) == 1 and _is_weight(others[0], x):
            if others[0].constant is None:  # as in `x * sqrt(n) * weight`
                left = left[left.index(step) + 1 :]
            weights += others
            y = result
        elif result.is_cast and not result.is_widened:
            y = result
        elif not (result.is_widened or result.is_reshaped or node.name in _PASSED):
            break
        value = result
    return y, weights


def _affine_step(node: Node) -> str | None:
    if node.name == "dot_general":  # an `einsum` that sums over nothing only multiplies
        (summed, _), _ = node.params["dimension_numbers"]
        return None if summed else "scale"
    return {"mul": "scale", "add": "bias"}.get(node.name)


def _is_weight(value: Value, x: Value) -> bool:
    if true_size(value) < x.size:
        return True
    # A single example is no larger than the weights.
    is_one_row = sum(length != 1 for length in x.shape) <= 1
    return is_one_row and is_stored(value) and unmoved(value) is not unmoved(x)
