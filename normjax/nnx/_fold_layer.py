"""What takes the place of a batch norm once it is folded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from normjax._layers.calls import result_dtype
from normjax._tools.folding.layers import check_folded_call, finish


class FoldedNorm(nnx.Module):
    """The part of a batch norm that no kernel can hold: the steps after it, and its dtype."""

    def __init__(self, norm: nnx.BatchNorm, masked_output: nnx.Variable | None) -> None:
        self.num_features = norm.num_features
        self.axis = norm.axis
        self.dtype = norm.dtype
        self.activation = getattr(norm, "activation", None)
        variables = (norm.mean, norm.var, norm.scale, norm.bias)
        self.param_dtype = jnp.result_type(*(v.dtype for v in variables if v is not None))
        self.gate_first = getattr(norm, "gate_first", False)
        self.frozen = getattr(norm, "frozen", False)
        # The batch norm's output for an input of 0, as which it read masked NaN and infinity.
        self.masked_output = nnx.data(masked_output)

    def __call__(
        self, x: jax.Array, use_running_average: bool | None = None, **options: Any
    ) -> jax.Array:
        check_folded_call(self, trains(self, use_running_average), options)
        dtype = result_dtype(self.dtype, x, np.empty(0, self.param_dtype))  # type: ignore[arg-type]
        at_zero = None if self.masked_output is None else self.masked_output[...]
        return finish(self, x, at_zero, dtype, **options)


def trains(norm: Any, use_running_average: bool | None) -> bool:
    """Whether a call to a batch norm in `eval()` mode uses the batch's statistics all the same."""
    averages = use_running_average is None or use_running_average
    return not (averages or getattr(norm, "frozen", False))
