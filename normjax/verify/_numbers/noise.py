"""Measures how far rounding could move a result, without running what computed it.

The trusted side is asked two things: how much the truth moves when its inputs move by a rounding,
and how far plain code in the same dtype is from the truth. A third kind of error follows from the
first: that of a long sum which is added up in order, as a loop in C does.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from normjax.verify._numbers.measures import Point, finite, reach, spread
from normjax.verify._numbers.precision import EPSILON32

Evaluate = Callable[[Point], np.ndarray]  # gives the results, joined into one vector


class Noise(NamedTuple):
    """Each array has an entry for each result."""

    samples: np.ndarray  # errors that rounding could cause, one a row
    from_inputs: np.ndarray  # the typical size of those that come from the inputs' rounding
    from_arithmetic: np.ndarray  # and of those of the plain code
    from_sums: np.ndarray  # and of those of a running sum, which all its results share
    jump_nearby: np.ndarray  # the size of a jump within rounding of the point
    jump_here: np.ndarray  # the size of one at the very point

    def part(self, columns: slice, shape: tuple[int, ...]) -> "Noise":
        """The noise of one array among the results."""
        return Noise(*(each[..., columns].reshape(each.shape[:-1] + shape) for each in self))


def measure_noise(
    truth: Evaluate,
    baseline: Evaluate | None,  # the plain code
    point: Point,
    dtypes: Sequence[np.dtype],  # of the leaves
    epsilon: float,
    pairs: int,  # of points on opposite sides
    rng: np.random.Generator,
) -> Noise:
    expected = truth(point)

    def changes(moves: Point, sign: int) -> np.ndarray:
        moved = [x + sign * move for x, move in zip(point, moves, strict=True)]
        return finite(truth(moved) - expected)

    of_inputs = []
    of_arithmetic = [finite(baseline(point) - expected) if baseline else np.zeros_like(expected)]
    jump_nearby, jump_here = np.abs(of_arithmetic[0]), np.zeros_like(expected)
    for _ in range(pairs):
        moves = [_roundings(x, epsilon, rng) for x in point]
        up, down = changes(moves, 1), changes(moves, -1)
        # A smooth function changes by opposite amounts. The smaller change crossed no jump.
        of_inputs.append(np.where(np.abs(up) < np.abs(down), up, down) / 4)
        jump_nearby = np.maximum(jump_nearby, np.abs(up + down))

        if baseline is not None:
            rounded = []
            for x, move, dtype in zip(point, moves, dtypes, strict=False):
                rounded.append((x + move).astype(dtype).astype(np.float64))
            of_arithmetic.append(finite(baseline(rounded) - truth(rounded)))

        nudges = [2.0**-26 * reach(x, move_zeros=True) * rng.uniform(-1, 1, x.shape) for x in point]
        for sign in (1, -1):
            jump_here = np.maximum(jump_here, np.abs(changes(nudges, sign)))

    from_inputs = _deviation(of_inputs)
    from_sums = np.zeros_like(from_inputs)
    if epsilon <= EPSILON32:  # half precision is summed in float32, which adds nothing
        # Each addition rounds the sum so far. That leaves the mean of n terms about as far off as
        # 0.4 √n roundings of one term, or up to 0.7 √n, by where the powers of 2 fall.
        terms = _longest_sum(truth, point, expected, min(pairs, 3), rng)
        from_sums = 0.7 * np.sqrt(terms) * from_inputs
    samples = np.stack(of_inputs + of_arithmetic)
    return Noise(samples, from_inputs, _deviation(of_arithmetic), from_sums, jump_nearby, jump_here)


def _longest_sum(
    truth: Evaluate, point: Point, expected: np.ndarray, tries: int, rng: np.random.Generator
) -> int:
    """How many inputs share a statistic, such as a mean: one of them moves as many results."""
    longest = 0
    for leaf, x in enumerate(point):
        for position in rng.permutation(x.size)[:tries]:
            moved = list(point)
            moved[leaf] = np.array(x)
            moved[leaf].flat[position] += spread(x) / 16
            count = np.count_nonzero(finite(truth(moved) - expected))
            longest = max(longest, min(int(count), x.size))
    return longest


def _roundings(x: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    """A move of up to two roundings. Equal values round alike, so a constant row stays constant."""
    values, index = np.unique(x, return_inverse=True)
    size = np.where(x == 0, 0, np.maximum(finite(np.abs(x)), spread(x) / 2))
    return 2 * epsilon * size * rng.uniform(-1, 1, values.size)[index.reshape(x.shape)]


def _deviation(samples: list[np.ndarray]) -> np.ndarray:
    """Estimated from the median, which a few jumps do not spoil."""
    return 1.5 * np.median(np.abs(samples), axis=0)
