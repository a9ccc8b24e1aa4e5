"""Checks that forward and reverse mode are transposes: `u · (J v) = (Jᵀ u) · v`."""

from collections.abc import Collection

import numpy as np

from normjax.verify._numbers.judgement import Hint, Judgement, Worst
from normjax.verify._numbers.measures import Point, make_probes, rms
from normjax.verify._numbers.precision import floor
from normjax.verify._numbers.runnable import Runnable


def judge_agreement(
    function: Runnable,
    point: Point,
    outputs: np.ndarray,
    leaf: int,
    of_modes: Collection[Judgement],
    rng: np.random.Generator,
) -> Judgement:
    """`of_modes` holds the leaf's judgements in reverse and in forward mode."""
    cotangent = function.round_output(make_probes(outputs, rng)[0] / 16)
    tangent = function.round_input(leaf, make_probes(point[leaf].ravel(), rng)[0] / 16)

    def measure(factor: float) -> tuple[float, float, float]:
        """Both sides of the equation, and the size of their terms. `factor` varies the rounding."""
        u = function.round_output(factor * cotangent)
        v = function.round_input(leaf, factor * tangent)
        forward = (u * function.push(point, leaf, v))[np.isfinite(outputs)] / factor**2
        reverse = function.pull(point, u)[0][leaf] * v / factor**2
        size = np.linalg.norm(forward) + np.linalg.norm(reverse)
        return float(forward.sum()), float(reverse.sum()), float(size)

    forward, reverse, size = measure(1.0)
    error = abs(forward - reverse) / size if size else 0.0
    resolution = 4 * floor(function.epsilon())
    worst = Worst(actual=forward, expected=reverse)
    # Two modes that are each right agree, but for rounding and their conventions at kinks.
    if error <= resolution or all(each.verdict == "pass" for each in of_modes):
        return Judgement("pass", error, resolution, worst, "each other")

    gaps = np.zeros(8)
    for sample in range(gaps.size):
        forward, reverse, _ = measure(rng.uniform(0.7, 1))
        gaps[sample] = forward - reverse
    resolution += 8 * rms(gaps - gaps.mean()) / size
    measured = Judgement("pass", error, resolution, worst, "each other")
    if not np.isfinite(error):
        return measured.ruled("inconclusive", Hint())
    if error > resolution + sum(each.resolution or 0 for each in of_modes):
        return measured.ruled("fail", Hint("forward and reverse mode disagree."))
    return measured
