"""The table and the sentences of a printed `Diagnosis`."""

import math
from collections.abc import Sequence

from normjax._tools.diagnosis.rows import Cause, LayerDiagnosis
from normjax._tools.view.paths import listing

_BLUNT_LIMIT = 0.6
_MOST_DIGITS_LOST = 5  # of float32's 7

# Recalibration is not among these, since it can do harm: see `of_recalibration`.
_FIXES: dict[Cause, str] = {
    "never-updated": (
        "Keep the state that a training call updates. In NNX, pass the model through nnx.jit and "
        "nnx.grad, after train(). In Linen, carry batch_stats from each step to the next."
    ),
    "lagging": "In training, lower the momentum or use BatchNorm(debias=True).",
    "shared": (
        "Give each use a layer of its own, or use a norm with no moving statistics. "
        "Recalibrating cannot mend this."
    ),
    "shifted": (
        "Check that these data are prepared as the training data were, and that the statistics "
        "were loaded rightly."
    ),
    "not-finite": (
        "Look for NaN, inf or very large values in the data, and in the weights up to this point. "
        "normjax.monitor shows how the values grow from norm to norm."
    ),
    "lost-digits": "Subtract the mean before squaring, as normjax's layers and normjax.rewrite do.",
}

UNTESTED_RECALIBRATION = (
    "Recalibrate only after a trial, as this advice is untested: score= tries it on a copy. It "
    "often mends such statistics, but does harm if the weights were trained to fit the stored "
    "ones, as after fine-tuning with them frozen, or after training on padding with no mask."
)
UNEVEN_BATCHES = (
    "These batches are too small or too unlike one another to stand for the data, as sorted ones "
    "are. So the layers were judged as in evaluation, and their distances only up to the first "
    "fault. To judge the rest, and before you recalibrate, shuffle the data into batches of 16 or "
    "more."
)
NO_RESULT = (
    "The call returned no array, so the norms' outputs and hand-written norms were not checked. "
    "Return the model's result."
)
BLIND_SPOTS = (
    "diagnose cannot see what happened in training: batches of two, or of one class, from which "
    "the model learned to lean on the batch's statistics; or data that leaked between the examples "
    "of a batch. Nor does it see a fault in a few of many channels, in the gradients, in other "
    "data than these, or in the moving statistics of a hand-written batch norm."
)


def table(layers: Sequence[LayerDiagnosis]) -> list[str]:
    rows = [("layer", "kind", "distance", "cause", "dead", "eps > var", "digits lost")]
    rows += map(_cells, layers)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cells(layer: LayerDiagnosis) -> tuple[str, str, str, str, str, str, str]:
    def number(value: float | None, form: str) -> str:
        return "-" if value is None or math.isnan(value) else format(value, form)

    return (
        layer.name,
        layer.kind + (" (frozen)" if layer.frozen else ""),
        number(layer.distance, ".2f"),
        layer.cause or "-",
        f"{layer.dead_channels}/{layer.channels}" if layer.channels else "-",
        number(layer.epsilon_dominates, ".0%"),
        number(layer.digits_lost, ".1f"),
    )


def of_causes(layers: Sequence[LayerDiagnosis]) -> list[str]:
    """For each cause, where it was first seen and how to prevent it."""
    paragraphs = []
    for cause in dict.fromkeys(layer.cause for layer in layers if layer.cause is not None):
        first, *others = (layer for layer in layers if layer.cause == cause)
        also = f" (and {len(others)} more)" if others else ""
        paragraphs.append(f"{cause}, in {first.name}{also}: {first.evidence}. {_FIXES[cause]}")
    return paragraphs


def of_training(paths: Sequence[str]) -> str:
    names = listing([path or "(root)" for path in paths], most=3)
    return (
        f"The model is in training mode, at {names}. If you evaluate it so, its results depend on "
        "the batch or on chance, and a sorted loader can ruin them. First call eval() in NNX, or "
        "pass the arguments of inference in Linen. diagnose judged its norms as in evaluation."
    )


def of_recalibration(before: float, after: float, *, helps: bool, mendable: bool) -> str:
    change = f"the score from {before:.4g} to {after:.4g}"
    if helps and mendable:
        return f"Recalibrate: on a copy, with these batches, that took {change}."
    if helps:
        return f"Recalibrating a copy took {change}, though that mends no fault that was found."
    if not mendable:
        return f"Recalibrating a copy did not help: it took {change}."
    advice = f"Do not recalibrate on these batches: on a copy, that took {change}."
    if after < before:
        advice += (
            " The weights may have been trained to fit the stored statistics, as when those are "
            "frozen, or when padding has no mask."
        )
    return advice


def of_unseen(names: Sequence[str]) -> str:
    return f"Not checked, as these batches did not reach them: {listing(names)}."


def of_weak_spots(layers: Sequence[LayerDiagnosis]) -> list[str]:
    """What the table shows that is no fault, but that its reader should not miss."""
    paragraphs = []
    if any(not (layer.limit or 0) <= _BLUNT_LIMIT for layer in layers):
        paragraphs.append(
            "Some layers saw too few values to show a small fault. Pass more batches."
        )
    far = [layer.name for layer in layers if layer.digits_lost > _MOST_DIGITS_LOST]
    if far:
        paragraphs.append(
            f"The inputs of {listing(far, most=3)} lie so far from 0 that Flax's default variance "
            "loses most of its digits. diagnose ran them as normjax's layers, which lose none."
        )
    return paragraphs
