"""BatchNorm(debias=True), BatchRenorm and RunningNorm, against their formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import normjax.linen
import normjax.nnx
from normjax._layers import running
from normjax._ops.moving import BatchMoments

from .helpers import (
    KEY,
    TWO_BATCHES,
    arrays,
    as_function,
    assert_close,
    assert_same,
    sample,
    train_on,
    whiten,
)

both = pytest.mark.parametrize("api", [normjax.nnx, normjax.linen], ids=["nnx", "linen"])
LAYERS = {
    "BatchNorm": {"debias": True},
    "BatchRenorm": {"warmup_steps": 1, "debias": True},
    "RunningNorm": {"clip": 1.5},
}


def moving(variables):
    return [variables["batch_stats"][name] for name in ("mean", "var")]


@pytest.mark.parametrize(
    ("api", "momentum"),
    [(normjax.nnx, 0.0), (normjax.nnx, 0.99), (normjax.linen, 1.0)],
    ids=["nnx-0", "nnx-0.99", "linen-1"],
)
def test_debias_weighs_only_the_usable_batches(api, momentum):
    batches = 10 + sample((20, 4, 2))
    batches[[0, 7], 0, 1] = np.nan
    step, start = as_function(api, "BatchNorm", 2, debias=True, momentum=momentum)
    start["batch_stats"]["mean"] += 1e6
    _, end = train_on(step, start, batches)
    for channel in range(2):
        seen = batches[..., channel].astype(np.float64)
        seen = seen[np.isfinite(seen).all(1)]
        weights = momentum ** np.arange(len(seen))[::-1]
        expected = [np.average(each, weights=weights) for each in (seen.mean(1), seen.var(1))]
        assert_close([each[channel] for each in moving(end)], expected)
        assert end["batch_stats"]["updates"][channel] == len(seen)


@both
def test_only_counting_layers_add_to_flaxs_variables(api):
    for name in ("BatchNorm", "BatchRenorm"):
        assert set(as_function(api, name, 2)[1]["batch_stats"]) == {"mean", "var"}


@both
def test_renorm_values_gradients_and_statistics(api):
    """Channel 0 is within the limits, and the others meet each of them. All are far from 0."""
    spread, shift = np.array([2, 9, 0.05, 1, 1]), np.array([0, 0, 0, 30, -30])
    x = (1e4 + shift + spread * sample((7, 5))).astype(np.float32)
    mask = (np.arange(7) < 6)[:, None]
    x[6] = np.nan
    dy, (scale, bias) = sample((6, 5), seed=1), sample((2, 5), seed=2)
    mean, var = np.full(5, 1e4, np.float32), np.full(5, 4, np.float32)
    step, _ = as_function(api, "BatchRenorm", 5, r_max=2.0, d_max=3.0, momentum=0.75)

    def loss(params, x):
        y, new = step({"params": params, "batch_stats": {"mean": mean, "var": var}}, x, mask=mask)
        return jnp.sum(y[:6] * dy), (y[:6], moving(new))

    (d_params, dx), (y, stats) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(
        {"scale": scale, "bias": bias}, x
    )
    valid = x[:6].astype(np.float64)
    z, std, moving_std = whiten(valid, 0, 1e-5), np.sqrt(valid.var(0) + 1e-5), np.sqrt(4 + 1e-5)
    r, d = np.clip(std / moving_std, 0.5, 2), np.clip((valid.mean(0) - mean) / moving_std, -3, 3)
    assert (*r[1:3], *d[3:]) == (2, 0.5, 3, -3)
    assert_close(y, (z * r + d) * scale + bias)
    assert_close(y[:, 0], (valid[:, 0] - 1e4) / moving_std * scale[0] + bias[0])
    assert_close(d_params, {"scale": (dy * (z * r + d)).sum(0), "bias": dy.sum(0)})
    assert_close(dx[:6], scale * r / std * (dy - dy.mean(0) - z * (dy * z).mean(0)))
    assert_same(dx[6], np.zeros(5))
    assert_close(stats, [0.75 * mean + 0.25 * valid.mean(0), 0.75 * var + 0.25 * valid.var(0)])


@both
def test_renorm_warms_up_as_batch_norm(api):
    options = dict(warmup_steps=2, momentum=1.0, use_scale=False, use_bias=False)
    step, start = as_function(api, "BatchRenorm", 2, **options)
    batches = sample((3, 8, 2))
    ys, end = train_on(step, start, batches)
    assert_close(ys[:2], whiten(batches[:2], 1, 1e-5))
    assert_close([ys[2], step(end, batches[2], training=False)[0]], [batches[2]] * 2)


@both
def test_running_norm_pools_then_normalizes(api):
    step, variables = as_function(api, "RunningNorm", 2, clip=1.5)
    step, seen = jax.jit(step, static_argnames="training"), []
    data = np.float32(1e4) + sample((4, 6, 2)) * np.float32([1, 1e-2])
    for x, count in zip(data, [1, 6, 0, 3], strict=True):
        mask = (np.arange(6) < count)[:, None]
        y, variables = step(variables, np.where(mask, x, np.nan), mask=mask)
        seen.extend(x[:count].astype(np.float64))
        mean, var = moving(variables)
        np.testing.assert_allclose([mean, var], [np.mean(seen, 0), np.var(seen, 0)], rtol=1e-6)
        assert_close(y[:count], np.clip((x - mean) / np.sqrt(var + 1e-8), -1.5, 1.5)[:count])
    assert_same(step(variables, data[0], training=False)[1], variables)
    assert_same(step(variables, data[0] * np.inf)[1], variables)


def test_running_statistics_after_ten_billion_samples():
    """A million batches of 10,001 that drift, given by their moments."""
    steps, size = 10**6, 10_001
    drift = np.linspace(0, 3, steps)[:, None]
    means = (np.array([0.0, 1e4]) + drift + 0.01 * sample((steps, 2))).astype(np.float32)
    variances = (1 + drift + 0.01 * sample((steps, 2), seed=1)).astype(np.float32)

    def step(stats, batch):
        moments = BatchMoments(jnp.full(2, size, jnp.float32), jnp.zeros(2), batch[1])
        return running.pool_moments(stats, batch[0], moments), None

    start = running.RunningStats(**arrays(normjax.nnx.RunningNorm(2)))
    end, _ = jax.lax.scan(step, start, (means, variances))
    means, variances = means.astype(np.float64), variances.astype(np.float64)
    expected = [means.mean(0), variances.mean(0) + means.var(0), [steps * size] * 2]
    np.testing.assert_allclose(end[:3], expected, rtol=2**-22)


def test_running_norm_of_single_returns_and_of_bytes():
    layer = normjax.nnx.RunningNorm(1, axis=())
    for value in TWO_BATCHES.ravel():
        y = layer(value)
    assert_close([layer.mean[0], layer.var[0], layer.inverse(y)], [6, 26, 12])
    layer.eval()
    assert_close(layer(np.array([200, 6], np.uint8)), np.array([194, 0]) / 26**0.5)
    nnx.view(layer, use_running_average=False)(6.0)
    assert layer.count[0] == 5


@pytest.mark.parametrize(
    ("api", "dtype", "steps"),
    [(normjax.nnx, jnp.bfloat16, 10_000), (normjax.linen, jnp.float16, 20_000)],
    ids=["nnx", "linen"],
)
def test_running_norm_in_half_precision_is_a_carry(api, dtype, steps):
    """In float16 there are more values than the count can hold."""
    step, start = as_function(api, "RunningNorm", 2)
    batches = (sample((steps, 4, 2)) + np.linspace(3, 4, steps)[:, None, None]).astype(dtype)
    with pytest.warns(RuntimeWarning, match="too narrow for a long run"):
        _, end = train_on(step, jax.tree.map(dtype, start), batches)
    exact = batches.reshape(-1, 2).astype(np.float64)
    np.testing.assert_allclose(np.float64(moving(end)), [exact.mean(0), exact.var(0)], rtol=2**-7)


@pytest.mark.filterwarnings("ignore:The moving statistics are")
def test_a_count_of_updates_in_half_precision_is_a_carry():
    step, start = as_function(normjax.nnx, "BatchRenorm", 2, debias=True, warmup_steps=200)
    batches = sample((300, 4, 2)).astype(jnp.bfloat16)
    ys, end = train_on(step, jax.tree.map(jnp.bfloat16, start), batches)
    plain = np.abs(np.float64(ys).mean(1)).max(1) < 0.01
    assert plain[:200].all() and not plain[200:].any()
    assert (end["batch_stats"]["updates"] >= 300).all()


@both
def test_running_norm_that_does_not_center(api):
    step, start = as_function(api, "RunningNorm", 1, center=False)
    ys, end = train_on(step, start, TWO_BATCHES)
    assert_close([ys[1], *moving(end)], [TWO_BATCHES[1] / 26**0.5, np.full(1, 6), np.full(1, 26)])
    if api is normjax.linen:
        x = api.RunningNorm(center=False).apply(end, ys[1], method="inverse")
    else:
        layer = api.RunningNorm(1, center=False)
        nnx.update(layer, end["batch_stats"])
        x = layer.inverse(ys[1])
    assert_close(x, TWO_BATCHES[1])


@both
def test_debiased_renorm_has_nothing_to_correct_toward_at_first(api):
    """Channel 1 gets its first usable batch one step late."""
    step, start = as_function(api, "BatchRenorm", 2, debias=True)
    batches = np.float32([[[7, np.nan], [13, 0]], [[10, 7], [16, 13]]])
    ys, _ = train_on(step, start, batches)
    assert_close(np.array([ys[0, :, 0], *ys[1].T]), np.array([[-1, 1], [0, 2], [-1, 1]]))


@both
@pytest.mark.parametrize("name", LAYERS)
def test_devices_together_give_what_one_gives(api, name):
    x, mask = sample((8, 4)) + np.arange(8, dtype=np.float32)[:, None], sample((8, 1)) > 0
    step, start = as_function(api, name, 4, **LAYERS[name])
    named, _ = as_function(api, name, 4, **LAYERS[name], axis_name="i")

    def twice(step):
        def run(x, mask):
            y, end = step(step(start, x + 1, mask=mask)[1], x, mask=mask)
            return y, end["batch_stats"]

        return run

    def with_gradient(run):
        def loss(x, mask):
            y, stats = run(x, mask)
            return jnp.sum(y**3), (y, stats)

        return jax.jit(jax.grad(loss, has_aux=True))

    expected = with_gradient(twice(step))(x, mask)
    # Each API takes one kind of mesh: below the layers they run the same code.
    kind = AxisType.Explicit if api is normjax.nnx else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"), (kind,) * 2)):
        given = jax.device_put((x, mask), (P("i", "j"), P("i")))
        run = twice(step)
        if api is normjax.linen:
            run = jax.shard_map(twice(named), in_specs=P("i"), out_specs=(P("i"), P()))
        found = with_gradient(run)(*given)
    assert_close(found, expected, 2e-5)
    assert all(each.sharding.is_fully_replicated for each in found[1][1].values())


@pytest.mark.parametrize("name", LAYERS)
def test_forward_mode_under_vmap_and_checkpoint_agrees_with_reverse(name):
    step, start = as_function(normjax.nnx, name, 2, **LAYERS[name])
    x = sample((3, 4, 2))
    run = jax.vmap(jax.checkpoint(lambda x: step(step(start, x + 1)[1], x)[0]))
    forward, reverse = jax.jit(lambda x: (jax.jacfwd(run)(x), jax.jacrev(run)(x)))(x)
    assert_close(forward, reverse)
    assert np.any(forward[0, :, :, 0]) and not np.any(forward[0, :, :, 1])


def test_nnx_tools_know_the_layers():
    rngs = nnx.Rngs(0)
    model = nnx.Dict(
        debias=normjax.nnx.BatchNorm(1, debias=True, momentum=1.0, rngs=rngs),
        renorm=normjax.nnx.BatchRenorm(1, warmup_steps=1, rngs=rngs),
        running=normjax.nnx.RunningNorm(1),
    )
    forward = nnx.jit(lambda model, x: [layer(x) for layer in model.values()])
    normjax.nnx.accumulate(model, 2)
    for x in TWO_BATCHES:
        forward(model, x)
    assert_close([model.debias.var[0], model.running.var[0]], [26, 26])
    assert model.renorm.updates[0] == 1

    normjax.nnx.recalibrate(model, TWO_BATCHES + 1, forward=forward)
    assert [layer.mean[0] for layer in model.values()] == [7, 7, 6]
    assert model.debias.updates[0] == 3  # or the next batch would outweigh the result

    normjax.nnx.freeze(model)
    before = arrays(model)
    forward(model, TWO_BATCHES[0])
    assert_same(arrays(model), before)
    normjax.nnx.unfreeze(model)
    assert not model.running.frozen


def test_linen_tools_know_the_layers():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            normjax.linen.RunningNorm(name="running")(x)
            return normjax.linen.BatchRenorm(False, debias=True, name="renorm")(x)

    step = jax.jit(lambda variables, x: Model().apply(variables, x, mutable=True)[1])
    variables = normjax.linen.accumulate(jax.jit(Model().init)(KEY, TWO_BATCHES[0]), 2)
    for x in TWO_BATCHES:
        variables = step(variables, x)
    assert_close([stats["var"][0] for stats in variables["batch_stats"].values()], [26, 26])
    assert "pool" not in variables["batch_stats"]["running"]

    new = normjax.linen.recalibrate(Model(), variables, TWO_BATCHES + 1)
    assert_same(new["batch_stats"]["running"], variables["batch_stats"]["running"])
    assert [new["batch_stats"]["renorm"][name][0] for name in ("mean", "updates")] == [7, 3]
    frozen = normjax.linen.freeze(new)
    assert_same(step(frozen, TWO_BATCHES[0]), frozen)


@both
@pytest.mark.parametrize(
    ("name", "options", "x", "message"),
    [
        ("BatchRenorm", {"r_max": 0.5}, np.ones((3, 2)), "r_max must be at least 1, got 0.5"),
        ("BatchRenorm", {"d_max": np.nan}, np.ones((3, 2)), "d_max must be at least 0"),
        ("BatchRenorm", {"warmup_steps": 1.5}, np.ones((3, 2)), "warmup_steps must be an integer"),
        ("BatchRenorm", {}, np.ones((3, 2), np.complex64), "needs real values"),
        ("BatchNorm", {"debias": "yes"}, np.ones((3, 2)), "debias must be True or False"),
        ("RunningNorm", {"clip": (-5, 5)}, np.ones((3, 2)), "clip must be None or one positive"),
        ("RunningNorm", {"center": "no"}, np.ones((3, 2)), "center must be True or False"),
        ("RunningNorm", {}, np.ones((3, 5)), r"\(3, 5\)"),
    ],
)
def test_bad_arguments(api, name, options, x, message):
    with pytest.raises(ValueError, match=message):
        step, start = as_function(api, name, 2, **options)
        jax.eval_shape(step, start, x)
