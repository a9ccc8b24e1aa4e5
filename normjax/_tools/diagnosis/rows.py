"""What `diagnose` found at one norm."""

from typing import Literal, NamedTuple

import numpy as np

from normjax._tools.diagnosis.positions import Member

Cause = Literal["never-updated", "lagging", "shared", "shifted", "not-finite", "lost-digits"]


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
        return Member(self.path, self.index).name


def row_without_statistics(path: str, index: int | None, kind: str) -> LayerDiagnosis:
    """For what is no layer, and so has no known channels or epsilon."""
    return LayerDiagnosis(path, index, kind, False, 0, 0, np.nan, np.nan, np.empty(0), np.empty(0))
