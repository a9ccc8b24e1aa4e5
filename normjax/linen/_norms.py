"""The Linen layers that take the place of Flax's. Their names make the same automatic names."""

import dataclasses
from typing import Any

import jax
from flax import linen as nn

from normjax._layers.calls import Steps, as_array
from normjax._ops.arguments import Modulation, Values
from normjax._problem.problems import Activation, Implementation
from normjax.linen import _calls


def _keyword(default: Any) -> Any:
    """A field that leaves the positional arguments of Flax's layer, and of subclasses, in place."""
    return dataclasses.field(default=default, kw_only=True)


class BatchNorm(nn.BatchNorm):
    """Batch normalization: `flax.linen.BatchNorm`, with its arguments and variables.

    `y = activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, with one mean and variance
    for each channel along `axis`. y has x's shape. With `use_running_average=False` these are the
    batch's, and `moving = momentum * moving + (1 - momentum) * batch`. With `True` they are the
    moving statistics, `mean` and `var` in the collection `batch_stats`.

    Attributes:
        use_running_average, axis, momentum: as in Flax.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: as in Flax.
        use_scale, use_bias, scale_init, bias_init: as in Flax.
        force_float32_reductions: as in Flax.
        unbiased_moving_var: update `var` with the batch's variance times N / (N - 1), as PyTorch.
        debias: give the starting values no weight in `mean` and `var`, so that they are right from
            the first update. This adds a variable, `updates`.
        gate_first, round_before_scale, activation: as in `normjax.layer_norm`.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer = normjax.linen.BatchNorm(use_running_average=False, momentum=0.5)
        >>> x = jnp.array([[1.0], [5.0]])
        >>> y, new = layer.apply(layer.init(jax.random.key(0), x), x, mutable=["batch_stats"])
        >>> print(y.ravel().round(3), new["batch_stats"]["mean"], new["batch_stats"]["var"])
        [-1.  1.] [1.5] [2.5]
    """

    _renormalizes = False

    unbiased_moving_var: bool = _keyword(False)
    debias: bool = _keyword(False)
    gate_first: bool = _keyword(False)
    round_before_scale: bool = _keyword(False)
    activation: Activation | None = _keyword(None)
    implementation: Implementation | None = _keyword(None)

    @nn.compact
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
        return _calls.batch_norm(self, self, x, use_running_average, mask=mask, **steps)


