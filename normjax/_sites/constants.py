"""The values that are known while tracing, such as the count that `jnp.var` divides by."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from normjax._jax.programs import Equation

_UNCHANGED = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "pvary", "copy")
_EXACT: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_UNCHANGED, np.positive),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "gt": np.greater, "lt": np.less},
    **{"ge": np.greater_equal, "le": np.less_equal, "eq": np.equal, "ne": np.not_equal},
}
RULES = _EXACT | {"div": np.divide, "sqrt": np.sqrt, "pow": np.power}


def is_real(dtype: Any) -> bool:
    """Whether norms compute in it. A cast to anything narrower is a quantization."""
    return dtype in (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)


def of_array(array: Any, aval: Any) -> float | None:
    known = not isinstance(array, jax.core.Tracer) and _is_number(aval)
    return float(np.asarray(array).item()) if known and all(n == 1 for n in aval.shape) else None


def of_result(equation: Equation, operands: Sequence[float | None]) -> float | None:
    """The number that fills the result, if numbers fill the operands."""
    if None in operands or equation.primitive.name not in RULES:
        return None
    aval = equation.outvars[0].aval
    rule = (RULES if is_real(aval.dtype) else _EXACT).get(equation.primitive.name)
    if rule is None or not _is_number(aval):
        return None
    with np.errstate(all="ignore"):
        return rounded(rule(*np.array(operands)), aval.dtype)


def rounded(number: float, dtype: Any) -> float:
    with np.errstate(all="ignore"):
        return float(np.asarray(number).astype(dtype))


def _is_number(aval: Any) -> bool:
    dtype = getattr(aval, "dtype", None)
    is_array = isinstance(aval, jax.core.ShapedArray) and isinstance(dtype, np.dtype)
    return is_array and (is_real(dtype) or dtype in (bool, np.int32, np.int64))
