"""Running norm for Linen."""

import dataclasses
from typing import Any

import jax
from flax import linen as nn

from normjax._layers.calls import as_array
from normjax._layers.forms import resolve_axes, sizes
from normjax._layers.running import RunningStats, call_running_norm, denormalize, starting_value
from normjax._ops.arguments import Axes, AxisName, DType, IndexGroups
from normjax._problem.problems import Implementation
from normjax.linen._calls import FROZEN, STATS


class RunningNorm(nn.Module):
    """Normalizes observations or returns by the statistics of all that it has seen.

    It is `normjax.nnx.RunningNorm`, with `mean`, `var` and `count` in the collection `batch_stats`.
    A call first pools x into them unless `use_running_average` is true. If neither the constructor
    nor the call sets that, it pools whenever `batch_stats` is mutable. `init` pools nothing.

    Attributes:
        use_running_average: whether calls leave the statistics alone.
        epsilon: added to the variance.
        center: with False, it divides by the deviation and subtracts nothing, which keeps a
            reward's sign.
        clip: keep the result from `-clip` to `clip`, or None.
        axis: the axis, or axes, of the features. `()` serves one feature with no axis, a return.
        axis_name, axis_index_groups: pool across these devices, as in `BatchNorm`.
        dtype: the result's. The default is x's, or float32 for integers.
        implementation: `"xla"`, `"cpu"`, `"gpu"`, or `None` for the fastest.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> layer = normjax.linen.RunningNorm()
        >>> batches = jnp.array([[[0.0], [2.0]], [[10.0], [12.0]]])
        >>> variables = layer.init(jax.random.key(0), batches[0])
        >>> for x in batches:
        ...     y, variables = layer.apply(variables, x, mutable=["batch_stats"])
        >>> print(variables["batch_stats"]["mean"], variables["batch_stats"]["var"])
        [6.] [26.]
        >>> print(layer.apply(variables, y, method="inverse").ravel().round())
        [10. 12.]
    """

    use_running_average: bool | None = None
    epsilon: float = 1e-8
    clip: float | None = None
    axis: Axes = -1
    axis_name: AxisName | None = None
    axis_index_groups: IndexGroups | None = None
    dtype: DType | None = None
    implementation: Implementation | None = None
    center: bool = dataclasses.field(default=True, kw_only=True)

    @nn.compact
    def __call__(
        self, x: Any, use_running_average: bool | None = None, *, mask: Any = None
    ) -> jax.Array:
        """Normalizes x. `mask` says which elements count toward the statistics."""
        modes = (self.use_running_average, use_running_average)
        if all(mode is None for mode in modes):
            use_running_average = not self.is_mutable_collection(STATS)
        else:
            use_running_average = nn.merge_param("use_running_average", *modes)
        x = as_array(x)
        axes, stats = _declare(self, x)
        y, new = call_running_norm(
            self,
            x,
            stats,
            axes=axes,
            mask=mask,
            use_running_average=bool(use_running_average) or self.is_initializing(),
            frozen=self.has_variable(STATS, FROZEN),
        )
        for name, value in ({} if new is None else new._asdict()).items():
            self.put_variable(STATS, name, value)
        return y

    @nn.compact
    def inverse(self, y: Any) -> jax.Array:
        """Undoes a call, clipping aside: `y * sqrt(var + epsilon)`, plus `mean` if it centers."""
        y = as_array(y)
        axes, stats = _declare(self, y)
        return denormalize(y, stats, axes=axes, epsilon=self.epsilon, center=self.center)


def _declare(layer: RunningNorm, x: jax.Array) -> tuple[tuple[int, ...], RunningStats]:
    axes = resolve_axes("axis", layer.axis, x.shape)
    shape = sizes(x.shape, axes)
    found = (layer.variable(STATS, n, starting_value, n, shape) for n in RunningStats._fields)
    return axes, RunningStats(*(variable.value for variable in found))
