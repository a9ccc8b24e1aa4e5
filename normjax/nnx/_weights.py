"""Weight norm and spectral norm for NNX."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx

from normjax._layers import weights
from normjax._layers.calls import result_dtype
from normjax._layers.forms import sizes
from normjax._layers.watching import TAG
from normjax._ops import arguments
from normjax.nnx._base import extends, promotes
from normjax.nnx._by_path import by_path, path_text
from normjax.nnx._graph import GraphPath

Weights = dict[GraphPath, jax.Array]


class WeightNorm(nnx.WeightNorm):
    """Runs a layer with each weight split into a direction and a learned length.

    This is weight normalization (Salimans and Kingma 2016, arXiv:1602.07868), with Flax's
    arguments. The layer runs with `scale * w / sqrt(sum(w²) + epsilon)` in place of each weight w.
    Unlike Flax's, it leaves w as it is, and gradients pass through the normalization.

    Args:
        layer_instance: the layer to wrap.
        feature_axes: the axes of w that are not summed over. None gives one length for all of w.
        use_scale, scale_init: whether to learn `scales`, which are `nnx.Param`, and their start.
        epsilon: added to the sum of squares.
        dtype, param_dtype: of the normalized weights, and of the scales.
        variable_filter: an NNX filter for the parameters to normalize. The default takes kernels.
        promote_dtype: converts a weight and its scale, as in Flax.
        rngs: for `scale_init`.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> linear = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
        >>> linear.kernel[...] = jnp.array([[3.0], [4.0]])
        >>> layer = normjax.nnx.WeightNorm(linear, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.eye(2)).ravel().round(3), linear.kernel[...].ravel())
        [0.6 0.8] [3. 4.]
    """

    @extends(nnx.WeightNorm)
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        use_scale = kwargs.pop("use_scale", True)
        # Flax would give `scale_init` a stream in place of a key, and no dtype.
        super().__init__(*args, use_scale=False, **kwargs)
        self.use_scale = use_scale
        self.baked = False
        found = self._weights()
        if not found:
            weights.warn_of_no_weights(self, weights.MATCHING)
        if use_scale:
            shapes = {path: sizes(w.shape, self._axes(w.shape)) for path, w in found.items()}
            scales = {
                path: nnx.Param(self.scale_init(kwargs["rngs"].params(), shape, self.param_dtype))
                for path, shape in shapes.items()
            }
            self.scales = by_path(scales)  # type: ignore[assignment]
        else:
            # With no scale, nothing else would tell a stack of layers from one larger weight.
            self.weight_rank = next((w.ndim for w in found.values()), None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the wrapped layer with its weights normalized."""
        if not args and "x" in kwargs and "x" not in _signature(self.layer_instance).parameters:
            args = (kwargs.pop("x"),)  # Flax's name for the first input, whatever the layer's is
        return _call_with(
            self.layer_instance, {} if self.baked else self._normalized(), args, kwargs
        )

    def _weights(self) -> Weights:
        found = _parameters(self.layer_instance).items()
        return {path: w[...] for path, w in found if self.variable_filter(path, w)}

    def _axes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return weights.kept_axes(self.feature_axes, shape)

    def _normalized(self, stack_rank: int = 0) -> Weights:
        found, scales = self._weights(), self.scales or {}
        if self.use_scale:
            _check_unchanged(self, found, scales)

        def normalize(weight: jax.Array, scale: jax.Array | None) -> jax.Array:
            if promotes(self):
                weight, scale = self.promote_dtype((weight, scale), dtype=self.dtype)
            return weights.weight_norm(
                weight,
                scale,
                axes=self._axes(weight.shape),
                epsilon=arguments.epsilon(self.epsilon),
                dtype=result_dtype(self.dtype, weight, scale),
            )

        return {
            path: _for_stack(normalize, stack_rank)(w, scales[path][...] if scales else None)
            for path, w in found.items()
        }

    def _stack_rank(self) -> int | None:
        """How many leading axes stack layers. None for Flax's with no scale, which cannot tell."""
        found = self._weights()
        if not found:
            return 0
        path, weight = next(iter(found.items()))
        if self.scales:
            return self.scales[path].ndim - len(self._axes(weight.shape))
        rank = getattr(self, "weight_rank", None)
        return None if rank is None else weight.ndim - rank

    def _bake(self) -> bool:
        stack_rank = self._stack_rank()
        if stack_rank is None:
            return False
        self.layer_instance = _with_weights(self.layer_instance, self._normalized(stack_rank))
        self.scales = nnx.data(None)
        return True


