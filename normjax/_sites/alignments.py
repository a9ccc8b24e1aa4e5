"""How an array's elements line up with x's, through reshapes, broadcasts and transposes.

An alignment gives, for each of x's axes that an array varies along, how far apart in the array's
flat order the neighbours along that axis lie. Take x of shape (4, 8):

    x, and any reshape of it           {axis 0: 8, axis 1: 1}
    x.T                                {axis 0: 1, axis 1: 4}
    x.mean(1)                          {axis 0: 1}
    that mean, broadcast to (4, 8)     {axis 0: 8}

So a reshape changes no alignment, and an array repeats itself along whatever is not listed. Axes
of length 1 are never listed.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from normjax._sites.polynomials import Opaque

Shape = tuple[int, ...]


class Axis(NamedTuple):
    """An axis of x, or of another array that meets x, such as a scale."""

    owner: object  # None for x
    number: int
    size: int


Alignment = dict[Axis, int]  # each axis's stride


class Place(NamedTuple):
    """Where an `Axis` lies in an array of some shape."""

    dimension: int
    stride: int  # along that dimension


class AxisSplit(Exception):
    """One of x's axes has to be taken as two, as when channels form groups."""

    def __init__(self, axis: int, inner_size: int) -> None:
        self.axis, self.inner_size = axis, inner_size


def strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def of_itself(shape: Shape, owner: object = None) -> Alignment:
    """How an array lines up with its own axes."""
    alignment = {}
    for number, stride in enumerate(strides(shape)):
        if shape[number] != 1:
            alignment[Axis(owner, number, shape[number])] = stride
    return alignment


def with_x(alignment: Alignment) -> Alignment:
    """The part that concerns x's axes."""
    return {axis: stride for axis, stride in alignment.items() if axis.owner is None}


def slowest_first(alignment: Alignment) -> list[Axis]:
    return sorted(alignment, key=lambda axis: -alignment[axis])


def places(alignment: Alignment, shape: Shape) -> dict[Axis, Place]:
    """Where each axis lies in an array of this shape. None may straddle two of its dimensions."""
    found = {}
    own = strides(shape)
    for axis, stride in alignment.items():
        dimension = next(d for d in range(len(shape)) if own[d] <= stride)
        _check_within(axis, stride, own[dimension], own[dimension] * shape[dimension])
        found[axis] = Place(dimension, stride // own[dimension])
    return found


def moved(
    alignment: Alignment, shape: Shape, to: Shape, dimensions: Sequence[int | None]
) -> Alignment:
    """The alignment once each dimension has become one of `to`'s, or has gone if that is None."""
    new_strides = strides(to)
    result = {}
    for axis, place in places(alignment, shape).items():
        dimension = dimensions[place.dimension]
        if dimension is not None:
            result[axis] = new_strides[dimension] * place.stride
    return result


def transposed(alignment: Alignment, shape: Shape, order: Sequence[int]) -> Alignment:
    to = tuple(shape[dimension] for dimension in order)
    return moved(alignment, shape, to, [list(order).index(d) for d in range(len(shape))])


def joined(alignments: Iterable[Alignment]) -> Alignment:
    """That of an elementwise result. Its operands must agree on which element is which."""
    result: Alignment = {}
    for alignment in alignments:
        for axis, stride in alignment.items():
            if result.setdefault(axis, stride) != stride:
                raise Opaque
    covered = 1
    for axis in reversed(slowest_first(with_x(result))):
        if result[axis] % covered:  # two of x's axes overlap
            raise Opaque
        covered = result[axis] * axis.size
    return result


def axes_of_x_in(alignment: Alignment, owner: object) -> tuple[int, ...]:
    """The axes of x that another array's elements run along, slowest first."""
    found = []
    for other in sorted((a for a in alignment if a.owner is owner), key=lambda a: a.number):
        low, high = alignment[other], alignment[other] * other.size
        size = 1
        for axis in slowest_first(with_x(alignment)):
            stride = alignment[axis]
            if stride < high and stride * axis.size > low:
                _check_within(axis, stride, low, high)
                found.append(axis.number)
                size *= axis.size
        if size != other.size:
            raise Opaque
    return tuple(found)


def _check_within(axis: Axis, stride: int, low: int, high: int) -> None:
    """Raises unless the axis lies wholly between these two strides."""
    if stride % low == 0 and high % (stride * axis.size) == 0:
        return
    for edge in (low, high):
        inner_size, remainder = divmod(edge, stride)
        cuts_evenly = not remainder and 1 < inner_size < axis.size and axis.size % inner_size == 0
        if cuts_evenly and axis.owner is None:
            raise AxisSplit(axis.number, inner_size)
    raise Opaque
