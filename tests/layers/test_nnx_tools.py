import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import normjax.nnx
import normjax.optim

from .helpers import TWO_BATCHES, Net, arrays, assert_close, assert_same, sample

either_batch_norm = pytest.mark.parametrize("api", [normjax.nnx, nnx], ids=["ours", "flax"])


def batch_norm(api=normjax.nnx, **options):
    return api.BatchNorm(1, **options, rngs=nnx.Rngs(0))


def stats(layer):
    return float(layer.mean[0]), float(layer.var[0])


@either_batch_norm
def test_freeze_holds_until_unfreeze(api):
    frozen, free = batch_norm(api, momentum=0.0), batch_norm(api, momentum=0.0)
    model = nnx.Sequential(nnx.Sequential(frozen), free)
    x = TWO_BATCHES[1]
    normjax.nnx.freeze(model.layers[0])

    model.train()
    assert_close(frozen(x), x)
    frozen(x, use_running_average=False)
    nnx.jit(lambda model: model(x))(nnx.view(model, use_running_average=False))
    assert stats(frozen) == (0, 1)
    assert_close(stats(free), (11, 1))
    gradients = nnx.jit(nnx.grad(lambda layer: layer(x).sum()))(frozen)
    assert_close(nnx.to_pure_dict(gradients), {"bias": np.array([2]), "scale": np.array([22])})

    normjax.nnx.unfreeze(model)
    frozen(x)
    assert stats(frozen) == (11, 1)


@pytest.mark.parametrize(
    "tool",
    [
        normjax.nnx.freeze,
        lambda model: normjax.nnx.accumulate(model, 2),
        lambda model: normjax.nnx.recalibrate(model, TWO_BATCHES),
    ],
)
def test_tools_refuse_what_they_cannot_control(tool):
    class Mine(nnx.BatchNorm):
        pass

    model = nnx.Sequential(batch_norm(nnx), Mine(1, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match=r"'layers.1' is a Mine"):
        tool(model)
    assert type(model.layers[0]) is nnx.BatchNorm
    with pytest.raises(TypeError, match="Expected an NNX module"):
        tool({"batch_stats": {}})


@either_batch_norm
def test_recalibrate_pools_by_count_and_changes_nothing_else(api):
    model = Net(api, nnx.Rngs(0))
    graphdef, others = nnx.graphdef(model), arrays(model, nnx.Param)
    batches = [sample((8, 3)), sample((2, 3), seed=1) + 5]
    normjax.nnx.recalibrate(model, iter(batches))

    seen = np.concatenate(batches).astype(np.float64) @ np.asarray(model.dense.kernel[...])
    assert_close(arrays(model.bn, nnx.BatchStat), {"mean": seen.mean(0), "var": seen.var(0)})
    assert nnx.graphdef(model) == graphdef
    assert_same(arrays(model, nnx.Param), others)
    assert model.dropout.rngs.count[...] == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (6, 26)),
        ({"use_running_average": True}, (6, 26)),
        ({"axis_name": "devices"}, (6, 26)),
        ({"unbiased_moving_var": True}, (6, 26 * 4 / 3)),
    ],
)
def test_recalibrate_replaces_even_poisoned_statistics(options, expected):
    layer = batch_norm(**options)
    layer.mean[...] = layer.var[...] = jnp.array([np.nan])
    normjax.nnx.recalibrate(layer, TWO_BATCHES)
    assert_close(stats(layer), expected)


def test_recalibrate_with_masks_shared_frozen_and_idle_layers():
    model = nnx.Dict(shared=batch_norm(), frozen=batch_norm(), idle=batch_norm())
    model.idle.mean[...] += 3
    normjax.nnx.freeze(model.frozen)

    def forward(model, batch):
        model.frozen(batch["x"][0])
        for x in batch["x"]:
            model.shared(x, mask=batch["mask"])

    batches = [
        {"x": TWO_BATCHES, "mask": np.array([[valid], [False]])} for valid in (False, True, False)
    ]
    normjax.nnx.recalibrate(model, batches, forward=forward)
    assert [stats(model[name]) for name in ("shared", "frozen", "idle")] == [
        (5, 25),
        (0, 1),
        (3, 1),
    ]


