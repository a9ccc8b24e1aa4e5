"""Folding the batch norms of an NNX model."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from normjax._jax.shapes import traceable
from normjax._tools.folding.plan import FoldReport, Merger, own_copy, plan, warn_if_idle
from normjax.nnx._batch_norm import BatchNorm
from normjax.nnx._fold_layer import FoldedNorm
from normjax.nnx._fold_probe import describe, find_layers, probe

Model = TypeVar("Model", bound=nnx.Module)


def fold_batch_norm(
    model: Model,
    /,
    *example_args: Any,
    method: str | Callable[..., Any] = "__call__",
    **example_kwargs: Any,
) -> Model:
    """Returns an inference model with each foldable batch norm folded into the layer before it.

    The pairs are found by tracing `model(*example_args, **example_kwargs)` in `eval()` mode. A
    batch norm, ours or Flax's, is folded if it alone receives the output of a `Linear`,
    `LinearGeneral`, `Einsum`, `Conv` or `ConvTranspose`. With `gain = scale / sqrt(var + epsilon)`,
    that layer's kernel becomes `kernel * gain` and its bias `(its bias - mean) * gain + bias`. Any
    other batch norm stays, and `fold_report` says why.

    Args:
        model: It is left untouched, and shares nothing with the result. One made by
            `nnx.eval_shape` gives a target to restore a checkpoint into.
        *example_args: Arguments of an inference call. Only the shapes and dtypes of arrays matter,
            so a `jax.ShapeDtypeStruct` will do. The result holds for every call that takes the
            same Python branches as this one.
        method: The method to trace, by name, or a function of the model and the example.
        **example_kwargs: Keyword arguments of that call.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.Linear(3, 4, rngs=rngs), normjax.nnx.BatchNorm(4, rngs=rngs))
        >>> folded = normjax.nnx.fold_batch_norm(model, jnp.ones((2, 3)))
        >>> len(nnx.state(folded, nnx.BatchStat))
        0
    """
    folded, report = _fold(model, functools.partial(_call, method, example_args, example_kwargs))
    warn_if_idle(report)
    graph, state = nnx.split(folded, graph=True)
    return nnx.merge(graph, jax.tree.map(own_copy, state))


def fold_report(
    model: nnx.Module,
    /,
    *example_args: Any,
    method: str | Callable[..., Any] = "__call__",
    **example_kwargs: Any,
) -> FoldReport:
    """Says which batch norms `fold_batch_norm` folds, and why it leaves the others.

    Args:
        model, method, *example_args, **example_kwargs: As in `fold_batch_norm`.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> model = nnx.Sequential(nnx.tanh, normjax.nnx.BatchNorm(3, rngs=rngs))
        >>> print(normjax.nnx.fold_report(model, jnp.ones((2, 3))))
        0 of 1 batch norms folded
          layers.1: kept, because it follows `tanh`, not a Linear, Conv or ConvTranspose
    """
    return _fold(model, functools.partial(_call, method, example_args, example_kwargs))[1]


def _fold(model: Model, run: Callable[[Any], Any]) -> tuple[Model, FoldReport]:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be an `nnx.Module`, but is a {type(model).__name__}. "
            "To fold the arrays of any other model, use `normjax.fold_batch_norm`."
        )
    model = nnx.clone(model, graph=True)
    model.eval()
    layers = describe(model)[0]
    mergers, report = plan(lambda: layers, lambda chosen: probe(_apply(model, chosen), run))
    return _apply(model, mergers), report


def _call(method: str | Callable[..., Any], args: Any, kwargs: Any, model: nnx.Module) -> object:
    """Runs the example. Its arguments come back too, as the model may have stored into them."""

    def is_stateful(node: object) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    def prepare(leaf: Any) -> Any:
        return nnx.clone(leaf, graph=True) if is_stateful(leaf) else traceable(leaf)

    call = getattr(model, method) if isinstance(method, str) else functools.partial(method, model)
    args, kwargs = jax.tree.map(prepare, (args, kwargs), is_leaf=is_stateful)
    return call(*args, **kwargs), args, kwargs


def _apply(model: Model, mergers: dict[str, Merger]) -> Model:
    model = nnx.clone(model, graph=True)
    layers = find_layers(model)
    for path, merger in mergers.items():
        layer, norm = layers[merger.layer].module, layers[path].module
        # New variables, since a layer that the example never calls may share the old ones.
        layer.kernel = layer.kernel.copy(merger.kernel)
        layer.bias = nnx.Param(merger.bias) if layer.bias is None else layer.bias.copy(merger.bias)
        layer.use_bias = True
        masked = merger.masked and isinstance(norm, BatchNorm)  # Flax's ignores it in inference
        replacement = FoldedNorm(norm, norm.mean.copy(merger.at_zero) if masked else None)
        # In place, which reaches every reference: shared, cyclic or inside a tuple.
        norm.__dict__.clear()
        norm.__dict__.update(vars(replacement))
        object.__setattr__(norm, "__class__", FoldedNorm)
    return model
