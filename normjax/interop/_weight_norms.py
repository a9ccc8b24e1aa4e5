"""Carries weight norm and spectral norm between PyTorch's tensors and a wrapper's variables.

PyTorch normalizes along a `dim` of its tensor, and a wrapper along axes of Flax's kernel. The two
are matched by sending arrays through the weight's `Layout`, so no kind of layer needs a rule.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normjax._layers import weights
from normjax._tools.view import kinds
from normjax._tools.view.model import Layer
from normjax.interop._layout import Layout, exportable, widened
from normjax.interop._spellings import Method

Arrays = dict[str, np.ndarray]
# A wrapper whose result would differ from PyTorch's by more than this share says so.
_NOTICEABLE = 1e-3


class TorchWeight(NamedTuple):
    """A weight as a state dict holds it."""

    key: str
    method: Method
    raw: np.ndarray  # the tensor that is trained
    effective: np.ndarray  # the one that the layer runs with
    lengths: int = 0  # how many a weight norm has
    sigma: float = 1.0  # what a spectral norm divides by
    outer: np.ndarray | None = None  # a spectral norm's u times its v, in the weight's shape


class Fitted(NamedTuple):
    """What a wrapper and its layer must hold."""

    weight: np.ndarray
    variables: Arrays
    caveat: str | None = None  # how the model will differ from PyTorch's


def assemble(
    method: Method, tensors: Arrays, key: str, dim: int | None, usual_dim: int
) -> TorchWeight:
    """Works out the weight that PyTorch's layer runs with after `eval()`.

    `dim` is a spectral norm's, if the user gave it, and `usual_dim` is PyTorch's default for it.
    """
    raw = tensors["weight"]
    if method == "plain":
        return TorchWeight(key, method, raw, raw)
    raw = widened(raw)
    if method == "weight_norm":
        g = widened(tensors["g"])
        sizes_fit = all(size in (1, full) for size, full in zip(g.shape, raw.shape, strict=False))
        if g.ndim not in (0, raw.ndim) or not sizes_fit:
            raise ValueError(
                f"The lengths that go with `{key}` have shape {g.shape}, which does not fit its "
                f"shape {raw.shape}. PyTorch's weight norm did not write them."
            )
        summed = tuple(axis for axis in range(raw.ndim) if g.ndim == 0 or g.shape[axis] == 1)
        effective = raw * _ratio(g, np.sqrt(_squares(raw, summed)))
        return TorchWeight(key, method, raw, effective, lengths=g.size)

    u, v = widened(tensors["u"]), tensors.get("v")
    dim = _spectral_dim(raw, u, v, key, dim, usual_dim)
    matrix = _as_matrix(raw, dim)
    v = _unit(u.conj() @ matrix).conj() if v is None else widened(v)
    sigma = float(np.vdot(u, matrix @ v).real)
    if sigma == 0:
        raise ValueError(f"The spectral norm of `{key}` divides by 0, in PyTorch too.")
    outer = np.outer(u, v.conj()).reshape(np.moveaxis(raw, dim, 0).shape)
    return TorchWeight(key, method, raw, raw / sigma, sigma=sigma, outer=np.moveaxis(outer, 0, dim))


def _spectral_dim(
    raw: np.ndarray, u: np.ndarray, v: np.ndarray | None, key: str, given: int | None, usual: int
) -> int:
    """PyTorch's `dim`, which no state dict records. `u` has that axis's length."""
    fitting = [axis for axis in range(raw.ndim) if u.shape == (raw.shape[axis],)]
    if v is not None and v.size * u.size != raw.size:
        fitting = []
    if given is not None:
        fitting = [axis for axis in fitting if given in (axis, axis - raw.ndim)]
    if not fitting:
        along = "any `dim`" if given is None else f"`dim={given}`"
        raise ValueError(
            f"The vectors that go with `{key}`, of shape {raw.shape}, do not fit it along {along}: "
            f"`u` has shape {u.shape}."
        )
    if len(fitting) == 1:
        return fitting[0]

    # Along the right axis, the iteration has left one vector as the matrix times the other.
    misfit = {axis: _misfit(_as_matrix(raw, axis), u, v) for axis in fitting}
    best = min(fitting, key=lambda axis: misfit[axis])
    others = [misfit[axis] for axis in fitting if axis != best]
    if misfit[best] < 1e-3 and 100 * misfit[best] + 1e-9 < min(others):
        return best
    # The vectors show nothing if they were never iterated, or the matrix is nearly symmetric.
    if usual in fitting:
        return usual
    raise ValueError(
        f"The spectral norm of `{key}` may have any `dim` of {fitting}. Say which, as in "
        f"`per_layer={{path: {{'dim': {fitting[0]}}}}}`."
    )


def _misfit(matrix: np.ndarray, u: np.ndarray, v: np.ndarray | None) -> float:
    """1 less the cosine between one of the vectors and what an iteration makes of the other."""
    next_v = _unit(u.conj() @ matrix).conj()
    if v is None:
        return 1 - abs(np.vdot(_unit(u), _unit(matrix @ next_v)))
    v = _unit(widened(v))
    return 1 - max(abs(np.vdot(_unit(u), _unit(matrix @ v))), abs(np.vdot(v, next_v)))


def fit(wrapper: Layer, weight: TorchWeight, layout: Layout) -> Fitted:
    """The variables with which a wrapper runs its layer as PyTorch does."""
    if wrapper.kind is kinds.WEIGHT_NORM:
        return _fit_weight_norm(wrapper, weight, layout)
    return _fit_spectral_norm(wrapper, weight, layout)


def _fit_weight_norm(wrapper: Layer, weight: TorchWeight, layout: Layout) -> Fitted:
    module, effective = wrapper.module, widened(layout.from_torch(weight.effective, weight.key))
    summed = _summed_axes(wrapper, effective.ndim)
    direction, caveat = effective, None
    if weight.method == "weight_norm":
        raw = layout.from_torch(weight.raw, weight.key)
        gain = _gain(raw, effective, summed)
        if gain.size == weight.lengths and np.allclose(raw * gain, effective, rtol=1e-9, atol=0):
            direction = raw
        else:
            caveat = (
                f"has its lengths along other axes than `feature_axes={module.feature_axes}`. The "
                "layer gives PyTorch's results, but will train differently"
            )
    length = np.sqrt(_squares(direction, summed) + module.epsilon)
    scale = (_gain(direction, effective, summed) * length).squeeze(summed)
    if module.use_scale:
        return Fitted(direction, {"scale": scale}, caveat)
    if not np.allclose(scale, 1, rtol=0, atol=_NOTICEABLE):
        raise ValueError(
            f"`{weight.key}` has lengths other than 1, which a WeightNorm with `use_scale=False` "
            "cannot hold. Build it with `use_scale=True`."
        )
    return Fitted(direction, {}, caveat)


def _fit_spectral_norm(wrapper: Layer, weight: TorchWeight, layout: Layout) -> Fitted:
    if weight.outer is None:
        kernel = widened(layout.from_torch(weight.effective, weight.key))
        blank = weights.Spectrum(jnp.ones((1, kernel.shape[-1])), jnp.ones(()))
        u = np.asarray(weights.converged_spectrum(kernel, blank).u)
    else:
        kernel = layout.from_torch(weight.raw, weight.key)
        outer = layout.from_torch(weight.outer, weight.key).reshape(-1, kernel.shape[-1])
        # If both split the weight into the same matrix, every row here is a multiple of our u.
        row = _unit(outer[np.argmax(_squares(outer, (1,)))])
        if not np.allclose(np.outer(outer @ row.conj(), row), outer, rtol=0, atol=1e-9):
            raise ValueError(
                f"PyTorch takes the spectral norm of `{weight.key}` along another `dim` than the "
                "last axis of Flax's kernel, which is the only one that SpectralNorm has. Load it "
                "into the layer with no wrapper, which then runs with the normalized weight."
            )
        u = row.conj()[None]

    sigma = float(_iterated(wrapper, kernel, u)[1].sigma)
    caveat = None
    if abs(weight.sigma / sigma - 1) > _NOTICEABLE:
        cause = "PyTorch's power iteration had not converged, and ours goes on in inference"
        if weight.outer is None:
            cause = "it has no spectral norm in the checkpoint"
        caveat = (
            f"will run with {weight.sigma / sigma:.4g} times PyTorch's weight, as {cause}. For "
            "PyTorch's very results, load it into the layer with no wrapper"
        )
    return Fitted(kernel, {"u": u, "sigma": np.asarray(weight.sigma)}, caveat)


def effective_weight(wrapper: Layer, weight: np.ndarray, own: Arrays) -> np.ndarray:
    """The weight that a wrapper runs its layer with in inference."""
    weight = exportable(weight, weight.dtype)
    if wrapper.kind is kinds.SPECTRAL_NORM:
        return np.asarray(_iterated(wrapper, weight, own["u"])[0])
    module = wrapper.module
    axes = weights.kept_axes(module.feature_axes, weight.shape)
    return np.asarray(
        weights.weight_norm(
            weight, own.get("scale"), axes=axes, epsilon=module.epsilon, dtype=weight.dtype
        )
    )


def take_apart(
    wrapper: Layer, weight: np.ndarray, own: Arrays, layout: Layout, key: str
) -> tuple[Method, Arrays, int | None]:
    """The method, tensors and `dim` with which PyTorch computes the same weight."""
    raw = layout.to_torch(weight)
    if wrapper.kind is kinds.SPECTRAL_NORM:
        dim = _torch_dim(wrapper, (weight.ndim - 1,), layout, key)
        spectrum = _iterated(wrapper, exportable(weight, weight.dtype), own["u"])[1]
        u = widened(np.asarray(spectrum.u[0])).conj()
        # PyTorch does not iterate in inference, so v gets the length that gives it our sigma.
        v = (u.conj() @ _as_matrix(widened(raw), dim)).conj()
        v = v * _ratio(np.asarray(spectrum.sigma), _squares(v, (0,)))
        vectors = {"u": exportable(u, raw.dtype), "v": exportable(v, raw.dtype)}
        return "spectral_norm", {"weight": raw, **vectors}, dim

    summed = _summed_axes(wrapper, weight.ndim)
    kept = tuple(axis for axis in range(weight.ndim) if axis not in summed)
    squares = _squares(widened(weight), summed)
    scale = widened(own["scale"]).reshape(squares.shape) if own else 1.0
    g = scale * np.sqrt(_ratio(squares, squares + wrapper.module.epsilon))
    if not kept:
        return "weight_norm", {"weight": raw, "g": exportable(g.reshape(()), raw.dtype)}, None
    dim = _torch_dim(wrapper, kept, layout, key)
    along_dim = _as_matrix(layout.to_torch(np.broadcast_to(g, weight.shape)), dim)[:, 0]
    g = along_dim.reshape([-1 if axis == dim else 1 for axis in range(raw.ndim)])
    return "weight_norm", {"weight": raw, "g": exportable(g, raw.dtype)}, dim


def _torch_dim(wrapper: Layer, axes: tuple[int, ...], layout: Layout, key: str) -> int:
    """The one axis of PyTorch's tensor that these axes of the variable make up."""
    sizes = [size if axis in axes else 1 for axis, size in enumerate(layout.shape)]
    labels = np.arange(np.prod(sizes), dtype=np.int32).reshape(sizes)
    tensor = layout.to_torch(np.broadcast_to(labels, layout.shape))
    for dim in range(tensor.ndim):
        matrix = _as_matrix(tensor, dim)
        is_plain = layout.offset == 0 and layout.flat_rank is None
        if is_plain and len(matrix) == labels.size and (matrix == matrix[:, :1]).all():
            return dim
    raise ValueError(
        f"No `dim` of PyTorch's does what the {wrapper.kind.name} of `{key}` does, along axes "
        f"{axes} of a variable of shape {layout.shape}. Export with `weight_norms='baked'`."
    )


