"""Running norm for NNX."""

from typing import Any

import jax
from flax import nnx

from normjax._layers.calls import as_array
from normjax._layers.forms import resolve_axes
from normjax._layers.running import (
    RunningStats,
    call_running_norm,
    check_clip,
    denormalize,
    starting_value,
)
from normjax._ops.arguments import Axes, AxisName, DType, IndexGroups, flag
from normjax._problem.problems import Implementation
from normjax.nnx._base import fit


class RunningNorm(nnx.Module):
    """Normalizes observations or returns by the statistics of all that it has seen.

    `y = clip((x - mean) / sqrt(var + epsilon))`, with one mean and biased variance for each of the
    `num_features` channels along `axis`. In training a call first pools x into `mean`, `var` and
    `count`, which are `nnx.BatchStat` and carry no gradient. After `eval()` it only normalizes.

    Args:
        num_features: the number of channels.
        epsilon: added to the variance.
        center: with False, `y = clip(x / sqrt(var + epsilon))`, which keeps a reward's sign. The
            variance is still the one about the mean.
        clip: keep y from `-clip` to `clip`, or None.
        axis: the axis, or axes, of the features. `()` serves one feature with no axis, a return.
        use_running_average: whether calls leave the statistics alone, as in `BatchNorm`.
        axis_name, axis_index_groups: pool across these devices, as in `BatchNorm`.
        dtype: the result's. The default is x's, or float32 for integers.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> layer = normjax.nnx.RunningNorm(1)
        >>> for x in jnp.array([[[0.0], [2.0]], [[10.0], [12.0]]]):
        ...     y = layer(x)
        >>> print(layer.mean[...], layer.var[...], layer.inverse(y).ravel().round())
        [6.] [26.] [10. 12.]
    """

    mean: nnx.BatchStat
    var: nnx.BatchStat
    count: nnx.BatchStat
    center = True  # for layers that were pickled without it

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-8,
        center: bool = True,
        clip: float | None = None,
        axis: Axes = -1,
        use_running_average: bool = False,
        axis_name: AxisName | None = None,
        axis_index_groups: IndexGroups | None = None,
        dtype: DType | None = None,
        implementation: Implementation | None = None,
    ) -> None:
        check_clip(clip)
        for name in RunningStats._fields:
            setattr(self, name, nnx.BatchStat(starting_value(name, (num_features,))))
        self.num_features = num_features
        self.epsilon = epsilon
        self.center = flag("center", center)
        self.clip = clip
        self.axis = axis
        self.use_running_average = use_running_average
        self.axis_name = axis_name
        self.axis_index_groups = axis_index_groups
        self.dtype = dtype
        self.implementation = implementation
        self.frozen = False

    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Any = None
    ) -> jax.Array:
        """Normalizes x. `mask` says which elements count toward the statistics."""
        if use_running_average is None:
            use_running_average = self.use_running_average
        x, axes, stats = self._fitted(x)
        y, new = call_running_norm(
            self,
            x,
            stats,
            axes=axes,
            mask=mask,
            use_running_average=use_running_average,
            frozen=self.frozen,
        )
        for name, value in ({} if new is None else new._asdict()).items():
            getattr(self, name).set_value(value.reshape(self.num_features))
        return y

    def inverse(self, y: Any) -> jax.Array:
        """Undoes a call, clipping aside: `y * sqrt(var + epsilon)`, plus `mean` if it centers."""
        y, axes, stats = self._fitted(y)
        return denormalize(y, stats, axes=axes, epsilon=self.epsilon, center=self.center)

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            use_running_average: if True, calls leave the statistics alone.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def _fitted(self, x: Any) -> tuple[jax.Array, tuple[int, ...], RunningStats]:
        x = as_array(x)
        axes = resolve_axes("axis", self.axis, x.shape)
        stored = (getattr(self, name)[...] for name in RunningStats._fields)
        return x, axes, RunningStats(*fit(self, x, axes, *stored))
