"""Runs a function, its reverse mode and its forward mode at fixed dtypes, on host arrays."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from normjax._jax.programs import Program
from normjax.verify._numbers.measures import Packing, Point, join
from normjax.verify._numbers.precision import epsilon_of
from normjax.verify._numbers.runnable import Mode, Run
from normjax.verify._programs import traces
from normjax.verify._programs.replay import FLOAT32, FLOAT64, Replay, replay

FlatFunction = Callable[[Sequence[Array]], list[Array]]  # from real arrays to real arrays
# Of the inputs, and of the tangents or cotangents. It gives the derivatives, then the outputs.
_Staged = Callable[[list[Array], list[Array]], list[Array]]
_Example = Array | jax.core.ShapedArray

_SMALL = 2**15  # up to this many elements, compiling takes longer than running
_NOT_TRACEABLE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


class Runner:
    """A function as the judges run it. `Runnable` describes what they use.

    It is traced at `dtypes`, or else at its examples'. With `widen`, those traces are replayed in
    that dtype. The function's own derivative rules are used either way.
    """

    def __init__(
        self,
        function: FlatFunction,
        examples: Sequence[Array],
        dtypes: Sequence[np.dtype] | None = None,
        *,
        widen: np.dtype | None = None,
    ) -> None:
        self.function = function
        self.examples = examples
        self.traced_dtypes = list(dtypes or [x.dtype for x in examples])
        self._is_as_written = dtypes is None and widen is None
        self._replay = Replay(widen, keep_stop_gradient=True)
        self.dtypes = [self._replay.widen(dtype) for dtype in self.traced_dtypes]
        self._traces: dict[Run, Program] = {}
        self._compiled: dict[Run, _Staged] = {}
        self._outputs: Sequence[_Example]
        try:
            self._outputs = self.trace("values").out_avals
            self.is_traceable = True
        except _NOT_TRACEABLE:  # it branches on values, or is NumPy or PyTorch, so it runs eagerly
            self.is_traceable = False
            with _precision(self.dtypes):
                self._outputs = function(self._as_inputs([np.asarray(x) for x in examples]))
        self.output_dtypes = [self._replay.widen(y.dtype) for y in self._outputs]
        self.packing = Packing(y.shape for y in self._outputs)

    # Running

    def values(self, point: Point, run: Run = "values") -> np.ndarray:
        if run == "reverse":
            return self.pull(point, np.zeros(self.packing.size))[1]
        if run == "forward":
            return self._jvp(point, [np.zeros_like(x) for x in point])[1]
        return join(self._execute("values", point, []))

    def pull(self, point: Point, cotangent: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        parts = self._place(self.packing.split(cotangent), self._outputs, self.output_dtypes)
        results = self._execute("reverse", point, parts)
        return results[: len(point)], join(results[len(point) :])

    def push(self, point: Point, leaf: int, tangent: np.ndarray) -> np.ndarray:
        tangents = [np.zeros_like(x) for x in point]
        tangents[leaf] = tangent.reshape(point[leaf].shape)
        return self._jvp(point, tangents)[0]

    def _jvp(self, point: Point, tangents: Point) -> tuple[np.ndarray, np.ndarray]:
        results = self._execute("forward", point, self._as_inputs(tangents))
        count = len(self._outputs)
        return join(results[:count]), join(results[count:])

    def tried(self, point: Point, modes: Sequence[Mode]) -> "Runner":
        """Returns this runner, or raises whatever one of its modes raises."""
        for mode in modes:
            self.values(point, mode)
        return self

    def round_input(self, leaf: int, array: np.ndarray) -> np.ndarray:
        return np.asarray(array).astype(self.dtypes[leaf]).astype(np.float64)

    def round_output(self, vector: np.ndarray) -> np.ndarray:
        pairs = zip(self.packing.split(vector), self.output_dtypes, strict=True)
        return join([part.astype(dtype).astype(np.float64) for part, dtype in pairs])

    # What its traces show

    def trace(self, run: Run) -> Program:
        if run not in self._traces:
            inputs = []
            for x, dtype in zip(self.examples, self.traced_dtypes, strict=True):
                inputs.append(jax.ShapeDtypeStruct(x.shape, dtype, sharding=_sharding(x)))
            probes = []
            if run == "forward":
                probes = inputs
            elif run == "reverse":
                probes = [_cotangent_type(y) for y in self._outputs]
            with _precision(self.traced_dtypes):
                self._traces[run] = jax.make_jaxpr(self._staged(run))(inputs, probes)
        return self._traces[run]

    def is_transparent(self, run: Run = "values") -> bool:
        return self.is_traceable and traces.is_transparent(self.trace(run))

    def contains(self, primitive: str, run: Run = "values") -> bool:
        return self.is_traceable and traces.contains(self.trace(run), {primitive})

    def epsilon(self, run: Run = "values") -> float:
        epsilon = max(map(epsilon_of, {*self.dtypes, *self.output_dtypes}))
        if not self.is_traceable:
            return epsilon
        if self._replay.dtype is None:
            return max(epsilon, traces.arithmetic_epsilon(self.trace(run)))
        return max(epsilon, traces.opaque_epsilon(self.trace(run)))

    def rounded_constants(self, run: Run = "values") -> dict[float, float]:
        if not self.is_traceable:
            return {}
        suspects = {FLOAT32, *(x.dtype for x in self.examples)}
        return traces.rounded_constants(self.trace(run), list(suspects))

    def constant_epsilon(self, run: Run = "values") -> float:
        """The precision of the constants: a wide replay is no more consistent than they are."""
        return max(self.rounded_constants(run).values(), default=0.0)

    # Other versions

    def with_constant(self, magnitude: float, factor: float) -> "Runner":
        """The same, with every constant of this magnitude multiplied by `factor`."""
        other = copy.copy(self)
        other._replay = dataclasses.replace(self._replay, moved=(magnitude, factor))
        other._compiled = {}
        return other

    def rewritten(self, how: Replay) -> "Runner":
        """The function's values replayed as `how` says, and then differentiated."""
        program = self.trace("values")
        dtypes = [how.widen(dtype) for dtype in self.traced_dtypes]
        return Runner(lambda inputs: replay(program, how, *inputs), self.examples, dtypes)

    # Between the host and JAX

    def _staged(self, run: Run) -> _Staged:
        def staged(inputs: list[Array], probes: list[Array]) -> list[Array]:
            if run == "values":
                return self.function(inputs)
            if run == "forward":
                outputs, tangents = jax.jvp(self.function, (inputs,), (probes,))
                return [*tangents, *outputs]
            outputs, pull_back = jax.vjp(self.function, inputs)
            (gradients,) = pull_back(probes)
            return [*gradients, *outputs]

        return staged

    def _compile(self, run: Run) -> _Staged:
        if not self.is_traceable:
            return self._staged(run)
        program = self.trace(run)

        def replayed(inputs: list[Array], probes: list[Array]) -> list[Array]:
            return replay(program, self._replay, *inputs, *probes)

        is_changed = self._replay.dtype is not None or self._replay.moved
        # The function as written is compiled as its user would compile it.
        is_small = sum(x.size for x in self.examples) + self.packing.size <= _SMALL
        options = _quick_compilation() if is_small and not self._is_as_written else None
        return jax.jit(replayed if is_changed else self._staged(run), compiler_options=options)

    def _execute(self, run: Run, point: Point, probes: list[Array]) -> list[np.ndarray]:
        if run not in self._compiled:
            self._compiled[run] = self._compile(run)
        with _precision(self.dtypes), jax.debug_nans(False), jax.debug_infs(False):
            results = self._compiled[run](self._as_inputs(point), probes)
            return [np.asarray(result).astype(np.float64).ravel() for result in results]

    def _as_inputs(self, arrays: Sequence[np.ndarray]) -> list[Array]:
        return self._place(arrays, self.examples, self.dtypes)

    def _place(
        self, arrays: Sequence[np.ndarray], examples: Sequence[_Example], dtypes: Sequence[np.dtype]
    ) -> list[Array]:
        """The arrays in these dtypes, and sharded as the examples are."""
        placed: list = []
        with _precision(self.dtypes):
            for array, example, dtype in zip(arrays, examples, dtypes, strict=True):
                narrow, sharding = np.asarray(array).astype(dtype), self._devices_for(example)
                # A compiled call takes a host array much faster than device_put does.
                stays = self.is_traceable and sharding is None
                placed.append(narrow if stays else jax.device_put(narrow, sharding))
        return placed

    def _devices_for(self, example: _Example) -> jax.NamedSharding | jax.P | None:
        sharding = _sharding(example)
        if sharding is None or isinstance(sharding.mesh, jax.sharding.Mesh):
            return sharding
        # A traced output knows its axes' names, but not their devices. An input's mesh does.
        if not sharding.mesh.explicit_axes:
            return None
        for of_input in filter(None, map(_sharding, self.examples)):
            return jax.NamedSharding(of_input.mesh, sharding.spec)
        return sharding.spec


@functools.cache
def _quick_compilation() -> dict[str, int | bool] | None:
    """The options, of those that this XLA knows, that trade run time for compile time."""
    if jax.default_backend() != "cpu":
        return None
    unoptimized = {"xla_backend_optimization_level": 0}
    for options in (unoptimized | {"xla_cpu_use_fusion_emitters": False}, unoptimized):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: None, compiler_options=options).lower().compile()
            return options
    return None


def _precision(dtypes: Sequence[np.dtype]) -> contextlib.AbstractContextManager[None]:
    """Enables float64, for this thread and this block alone, if `dtypes` need it."""
    return jax.enable_x64(True) if FLOAT64 in dtypes else contextlib.nullcontext()


def _sharding(x: _Example) -> jax.NamedSharding | None:
    sharding = getattr(x, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and sharding.mesh.size > 1:
        return sharding
    return None


def _cotangent_type(y: _Example) -> jax.ShapeDtypeStruct:
    sharding = _sharding(y)
    is_explicit = sharding is not None and sharding.mesh.explicit_axes
    return jax.ShapeDtypeStruct(y.shape, y.dtype, sharding=sharding if is_explicit else None)
