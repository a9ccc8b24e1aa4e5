"""Finds every norm in a graph, with its input and output. It is less strict than `rewrite`."""

import collections
import dataclasses
import itertools
import re
from typing import NamedTuple

from normjax._core.operations import PLAIN_CALL
from normjax._jax import control, equations, programs
from normjax._jax.programs import Equation
from normjax._monitor import following
from normjax._monitor.following import earliest_form, true_size, unmoved
from normjax._sites import roots
from normjax._sites.algebra import RULES
from normjax._sites.elementwise import exponent
from normjax._sites.graph import Graph, Node, Value
from normjax._sites.reasons import NearMiss
from normjax._sites.recognize import recognize
from normjax._sites.sites import OWN_CALL

_LARGEST_EPSILON = 0.01
_FARTHEST = 48  # values that a search visits


class OnePass(NamedTuple):
    """The parts of a variance that is computed as `mean(x²) - mean(x)²`."""

    mean_square: Value
    difference: Value
    epsilon: float  # 0 if it is not known while tracing
    summed: Value | None  # x, if one sum over these axes gives each of the means
    axes: tuple[int, ...]
    is_masked: bool = False  # then `summed` holds x's squares, and 0 for the padding


@dataclasses.dataclass(frozen=True)
class FoundNorm:
    """A norm's arrays in a graph."""

    node: Node  # the root, or normjax's call
    x: Value
    y: Value
    weights: list[Value]
    # Of a norm that is spelled out, and that measures its own input:
    variance: Value | None = None  # what is under the root
    one_pass: OnePass | None = None
    # Of normjax's calls:
    first_term: Value | None = None  # if the call adds a residual to it, which gives x
    input_bias: Value | None = None  # is yet to be added to x
    mask: Value | None = None


def find(graph: Graph) -> list[FoundNorm]:
    found = []
    for node in graph.refresh():
        assert isinstance(node, Node)
        if equations.is_backward(node.trail):
            continue
        if is_own_call(node.equation):
            found.append(_own(node))
        elif roots.divides(node):
            found.append(_hand_written(node))
        elif node.name in programs.DERIVATIVE_RULES:
            found.append(_with_guarded_root(node))
    return [each for each in found if each]


def is_own_call(equation: Equation) -> bool:
    """Whether it is one of normjax's norms, as a primitive or in plain mode."""
    name = equation.primitive.name
    return name == OWN_CALL or (name == "jit" and equation.params["name"] == PLAIN_CALL)


def _own(node: Node) -> FoundNorm | None:
    if not node.outputs[0].readers:  # only its statistics are wanted
        return None
    if node.name == OWN_CALL:
        given = node.params["tree"].unflatten(node.operands)[0]._asdict()
    else:
        names = (re.sub(r"^\w+\.", "", each) for each in control.argument_names(node.equation))
        given = dict(zip(names, node.operands, strict=False))
    x, first_term = node.operands[0], None
    if given.get("residual"):
        x, first_term = node.outputs[1], x
    # A plain call under `vmap` may have operands of several ranks.
    aligned = {n: v for n, v in given.items() if type(v) is Value and len(v.shape) == len(x.shape)}
    return FoundNorm(
        node,
        x if aligned.keys() & {"input_bias", "mask"} else earliest_form(x),
        node.outputs[0],
        [given[name] for name in ("scale", "bias") if given.get(name)],
        first_term=first_term,
        input_bias=aligned.get("input_bias"),
        mask=aligned.get("mask"),
    )


def _hand_written(root: Node) -> FoundNorm | None:
    if equations.is_written_in(root.trail, "optax") or _normalizes_a_weight(root):
        return None
    try:
        site = recognize(root)[0]
    except NearMiss:
        return _near_miss(root, roots.squared(root)) or _with_stored_statistics(root)
    applied = [name for name in ("scale", "bias") if name in site.steps]
    weights = [value for name in applied for value in site.inputs_of(name)]
    y, later = following.through_affine(site.y, site.x, applied)
    return _measuring(root, site.x, y, weights + later)


def _with_guarded_root(call: Node) -> FoundNorm | None:
    """The root, or the whole length, is taken in a function with a derivative rule of its own."""
    if len(call.outputs) != 1 or not call.operands or not following.roots_in(call):
        return None
    first = call.operands[0]
    if call.outputs[0].size == first.size:
        return _near_miss(call, roots.squared(call))
    found = _near_miss(call, [first])
    return found and dataclasses.replace(found, variance=None, one_pass=None)


