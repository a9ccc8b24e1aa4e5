"""Diagnosing the norm layers of a Linen model."""

from collections.abc import Callable, Iterable
from typing import Any, SupportsFloat

import jax
import numpy as np
from flax import linen as nn
from flax.traverse_util import unflatten_dict

from normjax._layers.watching import TAG
from normjax._tools.diagnosis import verdict
from normjax._tools.diagnosis.observing import PreparedModel, Tree
from normjax._tools.diagnosis.positions import Positions, Shape
from normjax._tools.diagnosis.report import Diagnosis
from normjax._tools.view.paths import Path, dotted
from normjax.linen._calls import STATS
from normjax.linen._convert import converted
from normjax.linen._tracing import entries
from normjax.linen._training import UNPACKING, recalibrate
from normjax.linen._view import Variables, view_of_statistics


def diagnose(
    model: nn.Module,
    variables: Variables,
    batches: Iterable[Any],
    *,
    show: bool = True,
    score: Callable[[Variables], SupportsFloat] | None = None,
    **kwargs: Any,
) -> Diagnosis:
    """Finds out why a model does badly in evaluation, by looking at its norms.

    Each batch goes through `model.apply(variables, batch, **kwargs)` under `jax.jit`. What each
    layer receives is compared with its moving statistics, and every norm is checked for NaN and
    overflow. Flax's own layers and hand-written norms work too. The variables do not change.

    Args:
        model, variables: a Linen module, and all of its variables.
        batches: any iterable of shuffled batches, read once. Some hundred examples in all will do.
        show: print the report, as well as returning it.
        score: `score(variables)` gives a number, higher for a better model, such as its accuracy.
            It gets the variables as they are, and recalibrated on `batches`, which are kept in
            memory for that. Recalibration is then advised only if it helped.
        **kwargs: the arguments of inference: `train=False`, say, or `method=`.

    Returns:
        The report, with `ok`, `problems` and a row for each norm.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> from flax import linen as nn
        >>> model, x = nn.Sequential([nn.BatchNorm(use_running_average=True)]), jnp.eye(4)
        >>> variables = model.init(jax.random.key(0), x)
        >>> normjax.linen.diagnose(model, variables, [x], show=False).problems
        {'layers_0': 'never-updated'}
    """
    ours, mutable = converted(model), kwargs.pop("mutable", [STATS])

    def bind(variables: Variables) -> Callable[[Tree], Tree]:
        def apply(batch: Tree) -> Tree:
            result = ours.apply(variables, batch, mutable=mutable, **kwargs)
            return result if mutable is False else result[0]

        return apply

    def recalibrated(batches: Iterable[Any]) -> Variables:
        return recalibrate(model, variables, batches, **kwargs) if variables else variables

    trial = None if score is None else verdict.Scoring(score, lambda: variables, recalibrated)
    tagged, positions = _tagged(variables)
    unpacking = None if "method" in kwargs else UNPACKING
    subject = PreparedModel(bind, tagged, _identify, positions, unpacking)
    return verdict.diagnose(subject, batches, trial, show=show)


def _tagged(variables: Variables) -> tuple[Variables, Positions]:
    """Tags all that may be a norm, stacked or not, since `nn.jit` too lets layers share a trace."""
    layers = view_of_statistics(variables).layers if variables else []
    stored = entries(variables)
    shapes: dict[Path, Shape] = {}
    for path, value in entries(variables.get("params", {})).items():
        for leaf in jax.tree.leaves(value):
            shapes[path] = np.shape(leaf)

    positions = Positions(shapes)
    for layer in layers:
        tag = positions.tag(dotted(layer.path), np.shape(layer.moving.var), has_statistics=True)
        stored[STATS, *layer.path, TAG] = tag
    tagged = {layer.path for layer in layers}
    not_norms = {path[:-1] for path in shapes if path[-1] not in ("scale", "bias")}
    for path, shape in shapes.items():
        module = path[:-1]
        if module not in not_norms and module not in tagged:
            tagged.add(module)
            stored["params", *module, TAG] = positions.tag(
                dotted(module), shape, has_statistics=False
            )
    return {**variables, **unflatten_dict(stored)}, positions


def _identify(layer: nn.Module) -> tuple[str, jax.Array | None]:
    tag: jax.Array | None = layer.get_variable(STATS, TAG, layer.get_variable("params", TAG))
    return dotted(layer.path), tag
