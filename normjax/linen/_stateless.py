"""The Linen norms that have no variables, and no counterpart in Flax."""

from typing import Literal

import jax
from flax import linen as nn

from normjax import local_response_norm, mean_std_norm
from normjax._layers import watching
from normjax._ops.arguments import Values
from normjax._problem.problems import Implementation


class LocalResponseNorm(nn.Module):
    """Divides each element by the size of its neighbours, as `normjax.local_response_norm` does.

    `y = x / (kappa + c * S) ** beta`, with S the sum of x² in a window of `size` along each axis
    in `axis`, and `c = alpha / size ** len(axis)` if `scaled`, else `alpha`. y has x's shape.

    Attributes:
        size, axis, alpha, beta, kappa, scaled, even, implementation: as in that function.

    Example:
        >>> import jax.numpy as jnp, normjax.linen
        >>> layer = normjax.linen.LocalResponseNorm(3, alpha=3.0, beta=0.5, kappa=0.0)
        >>> print(layer.apply({}, jnp.array([3.0, 4.0])).round(3))
        [0.6 0.8]
    """

    size: int = 5
    axis: int | tuple[int, ...] = -1
    alpha: float = 1e-4
    beta: float = 0.75
    kappa: float = 1.0
    scaled: bool = True
    even: Literal["before", "after"] | None = None
    implementation: Implementation | None = None

    def __call__(self, x: Values) -> jax.Array:
        """Normalizes x."""
        return local_response_norm(
            x,
            size=self.size,
            axis=self.axis,
            alpha=self.alpha,
            beta=self.beta,
            kappa=self.kappa,
            scaled=self.scaled,
            even=self.even,
            implementation=self.implementation,
        )


class MeanStdNorm(nn.Module):
    """Gives its input mean 0 and variance 1, with no parameters, as `normjax.mean_std_norm` does.

    `y = (x - mean) / sqrt(var + epsilon)`, with the statistics taken along `axis`. y has x's shape.

    Attributes:
        axis, epsilon, implementation: as in that function.

    Example:
        >>> import jax.numpy as jnp, normjax.linen
        >>> print(normjax.linen.MeanStdNorm().apply({}, jnp.array([1.0, 5.0])).round(3))
        [-1.  1.]
    """

    axis: int | tuple[int, ...] = -1
    epsilon: float = 1e-8
    implementation: Implementation | None = None

    def __call__(self, x: Values) -> jax.Array:
        """Normalizes x."""
        x = watching.show_along(self, x, self.axis)
        return mean_std_norm(
            x, axis=self.axis, epsilon=self.epsilon, implementation=self.implementation
        )
