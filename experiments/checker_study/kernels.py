"""Kernels as people write them: for speed, with saved statistics, and on raw memory.

These are held out: the checker's tests do not use them, and its rules were not adjusted to them.
The one exception is `_cross_entropy`, which a limit on bfloat16's rms error was set against.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from normjax.verify import Report, check_arrays, check_gradients

if TYPE_CHECKING:
    from torch import Tensor

    Backward = Callable[..., tuple[Tensor, ...]]  # of the cotangent and the arguments

Rng = np.random.Generator


@dataclasses.dataclass(frozen=True)
class Kernel:
    kind: str
    name: str
    is_right: bool
    check: Callable[[Rng], Report]
    words: str = ""  # the cause that a report which is not `ok` must name


# PyTorch functions. Each maps rows to rows, and has a backward pass in PyTorch's own operations.


def _rms_norm(x: Tensor, w: Tensor) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w


def _rms_norm_backward(g: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
    inverse = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    unit, scaled = x * inverse, g * w
    dx = inverse * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))
    return dx, (g * unit).sum((0, 1))


def _rotary(x: Tensor, angle: Tensor) -> Tensor:
    return x * angle.cos() + x.roll(1, -1) * angle.sin()


def _rotary_backward(g: Tensor, x: Tensor, angle: Tensor) -> tuple[Tensor, ...]:
    dx = g * angle.cos() + (g * angle.sin()).roll(-1, -1)
    return dx, (g * (x.roll(1, -1) * angle.cos() - x * angle.sin())).sum((0, 1))


def _biased_log_softmax(x: Tensor, bias: Tensor) -> Tensor:
    return (x + bias).log_softmax(-1)


def _biased_log_softmax_backward(g: Tensor, x: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    dx = g - (x + bias).softmax(-1) * g.sum(-1, keepdim=True)
    return dx, dx.sum((0, 1))


_IN_PYTORCH = {
    "RMS norm": (_rms_norm, _rms_norm_backward),
    "rotary embedding": (_rotary, _rotary_backward),
    "log-softmax with a bias": (_biased_log_softmax, _biased_log_softmax_backward),
}


def _check_in_pytorch(forward: Callable[..., Tensor], backward: Backward, rng: Rng) -> Report:
    import torch

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context: torch.autograd.function.FunctionCtx, *args: Tensor) -> Tensor:
            context.save_for_backward(*args)
            return forward(*args)

        @staticmethod
        def backward(context: torch.autograd.function.FunctionCtx, g: Tensor) -> tuple[Tensor, ...]:
            return backward(g, *context.saved_tensors)

    x, w = (torch.tensor(rng.normal(size=shape)).float() for shape in [(2, 3, 6), (6,)])
    return check_gradients(lambda x, w: Function.apply(x, w), x, w)


def _by_address(tensor: Tensor) -> Tensor:
    """What a kernel reads that is given the tensor's address and shape, but not its strides."""
    return tensor.as_strided(tensor.shape, tensor.new_empty(tensor.shape).stride())


