"""`rewrite` and `find_norms`."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from normjax._backends import registry
from normjax._calls import models
from normjax._calls.tracing import trace
from normjax._jax import equations
from normjax._ops import arguments
from normjax._problem.problems import Implementation
from normjax._rewrite import rebuild
from normjax._rewrite.rebuild import Notes, Settings
from normjax._rewrite.report import Report, report
from normjax._sites.reasons import DIFFERENTIATED

Function = TypeVar("Function", bound=Callable[..., Any])


def rewrite(
    fn: Function, *, implementation: Implementation | None = None, recompute: bool = False
) -> Function:
    """Returns the same function, with every norm in it run as normjax's, however it is written.

    Wherever `fn` gives a finite value or gradient, the result gives the same to rounding, or a more
    accurate one. The add before a norm, and the scale, bias and activation after it, are fused into
    it. What only resembles a norm is left alone, and `find_norms` says why.

    Put it inside `jax.grad`, and `jax.jit` outside: `jax.jit(jax.grad(rewrite(loss)))`. As under
    `jax.grad`, `fn` is traced at every call. Arguments that are not arrays reach it as they are.

    Args:
        fn: Any function that JAX can trace, or a model of NNX, Linen, Equinox or Keras.
        implementation: As in `layer_norm`, for every norm that does not name its own.
        recompute: Whether to train in less memory. A norm's result is then not kept for the
            products and convolutions that read it, but made again in the backward pass.

    Returns:
        A function, or for a model one of the same kind with the same parameters.

    Example:
        >>> import jax.numpy as jnp, normjax
        >>> def standardize(x):
        ...     return (x - x.mean()) / jnp.sqrt((x * x).mean() - x.mean() ** 2 + 1e-6)
        >>> print(normjax.rewrite(standardize)(jnp.array([9999.0, 10001.0])).round(3))
        [-1.  1.]
    """
    _check_callable(fn)
    arguments.check_choice("implementation", implementation, registry.names())
    if not isinstance(recompute, bool):
        raise TypeError(f"recompute must be True or False, got {recompute!r}.")
    try:
        equations.require()
    except ImportError as error:
        arguments.warn(f"rewrite leaves the function as it is. {error}", RuntimeWarning)
        return fn
    return models.transformed(fn, _Rewrite(implementation, recompute))


def find_norms(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Reports what `rewrite(fn)` would do on these arguments. Nothing runs or is updated.

    Args:
        fn: As in `rewrite`.
        *args, **kwargs: Its arguments. Arrays may be given as `jax.ShapeDtypeStruct` objects.

    Returns:
        A report that prints one line for each norm. Each entry of `.found` has `source`, `scope`,
        `kind`, `shape`, `axes`, `axis_names`, `epsilon`, `steps`, `hand_written`, `weights`,
        `readers` and `bytes_saved`. Each of `.skipped` has `source`, `scope` and `reason`.

    Example:
        >>> import jax, jax.numpy as jnp, normjax
        >>> def block(x, weight):
        ...     return jax.nn.silu(weight * x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6))
        >>> (site,) = normjax.find_norms(block, jnp.ones((4, 8)), jnp.ones(8)).found
        >>> site.kind, site.axes, site.steps
        ('rms', (1,), ('scale', 'silu'))
    """
    _check_callable(fn)
    equations.require()
    traced = trace(fn, args, kwargs, only_looking=True)
    noted = []

    def take_notes(*inputs: jax.Array) -> None:
        noted.append(rebuild.run(traced.program, inputs, Settings(recompute=True))[1])

    jax.make_jaxpr(take_notes)(*traced.program.in_avals)
    return report(noted[0], traced.paths)


@dataclasses.dataclass(frozen=True)
class _Rewrite:
    """Makes one call of a rewritten function. Pickles of rewritten models name this class."""

    implementation: str | None
    recompute: bool

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        traced = trace(fn, args, kwargs)
        settings = Settings(self.implementation, self.recompute)
        outputs, notes = rebuild.run(traced.program, traced.inputs, settings)
        self._warn_of_no_effect(getattr(fn, "__name__", type(fn).__name__), notes)
        return traced.finish(outputs)

    def _warn_of_no_effect(self, name: str, notes: Notes) -> None:
        differentiated = sum(reason == DIFFERENTIATED for _, reason in notes.skipped)
        if differentiated:
            message = (
                f"rewrite left {differentiated} of the norms in {name} alone, because they are "
                "already differentiated. It goes inside grad: write "
                "jax.grad(normjax.rewrite(loss))."
            )
        elif not notes.found:
            message = (
                f"rewrite found no norm to run in {name}, so it changes nothing. "
                "normjax.find_norms says what it left alone, and why."
            )
        elif self.recompute and not any(each.site.readers for each in notes.found):
            message = (
                f"recompute=True saves nothing in {name}: no norm's result is kept for products "
                "alone. Rewrite a function that holds both the norms and the layers after them."
            )
        else:
            return
        arguments.warn(message, UserWarning)


def _check_callable(fn: object) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function or a model, got {type(fn).__name__}.")
