"""Where something lies in a program, and so when it runs."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Loop:
    """A scan."""

    start: int  # the position of the first thing that is watched in it
    length: int
    reverse: bool


@dataclasses.dataclass(frozen=True)
class Place:
    position: int  # counts up in the program's order
    loops: tuple[Loop, ...]  # outermost first

    def order(self, index: Sequence[int]) -> tuple[int, ...]:
        """Sorts as things run. The index has an entry for each loop, after any of the caller's."""
        extra = len(index) - len(self.loops)
        key = list(index[:extra])
        for loop, step in zip(self.loops, index[extra:], strict=True):
            key += [loop.start, -step if loop.reverse else step]
        return (*key, self.position)
