"""What a table's column is: numbers, categories, labels, groups, or nothing to learn from."""

import math
import re

import numpy as np

from normjax.studies._data.cells import (
    Cells,
    is_empty,
    lacks_number,
    mostly_numbers,
    name_key,
    parse,
    read_numbers,
)
from normjax.studies._data.dataset import Column
from normjax.studies._errors import StudyError
from normjax.studies._limits import brief

_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|index|idx|key|no|nr)\.?$|^id[\W_]|^#$)|[a-z]I[dD]$")
_PANDAS_INDEX = re.compile(r"unnamed: \d+(\.\d+)?", re.IGNORECASE)
_WHOLE = re.compile(r"(\d++)(?:[.,]0+)?")
_BOOLEANS = ("true", "false", "yes", "no")
_FEW = 8  # So few distinct texts are categories, if any repeats.


def why_left_out(cells: Cells, is_number: bool, alone: bool) -> str | None:
    """`alone` says whether it is the only column besides the label."""
    if _PANDAS_INDEX.fullmatch(cells.name):
        return "it is pandas' index"
    if not is_number:
        filled = ~cells.where(is_empty)
        count, distinct = filled.sum(), cells.count_distinct(filled)
        if 2 * distinct > count and (distinct > _FEW or distinct == count > 2):
            return f"{distinct} distinct texts in {count} cells are identifiers or remarks"
        return None

    if 10 * len(cells.texts) < 9 * len(cells):
        return None  # Too many repeat.
    if cells.first(lambda text: not (is_empty(text) or _WHOLE.fullmatch(text))):
        return None
    if 10 * cells.count_distinct(~cells.where(is_empty)) < 9 * len(cells):
        return None
    if _ID_NAME.search(cells.name):
        return "its name and its distinct whole numbers are those of identifiers"
    if len(cells) > _FEW and not alone and _counts_the_rows(cells):
        return "it counts the rows"
    return None


def _counts_the_rows(cells: Cells) -> bool:
    start = 0 if cells.at(0).text.startswith("0") else 1
    for count, index in enumerate(cells.text_of_row, start):
        whole = _WHOLE.fullmatch(cells.texts[index])
        if whole is None or whole[1] != str(count):
            return False
    return True


def read_categories(cells: Cells, notices: list[str]) -> tuple[Column, np.ndarray]:
    """The column, and each row's index among its categories, or NaN if it is empty."""
    are_booleans = all(is_empty(text) or text.casefold() in _BOOLEANS for text in cells.texts)

    def category(text: str) -> str:
        return text.casefold() if are_booleans else " ".join(text.split())

    categories = sorted({category(text) for text in cells.texts if not is_empty(text)})
    twins = _nearly_the_same(categories)
    if twins:
        notices.append(
            f"Column {brief(cells.name)} has both {brief(twins[0])} and {brief(twins[1])}, which "
            "stay two categories. If they are one, spell it one way."
        )
    indices = {text: index for index, text in enumerate(categories)}
    values = cells.map(lambda text: indices.get(category(text), math.nan), np.float64)
    return Column(cells.name, tuple(categories)), values


def _nearly_the_same(texts: list[str]) -> tuple[str, str] | None:
    spellings: dict[str, str] = {}
    for text in texts:
        earlier = spellings.setdefault(name_key(text), text)
        if earlier != text:
            return earlier, text
    return None


def _are_quantities(labels: Cells, task: str | None) -> bool:
    """Whether the labels must all be numbers, so that any other is a slip and not a class."""
    if task in ("regression", "classification"):
        return task == "regression"
    return labels.count_distinct(np.ones(len(labels), bool)) > 2 * _FEW and mostly_numbers(labels)


def unlabelled_rows(labels: Cells, task: str | None) -> np.ndarray:
    if _are_quantities(labels, task):
        return labels.where(lacks_number)
    # "null" and "none" may well name a class, while "NULL" and "NA" are what programs write.
    return labels.where(
        lambda text: text == "NA" or (is_empty(text) and text not in ("null", "Null"))
    )


def read_labels(
    labels: Cells, task: str | None, decimal: str, notices: list[str]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Numbers, if all of them are. Otherwise indices into the names of classes, and those."""
    all_numbers = all(math.isfinite(parse(text, decimal)) for text in labels.texts)
    if all_numbers or _are_quantities(labels, task):
        fix = 'set data.task = "classification" if the labels are classes'
        return read_numbers(labels, decimal, fix), ()

    names = list(dict.fromkeys(labels.texts))
    twins = _nearly_the_same(names)
    if twins:
        earlier, later = (labels.first(text.__eq__) for text in twins)
        assert earlier is not None and later is not None
        raise StudyError(
            f"{later}: {brief(later.text)} and {brief(earlier.text)} on line {earlier.line} are "
            "nearly the same label. Spell one class one way, or give two classes more distinct "
            "names."
        )
    for name in names:
        if lacks_number(name):
            notices.append(
                f"The label {brief(name)} is taken as a class. If it means that a row has no "
                "label, empty those cells."
            )
    names.sort()
    indices = {name: index for index, name in enumerate(names)}
    return labels.map(indices.__getitem__, np.int32), tuple(names)


def read_groups(cells: Cells) -> np.ndarray:
    """A number for each row's group. Spellings that differ in case or spacing are one group."""
    empty = cells.first(is_empty)
    if empty is not None:
        raise StudyError(
            f"{empty}: the row has no group, got {empty.text!r}. Fill it in, or drop the row."
        )
    numbers: dict[str, int] = {}

    def number(text: str) -> int:
        whole = _WHOLE.fullmatch(text)  # 7 and 7.0 are one group too.
        return numbers.setdefault(whole[1] if whole else name_key(text), len(numbers))

    return cells.map(number, np.int32)
