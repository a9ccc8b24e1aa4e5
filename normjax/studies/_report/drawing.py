"""Parts of plots. A line is the mean over seeds and folds, and a band is their range."""

import io
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from normjax.studies._record import Record
from normjax.studies._report.results import Setting
from normjax.studies._report.text import one_line

MOST_PANELS = 24  # down or across
SCORES = {
    "test_accuracy": ("test accuracy (%)", 100),
    "test_rmse": ("test RMSE", 1),
    "test_loss": ("test loss", 1),
}


def score(settings: Sequence[Setting]) -> str:
    """The first of `SCORES` that all the settings have."""
    return next(name for name in SCORES if all(name in s.records[0].rows[0] for s in settings))


def png(title: str, plot: Callable[..., Figure], *arguments: Any) -> bytes:
    # Titles and labels hold the user's text, in which a $ starts no formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = plot(*arguments)
        figure.suptitle(one_line(title))
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=100)
    return image.getvalue()


def panels(rows: int, columns: int, width: float = 4.6, **options: Any) -> tuple[Figure, Any]:
    shape = min(rows, MOST_PANELS), min(columns, MOST_PANELS)
    figure = Figure(figsize=(width * shape[1], 3.1 * shape[0] + 0.5), layout="constrained")
    if shape != (rows, columns):
        figure.supxlabel(f"Only the first {MOST_PANELS} rows and columns of panels are drawn.")
    grid = figure.subplots(*shape, squeeze=False, **options)
    for axes in grid.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def band(axes: Axes, x: Sequence[float], samples: Sequence[Any], **style: Any) -> None:
    """`samples` holds, for each x, one value for each trial."""
    axes.plot(x, [np.mean(s) for s in samples], **{"marker": "o" if len(x) == 1 else "", **style})
    least, greatest = [np.min(s) for s in samples], [np.max(s) for s in samples]
    axes.fill_between(x, least, greatest, color=style["color"], alpha=0.15, linewidth=0)


def history(
    axes: Axes, records: list[Record], metric: str, scale: float = 1, start: int = 1, **style: Any
) -> None:
    """Leaves out step 0 by default, whose values would flatten the rest."""
    steps, samples = [], []
    # By evaluation and not by step, as an epoch may be a step longer in one fold than in another.
    for rows in itertools.zip_longest(*(record.rows[start:] for record in records)):
        measured = [row for row in rows if row and metric in row]
        if measured:
            steps.append(float(np.mean([row["step"] for row in measured])))
            samples.append([scale * row[metric] for row in measured])
    band(axes, steps, samples, **style)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
