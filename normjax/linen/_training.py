"""Tools that change how the batch norms of a Linen model keep their moving statistics.

They write beside each layer's statistics in `batch_stats`, the one collection that every training
loop and lifted transformation already carries to a batch norm.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import jax
from flax import linen as nn

from normjax._layers import pooling
from normjax._tools import statistics
from normjax._tools.batches import stream
from normjax._tools.view import kinds
from normjax.linen._calls import STATS
from normjax.linen._convert import converted
from normjax.linen._tracing import Key, entries
from normjax.linen._unconverted import warn_when_ignored
from normjax.linen._view import Variables, view_of_statistics
from normjax.linen._weights import CONVERGING

UNPACKING = "method=lambda model, batch: model(batch[0]), which is Linen's forward="


def freeze(variables: Variables, *paths: str) -> Variables:
    """Gives variables under which batch norms use and keep their statistics, in training too.

    Scale and bias still get gradients. A `RunningNorm` is held likewise. The mark is an array named
    `frozen` in the layer's `batch_stats`, which `restore` keeps and Flax's `from_bytes` drops.
    Flax's own layers do not read it, and warn: use normjax's, or `convert` the model.

    Args:
        variables: a model's variables, with the collection `batch_stats`.
        *paths: the submodules to freeze, such as `"backbone.block_0"`. The default is all.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer, x = normjax.linen.BatchNorm(use_running_average=False), jnp.array([[1.0], [5.0]])
        >>> variables = normjax.linen.freeze(layer.init(jax.random.key(0), x))
        >>> y, new = layer.apply(variables, x, mutable=["batch_stats"])
        >>> print(y.ravel().round(3), new["batch_stats"]["mean"])
        [1. 5.] [0.]
    """
    view = view_of_statistics(variables)
    warn_when_ignored()
    return view.written(statistics.set_frozen(view, True, paths))


def unfreeze(variables: Variables, *paths: str) -> Variables:
    """Undoes `freeze`, for the submodules at `paths` or for all.

    Args:
        variables, *paths: as in `freeze`.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer = normjax.linen.BatchNorm(use_running_average=False)
        >>> variables = normjax.linen.freeze(layer.init(jax.random.key(0), jnp.ones((2, 1))))
        >>> sorted(normjax.linen.unfreeze(variables)["batch_stats"])
        ['mean', 'var']
    """
    view = view_of_statistics(variables)
    return view.written(statistics.set_frozen(view, False, paths))


def accumulate(variables: Variables, steps: int) -> Variables:
    """Gives variables under which `steps` micro-batches make one update of the statistics.

    This is the partner of `optax.MultiSteps(optimizer, steps)`. Each batch norm pools the moments
    of `steps` training calls, then updates once, as if they had been one batch. The pool is part
    of `batch_stats`, and starts empty. Flax's own layers do not read it, and warn: use normjax's,
    or `convert` the model.

    Args:
        variables: a model's variables, with the collection `batch_stats`.
        steps: the micro-batches in one update. 1 removes the pool.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer = normjax.linen.BatchNorm(use_running_average=False, momentum=0.5)
        >>> batches = jnp.array([[[0.0], [2.0]], [[10.0], [12.0]]])
        >>> variables = normjax.linen.accumulate(layer.init(jax.random.key(0), batches[0]), 2)
        >>> for x in batches:
        ...     variables |= layer.apply(variables, x, mutable=["batch_stats"])[1]
        ...     print(variables["batch_stats"]["mean"], variables["batch_stats"]["var"])
        [0.] [1.]
        [3.] [13.5]
    """
    pooling.check_steps(steps)
    view = view_of_statistics(variables)
    warn_when_ignored()
    return view.written(statistics.accumulate(view, steps))


def recalibrate(
    model: nn.Module,
    variables: Variables,
    batches: Iterable[Any],
    *,
    progress: bool = False,
    **kwargs: Any,
) -> Variables:
    """Gives `variables` with the moving statistics of all of `batches` together.

    With n, m and v a batch's count, mean and variance in one channel, and N the sum of n:
    `mean = sum(n * m) / N` and `var = sum(n * (v + (m - mean)²)) / N`.

    Each batch goes through `model.apply(variables, batch, **kwargs)` under `jax.jit`. Batch norms
    normalize it by its own statistics whatever their mode, so pass the arguments of inference,
    which turn dropout off. Those that are frozen or never called keep their statistics. Each
    spectral norm's `u` is first brought up to date with its weight. Flax's own layers work too.

    Args:
        model: a Linen module.
        variables: its variables.
        batches: any iterable, read once. A batch is an array or a pytree of arrays.
        progress: show a progress bar on standard error.
        **kwargs: for `apply`: `train=False`, say, or `method=lambda model, batch: ...`.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer = normjax.linen.BatchNorm(use_running_average=True)
        >>> batches = [jnp.array([[0.0], [2.0]]), jnp.array([[10.0], [12.0]])]
        >>> variables = layer.init(jax.random.key(0), batches[0])
        >>> stats = normjax.linen.recalibrate(layer, variables, batches)["batch_stats"]
        >>> print(stats["mean"], stats["var"])
        [6.] [26.]
    """
    model, view = converted(model), view_of_statistics(variables)
    start = statistics.start_recalibration(view)
    spectra = _spectra(variables)
    mutable = sorted({STATS, *(key[0] for key in spectra)})
    prepared = view.written(start)
    fixed = {name: tree for name, tree in prepared.items() if name not in mutable}
    state: Variables = {name: tree for name, tree in prepared.items() if name in mutable}

    @jax.jit
    def measure(fixed: Variables, state: Variables, batch: object) -> Variables:
        return model.apply({**fixed, **state}, batch, mutable=mutable, **kwargs)[1]

    is_stale = bool(spectra)

    def advance(state: Variables, batch: object) -> Variables:
        # Only a call reaches a spectral norm's weights. One is enough, and it takes an SVD.
        nonlocal is_stale
        with CONVERGING(is_stale):
            is_stale = False
            return measure(fixed, state, batch)

    if start.pools or spectra:
        state = stream(
            advance,
            state,
            batches if start.pools else itertools.islice(batches, 1),
            tool="recalibrate",
            unpacking=None if "method" in kwargs else UNPACKING,
            progress_label="Recalibrating" if progress else None,
        )

    states = statistics.measuring_states(view_of_statistics({**fixed, **state}))
    changes = statistics.finish_recalibration(view, states, has_spectra=bool(spectra))
    for key, value in _spectra(state).items():
        changes.values[key] = value
    return view.written(changes)


def _spectra(variables: Variables) -> dict[Key, jax.Array]:
    """The `u` and `sigma` of every spectral norm, which Flax names as "Dense_0/kernel/u"."""
    endings = tuple(f"/{name}" for name in kinds.SPECTRAL_NORM.statistics)
    found = entries({name: tree for name, tree in variables.items() if name != "params"})
    return {key: value for key, value in found.items() if str(key[-1]).endswith(endings)}