def _fast_and_slow(right: Backward, slip: float) -> Backward:
    def backward(g: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        import torch

        dx, dw = right(g, x, w)
        return (dx, dw) if torch.is_grad_enabled() else (dx * (1 + slip), dw)

    return backward


def _into_the_cotangent(right: Backward, slip: float) -> Backward:
    def backward(g: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        import torch

        g = g.contiguous()
        dx, dw = right(g, x, w)
        return torch.mul(dx, 1 + slip, out=g), dw

    return backward


def _through_numpy(right: Backward, slip: float) -> Backward:
    def backward(g: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, ...]:
        return right(g.new_tensor(g.numpy() * (1 + slip)), x, w)

    return backward


def _reading(
    right: Backward, of_g: Callable[[Tensor], Tensor], of_x: Callable[[Tensor], Tensor]
) -> Backward:
    return lambda g, x, w: right(_by_address(of_g(g)), _by_address(of_x(x)), w)


def _copied(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def _copied_unless_rows_are_dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _copied_unless_expanded(tensor: Tensor) -> Tensor:
    return tensor if 0 in tensor.stride() else tensor.contiguous()


def pytorch_kernels() -> Iterator[Kernel]:
    styles = [
        ("a fast path with a fallback", "no graph", _fast_and_slow),
        ("no graph possible", "writes into g", _into_the_cotangent),
        ("no graph possible", "reads g in NumPy", _through_numpy),
    ]
    readings = [
        ("copies both", _copied, _copied, ""),
        ("g by address", _as_it_is, _copied, "the cotangent is transposed"),
        ("x by address", _copied, _as_it_is, "x is transposed"),
        ("g's rows taken to be packed", _copied_unless_rows_are_dense, _copied, "wider rows"),
        ("an expanded g by address", _copied_unless_expanded, _copied, "a stride of 0"),
    ]
    for name, (forward, right) in _IN_PYTORCH.items():
        for kind, style, make in styles:
            for slip in (0, 0.002):
                check = functools.partial(_check_in_pytorch, forward, make(right, slip))
                yield Kernel(
                    kind, f"{name}, {style}, off by {slip}", not slip, check, "1.002 times"
                )
        for style, of_g, of_x, words in readings:
            check = functools.partial(_check_in_pytorch, forward, _reading(right, of_g, of_x))
            yield Kernel("layouts", f"{name}, {style}", not words, check, words)


# Norms as a loop in C computes them: in float32, adding one term at a time.


def _in_order_mean(values: np.ndarray) -> np.ndarray:
    return values.cumsum(-1)[..., -1:] / np.float32(values.shape[-1])


def _check_in_order(axes: tuple[int, ...], bug: str | None, rng: Rng) -> Report:
    """A norm of images `[batch, positions, channels]` over `axes`, on inputs far from zero."""
    x = rng.normal(3000, 1, (4, 60, 40)).astype(np.float32)
    dy = rng.normal(size=x.shape).astype(np.float32)
    scale = rng.normal(1, 0.2, 40).astype(np.float32)

    def mean(values: np.ndarray) -> np.ndarray:
        last = np.moveaxis(values, axes, range(-len(axes), 0))
        means = _in_order_mean(last.reshape(*last.shape[: -len(axes)], -1))
        return np.expand_dims(means[..., 0], axes)

    centred = x - mean(x)
    variance = mean(x * x) - mean(x) ** 2 if bug == "one-pass variance" else mean(centred**2)
    inverse = 1 / np.sqrt(np.maximum(variance, 0) + np.float32(1e-5))
    unit, g = centred * inverse, dy * scale
    mean_term = 0 if bug == "mean term dropped" else mean(g)
    dx = inverse * (g - mean_term - unit * mean(g * unit))
    dscale = (dy * unit).sum((0, 1)) * np.float32(1.02 if bug == "dscale 2% off" else 1)

    def reference(x: Array, scale: Array) -> Array:
        centred = x - x.mean(axes, keepdims=True)
        return centred / jnp.sqrt((centred**2).mean(axes, keepdims=True) + 1e-5) * scale

    options = {"output": unit * scale, "cotangent": dy, "gradients": (dx, dscale)}
    return check_arrays(reference, x, scale, **options)


def _sums_in_order() -> Iterator[Kernel]:
    norms = {"instance norm": (1,), "batch norm": (0, 1), "one group": (1, 2)}
    for name, axes in norms.items():
        for bug in (None, "mean term dropped", "dscale 2% off", "one-pass variance"):
            check = functools.partial(_check_in_order, axes, bug)
            yield Kernel("sums in order, far from zero", f"{name}, {bug}", not bug, check)


# Functions that work in float32, and save a logsumexp for the backward pass in some dtype.


def _attention(saved_in: str) -> Callable[..., Array]:
    def logits_of(q: Array, k: Array) -> Array:
        return q.astype(jnp.float32) @ k.astype(jnp.float32).T

    def forward(q: Array, k: Array, v: Array) -> tuple[Array, tuple[Array, ...]]:
        total = jax.nn.logsumexp(logits_of(q, k), -1, keepdims=True)
        out = jnp.exp(logits_of(q, k) - total) @ v.astype(jnp.float32)
        return out.astype(q.dtype), (q, k, v, out, total.astype(saved_in))

    def backward(saved: tuple[Array, ...], dy: Array) -> tuple[Array, ...]:
        q, k, v, out, total, g = (each.astype(jnp.float32) for each in (*saved, dy))
        weights = jnp.exp(logits_of(q, k) - total)
        dlogits = weights * (g @ v.T - (g * out).sum(-1, keepdims=True))
        return tuple(each.astype(dy.dtype) for each in (dlogits @ k, dlogits.T @ q, weights.T @ g))

    function = jax.custom_vjp(lambda q, k, v: forward(q, k, v)[0])
    function.defvjp(forward, backward)
    return function


def _cross_entropy(saved_in: str) -> Callable[..., Array]:
    """Of a linear layer's logits, where row i has the label i."""

    def forward(x: Array, w: Array) -> tuple[Array, tuple[Array, ...]]:
        logits = x.astype(jnp.float32) @ w.astype(jnp.float32).T
        total = jax.nn.logsumexp(logits, -1)
        return (total - jnp.diagonal(logits)).astype(x.dtype), (x, w, total.astype(saved_in))

    def backward(saved: tuple[Array, ...], dy: Array) -> tuple[Array, ...]:
        x, w, total, g = (each.astype(jnp.float32) for each in (*saved, dy))
        dlogits = g[:, None] * (jnp.exp(x @ w.T - total[:, None]) - jnp.eye(len(x), len(w)))
        return (dlogits @ w).astype(dy.dtype), (dlogits.T @ x).astype(dy.dtype)

    function = jax.custom_vjp(lambda x, w: forward(x, w)[0])
    function.defvjp(forward, backward)
    return function


def _mixture(saved_in: str) -> Callable[..., Array]:
    """Each point's log-likelihood under a mixture of unit Gaussians, but for a constant."""

    def offsets_of(points: Array, means: Array) -> tuple[Array, Array]:
        offsets = points.astype(jnp.float32)[:, None] - means.astype(jnp.float32)
        return offsets, -jnp.square(offsets).sum(-1) / 2

    def forward(points: Array, means: Array) -> tuple[Array, tuple[Array, ...]]:
        total = jax.nn.logsumexp(offsets_of(points, means)[1], -1)
        return total.astype(points.dtype), (points, means, total.astype(saved_in))

    def backward(saved: tuple[Array, ...], dy: Array) -> tuple[Array, ...]:
        points, means, total = saved
        offsets, logits = offsets_of(points, means)
        shares = jnp.exp(logits - total[:, None]) * dy[:, None]
        pulls = shares[..., None] * offsets
        return -pulls.sum(1).astype(dy.dtype), pulls.sum(0).astype(dy.dtype)

    function = jax.custom_vjp(lambda points, means: forward(points, means)[0])
    function.defvjp(forward, backward)
    return function


def _contrastive_loss(saved_in: str) -> Callable[..., Array]:
    """Symmetric, as in CLIP: one logsumexp along the rows, and one along the columns."""

    def forward(a: Array, b: Array) -> tuple[Array, tuple[Array, ...]]:
        logits = a.astype(jnp.float32) @ b.astype(jnp.float32).T
        rows, columns = jax.nn.logsumexp(logits, 1), jax.nn.logsumexp(logits, 0)
        loss = (rows + columns - 2 * jnp.diagonal(logits)).sum()
        return loss.astype(a.dtype), (a, b, rows.astype(saved_in), columns.astype(saved_in))

    def backward(saved: tuple[Array, ...], dy: Array) -> tuple[Array, ...]:
        a, b, rows, columns, g = (each.astype(jnp.float32) for each in (*saved, dy))
        shares = jnp.exp(a @ b.T - rows[:, None]) + jnp.exp(a @ b.T - columns)
        dlogits = g * (shares - 2 * jnp.eye(len(a)))
        return (dlogits @ b).astype(dy.dtype), (dlogits.T @ a).astype(dy.dtype)

    function = jax.custom_vjp(lambda a, b: forward(a, b)[0])
    function.defvjp(forward, backward)
    return function


def _check_saved(function: Callable[..., Array], count: int, dtype: str, rng: Rng) -> Report:
    args = [jnp.asarray(rng.normal(0, 1.2, (24, 16)), dtype) for _ in range(count)]
    return check_gradients(function, *args)


def _saved_statistics() -> Iterator[Kernel]:
    functions = [
        ("attention", _attention, 3),
        ("cross-entropy", _cross_entropy, 2),
        ("Gaussian mixture", _mixture, 2),
        ("contrastive loss", _contrastive_loss, 2),
    ]
    for name, make, count in functions:
        for dtype in ("float32", "bfloat16"):
            for saved_in in ("float32", "bfloat16"):
                check = functools.partial(_check_saved, make(saved_in), count, dtype)
                kind = f"a saved logsumexp, {dtype} inputs"
                yield Kernel(kind, f"{name}, saved in {saved_in}", saved_in == "float32", check)


def other_kernels() -> Iterator[Kernel]:
    yield from _sums_in_order()
    yield from _saved_statistics()
