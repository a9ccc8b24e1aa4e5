"""Says which layer a call belongs to, where one traced call serves many.

Under `scan` or `vmap` a layer sees a slice of its stacked variables, and cannot tell which. So it
gets one more variable, a tag, that has another's shape and is sliced with it. The tags' elements
count up through the whole model.
"""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Shape = tuple[int, ...]


class Member(NamedTuple):
    """A layer, with its index if it is one of a stack."""

    path: str
    index: int | None  # type: ignore[assignment]

    @property
    def name(self) -> str:
        return (self.path or "(root)") + ("" if self.index is None else f"[{self.index}]")


class Positions:
    """Hands out the tags, and reads them.

    Args:
        shapes: The shape of every parameter of the model, by its path.
    """

    def __init__(self, shapes: Mapping[tuple[str, ...], Shape]) -> None:
        self._shapes = shapes
        self._starts = [0]
        self._paths: list[str] = []
        self._with_statistics: list[str] = []

    def tag(self, path: str, shape: Shape, *, has_statistics: bool) -> jax.Array:
        if has_statistics:
            self._with_statistics.append(path)
        start = self._starts[-1]
        self._starts.append(start + math.prod(shape))
        self._paths.append(path)
        return jnp.asarray(np.arange(start, self._starts[-1], dtype=np.int32).reshape(shape))

    def by_tag(self, first: int, last: int, size: int) -> Member:
        """The layer whose slice of a tag has this first and last element, and `size` in all."""
        number = bisect.bisect_right(self._starts, first) - 1
        path, start = self._paths[number], self._starts[number]
        if size == self._starts[number + 1] - start:
            return Member(path, None)
        stride = max((last - first) // max(size - 1, 1), 1)  # over 1 if the stack's axis is last
        outer, inner = divmod(first - start, size * stride)
        return Member(path, outer * stride + inner)

    def by_loops(self, path: str, lengths: Sequence[int], steps: Sequence[int]) -> Member:
        """A layer with no variables, in these steps of the scans around it.

        A scan runs a stack, and not one layer again and again, if every parameter of the nearest
        module that has any has an axis of its length.
        """
        shapes = self._shapes_near(tuple(path.split("."))) if lengths else []
        index = None
        for length, step in zip(lengths, steps, strict=True):
            if shapes and all(length in shape for shape in shapes):
                index = (index or 0) * length + step
        return Member(path, index)

    def unseen(self, seen: Iterable[Member]) -> list[Member]:
        """The layers with statistics that never ran."""
        paths = {member.path for member in seen}
        return [Member(path, None) for path in self._with_statistics if path not in paths]

    def _shapes_near(self, path: tuple[str, ...]) -> list[Shape]:
        for depth in reversed(range(len(path) + 1)):
            found = [shape for key, shape in self._shapes.items() if key[:depth] == path[:depth]]
            if found:
                return found
        return []
