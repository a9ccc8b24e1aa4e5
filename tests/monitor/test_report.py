"""The report names the first fault in the order of execution, and raises no false alarm."""

import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import normjax
from tests.monitor.helpers import normal, only, rms_norm

X = normal((4, 64))


def stack(gains, x, norm=rms_norm, trap=lambda x, gain: x):
    """Two norms in each layer. Each gain multiplies the stream after one of them."""

    def layer(x, gains):
        for name, gain in zip("ab", gains, strict=True):
            with jax.named_scope(name):
                x = trap(x + norm(x), gain) * gain
        return x, None

    return jnp.mean(lax.scan(layer, x, gains.astype(x.dtype))[0], dtype=jnp.float32)


def gains(place=(0, 0), gain=1.0):
    return jnp.ones((4, 2)).at[place].set(gain)


def report_of(*args, **kwargs):
    return normjax.monitor_grad(stack)(*args, **kwargs)[1].report()


def test_a_healthy_model():
    _, readings = normjax.monitor_grad(stack)(gains(), X)
    report = readings.report()
    assert report.ok and report.first is None and "No norm is at fault." in str(report)
    names = [f"{name}[{depth}]" for depth in range(4) for name in "ab"]
    assert [line.split()[0] for line in str(report).splitlines()[1:9]] == names
    scalars = readings.scalars()
    assert len(scalars) == 6 * 8 and {type(each) for each in scalars.values()} == {float}
    assert scalars["gradient_rms/b[2]"] == readings["b"].gradient_rms[2]


@pytest.mark.parametrize(("place", "first"), [((1, 0), "b[1]"), ((1, 1), "a[2]")])
def test_values_that_stop_being_finite(place, first):
    report = report_of(gains(place, jnp.inf), X)
    assert (report.ok, report.first) == (False, first)
    assert "Its input holds inf" in report.explanation


@pytest.mark.parametrize(("dtype", "gain"), [("float16", 200), ("float32", 1e20)])
def test_squares_that_overflow_while_every_value_is_finite(dtype, gain):
    report = report_of(gains((2, 0), gain), X.astype(dtype))
    assert report.first == "b[2]" and f"overflow {dtype}" in report.explanation
    assert report.first_row.values["output_max"] == 0


def test_float16_is_no_fault_where_the_squares_are_wider():
    def widened(x):
        return rms_norm(x.astype(jnp.float32)).astype(x.dtype)

    for norm in (widened, normjax.rms_norm, normjax.rewrite(rms_norm)):
        assert report_of(gains((2, 0), 200), X.astype(jnp.float16), norm).ok


def test_an_output_that_overflows():
    report = report_of(gains(), X.astype(jnp.float16), lambda x: rms_norm(x, 6e4))
    assert report.first == "a[0]" and "output holds inf" in report.explanation


def test_a_gradient_that_stops_being_finite_is_first_at_its_deepest_norm():
    def trap(x, gain):
        return x + jnp.sqrt((1 + jnp.tanh(x) ** 2) * (2 - gain))

    report = report_of(gains((1, 1), 2), X, trap=trap)
    assert report.first == "b[1]" and "that of a[2]" in report.explanation


def flax_norm(module):
    def apply(x):
        variables = module.init(jax.random.key(0), x)
        return module.apply(variables, x, mutable=["batch_stats"])[0]

    return apply


@pytest.mark.parametrize(
    ("norm", "x", "ok"),
    [
        (flax_norm(nn.LayerNorm()), X + 1e4, False),
        (flax_norm(nn.LayerNorm()), X + 1e6, False),
        (flax_norm(nn.GroupNorm(2)), X + 1e4, False),
        (flax_norm(nn.BatchNorm(False)), X + 1e4, False),
        (
            jax.vmap(flax_norm(nn.BatchNorm(False, axis_name="i")), axis_name="i"),
            X[:, None] + 1e4,
            False,
        ),
        (jax.nn.standardize, X.astype(jnp.bfloat16) + 20, False),
        (flax_norm(nn.LayerNorm()), X + 30, True),
        (flax_norm(nn.LayerNorm()), X.at[0].set(5.0), True),
        (flax_norm(nn.LayerNorm(use_fast_variance=False)), X + 1e4, True),
        (flax_norm(nn.BatchNorm(False)), X.at[:, 0].set(50.0), True),
        (normjax.layer_norm, X + 1e4, True),
    ],
    ids=range(11),
)
def test_a_one_pass_variance(norm, x, ok):
    report = jax.jit(normjax.monitor(norm))(x)[1].report()
    assert report.ok == ok
    assert ok or "mean(x²) - mean(x)²" in report.explanation


