"""Readings come out of every kind of call, and work under every transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import normjax
from tests.monitor.helpers import assert_reads, assert_trees_close, normal, only, rms_norm

X, WEIGHTS = normal((4, 8)), normal((3, 8, 8), 1)
SCALE = 1 + normal(8, 2) / 4


def branch(w, x):
    return jnp.tanh(rms_norm(x, SCALE) @ w)


def unrolled(weights, x, wrap=lambda f: f):
    for w in weights:
        x = x + wrap(branch)(w, x)
    return jnp.sum(jnp.sin(x))


def scanned(weights, x, wrap=lambda f: f, **options):
    x, _ = lax.scan(lambda x, w: (x + wrap(branch)(w, x), None), x, weights, **options)
    return jnp.sum(jnp.sin(x))


@functools.cache
def expected():
    """Each block's input, output and gradient, from the rest of the model as a function."""
    found, x = [], X
    for depth, w in enumerate(WEIGHTS):
        gradient = jax.grad(unrolled, 1)(WEIGHTS[depth:], x)
        found.append({"input": x, "output": rms_norm(x, SCALE), "gradient": gradient})
        x = x + branch(w, x)
    return found, jax.value_and_grad(unrolled)(WEIGHTS, X)


def check(result, readings, order=(0, 1, 2)):
    blocks, plain = expected()
    assert_trees_close(result, plain)
    for depth, arrays in zip(order, blocks, strict=True):
        if len(readings) == 1:
            assert_reads(only(readings), depth, **arrays)
        else:
            assert_reads(list(readings.values())[depth], **arrays)


def with_vjp(f):
    sealed = jax.custom_vjp(f)
    sealed.defvjp(lambda *args: jax.vjp(f, *args), lambda pull_back, g: pull_back(g))
    return sealed


def with_jvp(f):
    sealed = jax.custom_jvp(f)
    sealed.defjvp(functools.partial(jax.jvp, f))
    return sealed


def in_cond(f):
    return lambda w, x: lax.cond(w[0, 0] < 100, f, lambda w, x: x, w, x)


def by_platform(f):
    return lambda w, x: lax.platform_dependent(w, x, tpu=lambda w, x: x, default=f)


def mesh(kind="Auto", **sizes):
    types = (getattr(jax.sharding.AxisType, kind),) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=types)


def mapped(f, **options):
    specs = {"in_specs": (jax.P(), jax.P("a")), "out_specs": jax.P("a")}
    return jax.shard_map(f, mesh=mesh(a=2, b=2), **specs, **options)


def with_shardings(f):
    sharding = jax.NamedSharding(mesh(a=4), jax.P("a"))
    return jax.jit(f, in_shardings=(None, sharding), out_shardings=sharding)


WRAPPERS = {
    "remat": functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable),
    "vmap": lambda f: jax.vmap(f, (None, 0)),
    "custom_vjp": with_vjp,
    "custom_jvp": with_jvp,
    "platform": by_platform,
    "shard_map": mapped,
    "partly manual": functools.partial(mapped, axis_names={"a"}),
    "unchecked": functools.partial(mapped, check_vma=False),
    "sharded jit": with_shardings,
    "nested": lambda f: jax.checkpoint(mapped(in_cond(jax.jit(f)))),
    "rewritten": normjax.rewrite,
    "recomputed": functools.partial(normjax.rewrite, recompute=True),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_call_within_a_scan(name):
    loss = functools.partial(scanned, wrap=WRAPPERS[name])
    check(*jax.jit(normjax.monitor_grad(loss))(WEIGHTS, X))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_unrolled_and_without_jit(wrap):
    result, readings = normjax.monitor_grad(functools.partial(unrolled, wrap=wrap))(WEIGHTS, X)
    check(result, readings)
    assert [name.partition("#")[2] for name in readings] == ["0", "1", "2"]


def test_a_reversed_scan_is_indexed_like_its_stack():
    loss = functools.partial(scanned, reverse=True, unroll=2)
    (value, gradients), readings = jax.jit(normjax.monitor_grad(loss))(WEIGHTS[::-1], X)
    check((value, gradients[::-1]), readings, order=(2, 1, 0))
    assert [row.index for row in readings.report().rows] == [(2,), (1,), (0,)]


def test_data_that_the_loss_closes_over():
    check(*normjax.monitor_grad(lambda weights: unrolled(weights, X))(WEIGHTS))


