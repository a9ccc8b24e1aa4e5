"""How far a layer's moving statistics are from those of its inputs, in standard deviations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from normjax._tools.diagnosis.summaries import Summary

# docs/evidence/diagnose.md has the rates that these give.
TOLERATED_DISTANCE = 0.35  # weights that still move leave a healthy layer some way behind
TOLERATED_WITH_PROOF = 0.2  # when the cause is plain: unlike calls, or mostly starting values
_NOISE_MARGIN = 4  # times the squared distance that sampling alone is expected to give
_LEAST_RECORDED_VARIANCE = 0.75  # the share of the variance that batches of 4 see


class StoredStatistics(NamedTuple):
    """Moving statistics, flat and in float64."""

    mean: np.ndarray
    var: np.ndarray


class Seen(NamedTuple):
    """Each channel's statistics over several calls."""

    count: np.ndarray  # type: ignore[assignment]
    mean: np.ndarray
    var: np.ndarray
    noise: np.ndarray  # the mean's squared error, over `var`
    between: np.ndarray  # the share of `var` that lies between the calls, and not within them


def pooled(summaries: Sequence[Summary]) -> Seen:
    """Leaves out, channel by channel, the calls whose statistics are not finite."""
    count, mean, var = (
        np.stack([*map(wide, each)]) for each in zip(*(s.channels for s in summaries), strict=True)
    )
    finite = np.isfinite(mean) & np.isfinite(var)
    count, mean, var = (np.where(finite, each, 0) for each in (count.real, mean, var.real))
    total, parts = count.sum(0), np.count_nonzero(count, 0)
    weights = count / np.maximum(total, 1)
    center = (weights * mean).sum(0)
    between = (weights * np.abs(mean - center) ** 2).sum(0)
    spread = (weights * var).sum(0) + between
    share = np.where(spread > 0, between / spread, 0)
    # The positions of one image are not independent samples. The scatter of the batches shows it.
    noise = np.maximum(share / np.maximum(parts - 1, 1), 1 / np.maximum(total, 1))
    return Seen(total, center, spread, noise, share)


def distance(seen: Seen, moving: StoredStatistics, epsilon: float, *, own: bool = False) -> float:
    """The root mean square, over channels, of the gaps in mean and in standard deviation.

    The unit is the standard deviation of both together, or with `own` the one that was seen.
    """
    var, stored = seen.var + epsilon, moving.var.real + epsilon
    nearest = np.clip(stored, _LEAST_RECORDED_VARIANCE * var, var)
    in_mean = np.abs(moving.mean - seen.mean) ** 2
    in_std = (np.sqrt(stored) - np.sqrt(nearest)) ** 2
    alive = seen.var / var  # a constant channel gives the same whatever it is divided by
    if own:
        return over_channels(alive * (in_mean + in_std) / var, seen)
    return over_channels((in_mean + alive * in_std) / ((var + stored) / 2), seen)


def limit(seen: Seen, tolerated: float = TOLERATED_DISTANCE) -> float:
    # A sample's standard deviation has half the squared error of its mean.
    return over_channels(tolerated**2 + _NOISE_MARGIN * 1.5 * seen.noise, seen)


def over_channels(squares: np.ndarray, seen: Seen) -> float:
    measured = seen.count > 1
    return float(np.sqrt(squares[measured].mean())) if measured.any() else float("nan")


def wide(array: Any) -> np.ndarray:
    return np.ravel(array).astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def is_finite(moments: Any) -> bool:
    return bool(np.isfinite(wide(moments.mean)).all() and np.isfinite(wide(moments.var)).all())


def is_usable(moving: Any) -> bool:
    return is_finite(moving) and bool(np.all(wide(moving.var).real >= 0))
