"""`monitor` and `monitor_grad`."""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from normjax._calls.tracing import is_array, trace
from normjax._monitor.gradients import Probes
from normjax._monitor.observing import Observer, observe, paths_of
from normjax._monitor.readings import Readings
from normjax._monitor.variables import Variables
from normjax._ops import arguments

P = ParamSpec("P")
R = TypeVar("R")


def monitor(fn: Callable[P, R]) -> Callable[P, tuple[R, Readings]]:
    """Makes a function also return how large the input and output of each of its norms are.

    The function runs as it was written, so its faults show. The readings are ordinary outputs,
    which work under any transformation and have no gradient. Like `jax.grad`, this traces `fn` at
    every call, so put it inside `jax.jit` if you call it often.

    Args:
        fn: Any function that JAX can trace, or a model, or a method of one. Arguments that are not
            arrays are static. NNX objects among the arguments are updated.

    Returns:
        A function of the same arguments, which returns `(result, readings)`. See `Readings`.

    Example:
        >>> import jax.numpy as jnp, normjax
        >>> def rms_norm(x):
        ...     return x / jnp.sqrt(jnp.mean(x * x) + 1e-3)
        >>> y, readings = normjax.monitor(rms_norm)(jnp.array([300, -400], jnp.float16))
        >>> (reading,) = readings.values()
        >>> print(reading.input_max, reading.output_max, readings.report().ok)
        400.0 0.0 False
    """
    _check_callable("fn", fn)

    @functools.wraps(fn, updated=())
    def monitored(*args: P.args, **kwargs: P.kwargs) -> tuple[R, Readings]:
        result, readings, _ = observe(fn, args, kwargs)
        _warn_of_gaps(fn, readings)
        return result, readings

    return monitored


def monitor_grad(
    loss: Callable[..., Any], argnums: Any = 0, has_aux: bool = False
) -> Callable[..., tuple[tuple[Any, Any], Readings]]:
    """Is `jax.value_and_grad`, with readings of the values and the gradient at every norm.

    The gradient that is read is the loss's with respect to the norm's input array, along every
    path, so a residual connection counts. Otherwise this is like `monitor`.

    Args:
        loss: A function that returns a real scalar, or with `has_aux` a pair that starts with one.
        argnums: The position of the argument to differentiate, or a sequence of positions. An NNX
            model gives the gradients of its `nnx.Param`s, or of what an `nnx.DiffState` here
            selects. An Equinox model gives those of its floating-point arrays.
        has_aux: Whether `loss` returns `(value, aux)`.

    Returns:
        A function of the same arguments, which returns `((value, gradients), readings)`. With
        `has_aux`, the value is the pair `(value, aux)`.

    Example:
        >>> import jax.numpy as jnp, normjax
        >>> def loss(weights, x):
        ...     return normjax.rms_norm(x * weights, epsilon=0)[0]
        >>> step = normjax.monitor_grad(loss)
        >>> (value, gradients), readings = step(jnp.ones(2), jnp.array([1.0, 1.0]))
        >>> (reading,) = readings.values()
        >>> print(f"{value:.1f} {reading.gradient_max:.1f}")
        1.0 0.5
    """
    _check_callable("loss", loss)
    has_aux = arguments.flag("has_aux", has_aux)

    @functools.wraps(loss, updated=())
    def monitored(*args: Any, **kwargs: Any) -> tuple[tuple[Any, Any], Readings]:
        variables = Variables(args, argnums)
        count = len(variables.arrays)

        def of_arrays(arrays: list[jax.Array], rest: Any, kwargs: Any) -> tuple[jax.Array, Any]:
            return _value_and_aux(loss(*variables.merged(arrays, rest), **kwargs), has_aux)

        traced = trace(of_arrays, (variables.arrays, variables.rest, kwargs), {})
        # Our own wrapping has put each of the other arguments one level down.
        others = [[path[1:] for path in paths] for paths in paths_of(traced)[count:]]
        paths = [*([path] for path in variables.paths), *others]
        observer = Observer(traced.program, paths, differentiated=count)

        def run(arrays: list[jax.Array], probes: Probes) -> tuple[jax.Array, Any]:
            outputs, records = observer.run([*arrays, *traced.inputs[count:]], probes)
            return outputs[0], (outputs, records)

        differentiated = jax.grad(run, argnums=(0, 1), has_aux=True)
        (gradients, sizes), (outputs, records) = differentiated(variables.arrays, observer.probes())
        value, aux = traced.finish(outputs)
        readings = observer.readings(records, sizes)
        _warn_of_gaps(loss, readings)
        return ((value, aux) if has_aux else value, variables.shaped(gradients)), readings

    return monitored


def _value_and_aux(result: Any, has_aux: bool) -> tuple[jax.Array, Any]:
    is_pair = isinstance(result, Sequence) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(
            f"With has_aux=True, loss must return a pair (value, aux), got {_described(result)}."
        )
    value, aux = result if has_aux else (result, None)
    is_number = (is_array(value) or isinstance(value, numbers.Number)) and not jnp.shape(value)
    if not (is_number and jnp.issubdtype(jnp.result_type(value), jnp.floating)):
        fix = "Pass has_aux=True." if is_pair and not has_aux else "Take a mean or a sum."
        raise TypeError(f"loss must return a real scalar, got {_described(value)}. {fix}")
    # A copy is always the program's first output, even of a constant or of an argument.
    return jnp.copy(value), aux


def _described(value: Any) -> str:
    return str(jax.typeof(value)) if isinstance(value, jax.Array) else f"a {type(value).__name__}"


def _check_callable(name: str, fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"{name} must be a function or a model, got {type(fn).__name__}.")


def _warn_of_gaps(fn: Any, readings: Readings) -> None:
    name = getattr(fn, "__name__", type(fn).__name__)
    if readings.unread:
        arguments.warn(
            f"monitor cannot read the norms in the calls at {', '.join(readings.unread)}: no "
            "output can be added to a kernel, a solver or a while_loop's condition.",
            UserWarning,
        )
    elif not readings:
        arguments.warn(f"monitor found no norm in {name}, so it has no readings.", UserWarning)
