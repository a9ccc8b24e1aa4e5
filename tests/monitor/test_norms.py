"""Every kind of norm is found, with the right input and output, and nothing else is."""

import contextlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import normjax
from tests.monitor.helpers import assert_reads, assert_trees_close, normal, only, rms_norm

X = 1 + 3 * normal((4, 6, 8))
W, B, MEAN, VAR = 2 + normal(8, 1), normal(8, 2), normal(8, 3), 1 + normal(8, 4) ** 2
LAST = {"axis": -1, "keepdims": True}


def centered(x):
    return x - x.mean(**LAST)


def linen(module, **call):
    def apply(x):
        variables = {
            "params": {"scale": W, "bias": B},
            "batch_stats": {"mean": MEAN, "var": VAR},
        }
        return module.apply(variables, x, mutable=["batch_stats"], **call)[0]

    return apply


def folded(x):
    factor = lax.rsqrt(VAR + 1e-3) * W
    return x * factor + (B - MEAN * factor)


def llama(x):
    wide = x.astype(jnp.float32)
    return W.astype(x.dtype) * rms_norm(wide).astype(x.dtype)


@jax.custom_jvp
def safe_length(x):
    return jnp.linalg.norm(x, **LAST)


@jax.custom_jvp
def safe_rsqrt(x):
    return lax.rsqrt(x)


safe_length.defjvps(lambda dx, length, x: jnp.sum(x * dx, **LAST) / length)
safe_rsqrt.defjvps(lambda dx, y, x: -0.5 * y**3 * dx)
MASK = normal((4, 6, 1), 5) > -1
HAND_WRITTEN = {
    "rms": lambda x: rms_norm(x, W),
    "llama": llama,
    "gemma": lambda x: rms_norm(x) * (1 + W),
    "layer": lambda x: centered(x) / jnp.sqrt(x.var(**LAST) + 1e-5) * W + B,
    "standardize": jax.nn.standardize,
    "epsilon outside": lambda x: W * centered(x) / (x.std(**LAST) + 1e-6) + B,
    "unbiased": lambda x: centered(x) * lax.rsqrt(x.var(ddof=1, **LAST) + 1e-5) * W + B,
    "floor": lambda x: x / jnp.maximum(jnp.linalg.norm(x, **LAST), 1e-12),
    "clipped": lambda x: centered(x) / jnp.clip(x.std(**LAST), 0.1, 3),
    "clamped": lambda x: x / lax.clamp(0.1, jnp.linalg.norm(x, **LAST), 9.0),
    "einsum": lambda x: jnp.einsum("btd,d->btd", rms_norm(x), W) + B,
    "named": lambda x: checkpoint_name(rms_norm(x), "normalized") * W,
    "transposed": lambda x: rms_norm(x.swapaxes(1, 2)).swapaxes(1, 2) * W,
    "stopped": lambda x: x * lax.stop_gradient(lax.rsqrt(jnp.mean(x**2, **LAST) + 1e-6)) * W,
    "reciprocal": lambda x: x * (W / (jnp.sqrt(jnp.mean(x**2, **LAST)) + 1e-6)),
    "guarded length": lambda x: x / (safe_length(x) + 1e-6) * W,
    "guarded root": lambda x: centered(x) * safe_rsqrt(x.var(**LAST) + 1e-6) * W + B,
    "flax layer": linen(nn.LayerNorm()),
    "flax rms": linen(nn.RMSNorm()),
    "flax group": linen(nn.GroupNorm(2)),
    "flax instance": linen(nn.InstanceNorm()),
    "flax batch": linen(nn.BatchNorm(False)),
    "flax masked": linen(nn.BatchNorm(False), mask=MASK),
    "flax inference": linen(nn.BatchNorm(True)),
    "inference": lambda x: (x - MEAN) / jnp.sqrt(VAR + 1e-5) * W + B,
    "folded inference": folded,
}
OWN = {
    "layer": lambda x: normjax.layer_norm(x, W, B),
    "group": lambda x: normjax.group_norm(x, W, B, num_groups=2),
    "batch": lambda x: normjax.batch_norm(x, W, B, training=True, mask=MASK)[0],
    "inference": lambda x: normjax.batch_norm(x, W, B, (MEAN, VAR), training=False)[0],
    "l2": normjax.l2_norm,
    "response": normjax.local_response_norm,
    "steps": lambda x: normjax.rms_norm(x, W, activation="silu"),
}


def check(norm, x, rtol=2e-5):
    """With a residual path, and with steps after the norm that are no part of it."""

    def rest(x):
        y = norm(x)
        return jnp.sum(jnp.sin(jax.nn.silu(y + x) * W), dtype=jnp.float32)

    def loss(before):
        return rest(2 * before)

    def both(x):
        return normjax.monitor_grad(loss)(x / 2), jax.value_and_grad(loss)(x / 2), norm(x)

    (result, readings), plain, y = jax.jit(both)(x)
    assert_trees_close(result, plain, rtol)
    assert_reads(only(readings), input=x, output=y, gradient=plain[1] / 2, rtol=rtol)
    assert readings.report().ok
    return readings


@pytest.mark.parametrize("name", HAND_WRITTEN)
def test_hand_written(name):
    assert check(HAND_WRITTEN[name], X).sites[0].hand_written