def test_recalibrate_is_accurate_over_many_batches_far_from_zero():
    drift = np.linspace(0, 3, 3000, dtype=np.float32)[:, None, None]
    batches = sample((3000, 2, 1)) + drift + np.float32(1e4)
    layer = batch_norm()
    normjax.nnx.recalibrate(layer, batches)
    exact = batches.astype(np.float64)
    assert abs(stats(layer)[0] - exact.mean()) <= np.spacing(np.float32(1e4))
    assert stats(layer)[1] == pytest.approx(exact.var(), rel=1e-4)


def test_recalibrate_lets_go_of_each_batch(capsys):
    alive = []

    def batches():
        for x in np.tile(TWO_BATCHES, (10, 1, 1)):
            assert sum(reference() is not None for reference in alive) <= 2
            batch = jnp.asarray(x)
            alive.append(weakref.ref(batch))
            yield batch

    layer = batch_norm()
    normjax.nnx.recalibrate(layer, batches(), progress=True)
    assert_close(stats(layer), (6, 26))
    assert "Recalibrating" in capsys.readouterr().err


def test_recalibrate_leaves_out_a_bad_batch_and_says_so():
    model = nnx.Sequential(batch_norm())
    bad = np.array([[1.0], [np.inf]], np.float32)
    with pytest.warns(RuntimeWarning, match="'layers.0'"):
        normjax.nnx.recalibrate(model, [TWO_BATCHES[0], bad, TWO_BATCHES[1]])
    assert stats(model.layers[0]) == (6, 26)


@pytest.mark.parametrize(
    ("batches", "message"),
    [([], "at least one batch"), ([TWO_BATCHES[1], np.ones((2, 3))], "holds 1 features")],
)
def test_a_failed_recalibration_changes_nothing(batches, message):
    layer = batch_norm()
    graphdef = nnx.graphdef(layer)
    with pytest.raises(ValueError, match=message):
        normjax.nnx.recalibrate(layer, batches)
    assert stats(layer) == (0, 1)
    assert nnx.graphdef(layer) == graphdef


class Stacked(nnx.Module):
    """Two batch norms under scan. The second sees the input plus 100."""

    def __init__(self):
        self.layers = nnx.vmap(lambda _: batch_norm(momentum=0.0))(jnp.arange(2))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: (x + 100, layer(x)))(x, self.layers)


def test_tools_on_layers_stacked_by_scan():
    expected = {"mean": np.array([[6], [106]]), "var": np.array([[26], [26]])}
    model = Stacked()
    normjax.nnx.recalibrate(model, TWO_BATCHES)
    assert_close(arrays(model.layers, nnx.BatchStat), expected)

    model, call = Stacked(), nnx.jit(Stacked.__call__)
    normjax.nnx.accumulate(model, 2)
    for x in TWO_BATCHES:
        call(model, x)
    normjax.nnx.accumulate(model, 1)
    assert_close(arrays(model.layers, nnx.BatchStat), expected)


@either_batch_norm
def test_accumulation_keeps_step_with_multi_steps(api):
    layer = api.BatchNorm(2, momentum=0.9, rngs=nnx.Rngs(0))
    normjax.nnx.accumulate(layer, 3)
    optimizer = nnx.Optimizer(layer, optax.MultiSteps(optax.sgd(0.1), 3), wrt=nnx.Param)
    traces = []

    @nnx.jit
    def step(layer, optimizer, x, mask):
        traces.append(None)
        optimizer.update(layer, nnx.grad(lambda layer: layer(x, mask=mask).sum())(layer))

    data = sample((2, 3, 4, 2)) + np.arange(3, dtype=np.float32)[:, None, None]
    masks = (np.arange(4) < np.array([[4], [2], [3]]))[..., None]
    mean, var = np.zeros(2), np.ones(2)
    for micro_batches in data:
        bias = layer.bias[...]
        for x, mask in zip(micro_batches, masks, strict=True):
            assert_close((layer.mean[...], layer.var[...], layer.bias[...]), (mean, var, bias))
            step(layer, optimizer, x, mask)
        valid = micro_batches[masks[..., 0]].astype(np.float64)
        mean, var = 0.9 * mean + 0.1 * valid.mean(0), 0.9 * var + 0.1 * valid.var(0)
        assert_close((layer.mean[...], layer.var[...]), (mean, var))
        assert np.all(layer.bias[...] != bias)
    assert len(traces) == 1


