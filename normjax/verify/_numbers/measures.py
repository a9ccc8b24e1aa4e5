"""The sizes of arrays and of errors, and the probes that derivatives are applied to."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

Point = list[np.ndarray]  # a float64 array for each leaf: each array that is differentiated
Index = tuple[int, ...]


class Packing:
    """Where each of several arrays lies, once they are flattened and joined into one vector."""

    def __init__(self, shapes: Iterable[tuple[int, ...]]) -> None:
        self.shapes = list(shapes)
        self._edges = [0, *itertools.accumulate(map(math.prod, self.shapes))]
        self.size = self._edges[-1]
        self.columns = [slice(start, stop) for start, stop in itertools.pairwise(self._edges)]

    def split(self, vector: np.ndarray) -> list[np.ndarray]:
        pairs = zip(self.columns, self.shapes, strict=True)
        return [vector[columns].reshape(shape) for columns, shape in pairs]

    def locate(self, position: int) -> tuple[int, Index]:
        """Which array a position in the vector belongs to, and its index there."""
        number = int(np.searchsorted(self._edges, position, side="right")) - 1
        return number, index_of(position - self._edges[number], self.shapes[number])


def join(arrays: Sequence[np.ndarray]) -> np.ndarray:
    if len(arrays) == 1:
        return arrays[0].ravel()  # which saves a copy
    return np.concatenate([np.zeros(0), *arrays], axis=None)


def index_of(position: int | np.integer, shape: tuple[int, ...]) -> Index:
    return tuple(map(int, np.unravel_index(position, shape)))


def dot(a: np.ndarray, b: np.ndarray) -> float:
    return float(np.einsum("i,i", a, b))  # not by BLAS, whose threads would spin against XLA's


def finite(values: np.ndarray) -> np.ndarray:
    """The values, with 0 for NaN and infinity."""
    return np.where(np.isfinite(values), values, 0)


def rms(values: np.ndarray) -> float:
    """The root mean square of the finite values, or 0 if there are none."""
    values = values.ravel()
    total = dot(values, values)
    if 1e-200 < total < np.inf:
        return float(np.sqrt(total / values.size))
    # The squares overflow or underflow, or some value is not finite.
    values = values[np.isfinite(values)]
    peak = float(np.abs(values).max(initial=0))
    if peak == 0:
        return 0.0
    return peak * float(np.sqrt(np.mean(np.square(values / peak))))


def thinned(values: np.ndarray, count: int) -> np.ndarray:
    """About `count` of the values at most. An odd stride does not keep to a few columns."""
    return values.ravel()[:: (values.size // count) | 1]


def spread(values: np.ndarray) -> float:
    """How far an array's values can sensibly be moved: their median distance from their median."""
    values = thinned(values, 4096)
    values = values[np.isfinite(values)]
    if not values.any():
        return 1.0
    distances = np.abs(values - np.median(values))
    if not distances.any():  # a constant
        distances = np.abs(values)
    return float(np.median(distances[distances > 0]))


def reach(x: np.ndarray, *, move_zeros: bool) -> np.ndarray:
    """The unit in which each element moves: its own size, or the array's spread if that is less."""
    typical = spread(x)
    unit = np.where(x == 0, typical if move_zeros else 0, np.minimum(np.abs(x), typical))
    return np.where(np.isfinite(x), unit, 0)


def is_whole(x: np.ndarray) -> bool:
    """Whether the array holds integers, and so may be a mask or labels, which should stay put."""
    return bool(np.all(x == np.round(x)))


def natural_scale(outputs: np.ndarray, x: np.ndarray) -> float:
    """A size to judge a derivative by when it should be 0, as for a bias before a norm."""
    return min(rms(outputs) or 1, 1) / max(spread(x), 1)


def agree(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Where the two are equal, or both NaN."""
    return (actual == expected) | (np.isnan(actual) & np.isnan(expected))


def is_like_rounding(error: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Where an error is small beside its own element. A tie that goes the other way gives more."""
    return np.abs(error) < np.abs(expected) / 4


def largest_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest error, on the scale of `Finding.error`."""
    errors = np.abs(actual - expected) / (np.abs(expected) + (rms(expected) or 1))
    errors = errors[~agree(actual, expected)]
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).max(initial=0))


def make_probes(like: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Two random vectors, and an aligned one, which follows the constant vector and `like`.

    Errors in the terms of a mean or a variance add up along the aligned probe, and cancel along the
    others. No element of a random probe is near 0, where it would hide a fault.
    """
    first = rng.uniform(-1, 1, like.size)
    second = rng.uniform(-1, 1, like.size)
    centred = finite(like) - finite(like).mean()
    aligned = 1 + np.clip(centred / (rms(centred) or 1), -3, 3) + 0.25 * first
    probes = [first + np.copysign(0.5, first), second + np.copysign(0.5, second), aligned]
    return [np.isfinite(like) * probe for probe in probes]