class LayerNorm(nn.LayerNorm):
    """Layer normalization: `flax.linen.LayerNorm`, with its arguments and variables.

    `y = activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, with the statistics taken
    along `reduction_axes`. Scale and bias have x's shape along `feature_axes`. y has x's shape.

    Attributes:
        reduction_axes, feature_axes: as in Flax.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: as in Flax.
        use_scale, use_bias, scale_init, bias_init: as in Flax.
        force_float32_reductions: as in Flax.
        zero_centered: multiply by `1 + scale`. The default `scale_init`, ones, then gives zeros.
        gate_first, round_before_scale, activation: as in `normjax.layer_norm`.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer, x = normjax.linen.LayerNorm(), jnp.array([10000.0, 10002.0])
        >>> print(layer.apply(layer.init(jax.random.key(0), x), x).ravel().round(3))
        [-1.  1.]
    """

    zero_centered: bool = _keyword(False)
    gate_first: bool = _keyword(False)
    round_before_scale: bool = _keyword(False)
    activation: Activation | None = _keyword(None)
    implementation: Implementation | None = _keyword(None)

    @nn.compact
    def __call__(
        self,
        x: Values,
        *,
        mask: Values | None = None,
        modulation: Modulation | None = None,
        shortcut: Values | None = None,
        gate: Values | None = None,
    ) -> jax.Array:
        """Normalizes x. The keywords are those of `normjax.layer_norm`."""
        steps = Steps(modulation=modulation, shortcut=shortcut, gate=gate)
        return _calls.layer_norm(self, self, x, mask=mask, **steps)

    @nn.compact
    def add_norm(
        self,
        x: Values,
        residual: Values,
        *,
        mask: Values | None = None,
        modulation: Modulation | None = None,
        shortcut: Values | None = None,
        gate: Values | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """`(self(x + residual), x + residual)`, in one pass. Both have x's shape.

        Example:
            >>> import jax, jax.numpy as jnp, normjax.linen
            >>> layer = normjax.linen.LayerNorm()
            >>> x, residual = jnp.array([1.0, 2.0]), jnp.array([5.0, 0.0])
            >>> variables = layer.init(jax.random.key(0), x)
            >>> y, total = layer.apply(variables, x, residual, method="add_norm")
            >>> print(y.round(3), total)
            [ 1. -1.] [6. 2.]
        """
        steps = Steps(modulation=modulation, shortcut=shortcut, gate=gate)
        return _calls.layer_norm(self, self, x, mask=mask, residual=as_array(residual), **steps)


class RMSNorm(nn.RMSNorm):
    """Root-mean-square normalization: `flax.linen.RMSNorm`, with its arguments and variables.

    `y = activation(x / sqrt(mean(x²) + epsilon) * scale)`, with the mean taken along
    `reduction_axes`. Scale has x's shape along `feature_axes`. y has x's shape.

    Attributes:
        reduction_axes, feature_axes: as in Flax.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: as in Flax.
        use_scale, scale_init: as in Flax.
        force_float32_reductions: as in Flax.
        zero_centered: multiply by `1 + scale`. The default `scale_init`, ones, then gives zeros.
        gate_first, round_before_scale, activation: as in `normjax.layer_norm`.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer, x = normjax.linen.RMSNorm(), jnp.array([0.0, 0.0, 0.0, 6.0])
        >>> print(layer.apply(layer.init(jax.random.key(0), x), x).ravel().round(3))
        [0. 0. 0. 2.]
    """

    zero_centered: bool = _keyword(False)
    gate_first: bool = _keyword(False)
    round_before_scale: bool = _keyword(False)
    activation: Activation | None = _keyword(None)
    implementation: Implementation | None = _keyword(None)

    @nn.compact
    def __call__(
        self,
        x: Values,
        *,
        mask: Values | None = None,
        modulation: Modulation | None = None,
        shortcut: Values | None = None,
        gate: Values | None = None,
    ) -> jax.Array:
        """Normalizes x. The keywords are those of `normjax.layer_norm`."""
        steps = Steps(modulation=modulation, shortcut=shortcut, gate=gate)
        return _calls.layer_norm(self, self, x, mask=mask, **steps)

    @nn.compact
    def add_norm(
        self,
        x: Values,
        residual: Values,
        *,
        mask: Values | None = None,
        modulation: Modulation | None = None,
        shortcut: Values | None = None,
        gate: Values | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """`(self(x + residual), x + residual)`, in one pass. Both have x's shape.

        Example:
            >>> import jax, jax.numpy as jnp, normjax.linen
            >>> layer = normjax.linen.RMSNorm()
            >>> x, residual = jnp.array([1.0, 2.0]), jnp.array([2.0, -5.0])
            >>> variables = layer.init(jax.random.key(0), x)
            >>> y, total = layer.apply(variables, x, residual, method="add_norm")
            >>> print(y.round(3), total)
            [ 1. -1.] [ 3. -3.]
        """
        steps = Steps(modulation=modulation, shortcut=shortcut, gate=gate)
        return _calls.layer_norm(self, self, x, mask=mask, residual=as_array(residual), **steps)


class GroupNorm(nn.GroupNorm):
    """Group normalization: `flax.linen.GroupNorm`, with its arguments and variables.

    `y = activation((x - mean) / sqrt(var + epsilon) * scale + bias)` for x of shape
    `(batch, ..., channels)`, with one mean and variance for each sample and group of channels.
    y has x's shape.

    Attributes:
        num_groups, group_size, reduction_axes: as in Flax.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: as in Flax.
        use_scale, use_bias, scale_init, bias_init: as in Flax.
        force_float32_reductions: as in Flax.
        strided: put channel c in group `c % num_groups`, not `c // group_size`.
        channel_axis: where the channels are: 1 for PyTorch's layout.
        batch_axes: how many leading axes hold samples. 0 serves one image, as under `vmap`.
        gate_first, round_before_scale, activation: as in `normjax.layer_norm`.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer, x = normjax.linen.GroupNorm(num_groups=2), jnp.array([[0.0, 2.0, 30.0, 10.0]])
        >>> print(layer.apply(layer.init(jax.random.key(0), x), x).ravel().round(3))
        [-1.  1.  1. -1.]
    """

    strided: bool = _keyword(False)
    channel_axis: int = _keyword(-1)
    batch_axes: int = _keyword(1)
    gate_first: bool = _keyword(False)
    round_before_scale: bool = _keyword(False)
    activation: Activation | None = _keyword(None)
    implementation: Implementation | None = _keyword(None)

    @nn.compact
    def __call__(
        self,
        x: Values,
        *,
        mask: Values | None = None,
        modulation: Modulation | None = None,
        shortcut: Values | None = None,
        gate: Values | None = None,
    ) -> jax.Array:
        """Normalizes x. The keywords are those of `normjax.layer_norm`."""
        steps = Steps(modulation=modulation, shortcut=shortcut, gate=gate)
        return _calls.group_norm(self, self, x, mask=mask, **steps)


class InstanceNorm(nn.InstanceNorm):
    """Instance normalization: `flax.linen.InstanceNorm`, with its arguments and variables.

    `y = activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, with one mean and variance
    for each sample along axis 0 and each channel along `feature_axes`. y has x's shape.

    Attributes:
        feature_axes: as in Flax.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: as in Flax.
        use_scale, use_bias, scale_init, bias_init: as in Flax.
        force_float32_reductions: as in Flax.
        batch_axes: how many leading axes hold samples. 0 serves one image, as under `vmap`.
        gate_first, round_before_scale, activation: as in `normjax.layer_norm`.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer, x = normjax.linen.InstanceNorm(), jnp.array([[[0.0], [2.0]], [[30.0], [10.0]]])
        >>> print(layer.apply(layer.init(jax.random.key(0), x), x).ravel().round(3))
        [-1.  1.  1. -1.]
    """

    batch_axes: int = _keyword(1)
    gate_first: bool = _keyword(False)
    round_before_scale: bool = _keyword(False)
    activation: Activation | None = _keyword(None)
    implementation: Implementation | None = _keyword(None)

    @nn.compact
    def __call__(
        self,
        x: Values,
        *,
        mask: Values | None = None,
        modulation: Modulation | None = None,
        shortcut: Values | None = None,
        gate: Values | None = None,
    ) -> jax.Array:
        """Normalizes x. The keywords are those of `normjax.layer_norm`."""
        steps = Steps(modulation=modulation, shortcut=shortcut, gate=gate)
        return _calls.instance_norm(self, self, x, mask=mask, **steps)
