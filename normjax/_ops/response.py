"""Local response norm."""

import functools
from typing import Any, Literal

import jax
import numpy as np

from normjax._core import operations
from normjax._ops import arguments
from normjax._ops.arguments import Axes, Values
from normjax._problem.operands import Operands
from normjax._problem.problems import Implementation, Response


def local_response_norm(
    x: Values,
    *,
    size: int = 5,
    axis: Axes = -1,
    alpha: float = 1e-4,
    beta: float = 0.75,
    kappa: float = 1.0,
    scaled: bool = True,
    even: Literal["after", "before"] | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Divides each element by a power of the sum of squares around it.

    `y = x / (kappa + c * S) ** beta`, where S sums x² over a window of `size` along each axis in
    `axis`, clipped at the edges. With `kappa=0`, a window of zeros gives 0.

    Args:
        x: An array of any rank.
        size: The window's length.
        axis: Where the window lies. The channel axis normalizes across channels, as AlexNet does,
            and (height, width) within each channel.
        alpha, beta, kappa: Numbers of at least 0. Static under `jax.jit`.
        scaled: Whether `c = alpha / size ** len(axis)`; otherwise `c = alpha`.
        even: For an even size, the side of the window that has the extra element: "after" as in
            ONNX, or "before" as in PyTorch.
        implementation: As in `layer_norm`.

    Returns:
        y, with x's shape and dtype.

    Example:
        >>> import numpy as np, normjax
        >>> x = [1.0, 2.0, 3.0]
        >>> y = normjax.local_response_norm(x, size=2, alpha=1, beta=1, even="before")
        >>> print(np.array(y).round(2))
        [0.67 0.57 0.4 ]
    """
    data = arguments.required("x", x)
    axes = arguments.some_axes("axis", axis, data.shape)
    arguments.options(implementation=implementation)
    before, after = _window(arguments.static("size", size), even)
    divisor = int(size) ** len(axes) if arguments.flag("scaled", scaled) else 1
    problem = Response(
        axes=axes,
        dtype=data.dtype,
        before=before,
        after=after,
        coefficient=arguments.constant("alpha", alpha) / divisor,
        beta=arguments.constant("beta", beta),
        kappa=arguments.constant("kappa", kappa),
    )
    if problem.kappa == 0 and problem.coefficient == 0:
        raise ValueError("alpha=0 and kappa=0 would divide by zero. Make one of them positive.")
    return _compiled(problem, implementation, data)


def _window(size: Any, even: str | None) -> tuple[int, int]:
    if not arguments.is_int(size) or size < 1:
        raise ValueError(
            f"size must be a positive int, got {size!r}. A radius r is size 2 * r + 1."
        )
    arguments.check_choice("even", even, ("after", "before"))
    if size % 2 == 0 and even is None:
        raise ValueError(
            f"A window of even size={size} has no centre, and frameworks disagree on which side "
            'gets the extra element. Pass even="after" (ONNX) or even="before" (PyTorch).'
        )
    shorter, longer = (int(size) - 1) // 2, int(size) // 2
    return (longer, shorter) if even == "before" else (shorter, longer)


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.named_scope("local_response_norm")
def _compiled(problem: Response, implementation: Implementation | None, x: jax.Array) -> jax.Array:
    x = arguments.floating(x)
    if problem.beta == 0:  # anything to the power 0 is 1, even NaN
        return x
    operand = x if x.dtype.itemsize > 1 else x.astype(np.float32)
    problem = problem.but(dtype=operand.dtype)
    return operations.run(problem, Operands(operand), implementation).y.astype(x.dtype)
