"""Padded norms are found, and keep the model's own treatment of NaN, overflow and empty sets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax, nn

import normjax
from tests.rewrite.helpers import assert_rule, layer, mean, normal, quickly, rms, with_gradients

E = 1e-3
X, W = normal((6, 4), (4,), dtype=np.float32)
KEEP = np.arange(6)[:, None] < np.array([4, 6, 2, 3])
WITH_EMPTY = KEEP & (np.arange(4) != 2)


def two_pass(x, keep, count):
    center = (x * keep).sum(0) / count
    var = ((x - center) ** 2 * keep).sum(0) / count
    return (x - center) * lax.rsqrt(var + E), center, var


def one_pass(x, keep, count):
    center = (keep * x).sum(0) / count
    var = jnp.maximum((keep * x * x).sum(0) / count - center**2, 0)
    return (x - center) / jnp.sqrt(var + E), center, var


def masked_differences(x, keep, count):
    differences = (x - (x * keep).sum(0) / count) * keep
    return differences * lax.rsqrt((differences**2).sum(0) / count + E)


def zeroed_first(x, keep, count):
    x = x * keep
    center = x.sum(0) / count
    return (x - center) * lax.rsqrt((((x - center) * keep) ** 2).sum(0) / count + E)


def zeroed_first_one_pass(x, keep, count):
    x = x * keep
    center = x.sum(0) / count
    return (x - center) * lax.rsqrt((x * x).sum(0) / count - center**2 + E) * keep


def uncentered(x, keep, count):
    return x * lax.rsqrt((x * x * keep).sum(0) / count + E)


PRODUCTS = [two_pass, one_pass, masked_differences, zeroed_first, zeroed_first_one_pass, uncentered]
COUNTS = {
    "floor": lambda keep: jnp.maximum(keep.sum(0), 1),
    "bare": lambda keep: keep.sum(0),
    "plus epsilon": lambda keep: keep.sum(0) + 1e-3,
}


def assert_keeps_rule(function, masks, dtype=bool, nan_stays=True):
    """On ordinary data, and with NaN or a large number in the padding."""
    report = normjax.find_norms(function, X, masks[0].astype(dtype))
    assert (len(report.found), report.skipped) == (1, ())
    both = jax.jit(
        lambda x, keep: [
            with_gradients(lambda x: each(x, keep))(x)  # noqa: B023
            for each in (normjax.rewrite(function), function)
        ],
        **quickly,
    )
    for keep in masks:
        for padding in (X, np.nan, 30):
            ours, theirs = both(np.where(keep, X, np.float32(padding)), keep.astype(dtype))
            has_nan = padding is np.nan
            assert_rule(ours[0], theirs[0], 1e-4, nan_stays=nan_stays or not has_nan)
            # Autodiff multiplies a NaN in the padding by a cotangent of 0. A fused norm need not.
            assert_rule(ours[1], theirs[1], 1e-3, nan_stays=not has_nan)


@pytest.mark.parametrize("dtype", [bool, np.float32])
@pytest.mark.parametrize(("position", "norm"), list(enumerate(PRODUCTS)))
def test_a_mask_as_a_factor(position, norm, dtype):
    count = list(COUNTS.values())[position // 2 % 3 if dtype is bool else position % 3]

    def function(x, keep):
        return norm(x, keep, count(keep))

    # Under jit, XLA turns some products with a boolean into a `where`, which drops a NaN.
    assert_keeps_rule(function, [KEEP, WITH_EMPTY], dtype, nan_stays=dtype is not bool)


@pytest.mark.parametrize("norm", [two_pass, masked_differences])
@pytest.mark.parametrize("keep", [KEEP, KEEP[:, :1]], ids=["whole", "broadcast"])
def test_a_nan_times_false_is_as_in_the_model_outside_jit(norm, keep):
    def function(x, keep):
        return norm(x, keep, COUNTS["floor"](keep))

    args = jnp.where(keep, X, np.nan), jnp.asarray(keep)
    assert_rule(normjax.rewrite(function)(*args), function(*args), 1e-4)


@pytest.mark.parametrize("norm", [two_pass, one_pass, zeroed_first])
def test_weights_that_are_no_mask(norm):
    weights = KEEP * np.linspace(0.1, 0.7, 6)[:, None]  # one column sums to less than the floor

    def function(x, weights):
        return norm(x, weights, COUNTS["floor"](weights))

    with jax.enable_x64():
        args = X.astype(float), weights
        assert len(normjax.find_norms(function, *args).found) == 1
        results = [with_gradients(each) for each in (normjax.rewrite(function), function)]
        assert_rule(*jax.jit(lambda *a: [each(*a) for each in results], **quickly)(*args), 1e-10)


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
def test_padded_statistics_become_right_far_from_zero(dtype):
    x, keep = X + np.float32(1e4), KEEP[:, :1]
    function = normjax.rewrite(lambda x, keep: one_pass(x, keep, COUNTS["floor"](keep)))
    y, _, var = jax.jit(function)(x, keep.astype(dtype))
    exact = x.astype(float)
    valid = exact[:4]
    np.testing.assert_allclose(y, (exact - valid.mean(0)) / np.sqrt(valid.var(0) + E), atol=1e-5)
    np.testing.assert_allclose(var, valid.var(0), rtol=1e-5)


def by_nanvar(x, keep):
    x = jnp.where(keep, x, jnp.nan)
    return (x - jnp.nanmean(x, 0)) / jnp.sqrt(jnp.nanvar(x, 0) + E)


def cleared(x, keep):
    count = jnp.maximum(keep.sum(0), 1)
    differences = jnp.where(~keep, 0, x - jnp.where(keep, x, 0).sum(0) / count)
    return differences * lax.rsqrt((differences**2).sum(0) / count + E)


def flax_batch_norm(x, keep):
    variables = {"params": {"scale": W, "bias": W}, "batch_stats": {"mean": W, "var": W}}
    return linen.BatchNorm(False).apply(variables, x, mask=keep, mutable="batch_stats")


def whole_rows(x, keep):
    return nn.standardize(x, where=keep[:, 2:3])


@pytest.mark.parametrize("norm", [by_nanvar, cleared, flax_batch_norm, whole_rows])
def test_a_mask_in_a_where(norm):
    assert_keeps_rule(norm, [KEEP, WITH_EMPTY])


def test_an_empty_set_with_other_statistics_is_left_alone():
    def norm(x, keep):
        count = keep.sum(0)
        square = (x * x * keep).sum(0) / jnp.maximum(count, 1)
        return x * lax.rsqrt(jnp.where(count > 0, square, 1) + E)

    (miss,) = normjax.find_norms(norm, X, KEEP).skipped
    assert "empty set" in miss.reason


def test_no_optimizer_is_blamed_for_a_padded_norm():
    def other_count(x, keep, lengths):
        return x * lax.rsqrt((x * x * keep).sum(0) / lengths + E)

    def unbiased(x, keep, _):
        return two_pass(x, keep, keep.sum(0) - 1)

    for norm in (other_count, unbiased):
        (miss,) = normjax.find_norms(norm, X, KEEP, W).skipped
        assert "optimizer" not in miss.reason


@pytest.mark.parametrize("implementation", ["xla", "cpu"], indirect=True)
def test_the_model_decides_what_its_nan_and_infinity_mean(implementation):
    def run(function, *x):
        return normjax.rewrite(function, implementation=implementation)(np.float32(x))

    imputed = run(
        lambda x: jnp.nan_to_num(nn.standardize(x, where=~jnp.isnan(x))), 100, np.nan, 102, 104
    )
    np.testing.assert_allclose(imputed, [-(1.5**0.5), 0, 0, 1.5**0.5], atol=1e-5)
    chances = run(
        lambda x: nn.softmax(nn.standardize(x, where=jnp.isfinite(x))), -1, -np.inf, -2, -3
    )
    assert chances[1] == 0 and np.isclose(chances.sum(), 1)


@pytest.mark.parametrize("implementation", ["xla", "cpu"], indirect=True)
def test_a_variance_is_nan_from_infinite_data_and_infinite_from_an_overflow(implementation):
    def norm(x):
        inverse = lax.rsqrt(x.var(1, keepdims=True) + E)
        return (x - mean(x)) * inverse, inverse

    x = np.ones((4, 16), np.float32)
    x[0, 0], x[1, 9], x[2, 9], x[3, 5] = np.inf, np.inf, -np.inf, 1e30
    _, inverse = normjax.rewrite(norm, implementation=implementation)(x)
    np.testing.assert_array_equal(inverse[:, 0], [np.nan, np.nan, np.nan, 0])


def centered(x):
    return (x - mean(x)) * lax.rsqrt(mean((x - mean(x)) ** 2) + E)


@pytest.mark.parametrize("implementation", ["xla", "cpu"], indirect=True)
def test_what_the_loss_never_reads_spoils_no_gradient(implementation):
    padded = np.where(np.arange(6)[:, None] < 4, X, np.float32(-1e30))
    shortcut = np.where(KEEP, X, np.float32(np.nan))

    def loss(x, w):
        rows = ((rms(padded + x) + centered(padded - x)) * w)[:4]
        return (rows**3).sum() + jnp.where(KEEP, nn.relu(layer(x) * w + shortcut), 0).sum()

    rewritten = normjax.rewrite(loss, implementation=implementation)
    ours, theirs = (jax.jit(jax.grad(each, (0, 1)))(X, W) for each in (rewritten, loss))
    assert all(np.isfinite(each).all() for each in theirs)
    assert_rule(ours, theirs, 1e-4)
