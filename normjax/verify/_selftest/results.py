"""Everything that a norm computes, forward and backward, by its formula."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from normjax.verify._selftest.norms import LEARNING_RATE, NORMS, OPERANDS, Options

UPDATED = ("scale", "bias")  # by norm_param_update


def results_of(
    function: str,
    operands: Mapping[str, ArrayLike],
    options: Options,
    cotangents: Mapping[str, ArrayLike],
) -> dict[str, Array]:
    """The results, each operand's gradient as "dx" and so on, and for the stages the update."""
    varied = {name: x for name, x in operands.items() if OPERANDS[name].differentiable}
    formula = NORMS[function].formula
    results, pull = jax.vjp(lambda varied: formula(**{**operands, **varied}, **options), varied)
    for_every_result = {}
    for name, y in results.items():
        for_every_result[name] = jnp.zeros_like(y) + jnp.asarray(cotangents.get(name, 0), y.dtype)
    (gradients,) = pull(for_every_result)
    results |= {f"d{name}": gradient for name, gradient in gradients.items()}
    for name in UPDATED if function == "stages" else ():
        if name in varied:
            results[f"new_{name}"] = varied[name] - LEARNING_RATE * gradients[name]
    return results
