"""Transformations inside and outside the rewritten function."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import normjax
from normjax._jax import equations, programs
from tests.rewrite.helpers import assert_close, check, layer, mean, normal, rewrite, rms

X, W = normal((4, 3, 8), (8,), dtype=np.float32)
TABLE = np.linspace(1, 2, 8, dtype=np.float32)


def block(x, w):
    return jax.nn.silu(layer(x) * w) * jax.jit(lambda: jnp.sin(TABLE))()


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("i",), axis_types=(kind,))


def pooled(x, w, **options):
    norm = linen.BatchNorm(False, axis_name="i", use_bias=False, **options)
    variables = {"params": {"scale": w}, "batch_stats": {"mean": w, "var": w}}
    return norm.apply(variables, x, mutable=True)


def mapped(function, out_specs, **options):
    specs = {"in_specs": (jax.P("i"), jax.P()), "out_specs": out_specs}
    return lambda *args: jax.shard_map(function, mesh=mesh(), **specs, **options)(*args)


def sharded_jit(x, w):
    return jax.jit(block, out_shardings=jax.NamedSharding(mesh(), jax.P("i")))(x, w)


INSIDE = {
    "jit with shardings": sharded_jit,
    "scan": lambda x, w: lax.scan(lambda c, row: (block(c + row, w), c), x[0], x),
    "cond": lambda x, w: lax.cond(w[0] > -9, block, lambda x, w: x, x, w),
    "remat": jax.checkpoint(block),
    "vmap": jax.vmap(block, (1, None), 2),
    "vmap with pmean": jax.vmap(pooled, (0, None), axis_name="i"),
    "shard_map": mapped(block, jax.P("i")),
    "shard_map with pmean": mapped(pooled, (jax.P("i"), jax.P())),
    "unchecked shard_map": mapped(pooled, (jax.P("i"), jax.P()), check_vma=False),
}


@pytest.mark.parametrize("name", INSIDE)
def test_looks_inside(name):
    report = check(INSIDE[name], X, W)
    assert len(report.found) == 1 and not report.skipped


def test_looks_inside_while_and_groups_of_devices():
    def loop(x, w):
        return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, block(c[1], w)), (0, x))

    grouped = functools.partial(pooled, axis_index_groups=[[0, 2], [1, 3]])
    for function in (loop, mapped(lambda *a: grouped(*a)[0], jax.P("i"), check_vma=False)):
        assert len(normjax.find_norms(function, X, W).found) == 1
        assert_close(normjax.rewrite(function)(X, W), jax.jit(function)(X, W), 1e-5)


def test_looks_inside_the_newer_checkpoint():
    if not hasattr(jax.config, "jax_remat3"):
        pytest.skip("this JAX has one kind of checkpoint")
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        assert len(check(jax.checkpoint(lambda x, w: block(x, w)), X, W).found) == 1
    finally:
        jax.config.update("jax_remat3", before)


def test_a_norm_beside_a_ref_in_a_loop():
    def decode(x, w):
        cache = jax.new_ref(jnp.zeros_like(x))

        def step(position):
            cache[position] = block(x[position] + cache[position - 1], w)
            return position + 1

        lax.while_loop(lambda position: position < len(x), step, 0)
        return cache[...]

    assert_close(*(jax.jit(each)(X, W) for each in (normjax.rewrite(decode), decode)), 1e-5)


@pytest.mark.parametrize("own", [False, True])
def test_a_replicated_sum_stays_so_under_a_varying_scale(own):
    def on_device(x, w):
        y, total = normjax.add_rms_norm(x, x**2) if own else (rms(x + x**2), x + x**2)
        return y * w[0], total

    specs = {"in_specs": (jax.P(), jax.P("i")), "out_specs": (jax.P("i"), jax.P())}
    check(jax.shard_map(on_device, mesh=mesh(), **specs), X, X[:, 0])


def test_a_block_that_is_called_often_is_rewritten_once():
    jitted = jax.jit(lambda x, w: block(x, w) @ jnp.outer(w, w))

    def model(x, w):
        for _ in range(64):
            x = jitted(x, w)
        return x

    calls = [jax.make_jaxpr(normjax.rewrite(model))(X, W).eqns for _ in range(2)]
    assert len(calls[0]) == 64
    (body,) = {each.params["jaxpr"] for each in (*calls[0], *calls[1])}
    assert "normjax_forward" in str(body) and len(normjax.find_norms(model, X, W).found) == 64


def test_a_rewritten_body_is_forgotten_with_the_original():
    function = jax.jit(lambda x: rms(x) @ x.mT)
    body = weakref.ref(jax.make_jaxpr(function)(X).eqns[0].params["jaxpr"])
    jax.eval_shape(normjax.rewrite(function), X)
    del function
    jax.clear_caches()
    gc.collect()
    assert body() is None


@pytest.mark.parametrize("place", range(4))
def test_hints_stay(place):
    def hinted(value, at):
        if at != place:
            return value
        value = lax.with_sharding_constraint(value, jax.NamedSharding(mesh(), jax.P("i")))
        return checkpoint_name(value, "kept")

    def norm(x, w):
        x = hinted(x, 0)
        square = hinted(mean(x * x), 1)
        return hinted(hinted(x * lax.rsqrt(square + 1e-3), 2) * w, 3)

    report = normjax.find_norms(norm, X, W)
    assert len(report.skipped) == (place == 1) and len(report.found) == (place != 1)
    text = str(jax.make_jaxpr(rewrite(norm))(X, W))
    assert "sharding_constraint" in text and "kept" in text


def test_float64_inside_a_float32_program():
    def far(x):
        with jax.enable_x64():
            wide = x.astype(jnp.float64) + 1e9
            return ((wide - mean(wide)) / wide.std(-1, keepdims=True)).astype(jnp.float32)

    assert_close(*(jax.jit(each)(X) for each in (normjax.rewrite(far), far)), 1e-5)


def test_each_device_may_have_its_own_epsilon():
    def norm(x, epsilon):
        return x * lax.rsqrt(lax.pmean(mean(x * x), "i") + epsilon.reshape(()) ** 2)

    specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i")}
    assert len(check(jax.shard_map(norm, mesh=mesh(), **specs), X, W[:4]).found) == 1


OUTSIDE = {
    "vmap with a name": lambda f: jax.vmap(f(pooled), (0, None), axis_name="i"),
    "shard_map": lambda f: mapped(f(pooled), (jax.P("i"), jax.P())),
    "second derivatives": lambda f: jax.hessian(lambda x, w: f(block)(x, w).sum(), 1),
    "closed-over tracer": lambda f: jax.grad(lambda x, w: f(lambda x: block(x, w))(x).sum(), 1),
    "twice": lambda f: f(f(block)),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_works_under(name):
    ours, theirs = (OUTSIDE[name](f) for f in (normjax.rewrite, lambda function: function))
    assert_close(*jax.jit(lambda *args: (ours(*args), theirs(*args)))(X, W), 3e-5)


def test_explicit_sharding_stays():
    def groups(x, w):
        return linen.GroupNorm(2).apply({"params": {"scale": w, "bias": w}}, x), rms(x.T)

    with jax.set_mesh(mesh(AxisType.Explicit)):
        x = jax.device_put(X, jax.P("i"))
        ours, theirs = normjax.rewrite(groups)(x, W), jax.jit(groups)(x, W)
        assert len(normjax.find_norms(groups, x, W).found) == 2
    assert [*map(jax.typeof, ours)] == [*map(jax.typeof, theirs)]
    assert_close(ours, theirs, 1e-5)


def test_plain_mode_and_symbolic_shapes():
    rewritten = normjax.rewrite(block)
    assert "normjax_forward" in str(jax.make_jaxpr(rewritten)(X, W))
    with normjax.plain():
        assert "normjax_forward" not in str(jax.make_jaxpr(rewritten)(X, W))
        far = rewritten(X + 1e4, W)
    assert_close(far, rewritten(X + 1e4 - 1e4, W), 1e-5)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    assert "symbolic" in normjax.find_norms(lambda x: layer(x, 0), x).skipped[0].reason


def test_the_implementation_is_passed_on():
    program = jax.make_jaxpr(normjax.rewrite(block, implementation="xla"))(X, W)
    calls = [e for e in programs.walk(program) if e.primitive.name == "normjax_forward"]
    assert [each.params["implementation"] for each in calls] == ["xla"]
    with pytest.raises(ValueError, match="implementation must be"):
        normjax.rewrite(block, implementation="fast")
    with pytest.raises(TypeError, match="function or a model, got dict"):
        normjax.rewrite({})


def test_effects_keep_their_order():
    seen = []

    def function(x, store):
        total = x + store[...]
        jax.debug.callback(seen.append, total[0], ordered=True)
        store[...] = total
        y = rms(total) + store[...]
        jax.debug.callback(seen.append, y[0], ordered=True)
        return y

    x = X[0]
    results = []
    for each in (normjax.rewrite(function), jax.jit(function)):
        store = jax.new_ref(jnp.ones_like(x))
        y = each(x, store)
        jax.effects_barrier()
        results.append((y, store[...], seen.copy()))
        seen.clear()
    assert_close(*results, 1e-5)


@pytest.mark.parametrize("norm", [rms, normjax.rms_norm])
def test_says_that_it_goes_inside_grad(norm):
    gradient = jax.grad(lambda x: lax.scan(lambda c, _: (norm(c), None), x, length=2)[0][0])
    with pytest.warns(UserWarning, match=r"jax.grad\(normjax.rewrite\(loss\)\)") as caught:
        jax.eval_shape(normjax.rewrite(gradient), W)
    assert caught[0].filename == __file__


def test_survives_without_its_interfaces(monkeypatch):
    monkeypatch.delattr("jax.extend.source_info_util.user_context")
    equations.require.cache_clear()
    with pytest.warns(RuntimeWarning, match="user_context"):
        assert normjax.rewrite(rms) is rms


def test_a_shard_map_and_half_a_norm_within_auto_axes():
    automatic = jax.sharding.auto_axes(out_sharding=jax.P("i"))
    mapped = automatic(jax.shard_map(rms, in_specs=jax.P("i"), out_specs=jax.P("i")))

    def halved(x):
        divide = automatic(lambda x, square: x * lax.rsqrt(square + 1e-3))
        return divide(x, (x * x).mean(-1, keepdims=True))

    (x,) = normal((4, 8), dtype=np.float32)
    expected = rms(rms(x))
    with jax.set_mesh(mesh(AxisType.Explicit)):
        x = jax.device_put(x, jax.P("i"))
        actual = jax.jit(normjax.rewrite(lambda x: halved(mapped(x))))(x)
        (miss,) = normjax.find_norms(halved, x).skipped
    assert_close(actual, expected, 1e-6)
    assert "auto_axes" in miss.reason
