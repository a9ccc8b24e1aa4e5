"""Finds out which other ways of running a function work."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax import Array

from normjax.verify._numbers.measures import Point, rms
from normjax.verify._numbers.runnable import Mode, Run
from normjax.verify._programs import traces
from normjax.verify._programs.replay import FLOAT32, FLOAT64, Replay, replay
from normjax.verify._programs.runner import FlatFunction, Runner

T = TypeVar("T")


def attempt(build: Callable[[], T]) -> T | None:
    """Nobody wrote the function to run this way, so an error only means that it does not."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return build()
    except Exception:
        return None


class Versions:
    """A function as it was written, which is called `native`, and other versions of it.

    Each is built when it is first needed, and is None unless it runs in all of `modes`.
    """

    def __init__(self, native: Runner, point: Point, modes: Sequence[Mode]) -> None:
        self.native = native
        self._point = point
        self._modes = modes

    @functools.cached_property
    def wide(self) -> Runner | None:
        """The function with its own rules, as wide as it goes."""
        for dtypes, widen in self._ways_to_widen():
            runner = attempt(functools.partial(self._widened, dtypes, widen))
            if runner is not None:
                return runner
        return None

    @functools.cached_property
    def wider(self) -> Runner | None:
        """`wide`, if its values are more exact than the native ones."""
        if self.wide is not None and self.wide.epsilon() < self.native.epsilon():
            return self.wide
        return None

    @functools.cached_property
    def replayed(self) -> Runner | None:
        """The native trace with its own rules and its constants as they are, in float64."""
        if not self.native.is_transparent() or self._widest_dtype != FLOAT64:
            return None
        return self.if_it_runs(lambda: self._in_float64)

    @functools.cached_property
    def unstopped(self) -> Runner | None:
        """The widest version with its rules, but without its stop_gradients."""
        return self.rewritten(self.wider or self.native, Replay(keep_rules=True))

    def rewritten(self, version: Runner, how: Replay) -> Runner | None:
        return self.if_it_runs(lambda: version.rewritten(how))

    def if_it_runs(self, build: Callable[[], Runner]) -> Runner | None:
        return attempt(lambda: build().tried(self._point, self._modes))

    @functools.cached_property
    def _widest_dtype(self) -> np.dtype:
        if not self.native.is_traceable or jax.dtypes.canonicalize_dtype(FLOAT64) == FLOAT64:
            return FLOAT64
        # A callback may run on another thread, where a local float64 setting does not hold.
        runs: list[Run] = ["values", *self._modes]
        for run in runs:
            program = attempt(functools.partial(self.native.trace, run))
            if program is not None and traces.contains(program, traces.CALLBACKS):
                return FLOAT32
        return FLOAT64

    def _ways_to_widen(self) -> Iterator[tuple[list[np.dtype], np.dtype | None]]:
        """The dtypes to trace at, and the one to replay in, best first.

        Tracing wider gives exact constants, and replaying overrides hard-coded casts.
        """
        seen = []
        for least in (self._widest_dtype, FLOAT32, None):
            dtypes = [Replay(least).widen(dtype) for dtype in self.native.dtypes]
            if dtypes in seen:
                continue
            seen.append(dtypes)
            if self.native.is_traceable:
                yield dtypes, self._widest_dtype
            if dtypes != self.native.dtypes:
                yield dtypes, None

    def _widened(self, dtypes: list[np.dtype], widen: np.dtype | None) -> Runner | None:
        runner = Runner(self.native.function, self.native.examples, dtypes, widen=widen)
        if runner.packing.size != self.native.packing.size:
            return None
        if dtypes != self.native.dtypes and not self._has_the_native_values(runner):
            return None
        return runner.tried(self._point, self._modes)

    def _has_the_native_values(self, runner: Runner) -> bool:
        """At another dtype, a function may draw other random numbers, or misread its buffers."""
        values, native = runner.values(self._point), self.native.values(self._point)
        is_finite = np.isfinite(native)
        if not np.isfinite(values[is_finite]).all():
            return False
        change = rms((values - native)[is_finite])
        if change <= 0.05 * rms(native):
            return True
        if not self.native.is_transparent():
            return False
        # Rounding alone can do that much to an ill-conditioned function.
        rounding = rms((self._in_float64.values(self._point) - native)[is_finite])
        return change <= 4 * rounding

    @functools.cached_property
    def _in_float64(self) -> Runner:
        return Runner(self.native.function, self.native.examples, widen=FLOAT64)


def with_longer_loops(runner: Runner, mode: Mode, repeats: int) -> FlatFunction:
    """The function and its rule in one mode, with their loops `repeats` times as long."""
    how = Replay(keep_stop_gradient=True, repeats=repeats)

    def values(inputs: Sequence[Array]) -> list[Array]:
        return replay(runner.trace("values"), how, *inputs)

    def derivative(inputs: Sequence[Array], probes: Sequence[Array]) -> list[Array]:
        results = replay(runner.trace(mode), how, *inputs, *probes)
        return results[: -len(runner.output_dtypes)]

    if mode == "reverse":
        pulled = jax.custom_vjp(values)
        pulled.defvjp(lambda xs: (values(xs), xs), lambda xs, us: (derivative(xs, us),))
        return pulled
    pushed = jax.custom_jvp(values)
    pushed.defjvp(lambda xs, vs: (values(*xs), derivative(*xs, *vs)))
    return pushed
