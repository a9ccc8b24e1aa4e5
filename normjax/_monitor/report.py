"""Readings as a table and a verdict."""

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from normjax._monitor.fields import SIZES
from normjax._monitor.rows import Fault, Row, first_at_fault, limit

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NOTABLE_JUMP = 10  # times the largest input so far


class _Reportable(Protocol):
    def report(self) -> "Report": ...


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """What the readings show. Printing it gives a table, and the first fault.

    Attributes:
        rows: One for each time that a norm ran, in the order of execution.
        unread: The source lines of calls that hold norms which could not be read.
    """

    rows: tuple[Row, ...]
    unread: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether some norm was read, and none is at fault."""
        return bool(self.rows) and self.first_row is None

    @property
    def first_row(self) -> Row | None:
        """The row of the first site at fault."""
        return first_at_fault(self.rows)

    @property
    def first(self) -> str | None:
        """The name of the first site at fault, as in `"blocks.norm[11]"`, or None."""
        row = self.first_row
        return row.name if row else None

    @property
    def explanation(self) -> str:
        """The verdict in words: where the first fault is, and what it is."""
        if not self.rows:
            return "No norm ran, so there is nothing to judge."
        if (row := self.first_row) is None:
            return "No norm is at fault."
        return f"First at fault: {row.name}. {_cause(row, self.rows)}"

    def plot(
        self, history: Sequence[_Reportable] | None = None, steps: Sequence[float] | None = None
    ) -> "Figure":
        """Draws sizes against depth, and returns a pyplot figure to show or save.

        Args:
            history: The readings of several steps, to draw against time as well.
            steps: The number of each of those steps. By default they count from 0.
        """
        try:
            from normjax._monitor import plots
        except ImportError as error:
            raise ImportError("Plots need matplotlib: pip install matplotlib") from error
        earlier = [each.report().rows for each in history or ()]
        steps = range(len(earlier)) if steps is None else steps
        if len(steps) != len(earlier):
            raise ValueError(
                f"steps must have a number for each of the {len(earlier)} readings in history, "
                f"got {len(steps)}."
            )
        if not self.rows:
            raise ValueError("No norm ran, so there is nothing to plot.")
        return plots.figure(self.rows, earlier, steps)

    def __repr__(self) -> str:
        notes = [self.explanation, *_warnings(self.rows)]
        if self.unread:
            notes.append(f"Not read: the norms in the calls at {', '.join(self.unread)}.")
        wrapped = [textwrap.fill(each, 100, break_on_hyphens=False) for each in notes]
        return "\n".join([*_table(self.rows), "", *wrapped] if self.rows else wrapped)


def _table(rows: Sequence[Row]) -> list[str]:
    fields = [field for field in SIZES if any(field in row.values for row in rows)]
    headings = [field.replace("_", " ").replace("gradient", "grad") for field in fields]
    table = [["site", "dtype", *headings, "of limit", "of float16", "fault"]]
    for row in rows:
        sizes = [f"{row.values[field]:.3g}" if field in row.values else "-" for field in fields]
        shares = [_percent(row.share_of_limit(dtype)) for dtype in (None, "float16")]
        fault = row.fault.value if row.fault else ""
        table.append([row.name, row.site.dtypes.input, *sizes, *shares, fault])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = []
    for name, dtype, *numbers, fault in table:
        cells = [name.ljust(widths[0]), dtype.ljust(widths[1])]
        lines.append("  ".join([*cells, *map(str.rjust, numbers, widths[2:]), fault]).rstrip())
    return lines


def _percent(share: float) -> str:
    if not math.isfinite(share):
        return "-"
    if share >= 10:
        return f"{share:.2g}x"
    return f"{share:.0%}" if share >= 0.01 else "<1%"


def _cause(row: Row, rows: Sequence[Row]) -> str:
    lane = [each for each in rows if each.lane == row.lane]
    position, dtypes, top = lane.index(row), row.site.dtypes, row.values["input_max"]
    match row.fault:
        case Fault.INPUT if position == 0:
            return f"Its input holds {top}, and no norm comes before it. Look at the data first."
        case Fault.INPUT:
            last = lane[position - 1]
            return (
                f"Its input holds {top}. The norm before it, {last.name}, still had finite values, "
                f"up to {last.values['input_max']:.3g} in and {last.values['output_max']:.3g} out."
            )
        case Fault.SQUARES:
            return (
                f"Its input reaches {top:.3g}, and the squares or their sum overflow "
                f"{dtypes.squares}, so its output is wrong even if it is finite."
                + " normjax.rewrite computes them in float32."
                * (dtypes.squares == "float16")
            )
        case Fault.DIGITS:
            return (
                f"It computes the variance as mean(x²) - mean(x)² in {dtypes.squares}, and its "
                f"input is so far from 0 that rounding makes up about "
                f"{row.values['variance_error']:.0%} of the result. normjax's norms, and "
                "normjax.rewrite, subtract the mean first."
            )
        case Fault.OUTPUT:
            return (
                f"Its input is finite, but its {dtypes.output} output holds "
                f"{row.values['output_max']}. Look at its weights, its epsilon and any stored "
                "statistics."
            )
    later = [each for each in lane[position + 1 :] if "gradient_max" in each.values]
    span = f"this norm's input and that of {later[0].name}" if later else "here and the loss"
    return (
        f"The values at every norm are finite, but the gradient at its input holds "
        f"{row.values['gradient_max']}. The backward pass went wrong between {span}."
    )


def _warnings(rows: Sequence[Row]) -> list[str]:
    """What is not at fault yet."""
    sound = [row for row in rows if row.fault in (None, Fault.DIGITS)]
    if not sound:
        return []
    notes = []
    if jump := _largest_jump(sound):
        low, high = (f"{row.values['input_max']:.3g} at {row.name}" for row in jump)
        notes.append(f"The input jumps from {low} to {high}.")
    nearest = max(sound, key=Row.share_of_limit)
    if (share := nearest.share_of_limit()) >= 0.1:
        notes.append(f"Nearest to its limit: {nearest.name}, at {_percent(share)}.")
    widest = max(sound, key=lambda row: row.values["input_max"])
    if widest.site.dtypes.input != "float16":
        notes += _in_float16(widest)
    return notes


def _largest_jump(rows: Sequence[Row]) -> tuple[Row, Row] | None:
    """The norm whose input most exceeds all those before it, after the one that precedes it."""
    best, found, record = float(_NOTABLE_JUMP), None, 0.0
    for previous, row in itertools.pairwise(rows):
        record = max(record, previous.values["input_max"])
        if row.values["input_max"] > best * record > 0 and row.lane == previous.lane:
            best, found = row.values["input_max"] / record, (previous, row)
    return found


def _in_float16(row: Row) -> list[str]:
    top, most = row.values["input_max"], limit("float16")
    if top > most:
        return [f"In float16, which ends at {most:.0f}, the input of {row.name} would overflow."]
    if top * top > most:
        return [
            f"In float16, the input of {row.name} would be at {_percent(top / most)} of the limit, "
            "and its squares would overflow unless the norm takes them in float32."
        ]
    return []
