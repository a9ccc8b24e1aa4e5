"""The figure of a `Diagnosis`."""

from collections.abc import Sequence

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from normjax._tools.diagnosis.rows import LayerDiagnosis


def draw(rows: Sequence[LayerDiagnosis]) -> Figure:
    layers = [row for row in rows if row.moving_mean is not None]
    size = (12, max(3.6, 1 + 0.22 * len(layers or rows)))
    if not layers:
        figure, axes = pyplot.subplots(figsize=size, layout="constrained")
        _bars(axes, rows, np.nan_to_num([layer.digits_lost for layer in rows]).tolist())
        axes.set_xlabel("digits that a one-pass variance would lose")
        return figure
    figure, (left, middle, right) = pyplot.subplots(1, 3, figsize=size, layout="constrained")
    distances = np.nan_to_num([layer.distance or 0.0 for layer in layers])
    _bars(left, layers, distances.tolist())
    limits = [layer.limit or np.nan for layer in layers]
    left.plot(limits, range(len(layers)), "k|", markersize=12, label="limit")
    left.set_xlabel("distance, in standard deviations")
    left.legend(loc="lower right")
    shown = next((layer for layer in layers if layer.cause), layers[distances.argmax()])
    assert shown.moving_mean is not None and shown.moving_var is not None
    _channels(middle, "mean", shown.mean.real, shown.moving_mean.real)
    _channels(right, "standard deviation", np.sqrt(shown.var), np.abs(shown.moving_var) ** 0.5)
    for axes in (middle, right):
        axes.set_title(f"channels of {shown.name}", parse_math=False)
    return figure


def _bars(axes: Axes, layers: Sequence[LayerDiagnosis], values: list[float]) -> None:
    colors = ["C3" if layer.cause else "C0" for layer in layers]
    bars = axes.barh(range(len(layers)), values, color=colors)
    axes.bar_label(bars, [layer.cause or "" for layer in layers], padding=3)
    axes.set_yticks(range(len(layers)), [layer.name for layer in layers], parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.35)


def _channels(axes: Axes, name: str, seen: np.ndarray, moving: np.ndarray) -> None:
    axes.scatter(seen, moving, s=12)
    center = float(np.median(seen))
    axes.axline((center, center), slope=1, color="gray", linewidth=1)
    axes.set(xlabel=f"{name} seen", ylabel=f"moving {name}")
