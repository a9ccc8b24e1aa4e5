"""Which examples are for training, validation and test, in each fold."""

import hashlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from normjax.studies._config import DataConfig, FashionMnistData
from normjax.studies._data.dataset import Source
from normjax.studies._errors import StudyError

_VALUES_AT_ONCE = 2**18


class Split(NamedTuple):
    """Indices of a source's examples."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split(source: Source, data: DataConfig, stratify: bool, notices: list[str]) -> list[Split]:
    """A split for each fold, or just one. With `stratify`, the labels are numbered classes."""
    rows = np.arange(source.examples.size, dtype=np.int32)
    splitter: _Shuffler | _Stratifier = _Shuffler()
    if data.stratified:
        classes = source.examples.labels if stratify else None
        splitter = _Stratifier(classes, source.groups, data.split_seed or 0)

    if source.test_size:
        _check_own_splits(source, data, notices)
        rest, test = np.split(rows, [-source.test_size])
        if source.validation_size:
            train, validation = np.split(rest, [-source.validation_size])
            return [Split(train, validation, test)]
        rests_and_tests = [(rest, test)]
    elif data.folds:
        assert isinstance(splitter, _Stratifier)
        _notice_unused(data, "test_fraction", "each fold is the test split in turn", notices)
        rests_and_tests = splitter.folds(rows, data.folds)
    else:
        assert not isinstance(data, FashionMnistData)
        rests_and_tests = [splitter.hold_out(rows, data.test_fraction, "data.test_fraction")]

    splits = []
    for rest, test in rests_and_tests:
        fraction = data.validation_fraction
        train, validation = splitter.hold_out(rest, fraction, "data.validation_fraction")
        splits.append(Split(train, validation, test))
    return splits


def _check_own_splits(source: Source, data: DataConfig, notices: list[str]) -> None:
    if data.folds:
        raise StudyError(
            f"data.folds = {data.folds} would cut new test splits, and this data has its own. "
            "Leave out data.folds, or give the examples undivided."
        )
    _notice_unused(data, "test_fraction", "the data has its own test split", notices)
    if source.validation_size:
        for key in ("validation_fraction", "split_seed"):
            _notice_unused(data, key, "the data has its own validation split", notices)


def _notice_unused(data: DataConfig, key: str, reason: str, notices: list[str]) -> None:
    fields = type(data).model_fields
    if key in fields and getattr(data, key) != fields[key].default:
        notices.append(f"data.{key} has no effect: {reason}.")


def _held_out_count(fraction: float, total: int, key: str, things: str = "examples") -> int:
    count = max(1, round(fraction * total))
    if count >= total:
        raise StudyError(
            f"{key} = {fraction} takes {count} of {total} {things} and leaves none to train on. "
            "Lower it, or bring more data."
        )
    return count


class _Shuffler:
    """The split of a config with no `folds`, `split_seed` or `group`. Saved runs depend on it."""

    def hold_out(
        self, rows: np.ndarray, fraction: float, key: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rest of the rows, and a random `fraction` of them."""
        count = _held_out_count(fraction, len(rows), key)
        shuffled = np.random.RandomState(0).permutation(rows)
        return shuffled[count:], shuffled[:count]


class _Stratifier:
    """Splits that give each class its share, and keep each group together.

    scikit-learn takes a second to import, so it is imported only when it is needed.
    """

    def __init__(self, classes: np.ndarray | None, groups: np.ndarray | None, seed: int) -> None:
        self._classes = classes
        self._groups = groups
        self._random = np.random.RandomState(seed)

    def hold_out(
        self, rows: np.ndarray, fraction: float, key: str
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rest of the rows, and a random `fraction` of them, or of their groups."""
        from sklearn.utils import resample

        classes = None if self._classes is None else self._classes[rows]
        if self._groups is None:
            units, things = np.arange(len(rows)), "examples"
        else:
            units, things = np.unique(self._groups[rows], return_inverse=True)[1], "groups"
            if classes is not None:
                classes = _rarest_class_of_each_group(classes, units)
        total = int(units.max()) + 1
        # Unlike `train_test_split`, this takes classes that have only one example.
        chosen = resample(
            np.arange(total),
            n_samples=_held_out_count(fraction, total, key, things),
            replace=False,
            stratify=classes,
            random_state=self._random,
        )
        held_out = np.isin(units, chosen)
        # Shuffled, as some measures take a split's first examples, and a file may be sorted.
        return self._random.permutation(rows[~held_out]), rows[held_out]

    def folds(self, rows: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each fold, the other rows and its own."""
        from sklearn import model_selection

        available, things = len(rows), "examples"
        if self._classes is not None:
            available, things = np.bincount(self._classes).max(), "examples in the largest class"
        if self._groups is not None and self._groups.max() + 1 < available:
            available, things = self._groups.max() + 1, "groups"
        if count > available:
            raise StudyError(f"data.folds = {count} is more than the {available} {things}.")

        if self._groups is None:
            plain, stratified = model_selection.KFold, model_selection.StratifiedKFold
        else:
            plain, stratified = model_selection.GroupKFold, model_selection.StratifiedGroupKFold
        kind = plain if self._classes is None else stratified
        cutter = kind(count, shuffle=True, random_state=self._random)
        with warnings.catch_warnings():
            # It warns of a class with fewer examples than folds. If training lacks one, we say so.
            warnings.simplefilter("ignore", UserWarning)
            indices = cutter.split(rows, self._classes, self._groups)
            folds = [(rows[rest], rows[test]) for rest, test in indices]
        if not all(len(test) for _, test in folds):
            raise StudyError(f"The groups are too few to fill data.folds = {count}. Lower it.")
        return folds


def _rarest_class_of_each_group(classes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """A group may mix classes, and it is the rare ones that a split could lose."""
    rarest_first = np.argsort(np.bincount(classes)[classes], kind="stable")
    _, first_of_each_group = np.unique(groups[rarest_first], return_index=True)
    return classes[rarest_first[first_of_each_group]]


def in_blocks(array: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """`array[rows]` in pieces, so that it is never copied whole."""
    size = max(1, _VALUES_AT_ONCE // array[0].size)
    for start in range(0, len(rows), size):
        yield array[rows[start : start + size]]


def fingerprint(source: Source, splits: list[Split], stratified: bool) -> str:
    """A hash of the examples and of how they are split. Saved runs depend on its exact value."""
    digest = hashlib.sha256()
    if source.fingerprint is None:
        for rows in splits[0]:
            for array in source.examples:
                digest.update(str((len(rows), *array.shape[1:])).encode())
                for block in in_blocks(array, rows):
                    digest.update(np.ascontiguousarray(block).data)
    elif not stratified:
        return source.fingerprint
    else:
        digest.update(source.fingerprint.encode())

    if stratified:
        for each in splits:
            for rows in each:
                digest.update(rows.astype("<i8").data)
        if source.groups is not None:
            digest.update(source.groups.astype("<i8").data)
    return digest.hexdigest()[:16]
