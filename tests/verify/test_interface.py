"""What `check_gradients` takes, returns and refuses."""

import functools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from normjax.verify import Finding, Report, assert_gradients, check_gradients
from tests.verify.functions import assert_blames, normal, with_slope

X = normal(4)
WRONG = with_slope(jnp.sin, jnp.sin)


def test_pytrees_and_static_arguments():
    def function(params, index, name, power, epsilon):
        assert name == "static" and epsilon > 0
        y = params["good"][0][index] ** power + WRONG(params["bad"]).sum()
        return {"y": y, "where": jnp.argmax(y), "name": name, "nothing": None}

    params = {"good": [X], "bad": X, "empty": jnp.zeros(0)}
    report = check_gradients(function, params, np.array([1, 1, 3]), "static", 2, 1e-3)
    assert_blames(report, "params['bad']")
    assert {each.argument for each in report.findings} == {"params['bad']", "params['good'][0]"}
    assert "epsilon" in report.notes[0]


@pytest.mark.parametrize(
    ("wrt", "names"), [("a", ["a['u']", "a['v']"]), (1, ["ab"]), (["a['v']", "c"], ["a['v']", "c"])]
)
def test_wrt(wrt, names):
    function = lambda a, ab, c: a["u"] * a["v"] * ab * c  # noqa: E731
    report = check_gradients(function, {"u": X, "v": X}, X, 2.0, wrt=wrt, mode="reverse")
    assert report.ok and [each.argument for each in report.findings] == names


def test_python_control_flow():
    assert_blames(check_gradients(lambda x: x**2 if x > 0 else -x, 1.5))
    assert_blames(check_gradients(lambda x: WRONG(x) if x > 0 else -x, 1.5), "x")


def test_complex():
    z = X + 1j * normal(4, seed=1)
    assert_blames(check_gradients(lambda z: z * z * z.conj(), z))
    assert_blames(check_gradients(with_slope(jnp.sin, lambda z: jnp.cos(z).conj()), z), "x")


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded(kind):
    mesh, spec = jax.make_mesh((4,), ("d",), axis_types=(kind,)), jax.P("d")
    body = lambda x: x / jax.lax.psum((x * x).sum(), "d")  # noqa: E731
    function = jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec)
    x = jax.device_put(normal(8), jax.NamedSharding(mesh, spec))
    assert_blames(check_gradients(function, x, mode="reverse"))


class Network(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(3, 5, rngs=rngs)
        self.norm = nnx.BatchNorm(5, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.extra = nnx.Param(normal(5))

    def __call__(self, x):
        return self.dropout(nnx.relu(self.norm(self.linear(x)))) + WRONG(self.extra[...])


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_module_is_checked_and_left_untouched(as_argument):
    model, x = Network(nnx.Rngs(0)), normal(11, 3)
    before = jax.tree.leaves(nnx.state(model))
    call = (lambda model, x: model(x), model, x) if as_argument else (model, x)
    report = check_gradients(*call, mode="reverse")
    assert_blames(report, "model.extra" if as_argument else "self.extra")
    assert len(report.findings) == 6
    assert all(a is b for a, b in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))


def test_a_module_that_is_closed_over_gets_advice():
    model = Network(nnx.Rngs(0))
    with pytest.raises(Exception, match="Pass the module as an argument"):
        check_gradients(lambda x: model(x), normal(11, 3))


def test_explicit_backward():
    def forward(x, power, weights):
        return x**power * weights["w"]

    def backward(dy, x, power, weights, slip=0):
        return dy * power * x ** (power - 1) * weights["w"], {"w": dy * x ** (power + slip)}

    assert_blames(check_gradients(forward, X, 3, {"w": X}, backward=backward))
    wrong = functools.partial(backward, slip=1)
    assert_blames(check_gradients(forward, X, 3, {"w": X}, backward=wrong), "weights['w']")
    assert_blames(check_gradients(jnp.sin, X, backward=lambda dy, x: dy * jnp.cos(x)))


def test_a_reference_decides():
    assert_blames(check_gradients(lambda x: jnp.sin(x), X, reference=jnp.tanh), "x", "output")


def test_a_missing_mode_matters_only_if_asked_for():
    options = {"backward": lambda dy, x: dy * jnp.cos(x)}
    assert "No forward mode" in str(assert_gradients(jnp.sin, X, **options))
    for mode in ("forward", "both"):
        assert check_gradients(jnp.sin, X, mode=mode, **options).inconclusive == ("x",)


def test_the_report(tmp_path):
    function = lambda a, b: WRONG(a) + jnp.sqrt(b)  # noqa: E731
    report = check_gradients(function, X, jnp.zeros(4), mode="reverse", seed=3)
    assert not report and report.failed == ("a", "b")
    assert str(report) == str(check_gradients(function, X, jnp.zeros(4), mode="reverse", seed=3))
    assert str(report) != str(check_gradients(function, X, jnp.zeros(4), mode="reverse", seed=4))
    report.to_json(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (saved["ok"], saved["failed"], saved["seed"]) == (False, ["a", "b"], 3)
    assert saved["findings"][0]["actual"] == report.findings[0].actual
    with pytest.raises(AssertionError, match=r"wrong for a, b\.\n(.*\n)*a +reverse +FAIL"):
        assert_gradients(function, X, jnp.zeros(4), mode="reverse")


def test_float64_is_neither_leaked_nor_wasted():
    slightly_off = with_slope(jnp.sin, lambda x: (1 + 1e-9) * jnp.cos(x))
    assert check_gradients(slightly_off, X.astype(jnp.bfloat16), mode="reverse").ok
    assert jnp.zeros(1).dtype == jnp.float32
    with jax.enable_x64(True):
        x = np.asarray(X, np.float64)
        assert_blames(check_gradients(slightly_off, x, mode="reverse"), "x")
        assert jnp.zeros(1).dtype == jnp.float64


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, X), {}, "fn must be a function"),
        ((jnp.sin,), {}, "nothing to differentiate"),
        ((jnp.sin, jnp.arange(3)), {}, "nothing to differentiate"),
        ((jnp.argmax, X), {}, "no floating-point values"),
        ((jnp.sin, X), {"wrt": "y"}, "got 'y'. This call has x"),
        ((jnp.sin, X), {"wrt": []}, "wrt must give"),
        ((jnp.sin, X), {"mode": "rev"}, "got 'rev'"),
        ((jnp.sin, X), {"order": 3}, "got 3"),
        ((jnp.sin, X), {"seed": -1}, "got -1"),
        ((jnp.sin, X), {"reference": jnp.sum}, r"\[\(4,\)\] and reference returns \[\(\)\]"),
        ((jnp.sin, X), {"backward": lambda dy, x: dy[:2]}, r"shape \(4,\) for x"),
        ((lambda a, b: a * b, X, X), {"backward": lambda dy, a, b: dy}, r"each of \(a, b\)"),
        (
            (lambda a, b: a * b, X, X),
            {"backward": lambda dy, a, b: (dy, None)},
            "no gradient for b",
        ),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_gradients(*arguments, **options)


def test_tracers_are_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: check_gradients(jnp.sin, x))(X)


def test_a_pickled_report_loads():
    # A pickle names its classes' module, which therefore must not move.
    saved = (
        b"cnormjax.verify._report\nReport\n)\x81}(Vfindings\ncnormjax.verify._report\nFinding\n"
        b")\x81}(Vargument\nVx\nVmode\nVreverse\nVverdict\nVfail\nub\x85ub."
    )
    assert pickle.loads(saved) == Report((Finding("x", "reverse", "fail"),))
