"""What a judge returns."""

import dataclasses
import enum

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


@dataclasses.dataclass(frozen=True)
class Worst:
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
    worst: Worst = Worst()
    method: str = ""
    hint: Hint = Hint()

    def ruled(self, verdict: Verdict, hint: Hint) -> "Judgement":
        """The same figures under another verdict."""
        return dataclasses.replace(self, verdict=verdict, hint=hint)

    def failed(self, hint: Hint, excess: float) -> "Judgement":
        """A failure, by a measure that came to `excess` times its limit.

        An average over many elements can show an error that is too small to see in any one. The
        resolution is then the size from which that average would have shown it.
        """
        failure = self.ruled("fail", hint)
        if self.error and self.resolution and self.error <= self.resolution:
            return dataclasses.replace(failure, resolution=float(self.error / excess))
        return failure

    def as_finding(self, argument: str, mode: Aspect) -> Finding:
        resolution = self.resolution
        if self.verdict == "pass" and self.error and resolution is not None:
            # The judges go by a typical element's resolution, and the row is about the worst one.
            # Its error was put down to rounding, so a fault of that size would have been too.
            resolution = max(resolution, self.error)
        return Finding(
            argument,
            mode,
            self.verdict,
            self.error,
            resolution,
            **dataclasses.asdict(self.worst),
            method=self.method,
            hint=self.hint.text,
        )

    def is_resolved(self, floor: float) -> bool:
        """Whether the check was fine enough for a pass to mean something."""
        if not self.resolution:
            return False
        return self.resolution <= max(RESOLUTION_NEEDED, 8 * floor)
