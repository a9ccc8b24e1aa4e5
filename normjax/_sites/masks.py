"""Finds the array that says which elements count, as a padded model's statistics have one."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from normjax._sites import alignments
from normjax._sites.alignments import Alignment, Shape
from normjax._sites.graph import BROADCAST, CAST, Value


class Mask(NamedTuple):
    value: Value
    axes: tuple[int, ...]  # those of x's that its elements run along, slowest first
    inverted: bool  # True marks the padding

    @property
    def is_boolean(self) -> bool:
        """Otherwise it may hold any weights, though it usually holds 0 and 1."""
        return self.value.dtype == bool


def origin(value: Value) -> Value:
    """The array that a mask was cast, reshaped, broadcast or negated from."""
    while _passes_mask(value):
        value = value.operands[0]
    return value


def mask_in(
    operand: Value, shape: Shape, x: Alignment, places: Sequence[int] | None = None
) -> Mask:
    """The mask that an elementwise operand is, in a result that lines up with x in this way.

    `places` gives the result's dimension for each of the operand's, where they differ.
    """
    source = origin(operand)
    path = [operand]
    while path[-1] is not source:
        path.append(path[-1].operands[0])

    own = alignments.of_itself(source.shape, source)
    for value in reversed(path[:-1]):
        if value.operation == BROADCAST and not value.is_reshaped:
            dimensions = value.params["broadcast_dimensions"]
            own = alignments.moved(own, value.operands[0].shape, value.shape, dimensions)
    if places is not None or operand.shape != shape:
        own = alignments.moved(own, operand.shape, shape, places or range(len(operand.shape)))
    negations = sum(value.operation == "not" for value in path[:-1])
    return Mask(source, alignments.axes_of_x_in(x | own, source), negations % 2 == 1)


def unmasked(value: Value, counted: frozenset[Value]) -> Value:
    """`a`, if the value is `where(mask, a, 0)`, or `a * mask` for a mask that is counted."""
    if value.operation == "select_n" and len(value.operands) == 3:
        _, first, second = value.operands
        for kept, other in ((first, second), (second, first)):
            if other.constant == 0:
                return kept
    if value.operation == "mul":
        for kept, other in (value.operands, value.operands[::-1]):
            if origin(other) in counted and kept.shape == value.shape:
                return kept
    return value


def _passes_mask(value: Value) -> bool:
    if value.operation == CAST:
        source = value.operands[0].dtype
        is_exact = value.is_widened or not jnp.issubdtype(source, jnp.inexact)
        return is_exact and value.dtype != bool
    if value.operation == "not":
        return value.dtype == bool
    return value.is_reshaped or value.operation in (BROADCAST, "pvary")
