"""Standardizing numbers by the training split alone."""

import math
from typing import NamedTuple

import numpy as np

from normjax.studies._data.splitting import in_blocks
from normjax.studies._errors import StudyError

_TOO_LARGE = "The data has numbers too large for float32. Mend or rescale them."


class Scale(NamedTuple):
    mean: np.ndarray | float = 0.0
    std: np.ndarray | float = 1.0


def measure_scale(array: np.ndarray, rows: np.ndarray) -> Scale:
    """Of `array[rows]`: by column, by channel, or of grey images whole. A constant gets std 1."""
    axes = tuple(range(array.ndim if array.ndim in (1, 3) else array.ndim - 1))
    count = len(rows) * math.prod(array.shape[axis] for axis in axes[1:])
    total = squares = np.zeros(())
    least, greatest = np.array(np.inf), np.array(-np.inf)
    with np.errstate(over="ignore", invalid="ignore"):
        for block in in_blocks(array, rows):
            total = total + block.sum(axes, dtype=np.float64)
            least = np.minimum(least, block.min(axes))
            greatest = np.maximum(greatest, block.max(axes))
        mean = np.asarray(total / count)
        for block in in_blocks(array, rows):
            squares = squares + np.square(block - mean).sum(axes)
    std = np.where(greatest > least, np.sqrt(squares / count), 1)
    if not np.isfinite(std).all():
        raise StudyError(_TOO_LARGE)
    return Scale(mean, std)


def scaled(array: np.ndarray, rows: np.ndarray, scale: Scale) -> np.ndarray:
    """`array[rows]`, standardized, in float32."""
    result = np.empty((len(rows), *array.shape[1:]), np.float32)
    start = 0
    for block in in_blocks(array, rows):
        place = result[start : start + len(block)]
        with np.errstate(over="ignore", invalid="ignore"):
            place[:] = (block - scale.mean) / scale.std
        if not np.isfinite(place).all():
            raise StudyError(_TOO_LARGE)
        start += len(block)
    return result
