"""Whether labels are classes or quantities, and numbering the classes."""

import numpy as np

from normjax.studies._data.dataset import Examples, Source
from normjax.studies._errors import StudyError
from normjax.studies._limits import brief

_USUAL_CLASSES = 10  # at most
_MANY_CLASSES = 50
_CHOICE = 'Set data.task to "regression" or "classification" to settle it.'


def choose_task(source: Source, given: str | None, notices: list[str]) -> str:
    labels = source.examples.labels
    values, counts = np.unique(labels, return_counts=True)
    are_numbers = labels.dtype.kind in "biuf" and not source.label_names
    if given == "regression":
        if not are_numbers:
            got = brief(str(values[0]))
            raise StudyError(f'data.task = "regression" needs numbers, got {got}.')
        if len(values) == 1:
            raise StudyError(f"Every label is {values[0]}, so there is nothing to predict.")
    if given in ("regression", "classification"):
        return given

    if are_numbers and len(values) > 1 and not _are_whole(values):
        notices.append(f"The labels have fractions, so the task is regression. {_CHOICE}")
        return "regression"
    if len(values) <= _USUAL_CLASSES:
        return "classification"

    if given != "inferred":
        found = f"The labels would be {len(values)} classes in {len(labels)} examples."
        mostly_single = 2 * len(values) > len(labels)
        if are_numbers and (mostly_single or _look_like_quantities(values, counts)):
            raise StudyError(f"{found} They look like quantities, such as prices. {_CHOICE}")
        if mostly_single:
            raise StudyError(
                f"{found} Most would have one example. Check the label. If they are classes, set "
                'data.task = "classification".'
            )
    if are_numbers:
        notices.append(
            f"The labels are whole numbers from {values[0]:g} to {values[-1]:g}, and are taken as "
            f"{len(values)} classes, not as quantities. {_CHOICE}"
        )
    return "classification"


def _look_like_quantities(values: np.ndarray, counts: np.ndarray) -> bool:
    """Classes are few, are numbered without gaps, and recur. Whether two of those three fail."""
    are_many = len(values) > _MANY_CLASSES
    have_gaps = float(values[-1]) - float(values[0]) >= len(values)
    often_occur_once = np.mean(counts == 1) > 0.25
    return sum(map(bool, (are_many, have_gaps, often_occur_once))) >= 2


def _are_whole(values: np.ndarray) -> bool:
    if values.dtype.kind != "f":
        return values.dtype.kind in "biu"
    return bool((values % 1 == 0).all() and float(np.abs(values).max()) < 2**63)


def number_classes(source: Source, characters: bool) -> tuple[Examples, tuple[str, ...]]:
    """Replaces each label by its index among the classes, and names those."""
    inputs, labels = source.examples
    if characters:
        # A transformer's inputs are characters too, and share the labels' numbering.
        classes = np.union1d(inputs, labels)
        inputs = np.searchsorted(classes, inputs).astype(np.int32)
        names = tuple(map(chr, classes))
    else:
        classes = np.unique(labels)
        if source.label_names:
            names = source.label_names
        elif _are_whole(classes):
            names = tuple(str(int(value)) for value in classes)
        else:
            names = tuple(map(str, classes))
    if len(classes) < 2:
        raise StudyError(f"The data needs two or more classes, got only {brief(list(names))}.")
    return Examples(inputs, np.searchsorted(classes, labels).astype(np.int32)), names
