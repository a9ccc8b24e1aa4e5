"""Decides, from what each norm layer received, what is wrong with its moving statistics."""

import bisect
import collections
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from normjax._layers.pooling import Pool, position_pool
from normjax._ops.moving import MovingStats
from normjax._tools.diagnosis.observing import Call, Site, Summary
from normjax._tools.diagnosis.report import Cause, Diagnosis, LayerDiagnosis

# In standard deviations. docs/diagnose.md has the rates that these give.
_TOLERATED_DISTANCE = 0.35  # weights that still move leave a healthy layer some way behind
_TOLERATED_WITH_PROOF = 0.2  # when the cause is plain: unlike calls, or mostly starting values
_NOISE_MARGIN = 4  # times the squared distance that sampling alone is expected to give
_LEAST_RECORDED_VARIANCE = 0.75  # the share of the variance that batches of 4 see
_EXPLAINED_BY_LAG = 0.6  # the most of the distance that may remain once lag is taken out
_PROVEN_BY_LAG = 0.15  # with no more than this, no other cause is considered


class Positions:
    """Numbers the channels of all batch norms, so that a call can say whose statistics it has."""

    def __init__(self) -> None:
        self._starts = [0]
        self._layers: list[tuple[str, int]] = []

    def pool(self, path: Iterable[Any], moving: MovingStats) -> Pool:
        start = self._starts[-1]
        self._starts.append(start + moving.var.size)
        self._layers.append((dotted(path), moving.var.size))
        return position_pool(moving, start)

    def locate(self, position: int, channels: int) -> tuple[str, int | None]:
        """A layer's path, and its index if it is one of a stack."""
        number = bisect.bisect_right(self._starts, position) - 1
        path, size = self._layers[number]
        return path, None if size == channels else (position - self._starts[number]) // channels


class _Stored(NamedTuple):
    """Moving statistics, flat and in float64."""

    mean: np.ndarray
    var: np.ndarray


class _Seen(NamedTuple):
    """Each channel's statistics over several calls, and the mean's squared error over `var`."""

    count: np.ndarray  # type: ignore[assignment]
    mean: np.ndarray
    var: np.ndarray
    noise: np.ndarray


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def diagnose(batches: Sequence[Sequence[Call]], positions: Positions, *, show: bool) -> Diagnosis:
    """`batches` holds each batch's calls, in order."""
    sites: dict[Any, Site] = {}
    calls: dict[Any, list[tuple[int, Summary]]] = collections.defaultdict(list)
    first_to_overflow = set()
    for batch in batches:
        in_batch = collections.defaultdict(list)
        spoiled = False
        for site, summary in batch:
            channels = summary.channels.var.size
            place: tuple[str, int | None] = (site.path, None)
            if summary.position is not None:
                place = positions.locate(int(summary.position), channels)
            key = (*place, channels)
            sites.setdefault(key, site)
            in_batch[key].append((site.order, summary))
            if not spoiled and not _is_finite(summary.channels):
                first_to_overflow.add(key)
            # Only frozen and running norms use their stored statistics here.
            uses_stored = summary.moving is not None and (site.frozen or summary.momentum is None)
            spoiled |= not _is_finite(summary.channels)
            spoiled |= uses_stored and not _is_usable(summary.moving)
        for key, found in in_batch.items():  # by the trace, as parallel calls may swap places
            calls[key] += enumerate(summary for _, summary in sorted(found, key=lambda f: f[0]))
    if not sites:
        warnings.warn("diagnose met no norm layer, so it has checked nothing.", stacklevel=3)
    with np.errstate(all="ignore"):
        report = Diagnosis(
            tuple(
                _examine(
                    key[0], key[1], site.kind, site.frozen, calls[key], key in first_to_overflow
                )
                for key, site in sites.items()
            )
        )
    if show:
        print(report)
    return report


def _examine(
    path: str,
    index: int | None,
    kind: str,
    frozen: bool,
    calls: list[tuple[int, Summary]],
    overflows: bool,
) -> LayerDiagnosis:
    summaries = [summary for _, summary in calls]
    first, seen = summaries[0], _pooled(summaries)
    resolution = np.finfo(first.channels.var.dtype).eps * np.abs(seen.mean)
    layer = LayerDiagnosis(
        path=path,
        index=index,
        kind=kind,
        frozen=frozen,
        channels=seen.var.size,
        dead_channels=int(np.sum((seen.count > 1) & (np.sqrt(seen.var) <= resolution))),
        epsilon_dominates=sum(int(each.faint_sets) for each in summaries)
        / max(sum(int(each.sets) for each in summaries), 1),
        digits_lost=float(np.log10(1 + max(each.offset for each in summaries))),
        mean=seen.mean,
        var=seen.var,
    )
    if overflows:
        layer = layer._replace(cause="not-finite", evidence="its input holds NaN or inf")
    if first.moving is None:
        return layer
    moving = _Stored(*map(_wide, first.moving))
    layer = layer._replace(moving_mean=moving.mean, moving_var=moving.var.real)
    if not _is_usable(moving):
        evidence = "its moving statistics hold NaN, inf or a negative variance"
        return layer._replace(cause="not-finite", evidence=evidence)
    epsilon = max(float(first.epsilon), np.finfo(np.float64).tiny)
    layer = layer._replace(distance=_distance(seen, moving, epsilon), limit=_limit(seen))
    if overflows or frozen:
        return layer
    if not moving.mean.any() and np.all(moving.var == 1):
        return layer._replace(cause="never-updated", evidence="it still holds mean 0, variance 1")
    if first.momentum is None:  # a running norm, which is the same in training and evaluation
        return layer
    repeats = collections.defaultdict(list)
    for repeat, summary in calls:
        repeats[repeat].append(summary)
    return _compare(layer, seen, repeats, moving, epsilon, float(first.momentum))


