"""Joins what was found at each norm into a `Diagnosis`."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, SupportsFloat

import jax
import numpy as np

from normjax._monitor.rows import Row
from normjax._ops.arguments import warn
from normjax._tools.diagnosis import causes, distances, overflows, text
from normjax._tools.diagnosis.observing import PreparedModel, Received, Run, Tree, by_layer, run_all
from normjax._tools.diagnosis.positions import Member
from normjax._tools.diagnosis.report import Diagnosis
from normjax._tools.diagnosis.rows import LayerDiagnosis, row_without_statistics

_FEWEST_EXAMPLES = 4
_MOST_BETWEEN_BATCHES = 0.35  # of a variance. Shuffled batches of 4 have 0.25
_BY_COMPARISON = ("lagging", "shifted", "shared")


@dataclasses.dataclass(frozen=True)
class Scoring:
    """How to try recalibration.

    Attributes:
        score: The user's function.
        as_it_is: Gives its argument for the model as it is.
        recalibrated: Gives its argument for a copy that was recalibrated on some batches.
    """

    score: Callable[[Any], SupportsFloat]
    as_it_is: Callable[[], Any]
    recalibrated: Callable[[Iterable[Tree]], Any]

    def __post_init__(self) -> None:
        if not callable(self.score):
            raise TypeError(
                f"score must be a function that evaluates the model and returns a number, such as "
                f"its accuracy, but got {self.score!r}."
            )

    def number(self, model: object) -> float:
        found = self.score(model)
        values = np.asarray(found)
        if values.shape != () or not hasattr(found, "__float__"):
            raise TypeError(
                f"score must return one number, higher for a better model, but returned {found!r}."
            )
        return float(found)


def diagnose(
    subject: PreparedModel,
    batches: Iterable[Tree],
    trial: Scoring | None,
    *,
    training: Sequence[str] = (),
    show: bool,
) -> Diagnosis:
    """`training` names the layers other than batch norms that were set to train."""
    if trial is not None:
        # Recalibration reads them again, and a loader may fill the same buffer each time.
        batches = [jax.tree.map(_kept, batch) for batch in batches]
    with np.errstate(all="ignore"):
        report = _judged(run_all(subject, batches), subject, training)
    if not report.layers:
        warn("diagnose met no norm layer, so it has checked nothing.", UserWarning)
    if trial is not None:
        with warnings.catch_warnings(action="ignore"):  # the report says all that they would
            recalibrated = trial.recalibrated(batches)
        before, after = trial.number(trial.as_it_is()), trial.number(recalibrated)
        report = dataclasses.replace(report, score=before, score_recalibrated=after)
    if show:
        print(report)
    return report


def _kept(part: object) -> object:
    return part.copy() if isinstance(part, np.ndarray) else part


def _judged(runs: list[Run], subject: PreparedModel, training: Sequence[str]) -> Diagnosis:
    evaluated = by_layer(run.calls for run in runs)
    by_batch = by_layer(run.calls_by_batch for run in runs)
    uneven = any(map(_sees_uneven_batches, by_batch.values()))
    layers, uneven = _layers(evaluated, by_batch, uneven)
    batch_norms = [key for key, received in evaluated.items() if received.follows_batches]
    mendable = any(layers[key].cause not in (None, "shared") for key in batch_norms)

    rows: dict[Hashable, LayerDiagnosis] = {}
    for run in runs:
        for key, event in overflows.in_order(run):
            if key in layers:
                rows[key] = layers[key]
            elif isinstance(event, Row):
                kind = "hand-written" if event.site.hand_written else "function"
                rows[key] = row_without_statistics(*overflows.member_of(event), kind)
    _add_overflows(rows, runs)

    in_training = [layers[key].path for key in batch_norms if evaluated[key].site.training]
    seen = {received.member for received in evaluated.values()}
    return Diagnosis(
        tuple(rows.values()),
        training=tuple(dict.fromkeys([*in_training, *training])),
        remarks=tuple(_remarks(runs, subject.positions.unseen(seen), uneven)),
        mendable=mendable,
    )


def _sees_uneven_batches(received: Received) -> bool:
    """Whether a batch's statistics are a poor guide to those of all the data."""
    if not received.follows_batches:
        return False
    if received.site.examples < _FEWEST_EXAMPLES:
        return True
    seen = distances.pooled(received.uses[0])
    varying = seen.between[seen.var > 0]
    return bool(varying.size and varying.mean() > _MOST_BETWEEN_BATCHES)


def _layers(
    evaluated: Mapping[Hashable, Received], by_batch: Mapping[Hashable, Received], uneven: bool
) -> tuple[dict[Hashable, LayerDiagnosis], bool]:
    """Each layer's row, and whether the batches proved uneven.

    As in evaluation, a layer's input is right only if no layer before it is at fault. As in
    training it is right whatever their statistics hold, but only if the batches are fair samples.
    """
    layers = {}
    is_spoiled = False
    for key, received in evaluated.items():
        if not is_spoiled and uneven:
            row = causes.examine(received)
        else:
            row = causes.examine(by_batch.get(key, received))
        if row.cause in _BY_COMPARISON and not is_spoiled and not uneven:
            in_evaluation = causes.examine(received)
            if in_evaluation.cause is None:
                uneven = (row.distance or 0) > 2 * (in_evaluation.distance or 0)
                row = in_evaluation
        elif is_spoiled and uneven:
            row = row._replace(distance=None, limit=None)
            if row.cause in _BY_COMPARISON:
                row = row._replace(cause=None, evidence="")
        is_spoiled |= row.cause is not None
        layers[key] = row
    return layers, uneven


def _add_overflows(rows: dict[Hashable, LayerDiagnosis], runs: list[Run]) -> None:
    blames = {blame.key: blame for run in reversed(runs) for blame in overflows.blames(run)}
    for key, cause, evidence in blames.values():
        if isinstance(key, Member):
            rows.setdefault(key, row_without_statistics(*key, "-"))
        row = rows[key]
        if row.cause is not None:
            evidence += f". Also, {row.evidence}"
        rows[key] = row._replace(cause=cause, evidence=evidence)


def _remarks(runs: list[Run], unseen: list[Member], uneven: bool) -> list[str]:
    remarks = []
    if uneven:
        remarks.append(text.UNEVEN_BATCHES)
    if unseen:
        remarks.append(text.of_unseen([each.name for each in unseen]))
    unread = dict.fromkeys(line for run in runs for line in run.unread)
    if unread:
        remarks.append(f"Not checked: the norms in the calls at {', '.join(unread)}.")
    if runs[0].in_output is None:
        remarks.append(text.NO_RESULT)
    if any(run.in_output == ["-inf"] for run in runs):
        remarks.append("The model's output holds -inf. Unless you mask it so, it has overflowed.")
    return remarks
