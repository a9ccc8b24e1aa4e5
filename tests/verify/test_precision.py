"""Gradients whose formula is right and whose precision is in question, and the errors shown."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from normjax.verify import check_arrays, check_gradients
from tests.verify.functions import assert_blames, layer_norm_dump, normal, opaque, with_slope
from tests.verify.test_arrays import check

LOGITS = normal(16, 32, mean=4, std=3)


def logsumexp(saved_in):
    def forward(x):
        total = jax.nn.logsumexp(x.astype(jnp.float32), -1)
        return total.astype(x.dtype), (x, total.astype(saved_in))

    def backward(saved, dy):
        x, total = (each.astype(jnp.float32) for each in saved)
        return ((dy[:, None] * jnp.exp(x - total[:, None])).astype(dy.dtype),)

    function = jax.custom_vjp(lambda x: forward(x)[0])
    function.defvjp(forward, backward)
    return function


def test_a_logsumexp_saved_in_bfloat16_fails_in_float32():
    report = check_gradients(logsumexp(jnp.bfloat16), LOGITS)
    assert_blames(report, "x")
    assert report.findings[0].resolution < 1e-3 and "narrow cast" in str(report)


@pytest.mark.parametrize("saved_in", [jnp.bfloat16, jnp.float32])
def test_and_does_not_pass_in_bfloat16(saved_in):
    function, x = logsumexp(saved_in), LOGITS.astype(jnp.bfloat16)
    dy = normal(16, dtype=x.dtype)
    gradients = jax.vjp(function, x)[1](dy)
    reference = lambda x: jax.nn.logsumexp(x, -1)  # noqa: E731
    dumped = check_arrays(reference, x, cotangent=dy, gradients=gradients)
    for report in (check_gradients(function, x), dumped):
        assert report.ok == (saved_in == jnp.float32), report
        assert ("a factor of its own" in str(report)) != report.ok


def test_noise_far_above_plain_autodiff_s_does_not_pass_in_bfloat16():
    def slope(x):  # from an input that was rounded along with a larger number
        return jnp.cos(((x + 8).astype(x.dtype) - 8).astype(jnp.float32)).astype(x.dtype)

    report = check_gradients(
        with_slope(jnp.sin, slope), normal(256, dtype=jnp.bfloat16), mode="reverse"
    )
    assert not report.ok and "where plain autodiff in the same dtype has" in str(report)


@pytest.mark.parametrize("width", [76, 1024])
def test_a_mean_that_is_summed_in_order_far_from_zero(width):
    report = check(layer_norm_dump("running sums", np.float32, width, mean=1e4))
    assert not report.failed and "precision of a sum, such as the forward mean" in str(report)
    assert report.ok or width > 76


@pytest.mark.parametrize(("bug", "blamed"), [("no mean", "x"), ("dscale", "scale")])
def test_the_sums_are_no_excuse(bug, blamed):
    assert_blames(check(layer_norm_dump(bug, np.float32, 76, mean=1e4)), blamed)


def test_a_factor_that_no_single_element_shows_is_above_its_resolution():
    report = check(layer_norm_dump("dscale", jnp.bfloat16))
    assert_blames(report, "scale")
    assert report.findings[1].resolution < report.findings[1].error < 2 * 2**-7


@pytest.mark.parametrize("shape", [(8, 16), (64, 256)])
def test_finite_differences_show_the_true_error(shape):
    def slope(x):
        return np.cos(x) * (1 + 0.17 * np.sin(3 * x) ** 8)

    x = normal(*shape)
    (measured,) = check_gradients(opaque(np.sin, slope), x).findings
    (true,) = check_gradients(opaque(np.sin, slope), x, reference=jnp.sin).findings
    assert measured.method == "finite differences"
    assert measured.error == pytest.approx(true.error, rel=0.3)
