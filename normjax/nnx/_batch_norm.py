"""Batch norm for NNX."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from normjax._layers.calls import Steps, call_batch_norm, result_dtype
from normjax._layers.forms import resolve_axes
from normjax._layers.pooling import BatchState, Pool
from normjax._ops.arguments import Modulation, Values
from normjax._ops.moving import MovingStats
from normjax._problem.problems import Activation, Implementation
from normjax.nnx._base import Extended, extends, fit, notes_passed_defaults, promotes, read


class BatchNorm(nnx.BatchNorm, Extended):
    """Batch normalization: `flax.nnx.BatchNorm`, with its arguments and variables.

    `y = activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, with one mean and variance
    for each of the `num_features` channels along `axis`. y has x's shape. In training these are
    the batch's, and `moving = momentum * moving + (1 - momentum) * batch`. After `eval()`, or with
    `use_running_average=True`, they are the moving statistics `mean` and `var`.

    Args:
        num_features, use_running_average, axis, momentum: as in Flax.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: as in Flax.
        use_scale, use_bias, scale_init, bias_init: as in Flax.
        promote_dtype, rngs, scale_metadata, bias_metadata: as in Flax.
        unbiased_moving_var: update `var` with the batch's variance times N / (N - 1), as PyTorch.
        debias: give the starting values no weight in `mean` and `var`, so that they are right from
            the first update. This adds a variable, `updates`.
        gate_first, round_before_scale, activation: as in `normjax.layer_norm`.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Attributes:
        frozen: set by `normjax.nnx.freeze`. It outranks `use_running_average`.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.BatchNorm(1, momentum=0.5, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([[1.0], [5.0]])).ravel().round(3))
        [-1.  1.]
        >>> print(layer.mean[...], layer.var[...])
        [1.5] [2.5]
    """

    _renormalizes = False
    _loading_changes: Mapping[str, object] = {"momentum": 0.99, "unbiased_moving_var": False}
    # For layers that were pickled without these.
    debias = False
    updates: nnx.BatchStat | None = None

    @extends(nnx.BatchNorm)
    @notes_passed_defaults
    def __init__(
        self,
        *args: Any,
        unbiased_moving_var: bool = False,
        debias: bool = False,
        gate_first: bool = False,
        round_before_scale: bool = False,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.unbiased_moving_var = unbiased_moving_var
        self.gate_first = gate_first
        self.round_before_scale = round_before_scale
        self.activation = activation
        self.implementation = implementation
        self.frozen = False
        self.pool: nnx.Dict | None = nnx.data(None)
        self.debias = debias
        if debias:
            count_updates(self)

    def __call__(
        self,
        x: Values,
        use_running_average: bool | None = None,
        *,
        mask: Values | None = None,
        modulation: Modulation | None = None,
        shortcut: Values | None = None,
        gate: Values | None = None,
    ) -> jax.Array:
        """Normalizes x. The keywords are those of `normjax.layer_norm`."""
        steps = Steps(modulation=modulation, shortcut=shortcut, gate=gate)
        if use_running_average is None:
            use_running_average = self.use_running_average
        if use_running_average is None and not self.frozen:
            raise ValueError(
                "No `use_running_average` argument was provided to BatchNorm. Pass it to the "
                "constructor or the call, or set it with train(), eval() or nnx.view."
            )
        x, *arrays = read(self, x, "mean", "var", "scale", "bias")
        axes = resolve_axes("axis", self.axis, x.shape)
        mean, var, scale, bias = fit(self, x, axes, *arrays)
        if promotes(self) and not (use_running_average or self.frozen):
            # The hook may round these, which must not wear down what is stored.
            mean, var = fit(self, x, axes, *moving_stats(self))
        y, state = call_batch_norm(
            self,
            self,
            x,
            scale,
            bias,
            _with_shape(get_state(self, MovingStats(mean, var)), mean.shape),
            axes=axes,
            dtype=result_dtype(self.dtype, x, *arrays),
            mask=mask,
            use_running_average=bool(use_running_average),
            frozen=self.frozen,
            steps=steps,
        )
        if state is not None:
            store_state(self, state)
        return y


def moving_stats(layer: nnx.BatchNorm) -> MovingStats:
    return MovingStats(layer.mean.get_value(), layer.var.get_value())


def count_updates(layer: BatchNorm) -> None:
    layer.updates = nnx.data(nnx.BatchStat(jnp.zeros(layer.var.shape, jnp.float32)))


def get_state(layer: BatchNorm, moving: MovingStats) -> BatchState:
    pool = None if layer.pool is None else {name: v[...] for name, v in layer.pool.items()}
    return BatchState(moving, pool, None if layer.updates is None else layer.updates[...])


def store_state(layer: Any, state: BatchState) -> None:
    """Stores the parts that are not None."""
    _store(layer.mean, state.moving.mean)
    _store(layer.var, state.moving.var)
    for name, value in (state.pool or {}).items():
        _store(layer.pool[name], value)
    if state.updates is not None:
        _store_count(layer, state.updates.reshape(layer.updates.shape))


def set_pool(layer: BatchNorm, pool: Pool | None) -> None:
    # Layers stacked by scan or sharded by name need the metadata of the statistics here too.
    variables = {name: layer.mean.copy(value) for name, value in (pool or {}).items()}
    layer.pool = nnx.data(nnx.Dict(variables) if variables else None)


def _with_shape(state: BatchState, shape: tuple[int, ...]) -> BatchState:
    return jax.tree.map(lambda a: a if a.shape == shape else a.reshape(shape), state)


def _store_count(layer: Any, updates: jax.Array) -> None:
    """Keeps the count's dtype, as a `scan` needs, unless it is too narrow to end the warm-up."""
    narrow = jnp.finfo(layer.updates.dtype)
    most = 2 ** (narrow.nmant + 1)
    if narrow.bits < 32 and getattr(layer, "warmup_steps", 0) <= most:
        # A count that stuck at `most` would go on giving each batch too much weight.
        updates = jnp.where(updates < most, updates, float(narrow.max)).astype(narrow.dtype)
    layer.updates.set_value(updates)


def _store(variable: nnx.Variable, value: jax.Array) -> None:
    """Keeps the variable's shape and dtype, unless that would drop an imaginary part."""
    old = variable.get_raw_value()
    if value.shape != old.shape:
        value = value.reshape(old.shape)
    if value.dtype != old.dtype and not jnp.iscomplexobj(value):
        value = value.astype(jax.dtypes.canonicalize_dtype(old.dtype))
    # `variable[...] = value` would write into a NumPy array that a clone may share.
    variable.set_value(value)