def _iterated(
    wrapper: Layer, weight: np.ndarray, u: np.ndarray
) -> tuple[jax.Array, weights.Spectrum]:
    """What one call of a spectral norm computes, in float32 or wider."""
    matrix = jnp.asarray(weight)
    start = weights.Spectrum(jnp.asarray(u, matrix.dtype), jnp.ones((), matrix.real.dtype))
    module = wrapper.module
    return weights.spectral_norm(
        matrix, start, n_steps=module.n_steps, epsilon=module.epsilon, dtype=matrix.dtype
    )


def _summed_axes(wrapper: Layer, rank: int) -> tuple[int, ...]:
    kept = weights.kept_axes(wrapper.module.feature_axes, (1,) * rank)
    return tuple(axis for axis in range(rank) if axis not in kept)


def _gain(direction: np.ndarray, weight: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The multiples of `direction` that come nearest to `weight`, one for each slice."""
    return _ratio(
        (direction.conj() * weight).real.sum(axes, keepdims=True), _squares(direction, axes)
    )


def _as_matrix(tensor: np.ndarray, dim: int) -> np.ndarray:
    return np.moveaxis(tensor, dim, 0).reshape(tensor.shape[dim], -1)


def _squares(array: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return np.square(np.abs(array)).sum(axes, keepdims=True)


def _unit(vector: np.ndarray) -> np.ndarray:
    return _ratio(vector, np.sqrt(_squares(vector, (0,))))


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """A slice of zeros has no length to divide by, and stays zeros."""
    return numerator / np.where(denominator == 0, 1, denominator)
