"""Checks a gradient at a tie or a kink, where any mixture of the gradients around it is right.

Along a direction that keeps a tie, all those gradients have one slope, and across a single kink
they have two. A mixture's slope lies between them. Equal inputs moved together give the first kind
of direction, and one input alone the second. Where the slopes take more values, nothing is claimed.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from normjax.verify._numbers.judgement import Hint, Judgement, Worst
from normjax.verify._numbers.measures import Packing, Point, dot, finite, join, reach, rms
from normjax.verify._numbers.precision import EPSILON64, epsilon_of, floor
from normjax.verify._numbers.runnable import Runnable

_PAIRS = 8  # of points on opposite sides
_SUSPECTS = 3  # of each kind of direction, get a closer look


class Kinks:
    """The gradients that `trusted` gives around a point. All leaves are joined into one vector."""

    def __init__(
        self, trusted: Runnable, point: Point, cotangent: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._trusted = trusted
        self._cotangent = cotangent
        self._rng = rng
        self._packing = Packing(x.shape for x in point)
        self._x = join(point)
        self._leaf_of = np.repeat(np.arange(len(point)), [x.size for x in point])
        self._outputs = trusted.pull(point, cotangent)[1]
        self._is_continuous = True

        fraction = 2.0**-24 if trusted.epsilon() == EPSILON64 else 2.0**-12
        units = []
        for x, dtype in zip(point, trusted.dtypes, strict=True):
            least = 2 * epsilon_of(dtype) * np.abs(finite(x))
            units.append(np.maximum(fraction * reach(x, move_zeros=True), least))
        self._unit = join(units)

    def refute(self, actual: np.ndarray, epsilon: float) -> dict[int, Judgement]:
        """A failure for each leaf whose part of the gradient `actual` is no mixture."""
        samples = np.stack(list(self._gradients_around(1)))
        largest = np.abs(np.vstack([samples, actual])).max(axis=0)
        size = join([part + rms(part) for part in self._packing.split(largest)])
        tolerance = max(0.01, floor(epsilon)) * (size + 1e-4 * rms(samples))
        if not np.any(np.abs(samples - actual) > tolerance):
            return {}
        samples = np.vstack([samples, *self._gradients_around(_PAIRS - 1)])
        if not self._is_continuous or not np.isfinite(samples).all():
            return {}

        failures: dict[int, Judgement] = {}
        for direction in self._suspects(samples, actual, tolerance):
            positions = np.flatnonzero(direction)
            leaves, firsts = np.unique(self._leaf_of[positions], return_index=True)
            if failures.keys() >= set(leaves):
                continue
            gradients = itertools.chain(samples, self._gradients_around(5 * _PAIRS, direction))
            slopes = np.array([dot(gradient, direction) for gradient in gradients])
            claimed = float(actual @ direction)
            margin = float(np.linalg.norm(tolerance * direction))
            if _excess(slopes[:, None], claimed, margin)[0] > 1:
                for position in positions[firsts]:
                    leaf, index = self._packing.locate(position)
                    failures[leaf] = _failure(claimed, slopes, margin, positions.size, index)
        return failures

    def _gradients_around(
        self, pairs: int, towards: np.ndarray | float = 0.0
    ) -> Iterator[np.ndarray]:
        """The gradients at random points close by, of which the first lean `towards` a side."""
        output_size = np.abs(self._outputs) + (rms(self._outputs) or 1)
        for lean in 3 * np.linspace(1, 0, pairs, endpoint=False) ** 4:
            # Leaves move by different amounts, so that either side of a tie between them can win.
            sizes = (4 ** self._rng.uniform(-1, 0, len(self._packing.shapes)))[self._leaf_of]
            move = self._unit * (sizes * self._rng.normal(0, 0.5, self._x.size) + lean * towards)
            for x in (self._x + move, self._x - move):
                gradients, outputs = self._trusted.pull(self._packing.split(x), self._cotangent)
                if np.any(np.abs(outputs - self._outputs) > 0.02 * output_size):
                    self._is_continuous = False
                yield join(gradients)

    def _suspects(
        self, samples: np.ndarray, actual: np.ndarray, tolerance: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Directions along which the samples so far speak against `actual`."""
        (where,) = np.nonzero(np.any(np.abs(samples - actual) > tolerance, axis=0))
        x, ones = self._x[where], np.ones(where.size)
        varies = np.ptp(samples[:, where], axis=0) > tolerance[where]
        # Elements move alone, or with those of equal size, or with those of equal value.
        for keys, signs in ((where, ones), (np.abs(x), np.sign(x)), (x, ones)):
            _, groups = np.unique(keys, return_inverse=True)
            slopes = np.stack([np.bincount(groups, signs * sample[where]) for sample in samples])
            claimed = np.bincount(groups, signs * actual[where])
            margin = np.sqrt(np.bincount(groups, tolerance[where] ** 2))
            excess = _excess(slopes, claimed, margin) * (np.bincount(groups, varies) > 0)
            for group in np.argsort(-excess)[:_SUSPECTS]:
                if excess[group] > 1:
                    direction = np.zeros_like(self._x)
                    direction[where] = signs * (groups == group)
                    yield direction


def _excess(
    slopes: np.ndarray, claimed: np.ndarray | float, margin: np.ndarray | float
) -> np.ndarray:
    """How far each claimed slope lies outside its column's one or two values, in margins."""
    low, high = slopes.min(axis=0), slopes.max(axis=0)
    is_simple = np.all(np.minimum(slopes - low, high - slopes) <= margin, axis=0)
    # Rounding can restore a tie in a few samples, which then share the fault.
    is_simple |= np.mean(np.abs(slopes - np.median(slopes, axis=0)) <= margin, axis=0) >= 0.8
    passes_nothing = (high - low > margin) & (np.abs(claimed) <= margin)  # as relu does at 0
    outside = np.maximum(low - claimed, claimed - high) / (2 * margin)
    return np.where(is_simple & ~passes_nothing, outside, 0)


def _failure(
    claimed: float, slopes: np.ndarray, margin: float, count: int, index: tuple[int, ...]
) -> Judgement:
    low, high = float(slopes.min()), float(slopes.max())
    nearest = float(np.clip(claimed, low, high))
    what = f"the sum over the {count} tied elements" if count > 1 else "this element's"
    right = f"between {low:.4g} and {high:.4g}" if high - low > margin else f"{nearest:.4g}"
    hint = Hint(
        f"it is no subgradient. The input lies on a tie or a kink, where {what} must be {right}, "
        f"but is {claimed:.4g}."
    )
    error = abs(claimed - nearest) / (abs(nearest) + rms(slopes) or 1)
    return Judgement("fail", error, None, Worst(index, claimed, nearest), "its neighbours", hint)
