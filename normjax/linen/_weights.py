"""Weight norm and spectral norm for Linen. The functions can run on Flax's wrappers too."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from normjax._layers import weights
from normjax._layers.calls import result_dtype
from normjax._layers.forms import sizes
from normjax._layers.watching import TAG
from normjax._ops import arguments

# True while `bake_weights` runs a model. It is part of every jit's cache key.
BAKING = jax.make_user_context(False)
# True while a tool runs a model to bring each spectral norm's `u` up to date with its weight.
CONVERGING = jax.make_user_context(False)
# In a wrapper's "params": the wrapped layer's weights are normalized already.
BAKED = "baked"
# Ends the name of a weight in a box, such as `nn.Partitioned`.
_BOXED = "/value"


class WeightNorm(nn.WeightNorm):
    """Runs a layer with each weight split into a direction and a learned length.

    This is weight normalization (Salimans and Kingma 2016, arXiv:1602.07868), with the arguments
    and variables of `flax.linen.WeightNorm`. The layer runs with
    `scale * w / sqrt(sum(w²) + epsilon)` in place of each weight w.

    Attributes:
        layer_instance: the layer to wrap.
        epsilon: added to the sum of squares.
        dtype, param_dtype: of the normalized weights, and of the scales.
        use_scale, scale_init: whether to learn the scales, and their start.
        feature_axes: the axes of w that are not summed over. None gives one length for all of w.
        variable_filter: normalize the parameters whose path contains one of these names. The
            default takes kernels, and None takes all.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> from flax import linen as nn
        >>> layer = normjax.linen.WeightNorm(nn.Dense(1))
        >>> variables = layer.init(jax.random.key(0), jnp.eye(2))
        >>> variables["params"]["layer_instance"]["kernel"] = jnp.array([[3.0], [4.0]])
        >>> print(layer.apply(variables, jnp.eye(2)).ravel().round(3))
        [0.6 0.8]
    """

    @nn.compact
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the wrapped layer with its weights normalized."""
        return weight_norm(self, *args, **kwargs)


class SpectralNorm(nn.SpectralNorm):
    """Runs a layer with each weight divided by its largest singular value.

    This is spectral normalization (Miyato et al. 2018, arXiv:1802.05957), with the arguments and
    variables of `flax.linen.SpectralNorm`. Each call estimates that value by power iteration.

    Attributes:
        layer_instance: the layer to wrap.
        n_steps: the iterations in each call.
        epsilon: the least length that a vector is divided by.
        dtype, param_dtype: of the normalized weights, and of the stored `u` and `sigma`.
        error_on_non_matrix: refuse more than two axes. Otherwise the leading ones count as one.
        collection_name: where `u` and `sigma` are stored.
        variable_filter: normalize the parameters whose path contains one of these names, such as
            `{"kernel"}`. The default takes all that have two or more axes, as Flax does, and `init`
            warns if one seems to be a bias or an adapter's factor.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> from flax import linen as nn
        >>> layer, x = normjax.linen.SpectralNorm(nn.Dense(2), n_steps=10), jnp.ones(2)
        >>> variables = layer.init(jax.random.key(0), x, update_stats=False)
        >>> variables["params"]["layer_instance"]["kernel"] = jnp.diag(jnp.array([4.0, 1.0]))
        >>> print(layer.apply(variables, x, update_stats=False).round(3))
        [1.   0.25]
    """

    variable_filter: Iterable[str] | None = dataclasses.field(default=None, kw_only=True)

    @nn.compact
    def __call__(self, *args: Any, update_stats: bool, **kwargs: Any) -> Any:
        """Calls the wrapped layer likewise. `update_stats` stores the iteration's progress."""
        return spectral_norm(self, *args, update_stats=update_stats, **kwargs)


