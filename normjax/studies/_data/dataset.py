"""A data set's three splits, and the order in which training sees the examples."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from normjax.studies._limits import brief

_CLASSES_NAMED = 9  # at most, in a data set's description


class Examples(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray

    @property
    def size(self) -> int:
        return len(self.labels)

    def take(self, index: np.ndarray | slice) -> Self:
        return type(self)(self.inputs[index], self.labels[index])

    def batches(self, batch_size: int, seed: int, start: int = 0) -> Iterator[Self]:
        """Full batches without end, shuffled anew each epoch, from step `start` on."""
        per_epoch = self.size // batch_size
        epoch, first = divmod(start, per_epoch)
        while True:
            # NumPy promises the same stream in every version for RandomState, not for default_rng.
            order = np.random.RandomState([seed, epoch]).permutation(self.size)
            for index in range(first, per_epoch):
                yield self.take(order[index * batch_size : (index + 1) * batch_size])
            epoch, first = epoch + 1, 0


class Column(NamedTuple):
    name: str
    categories: tuple[str, ...] = ()
    """If there are any, the column holds their indices."""


class Source(NamedTuple):
    """What a reader found, before any split or arithmetic."""

    examples: Examples
    notices: tuple[str, ...] = ()
    test_size: int = 0
    """If the source has its own test split, that is so many examples at the end."""
    validation_size: int = 0
    """If it has its own validation split too, that is so many examples before those."""
    label_names: tuple[str, ...] = ()
    """If there are any, they are sorted, and the labels are their indices."""
    groups: np.ndarray | None = None
    """For `data.group`: each example's group, numbered from 0."""
    columns: tuple[Column, ...] = ()
    """Of a table, in which NaN is an empty cell."""
    fingerprint: str | None = None
    """If the examples are not the same on every machine."""


def joined(parts: list[Examples]) -> Source:
    """A source of one part, of a training and a test part, or with a validation part between."""
    if len(parts) == 1:
        return Source(parts[0])
    inputs = np.concatenate([part.inputs for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    validation_size = parts[1].size if len(parts) == 3 else 0
    return Source(
        Examples(inputs, labels), test_size=parts[-1].size, validation_size=validation_size
    )


class Dataset(NamedTuple):
    train: Examples
    validation: Examples
    test: Examples
    classes: tuple[str, ...]
    """Empty for regression, whose labels are standardized and of shape [examples, outputs]."""
    fingerprint: str
    """Of the examples before any arithmetic, so that it is the same on every machine."""
    notices: tuple[str, ...] = ()
    """What was decided or changed in reading it."""
    features: tuple[str, ...] = ()
    """Of a table: the name of each input."""
    label_mean: np.ndarray | float = 0.0
    label_std: np.ndarray | float = 1.0
    fold: int | None = None
    """With `data.folds`: which of them is the test split."""
    test_groups: np.ndarray | None = None
    """With `data.group`: a number for the group of each test example."""

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.inputs.shape[1:]

    @property
    def outputs(self) -> int:
        return len(self.classes) or self.train.labels.shape[1]

    def in_label_units(self, standardized: np.ndarray) -> np.ndarray:
        """A regression model's outputs, or a split's labels, as the file has them."""
        return np.asarray(standardized).reshape(-1, self.outputs) * self.label_std + self.label_mean

    def __str__(self) -> str:
        return describe([self])


def describe(folds: list[Dataset]) -> str:
    """The sizes of the splits, the task and the fingerprint, in one line."""

    def size(split: str) -> str:
        sizes = [getattr(fold, split).size for fold in folds]
        return f"{min(sizes)} to {max(sizes)}" if len(set(sizes)) > 1 else str(sizes[0])

    first = folds[0]
    task = f"{len(first.classes)} classes" if first.classes else "regression"
    if 0 < len(first.classes) <= _CLASSES_NAMED:
        task += f" ({', '.join(map(brief, first.classes))})"
    each = f"{len(folds)} folds, each with " if len(folds) > 1 else ""
    return (
        f"{each}{size('train')} training, {size('validation')} validation and {size('test')} test "
        f"examples of shape {first.input_shape}, {task}, fingerprint {first.fingerprint}"
    )
