"""Small builders that the checker's tests share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


def normal(*shape, dtype=jnp.float32, mean=0.0, std=1.0, seed=0):
    values = np.random.default_rng([seed, *shape]).normal(mean, std, shape)
    return jnp.asarray(values.astype(dtype))


def with_slope(function, slope):
    """An elementwise `custom_jvp` that claims this slope."""
    ruled = jax.custom_jvp(lambda x: function(x))
    ruled.defjvp(lambda xs, ts: (function(xs[0]), slope(xs[0]) * ts[0]))
    return ruled


def opaque(function, slope, *, only=None):
    """The same as a `custom_vjp`, with both passes in NumPy where JAX cannot see them."""

    def kernel(body, x):
        assert only is None or x.dtype == only
        dtype = x.dtype

        def run(values):
            return np.asarray(body(np.asarray(values, np.float32))).astype(dtype)

        return jax.pure_callback(run, jax.ShapeDtypeStruct(x.shape, dtype), x)

    ruled = jax.custom_vjp(lambda x: kernel(function, x))
    ruled.defvjp(lambda x: (ruled(x), x), lambda x, dy: (kernel(slope, x) * dy,))
    return ruled


def layer_norm(bug=None, inner=None, result=None):
    """A hand-written layer norm, which may cast to `inner` and return `result`."""

    def forward(x, scale, bias):
        wide = x.astype(inner or x.dtype)
        centred = wide - wide.mean(-1, keepdims=True)
        inv_std = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
        whitened = centred * inv_std
        return (whitened * scale + bias).astype(result or x.dtype), (whitened, inv_std, scale)

    def backward(residuals, dy):
        whitened, inv_std, scale = residuals
        dtype, dy = dy.dtype, dy.astype(whitened.dtype)
        g, n = dy * scale, dy.shape[-1] - (bug == "n - 1")
        mean = 0 if bug == "no mean" else g.sum(-1, keepdims=True) * (1 / n)
        dx = inv_std * (g - mean - whitened * (g * whitened).sum(-1, keepdims=True) / n)
        if bug == "element" or (bug == "bfloat16 element" and dtype == jnp.bfloat16):
            dx = dx.at[3, 7].multiply(0.5)
        if bug == "row":
            dx = dx.at[5].set(0)
        if bug == "narrow cast":
            dx = dx.astype(jnp.bfloat16)
        dscale = (dy * whitened).sum(0) * (1.01 if bug == "dscale" else 1)
        return tuple(each.astype(dtype) for each in (dx, dscale, dy.sum(0)))

    function = jax.custom_vjp(lambda x, scale, bias: forward(x, scale, bias)[0])
    function.defvjp(forward, backward)
    return function


def layer_norm_arguments(width=256, dtype=jnp.float32, **options):
    scale = normal(width, dtype=dtype, mean=1, std=0.2, seed=1)
    return normal(8, width, dtype=dtype, **options), scale, normal(width, dtype=dtype)


def assert_blames(report, *names):
    assert (report.failed, report.inconclusive, report.ok) == (names, (), not names), report
    for finding in report.findings:
        if finding.error is not None and finding.resolution is not None:
            assert (finding.error <= finding.resolution) == (finding.verdict == "pass"), report


def layer_norm_dump(bug, dtype, width=128, mean=0.0):
    """What a kernel with float32 arithmetic would read and write, by the names of a dump."""
    drawn = (*layer_norm_arguments(width, dtype, mean=mean), normal(8, width, dtype=dtype, seed=2))
    x, scale, bias, dy = (np.asarray(each).astype(np.float32) for each in drawn)
    average = functools.partial(np.mean, axis=-1, keepdims=True)
    if bug == "running sums":  # as a loop in C adds, where NumPy adds pairwise
        average = lambda values: values.cumsum(-1)[:, -1:] / np.float32(width)  # noqa: E731
    centred = x - average(x)
    var = average(x * x) - average(x) ** 2 if bug == "one pass" else average(centred * centred)
    inv_std = 1 / np.sqrt(var + np.float32(1e-6))
    whitened, g = centred * inv_std, dy * scale
    dx = inv_std * (g - average(g) * (bug != "no mean") - whitened * average(g * whitened))
    y, dscale, dbias = whitened * scale + bias, (dy * whitened).sum(0), dy.sum(0)
    dx[3, 7] += 0.25 * (bug == "element")
    dscale *= 1.01 if bug == "dscale" else 1
    y[5] *= bug != "y"
    dbias[2] *= np.nan if bug == "nan" else 1
    names = ("x", "scale", "bias", "dy", "y", "dx", "dscale", "dbias")
    arrays = (x, scale, bias, dy, y, dx, dscale, dbias)
    return {name: array.astype(dtype) for name, array in zip(names, arrays, strict=True)}
