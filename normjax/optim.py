"""Helpers for optax."""

import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from flax import linen as nn
from flax import nnx

from normjax._tools.hand_written import TracedNorm
from normjax._tools.view.model import ModelView
from normjax._tools.view.paths import Path, dotted, listing
from normjax.linen import _hand_written as linen_hand_written
from normjax.linen import _view as linen_view
from normjax.linen._tracing import entries
from normjax.nnx import _hand_written as nnx_hand_written
from normjax.nnx import _view as nnx_view
from normjax.nnx._graph import graph_nodes

__all__ = ["weight_decay_mask"]


def weight_decay_mask(
    model: nnx.Module | nn.Module,
    *example_args: Any,
    decay_biases: bool = True,
    extra_norms: tuple[type, ...] = (),
    hand_written: bool = False,
    **example_kwargs: Any,
) -> Callable[[Any], Any]:
    """Makes a `mask=` for `optax.adamw` and the like, which spares the parameters of norms.

    It knows them by the layer's type, normjax's or Flax's, whatever their name or rank. Of a
    `WeightNorm` it spares the scales, and not the wrapped layer's weights.

    Args:
        model: an NNX or Linen module.
        *example_args, **example_kwargs: what a Linen model's `init` takes after its keys, or what
            an NNX model is called with, which only `hand_written` needs. The model is traced with
            them, not run. A `jax.ShapeDtypeStruct` serves for an array.
        decay_biases: with `False`, every parameter named `bias` is spared as well.
        extra_norms: further layer types whose own parameters are spared.
        hand_written: also spare the scale and bias of each norm that `normjax.find_norms` finds.
            A batch norm is found in training only. Without it such weights decay, with a warning
            if there are example arguments.

    Returns:
        A function from the model's parameters, or any part of them under the same paths, to a tree
        of the same structure with `True` where weight decay applies.

    Example:
        >>> import normjax.nnx, normjax.optim, optax
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(2, 3, rngs=rngs), normjax.nnx.RMSNorm(3, rngs=rngs))
        >>> mask = normjax.optim.weight_decay_mask(model)
        >>> optimizer = nnx.Optimizer(model, optax.adamw(1e-3, mask=mask), wrt=nnx.Param)
        >>> mask(nnx.to_pure_dict(nnx.state(model, nnx.Param)))
        {'layers': {0: {'bias': True, 'kernel': True}, 1: {'scale': False}}}
    """
    has_example = bool(example_args or example_kwargs)
    others: dict[Path, bool] = {}
    if isinstance(model, nn.Module):
        view = linen_view.view_of(model, None, example_args, example_kwargs, tuple(extra_norms))
        stored, spared = entries(view.variables), _variables_of_norms(view)
        decays = {key[1:]: key not in spared for key in stored if key[0] == "params"}
        others = {key: False for key in stored if key[0] != "params"}
        trace = functools.partial(linen_hand_written.norms_in_call, model, view.variables)
    elif isinstance(model, nnx.Module):
        _check_nnx_example(example_args, example_kwargs, hand_written)
        spared = _variables_of_norms(nnx_view.view_of(model, tuple(extra_norms)))
        decays = {
            tuple(map(str, path)): id(node) not in spared
            for path, node in graph_nodes(model).items()
            if isinstance(node, nnx.Variable | jax.Array)
        }
        trace = functools.partial(nnx_hand_written.norms_in_call, model)
    else:
        raise TypeError(
            f"Expected an NNX or Linen module, but got a {type(model).__name__}. "
            "Parameters alone do not say which layers they belong to."
        )

    missed: list[Path] = []
    if hand_written:
        for norm in trace(example_args, example_kwargs):
            decays.update({_entry(decays, path): False for path in norm.weights})
    elif has_example:
        for norm in _hand_written_if_traceable(trace, example_args, example_kwargs):
            missed += [path for path in norm.weights if decays[_entry(decays, path)]]

    if missed:
        names = dict.fromkeys(map(dotted, missed))
        warnings.warn(
            f"weight_decay_mask decays the weights of hand-written norms: {listing(names, 4)}. "
            "To spare them, pass hand_written=True.",
            stacklevel=2,
        )
    elif all(decays.values()):
        hint = " For hand-written ones, pass example arguments and hand_written=True."
        warnings.warn(
            f"weight_decay_mask found no norm's weights to spare in {type(model).__name__}."
            + ("" if hand_written else hint),
            stacklevel=2,
        )

    if not decay_biases:
        decays = {path: decay and path[-1] != "bias" for path, decay in decays.items()}
    if isinstance(model, nn.Module):
        # Optimizers usually hold the collection "params" alone, but may hold all the variables.
        whole = {("params", *path): decay for path, decay in decays.items()}
        decays = others | whole | decays

    def decays_at(keys: jax.tree_util.KeyPath, _: object) -> bool:
        path = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
        return decays[_entry(decays, path)]

    def mask(params: Any) -> Any:
        return jax.tree.map_with_path(decays_at, params)

    return mask


def _variables_of_norms(view: ModelView) -> set[Hashable]:
    """Their keys, so a parameter that a norm shares with another layer is spared under any path."""
    norms = view.select(lambda kind: kind.role in ("norm", "wrapper"))
    return {variable.key for layer in norms for variable in layer.own_variables}


def _check_nnx_example(args: Sequence[object], kwargs: Mapping[str, object], needed: bool) -> None:
    if needed and not (args or kwargs):
        raise TypeError(
            "hand_written=True traces the model, but no example arguments came with it. "
            "Pass what the model is called with, as in weight_decay_mask(model, x, ...)."
        )
    if kwargs and not (args or needed):
        raise TypeError(
            "Only a Linen model needs example arguments, unless hand_written=True, but an NNX "
            f"model came with the keywords {list(kwargs)}. Check their spelling."
        )


def _hand_written_if_traceable(
    trace: Callable[..., list[TracedNorm]], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[TracedNorm]:
    """Only a warning depends on this trace, so its errors must not cost the user their mask."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return [norm for norm in trace(args, kwargs) if norm.hand_written]
    except Exception:
        return []


def _entry(decays: Mapping[Path, bool], path: Path) -> Path:
    # A leaf may lie below its parameter's path, inside an nnx.Variable or an nn.Partitioned.
    for length in range(len(path), 0, -1):
        if path[:length] in decays:
            return path[:length]
    raise ValueError(
        f"The model that this weight decay mask was made for has no parameter {dotted(path)!r}. "
        "Make the mask from the model that the optimizer trains."
    )
