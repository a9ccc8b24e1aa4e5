"""Layer, RMS, group and instance norm for NNX."""

from typing import Any

import jax
from flax import nnx

from normjax._layers.calls import Steps, as_array, call_standardize
from normjax._layers.forms import Form, group_form, instance_form, layer_form
from normjax._ops.arguments import Modulation, Values
from normjax._problem.problems import Activation, Implementation
from normjax.nnx._base import Extended, check_features, extends, fit, notes_passed_defaults, read


class LayerNorm(nnx.LayerNorm, Extended):
    """Layer normalization: `flax.nnx.LayerNorm`, with its arguments and variables.

    `y = activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, with the statistics taken
    along `reduction_axes`, and `num_features` values of scale and bias along `feature_axes`.
    y has x's shape.

    Args:
        num_features, reduction_axes, feature_axes: as in Flax.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: as in Flax.
        use_scale, use_bias, scale_init, bias_init: as in Flax.
        promote_dtype, rngs, scale_metadata, bias_metadata: as in Flax.
        zero_centered: multiply by `1 + scale`. The default `scale_init` is then zeros.
        gate_first, round_before_scale, activation: as in `normjax.layer_norm`.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.LayerNorm(2, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([10000.0, 10002.0])).round(3))
        [-1.  1.]
    """

    @extends(nnx.LayerNorm)
    @notes_passed_defaults
    def __init__(
        self,
        *args: Any,
        zero_centered: bool = False,
        gate_first: bool = False,
        round_before_scale: bool = False,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **_with_neutral_scale(kwargs, zero_centered))
        self.zero_centered = zero_centered
        self.gate_first = gate_first
        self.round_before_scale = round_before_scale
        self.activation = activation
        self.implementation = implementation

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
        return _layer_norm(self, x, None, mask, steps, center=True)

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
            >>> import jax.numpy as jnp, normjax.nnx
            >>> from flax import nnx
            >>> layer = normjax.nnx.LayerNorm(2, rngs=nnx.Rngs(0))
            >>> y, total = layer.add_norm(jnp.array([1.0, 2.0]), jnp.array([5.0, 0.0]))
            >>> print(y.round(3), total)
            [ 1. -1.] [6. 2.]
        """
        steps = Steps(modulation=modulation, shortcut=shortcut, gate=gate)
        return _layer_norm(self, x, as_array(residual), mask, steps, center=True)


class RMSNorm(nnx.RMSNorm, Extended):
    """Root-mean-square normalization: `flax.nnx.RMSNorm`, with its arguments and variables.

    `y = activation(x / sqrt(mean(x²) + epsilon) * scale)`, with the mean taken along
    `reduction_axes`, and `num_features` values of scale along `feature_axes`. y has x's shape.

    Args:
        num_features, reduction_axes, feature_axes: as in Flax.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: as in Flax.
        use_scale, scale_init: as in Flax.
        promote_dtype, rngs, scale_metadata: as in Flax.
        zero_centered: multiply by `1 + scale`. The default `scale_init` is then zeros.
        gate_first, round_before_scale, activation: as in `normjax.layer_norm`.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.RMSNorm(4, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([0.0, 0.0, 0.0, 6.0])).round(3))
        [0. 0. 0. 2.]
    """

    @extends(nnx.RMSNorm)
    @notes_passed_defaults
    def __init__(
        self,
        *args: Any,
        zero_centered: bool = False,
        gate_first: bool = False,
        round_before_scale: bool = False,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **_with_neutral_scale(kwargs, zero_centered))
        self.zero_centered = zero_centered
        self.gate_first = gate_first
        self.round_before_scale = round_before_scale
        self.activation = activation
        self.implementation = implementation

    def __call__(
        self,
        x: Values,
        mask: Values | None = None,
        *,
        modulation: Modulation | None = None,
        shortcut: Values | None = None,
        gate: Values | None = None,
    ) -> jax.Array:
        """Normalizes x. The keywords are those of `normjax.layer_norm`."""
        steps = Steps(modulation=modulation, shortcut=shortcut, gate=gate)
        return _layer_norm(self, x, None, mask, steps, center=False)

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
            >>> import jax.numpy as jnp, normjax.nnx
            >>> from flax import nnx
            >>> layer = normjax.nnx.RMSNorm(2, rngs=nnx.Rngs(0))
            >>> y, total = layer.add_norm(jnp.array([1.0, 2.0]), jnp.array([2.0, -5.0]))
            >>> print(y.round(3), total)
            [ 1. -1.] [ 3. -3.]
        """
        steps = Steps(modulation=modulation, shortcut=shortcut, gate=gate)
        return _layer_norm(self, x, as_array(residual), mask, steps, center=False)


