"""`rewrite` and `find_norms`."""

import dataclasses
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from normjax._backends import registry
from normjax._calls import models
from normjax._calls.tracing import trace
from normjax._jax import equations
from normjax._ops import arguments
from normjax._problem.problems import Implementation
from normjax._rewrite.rebuild import DIFFERENTIATED, Rebuilder
from normjax._rewrite.report import Report, report

P = ParamSpec("P")
R = TypeVar("R")


def rewrite(fn: Callable[P, R], *, implementation: Implementation | None = None) -> Callable[P, R]:
    """The same function, with every norm in it run as normjax's, however it is written.

    The add before a norm, and the scale, bias, modulation, shortcut, activation and gate after it,
    become steps of that norm. What only resembles a norm is left alone; `find_norms` says why.
    Put it inside `jax.grad`: `jax.grad(rewrite(loss))`.

    As under `jax.jit`, `fn` is traced once for each signature, and what it closes over is read
    then. Arguments that are not arrays are static. NNX objects among the arguments are updated.

    Args:
        fn: Any function that JAX can trace, or an NNX or Equinox model, or a method of one.
        implementation: As in `layer_norm`, for every norm that does not name its own.

    >>> import jax.numpy as jnp, normjax
    >>> def standardize(x):
    ...     return (x - x.mean()) / jnp.sqrt((x * x).mean() - x.mean() ** 2 + 1e-6)
    >>> print(normjax.rewrite(standardize)(jnp.array([9999.0, 10001.0])).round(3))
    [-1.  1.]
    """
    _check_callable(fn)
    arguments.check_choice("implementation", implementation, registry.names())
    try:
        equations.require()
    except ImportError as error:
        arguments.warn(f"rewrite leaves the function as it is. {error}", RuntimeWarning)
        return fn

    return models.transformed(fn, _Rewrite(implementation))


@dataclasses.dataclass(frozen=True)
class _Rewrite:
    """One call of a rewritten function. Pickles of rewritten models name this class."""

    implementation: str | None

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        traced = trace(fn, args, kwargs)
        rebuilder = Rebuilder(self.implementation)
        outputs = rebuilder.run(traced.program, traced.inputs, range(len(traced.inputs)))
        _warn_of_no_effect(fn, rebuilder)
        return traced.finish(outputs)


def find_norms(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What `rewrite(fn)` would do on these arguments. Nothing runs, and nothing is updated.

    Arrays may be given as `jax.ShapeDtypeStruct`s.

    Returns:
        A report that prints one line a site. Each entry of `.found` has `source`, `scope`, `kind`,
        `shape`, `axes`, `axis_names`, `epsilon`, `steps`, `hand_written` and `weights`. Each of
        `.skipped` has `source`, `scope` and `reason`.

    >>> import jax, jax.numpy as jnp, normjax
    >>> def block(x, weight):
    ...     return jax.nn.silu(weight * x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6))
    >>> (site,) = normjax.find_norms(block, jnp.ones((4, 8)), jnp.ones(8)).found
    >>> site.kind, site.axes, site.steps
    ('rms', (1,), ('scale', 'silu'))
    """
    _check_callable(fn)
    equations.require()
    traced, rebuilder = trace(fn, args, kwargs, only_looking=True), Rebuilder()
    origins = range(len(traced.inputs))
    jax.eval_shape(lambda *inputs: rebuilder.run(traced.program, inputs, origins), *traced.inputs)
    return report(rebuilder, traced.paths)


def _warn_of_no_effect(fn: Any, rebuilder: Rebuilder) -> None:
    name = getattr(fn, "__name__", type(fn).__name__)
    if count := sum(reason == DIFFERENTIATED for _, reason in rebuilder.skipped):
        arguments.warn(
            f"rewrite left {count} of the norms in {name} alone, because they are already "
            "differentiated. It goes inside grad: write jax.grad(normjax.rewrite(loss)).",
            UserWarning,
        )
    elif not rebuilder.found:
        arguments.warn(
            f"rewrite found no norm to run in {name}, so it changes nothing. "
            "normjax.find_norms says what it left alone, and why.",
            UserWarning,
        )


def _check_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function or a model, got {type(fn).__name__}.")
