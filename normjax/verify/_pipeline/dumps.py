"""The check of a dump. The kernel cannot be run again, so all that is run is the reference."""

import functools
from collections.abc import Sequence

import numpy as np

from normjax.verify._inputs.dump import Dump
from normjax.verify._numbers.judgement import Cause, Hint, Judgement
from normjax.verify._numbers.kinks import Kinks
from normjax.verify._numbers.measures import (
    Packing,
    Point,
    dot,
    join,
    largest_error,
    natural_scale,
    spread,
)
from normjax.verify._numbers.precision import EPSILON32, epsilon_of
from normjax.verify._numbers.rounding import Rounding
from normjax.verify._numbers.row_factors import describe_row_factors
from normjax.verify._programs.runner import Runner
from normjax.verify._programs.versions import Versions, attempt
from normjax.verify._report import OUTPUT, Report

_MOST_ELEMENTS = 8192  # for a reference without autodiff, which is run twice for each
_AS_FOR_ONES = Hint("the cotangent is ignored: this is the gradient for a cotangent of ones.")


def check_dump(dump: Dump) -> Report:
    bench = _Bench(dump)
    gradients = _judge_gradients(bench)
    outputs, output_error = _judge_outputs(bench)
    findings = [each.as_finding(dump.names[leaf], "reverse") for leaf, each in gradients.items()]
    findings += [each.as_finding(OUTPUT, "values") for each in outputs]
    return Report(tuple(findings), tuple(dump.notes), output_error)


class _Bench:
    """A dump, and the versions of the reference to hold it against."""

    def __init__(self, dump: Dump) -> None:
        self.dump = dump
        self.native = dump.reference
        self.point = [np.asarray(x).astype(np.float64) for x in self.native.examples]
        self.rng = np.random.default_rng(0)
        self.has_autodiff = self.native.is_traceable or bool(attempt(self._in_reverse_mode))
        if self.has_autodiff and dump.gradients:
            wide = Versions(self.native, self.point, ["reverse"]).wide
            self.exact = wide or self._in_reverse_mode()
        else:
            self.exact = Versions(self.native, self.point, []).wide or self.native
        given = max(map(epsilon_of, dump.dtypes))
        self.epsilon = max(given, self.exact.epsilon(), self.exact.constant_epsilon())

    def _in_reverse_mode(self) -> Runner:
        return self.native.tried(self.point, ["reverse"])

    def joined(self, arrays: Sequence[np.ndarray | None]) -> np.ndarray:
        """Arrays like the outputs as one vector, with zeros for None."""
        pairs = zip(arrays, self.native.packing.shapes, strict=True)
        return join([np.zeros(shape) if x is None else x.astype(float) for x, shape in pairs])

    def true_gradient(self, cotangent: np.ndarray, point: Point) -> np.ndarray:
        if self.has_autodiff:
            return join(self.exact.pull(point, cotangent)[0])
        return _gradient_by_differences(self.exact, cotangent, point)

    def plain_gradient(self, cotangent: np.ndarray, point: Point) -> np.ndarray:
        return join(self.native.pull(point, cotangent)[0])


def _judge_outputs(bench: _Bench) -> tuple[list[Judgement], float | None]:
    """A judgement for each output that was given, and their largest error."""
    if all(each is None for each in bench.dump.outputs):
        return [], None
    rounding = Rounding(
        bench.exact.values,
        bench.native.values,
        bench.point,
        bench.dump.dtypes,
        bench.epsilon,
        bench.rng,
    )
    outputs = [None if y is None else y.astype(float) for y in bench.dump.outputs]
    errors = []
    for actual, expected in zip(
        outputs, bench.native.packing.split(rounding.expected), strict=True
    ):
        if actual is not None and actual.size:
            errors.append(largest_error(actual.ravel(), expected.ravel()))
    return rounding.judge_outputs(outputs, bench.native.packing), max(errors, default=None)


