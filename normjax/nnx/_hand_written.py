"""Traces an NNX model for the norms that it computes, whether they are layers or not."""

from collections.abc import Mapping, Sequence
from typing import Any

from flax import nnx

from normjax._tools.hand_written import TracedNorm, traced_norms


def norms_in_call(
    model: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[TracedNorm]:
    """The norms in `model(*args, **kwargs)`. The model is left as it is."""
    graphdef, state = nnx.split(model, graph=True)

    def forward(state: nnx.State, args: Any, kwargs: Any) -> object:
        return nnx.merge(graphdef, state)(*args, **kwargs)  # type: ignore[operator]

    return traced_norms(forward, state, args, kwargs)
