"""Folding the batch norms of a Linen model."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
from flax import core, traverse_util
from flax import linen as nn

from normjax._tools.folding.flow import Flow
from normjax._tools.folding.plan import FoldReport, Merger, own_copy, plan, warn_if_idle
from normjax._tools.view.paths import dotted
from normjax.linen._calls import FROZEN, STATS
from normjax.linen._fold_layer import FOLDED, folding
from normjax.linen._fold_probe import Probe
from normjax.linen._subclass import Model, running_under
from normjax.linen._view import Variables


def fold_batch_norm(
    model: Model, variables: Variables, /, *example_args: Any, **kwargs: Any
) -> tuple[Model, Variables]:
    """Returns a module and its variables, with each foldable batch norm folded away.

    The pairs are found by tracing `model.apply(variables, *example_args, **kwargs)`. A batch norm,
    ours or Flax's, is folded if it alone receives the output of a `Dense`, `DenseGeneral`,
    `Einsum`, `Conv` or `ConvTranspose`. With `gain = scale / sqrt(var + epsilon)`, that layer's
    kernel becomes `kernel * gain` and its bias `(its bias - mean) * gain + bias`. Any other batch
    norm stays, and `fold_report` says why.

    Args:
        model: It is left untouched. The result has the same attributes and methods.
        variables: They are left untouched, and share nothing with the result. Those of
            `jax.eval_shape(model.init, ...)` give a target to restore a checkpoint into.
        *example_args: Arguments of an inference call. Only the shapes and dtypes of arrays matter,
            so a `jax.ShapeDtypeStruct` will do. The result holds for every call that takes the
            same Python branches as this one.
        **kwargs: Keyword arguments of `apply`, such as `method`, and of the model, such as `train`.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> from flax import linen as nn
        >>> model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True)])
        >>> x = jnp.ones((2, 3))
        >>> variables = model.init(jax.random.key(0), x)
        >>> folded, variables = normjax.linen.fold_batch_norm(model, variables, x)
        >>> list(variables), folded.apply(variables, x).shape
        (['params'], (2, 4))
    """
    mergers, report = _plan(model, variables, example_args, kwargs)
    warn_if_idle(report)
    return running_under(model, folding), jax.tree.map(own_copy, _apply(variables, mergers))


def fold_report(
    model: nn.Module, variables: Variables, /, *example_args: Any, **kwargs: Any
) -> FoldReport:
    """Says which batch norms `fold_batch_norm` folds, and why it leaves the others.

    Args:
        model, variables, *example_args, **kwargs: As in `fold_batch_norm`.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> from flax import linen as nn
        >>> model = nn.Sequential([nn.Dense(4), nn.BatchNorm(use_running_average=True)])
        >>> x = jnp.ones((2, 3))
        >>> print(normjax.linen.fold_report(model, model.init(jax.random.key(0), x), x))
        1 of 1 batch norms folded
          layers_1: folded into `layers_0`
    """
    return _plan(model, variables, example_args, kwargs)[1]


def _plan(
    model: nn.Module, variables: Variables, args: Any, kwargs: Any
) -> tuple[dict[str, Merger], FoldReport]:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`model` must be an instance of a Linen module, but is a {type(model).__name__}. "
            "For an NNX model use `normjax.nnx.fold_batch_norm`."
        )
    if not isinstance(variables, Mapping):
        raise TypeError(
            "`variables` must be the mapping that `model.apply` takes, but is a "
            f"{type(variables).__name__}. Pass it before the example arguments."
        )
    original = functools.cache(lambda: Probe(model, variables, args, kwargs))

    def probe(mergers: dict[str, Merger]) -> Flow:
        if not mergers:
            return original().flow
        return Probe(running_under(model, folding), _apply(variables, mergers), args, kwargs).flow

    return plan(lambda: original().layers(), probe)


def _apply(variables: Variables, mergers: dict[str, Merger]) -> Variables:
    flat = traverse_util.flatten_dict(core.unfreeze(dict(variables)))
    paths = {dotted(key[1:-1]): key[1:-1] for key in flat}
    for norm, merger in mergers.items():
        path = paths[norm]
        for name, array in (("kernel", merger.kernel), ("bias", merger.bias)):
            key = ("params", *paths[merger.layer], name)
            flat[key] = nn.meta.replace_boxed(flat.get(key, array), array)
        for key in [key for key in flat if key[: len(path) + 1] == (STATS, *path)]:
            if key[len(path) + 1] != FROZEN:
                del flat[key]
        for name in ("scale", "bias"):
            flat.pop(("params", *path, name), None)
        flat["params", *path, FOLDED] = merger.at_zero
    folded = traverse_util.unflatten_dict(flat)
    return core.freeze(folded) if isinstance(variables, core.FrozenDict) else folded
