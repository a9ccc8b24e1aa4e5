"""The public function that checks outputs and gradients which were computed elsewhere."""

from collections.abc import Callable

import jax
import numpy as np

from normjax.verify._inputs.dump import make_dump
from normjax.verify._pipeline.dumps import check_dump
from normjax.verify._report import Report


def check_arrays(
    reference: Callable[..., object],
    *args: object,
    output: object = None,
    cotangent: object,
    gradients: object,
) -> Report:
    """Checks arrays that were computed elsewhere, as by a CUDA or Triton kernel.

    They are compared, element by element, with the reference and its gradient in float64. The
    rounding allowed follows from the narrowest dtype among the arrays, so pass each in the dtype
    that the kernel had it in. They may be NumPy or JAX arrays, or PyTorch tensors.

    Args:
        reference: A trusted function, in JAX, PyTorch or NumPy.
        *args: The kernel's inputs, as the reference takes them.
        output: What the kernel returned, if that is to be checked too.
        cotangent: The gradient of the output that its backward pass was given. For several
            outputs, a tuple, with None for one that had none.
        gradients: What that pass returned: a gradient for each floating-point argument, in a tuple
            or in a dict by name. None leaves one out.

    Returns:
        A `Report`, in which the output is named "output".

    Example:
        >>> import numpy as np
        >>> from normjax.verify import check_arrays
        >>> x, w = np.float32([[1, 2], [3, 4]]), np.float32([5, 6])
        >>> dy = np.float32([[1, -2], [3, 1]])
        >>> gradients = dy * w, (dy * x).mean(0)
        >>> report = check_arrays(lambda x, w: x * w, x, w, cotangent=dy, gradients=gradients)
        >>> report.failed, report.findings[1].hint
        (('w',), 'it is 0.5 times the right value.')
    """
    if not callable(reference):
        raise TypeError(f"reference must be a function, but got a {type(reference).__name__}.")
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((args, output, gradients))):
        raise TypeError("check_arrays needs concrete values: call it outside jit, grad or vmap.")
    with jax.enable_x64(True), np.errstate(all="ignore"):
        return check_dump(make_dump(reference, args, output, cotangent, gradients))