class SpectralNorm(nnx.SpectralNorm):
    """Runs a layer with each weight divided by its largest singular value.

    This is spectral normalization (Miyato et al. 2018, arXiv:1802.05957), with Flax's arguments.
    Each call estimates that value, sigma, by power iteration, which training continues from call
    to call. Unlike Flax's, it leaves the weights as they are, and gradients pass through sigma.

    Args:
        layer_instance: the layer to wrap.
        n_steps: the iterations in each call.
        epsilon: the least length that a vector is divided by.
        dtype, param_dtype: of the normalized weights, and of the stored `u` and `sigma`.
        error_on_non_matrix: refuse more than two axes. Otherwise the leading ones count as one.
        update_stats: start in training mode, in which calls store the iteration's progress.
        variable_filter: an NNX filter for the parameters to normalize, such as
            `nnx.PathContains("kernel")`. The default takes all that have two or more axes, as Flax
            does, and warns if one seems to be a bias or an adapter's factor.
        rngs: for the iteration's first vector.

    Example:
        >>> import jax.numpy as jnp, normjax.nnx
        >>> from flax import nnx
        >>> linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        >>> linear.kernel[...] = jnp.diag(jnp.array([4.0, 1.0]))
        >>> layer = normjax.nnx.SpectralNorm(linear, n_steps=10, rngs=nnx.Rngs(0))
        >>> print(layer(jnp.ones(2)).round(3), linear.kernel[0, 0])
        [1.   0.25] 4.0
    """

    variable_filter: nnx.filterlib.Predicate | None = None  # for those converted or unpickled

    @extends(nnx.SpectralNorm)
    def __init__(
        self, *args: Any, variable_filter: nnx.filterlib.Filter = None, **kwargs: Any
    ) -> None:
        # Flax would refuse parameters that the filter leaves out.
        error_on_non_matrix = kwargs.pop("error_on_non_matrix", False)
        super().__init__(*args, **kwargs)
        self.error_on_non_matrix = error_on_non_matrix
        self.baked = False
        if variable_filter is not None:
            self.variable_filter = nnx.filterlib.to_predicate(variable_filter)
        found = self._weights()
        kept = {path: each for path, each in self.batch_stats.items() if path[:-1] in found}
        self.batch_stats = by_path(kept)  # type: ignore[assignment]
        if not found:
            weights.warn_of_no_weights(self, weights.MATRICES)
        elif variable_filter is None:
            weights.warn_of_unlikely_weights(found, "nnx.PathContains('kernel')")

    def __call__(self, x: Any, update_stats: bool | None = None, **kwargs: Any) -> Any:
        """Calls the wrapped layer with its weights normalized.

        Args:
            x: the layer's first input.
            update_stats: whether to store the iteration's progress. It outranks the mode.
            **kwargs: the layer's other inputs.
        """
        if update_stats is None:
            update_stats = not self.use_running_average
        _check_update_stats(update_stats, self.layer_instance)
        normalized, spectra = ({}, {}) if self.baked else self._normalized()
        y = _call_with(self.layer_instance, normalized, (x,), kwargs)
        for path, value in spectra.items() if update_stats else ():
            self.batch_stats[path].set_value(value)
        return y

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            use_running_average: if True, calls do not store the power iteration's progress.
        """
        self.use_running_average = (
            self.use_running_average if use_running_average is None else use_running_average
        )

    def _weights(self, stack_rank: int = 0) -> Weights:
        return {
            path: w[...]
            for path, w in _parameters(self.layer_instance).items()
            if self.variable_filter is None or self.variable_filter(path, w)
            if weights.has_spectrum(w.shape[stack_rank:], self.n_steps, self.error_on_non_matrix)
        }

    def _normalized(self, stack_rank: int = 0) -> tuple[Weights, Weights]:
        """The weights to use, and new values for `batch_stats`."""
        found = self._weights(stack_rank)
        _check_unchanged(self, found, (path[:-1] for path in self.batch_stats))
        normalized: Weights = {}
        spectra: Weights = {}
        for path, weight in found.items():
            names = [(*path, name) for name in weights.Spectrum._fields]
            normalize = functools.partial(
                weights.spectral_norm,
                n_steps=self.n_steps,
                epsilon=arguments.epsilon(self.epsilon),
                dtype=result_dtype(self.dtype, weight),
            )
            spectrum = weights.Spectrum(*(self.batch_stats[name][...] for name in names))
            normalized[path], spectrum = _for_stack(normalize, stack_rank)(weight, spectrum)
            spectra.update(zip(names, spectrum, strict=True))
        return normalized, spectra

    def _stack_rank(self) -> int:
        return min((each.ndim for each in self.batch_stats.values()), default=0)  # sigma's

    def _converge(self) -> None:
        stack_rank = self._stack_rank()
        for path, weight in self._weights(stack_rank).items():
            u, sigma = (self.batch_stats[(*path, name)] for name in weights.Spectrum._fields)
            converge = _for_stack(weights.converged_spectrum, stack_rank)
            spectrum = converge(weight, weights.Spectrum(u[...], sigma[...]))
            u.set_value(spectrum.u)
            sigma.set_value(spectrum.sigma)

    def _bake(self) -> bool:
        normalized, _ = self._normalized(self._stack_rank())
        self.layer_instance = _with_weights(self.layer_instance, normalized)
        self.batch_stats = nnx.data({})
        return True


def upgrade_wrapper(wrapper: Any) -> None:
    """Makes Flax's WeightNorm or SpectralNorm ours, in place."""
    ours = WeightNorm if isinstance(wrapper, nnx.WeightNorm) else SpectralNorm
    object.__setattr__(wrapper, "__class__", ours)
    wrapper.baked = False
    if ours is SpectralNorm:
        wrapper.batch_stats = by_path(wrapper.batch_stats)
    elif wrapper.scales:
        scales = wrapper.scales.items()
        wrapper.scales = by_path(
            {
                path: each if isinstance(each, nnx.Param) else nnx.Param(each)
                for path, each in scales
            }
        )


