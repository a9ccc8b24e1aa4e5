"""Finding a column that gives the label by itself, as one computed from the label does.

The test is the simplest model that has no shape of its own: predict each training example's label
from the example nearest to it in that one column. It needs only a sort, so wide tables are quick.
"""

import numpy as np

from normjax.studies._data.dataset import Source
from normjax.studies._limits import brief

_MOST_EXAMPLES = 4000
_ERROR_LEFT = 0.02  # at most, as a share of the error in predicting from any other example
_FEWEST_ERRORS = 10  # by chance, or else a column may well be right by luck


def leak_notices(source: Source, training: np.ndarray, has_classes: bool) -> list[str]:
    """`training` has the indices of the training examples, in a random order."""
    inputs, labels = source.examples
    if inputs.ndim != 2 or labels.size != len(labels):
        return []
    rows = training
    if source.groups is not None:
        # One row of each group: a column that tells the groups apart leaks nothing across them.
        _, first_of_each_group = np.unique(source.groups[rows], return_index=True)
        rows = rows[np.sort(first_of_each_group)]
    rows = rows[:_MOST_EXAMPLES]
    labels = labels[rows].ravel()

    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    errors_by_chance = len(rows) - np.square(counts).sum() / len(rows)
    if errors_by_chance < _FEWEST_ERRORS or (has_classes and errors_by_chance < 8 * len(counts)):
        return []
    # Quantities are compared by rank, so that a few large ones do not decide.
    ranks = (np.cumsum(counts) - counts / 2)[classes]

    notices = []
    for index in range(inputs.shape[1]):
        nearest = _nearest_other(inputs[rows, index])
        if has_classes:
            # Where two classes meet on a number line, the nearest example may be across the border.
            borders = len(counts) - 1
            error_left = (np.sum(classes[nearest] != classes) - 2 * borders) / errors_by_chance
        else:
            error_left = np.mean(np.square(ranks[nearest] - ranks)) / (2 * ranks.var())
        if error_left <= _ERROR_LEFT:
            name = brief(source.columns[index].name) if source.columns else f"x[:, {index}]"
            fix = "list it in data.ignore" if source.columns else "remove it"
            notices.append(
                f"Column {name} is a possible leak: alone, it gives the label of nearly every "
                f"training example. If it will not be known when the model is used, {fix}."
            )
    return notices


def _nearest_other(values: np.ndarray) -> np.ndarray:
    """For each value, the index of the nearest other one. Empty cells are nearest to each other."""
    order = np.argsort(values, kind="stable")  # NaN comes last.
    ordered = values[order]
    with np.errstate(over="ignore"):
        gaps = np.nan_to_num(np.diff(ordered), nan=np.finfo(values.dtype).max)
    gaps[np.isnan(ordered[:-1])] = 0
    gap_before, gap_after = np.append(np.inf, gaps), np.append(gaps, np.inf)
    steps = np.where(gap_before <= gap_after, -1, 1)
    nearest = np.empty_like(order)
    nearest[order] = order[np.arange(len(order)) + steps]
    return nearest