@pytest.mark.parametrize("name", ["llama", "flax layer"])
def test_half_precision_is_read_before_it_is_widened(name):
    readings = check(HAND_WRITTEN[name], X.astype(jnp.bfloat16), rtol=2**-7)
    assert readings.sites[0].dtypes.input == "bfloat16"
    assert {leaf.dtype for leaf in jax.tree.leaves(readings)} == {np.dtype(np.float32)}


@pytest.mark.parametrize("name", ["llama", "epsilon outside", "flax inference", "inference"])
def test_a_single_example(name):
    check(HAND_WRITTEN[name], X[0, :1])


@pytest.mark.parametrize(
    ("name", "mode"),
    [(name, contextlib.nullcontext) for name in OWN]
    + [(name, normjax.plain) for name in ("group", "inference", "response")],
)
def test_normjaxs_own(name, mode):
    with mode():
        (site,) = check(OWN[name], X).sites
    assert not site.hand_written and site.name.startswith("test_norms.py:")


@pytest.mark.parametrize("mode", [contextlib.nullcontext, normjax.plain])
def test_the_input_is_the_sum_with_the_residual(mode):
    def rest(y, total):
        return jnp.sum(jnp.sin(y) * total)

    def loss(x, residual):
        return rest(*normjax.add_rms_norm(x, residual, W)) + jnp.sum(x**2)

    with mode():
        _, readings = normjax.monitor_grad(loss)(X, X**2)
    total = X + X**2
    gradient = jax.grad(lambda total: rest(rms_norm(total, W), total))(total)
    assert_reads(only(readings), input=total, output=rms_norm(total, W), gradient=gradient)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, normjax.plain])
def test_a_nan_outside_normjaxs_mask_is_no_fault(mode):
    with mode():
        _, readings = normjax.monitor(OWN["batch"])(jnp.where(MASK, X, jnp.nan))
    assert_reads(only(readings), input=jnp.where(MASK, X, 0))
    assert readings.report().ok


def test_an_input_that_is_computed_twice():
    def loss(x, update):
        return jnp.sum((x + update) * jnp.sin(rms_norm(x + update)))

    (_, gradient), readings = jax.jit(normjax.monitor_grad(loss))(X, X**2)
    assert_reads(only(readings), gradient=gradient)


def test_a_difference_is_the_input_of_an_rms_norm():
    for norm in (rms_norm, HAND_WRITTEN["floor"]):
        _, readings = normjax.monitor(lambda a, b, norm=norm: norm(a - b))(X, X**2)
        assert_reads(only(readings), input=X - X**2)


LOOKALIKES = {
    "attention": lambda x: x / jnp.sqrt(x.shape[-1]),
    "adam": lambda x: x / (jnp.sqrt(0.9 * X**2 + 0.1 * x**2) + 1e-8),
    "rmsprop": lambda x: x * lax.rsqrt(0.9 * X**2 + 0.1 * x**2 + 1e-8),
    "clipping": lambda x: x / jnp.sqrt(jnp.sum(x**2) + jnp.sum(W**2)),
    "cosine": lambda x: (x @ W) / jnp.linalg.norm(x, axis=-1),
    "diffusion": lambda x: x / jnp.sqrt(VAR + 0.25),
    "statistics": lambda x: x.std(-1),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_is_no_norm(name):
    with pytest.warns(UserWarning, match="found no norm"):
        _, readings = normjax.monitor(LOOKALIKES[name])(X)
    report = readings.report()
    assert (len(readings), report.ok, report.first, readings.scalars()) == (0, False, None, {})


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        ("float16", 5e3),
        ("float16", 1e-4),
        ("bfloat16", 1e37),
        *(("float32", scale) for scale in (1e-34, 1e-20, 1e-12, 1e11, 1e20, 2.5e37)),
    ],
)
def test_sizes_are_right_where_squares_leave_the_dtype(dtype, scale):
    x = (X * scale).astype(dtype)
    assert_reads(only(normjax.monitor(rms_norm)(x)[1]), input=x)


def test_float64_and_complex(x64):
    x = X.astype(jnp.float64) * 1e100
    reading = only(normjax.monitor(rms_norm)(x)[1])
    assert_reads(reading, input=x, rtol=1e-12)
    assert only(normjax.monitor(rms_norm)(x * 1e200)[1]).input_rms / 1e200 == pytest.approx(
        reading.input_rms
    )
    assert_reads(only(normjax.monitor(normjax.rms_norm)(X * (1 + 2j))[1]), input=X * (1 + 2j))


def test_the_largest_and_the_smallest_arrays():
    huge = jax.ShapeDtypeStruct((2**20, 2**13), jnp.bfloat16)
    assert only(jax.eval_shape(normjax.monitor(rms_norm), huge)[1]).input_rms.shape == ()
    _, readings = normjax.monitor(lambda x: normjax.layer_norm(jax.nn.standardize(x)))(X[:0])
    assert set(readings.scalars().values()) == {0} and readings.report().ok


def test_one_nan_among_many_values_shows():
    x = jnp.ones((512, 512)).at[5, 7].set(jnp.nan)
    reading = only(jax.jit(normjax.monitor(rms_norm))(x)[1])
    assert np.isnan([reading.input_max, reading.output_max, reading.variance_max]).all()