def _compare(
    layer: LayerDiagnosis,
    seen: _Seen,
    repeats: Mapping[int, list[Summary]],
    moving: _Stored,
    epsilon: float,
    momentum: float,
) -> LayerDiagnosis:
    """Finds the cause, if any, for a batch norm whose statistics have been updated."""

    def blame(cause: Cause, evidence: str, **changes: Any) -> LayerDiagnosis:
        return layer._replace(cause=cause, evidence=evidence, **changes)

    uses = [use for use in map(_pooled, repeats.values()) if np.any(use.count > 1)]
    if len(uses) > 1:

        def over_uses(values: Iterable[float]) -> float:
            return float(np.sqrt(np.mean(np.square([*values]))))

        best = _Stored(seen.mean, seen.var)  # what recalibration would store
        least = over_uses(_distance(use, best, epsilon) for use in uses)
        if least > (limit := over_uses(_limit(use, _TOLERATED_WITH_PROOF) for use in uses)):
            return blame(
                "shared",
                f"it is called {len(uses)} times, on inputs so unlike that even recalibrated "
                f"statistics would be {least:.2f} away",
                distance=over_uses(_distance(use, moving, epsilon) for use in uses),
                limit=limit,
            )
    assert layer.distance is not None and layer.limit is not None
    if not layer.distance > (limit := _limit(seen, _TOLERATED_WITH_PROOF)):
        return layer
    lag = _lag(seen, moving, epsilon)
    if lag <= 0.5:
        limit = layer.limit
    if layer.distance <= limit:
        return layer
    if lag == 0:
        return blame("shifted", "its inputs are not those that its moving statistics describe")
    evidence = f"the starting values still weigh about {lag:.0%}, at momentum {momentum:.6g}"
    return blame("lagging", evidence, limit=limit)


def _pooled(summaries: Sequence[Summary]) -> _Seen:
    """Leaves out, channel by channel, the calls whose statistics are not finite."""
    count, mean, var = (
        np.stack([*map(_wide, each)]) for each in zip(*(s.channels for s in summaries), strict=True)
    )
    finite = np.isfinite(mean) & np.isfinite(var)
    count, mean, var = (np.where(finite, each, 0) for each in (count.real, mean, var.real))
    total, parts = count.sum(0), np.count_nonzero(count, 0)
    weights = count / np.maximum(total, 1)
    center = (weights * mean).sum(0)
    between = (weights * np.abs(mean - center) ** 2).sum(0)
    spread = (weights * var).sum(0) + between
    # The positions of one image are not independent samples. The scatter of the batches shows it.
    scatter = np.where(spread > 0, between / spread, 0) / np.maximum(parts - 1, 1)
    return _Seen(total, center, spread, np.maximum(scatter, 1 / np.maximum(total, 1)))


def _distance(seen: _Seen, moving: _Stored, epsilon: float, *, own: bool = False) -> float:
    """The root mean square, over channels, of the gaps in mean and in standard deviation.

    The unit is the standard deviation of both together, or with `own` the one that was seen.
    """
    var, stored = seen.var + epsilon, moving.var.real + epsilon
    nearest = np.clip(stored, _LEAST_RECORDED_VARIANCE * var, var)
    in_mean = np.abs(moving.mean - seen.mean) ** 2
    in_std = (np.sqrt(stored) - np.sqrt(nearest)) ** 2
    alive = seen.var / var  # a constant channel gives the same whatever it is divided by
    if own:
        return _over_channels(alive * (in_mean + in_std) / var, seen)
    return _over_channels((in_mean + alive * in_std) / ((var + stored) / 2), seen)


def _limit(seen: _Seen, tolerated: float = _TOLERATED_DISTANCE) -> float:
    # A sample's standard deviation has half the squared error of its mean.
    return _over_channels(tolerated**2 + _NOISE_MARGIN * 1.5 * seen.noise, seen)


def _over_channels(squares: np.ndarray, seen: _Seen) -> float:
    measured = seen.count > 1
    return float(np.sqrt(squares[measured].mean())) if measured.any() else float("nan")


def _lag(seen: _Seen, moving: _Stored, epsilon: float) -> float:
    """The weight of mean 0 and variance 1 whose removal brings the statistics near, or 0."""

    def remaining(weight: float) -> float:
        rest = _Stored(moving.mean / (1 - weight), (moving.var.real - weight) / (1 - weight))
        return _distance(seen, rest, epsilon, own=True)

    def unevenness(weight: float) -> float:
        alive = seen.var > epsilon
        ratios = np.sqrt((moving.var.real[alive] - weight) / seen.var[alive])
        return float(ratios.std() / ratios.mean()) if alive.any() else 0.0

    # No channel's variance can be less than the starting value's weight.
    most = min(float(moving.var.real.min()), 1 - 1e-6)
    weights = [*np.linspace(0, most, 50), *(1 - np.geomspace(1 - most, 1, 50))]
    best = min((weight for weight in weights if weight <= most), key=remaining)
    left = np.divide(remaining(best), remaining(0))
    # Inputs that were only scaled up can pass for lag, but they change every channel alike.
    scaled = left > _PROVEN_BY_LAG and unevenness(best) > 1.5 * unevenness(0) + 0.05
    return float(best) if left < _EXPLAINED_BY_LAG and not scaled else 0.0


def _wide(array: Any) -> np.ndarray:
    return np.ravel(array).astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _is_finite(moments: Any) -> bool:
    return bool(np.isfinite(_wide(moments.mean)).all() and np.isfinite(_wide(moments.var)).all())


def _is_usable(moving: Any) -> bool:
    return _is_finite(moving) and bool(np.all(_wide(moving.var).real >= 0))