def _near_miss(root: Node, squared: list[Value]) -> FoundNorm | None:
    """An array that is divided by a root of its own squares, with whatever else is done to that."""
    sources = {unmoved(following.uncentered(_signed(each))) for each in squared}
    if len(sources) != 1:  # as when gradients are clipped by their global norm
        return None
    for divided, quotient in following.products_with(root):
        for x in (divided, following.unscaled(divided)):
            x = following.uncentered(x)
            if unmoved(x) in sources:
                return _measuring(root, x, *_result(root, x, quotient))
    return None


def _signed(value: Value) -> Value:
    return value.operands[0] if value.operation == "abs" else value


def _result(root: Node, x: Value, quotient: Value) -> tuple[Value, list[Value]]:
    """The norm's output, and its weights, of which some may have been applied to the root."""
    y, weights = following.through_affine(quotient, x, ())
    factors = [each for each, _ in following.products_with(root) if following.is_stored(each)]
    return y, [each for each in factors if unmoved(each) is not unmoved(x)] + weights


def _measuring(root: Node, x: Value, y: Value, weights: list[Value]) -> FoundNorm | None:
    x, variance = earliest_form(x), root.operands[0]
    if x.node and equations.is_backward(x.node.trail):  # an optimizer normalizes a gradient
        return None
    return FoundNorm(root, x, y, weights, variance, _one_pass(variance, x))


def _with_stored_statistics(root: Node) -> FoundNorm | None:
    """A batch norm in inference. An optimizer's update has a root for every element."""
    variance = _without_epsilon(root.operands[0])
    if variance is None or not variance.shape or _is_in_own_layer(root):
        return None
    for divided, quotient in following.products_with(root):
        centered = unmoved(following.unscaled(divided))
        has_mean = centered.operation == "sub" and following.is_stored(centered.operands[1])
        if true_size(divided) > variance.size or (has_mean and following.is_stored(variance)):
            x = earliest_form(centered.operands[0] if has_mean else following.uncentered(divided))
            return FoundNorm(root, x, *_result(root, x, quotient))
    return None


def _without_epsilon(value: Value) -> Value | None:
    total = unmoved(value)
    if total.operation == "add":
        for variance, epsilon in (total.operands, total.operands[::-1]):
            if epsilon.constant is None and not unmoved(epsilon).shape:
                return variance
            if 0 < (epsilon.constant or 0) <= _LARGEST_EPSILON:
                return variance
    return None


def _normalizes_a_weight(root: Node) -> bool:
    """Whether it is the arithmetic of normjax's `WeightNorm` or `SpectralNorm`."""
    for call, inside in itertools.pairwise(root.trail):
        if call.params.get("name") in ("weight_norm", "spectral_norm"):
            return equations.is_written_in([inside], "normjax._layers")
    return False


def _is_in_own_layer(root: Node) -> bool:
    """Batch renormalization, for one, compares deviations before it calls its norm."""
    return equations.is_written_in(root.trail, "normjax._layers")


def _one_pass(variance: Value, x: Value) -> OnePass | None:
    statistics = _between(x, variance)
    for difference in statistics:
        if difference.operation != "sub" or not _is_square(unmoved(difference.operands[1])):
            continue
        mean_square = difference.operands[0]
        for total in _between(x, mean_square):
            if total.node and total.operation == "reduce_sum" and total.size == difference.size:
                (summed,), axes = total.operands, tuple(map(int, total.node.params["axes"]))
                is_masked = not _is_square(summed) and summed.operation in ("select_n", "mul")
                summed = summed.operands[0] if _is_square(summed) else summed
                epsilon = _epsilon(statistics)
                return OnePass(mean_square, difference, epsilon, summed, axes, is_masked)
        return OnePass(mean_square, difference, _epsilon(statistics), None, ())
    return None


def _epsilon(statistics: list[Value]) -> float:
    terms = (term for each in statistics if each.operation == "add" for term in each.operands)
    return next((term.constant for term in terms if term.constant), 0.0)


def _is_square(value: Value) -> bool:
    if value.operation == "mul":
        return value.operands[0] is value.operands[1]
    return value.node is not None and exponent(value.node) == 2


def _between(x: Value, value: Value) -> list[Value]:
    """The value and what arithmetic makes it from, as far back as x. The nearest come first."""
    found: dict[Value, None] = {}
    waiting = collections.deque([value])
    while waiting and len(found) < _FARTHEST:
        value = waiting.popleft()
        if value not in found and unmoved(value) is not unmoved(x):
            found[value] = None
            waiting += value.operands if value.operation in RULES else ()
    return list(found)