def _judge_gradients(bench: _Bench) -> dict[int, Judgement]:
    dump, point = bench.dump, bench.point
    claimed = {}
    for leaf, name in enumerate(dump.names):
        if name in dump.gradients:
            claimed[leaf] = dump.gradients[name].astype(float)
    cotangent = bench.joined(dump.cotangents)
    if not claimed or not cotangent.any():
        hint = Hint("the cotangent is all zeros, which hides every error. Use a random one.")
        return dict.fromkeys(claimed, Judgement("inconclusive", hint=hint))

    truth = functools.partial(bench.true_gradient, cotangent)
    if bench.has_autodiff:
        baseline = functools.partial(bench.plain_gradient, cotangent)
        rounding = Rounding(truth, baseline, point, dump.dtypes, bench.epsilon, bench.rng)
    else:  # each gradient is slow, and good to about float32
        epsilon = max(bench.epsilon, EPSILON32)
        rounding = Rounding(truth, None, point, dump.dtypes, epsilon, bench.rng, pairs=1)

    values = bench.exact.values(point, "reverse" if bench.has_autodiff else "values")
    columns = Packing(x.shape for x in point).columns
    actual, judgements = rounding.expected.copy(), {}
    for leaf, gradient in claimed.items():
        actual[columns[leaf]] = gradient.ravel()
        natural = float(np.abs(cotangent).mean()) * natural_scale(values, point[leaf])
        judgement = rounding.judge(gradient, columns[leaf], natural, point[leaf])
        if judgement.verdict == "fail" and _ignores_the_cotangent(bench, gradient, columns[leaf]):
            judgement = judgement.ruled("fail", _AS_FOR_ONES)
        is_smooth = judgement.hint.cause != Cause.KINK
        if judgement.verdict == "pass" and is_smooth and bench.epsilon > EPSILON32:
            expected = rounding.expected[columns[leaf]].reshape(gradient.shape)
            hint = describe_row_factors(gradient, expected)
            judgement = judgement.ruled("inconclusive", hint) if hint else judgement
        judgements[leaf] = judgement
    return _review_kinks(bench, judgements, actual, cotangent)


def _ignores_the_cotangent(bench: _Bench, gradient: np.ndarray, columns: slice) -> bool:
    cotangents = bench.dump.cotangents
    ones = bench.joined([None if each is None else np.ones(each.shape) for each in cotangents])
    for_ones = bench.true_gradient(ones, bench.point)[columns]
    if np.array_equal(ones, bench.joined(cotangents)) or not for_ones.any():
        return False
    return largest_error(gradient.ravel(), for_ones) < max(1e-4, 2 * bench.epsilon)


def _review_kinks(
    bench: _Bench, judgements: dict[int, Judgement], actual: np.ndarray, cotangent: np.ndarray
) -> dict[int, Judgement]:
    on_kinks = [leaf for leaf, each in judgements.items() if each.hint.cause == Cause.KINK]
    if not on_kinks:
        return judgements
    if not bench.has_autodiff:
        hint = Hint("the input lies on a kink, and the reference has no autodiff to judge it by.")
        return judgements | {
            leaf: judgements[leaf].ruled("inconclusive", hint) for leaf in on_kinks
        }
    failures = Kinks(bench.exact, bench.point, cotangent, bench.rng).refute(actual, bench.epsilon)
    return judgements | {leaf: failures[leaf] for leaf in on_kinks if leaf in failures}


def _gradient_by_differences(reference: Runner, cotangent: np.ndarray, point: Point) -> np.ndarray:
    """The gradient of a NumPy function, one element at a time."""
    count = sum(x.size for x in point)
    if count > _MOST_ELEMENTS or reference.epsilon() >= EPSILON32:
        raise ValueError(
            "A reference that neither JAX nor PyTorch can differentiate must work in float64, on "
            f"at most {_MOST_ELEMENTS} input elements, but got {count} elements and an epsilon of "
            f"{reference.epsilon():.0e}. Write it with jax.numpy, or dump a smaller case."
        )
    moved: list = [x.copy() for x in point]

    def outputs() -> np.ndarray:  # not through the runner, which would copy every leaf to a device
        return join([np.array(y) for y in reference.function(moved)])

    slopes = []
    for x in moved:
        typical = spread(x)
        for position, value in enumerate(x.ravel().tolist()):
            move = 2.0**-18 * min(typical, max(abs(value), typical / 64))
            x.flat[position] = value + move
            above = outputs()
            x.flat[position] = value - move
            below = outputs()
            x.flat[position] = value
            slopes.append(dot(above - below, cotangent) / ((value + move) - (value - move)))
    return np.array(slopes)