class GroupNorm(nnx.GroupNorm, Extended):
    """Group normalization: `flax.nnx.GroupNorm`, with its arguments and variables.

    `y = activation((x - mean) / sqrt(var + epsilon) * scale + bias)` for x of shape
    `(batch, ..., num_features)`, with one mean and variance for each sample and group of channels.
    y has x's shape.

    Args:
        num_features, num_groups, group_size, reduction_axes: as in Flax.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: as in Flax.
        use_scale, use_bias, scale_init, bias_init: as in Flax.
        promote_dtype, rngs, scale_metadata, bias_metadata: as in Flax.
        strided: put channel c in group `c % num_groups`, not `c // group_size`.
        channel_axis: where the channels are: 1 for PyTorch's layout.
        batch_axes: how many leading axes hold samples. 0 serves one image, as under `vmap`.
        gate_first, round_before_scale, activation: as in `normjax.layer_norm`.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.GroupNorm(4, num_groups=2, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([[0.0, 2.0, 30.0, 10.0]])).round(3))
        [[-1.  1.  1. -1.]]
    """

    @extends(nnx.GroupNorm)
    @notes_passed_defaults
    def __init__(
        self,
        *args: Any,
        strided: bool = False,
        channel_axis: int = -1,
        batch_axes: int = 1,
        gate_first: bool = False,
        round_before_scale: bool = False,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.strided = strided
        self.channel_axis = channel_axis
        self.batch_axes = batch_axes
        self.gate_first = gate_first
        self.round_before_scale = round_before_scale
        self.activation = activation
        self.implementation = implementation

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
        x, scale, bias = read(self, x, "scale", "bias")
        form = group_form(self, self, x.shape, self.num_groups)
        check_features(self, x, form.feature_axes, self.num_groups * self.group_size)
        return _standardize(self, form, x, scale, bias, mask, steps)


class InstanceNorm(nnx.InstanceNorm, Extended):
    """Instance normalization: `flax.nnx.InstanceNorm`, with its arguments and variables.

    `y = activation((x - mean) / sqrt(var + epsilon) * scale + bias)`, with one mean and variance
    for each sample along axis 0 and each of the `num_features` channels along `feature_axes`.
    y has x's shape.

    Args:
        num_features, feature_axes: as in Flax.
        epsilon, dtype, param_dtype, use_fast_variance, axis_name, axis_index_groups: as in Flax.
        use_scale, use_bias, scale_init, bias_init: as in Flax.
        promote_dtype, rngs, scale_metadata, bias_metadata: as in Flax.
        batch_axes: how many leading axes hold samples. 0 serves one image, as under `vmap`.
        gate_first, round_before_scale, activation: as in `normjax.layer_norm`.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> layer = normjax.nnx.InstanceNorm(1, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.array([[[0.0], [2.0]], [[30.0], [10.0]]])).ravel().round(3))
        [-1.  1.  1. -1.]
    """

    @extends(nnx.InstanceNorm)
    @notes_passed_defaults
    def __init__(
        self,
        *args: Any,
        batch_axes: int = 1,
        gate_first: bool = False,
        round_before_scale: bool = False,
        activation: Activation | None = None,
        implementation: Implementation | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.batch_axes = batch_axes
        self.gate_first = gate_first
        self.round_before_scale = round_before_scale
        self.activation = activation
        self.implementation = implementation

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
        x, scale, bias = read(self, x, "scale", "bias")
        return _standardize(self, instance_form(self, self, x.shape), x, scale, bias, mask, steps)


def _with_neutral_scale(kwargs: dict[str, Any], zero_centered: bool) -> dict[str, Any]:
    return {"scale_init": nnx.initializers.zeros, **kwargs} if zero_centered else kwargs


def _layer_norm(
    layer: LayerNorm | RMSNorm,
    x: Values,
    residual: jax.Array | None,
    mask: Values | None,
    steps: Steps,
    *,
    center: bool,
) -> Any:
    if center:
        array, scale, bias = read(layer, x, "scale", "bias")
    else:
        array, scale = read(layer, x, "scale")
        bias = None
    form = layer_form(layer, array.shape, center=center, zero_centered=layer.zero_centered)
    return _standardize(layer, form, array, scale, bias, mask, steps, residual)


def _standardize(
    layer: nnx.Module,
    form: Form,
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    mask: Values | None,
    steps: Steps,
    residual: jax.Array | None = None,
) -> Any:
    scale, bias = fit(layer, x, form.feature_axes, scale, bias)
    return call_standardize(
        layer, layer, form, x, scale, bias, mask=mask, residual=residual, steps=steps
    )
