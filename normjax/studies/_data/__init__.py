"""Data for a study: read from its source, then split for training, validation and test."""

from normjax.studies._config import DataConfig
from normjax.studies._data.dataset import Dataset, Examples, describe
from normjax.studies._data.loading import load_data, load_folds

__all__ = ["Dataset", "Datasets", "Examples", "describe_all", "load_data", "load_folds"]

Datasets = dict[DataConfig, Dataset]  # one for each fold, and each value of a swept key of `[data]`


def describe_all(data: Datasets) -> list[str]:
    """A line for each distinct data set, with all its folds."""
    lines = []
    for section in data:
        if section.fold == 0:
            lines.append(describe([data[each] for each in section.in_each_fold()]))
    return list(dict.fromkeys(lines))
