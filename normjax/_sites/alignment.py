"""How an array's elements line up with x's, through reshapes, broadcasts and transposes.

A *digit* is an axis of x, or of another array, that is longer than 1. A *view* says where in an
array's flat index each digit lies. So a reshape changes no view, and along what no digit covers,
the array repeats itself.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from normjax._sites.polynomials import Opaque

Shape = tuple[int, ...]


class Digit(NamedTuple):
    owner: Any  # None for x
    axis: int
    size: int


Alignment = dict[Digit, int]  # each digit's stride


class Split(Exception):
    """One of x's axes has to be taken as two, as when channels form groups."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


def strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def whole(shape: Shape, owner: Any = None) -> Alignment:
    """The view that an array has of itself."""
    pairs = enumerate(zip(shape, strides(shape), strict=True))
    return {Digit(owner, axis, size): stride for axis, (size, stride) in pairs if size != 1}


def of_x(view: Alignment) -> Alignment:
    return {digit: stride for digit, stride in view.items() if digit.owner is None}


def located(view: Alignment, shape: Shape) -> dict[Digit, tuple[int, int]]:
    """Each digit's axis, and its stride along that axis."""
    found, steps = {}, strides(shape)
    for digit, stride in view.items():
        axis = next(a for a, step in enumerate(steps) if step <= stride)
        _check_within(digit, stride, steps[axis], steps[axis] * shape[axis])
        found[digit] = axis, stride // steps[axis]
    return found


def _check_within(digit: Digit, stride: int, low: int, high: int) -> None:
    if stride % low == 0 and high % (stride * digit.size) == 0:
        return
    for edge in (low, high):
        inner, remainder = divmod(edge, stride)
        cuts = not remainder and 1 < inner < digit.size and digit.size % inner == 0
        if cuts and digit.owner is None:
            raise Split(digit.axis, inner)
    raise Opaque


def moved(view: Alignment, shape: Shape, to: Shape, axes: Sequence[int | None]) -> Alignment:
    """The view after each axis has become one of another shape's, or gone if that is None."""
    steps = strides(to)
    places = ((digit, axes[axis], inner) for digit, (axis, inner) in located(view, shape).items())
    return {digit: steps[axis] * inner for digit, axis, inner in places if axis is not None}


def transposed(view: Alignment, shape: Shape, order: Sequence[int]) -> Alignment:
    to = tuple(shape[axis] for axis in order)
    return moved(view, shape, to, [list(order).index(axis) for axis in range(len(shape))])


def joined(views: Iterable[Alignment]) -> Alignment:
    """The view of an elementwise result. Its operands must agree on which element is which."""
    found: Alignment = {}
    for view in views:
        if any(found.setdefault(digit, stride) != stride for digit, stride in view.items()):
            raise Opaque
    end = 1
    for digit, stride in sorted(of_x(found).items(), key=lambda pair: pair[1]):
        if stride % end:
            raise Opaque
        end = stride * digit.size
    return found


def along_x(view: Mapping[Digit, int], owner: Any) -> tuple[int, ...]:
    """The axes of x that another array's elements run along, slowest first."""
    found = []
    ours = sorted(of_x(dict(view)).items(), key=lambda pair: -pair[1])
    for other in sorted((d for d in view if d.owner is owner), key=lambda d: d.axis):
        low, high = view[other], view[other] * other.size
        inside = [(d, stride) for d, stride in ours if stride < high and stride * d.size > low]
        for digit, stride in inside:
            _check_within(digit, stride, low, high)
        if math.prod(digit.size for digit, _ in inside) != other.size:
            raise Opaque
        found += [digit.axis for digit, _ in inside]
    return tuple(found)