@pytest.mark.parametrize(
    ("kind", "spec"), [("Auto", jax.P("a")), ("Explicit", jax.P(None, "a"))], ids=["rows", "sets"]
)
def test_sharded_arrays(kind, spec):
    def loss(weights, x):
        def block(x, w):
            product = jnp.dot(rms_norm(x, SCALE), w, out_sharding=spec if explicit else None)
            return x + jnp.tanh(product), None

        return jnp.sum(jnp.sin(lax.scan(block, x, weights)[0]))

    explicit = kind == "Explicit"
    with jax.set_mesh(mesh(kind, a=4)):
        found = jax.jit(normjax.monitor_grad(loss))(WEIGHTS, jax.device_put(X, spec))
    check(*jax.device_get(found))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_a_scan_within_shard_map(kind):
    @functools.partial(jax.shard_map, in_specs=(jax.P(), jax.P("a")), out_specs=jax.P())
    def loss(weights, x):
        return lax.psum(scanned(weights, x), "a")

    with jax.set_mesh(mesh(kind, a=4)):
        found = jax.jit(normjax.monitor_grad(loss))(WEIGHTS, jax.device_put(X, jax.P("a")))
    check(*jax.device_get(found))


def test_inside_the_callers_shard_map_readings_are_of_all_devices():
    step = normjax.monitor_grad(lambda weights, x: lax.psum(scanned(weights, x), "a"))
    specs = {"in_specs": (jax.P(), jax.P("a")), "out_specs": jax.P()}
    check(*jax.jit(jax.shard_map(step, mesh=mesh(a=2, b=2), **specs))(WEIGHTS, X))


def test_pmap_outside_and_inside():
    _, readings = jax.pmap(normjax.monitor(rms_norm))(X)
    assert_reads(only(readings), 3, input=X, output=rms_norm(X))
    _, readings = normjax.monitor(jax.pmap(rms_norm))(X)
    assert_reads(only(readings), input=X, output=rms_norm(X))


def test_a_nan_on_one_device_shows():
    x = X.at[2, 3].set(jnp.nan)
    _, readings = jax.jit(normjax.monitor(mapped(branch)))(WEIGHTS[0], x)
    assert np.isnan(only(readings).input_max) and not readings.report().ok


def test_vmap_outside_gives_a_reading_for_each_lane():
    step = jax.jit(jax.vmap(normjax.monitor_grad(scanned), (None, 0)))
    _, readings = step(WEIGHTS, jnp.stack([X * jnp.inf, X]))
    for depth, arrays in enumerate(expected()[0]):
        assert_reads(only(readings), (1, depth), **arrays)
    assert readings.report().first.endswith("[0,0]")


def test_grad_and_remat_outside():
    monitored = jax.checkpoint(normjax.monitor(scanned))
    (value, readings), gradients = jax.value_and_grad(monitored, has_aux=True)(WEIGHTS, X)
    assert_trees_close((value, gradients), expected()[1])
    assert_reads(only(readings), 2, input=expected()[0][2]["input"])
    assert only(readings).gradient_max is None


def test_second_derivatives():
    def curvature(step):
        return jax.jit(lambda w: jax.jvp(lambda w: step(w, X), (w,), (w,))[1])(WEIGHTS)

    monitored = normjax.monitor_grad(scanned)
    assert_trees_close(curvature(lambda *a: monitored(*a)[0][1]), curvature(jax.grad(scanned)))


def test_a_whole_training_step_has_only_the_models_norms():
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.lamb(1e-3), optax.adafactor(1e-3))

    def step(weights, x):
        gradients = jax.grad(functools.partial(scanned, wrap=jax.checkpoint))(weights, x)
        gradients /= jnp.linalg.norm(gradients) + 1e-6
        gradients /= jnp.sqrt(0.9 * weights**2 + 0.1 * gradients**2 + 1e-8)
        return optimizer.update(gradients, optimizer.init(weights), weights)[0]

    _, readings = jax.jit(normjax.monitor(step))(WEIGHTS, X)
    for depth, arrays in enumerate(expected()[0]):
        assert_reads(only(readings), depth, input=arrays["input"], output=arrays["output"])


def test_a_branch_that_is_not_taken():
    def loss(x, which):
        return lax.switch(which, [rms_norm, lambda x: normjax.layer_norm(x) * jnp.nan], x)[0, 0]

    _, readings = jax.jit(normjax.monitor_grad(loss))(X, 0)
    taken, other = readings.values()
    assert_reads(taken, input=X)
    assert (taken.calls, other.calls, other.input_max, other.gradient_max) == (1, 0, 0, 0)
    assert readings.report().ok and len(readings.scalars()) == 6


