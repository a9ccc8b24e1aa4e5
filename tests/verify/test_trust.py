"""What `ok` needs besides a matching derivative, and the causes that a report names."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from experiments.checker_study import hard_functions as hard
from normjax.verify import check_gradients
from tests.verify.functions import assert_blames, normal, opaque

X = normal(4, 8)
TIES = jnp.round(X)
HALF_TIES = jnp.round(normal(8, 16, dtype=jnp.bfloat16))


def check(function, *args, **options):
    return check_gradients(function, *args, mode="reverse", **options)


@pytest.mark.parametrize(
    ("dtype", "offset", "reference"),
    [(jnp.float32, 5, jnp.sin), (jnp.bfloat16, 1e-3, jnp.sin), (jnp.float32, 1e-3, np.sin)],
)
def test_values_must_be_the_reference_s(dtype, offset, reference):
    report = check(lambda x: jnp.sin(x) + offset, X.astype(dtype), reference=reference)
    assert_blames(report, "output")
    assert str(report).startswith("The values differ.") and f"constant, {offset}" in str(report)


def test_a_value_that_is_wrong_at_one_point():
    x = X.at[1, 2].set(0)
    report = check(lambda x: jnp.cos(x) - (x == 0), x, reference=jnp.cos)
    assert (report.failed, report.findings[-1].index) == (("output",), (1, 2))


def test_rounding_of_the_values_is_no_alarm():
    centred = lambda x: x - x.mean(-1, keepdims=True)  # noqa: E731
    twice = lambda x: centred(centred(x))  # noqa: E731
    assert_blames(check(centred, X + 1e4, reference=twice))


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_a_rule_must_give_the_function_s_values(mode):
    function = jax.custom_jvp(lambda x: jnp.sin(x))
    function.defjvp(lambda xs, ts: (jnp.sin(xs[0]) + 1, jnp.cos(xs[0]) * ts[0]))
    assert_blames(check_gradients(function, X, mode=mode), "output")


def test_so_must_a_forward_rule_around_a_kernel():
    sine = opaque(np.sin, np.cos)
    function = hard.with_backward(sine, lambda dy, x: (dy * jnp.cos(x),), lambda x: sine(x) + 1)
    assert "output" in check(function, X).failed


@pytest.mark.parametrize("name", ["sign, clipped", "step, a sigmoid's slope"])
def test_the_usual_surrogates_pass_and_the_report_says_how_far(name):
    report = check(hard.USUAL_SURROGATES[name], X, allow_surrogates=True)
    assert report.ok and "are right" not in str(report)
    assert "only for sign and rough size" in str(report).splitlines()[0]


@pytest.mark.parametrize(
    "name",
    ["round, -g by stop_gradient", "round, g / 1000", "4 bits, 1000 g sin(x)", "2x + round, -g"],
)
def test_a_surrogate_must_follow_the_slope(name):
    report = check(hard.WRONG_SURROGATES[name], X, allow_surrogates=True)
    assert_blames(report, "x")
    assert "over a wide step" in report.findings[0].hint


def test_a_path_that_is_cut_needs_no_slope():
    function = lambda x: jnp.sin(x) * lax.stop_gradient(jnp.exp(-3 * x))  # noqa: E731
    assert check(function, normal(2), allow_surrogates=True).ok


@pytest.mark.parametrize(
    ("function", "x", "blamed"),
    [
        (hard.tied_max(None, "to the last"), TIES, ()),
        (hard.tied_max("each tied element gets all"), TIES.astype(jnp.bfloat16), ("x",)),
        (hard.tied_max("each tied element gets all"), jnp.ones((4, 500)), ("x",)),
        (hard.tied_max("tied elements get nothing"), TIES, ("x",)),
        (hard.tied_max(None, "to the last"), HALF_TIES, ()),
        (hard.kinked(None), TIES, ()),
        (hard.kinked(None), HALF_TIES, ()),
        (hard.kinked("slope 2 at 0"), TIES, ("x",)),
        (opaque(np.abs, lambda x: np.where(x == 0, 3, np.sign(x))), TIES, ("x",)),
    ],
)
def test_only_a_subgradient_passes_at_a_kink(function, x, blamed):
    report = check(function, x)
    assert_blames(report, *blamed)
    assert ("no subgradient" in str(report)) == bool(blamed)


def test_a_tie_between_arguments():
    assert_blames(check(hard.tied_maximum("both get all"), TIES, TIES[::-1]), "a", "b")


def test_a_backward_pass_cannot_lower_its_own_bar():
    report = check(hard.pallas_rms_norm("dw summed in bfloat16"), normal(8, 16), normal(16))
    assert_blames(report, "w")
    assert "narrow cast or sum" in str(report)


@pytest.mark.parametrize(
    ("activation", "is_right"), [(hard.mish("1% too large"), False), (hard.fast_gelu(None), True)]
)
def test_a_half_precision_model_hides_no_rule(activation, is_right):
    model = hard.NnxBlock(activation, 8, seed=0)
    report = check(model, X.astype(jnp.bfloat16), wrt="self.up")
    assert_blames(report, *(() if is_right else ("self.up.kernel",)))


def test_an_ignored_cotangent_is_named():
    report = check(hard.huber_loss("cotangent ignored"), X)
    assert_blames(report, "x")
    assert report.findings[0].hint.startswith("the cotangent is ignored:")


@pytest.mark.parametrize("loop", ["fori", "scan", "while"])
def test_a_solver_that_stops_short_is_named(loop):
    report = check(hard.fixed_point(None, 14, loop), jnp.array([0.4, 0.7]))
    assert (report.failed, report.inconclusive) == ((), ("x",))
    assert "has not converged" in str(report)


def test_stopping_short_is_no_excuse():
    assert_blames(check(hard.fixed_point("wrong factor", 14), jnp.array([0.4, 0.7])), "x")
