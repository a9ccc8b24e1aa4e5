"""Finds norms that are no layers of Flax's or ours, for the tools that go by a layer's type."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

import normjax
from normjax._ops.arguments import warn
from normjax._tools.view.paths import Path, dotted, listing

# Runs a model: `forward(variables, args, kwargs)`.
RunModel = Callable[[Any, Sequence[object], Mapping[str, object]], object]


class TracedNorm(NamedTuple):
    """A norm that a trace of the model shows."""

    source: str  # file:line
    weights: list[Path]  # of its scale and bias among the variables
    hand_written: bool  # or else it is a call of normjax's


def traced_norms(
    forward: RunModel, variables: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[TracedNorm]:
    """The norms that the model computes on the user's example arguments."""
    # A new object for each variable, since `find_norms` tells arguments apart by identity.
    shapes = jax.tree.map(_shape_if_array, variables)
    norms = []
    for site in normjax.find_norms(forward, shapes, args, kwargs).found:
        weights = [_variable_path(keys[1:]) for keys in site.weights if keys[0].idx == 0]
        norms.append(TracedNorm(site.source, weights, site.hand_written))
    return norms


def _shape_if_array(leaf: Any) -> object:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else leaf


def _variable_path(keys: jax.tree_util.KeyPath) -> Path:
    """Leaves out the last step, into an `nnx.Variable` or an `nn.Partitioned`."""
    if keys[-1] == jax.tree_util.GetAttrKey("value"):
        keys = keys[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def warn_left_by_convert(norms: list[TracedNorm]) -> None:
    """Names the hand-written ones: by the module that holds their weights, or else by line."""
    places = []
    for norm in norms:
        if norm.hand_written:
            module = dotted(norm.weights[0][:-1]) if norm.weights else ""
            places.append(module or norm.source)
    if places:
        warn(
            f"convert left the norms in {listing(dict.fromkeys(places), 4)} as they are, because "
            "they are not Flax's layers. normjax.rewrite runs any norm as normjax's, however it "
            "is written.",
            UserWarning,
        )


def warn_of_nothing_converted(has_ours: bool) -> None:
    if has_ours:
        reason = "the model's norm layers are normjax's already. For"
    else:
        reason = "it found none of Flax's norm layers in the model. For"
    warn(f"convert changes nothing: {reason} hand-written norms, use normjax.rewrite.", UserWarning)
