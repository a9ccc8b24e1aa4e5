"""Diagnosing the norm layers of a Linen model."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from flax import linen as nn

from normjax._tools.diagnosis import causes
from normjax._tools.diagnosis.observing import observe, with_receipts
from normjax._tools.diagnosis.report import Diagnosis
from normjax.linen._calls import POOL, STATS
from normjax.linen._convert import converted
from normjax.linen._intercept import intercept
from normjax.linen._training import UNPACKING, Path, Variables, map_layers, moving_stats


def diagnose(
    model: nn.Module,
    variables: Variables,
    batches: Iterable[Any],
    *,
    show: bool = True,
    **kwargs: Any,
) -> Diagnosis:
    """Finds out why a model is good in training and bad in evaluation. It changes nothing.

    Each batch goes through `model.apply(variables, batch, **kwargs)` under `jax.jit`. Batch norms
    normalize it by its own statistics whatever their mode, so no layer is blamed for an earlier
    one's error. What each layer receives is compared with its moving statistics. Flax's own layers
    work too.

    Args:
        model, variables: a Linen module, and its variables with `batch_stats`.
        batches: any iterable of shuffled batches, read once. Some hundred examples in all will do.
        show: print the report, as well as returning it.
        **kwargs: the arguments of inference: `train=False`, say, or `method=`.

    >>> import jax, jax.numpy as jnp, normjax.linen
    >>> from flax import linen as nn
    >>> model, x = nn.Sequential([nn.BatchNorm(use_running_average=True)]), jnp.eye(4)
    >>> normjax.linen.diagnose(model, model.init(jax.random.key(0), x), [x], show=False).problems
    {'layers_0': 'never-updated'}
    """
    model, positions = converted(model), causes.Positions()

    def number(path: Path, stats: Variables) -> Variables:
        return {**stats, POOL: positions.pool(path, moving_stats(stats))}

    @jax.jit
    def step(variables: Variables, batch: Any) -> Any:
        with intercept(_keep_callbacks, _keep_callbacks):
            result = model.apply(variables, batch, **{"mutable": [STATS], **kwargs})
        return [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array)]

    calls = observe(
        functools.partial(step, map_layers(number, variables) if variables else variables),
        batches,
        _path_of,
        unpacking=None if "method" in kwargs else UNPACKING,
    )
    return causes.diagnose(calls, positions, show=show)


def _keep_callbacks(proceed: Any, args: Any, kwargs: Any, context: Any) -> Any:
    return with_receipts(proceed(*args, **kwargs))


def _path_of(layer: nn.Module) -> str:
    return causes.dotted(layer.path)