def growing(x, count):
    def body(state):
        step, x = state
        with jax.named_scope("first"):
            x = x + 0 * rms_norm(x.astype(jnp.float32)).astype(x.dtype)
        with jax.named_scope("second"):
            return step + 1, 10 * x + 0 * normjax.rms_norm(10 * x)

    return lax.while_loop(lambda state: state[0] < count, body, (0, x))[1]


def test_a_while_loop_gives_its_largest_values_up_to_its_first_fault():
    monitored, x = jax.jit(normjax.monitor(growing)), jnp.ones(4, jnp.float16)
    y, readings = monitored(x, 3)
    assert (y[0], readings["first"].input_max, readings["first"].calls) == (1000, 100, 3)
    assert readings.report().ok
    _, readings = monitored(x, 9)
    assert (readings.report().first, readings["first"].calls) == ("second", 5)
    assert monitored(x, 0)[1].scalars() == {}


def test_a_while_loop_with_a_condition_for_each_lane():
    args = jnp.ones((2, 4)), jnp.array([1, 3])
    y, readings = normjax.monitor(jax.vmap(growing))(*args)
    assert y[:, 0].tolist() == [10, 1000] and readings["second"].input_max == 1000


def test_a_while_loop_that_the_gradient_does_not_pass():
    def loss(weight, x):
        return jnp.sum(weight * growing(rms_norm(x), 2))

    result, readings = normjax.monitor_grad(loss)(SCALE, X)
    assert_trees_close(result, jax.value_and_grad(loss)(SCALE, X))
    assert readings["first"].gradient_max is None and readings.report().ok


def test_a_residual_that_is_added_inside_a_custom_vjp():
    def loss(x, residual):
        y, total = with_vjp(lambda x, r: (rms_norm(x + r), x + r))(x, residual)
        return jnp.sum(jnp.sin(y) * total) + jnp.sum(x**2)

    _, readings = normjax.monitor_grad(loss)(X, X**2)
    gradient = jax.grad(lambda total: jnp.sum(jnp.sin(rms_norm(total)) * total))(X + X**2)
    assert_reads(only(readings), input=X + X**2, gradient=gradient)


def test_norms_that_cannot_be_read_are_named():
    def settle(x):
        return lax.while_loop(lambda x: rms_norm(x)[0] > 5, lambda x: x, x)

    with pytest.warns(UserWarning, match="cannot read the norms.*test_transformations.py"):
        _, readings = normjax.monitor(settle)(X[0])
    assert "Not read" in str(readings.report())


def test_effects_run_once_and_there_are_no_callbacks_of_ours():
    seen = []

    def noisy(w, x):
        jax.debug.callback(lambda: seen.append(1))
        return branch(w, x)

    jax.block_until_ready(normjax.monitor(scanned)(WEIGHTS, X, wrap=lambda _: noisy))
    jax.effects_barrier()
    assert len(seen) == 3
    assert "callback" not in str(jax.make_jaxpr(normjax.monitor_grad(scanned))(WEIGHTS, X))


def test_statistics_that_are_pooled_over_devices():
    def batch_norm(x, pool=lambda each: each):
        mean, square = pool(x.mean(0)), pool((x * x).mean(0))
        return (x - mean) * lax.rsqrt(square - mean**2 + 1e-3)

    pooled = functools.partial(batch_norm, pool=lambda each: lax.pmean(each, "a"))
    mapped = jax.shard_map(pooled, mesh=mesh(a=2), in_specs=jax.P("a"), out_specs=jax.P("a"))
    _, readings = jax.jit(normjax.monitor(mapped))(X)
    assert_reads(only(readings), input=X, output=batch_norm(X))


@pytest.mark.parametrize("whole", [True, False])
def test_within_auto_axes(whole):
    if whole:
        loss = jax.sharding.auto_axes(scanned, out_sharding=jax.P())
    else:
        automatic = jax.sharding.auto_axes(out_sharding=jax.P("a"))
        loss = functools.partial(scanned, wrap=automatic)
    with jax.set_mesh(mesh("Explicit", a=2)):
        found = jax.jit(normjax.monitor_grad(loss))(WEIGHTS, jax.device_put(X, jax.P("a")))
    check(*jax.device_get(found))


def test_an_input_that_is_summed_over_devices_by_a_reshard():
    def layer(x, w):
        terms = jnp.dot(x, w, out_sharding=jax.P(unreduced={"a"}))
        return rms_norm(jax.reshard(terms, jax.P()))

    with jax.set_mesh(mesh("Explicit", a=2)):
        x, w = jax.device_put((X, WEIGHTS[0]), (jax.P(None, "a"), jax.P("a")))
        _, readings = jax.jit(normjax.monitor(layer))(x, w)
    assert_reads(only(readings), input=X @ WEIGHTS[0])