def test_a_padded_set_with_one_value_has_no_digits_to_lose():
    @jax.jit
    @normjax.monitor
    def norm(x, length):
        return jax.nn.standardize(x, where=jnp.arange(4) < length)

    x = jnp.array([1e4, 1e4 + 1, 1e4 + 2, 0])
    assert norm(x, 1)[1].report().ok and not norm(x, 3)[1].report().ok


def test_an_empty_mask_is_not_called_an_overflow():
    def norm(x):
        return nn.LayerNorm().init_with_output(jax.random.key(0), x, mask=x > 99)[0]

    assert "output holds nan" in jax.jit(normjax.monitor(norm))(X)[1].report().explanation


def test_nearness_to_the_limits():
    x = jnp.array([1.0, -32752.0])
    text = str(normjax.monitor(normjax.rms_norm)(x)[1].report())
    assert text.splitlines()[1].split()[-2:] == ["<1%", "50%"] and "squares would overflow" in text
    # A hand-written norm's limit is where its squares overflow.
    text = str(normjax.monitor(rms_norm)(jnp.array([1, 128], jnp.float16))[1].report())
    assert text.splitlines()[1].split()[-2:] == ["50%", "<1%"]


def test_a_jump_is_pointed_out():
    assert "at a[2] to" in str(report_of(gains((2, 0), 200), X)).replace("\n", " ")


def test_readings_from_the_callers_own_scan_over_steps():
    def step(_, gain):
        return None, normjax.monitor(stack)(gains((2, 0), gain), X)[1]

    _, readings = lax.scan(step, None, jnp.array([1, jnp.inf, jnp.inf]))
    assert readings.report().first == "b[1,2]"


def test_readings_are_a_pytree_that_keeps_its_order_and_its_structure():
    def model(x):
        for name in "zay":
            x = jax.named_scope(name)(rms_norm)(x)
        return x

    readings = jax.jit(normjax.monitor(model))(X)[1]
    assert list(readings) == list("zay")
    assert jax.tree.structure(readings) == jax.tree.structure(normjax.monitor(model)(2 * X)[1])
    assert pickle.loads(pickle.dumps(readings)).scalars() == readings.scalars()


def test_plots():
    from matplotlib import pyplot

    step = jax.jit(normjax.monitor_grad(stack))
    history = [step(gains((2, 0), gain), X)[1] for gain in (1, 10, jnp.inf)]
    figure = history[1].report().plot()
    tops = np.stack([history[1][name].input_max for name in "ab"], 1).ravel()
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), tops)
    figure = history[2].report().plot(history, steps=[0, 50, 100])
    figure.canvas.draw()
    over_time = figure.axes[3]
    expected = [history[0]["b"].input_max[2], history[1]["b"].input_max[2], np.nan]
    np.testing.assert_allclose(over_time.lines[5].get_ydata(), expected)
    assert over_time.lines[-1].get_xdata()[0] == 100
    pyplot.close("all")
    with pytest.raises(ValueError, match="each of the 3 readings"):
        history[0].report().plot(history, steps=[1])


def test_a_report_inside_jit_is_refused():
    with pytest.raises(TypeError, match="Return them from the jitted function"):
        jax.jit(lambda x: normjax.monitor(rms_norm)(x)[1].report())(X)


def test_readings_have_no_gradient():
    assert not jax.grad(lambda x: only(normjax.monitor(rms_norm)(x)[1]).input_rms)(X).any()