def converge_spectra(model: nnx.Module) -> None:
    """Brings `u` and `sigma` up to date with the weights, in every spectral norm of `model`."""
    wrappers = {
        path: node
        for path, node in nnx.iter_graph(model, graph=True)
        if isinstance(node, nnx.WeightNorm | nnx.SpectralNorm)
    }
    for path, wrapper in wrappers.items():
        if any(path[:length] in wrappers for length in range(len(path))):
            continue  # it runs with the weights that the wrapper around it has normalized
        twin = _with_weights(wrapper, {})
        if not isinstance(twin, WeightNorm | SpectralNorm):
            upgrade_wrapper(twin)
        if twin.baked:
            normalized: Weights = {}
        elif isinstance(twin, SpectralNorm):
            twin._converge()
            normalized, _ = twin._normalized(twin._stack_rank())
        else:
            normalized = twin._normalized(twin._stack_rank() or 0)
        converge_spectra(_with_weights(twin.layer_instance, normalized))


def _signature(layer: Any) -> inspect.Signature:
    return inspect.signature(layer.__call__)


def _check_update_stats(value: Any, layer: nnx.Module) -> None:
    """Refuses what may have been meant as the layer's second input."""
    is_array = isinstance(value, np.generic | np.ndarray | jax.Array)
    if isinstance(value, bool) or (is_array and value.shape == () and value.dtype == bool):
        return
    if isinstance(value, int) and value in (0, 1):
        _, *others = _signature(layer).parameters.values()
        if all(each.kind is each.KEYWORD_ONLY or each.name == "out_sharding" for each in others):
            return
    raise TypeError(
        f"SpectralNorm's second argument is update_stats, which must be True, False or None, but "
        f"got {value!r}. Pass the wrapped layer's other inputs by name, as in layer(x, t=t)."
    )


def _parameters(layer: nnx.Module) -> dict[GraphPath, nnx.Variable]:
    parameters = nnx.to_flat_state(nnx.state(layer, nnx.Param, graph=True))
    return {path: each for path, each in parameters if path[-1] != TAG}


def _check_unchanged(
    wrapper: nnx.Module, found: Iterable[GraphPath], known: Iterable[GraphPath]
) -> None:
    changed = set(map(path_text, found)) ^ set(map(path_text, known))
    if changed:
        raise RuntimeError(
            f"The parameters of the layer in this {type(wrapper).__name__} have changed since it "
            f"was wrapped, at [{', '.join(sorted(changed))}]. Wrap it again."
        )


def _for_stack(function: Callable[..., Any], stack_rank: int) -> Callable[..., Any]:
    for _ in range(stack_rank):
        function = jax.vmap(function)
    return function


def _with_weights(layer: nnx.Module, replacements: Weights) -> Any:
    """A twin of `layer` that has these weights, and shares its other variables."""
    graphdef, state = nnx.split(layer, graph=True)
    variables = dict(nnx.to_flat_state(state))
    variables |= {path: variables[path].copy(weight) for path, weight in replacements.items()}
    return nnx.merge(graphdef, nnx.from_flat_state(variables))


def _call_with(layer: Any, replacements: Weights, args: Any, kwargs: Any) -> Any:
    if not replacements:
        return layer(*args, **kwargs)
    twin = _with_weights(layer, replacements)
    y = twin(*args, **kwargs)
    # Variables that the call made, by `sow` for one, belong to the layer.
    known = {path for path, _ in nnx.iter_graph(layer, graph=True)}
    made = nnx.state(twin, lambda path, _: path not in known, graph=True)
    if made:
        nnx.update(layer, made)
    return y
