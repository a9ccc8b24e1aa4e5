"""Every spelling is found, and every near miss is left alone with its reason."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import normjax
from tests.rewrite.helpers import check, layer, mean, normal, quickly, rms

E = 1e-3
X, W = normal((2, 3, 8), (8,))
MASK = np.arange(8) < np.array([5, 8])[:, None, None]


def var(x, axes=-1, **options):
    return jnp.var(x, axes, keepdims=True, **options)


def tensorflow_style(x, w):
    factor = lax.rsqrt(var(x) + E) * w
    return x * factor + (w * w - mean(x) * factor)


def groups_by_reshape(x, w):
    return layer(x.reshape(2, 3, 2, 4), (1, 3)).reshape(x.shape) * w


def groups_from_channel_means(x, w):
    first, second = (each.mean(1).reshape(2, 2, 4).mean(-1) for each in (x, x * x))
    first, second = (jnp.repeat(each, 4, -1)[:, None] for each in (first, second))
    return (x - first) * (w * lax.rsqrt(second - first**2 + E))


def groups_flattened(x, w):
    x = x.reshape(2, 8, 3) + 1
    return layer(x.reshape(2, 2, 12)).reshape(x.shape) * w[:, None]


def masked(x, w):
    center = jnp.mean(x, -1, keepdims=True, where=MASK)
    return (x - center) * lax.rsqrt(var(x, where=MASK) + E)


def weighted_by_einsum(x, w):
    weights = w[:2] ** 2
    center = jnp.einsum("btd,b->td", x, weights) / weights.sum()
    variance = jnp.einsum("b,btd->td", weights, (x - center) ** 2) / weights.sum()
    return (x - center) * lax.rsqrt(variance + E)


SPELLINGS = {
    "one pass": ("layer", (2,), lambda x, w: layer(x) * w),
    "jnp.var": ("layer", (2,), lambda x, w: (x - mean(x)) / jnp.sqrt(var(x) + E)),
    "standardize": ("layer", (1, 2), lambda x, w: jax.nn.standardize(x, (1, 2), epsilon=E)),
    "power": ("layer", (2,), lambda x, w: (x - mean(x)) * (E + mean((x - mean(x)) ** 2.0)) ** -0.5),
    "std squared": (
        "layer",
        (2,),
        lambda x, w: (x + -mean(x)) * jnp.sqrt(1 / (jnp.std(x, -1, keepdims=True) ** 2 + E)),
    ),
    "folded mean": ("layer", (2,), tensorflow_style),
    "masked": ("layer", (2,), masked),
    "weight first": ("rms", (2,), lambda x, w: (1 + w) * x * lax.rsqrt(mean(abs(x) ** 2) + E)),
    "einsum": (
        "rms",
        (2,),
        lambda x, w: x / jnp.sqrt(jnp.einsum("btd,btd->bt", x, x)[..., None] * (1 / 8) + E),
    ),
    "all by einsum": (
        "rms",
        (2,),
        lambda x, w: jnp.einsum("btd,bt,d->btd", x, lax.rsqrt((x * x).mean(-1) + E), w),
    ),
    "weights by einsum": ("batch", (0,), weighted_by_einsum),
    "length times root n": (
        "rms",
        (2,),
        lambda x, w: x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 8 * E) * 8**0.5 * w,
    ),
    "transposed": (
        "rms",
        (1,),
        lambda x, w: x.transpose(2, 0, 1) * lax.rsqrt((x * x).mean(1).T[..., None] + E),
    ),
    "batch, in two means": (
        "batch",
        (0, 1),
        lambda x, w: (x - x.mean(0).mean(0)) / jnp.sqrt(x.var((0, 1)) + E) * w,
    ),
    "instance": ("instance", (1,), lambda x, w: layer(x, 1) * w),
    "groups by reshape": ("group", (1, 3), groups_by_reshape),
    "groups from channel means": ("group", (1, 3), groups_from_channel_means),
    "groups flattened": ("group", (2, 3), groups_flattened),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    kind, axes, function = SPELLINGS[name]
    report = check(function, X, W)
    (site,) = report.found
    assert (site.kind, site.axes, report.skipped) == (kind, axes, ())
    assert site.epsilon == pytest.approx(E)
    with jax.enable_x64():
        assert "sqrt" not in str(jax.make_jaxpr(normjax.rewrite(function))(X, W))


@jax.custom_vjp
def straight_through(x):
    return rms(x)


straight_through.defvjp(lambda x: (rms(x), None), lambda _, g: (g,))


def wrong_axis(x, w):
    square = x[0, :, :3]
    return square * lax.rsqrt(jnp.mean(square**2, -1) + E)


NEAR_MISSES = {
    "epsilon outside": ("outside the root", lambda x, w: (x - mean(x)) / (jnp.sqrt(var(x)) + E)),
    "n - 1": ("divided by 7", lambda x, w: (x - mean(x)) * lax.rsqrt(var(x, ddof=1) + E)),
    "unit length": ("divided by 1", lambda x, w: x * lax.rsqrt(jnp.sum(x * x) + E)),
    "stopped variance": (
        "stop_gradient",
        lambda x, w: x * lax.rsqrt(lax.stop_gradient(mean(x * x)) + E),
    ),
    "stopped mean": ("stop_gradient", lambda x, w: rms(x - lax.stop_gradient(mean(x)))),
    "stopped root": (
        "stop_gradient",
        lambda x, w: x * lax.stop_gradient(lax.rsqrt(mean(x * x) + E)),
    ),
    "stopped input": (
        "stop_gradient",
        lambda x, w: x * lax.rsqrt(mean(lax.stop_gradient(x) ** 2) + E),
    ),
    "one value": ("one value", lambda x, w: rms(x[..., :1])),
    "floor": ("floor", lambda x, w: x * lax.rsqrt(jnp.maximum(mean(x * x), 1.0))),
    "custom_vjp": ("custom_vjp", lambda x, w: straight_through(x)),
    "optimizer": ("optimizer", lambda x, w: x / (jnp.sqrt(0.9 * w**2 + 0.1 * x**2) + E)),
    "uncentered": ("does not divide x less", lambda x, w: x * lax.rsqrt(var(x) + E)),
    "another array": ("does not divide x", lambda x, w: jnp.sin(x) * lax.rsqrt(mean(x * x) + E)),
    "broadcast along the wrong axis": ("does not divide x", wrong_axis),
    "mean of other sets": (
        "does not divide x less",
        lambda x, w: (x - mean(x, 1)) * lax.rsqrt(var(x) + E),
    ),
    "an epsilon each": ("one number", lambda x, w: x * lax.rsqrt(mean(x * x) + w * w)),
    "clipped deviation": (
        "clipped",
        lambda x, w: (x - mean(x)) / jnp.clip(x.std(-1, keepdims=True), 0.1, 9),
    ),
    "a function of the root": (
        "passes through tanh",
        lambda x, w: x / jnp.tanh(jnp.sqrt(mean(x * x))),
    ),
    "divided in another call": (
        "part of it lies inside",
        lambda x, w: jax.checkpoint(jnp.divide)(x, jnp.sqrt(mean(x * x)) + 0 * x),
    ),
    "rooted in another call": (
        "leaves the call",
        lambda x, w: x / jax.checkpoint(lambda x: jnp.sqrt(mean(x * x)))(x),
    ),
    "named statistic": (
        "checkpoint_name",
        lambda x, w: x * checkpoint_name(lax.rsqrt(mean(x * x) + E), "inverse"),
    ),
    "negative epsilon": ("negative", lambda x, w: x * lax.rsqrt(mean(x * x) - E)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    reason, function = NEAR_MISSES[name]
    report = normjax.find_norms(function, X, W)
    (miss,) = report.skipped
    assert not report.found and reason in miss.reason
    with pytest.warns(UserWarning, match="found no norm"):
        assert "normjax_forward" not in str(jax.make_jaxpr(normjax.rewrite(function))(X, W))


def test_other_roots_are_not_reported():
    report = normjax.find_norms(lambda x: (x / jnp.sqrt(8), jnp.sqrt(jnp.mean(x * x))), X)
    assert not report.found and not report.skipped


def test_a_learned_epsilon_keeps_its_gradient():
    (site,) = check(lambda x, w: x * lax.rsqrt(mean(x * x) + w[0] ** 2), X, W).found
    assert site.epsilon is None


def test_a_count_that_half_precision_rounds():
    x = jax.ShapeDtypeStruct((2, 771), jnp.bfloat16)
    for divide in (lambda s: s / 771, lambda s: s * (1 / 771)):
        norm = lambda x: x * lax.rsqrt(divide((x * x).sum(-1, keepdims=True)) + E)  # noqa: B023, E731
        assert len(normjax.find_norms(norm, x).found) == 1


def test_a_constant_near_the_root_of_n_keeps_its_value():
    (x,) = normal((64, 768), dtype=jnp.bfloat16)
    y = normjax.rewrite(lambda x: 28 * x * lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + E))(x)
    assert np.linalg.norm(y.astype(np.float32), axis=-1).mean() == pytest.approx(28, abs=0.02)


def test_a_sum_that_is_read_elsewhere_stays_exact():
    def norm(x):
        total = x.sum(-1, keepdims=True)
        differences = x - total / x.shape[-1]
        return differences * lax.rsqrt(mean(differences**2) + E), total.astype(int)

    x = np.random.default_rng(0).integers(0, 30, (200, 7))
    np.testing.assert_array_equal(normjax.rewrite(norm)(np.float32(x))[1][:, 0], x.sum(-1))


def test_a_file_in_a_folder_named_jax_is_the_users():
    names = {}
    exec(compile("def norm(x):\n  return x / (x * x).mean() ** 0.5", "/a/jax/b.py", "exec"), names)
    assert normjax.find_norms(names["norm"], X).found[0].source == "/a/jax/b.py:2"


def test_one_pass_statistics_become_right_far_from_zero():
    def norm(x):
        center = x.mean(0)
        variance = jnp.maximum(0, (x * x).mean(0) - center**2)
        return (x - center) * lax.rsqrt(variance + E), variance

    x = normal((64, 4), dtype=np.float32)[0] + np.float32(1e4)
    exact = x.astype(np.float64)
    y, variance = normjax.rewrite(norm)(x)
    np.testing.assert_allclose(y, (exact - exact.mean(0)) / np.sqrt(exact.var(0) + E), atol=1e-5)
    np.testing.assert_allclose(variance, exact.var(0), rtol=1e-5)
    assert np.abs(jax.jit(norm, **quickly)(x)[1] - exact.var(0)).max() > 0.5


def test_the_report_names_each_site():
    def block(x, w):
        with jax.named_scope("first"):
            y = jax.nn.relu(jax.nn.standardize(x + x[::-1], epsilon=E) * w)
        return y / (jnp.std(y) + E)

    jax.eval_shape(lambda x: jax.nn.standardize(x, epsilon=E), X)  # JAX keeps this trace
    lines = str(normjax.find_norms(block, X, W)).splitlines()
    line = block.__code__.co_firstlineno
    assert lines[0::2] == ["Found 1 norm.", "Left 1 alone."]
    assert lines[1].endswith(
        f"test_recognition.py:{line + 2} (first): layer norm over axes (2,) of (2, 3, 8), "
        "epsilon 0.001, with residual, scale, relu"
    )
    assert lines[3].endswith(f"test_recognition.py:{line + 3}: epsilon is added outside the root")