def weight_norm(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    def normalize(name: str, weight: jax.Array) -> jax.Array | None:
        name = _stored_name(wrapper, "params", name, "scale")
        if not matches_filter(wrapper.variable_filter, name):
            return None
        axes, scale = weights.kept_axes(wrapper.feature_axes, weight.shape), None
        if wrapper.use_scale:
            shape = sizes(weight.shape, axes)
            scale = wrapper.param(f"{name}/scale", wrapper.scale_init, shape, wrapper.param_dtype)
        epsilon, dtype = (
            arguments.epsilon(wrapper.epsilon),
            result_dtype(wrapper.dtype, weight, scale),
        )
        return weights.weight_norm(weight, scale, axes=axes, epsilon=epsilon, dtype=dtype)

    return _call_normalized(wrapper, normalize, weights.MATCHING, args, kwargs)


def spectral_norm(wrapper: Any, /, *args: Any, update_stats: bool, **kwargs: Any) -> Any:
    collection, stored = wrapper.collection_name, wrapper.param_dtype
    variable_filter = getattr(wrapper, "variable_filter", None)  # Flax's wrapper has none
    paths = []

    def normalize(name: str, weight: jax.Array) -> jax.Array | None:
        name = _stored_name(wrapper, collection, name, "u")
        if not matches_filter(variable_filter, name):
            return None
        if not weights.has_spectrum(weight.shape, wrapper.n_steps, wrapper.error_on_non_matrix):
            return None
        paths.append(name.removesuffix(_BOXED).split("/")[1:])

        def draw() -> jax.Array:
            return jax.random.normal(wrapper.make_rng("params"), (1, weight.shape[-1]), stored)

        u = wrapper.variable(collection, f"{name}/u", draw)
        sigma = wrapper.variable(collection, f"{name}/sigma", jnp.ones, (), stored)
        if CONVERGING.value and wrapper.is_mutable_collection(collection):
            stale = weights.Spectrum(u.value, sigma.value)
            u.value, sigma.value = weights.converged_spectrum(weight, stale)
        normalized, spectrum = weights.spectral_norm(
            weight,
            weights.Spectrum(u.value, sigma.value),
            n_steps=wrapper.n_steps,
            epsilon=arguments.epsilon(wrapper.epsilon),
            dtype=result_dtype(wrapper.dtype, weight, u.value),
        )
        if update_stats:
            u.value, sigma.value = spectrum
        return normalized

    y = _call_normalized(wrapper, normalize, weights.MATRICES, args, kwargs)
    if wrapper.is_initializing() and variable_filter is None:
        weights.warn_of_unlikely_weights(paths, "{'kernel'}")
    return y


def matches_filter(variable_filter: Iterable[str] | None, name: str) -> bool:
    wanted = [variable_filter] if isinstance(variable_filter, str) else variable_filter
    return not wanted or any(each in name for each in wanted)


def _stored_name(wrapper: nn.Module, collection: str, name: str, variable: str) -> str:
    """The weight's name as the wrapper's `variable` has it, were it boxed or unboxed since."""
    for candidate in (name, name + _BOXED, name.removesuffix(_BOXED)):
        if wrapper.has_variable(collection, f"{candidate}/{variable}"):
            return candidate
    return name


def _call_normalized(
    wrapper: Any,
    normalize: Callable[[str, jax.Array], jax.Array | None],
    rule: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`normalize` gives a parameter's replacement, or None. Only init and baking store those."""
    layer, replaced = wrapper.layer_instance, []
    if wrapper.has_variable("params", BAKED):
        return layer(*args, **kwargs)

    def replace(path: tuple[Any, ...], weight: jax.Array) -> jax.Array:
        name = f"{layer.name}/{jax.tree_util.keystr(path[1:], simple=True, separator='/')}"
        normalized = None if name.endswith(TAG) else normalize(name, weight)
        if normalized is None:
            return weight
        replaced.append(name)
        return normalized

    y = nn.map_variables(
        lambda layer: layer(*args, **kwargs),
        "params",
        trans_in_fn=lambda variables: jax.tree.map_with_path(replace, variables),
        init=wrapper.is_initializing(),
        mutable=BAKING.value,
    )(layer)
    if BAKING.value:
        wrapper.put_variable("params", BAKED, jnp.ones(()))
    if wrapper.is_initializing() and not replaced:
        weights.warn_of_no_weights(wrapper, rule)
    return y
