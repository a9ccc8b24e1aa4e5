"""Decides, from what one norm layer received, what is wrong with its moving statistics."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from normjax._tools.diagnosis import distances
from normjax._tools.diagnosis.distances import (
    TOLERATED_WITH_PROOF,
    Seen,
    StoredStatistics,
    distance,
    pooled,
)
from normjax._tools.diagnosis.observing import Received
from normjax._tools.diagnosis.rows import Cause, LayerDiagnosis

_EXPLAINED_BY_LAG = 0.6  # the most of the distance that may remain once lag is taken out
_PROVEN_BY_LAG = 0.15  # with no more than this, no other cause is considered
# What other libraries store in place of a variance, and the power of it that each is.
_MISTAKEN_FOR_VARIANCES = {"standard deviations": 0.5, "reciprocal standard deviations": -0.5}
_STORED_SCATTER = 0.02  # of a healthy layer's stored deviations, relatively


def examine(received: Received) -> LayerDiagnosis:
    """A layer's row. Whether an input that is not finite is this layer's fault is decided later."""
    site, summaries = received.site, received.summaries
    first, seen = summaries[0], pooled(summaries)
    resolution = np.finfo(first.channels.var.dtype).eps * np.abs(seen.mean)
    layer = LayerDiagnosis(
        path=received.member.path,
        index=received.member.index,
        kind=site.kind,
        frozen=site.frozen,
        channels=seen.var.size,
        dead_channels=int(np.sum((seen.count > 1) & (np.sqrt(seen.var) <= resolution))),
        epsilon_dominates=sum(int(each.faint_sets) for each in summaries)
        / max(sum(int(each.sets) for each in summaries), 1),
        digits_lost=float(np.log10(1 + max(each.offset for each in summaries))),
        mean=seen.mean,
        var=seen.var,
    )
    if first.moving is None:
        return layer
    moving = StoredStatistics(*map(distances.wide, first.moving))
    layer = layer._replace(moving_mean=moving.mean, moving_var=moving.var.real)
    if not distances.is_usable(moving):
        evidence = "its moving statistics hold NaN, inf or a negative variance"
        return layer._replace(cause="not-finite", evidence=evidence)
    epsilon = max(float(first.epsilon), np.finfo(np.float64).tiny)
    layer = layer._replace(distance=distance(seen, moving, epsilon), limit=distances.limit(seen))
    if site.frozen:
        return layer
    if not moving.mean.any() and np.all(moving.var == 1):
        return layer._replace(cause="never-updated", evidence="it still holds mean 0, variance 1")
    if not received.follows_batches:  # a running norm, which is the same in training and evaluation
        return layer
    return _compare(layer, received, seen, moving, epsilon)


def _compare(
    layer: LayerDiagnosis, received: Received, seen: Seen, moving: StoredStatistics, epsilon: float
) -> LayerDiagnosis:
    """Finds the cause, if any, for a batch norm whose statistics have been updated."""

    def blame(cause: Cause, evidence: str, **changes: Any) -> LayerDiagnosis:
        return layer._replace(cause=cause, evidence=evidence, **changes)

    uses = [use for use in map(pooled, received.uses.values()) if np.any(use.count > 1)]
    if len(uses) > 1:
        best = StoredStatistics(seen.mean, seen.var)  # what recalibration would store
        least = _rms(distance(use, best, epsilon) for use in uses)
        limit = _rms(distances.limit(use, TOLERATED_WITH_PROOF) for use in uses)
        if least > limit:
            return blame(
                "shared",
                f"it is called {len(uses)} times, on inputs so unlike that even recalibrated "
                f"statistics would be {least:.2f} away",
                distance=_rms(distance(use, moving, epsilon) for use in uses),
                limit=limit,
            )
    assert layer.distance is not None and layer.limit is not None
    limit = distances.limit(seen, TOLERATED_WITH_PROOF)
    if not layer.distance > limit:
        return layer
    mistaken = _mistaken_for_variances(seen, moving, epsilon)
    if mistaken:
        evidence = f"its moving means fit its inputs, but its variances match their {mistaken}"
        return blame("shifted", evidence, limit=limit)
    momentum = float(received.summaries[0].momentum)
    can_lag = momentum > 0 and not received.site.debiased
    lag = _lag(seen, moving, epsilon) if can_lag else 0.0
    if lag <= 0.5:
        limit = layer.limit
    if layer.distance <= limit:
        return layer
    if lag == 0:
        return blame("shifted", "its inputs are not those that its moving statistics describe")
    return blame(
        "lagging",
        f"its moving statistics look like its inputs' mixed with {lag:.0%} of mean 0 and "
        f"variance 1, at momentum {momentum:.6g}",
        limit=limit,
    )


def _lag(seen: Seen, moving: StoredStatistics, epsilon: float) -> float:
    """The weight of mean 0 and variance 1 whose removal brings the statistics near, or 0."""

    def remaining(weight: float) -> float:
        rest = StoredStatistics(
            moving.mean / (1 - weight), (moving.var.real - weight) / (1 - weight)
        )
        return distance(seen, rest, epsilon, own=True)

    def unevenness(weight: float) -> float:
        alive = seen.var > epsilon
        ratios = np.sqrt((moving.var.real[alive] - weight) / seen.var[alive])
        return float(ratios.std() / ratios.mean()) if alive.any() else 0.0

    # No channel's variance can be less than the starting value's weight.
    most = min(float(moving.var.real.min()), 1 - 1e-6)
    weights = [*np.linspace(0, most, 50), *(1 - np.geomspace(1 - most, 1, 50))]
    best = float(min((weight for weight in weights if weight <= most), key=remaining))
    left = np.divide(remaining(best), remaining(0))
    # Inputs that were only scaled up can pass for lag, but they change every channel alike.
    scaled = left > _PROVEN_BY_LAG and unevenness(best) > 1.5 * unevenness(0) + 0.05
    if (
        left < _EXPLAINED_BY_LAG
        and not scaled
        and _means_allow(seen, moving, epsilon, best)
        and _variances_allow(seen, moving, epsilon, best)
    ):
        return best
    return 0.0


def _means_allow(seen: Seen, moving: StoredStatistics, epsilon: float, lag: float) -> bool:
    """Lag shrinks the means as it does the variances, so taking it out must not spoil them."""
    before = _gap_in_means(seen, moving.mean, epsilon)
    after = _gap_in_means(seen, moving.mean / (1 - lag), epsilon)
    # Taking lag out also magnifies the noise in what was stored.
    return after <= max(1.5 * before, distances.limit(seen, 0.1))


def _variances_allow(seen: Seen, moving: StoredStatistics, epsilon: float, lag: float) -> bool:
    """Nor may it spoil the variances, as it does for inputs that were only moved away from 0."""

    def gap(var: np.ndarray) -> float:
        return distance(seen, StoredStatistics(seen.mean, var), epsilon, own=True)

    after = gap((moving.var.real - lag) / (1 - lag))
    return after <= max(1.5 * gap(moving.var), distances.limit(seen))


def _mistaken_for_variances(seen: Seen, moving: StoredStatistics, epsilon: float) -> str | None:
    """What the stored variances match instead, if the means are right and lag fits no better."""
    alive = (seen.var > epsilon) & (seen.count > 1)
    if not alive.any() or _gap_in_means(seen, moving.mean, epsilon) > distances.limit(seen):
        return None
    var, stored = seen.var[alive] + epsilon, moving.var.real[alive] + epsilon

    def misfit(expected: np.ndarray) -> float:
        return _rms(np.log(stored / expected))

    sampling = 2 * np.sqrt(np.mean(seen.noise[alive]) / 2)  # of a deviation, relatively
    scatter = sampling + _STORED_SCATTER
    of_lag = min(misfit(lag + (1 - lag) * var) for lag in np.linspace(0, 1, 201))
    for name, power in _MISTAKEN_FOR_VARIANCES.items():
        found = misfit(var**power)
        if found > min(misfit(var) / 2, 3 * scatter):
            continue
        # Where channels are alike, some lag always fits. Only chance would make it fit exactly.
        bias = abs(np.mean(np.log(stored / var**power)))
        is_exact = found < scatter and bias < sampling / np.sqrt(var.size) + _STORED_SCATTER
        if is_exact or found < of_lag:
            return name
    return None


def _gap_in_means(seen: Seen, mean: np.ndarray, epsilon: float) -> float:
    return distance(seen, StoredStatistics(mean, seen.var), epsilon, own=True)


def _rms(values: Iterable[float]) -> float:
    return float(np.sqrt(np.mean(np.square([*values]))))
