"""A table's columns as inputs: filled in, and scaled or one-hot, by the training split alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from normjax.studies._data.dataset import Column
from normjax.studies._data.scaling import Scale, measure_scale, scaled
from normjax.studies._data.splitting import Split
from normjax.studies._limits import brief

_MOST_CATEGORIES = 100  # The rarest of any more share one input.
_NO_INPUT = -1


class _Encoding(NamedTuple):
    names: list[str]
    """Of the inputs that the column becomes."""
    fill: float
    """What an empty cell gets."""
    scale: Scale = Scale()
    input_of_category: np.ndarray | None = None


def most_inputs(columns: Sequence[Column]) -> int:
    return sum(min(len(column.categories), _MOST_CATEGORIES) or 1 for column in columns)


def encode(
    table: np.ndarray,
    columns: Sequence[Column],
    split: Split,
    standardize: bool,
    notices: list[str],
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """The inputs of each split, and their names. It goes column by column, to spare memory."""
    encodings = []
    for column, values in zip(columns, table.T, strict=True):
        fill = _choose_fill(values, split.train, column, notices)
        values = _filled(values, fill)
        if column.categories:
            names, input_of_category = _one_hot(values, split.train, column, notices)
            encodings.append(_Encoding(names, fill, input_of_category=input_of_category))
        else:
            scale = measure_scale(values, split.train) if standardize else Scale()
            encodings.append(_Encoding([column.name], fill, scale))

    features = tuple(name for encoding in encodings for name in encoding.names)
    results = [np.zeros((len(rows), len(features)), np.float32) for rows in split]
    start = 0
    for encoding, values in zip(encodings, table.T, strict=True):
        values = _filled(values, encoding.fill)
        for rows, result in zip(split, results, strict=True):
            if encoding.input_of_category is None:
                result[:, start] = scaled(values, rows, encoding.scale)
            else:
                inputs = encoding.input_of_category[values[rows].astype(np.int32)]
                known = inputs != _NO_INPUT
                result[known, start + inputs[known]] = 1
        start += len(encoding.names)
    return results, features


def _filled(values: np.ndarray, fill: float) -> np.ndarray:
    empty = np.isnan(values)
    return np.where(empty, fill, values) if empty.any() else values


def _choose_fill(
    values: np.ndarray, training: np.ndarray, column: Column, notices: list[str]
) -> float:
    empty = np.isnan(values)
    if not empty.any():
        return 0
    known = values[training[~empty[training]]]
    if not known.size:
        fill, why = 0.0, "as the training split has no value"
    elif column.categories:
        fill, why = float(np.bincount(known.astype(int)).argmax()), "the training split's commonest"
    else:
        fill, why = float(np.median(known, overwrite_input=True)), "the training split's median"
    shown = brief(column.categories[int(fill)]) if column.categories else f"{fill:g}"
    cells = "1 empty cell" if empty.sum() == 1 else f"{empty.sum()} empty cells"
    notices.append(f"Column {brief(column.name)}: imputed {cells} with {shown}, {why}.")
    return fill


def _one_hot(
    values: np.ndarray, training: np.ndarray, column: Column, notices: list[str]
) -> tuple[list[str], np.ndarray]:
    """The names of the column's inputs, and the input that each category sets to 1."""
    categories = values.astype(np.int32)
    counts = np.bincount(categories[training], minlength=len(column.categories))
    seen = np.flatnonzero(counts)
    rarest_first = seen[np.argsort(counts[seen], kind="stable")]
    rare, common = rarest_first[:-_MOST_CATEGORIES], np.sort(rarest_first[-_MOST_CATEGORIES:])

    input_of_category = np.full(len(column.categories), _NO_INPUT, np.int32)
    input_of_category[common] = np.arange(len(common))
    input_of_category[rare] = len(common)

    names = [column.categories[index] for index in common]
    notice = f"Column {brief(column.name)}: {len(seen)} categories, one-hot: {brief(names)}."
    if rare.size:
        names.append("(rare)")
        notice += f" The {len(rare)} rarest share one input."
    unseen = (counts == 0)[categories].sum()
    if unseen:
        notice += f" Held-out cells with a category that training lacks are all zeros: {unseen}."
    notices.append(notice)
    return [f"{column.name}={name}" for name in names], input_of_category
