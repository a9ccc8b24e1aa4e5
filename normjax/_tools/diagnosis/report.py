"""What `diagnose` returns."""

import dataclasses
import math
import textwrap
from typing import TYPE_CHECKING

from normjax._tools.diagnosis import text
from normjax._tools.diagnosis.rows import Cause, LayerDiagnosis

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """What `diagnose` found. Printing it gives a table, and the fix for each cause.

    Attributes:
        layers: a row for each norm, in the order of the calls.
        score, score_recalibrated: what `score=` gave for the model, and for a recalibrated copy.
            Without `score=` they are None.
        training: the paths of the layers that were in training mode.
        mendable: whether a fault lies in statistics that `recalibrate` would replace.
        remarks: sentences on what could not be checked, and why.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.BatchNorm(1, rngs=nnx.Rngs(0)))
        >>> report = normjax.nnx.diagnose(model, [jnp.array([[1.0], [5.0]])], show=False)
        >>> report.ok, report.problems, report.layers[0].mean
        (False, {'layers.0': 'never-updated'}, array([3.]))
    """

    layers: tuple[LayerDiagnosis, ...]
    # A report that was pickled without one of these finds its default on the class.
    _: dataclasses.KW_ONLY
    score: float | None = None
    score_recalibrated: float | None = None
    training: tuple[str, ...] = ()
    mendable: bool = False
    remarks: tuple[str, ...] = ()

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
        """Whether some norm was checked, and none is at fault."""
        return bool(self.layers) and not self.problems

    @property
    def recalibration_helps(self) -> bool | None:
        """Whether the recalibrated copy scored higher, or None if that was not tried."""
        if self.score is None or self.score_recalibrated is None:
            return None
        if math.isnan(self.score):
            return math.isfinite(self.score_recalibrated)
        return self.score_recalibrated > self.score

    def __repr__(self) -> str:
        return f"<Diagnosis of {len(self.layers)} layers, with problems {self.problems}>"

    def __str__(self) -> str:
        paragraphs = [text.of_training(self.training)] if self.training else []
        paragraphs += [self._headline(), *text.of_causes(self.layers), *self._advice()]
        paragraphs += [*self.remarks, *text.of_weak_spots(self.layers)]
        if self.ok:
            paragraphs.append(text.BLIND_SPOTS)
        lines = [*text.table(self.layers), ""] if self.layers else []
        for each in paragraphs:
            lines += textwrap.wrap(each, 100, subsequent_indent="  ", break_on_hyphens=False)
        return "\n".join(lines)

    def plot(self) -> "Figure":
        """Draws each layer's distance, and the channels of the first at fault, or the farthest.

        It needs matplotlib, and returns a pyplot figure to show or save.
        """
        try:
            from normjax._tools.diagnosis.figure import draw
        except ImportError as error:
            raise ImportError("Diagnosis.plot needs matplotlib: pip install matplotlib") from error
        return draw(self.layers)

    def _headline(self) -> str:
        if not self.layers:
            return "No norm was met, so nothing was checked."
        for layer in self.layers:
            if layer.cause is not None:
                return f"First at fault: {layer.name}"
        return (
            "Apart from that, no layer is at fault." if self.training else "No layer is at fault."
        )

    def _advice(self) -> list[str]:
        if self.score is None or self.score_recalibrated is None:
            return [text.UNTESTED_RECALIBRATION] if self.mendable else []
        scores, helps = (self.score, self.score_recalibrated), bool(self.recalibration_helps)
        return [text.of_recalibration(*scores, helps=helps, mendable=self.mendable)]
