"""Diagnosing the norm layers of an NNX model."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, SupportsFloat

import jax
import numpy as np
from flax import nnx

from normjax._layers.watching import TAG
from normjax._tools.diagnosis import verdict
from normjax._tools.diagnosis.observing import PreparedModel, Tree
from normjax._tools.diagnosis.positions import Positions
from normjax._tools.diagnosis.report import Diagnosis
from normjax._tools.view.paths import dotted
from normjax.nnx._convert import converted
from normjax.nnx._graph import check_module, graph_nodes
from normjax.nnx._running import RunningNorm
from normjax.nnx._training import UNPACKING, Forward, controlled_view, recalibrate


def diagnose(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    show: bool = True,
    score: Callable[[Any], SupportsFloat] | None = None,
) -> Diagnosis:
    """Finds out why a model does badly in evaluation, by looking at its norms.

    A copy of the model runs on the batches under `jax.jit`, as after `eval()`. What each layer
    receives is compared with its moving statistics, and every norm is checked for NaN and overflow.
    Flax's own layers and hand-written norms work too. The model does not change.

    Args:
        model: an NNX module.
        batches: any iterable of shuffled batches, read once. Some hundred examples in all will do.
        forward: `forward(model, batch)` runs the model. The default is `model(batch)`.
        show: print the report, as well as returning it.
        score: `score(model)` gives a number, higher for a better model, such as its accuracy. It
            gets two copies after `eval()`: one as it is, and one recalibrated on `batches`, which
            are kept in memory for that. Recalibration is then advised only if it helped.

    Returns:
        The report, with `ok`, `problems` and a row for each norm.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.BatchNorm(1, rngs=nnx.Rngs(0)))
        >>> x = jnp.arange(64.0)[:, None]
        >>> y = model(x)
        >>> normjax.nnx.diagnose(model, [x], show=False).problems
        {'layers.0': 'lagging'}
    """
    check_module(model)

    def for_evaluation() -> nnx.Module:
        copy = nnx.clone(model, graph=True)
        copy.eval()
        return copy

    def recalibrated(batches: Iterable[Any]) -> nnx.Module:
        copy = for_evaluation()
        recalibrate(copy, batches, forward=forward)
        return copy

    trial = None if score is None else verdict.Scoring(score, for_evaluation, recalibrated)
    training = [dotted(path) for path, node in graph_nodes(model).items() if _is_training(node)]
    return verdict.diagnose(_subject(model, forward), batches, trial, training=training, show=show)


def _is_training(node: object) -> bool:
    """For layers other than batch norms, whose mode each call shows."""
    if isinstance(node, nnx.Dropout):
        return node.deterministic is False and node.rate > 0
    return isinstance(node, RunningNorm) and not (node.use_running_average or node.frozen)


def _subject(model: nnx.Module, forward: Forward | None) -> PreparedModel:
    copy = converted(model)
    norms = controlled_view(copy).select(lambda kind: kind.role == "norm")
    batch_norms = [layer.module for layer in norms if layer.kind.pools]
    in_training = [each for each in batch_norms if each.use_running_average is False]
    copy.eval()
    for batch_norm in in_training:
        batch_norm.use_running_average = False  # which a watched one reports, and does not obey

    parameters = nnx.to_flat_state(nnx.state(copy, nnx.Param, graph=True))
    positions = Positions({tuple(map(str, path)): np.shape(each) for path, each in parameters})
    for layer in norms:
        layer.module._diagnosed_path = dotted(layer.path)
        if layer.variables and (layer.stack or layer.kind.statistics):
            name = "mean" if layer.kind.statistics else next(iter(layer.variables))
            # A copy has the type and the metadata by which `scan` and `vmap` choose what to slice.
            like = getattr(layer.module, name)
            tag = positions.tag(dotted(layer.path), like.shape, has_statistics=name == "mean")
            setattr(layer.module, TAG, nnx.data(like.copy(tag)))
    graphdef, state = nnx.split(copy, graph=True)
    unpacking = UNPACKING if forward is None else None
    return PreparedModel(_Binder(graphdef, forward), state, _identify, positions, unpacking)


@dataclasses.dataclass(frozen=True)
class _Binder:
    graphdef: nnx.GraphDef
    forward: Forward | None

    def __call__(self, state: nnx.State) -> Callable[[Tree], Tree]:
        model = nnx.merge(self.graphdef, state, copy=True)
        return model if self.forward is None else functools.partial(self.forward, model)


def _identify(layer: nnx.Module) -> tuple[str, jax.Array | None]:
    path = getattr(layer, "_diagnosed_path", f"({type(layer).__name__} made in a call)")
    tag = getattr(layer, TAG, None)
    return path, None if tag is None else tag.get_raw_value()
