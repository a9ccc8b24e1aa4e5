"""Traces a Linen model for the norms that it computes, whether they are layers or not."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax import linen as nn

from normjax._tools.hand_written import TracedNorm, traced_norms
from normjax.linen._view import Variables


def norms_in_call(
    model: nn.Module, variables: Variables, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[TracedNorm]:
    """The norms in a call of the model. The paths of their weights leave out the collection."""

    def forward(variables: Variables, args: Any, kwargs: Any) -> object:
        return model.apply(variables, *args, rngs=jax.random.key(0), **kwargs | {"mutable": True})

    norms = []
    for norm in traced_norms(forward, variables, args, kwargs):
        weights = [path[1:] for path in norm.weights if path[0] == "params"]
        norms.append(norm._replace(weights=weights))
    return norms
