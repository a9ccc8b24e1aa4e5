"""What a judge returns."""

import dataclasses
import enum
from typing import NamedTuple

from normjax.verify._numbers.measures import Index
from normjax.verify._numbers.precision import RESOLUTION_NEEDED
from normjax.verify._report import Aspect, Finding, Verdict


class Cause(enum.Enum):
    """What a hint says, for those that a later stage acts on."""

    FLIPPED_SIGN = enum.auto()
    KINK = enum.auto()
    EXACT_POINT = enum.auto()
    LOST_PRECISION = enum.auto()
    STOP_GRADIENT = enum.auto()
    STRAIGHT_THROUGH = enum.auto()


@dataclasses.dataclass(frozen=True)
class Hint:
    """The pattern of an error, or why there is no verdict. It is false if it says nothing."""

    text: str = ""
    cause: Cause | None = None

    def __bool__(self) -> bool:
        return bool(self.text)


class Worst(NamedTuple):
    """The element with the largest error, as far as it is known."""

    index: Index | None = None
    actual: float | None = None
    expected: float | None = None
    output: int | None = None  # the output that `index` points into, if not into the leaf


@dataclasses.dataclass(frozen=True)
class Judgement:
    """A verdict on one array, with its evidence. `Finding` explains the fields."""

    verdict: Verdict
    error: float | None = None
    resolution: float | None = None
    worst: Worst = Worst()  # noqa: RUF009
    method: str = ""
    hint: Hint = Hint()

    def ruled(self, verdict: Verdict, hint: Hint) -> "Judgement":
        """The same figures under another verdict."""
        return dataclasses.replace(self, verdict=verdict, hint=hint)

    def as_finding(self, argument: str, mode: Aspect) -> Finding:
        return Finding(
            argument,
            mode,
            self.verdict,
            self.error,
            self.resolution,
            **self.worst._asdict(),
            method=self.method,
            hint=self.hint.text,
        )

    def is_resolved(self, floor: float) -> bool:
        """Whether the check was fine enough for a pass to mean something."""
        if not self.resolution:
            return False
        return self.resolution <= max(RESOLUTION_NEEDED, 8 * floor)
