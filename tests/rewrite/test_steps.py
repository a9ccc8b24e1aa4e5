"""Neighbours become steps, unless something else reads what lies between."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, nn

import normjax
from normjax._jax import programs
from tests.rewrite.helpers import check, layer, mean, normal, quickly, rms

ARGS = normal((2, 3, 8), (2, 3, 8), (8,), (2, 1, 8))
HALF = np.array([0.5])


@jax.custom_jvp
def relu(z):
    return jnp.maximum(z, 0)


relu.defjvp(lambda z, dz: (relu(*z), *dz))


def two_branches(x, z, w, s):
    return nn.relu(layer(x, (0, 1)) * w + layer(z, (0, 1)) * w)


def gate_from_the_sum(x, z, w, s):
    total = x + z
    return rms(total) * nn.silu(jnp.cos(total)), total


def crossed_gates(x, z, w, s):
    first, second = x + z, x * w + z
    return rms(first) * nn.silu(jnp.cos(second)), rms(second) * nn.silu(jnp.cos(first))


def scale_from_the_variance(x, z, w, s):
    variance = x.var((0, 1))
    return (x - x.mean((0, 1))) * (lax.rsqrt(variance + 0.1) * jnp.cos(variance)), variance


def read_twice(x, z, w, s):
    y = layer(x) * w
    return nn.silu(y + w), y


def own_sum_as_shortcut(x, z, w, s):
    y, total = normjax.add_rms_norm(x, z, w)
    return y + total


def shared_sigmoid(x, z, w, s):
    y = rms(x)
    sigmoid = nn.sigmoid(y)
    return y * sigmoid, sigmoid


BLOCKS = {
    "all": (
        lambda x, z, w, s: nn.gelu((layer(x + z) * w + w) * (1 + s) + s + x) * nn.silu(z),
        ["residual scale bias modulation shortcut gelu gate"],
    ),
    "modulation alone": (lambda x, z, w, s: layer(x) * (s + 1) + s, ["modulation"]),
    "modulation of each element": (lambda x, z, w, s: rms(x) * (1 + z) + x, ["modulation"]),
    "gate first": (lambda x, z, w, s: rms(x * nn.silu(z)) * w, ["gate_first scale"]),
    "silu by exp": (lambda x, z, w, s: (y := rms(x)) / (1 + jnp.exp(-y)), ["silu"]),
    "two branches": (two_branches, ["scale", "scale shortcut relu"]),
    "own call": (
        lambda x, z, w, s: nn.silu(normjax.group_norm(x + z, w, num_groups=2) + z),
        ["residual scale shortcut silu"],
    ),
    "own call with moments": (
        lambda x, z, w, s: nn.relu((r := normjax.batch_norm(x, w, training=True))[0]) + r[1].var,
        ["scale relu"],
    ),
    "own call in inference": (
        lambda x, z, w, s: z + normjax.batch_norm(x, moving=(w, w * w), training=False)[0],
        ["shortcut"],
    ),
    "own sum as shortcut": (own_sum_as_shortcut, ["residual scale"]),
    "read twice": (read_twice, ["scale"]),
    "shared sigmoid": (shared_sigmoid, [""]),
    "gate from the sum": (gate_from_the_sum, ["gate"]),
    "crossed gates": (crossed_gates, ["gate", "residual gate"]),
    "scale from the variance": (scale_from_the_variance, ["scale"]),
    "someone's relu": (lambda x, z, w, s: relu(rms(x)), [""]),
    "maximum at a tie": (
        lambda x, z, w, s: jnp.maximum(rms(x) * (w - lax.stop_gradient(w)), 0),
        ["scale"],
    ),
    "a constant after the scale": (lambda x, z, w, s: rms(x) * w * (1 + HALF), ["scale"]),
    "einsum": (lambda x, z, w, s: nn.silu(jnp.einsum("btd,d->btd", rms(x), w)), ["scale silu"]),
    "einsum, weight first": (
        lambda x, z, w, s: jnp.einsum("db,btd->btd", s[:, 0].T, rms(x)),
        ["scale"],
    ),
    "a dense layer's bias": (
        lambda x, z, w, s: nn.relu(layer(x @ jnp.outer(w, w[::-1]) + jnp.cos(w)) * w),
        ["input_bias scale relu"],
    ),
    "exact gelu": (lambda x, z, w, s: nn.gelu(rms(x), approximate=False), [""]),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_block(name):
    function, expected = BLOCKS[name]
    assert sorted(" ".join(site.steps) for site in check(function, *ARGS).found) == expected


def test_statistics_come_from_the_norm():
    def norm(x, z):
        total = x + z
        center, variance = total.mean((0, 1)), total.var((0, 1))
        return (total - center) / jnp.sqrt(variance + 0.1), total, 0.1 * center, variance * 1.2

    check(norm, *ARGS[:2])
    program = jax.make_jaxpr(normjax.rewrite(norm))(*ARGS[:2])
    large = [e.primitive.name for e in programs.walk(program) if e.invars[0].aval.size == 48]
    assert set(large) == {"jit", "normjax_forward"}


def llama(x, w):
    return w * rms(x.astype(jnp.float32)).astype(x.dtype)


def llama_by_einsum(x, w):
    return jnp.einsum("bd,d->bd", rms(x.astype(jnp.float32)).astype(x.dtype), w.astype(jnp.float32))


def rounded_then_activated(x, w):
    return nn.silu((rms(x.astype(jnp.float32)) * w).astype(x.dtype).astype(jnp.float32))


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (llama, ("round_before_scale", "scale")),
        (lambda x, w: llama(x, w.astype(jnp.float32)), ("round_before_scale", "scale")),
        (lambda x, w: nn.relu((rms(x.astype(jnp.float32)) * w).astype(x.dtype)), ("scale", "relu")),
        (llama_by_einsum, ("round_before_scale", "scale")),
        (rounded_then_activated, ("scale",)),
    ],
)
def test_rounding_points_stay(function, steps):
    x, w = normal((16, 64), (64,), dtype=jnp.bfloat16)
    assert normjax.find_norms(function, x, w).found[0].steps == steps
    strict = quickly["compiler_options"] | {"xla_allow_excess_precision": False}
    both = jax.jit(
        lambda *a: (normjax.rewrite(function)(*a), function(*a)), compiler_options=strict
    )
    ours, theirs = both(x, w)
    assert ours.dtype == theirs.dtype
    assert np.mean(ours != theirs) < 0.01  # without the rounding, a quarter differ


def test_nearly_silu_is_not_silu():
    x = jax.ShapeDtypeStruct((2, 8), jnp.bfloat16)
    (site,) = normjax.find_norms(lambda x: (y := rms(x)) * nn.sigmoid(1.01 * y), x).found
    assert site.steps == ()


@pytest.mark.usefixtures("x64")
def test_wide_statistics_stay_wide():
    def norm(x):
        wide = x.astype(jnp.float64)
        return rms(wide).astype(x.dtype), mean(wide * wide)

    (x,) = normal((2, 8), dtype=np.float32)
    y, square = normjax.rewrite(norm)(x)
    assert y.dtype == np.float32
    np.testing.assert_allclose(square, np.mean(x.astype(float) ** 2, -1, keepdims=True), 1e-14)
