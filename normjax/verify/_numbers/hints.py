"""Puts the pattern of an error into words, where it is plain."""

import numpy as np

from normjax.verify._numbers.judgement import Cause, Hint
from normjax.verify._numbers.measures import rms

_LIMITS_OF_A_SURROGATE = (
    "No more was checked than that it agrees in sign and rough size with the function's slope over "
    "a wide step, where the function has steps."
)
STOP_GRADIENT = Hint(
    f"a stop_gradient makes this differ from the derivative. {_LIMITS_OF_A_SURROGATE}",
    Cause.STOP_GRADIENT,
)
STRAIGHT_THROUGH = Hint(
    f"a straight-through rule passes a gradient through a flat step. {_LIMITS_OF_A_SURROGATE}",
    Cause.STRAIGHT_THROUGH,
)
ON_A_KINK = Hint(
    "the input lies on a kink, or within rounding of one, so it was judged next to it.", Cause.KINK
)
ILL_CONDITIONED = Hint("rounding at this input could hide an error. Try a better conditioned one.")
LOST_IN_A_SUM = Hint(
    "this input magnifies rounding, so the precision of a sum, such as the forward mean, can "
    "explain the error. A wider or a pairwise sum has less."
)
MAYBE_LOST_IN_A_SUM = (
    "This input magnifies rounding, so if the kernel passes on a better conditioned one, blame the "
    "precision of its sums, such as the forward mean and variance."
)


def along_axis(axis: int) -> Hint:
    return Hint(f"the error is constant along axis {axis}, as when a mean's term is wrong.")


def describe(actual: np.ndarray, expected: np.ndarray, wrong: np.ndarray, noise: float) -> Hint:
    """The pattern of an error. All three arrays have the derivative's shape."""
    factor = describe_factor(actual, expected, noise)
    if factor:
        return factor
    extent = _describe_extent(wrong)
    if extent:
        there = describe_factor(actual[wrong], expected[wrong], noise)
        return Hint(f"{extent} There {there.text}" if there else extent)
    error = np.nan_to_num(actual - expected)
    if error.size > 2 and rms(error - error.mean()) < 0.02 * rms(error):
        return Hint(f"it is off by a constant, {error.mean():.3g}.")
    for axis, size in enumerate(error.shape):
        if size > 2 and rms(error - error.mean(axis, keepdims=True)) < 0.02 * rms(error):
            return along_axis(axis)
    return Hint()


def describe_factor(actual: np.ndarray, expected: np.ndarray, noise: float) -> Hint:
    """Says whether `actual` is a multiple of `expected`, given the relative `noise` of both."""
    usable = np.isfinite(actual) & np.isfinite(expected)
    actual, expected = actual[usable], expected[usable]
    if not actual.any():
        return Hint("it is all zeros.")
    if rms(expected) <= 1e-9 * rms(actual):
        return Hint("it should be zero.")
    unit = expected / rms(expected)
    factor = float(actual @ unit / (expected @ unit))
    explained = abs(factor - 1) * rms(expected)
    unexplained = rms(actual - factor * expected)
    if unexplained > min(0.25 * explained, max(0.02 * explained, noise * rms(actual))):
        return Hint()
    if abs(factor + 1) < max(1e-3, noise):
        return Hint("the sign is flipped.", Cause.FLIPPED_SIGN)
    if actual.size == 1:  # one number is a multiple of any other
        return Hint()
    digits = max(4, 3 - int(np.log10(abs(factor - 1) or 1)))
    return Hint(f"it is {factor:.{digits}g} times the right value.")


def describe_not_finite(actual: np.ndarray, wrong: np.ndarray) -> Hint:
    kind = "NaN" if np.isnan(actual[wrong]).any() else "infinite"
    extent = _describe_extent(wrong)
    return Hint(f"it is {kind}: {extent}" if extent else f"it is {kind}.")


def _describe_extent(wrong: np.ndarray) -> str:
    """Says where the True elements of `wrong` lie, if they are confined."""
    count = int(wrong.sum())
    if count in (0, wrong.size):
        return ""
    if count == 1:
        return f"only the element at {np.argwhere(wrong)[0].tolist()} is affected."
    bounds = [_bounds_along(wrong, axis) for axis in range(wrong.ndim)]
    if set(bounds) != {":"}:
        return f"only [{', '.join(bounds)}] is affected."
    if 2 * count < wrong.size:
        return f"{count} of {wrong.size} elements are affected."
    return ""


def _bounds_along(wrong: np.ndarray, axis: int) -> str:
    """As in a slice: the block that holds the True elements, if it is at most half of the axis."""
    size = wrong.shape[axis]
    hits = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(size, -1).any(axis=1))
    start, stop = hits[0], hits[-1] + 1
    if hits.size != stop - start or 2 * hits.size > size:
        return ":"
    return f"{start}" if hits.size == 1 else f"{start}:{stop}"
