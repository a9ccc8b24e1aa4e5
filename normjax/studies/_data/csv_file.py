"""A CSV file as columns of text. pandas reads it, a piece at a time."""

import collections
import csv
import io
import unicodedata
from typing import NamedTuple

import numpy as np
import pandas as pd

from normjax.studies import _limits as limits
from normjax.studies._config import CsvData
from normjax.studies._data.cells import Cells, name_key
from normjax.studies._errors import StudyError
from normjax.studies._limits import brief

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
# A piece's cells are Python strings, and large. Small pieces are slow, above all in a wide table.
_PIECES = 48
_FEWEST_CELLS_IN_A_PIECE = 2**15
_STRINGS = np.dtypes.StringDType()


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    lines: int
    """How many lines come before the first row of data."""


def read_columns(content: bytes, data: CsvData, notices: list[str]) -> tuple[list[Cells], str]:
    """The named columns of UTF-8 text, without its empty rows, and the delimiter."""
    header = _find_header(content, data) if data.header else _header_from_keys(content, data)
    counts = collections.Counter(name_key(name) for name in header.names if name)
    repeated = [name for name, count in counts.items() if count > 1]
    if repeated:
        raise StudyError(f"two columns are named {brief(repeated[0])}. Rename one.")

    columns = _read_below(header, content)
    first_named = next(index for index, name in enumerate(header.names) if name)
    if any(cells.first(bool) for cells in columns[:first_named]):
        notices.append("Left out the first column, which has no name, as pandas' index has none.")
    for index, cells in enumerate(columns[first_named:], first_named):
        stray = None if cells.name else cells.first(bool)
        if stray is not None:
            raise StudyError(
                f"line {stray.line} has {brief(stray.text)} in column {index + 1}, which has no "
                "name. Name or delete the column; if the commas are decimal commas, save with "
                "semicolons."
            )
    return [cells for cells in columns if cells.name], header.delimiter


def _tidy(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _first_rows(content: bytes, delimiter: str) -> list[tuple[int, list[str]]]:
    """Those that are not empty, each with the line on which it ends."""
    lines = (line.decode() for line in io.BytesIO(content))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [_tidy(cell) for cell in row]
            if any(cells):
                rows.append((reader.line_num, cells))
            if len(rows) == _HEADER_WITHIN_ROWS:
                break
    except csv.Error as error:
        raise StudyError(f"line {reader.line_num}: {error}. Is a quote not closed?") from None
    return rows


def _start(content: bytes) -> str:
    return content[:1000].decode(errors="ignore").strip().partition("\n")[0][:200]


def _find_header(content: bytes, data: CsvData) -> Header:
    """The header is the first row with the label's name, which also gives away the delimiter."""
    for delimiter in data.delimiter or _DELIMITERS:
        for line, cells in _first_rows(content, delimiter):
            if sum(map(bool, cells)) > 1 and name_key(data.label) in map(name_key, cells):
                return Header(delimiter, cells, line)
    split_at = repr(data.delimiter) if data.delimiter else "commas, semicolons, tabs or bars"
    raise StudyError(
        f"no header row has a column {data.label!r} (data.label), split at {split_at}. The file "
        f"starts with {_start(content)!r}. If it has no header, set data.header = false."
    )


def _header_from_keys(content: bytes, data: CsvData) -> Header:
    delimiter = data.delimiter or ","
    rows = _first_rows(content, delimiter)
    width = max((len(cells) for _, cells in rows), default=0)
    # Commas are only the default. In `4,7;1,5` they would cut the numbers in two.
    has_other_marks = any(mark in _start(content) for mark in _DELIMITERS.replace(",", ""))
    if width < 2 or (has_other_marks and not data.delimiter):
        raise StudyError(
            f"its columns may not be split at {delimiter!r}, as the file starts with "
            f"{_start(content)!r}. Set data.delimiter."
        )
    if len(data.names) > width:
        raise StudyError(f"data.names has {len(data.names)} names, for {width} columns.")
    numbers = [str(index + 1) for index in range(width)]
    return Header(delimiter, list(data.names) or numbers, lines=0)


def _read_below(header: Header, content: bytes) -> list[Cells]:
    """Every column, with the name "" if the header has none for it."""
    file = io.BytesIO(content)
    for _ in range(header.lines):
        file.readline()
    start = file.tell()
    # pandas fills up short rows, but must be told of the longest, or it may cut one off in silence.
    delimiter = header.delimiter.encode()
    longest = max((line.count(delimiter) for line in file), default=0) + 1
    width = max(longest, len(header.names))
    line_count = content.count(b"\n", start) + 1
    limits.check("its cells", line_count * width, limits.DATA_VALUES, "Use an .npz file.")
    file.seek(start)

    pieces_of_columns: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in range(width)]
    pieces_of_lines, pieces_of_filled = [], []
    last_line = header.lines
    try:
        for frame in pd.read_csv(
            file,
            sep=header.delimiter,
            header=None,
            names=range(width),
            index_col=False,
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,  # They count, for the lines in messages.
            low_memory=False,
            chunksize=max(line_count // _PIECES, _FEWEST_CELLS_IN_A_PIECE // width, 1),
        ):
            filled = np.zeros(len(frame), bool)
            lines_spanned = np.ones(len(frame), np.int32)
            for pieces, cells in zip(pieces_of_columns, frame.to_numpy().T, strict=True):
                text_of_row, distinct = pd.factorize(cells)
                texts = np.array([_tidy(text) for text in distinct], _STRINGS)
                pieces.append((texts, text_of_row.astype(np.min_scalar_type(len(texts)))))
                filled |= (texts != "")[text_of_row]
                if "\n" in "".join(distinct):
                    lines_spanned += np.array([text.count("\n") for text in distinct])[text_of_row]
            pieces_of_filled.append(filled)
            pieces_of_lines.append(last_line + np.cumsum(lines_spanned, dtype=np.int32))
            last_line += int(lines_spanned.sum())
    except pd.errors.ParserError as error:
        raise StudyError(
            f"a row after line {last_line} is not valid CSV. Is a quote not closed? pandas says: "
            f"{str(error).strip()}"
        ) from None

    if not any(filled.any() for filled in pieces_of_filled):
        raise StudyError("there are no rows below the header.")
    filled, lines = np.concatenate(pieces_of_filled), np.concatenate(pieces_of_lines)
    filled_lines = lines[filled]
    columns = []
    for name, pieces in zip(header.names + [""] * width, pieces_of_columns, strict=False):
        columns.append(Cells(name, *_join(pieces), lines).take(filled, filled_lines))
        pieces.clear()
    return columns


def _join(pieces: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The texts of a column's pieces, and each row's index among them."""
    all_texts = np.concatenate([texts for texts, _ in pieces])
    dtype = np.min_scalar_type(len(all_texts))
    indices, offset = [], 0
    for texts, text_of_row in pieces:
        indices.append(text_of_row.astype(dtype) + offset)
        offset += len(texts)
    return all_texts, np.concatenate(indices)
