"""A table's column of cells, and what their text means."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from normjax.studies._errors import StudyError
from normjax.studies._limits import brief

_LIKE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_MARKED = re.compile(r"[-+−]?\d*+[.,]\d*+(?<!^.)([eE][-+]?\d+)?")
# With a currency, a percent sign or separators, too.
_LIKE_A_NUMBER = re.compile(r"[-+−($€£¥\s]*+[.,]?\d[\d.,'’_\s]*+([eE][-+]?\d+)?[-%)$€£¥\s]*+")
_NOTHING = {"", "nan", "n/a", "#n/a", "null", "<na>"}
_NO_NUMBER = _NOTHING | {"na", "none", "?", "-", "–", "—", "."}  # Each could name a category.


class Cell(NamedTuple):
    """One cell, for a message."""

    line: int
    column: str
    text: str

    def __str__(self) -> str:
        return f"line {self.line}, column {brief(self.column)}"


@dataclasses.dataclass(frozen=True)
class Cells:
    """A column. A Python string for each cell would take 50 bytes or more, so cells share texts."""

    name: str
    texts: np.ndarray
    """NumPy strings. Each is some cell's, and one may occur several times."""
    text_of_row: np.ndarray
    """Indices into `texts`."""
    lines: np.ndarray
    """Each row's line in the file."""

    def __len__(self) -> int:
        return len(self.lines)

    def map(self, function: Callable[[str], object], dtype: DTypeLike) -> np.ndarray:
        """The function's value for each row."""
        results = np.fromiter(map(function, self.texts), dtype, len(self.texts))
        return results[self.text_of_row]

    def where(self, test: Callable[[str], object]) -> np.ndarray:
        return self.map(lambda text: bool(test(text)), bool)

    def at(self, row: int | np.integer) -> Cell:
        return Cell(int(self.lines[row]), self.name, self.texts[self.text_of_row[row]])

    def first(self, test: Callable[[str], object]) -> Cell | None:
        for index, text in enumerate(self.texts):
            if test(text):
                return self.at(np.argmax(self.text_of_row == index))
        return None

    def count_distinct(self, rows: np.ndarray) -> int:
        """Among the rows of a mask. Their hashes stand for them, as numbers sort far faster."""
        used = np.zeros(len(self.texts), bool)
        used[self.text_of_row[rows]] = True
        hashes = np.sort(np.fromiter(map(hash, self.texts), np.int64, len(self.texts))[used])
        return int(np.count_nonzero(np.diff(hashes))) + 1 if hashes.size else 0

    def take(self, rows: np.ndarray | slice, lines: np.ndarray) -> Self:
        """Only these rows. `lines` are theirs, which all the columns share."""
        text_of_row = self.text_of_row[rows]
        used = np.zeros(len(self.texts), bool)
        used[text_of_row] = True
        renumbered = (np.cumsum(used) - 1).astype(text_of_row.dtype)
        return type(self)(self.name, self.texts[used], renumbered[text_of_row], lines)


def is_empty(text: str) -> bool:
    return text.casefold() in _NOTHING


def lacks_number(text: str) -> bool:
    return text.casefold() in _NO_NUMBER


def mostly_numbers(cells: Cells) -> bool:
    """Whether the column is meant as numbers, so that a cell that is none is a slip."""

    def vote(text: str) -> int:
        if _LIKE_A_NUMBER.fullmatch(text):
            return 1
        return 0 if lacks_number(text) else -1

    return bool(cells.map(vote, np.int8).sum() > 0)


def name_key(name: str) -> str:
    """What two spellings of one name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def decimal_mark(columns: Iterable[Cells], delimiter: str) -> str:
    def tells_the_mark(text: str) -> bool:
        return bool(_MARKED.fullmatch(text)) and not _LIKE_THOUSANDS.fullmatch(text)

    doubtful = None
    for cells in columns:
        telling = cells.first(tells_the_mark)
        if telling is not None:
            return "," if "," in telling.text else "."
        doubtful = doubtful or cells.first(_MARKED.fullmatch)
    if doubtful is None or (delimiter == "," and "." in doubtful.text):
        return "."
    raise StudyError(
        f"{doubtful}: {doubtful.text!r} may have a decimal mark or a thousands separator. Set "
        'data.decimal to "." or ",", or save the file without thousands separators.'
    )


def parse(text: str, decimal: str) -> float:
    """The number, or NaN. The other mark is refused, as it may separate thousands."""
    other_mark = "," if decimal == "." else "."
    if "_" in text or other_mark in text:
        return math.nan
    try:
        return float(text.replace(decimal, ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan


def read_numbers(cells: Cells, decimal: str, fix: str) -> np.ndarray:
    """Each row's number, or NaN if it says that it has none."""

    def number(text: str) -> float:
        value = parse(text, decimal)
        if math.isfinite(value):
            return value
        if lacks_number(text):
            return math.nan
        raise StudyError(
            f"{cells.first(text.__eq__)}: {brief(text)} is not a plain finite number with "
            f"{decimal!r} as its decimal mark. Mend the cell, or {fix}."
        )

    return cells.map(number, np.float64)
