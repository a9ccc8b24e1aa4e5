"""Tools that change how the batch norms of an NNX model keep their moving statistics."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from flax import nnx

from normjax._layers import pooling
from normjax._tools import statistics
from normjax._tools.batches import stream
from normjax._tools.view import kinds
from normjax._tools.view.model import Variable
from normjax._tools.view.paths import layer_name
from normjax.nnx._convert import is_foreign_subclass, upgrade
from normjax.nnx._graph import check_module
from normjax.nnx._view import NnxView, view_of
from normjax.nnx._weights import converge_spectra

Forward = Callable[[Any, Any], Any]
UNPACKING = "forward=lambda model, batch: model(batch[0])"


def freeze(module: nnx.Module) -> None:
    """Makes the batch norms in `module` use and keep their moving statistics, in place.

    They stay so through `train()`, `nnx.view` and `use_running_average=False`, until `unfreeze`.
    Scale and bias still get gradients. Flax's own batch norms become normjax's. A `RunningNorm`
    is held likewise. No state holds this: `normjax.interop.norm_settings` saves it.

    Args:
        module: a model, or any part of one.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> normjax.nnx.freeze(layer)
        >>> layer.train()
        >>> print(layer(jnp.array([[1.0], [5.0]])).ravel().round(3), layer.mean[...])
        [1. 5.] [0.]
    """
    view = controlled_view(module)
    view.write(statistics.set_frozen(view, True))


def unfreeze(module: nnx.Module) -> None:
    """Undoes `freeze`, in place: the batch norms in `module` follow their mode again.

    Args:
        module: a model, or any part of one.

    Example:
        >>> import normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> normjax.nnx.freeze(layer)
        >>> normjax.nnx.unfreeze(layer)
        >>> layer.frozen
        False
    """
    check_module(module)
    view = view_of(module)
    view.write(statistics.set_frozen(view, False))


def accumulate(module: nnx.Module, steps: int) -> None:
    """Makes `steps` micro-batches one update of the moving statistics, in place.

    This is the partner of `optax.MultiSteps(optimizer, steps)`. Each batch norm in `module` pools
    the moments of `steps` training calls, then updates once, as if they had been one batch. The
    pool is `nnx.BatchStat` state, and starts empty. Flax's own batch norms become normjax's.

    Args:
        module: a model, or any part of one.
        steps: the micro-batches in one update. 1 removes the pool.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> normjax.nnx.accumulate(layer, 2)
        >>> for x in jnp.array([[[0.0], [2.0]], [[10.0], [12.0]]]):
        ...     y = layer(x)
        ...     print(layer.mean[...], layer.var[...])
        [0.] [1.]
        [3.] [13.5]
    """
    pooling.check_steps(steps)
    view = controlled_view(module)
    view.write(statistics.accumulate(view, steps))


def recalibrate(
    model: nnx.Module,
    batches: Iterable[Any],
    *,
    forward: Forward | None = None,
    progress: bool = False,
) -> None:
    """Sets the moving statistics to those of all of `batches` together, in place.

    With n, m and v a batch's count, mean and variance in one channel, and N the sum of n:
    `mean = sum(n * m) / N` and `var = sum(n * (v + (m - mean)²)) / N`.

    The model runs under `jax.jit` as after `eval()`, except that its batch norms normalize each
    batch by its own statistics. Those that are frozen or never called keep theirs. Each spectral
    norm's `u` is first brought up to date with its weight. Nothing else in the model changes, and
    nothing at all if a batch raises. Flax's own layers work too.

    Args:
        model: an NNX module.
        batches: any iterable, read once. A batch is an array or a pytree of arrays.
        forward: `forward(model, batch)` runs the model. The default is `model(batch)`.
        progress: show a progress bar on standard error.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        >>> normjax.nnx.recalibrate(layer, [jnp.array([[0.0], [2.0]]), jnp.array([[10.0], [12.0]])])
        >>> print(layer.mean[...], layer.var[...])
        [6.] [26.]
    """
    check_module(model)
    copy = nnx.clone(model, graph=True)
    copy.eval()
    view = controlled_view(copy)
    view.write(statistics.start_recalibration(view))
    has_spectra = any(each.kind is kinds.SPECTRAL_NORM and each.normalizes for each in view.layers)
    if has_spectra:
        converge_spectra(copy)  # first, as the batch norms must see the weights that will run

    view = view_of(copy)
    states = statistics.measuring_states(view)
    if states:
        graphdef, state = nnx.split(copy, graph=True)
        states = stream(
            functools.partial(_measure, graphdef, forward, state),
            states,
            batches,
            tool="recalibrate",
            unpacking=UNPACKING if forward is None else None,
            progress_label="Recalibrating" if progress else None,
        )

    original = view_of(model)
    changes = statistics.finish_recalibration(original, states, has_spectra)
    for old, new in zip(_spectra(original), _spectra(view), strict=True):
        changes.values[old.key] = new.value
    original.write(changes)


def _spectra(view: NnxView) -> list[Variable]:
    """The `u` and `sigma` of every spectral norm, in an order that a copy of the model shares."""
    wrappers = view.select(lambda kind: kind is kinds.SPECTRAL_NORM)
    found: list[Variable] = []
    for wrapper in sorted(wrappers, key=lambda layer: layer.path):
        for normalized in wrapper.normalizes:
            found += normalized.variables.values()
    return found


@functools.partial(jax.jit, static_argnums=(0, 1))
def _measure(
    graphdef: nnx.GraphDef,
    forward: Forward | None,
    state: nnx.State,
    states: statistics.States,
    batch: object,
) -> statistics.States:
    """The batch norms' states after one more batch."""
    model: Any = nnx.merge(graphdef, state, copy=True)
    view = view_of(model)
    view.write(statistics.store_states(view, states))
    if forward is None:
        model(batch)
    else:
        forward(model, batch)
    return statistics.measuring_states(view_of(model))


def controlled_view(model: nnx.Module) -> NnxView:
    """The view of a model whose batch norms are made normjax's, in place, so that they obey."""
    check_module(model)
    layers = view_of(model).select(lambda kind: kind.pools)
    for layer in layers:
        if is_foreign_subclass(layer.module):
            raise TypeError(
                f"The batch norm at {layer_name(layer.path)} is a {type(layer.module).__name__}, a "
                "subclass of Flax's, which this tool cannot control. Derive it from "
                "normjax.nnx.BatchNorm."
            )
    for layer in layers:
        if type(layer.module) is nnx.BatchNorm:
            upgrade(layer.module)
    return view_of(model)
