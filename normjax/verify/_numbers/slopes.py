"""Measures a function's slopes by finite differences, with an estimate of their error.

Seven evaluations along a move give each output a sixth-order slope. Their fifth and sixth
differences estimate that slope's error, be it from rounding, curvature or a kink.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from normjax.verify._numbers.measures import Point, rms, spread, thinned
from normjax.verify._numbers.runnable import Runnable

_OFFSETS = (-3, -2, -1, 1, 2, 3)  # the weight of offset 0 is implied: values are relative to it
_SLOPE = np.array([-1, 9, -45, 45, -9, 1]) / 60
_FIFTH = np.array([-1, 4, -5, 5, -4, 1]) / np.sqrt(84)
_SIXTH = np.array([1, -6, 15, 15, -6, 1]) / np.sqrt(924)
# Scaled so that, for white noise, the two differences together are as large as the slope's error.
_WEIGHTS = np.vstack([_SLOPE, np.linalg.norm(_SLOPE) * np.stack([_FIFTH, _SIXTH]) / np.sqrt(2)])


@dataclasses.dataclass(frozen=True)
class Slope:
    move: np.ndarray  # of the leaf, flat
    change: np.ndarray  # of each output, for one move
    noise: np.ndarray  # the standard error of that
    rounding: np.ndarray  # the part of the noise that the output's own dtype explains
    has_moved: np.ndarray  # for each output


class Slopes:
    """The slopes of `function` in one leaf, around one point.

    Attributes:
        length: How far to move each element, for the least noise in a slope.
        noise: The standard error of an output's change at that length.
        relative_noise: The same, relative to a typical change.
        is_flat: Whether no output moves at all.
    """

    def __init__(
        self,
        function: Runnable,
        point: Point,
        leaf: int,
        dtype: np.dtype,  # that the moved leaf must be exact in
        floor: float,  # the relative error that the caller ignores
        rng: np.random.Generator,
    ) -> None:
        self.point = point
        self.leaf = leaf
        self.dtype = dtype
        self.x = point[leaf].ravel()
        self.centre = function.values(point)
        self._function = function
        self._epsilon = function.epsilon()
        self._rng = rng
        self.length = spread(self.x) / 2
        self.noise = self.relative_noise = np.inf
        self.is_flat = False
        self._choose_length(floor)

    def direction(self) -> np.ndarray:
        return random_signs(self.x.size, self._rng)

    def along(self, move: np.ndarray) -> Slope:
        (where,) = np.nonzero(np.isfinite(self.x) & (move != 0))
        x = self.x[where]
        exact = self._exact(x, move[where])

        shifted, point = self.x.copy(), list(self.point)
        changes = np.empty((len(_OFFSETS), self.centre.size))
        for row, offset in enumerate(_OFFSETS):
            shifted[where] = x + offset * exact
            point[self.leaf] = shifted.reshape(self.point[self.leaf].shape)
            np.subtract(self._function.values(point), self.centre, out=changes[row])

        change, fifth, sixth = np.einsum("ij,jk", _WEIGHTS, changes)
        rounding = 0.3 * self._epsilon * (np.abs(self.centre) + 3 * np.abs(change))
        noise = np.maximum(np.hypot(fifth, sixth), rounding)
        noise[~np.isfinite(noise)] = np.inf
        has_moved = (changes[0] != 0) | (changes[-1] != 0) | (change != 0)
        move = np.zeros_like(self.x)
        move[where] = exact
        return Slope(move, change, noise, rounding, has_moved & np.isfinite(self.centre))

    def rough_derivative(self, position: int) -> np.ndarray:
        """The outputs' derivative in one element, from two evaluations."""
        # The best length goes as the cube root of epsilon here, and as the seventh root in `along`.
        length = self.length * self._epsilon ** (1 / 3 - 1 / 7)
        move = self._exact(self.x[position], np.array(length))
        sides = []
        for sign in (1, -1):
            point = list(self.point)
            point[self.leaf] = np.array(self.point[self.leaf])
            point[self.leaf].flat[position] += sign * move
            sides.append(self._function.values(point))
        return (sides[0] - sides[1]) / (2 * move)

    def _exact(self, x: np.ndarray, move: np.ndarray) -> np.ndarray:
        """The move in whole multiples of x's spacing, which makes every evaluation point exact."""
        info = jnp.finfo(self.dtype)
        exponent = np.frexp(np.abs(x) + 4 * np.abs(move))[1] - 1
        spacing = np.ldexp(float(info.eps), np.maximum(exponent, info.minexp))
        return np.copysign(np.maximum(np.round(np.abs(move) / spacing), 1) * spacing, move)

    def _choose_length(self, floor: float) -> None:
        """Tries ever shorter moves, until rounding outweighs curvature."""
        direction, length = self.direction(), self.length
        shortest = self._epsilon * max(spread(self.x), float(np.median(np.abs(self.x))))
        slope = self.along(length * direction)
        watched = slope.has_moved
        if not watched.any():
            self.noise, self.relative_noise, self.is_flat = 0.0, 0.0, True
            return
        for _ in range(19):
            noise = quantile(slope.noise[watched], 0.95)
            if noise / length < self.noise / self.length:
                signal = rms(slope.change[watched & (slope.noise <= noise)])
                self.length, self.noise = length, noise
                self.relative_noise = noise / signal if signal else np.inf
            elif self.relative_noise < 0.1:  # past the best length
                return
            length /= 4
            if length < shortest or self.relative_noise < 1e-3 * floor:
                return
            slope = self.along(length * direction)


def random_signs(count: int, rng: np.random.Generator) -> np.ndarray:
    """Values of either sign, from 0.5 to 1 in size."""
    signed = rng.uniform(-0.5, 0.5, count)
    return signed + np.copysign(0.5, signed)


def quantile(values: np.ndarray, level: float) -> float:
    if not values.size:
        return 0.0
    return float(np.quantile(thinned(values, 8192), level, method="higher"))
