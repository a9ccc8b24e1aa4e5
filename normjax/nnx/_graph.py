"""Walks an NNX model on behalf of the tools that look for its norm layers."""

import warnings
from typing import Any

from flax import nnx

from normjax._tools.view.paths import layer_name

GraphPath = tuple[Any, ...]  # as NNX has it: an index stays an int


def check_module(model: Any) -> None:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"Expected an NNX module, but got a {type(model).__name__}. "
            "The tools for Linen are in normjax.linen."
        )


def graph_nodes(model: Any) -> dict[GraphPath, Any]:
    """Everything in the model by path, with what is shared listed once."""
    nodes = dict(nnx.iter_graph(model, graph=True))
    hidden = [
        layer_name(path) for path, node in nodes.items() if isinstance(node, nnx.bridge.ToNNX)
    ]
    if hidden:
        warnings.warn(
            f"normjax's NNX tools do not reach the norm layers inside nnx.bridge.ToNNX, at "
            f"{', '.join(hidden)}. Use the Linen tools on the module that it wraps.",
            stacklevel=2,
        )
    return nodes