def test_accumulation_ignores_inference_and_recovers_from_a_bad_step():
    layer = batch_norm(momentum=0.0, unbiased_moving_var=True)
    normjax.nnx.accumulate(layer, 2)
    for x in (TWO_BATCHES[0] * np.nan, TWO_BATCHES[1]):
        layer(x)
    assert stats(layer) == (0, 1)
    layer(TWO_BATCHES[0])
    layer(TWO_BATCHES[0], use_running_average=True)
    normjax.nnx.recalibrate(layer, TWO_BATCHES + 1)
    layer(TWO_BATCHES[1])
    assert_close(stats(layer), (6, 26 * 4 / 3))


def test_one_step_restores_flaxs_state():
    layer = batch_norm()
    normjax.nnx.accumulate(layer, 4)
    normjax.nnx.accumulate(layer, 1)
    assert jax.tree.structure(layer) == jax.tree.structure(batch_norm())


@pytest.mark.parametrize("steps", [0, 2.0, True, lambda step: 2])
def test_bad_steps(steps):
    with pytest.raises(ValueError, match="steps must be a positive integer"):
        normjax.nnx.accumulate(batch_norm(), steps)


def test_an_abstract_model_gets_the_pool_that_a_checkpoint_needs():
    abstract, concrete = nnx.eval_shape(batch_norm), batch_norm()
    for layer in (abstract, concrete):
        normjax.nnx.accumulate(layer, 2)
    assert jax.tree.map(jnp.shape, arrays(abstract)) == jax.tree.map(jnp.shape, arrays(concrete))


@pytest.mark.parametrize(
    "tool", [normjax.nnx.convert, normjax.nnx.freeze, normjax.optim.weight_decay_mask]
)
def test_tools_say_that_they_cannot_see_through_the_bridge(tool):
    model = nnx.Sequential(nnx.bridge.ToNNX(nn.BatchNorm(use_running_average=False)))
    with pytest.warns(UserWarning, match="ToNNX, at 'layers.0'"):
        tool(model)


def test_tools_say_when_they_have_nothing_to_do():
    bare, frozen = nnx.LayerNorm(1, rngs=nnx.Rngs(0)), batch_norm()
    for tool, more in [("freeze", ()), ("unfreeze", ()), ("accumulate", (2,))]:
        with pytest.warns(UserWarning, match=f"^{tool} found no batch norm"):
            getattr(normjax.nnx, tool)(bare, *more)
    normjax.nnx.freeze(frozen)
    for model in (bare, frozen):
        with pytest.warns(UserWarning, match="measured nothing.*no batch norm that is not frozen"):
            normjax.nnx.recalibrate(model, TWO_BATCHES)
    with pytest.warns(UserWarning, match="no valid element reached the root module"):
        normjax.nnx.recalibrate(batch_norm(), TWO_BATCHES, forward=lambda _, x: x)


def test_recalibrate_on_labelled_batches_names_the_remedy():
    x = TWO_BATCHES[0]
    for batch in [(x, np.zeros(2)), {"x": x, "y": x}]:
        with pytest.raises((TypeError, ValueError), match="pass forward=lambda"):
            normjax.nnx.recalibrate(batch_norm(), [batch])
    with pytest.warns(UserWarning, match="pass forward=lambda"):  # these would be stacked
        normjax.nnx.recalibrate(batch_norm(), [(x, x)])
