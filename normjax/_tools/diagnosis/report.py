"""What `diagnose` returns: a table, advice and a figure."""

import dataclasses
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Cause = Literal["never-updated", "lagging", "shared", "shifted", "not-finite"]

_BLUNT_LIMIT = 0.6
_FIXES: dict[Cause, str] = {
    "never-updated": (
        "Keep the state that a training call updates. In NNX, pass the model through nnx.jit and "
        "nnx.grad, after train(). In Linen, carry batch_stats from each step to the next. To mend "
        "this model without training it again, recalibrate."
    ),
    "lagging": "Recalibrate. In training, lower the momentum or use BatchNorm(debias=True).",
    "shared": (
        "Give each use a layer of its own, or use a norm with no moving statistics. "
        "Recalibrating cannot mend this."
    ),
    "shifted": (
        "Check that these data are prepared as the training data were. If they differ on purpose, "
        "or the weights have changed faster than the statistics, recalibrate."
    ),
    "not-finite": (
        "Look for NaN or inf in the data and in the weights before this layer. Once they are "
        "finite, recalibrate replaces moving statistics that are not."
    ),
}


class LayerDiagnosis(NamedTuple):
    """One row of a `Diagnosis`. docs/diagnose.md describes the fields."""

    path: str
    index: int | None  # type: ignore[assignment]
    kind: str
    frozen: bool
    channels: int
    dead_channels: int
    epsilon_dominates: float
    digits_lost: float
    mean: np.ndarray
    var: np.ndarray
    moving_mean: np.ndarray | None = None
    moving_var: np.ndarray | None = None
    distance: float | None = None
    limit: float | None = None
    cause: Cause | None = None
    evidence: str = ""

    @property
    def name(self) -> str:
        return (self.path or "(root)") + ("" if self.index is None else f"[{self.index}]")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """What `diagnose` found. Printing it gives a table, and the fix for each cause.

    Attributes:
        layers: a row for each norm layer, in the order of the calls.

    >>> import jax.numpy as jnp, normjax.nnx
    >>> from flax import nnx
    >>> model = nnx.Sequential(nnx.BatchNorm(1, rngs=nnx.Rngs(0)))
    >>> report = normjax.nnx.diagnose(model, [jnp.array([[1.0], [5.0]])], show=False)
    >>> report.ok, report.problems, report.layers[0].mean
    (False, {'layers.0': 'never-updated'}, array([3.]))
    """

    layers: tuple[LayerDiagnosis, ...]

    @property
    def problems(self) -> dict[str, Cause]:
        """The cause for each layer at fault, by its dotted path, in the order of the calls."""
        problems: dict[str, Cause] = {}
        for layer in self.layers:
            if layer.cause is not None:
                problems.setdefault(layer.path, layer.cause)
        return problems

    @property
    def ok(self) -> bool:
        """Whether no layer is at fault."""
        return not self.problems

    def __repr__(self) -> str:
        return f"<Diagnosis of {len(self.layers)} layers, with problems {self.problems}>"

    def __str__(self) -> str:
        rows = [("layer", "kind", "distance", "cause", "dead", "eps > var", "digits lost")]
        rows += map(_cells, self.layers)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        at_fault = [layer for layer in self.layers if layer.cause is not None]
        lines += [
            "",
            f"First at fault: {at_fault[0].name}" if at_fault else "No layer is at fault.",
        ]
        for cause in dict.fromkeys(layer.cause for layer in at_fault):
            first, *others = (layer for layer in at_fault if layer.cause == cause)
            also = f" (and {len(others)} more)" if others else ""
            assert cause is not None
            text = f"{cause}, in {first.name}{also}: {first.evidence}. {_FIXES[cause]}"
            lines += textwrap.wrap(text, 100, subsequent_indent="  ")
        if any(not (layer.limit or 0) <= _BLUNT_LIMIT for layer in self.layers):
            lines.append("Some layers saw too few values to show a small fault. Pass more batches.")
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """Each layer's distance, and the channels of the first at fault, or else the farthest.

        It needs matplotlib, and returns a pyplot figure to show or save.
        """
        try:
            from matplotlib import pyplot
        except ImportError as error:
            raise ImportError("Diagnosis.plot needs matplotlib: pip install matplotlib") from error
        layers = [layer for layer in self.layers if layer.moving_mean is not None]
        size = (12, max(3.6, 1 + 0.22 * len(layers or self.layers)))
        if not layers:
            figure, axes = pyplot.subplots(figsize=size, layout="constrained")
            _bars(axes, self.layers, [layer.digits_lost for layer in self.layers])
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


def _cells(layer: LayerDiagnosis) -> tuple[str, str, str, str, str, str, str]:
    measured = layer.distance is not None and np.isfinite(layer.distance)
    return (
        layer.name,
        layer.kind + " (frozen)" * layer.frozen,
        f"{layer.distance:.2f}" if measured else "-",
        layer.cause or "-",
        f"{layer.dead_channels}/{layer.channels}",
        f"{layer.epsilon_dominates:.0%}",
        f"{layer.digits_lost:.1f}",
    )


def _bars(axes: "Axes", layers: Sequence[LayerDiagnosis], values: list[float]) -> None:
    colors = ["C3" if layer.cause else "C0" for layer in layers]
    bars = axes.barh(range(len(layers)), values, color=colors)
    axes.bar_label(bars, [layer.cause or "" for layer in layers], padding=3)
    axes.set_yticks(range(len(layers)), [layer.name for layer in layers], parse_math=False)
    axes.invert_yaxis()
    axes.margins(x=0.35)


def _channels(axes: "Axes", name: str, seen: np.ndarray, moving: np.ndarray) -> None:
    axes.scatter(seen, moving, s=12)
    center = float(np.median(seen))
    axes.axline((center, center), slope=1, color="gray", linewidth=1)
    axes.set(xlabel=f"{name} seen", ylabel=f"moving {name}")
