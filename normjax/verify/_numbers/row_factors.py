"""Finds rows of a gradient that are each off by a factor of their own.

In half precision, one element may be a few percent off by rounding alone. A whole row is not,
unless all of it comes from one number that was rounded. A logsumexp of 10, saved in bfloat16, is
off by up to 0.03, which puts every `exp(x - logsumexp)` 3% off. Running the code wider hides that.
"""

import numpy as np

from normjax.verify._numbers.judgement import Cause, Hint
from normjax.verify._numbers.measures import finite, is_like_rounding
from normjax.verify._numbers.precision import RESOLUTION_NEEDED

_SHORTEST = 8  # row whose median says more than its elements do
_USUAL = 0.006  # the rms of the factors' errors that a few roundings in bfloat16 stay below


def describe_row_factors(actual: np.ndarray, expected: np.ndarray) -> Hint:
    """A hint if the rows along some axis are off by factors that matter, and otherwise none."""
    actual, expected = finite(actual), finite(expected)
    for axis, length in enumerate(expected.shape):
        if length < _SHORTEST:
            continue
        rows = np.moveaxis(actual, axis, -1).reshape(-1, length)
        true_rows = np.moveaxis(expected, axis, -1).reshape(-1, length)
        largest = _largest_offset(rows, true_rows)
        if largest > RESOLUTION_NEEDED:
            return Hint(
                f"each row along axis {axis} is off by a factor of its own, by up to "
                f"{largest:.1%}. Look for a statistic, such as a logsumexp, that is kept in half "
                "precision, and keep it in float32.",
                Cause.LOST_PRECISION,
            )
    return Hint()


def _largest_offset(rows: np.ndarray, true_rows: np.ndarray) -> float:
    """How far the worst row's factor is from 1, or 0 if factors are not what the error is."""
    # Small elements have large relative errors, so only the larger half of each row counts.
    sizes = np.abs(true_rows)
    counts = sizes >= np.median(sizes, axis=1, keepdims=True)
    counts &= is_like_rounding(rows - true_rows, true_rows)
    usable = counts.sum(axis=1) >= _SHORTEST // 2
    if not usable.any():
        return 0.0
    rows, true_rows, counts = rows[usable], true_rows[usable], counts[usable]

    errors = np.where(counts, rows / true_rows - 1, np.nan)
    offsets = np.nanmedian(errors, axis=1)
    scatters = np.nanmedian(np.abs(errors - offsets[:, None]), axis=1)
    weights = np.square(true_rows / np.abs(true_rows).max()).sum(axis=1)
    typical_offset = np.sqrt(np.average(offsets**2, weights=weights))
    if typical_offset < max(_USUAL, 3 * np.average(scatters, weights=weights)):
        return 0.0
    return float(np.abs(offsets[weights >= weights.mean() / 16]).max())
