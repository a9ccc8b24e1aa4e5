"""Diagnosing the norm layers of an NNX model."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx

from normjax._tools.diagnosis import causes
from normjax._tools.diagnosis.observing import observe
from normjax._tools.diagnosis.report import Diagnosis
from normjax.nnx._batch_norm import moving_stats, set_pool
from normjax.nnx._convert import converted
from normjax.nnx._graph import check_module, graph_nodes
from normjax.nnx._training import UNPACKING, Forward, run, upgraded_batch_norms


def diagnose(
    model: nnx.Module, batches: Iterable[Any], *, forward: Forward | None = None, show: bool = True
) -> Diagnosis:
    """Finds out why a model is good in training and bad in evaluation. It changes nothing.

    A copy of the model runs under `jax.jit` as after `eval()`, except that its batch norms
    normalize each batch by its own statistics, so no layer is blamed for an earlier one's error.
    What each layer receives is compared with its moving statistics. Flax's own layers work too.

    Args:
        model: an NNX module.
        batches: any iterable of shuffled batches, read once. Some hundred examples in all will do.
        forward: `forward(model, batch)` runs the model. The default is `model(batch)`.
        show: print the report, as well as returning it.

    >>> import jax.numpy as jnp, normjax.nnx
    >>> from flax import nnx
    >>> model, x = nnx.Sequential(nnx.BatchNorm(1, rngs=nnx.Rngs(0))), jnp.arange(64.0)[:, None]
    >>> y = model(x)
    >>> normjax.nnx.diagnose(model, [x], show=False).problems
    {'layers.0': 'lagging'}
    """
    check_module(model)
    copy: Any = converted(model)
    copy.eval()
    nodes, positions = graph_nodes(copy), causes.Positions()
    for path, layer in upgraded_batch_norms(nodes).items():
        set_pool(layer, positions.pool(path, moving_stats(layer)))
    for path, node in nodes.items():
        if isinstance(node, nnx.Module) and hasattr(node, "epsilon"):
            node._diagnosed_path = causes.dotted(path)  # type: ignore[attr-defined]
    graphdef, state = nnx.split(copy, graph=True)
    step = functools.partial(_step, graphdef, forward, state)
    calls = observe(step, batches, _path_of, unpacking=UNPACKING if forward is None else None)
    return causes.diagnose(calls, positions, show=show)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(graphdef: Any, forward: Forward | None, state: Any, batch: Any) -> None:
    run(nnx.merge(graphdef, state, copy=True), forward, batch)


def _path_of(layer: Any) -> str:
    return getattr(layer, "_diagnosed_path", f"({type(layer).__name__} made in a call)")
