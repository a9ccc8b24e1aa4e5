"""A CSV file as examples: which rows and columns are used, and for what."""

from pathlib import Path

import numpy as np

from normjax.studies import _limits as limits
from normjax.studies._config import CsvData
from normjax.studies._data import columns as kinds
from normjax.studies._data.cells import (
    Cells,
    decimal_mark,
    is_empty,
    mostly_numbers,
    name_key,
    read_numbers,
)
from normjax.studies._data.csv_file import read_columns
from normjax.studies._data.dataset import Column, Examples, Source
from normjax.studies._errors import StudyError, read_text
from normjax.studies._limits import brief

_TOTALS = ("total", "totals", "grand total", "sum")

Table = dict[str, Cells]  # by the `name_key` of each column's name


def read_table(data: CsvData) -> Source:
    """Every column is an input, but for the label, the group and those that are left out."""
    notices: list[str] = []
    content = read_text(Path(data.path), limits.TEXT_BYTES).encode()
    try:
        columns, delimiter = read_columns(content, data, notices)
        table = {name_key(cells.name): cells for cells in columns}
        del content, columns  # From here on, each column's memory is freed once it has been read.
        _check_names(table, data, notices)
        _drop_rows_that_are_no_examples(table, data, notices)
        return _as_source(table, data, delimiter, notices)
    except StudyError as error:
        raise StudyError(f"{data.path}: {error}") from None


def _check_names(table: Table, data: CsvData, notices: list[str]) -> None:
    named = {
        "label": [data.label],
        "group": [data.group] if data.group else [],
        "ignore": data.ignore,
        "keep": [] if data.keep == ("*",) else data.keep,
        "categories": data.categories,
    }
    for key, names in named.items():
        for name in names:
            if name_key(name) not in table:
                known = brief([cells.name for cells in table.values()])
                raise StudyError(f"data.{key} names {brief(name)}, but the columns are {known}.")
    if data.group and name_key(data.group) == name_key(data.label):
        raise StudyError("data.group names the label, so no test example's label would be learnt.")
    if not data.header and not data.names:
        first = table[name_key(data.label)].at(0)
        notices.append(
            f"The columns are numbered from 1 to {len(table)}. The label is column {data.label}, "
            f"which starts with {brief(first.text)}."
        )


def _drop_rows_that_are_no_examples(table: Table, data: CsvData, notices: list[str]) -> None:
    label = name_key(data.label)
    if data.keep != ("*",) and _ends_with_totals(table):
        notices.append(f"Left out line {table[label].lines[-1]}, which is a row of totals.")
        _keep_rows(table, slice(-1))

    unlabelled = kinds.unlabelled_rows(table[label], data.task)
    if unlabelled.all():
        raise StudyError(f"no row has a label in the column {brief(data.label)}.")
    if unlabelled.any():
        lines = table[label].lines[unlabelled]
        notices.append(
            f"Left out the rows with no label: {len(lines)} of {len(unlabelled)}, on the lines "
            f"{brief(lines[:20].tolist())}."
        )
        _keep_rows(table, ~unlabelled)


def _keep_rows(table: Table, rows: np.ndarray | slice) -> None:
    lines = next(iter(table.values())).lines[rows]
    for key in table:
        table[key] = table[key].take(rows, lines)


def _ends_with_totals(table: Table) -> bool:
    """Whether the last row, and no other, starts with a word such as "Total"."""

    def word(text: str) -> str:
        return name_key(text).rstrip(":")

    last_row = [cells.at(-1).text for cells in table.values()]
    start = word(next(filter(None, last_row), ""))
    rows = len(next(iter(table.values())))
    if start not in _TOTALS or rows == 1:
        return False
    rows_starting_so = 0
    empty_so_far = np.ones(rows, bool)
    for cells in table.values():
        if empty_so_far.any():
            rows_starting_so += np.sum(empty_so_far & cells.where(lambda t: word(t) == start))
            empty_so_far &= ~cells.where(bool)
    return rows_starting_so == 1


def _as_source(table: Table, data: CsvData, delimiter: str, notices: list[str]) -> Source:
    """Empties the table as it goes."""
    categories = set(map(name_key, data.categories))
    asked_for = categories | set(map(name_key, data.keep))
    labels = table.pop(name_key(data.label))
    groups = None
    if data.group:
        groups = kinds.read_groups(table[name_key(data.group)])
        if name_key(data.group) not in asked_for:
            del table[name_key(data.group)]
    for name in data.ignore:
        table.pop(name_key(name), None)

    numbers = [key for key in table if key not in categories and mostly_numbers(table[key])]
    decimal = data.decimal or _decimal_mark(table, numbers, labels, delimiter)
    kept = set(table) if data.keep == ("*",) else asked_for
    _drop_useless_columns(table, set(numbers), kept, notices)
    columns, inputs = _read_inputs(table, set(numbers), decimal, notices)
    values, names = kinds.read_labels(labels, data.task, decimal, notices)
    return Source(
        Examples(inputs, values), tuple(notices), label_names=names, groups=groups, columns=columns
    )


def _decimal_mark(table: Table, numbers: list[str], labels: Cells, delimiter: str) -> str:
    columns = [table[key] for key in numbers]
    if mostly_numbers(labels):
        columns.append(labels)
    return decimal_mark(columns, delimiter)


def _drop_useless_columns(
    table: Table, numbers: set[str], kept: set[str], notices: list[str]
) -> None:
    alone = len(table) == 1
    for key, cells in list(table.items()):
        if all(map(is_empty, cells.texts)):
            notices.append(f"Left out column {brief(cells.name)}: it is empty.")
            del table[key]
        elif key not in kept:
            reason = kinds.why_left_out(cells, key in numbers, alone)
            if reason:
                fix = "List it in data.keep to use it."
                notices.append(f"Left out column {brief(cells.name)}: {reason}. {fix}")
                del table[key]
    if not table:
        raise StudyError(" ".join(["no column is left to use as an input.", *notices]))


def _read_inputs(
    table: Table, numbers: set[str], decimal: str, notices: list[str]
) -> tuple[tuple[Column, ...], np.ndarray]:
    """The columns, and their values: NaN if empty, and for a category its index."""
    rows = len(next(iter(table.values())))
    # By columns, so that its memory is taken only as that of the texts is given back.
    inputs = np.empty((rows, len(table)), np.float64, order="F")
    columns = []
    for index, key in enumerate(list(table)):
        cells = table.pop(key)
        if key in numbers:
            column = Column(cells.name)
            fix = "list the column in data.categories or data.ignore"
            inputs[:, index] = read_numbers(cells, decimal, fix)
        else:
            column, inputs[:, index] = kinds.read_categories(cells, notices)
        columns.append(column)
    return tuple(columns), inputs
