"""The public functions that check a function's derivatives."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from normjax.verify._inputs.arguments import precision_for
from normjax.verify._inputs.case import make_case
from normjax.verify._numbers.runnable import Mode
from normjax.verify._pipeline.stages import check
from normjax.verify._report import Report

_MODES: dict[str | None, list[Mode] | None] = {
    None: None,
    "reverse": ["reverse"],
    "forward": ["forward"],
    "both": ["reverse", "forward"],
}


class GradientError(AssertionError):
    """What `assert_gradients` raises."""


def check_gradients(
    fn: Callable[..., object],
    *args: object,
    reference: Callable[..., object] | None = None,
    backward: Callable[..., object] | None = None,
    wrt: str | int | Sequence[str | int] | None = None,
    mode: Literal["reverse", "forward", "both"] | None = None,
    order: int = 1,
    allow_surrogates: bool = False,
    seed: int = 0,
) -> Report:
    """Checks that a JAX or PyTorch function's derivatives are right, with no tolerance to choose.

    The derivatives are applied to seeded random vectors and compared with the truth. That comes
    from `reference`; or else from autodiff of `fn` in float64 with its custom rules removed; or
    else, for a kernel that cannot be seen into, from finite differences. The thresholds follow from
    the dtype and from measured noise. `fn` is called many times and at other dtypes, so it must be
    pure.

    Args:
        fn: A JAX function of pytrees, or an NNX module; or, given tensors, a PyTorch function or
            module, whose autograd is checked, on strided tensors too. Bind keyword arguments with
            `functools.partial`.
        *args: Its arguments. Floating-point and complex arrays of any shape are differentiated, as
            are the parameters of modules, whose state is left untouched. The rest is held fixed.
        reference: A trusted function of the same arguments, in JAX, PyTorch or NumPy. Its values
            must match too.
        backward: An explicit backward pass to check in place of `fn`'s own derivatives.
            `backward(cotangent, *args)` returns a gradient for each floating-point argument.
        wrt: The arguments to check, by name, path or position. By default, all.
        mode: The modes that must work. By default, those that the function has.
        order: 2 also checks the derivatives of the gradient.
        allow_surrogates: Accept a gradient that differs from the derivative only because of a
            `stop_gradient` or a straight-through rule, if it agrees in sign and rough size with
            the function's slope over a wide step.
        seed: Seeds the random vectors. The same seed gives the same report.

    Returns:
        A `Report`, which prints as a table.

    Example:
        >>> import jax.numpy as jnp
        >>> from normjax.verify import check_gradients
        >>> def backward(dy, x, scale):
        ...     return dy * scale, 2 * (dy * x).sum(0)
        >>> x, scale = jnp.arange(6.0).reshape(2, 3), jnp.ones(3)
        >>> report = check_gradients(lambda x, scale: x * scale, x, scale, backward=backward)
        >>> report.failed
        ('scale',)
        >>> report.findings[1].hint
        'it is 2 times the right value.'
    """
    if mode not in list(_MODES):
        raise ValueError(f'mode must be "reverse", "forward", "both" or None, but got {mode!r}.')
    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, but got {order!r}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be an integer, 0 or more, but got {seed!r}.")
    for role, given in {"fn": fn, "reference": reference, "backward": backward}.items():
        is_left_out = given is None and role != "fn"
        if not callable(given) and not is_left_out:
            raise TypeError(f"{role} must be a function, but got a {type(given).__name__}.")

    with precision_for(fn, args), np.errstate(all="ignore"):
        case = make_case(fn, args, reference, backward, wrt)
        if any(isinstance(x, jax.core.Tracer) for x in case.arrays):
            raise TypeError(
                "check_gradients needs concrete values: call it outside jit, grad or vmap."
            )
        if case.is_pytorch and mode is None:
            mode = "reverse"
        return check(case, _MODES[mode], order, allow_surrogates, int(seed))


def assert_gradients(fn: Callable[..., object], *args: object, **options: Any) -> Report:
    """Fails a test unless a function's derivatives are right.

    Args:
        fn: The function, as for `check_gradients`.
        *args: Its arguments.
        **options: Any of `check_gradients`'s keywords.

    Returns:
        The `Report`, which is `ok`.

    Raises:
        AssertionError: If a derivative is wrong, or the check could not tell. The message is the
            report's table.

    Example:
        >>> import jax, jax.numpy as jnp
        >>> from normjax.verify import assert_gradients
        >>> assert_gradients(jax.nn.relu, jnp.array([-1.0, 0.0, 2.0])).ok
        True
    """
    __tracebackhide__ = True  # pytest then points at the caller
    report = check_gradients(fn, *args, **options)
    if not report.ok:
        raise GradientError(str(report))
    return report
