"""Pictures of readings. Only `Report.plot` imports this, since it needs matplotlib."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps, pyplot
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from normjax._monitor.rows import Row, first_at_fault, limit

_MOST_LABELS = 24


def figure(rows: Sequence[Row], history: Sequence[Sequence[Row]], steps: Sequence[float]) -> Figure:
    """A column for each of input, output and gradient. Below depth is time, if there is any."""
    kinds = ["input", "output", "gradient"]
    kinds = [kind for kind in kinds if any(f"{kind}_max" in row.values for row in rows)]
    shape = (2 if history else 1, len(kinds))
    size = (5.5 * shape[1], 4.6 + 3.4 * bool(history))
    drawn, grid = pyplot.subplots(*shape, figsize=size, squeeze=False, layout="constrained")
    for axes, kind in zip(grid[0], kinds, strict=True):
        _against_depth(axes, kind, rows)
    if history:
        names = list(dict.fromkeys(row.name for each in (rows, *history) for row in each))
        depth = ScalarMappable(Normalize(0, max(len(names) - 1, 1)), colormaps["viridis"])
        for axes, kind in zip(grid[1], kinds, strict=True):
            _against_time(axes, kind, history, steps, names, depth)
        drawn.colorbar(depth, ax=grid[1], label="norm, in the order of execution")
    for axes in grid.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return drawn


def _against_depth(axes: Axes, kind: str, rows: Sequence[Row]) -> None:
    tops = [_drawable(row, f"{kind}_max") for row in rows]
    axes.plot(tops, marker=".", label="largest magnitude")
    axes.plot([_drawable(row, f"{kind}_rms") for row in rows], marker=".", label="root mean square")
    if any(top > limit("float16") / 100 for top in tops):
        axes.axhline(limit("float16"), color="gray", linestyle="--", label="float16's limit")
    if first := first_at_fault(rows):
        axes.axvline(rows.index(first), color="C3", label="first at fault")
    labelled = range(0, len(rows), math.ceil(len(rows) / _MOST_LABELS))
    labels = [rows[position].name for position in labelled]
    axes.set_xticks(labelled, labels, rotation=90, fontsize="small", parse_math=False)
    axes.set_title(kind)
    axes.legend(fontsize="small")
    _log_scale(axes, tops)


def _against_time(
    axes: Axes,
    kind: str,
    history: Sequence[Sequence[Row]],
    steps: Sequence[float],
    names: list[str],
    depth: ScalarMappable,
) -> None:
    tops = {name: np.full(len(steps), np.nan) for name in names}
    for time, rows in enumerate(history):
        for row in rows:
            tops[row.name][time] = _drawable(row, f"{kind}_max")
    for color, values in zip(depth.to_rgba(np.arange(len(names))), tops.values(), strict=True):
        axes.plot(steps, values, color=color, linewidth=1, marker="." if len(steps) < 30 else "")
    for step, rows in zip(steps, history, strict=True):
        if first := first_at_fault(rows):
            axes.axvline(step, color="C3", label=f"first at fault: {first.name}")
            (text,) = axes.legend(fontsize="small").get_texts()
            text.set_parse_math(False)
            break
    axes.set(xlabel="step", ylabel=f"largest {kind}")
    _log_scale(axes, np.concatenate(list(tops.values())).tolist())


def _drawable(row: Row, field: str) -> float:
    """NaN, which leaves a gap, for what a logarithmic axis cannot show."""
    value = row.values.get(field, math.nan)
    return value if 0 < value < math.inf else math.nan


def _log_scale(axes: Axes, values: Sequence[float]) -> None:
    if not all(map(math.isnan, values)):  # or else matplotlib warns
        axes.set_yscale("log")
