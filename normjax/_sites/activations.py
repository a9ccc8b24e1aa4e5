"""Recognizes the activations that back ends can fuse, however they are spelled."""

import math
from typing import NamedTuple

import jax.numpy as jnp

from normjax._jax import equations
from normjax._problem.problems import FusedActivation
from normjax._sites.elementwise import ARITHMETIC, arithmetic
from normjax._sites.graph import Node, Value, reading_nodes
from normjax._sites.polynomials import Opaque, Polynomial, number, symbol

_MOST_OPERATIONS = 12
_Z, _CALL = symbol("z"), symbol("call")
_CUBIC = (_Z + _Z**3 * 0.044715) * math.sqrt(2 / math.pi)
# Each is a polynomial in z and in one call: of this function, on this argument.
_FORMULAS: dict[str, tuple[FusedActivation, Polynomial, Polynomial]] = {
    "logistic": ("silu", _Z * _CALL, _Z),
    "exp": ("silu", _Z * (_CALL + number(1)) ** -1, _Z * -1.0),
    "tanh": ("gelu", _Z * (_CALL + number(1)) * 0.5, _CUBIC),
}


class Activated(NamedTuple):
    name: FusedActivation
    z: Value
    result: Value
    nodes: list[Node]


def activation_of(z: Value) -> Activated | None:
    """The activation that is all that reads z.

    `maximum(z, 0)` is not one: where z is 0, its derivative is a half.
    """
    readers = reading_nodes(z)
    if len(z.readers) == 1:
        if readers and equations.is_relu(readers[0].equation):
            return Activated("jax_relu", z, readers[0].outputs[0], readers)
        return None
    # Every formula ends in a product or quotient, one or two operations after z.
    last_nodes = list(readers)
    for reader in readers:
        if reader.name == "mul":
            last_nodes += reading_nodes(reader.outputs[0])
    for node in last_nodes:
        found = _ending_in(node.outputs[0], z) if node.name in ("mul", "div") else None
        if found and all(each in found.nodes for each in z.readers):
            return found
    return None


def gate_of(value: Value) -> Activated | None:
    """The `silu` that the value is, if it has one reader."""
    if value.operation not in ("mul", "div") or len(value.readers) != 1:
        return None
    for z in value.operands:
        found = _ending_in(value, z)
        if found and found.name == "silu":
            return found
    return None


def _ending_in(result: Value, z: Value) -> Activated | None:
    """The activation, if the result is one of z and nothing else reads the values between them."""
    nodes: list[Node] = []
    calls: list[tuple[str, Polynomial]] = []

    def read(value: Value) -> Polynomial:
        if value is z or value.constant is not None:
            return _Z if value.constant is None else number(value.constant)
        node = value.node
        if not node or value.operation not in (*ARITHMETIC, *_FORMULAS):
            raise Opaque
        nodes.append(node)
        if len(nodes) > _MOST_OPERATIONS:
            raise Opaque
        operands = [*map(read, node.operands)]
        if node.name in ARITHMETIC:
            return arithmetic(node, operands)
        calls.append((node.name, operands[0]))
        return _CALL

    try:
        polynomial = read(result)
    except Opaque:
        return None
    between = (reader for node in nodes[1:] for reader in node.outputs[0].readers)
    if len(calls) != 1 or result.shape != z.shape or not all(each in nodes for each in between):
        return None
    name, formula, argument = _FORMULAS[calls[0][0]]
    # Only gelu has constants to round: two of them, each by up to half of eps.
    tolerance = float(jnp.finfo(z.dtype).eps) if name == "gelu" else 0
    same_call = calls[0][1].is_close(argument, tolerance)
    return Activated(name, z, result, nodes) if same_call and polynomial == formula else None
