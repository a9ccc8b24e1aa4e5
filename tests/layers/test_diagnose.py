import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P

import normjax.linen
import normjax.nnx

from .helpers import KEY, arrays, assert_close, assert_same, sample, whiten

MIX = sample((6, 6), seed=9) / 2


def data(seed, size=16, examples=256):
    return sample((examples // size, size, 6), seed=seed) * np.float32([0.6, 0.8, 1, 1, 2, 3])


def hidden(x):
    return jnp.maximum(x, 0) @ MIX + 1


class Model(nnx.Module):
    """Called in the order z, a. Nothing is trained, so the right statistics are known."""

    def __init__(self, weight_of_start=(0, 0), seed=0):
        self.z, self.a = (nnx.BatchNorm(6, rngs=nnx.Rngs(0)) for _ in range(2))
        x = data(seed, examples=2048).reshape(-1, 6)
        inputs = (x, np.maximum(whiten(x, 0), 0) @ MIX + 1)
        for layer, seen, weight in zip((self.z, self.a), inputs, weight_of_start, strict=True):
            layer.mean.set_value(np.float32((1 - weight) * seen.mean(0)))
            layer.var.set_value(np.float32((1 - weight) * seen.var(0) + weight))

    def __call__(self, x):
        return self.a(hidden(self.z(x)))


def problems(model, batches, **options):
    return normjax.nnx.diagnose(model, batches, show=False, **options).problems


@pytest.mark.parametrize(("size", "examples"), [(4, 4), (4, 64), (16, 256)])
def test_no_alarm_for_a_healthy_model(size, examples):
    model = Model()
    assert not any(problems(model, data(seed, size, examples)) for seed in range(1, 9))


def test_each_layer_is_blamed_for_its_own_fault_alone():
    batches = data(1)
    assert problems(Model((0.89, 0)), batches) == {"z": "lagging"}
    assert problems(Model((0, 1)), batches) == {"a": "never-updated"}
    assert [*problems(Model((1, 0.89)), batches).items()] == [
        ("z", "never-updated"),
        ("a", "lagging"),
    ]
    for moved in (batches + 3, batches * 3, batches / 3):
        assert problems(Model(), moved) == {"z": "shifted"}
    for value in (np.nan, -1):
        model = Model()
        model.z.var.get_value()[2] = value
        assert problems(model, batches) == {"z": "not-finite"}
    batches[3, 0, 0] = np.inf
    assert problems(Model(), batches) == {"z": "not-finite"}


@pytest.mark.parametrize(("mean", "steps"), [(10, 3), (0, 20)])
def test_lag_in_channels_that_are_all_alike(mean, steps):
    layer = normjax.nnx.BatchNorm(6, rngs=nnx.Rngs(0))
    for x in mean + 2 * sample((steps, 16, 6)) - 1:
        layer(x)
    assert problems(layer, mean + 2 * sample((64, 16, 6), seed=1) - 1) == {"": "lagging"}


def test_sharing_is_a_fault_only_between_unlike_inputs():
    def forward(model, batch):
        return model.z(batch[0]), model.z(batch[1])

    model = Model()
    assert not problems(model, zip(data(1), data(2), strict=True), forward=forward)
    unlike = list(zip(data(1), data(2) + 3, strict=True))
    assert problems(model, unlike, forward=forward) == {"z": "shared"}
    both = np.concatenate(unlike, 0).reshape(-1, 6)  # as after recalibration
    nnx.update(model.z, {"mean": both.mean(0), "var": both.var(0)})
    assert problems(model, unlike, forward=forward) == {"z": "shared"}


def test_the_report_and_the_untouched_model(capsys):
    model, batches = Model((0.89, 0.89)), data(1)
    before, graphdef = arrays(model), nnx.graphdef(model)
    report = normjax.nnx.diagnose(model, iter(batches))
    assert_same(arrays(model), before)
    assert nnx.graphdef(model) == graphdef and not report.ok

    x, first = batches.reshape(-1, 6).astype(np.float64), report.layers[0]
    assert_close([first.mean, first.var], [x.mean(0), x.var(0)])
    text = capsys.readouterr().out
    assert f"z      BatchNorm  {first.distance:.2f}      lagging" in text
    assert "First at fault: z\nlagging, in z (and 1 more)" in text and "Recalibrate" in text
    assert "too few" not in text and "cannot see" not in text
    assert "too few" in str(normjax.nnx.diagnose(Model(), data(1, 4, 4), show=False))

    pytest.importorskip("matplotlib").use("agg")
    bars, means, _ = report.plot().axes
    assert [bar.get_width() for bar in bars.patches] == [each.distance for each in report.layers]
    assert_close(means.collections[0].get_offsets().data, np.c_[first.mean, first.moving_mean])


def test_frozen_and_running_norms():
    model = Model()
    normjax.nnx.freeze(model.z)
    model.a = normjax.nnx.RunningNorm(6)
    report = normjax.nnx.diagnose(model, data(1) + 3, show=False)
    assert report.problems == {"a": "never-updated"}
    assert report.layers[0].distance > 1 and "(frozen)" in str(report)


def test_dead_channels_epsilon_and_lost_digits_for_every_kind():
    rngs = nnx.Rngs(0)
    model = nnx.Dict(
        layer=nnx.LayerNorm(4, rngs=rngs),
        rms=normjax.nnx.RMSNorm(4, rngs=rngs),
        group=nnx.GroupNorm(4, 2, rngs=rngs),
        instance=nnx.InstanceNorm(4, rngs=rngs),
        plain=normjax.nnx.MeanStdNorm(),
    )
    x = sample((2, 5, 4))
    far, faint = x + np.float32(1e3), x * np.float32([[[1]], [[1e-5]]])
    dead = np.where(np.arange(4) == 3, 7, x)
    padded = np.concatenate([dead, np.full((2, 1, 4), np.nan, np.float32)], 1)

    def forward(model, _):
        model.layer(far)
        model.rms.add_norm(faint / 2, faint / 2)
        model.group(far)
        model.instance(padded, mask=np.isfinite(padded))
        model.plain(faint)

    def digits(x, axes):
        x = x.astype(np.float64)
        return np.log10(1 + x.mean(axes) ** 2 / (x.var(axes) + 1e-6)).max()

    report = normjax.nnx.diagnose(model, [0], forward=forward, show=False)
    assert report.ok
    assert [(each.path, each.dead_channels, each.epsilon_dominates) for each in report.layers] == [
        ("layer", 0, 0),
        ("rms", 0, 0.5),
        ("group", 0, 0),
        ("instance", 1, 0.25),
        ("plain", 0, 0.5),
    ]
    expected = [digits(far, 2), 0, digits(far.reshape(2, 5, 2, 2), (1, 3)), digits(dead, 1)]
    assert_close([each.digits_lost for each in report.layers[:4]], expected)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.BatchNorm(True, name="a")(2 * nn.BatchNorm(True, name="z")(x)), None


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x):
        axes = {"params": 0, "batch_stats": 0}
        stack = nn.scan(nn.remat(Block), variable_axes=axes, split_rngs={"params": True}, length=2)
        x, _ = stack(name="stack")(x, None)
        x, _ = nn.jit(Block)(name="second")(x)
        return nn.jit(Block)(name="first")(x)


def test_linen_tells_apart_the_layers_under_scan_remat_and_jit():
    model, batches = Deep(), data(1)
    variables = jax.tree.map(
        lambda like: np.ones(like.shape, like.dtype), jax.eval_shape(model.init, KEY, batches[0])
    )
    variables["params"] = jax.tree.map_with_path(
        lambda path, ones: ones * (path[-1].key == "scale"), variables["params"]
    )
    variables = jax.tree.map(np.array, normjax.linen.recalibrate(model, variables, data(0)))
    variables["batch_stats"]["stack"]["a"]["mean"][1] += 5
    variables["batch_stats"]["first"]["z"]["var"][0] = np.inf
    report = normjax.linen.diagnose(model, variables, batches, show=False)
    assert [layer.name for layer in report.layers] == [
        *("stack.z[0]", "stack.a[0]", "stack.z[1]", "stack.a[1]"),
        *("second.z", "second.a", "first.z", "first.a"),
    ]
    assert report.problems == {"stack.a": "shifted", "first.z": "not-finite"}
    assert [layer.name for layer in report.layers if layer.cause] == ["stack.a[1]", "first.z"]


def test_sharded_batches():
    with jax.set_mesh(jax.make_mesh((4,), ("i",))):
        batches = [jax.device_put(x + 3, P("i")) for x in data(1)]
        report = normjax.nnx.diagnose(Model(), batches, show=False)
    assert report.problems == {"z": "shifted"}
    assert [layer.path for layer in report.layers] == ["z", "a"]


def test_bad_arguments():
    with pytest.raises(ValueError, match="diagnose needs at least one batch"):
        problems(Model(), [])
    with pytest.raises((TypeError, ValueError), match="pass forward=lambda"):
        problems(Model(), [(data(0)[0], np.zeros(16))])
    with pytest.raises(TypeError, match="Expected an NNX module"):
        problems(Deep(), data(0))
    with pytest.raises(TypeError, match="score must be a function"):
        problems(Model(), data(0), score=0.9)
    with pytest.raises(TypeError, match="score must return one number"):
        problems(Model(), data(0), score=lambda model: np.ones(3))


def diagnosed(model, batches, **options):
    """The report, and its text on one line."""
    report = normjax.nnx.diagnose(model, batches, show=False, **options)
    return report, " ".join(str(report).split())


def at_fault(report):
    return {layer.name: layer.cause for layer in report.layers if layer.cause}


def test_meeting_no_norm_is_no_all_clear():
    with pytest.warns(UserWarning, match="met no norm layer"):
        report, text = diagnosed(nnx.Sequential(nnx.relu), data(0))
    assert not report.ok and text == "No norm was met, so nothing was checked."


class Norms(nnx.Module):
    def __init__(self, rngs):
        self.layer, self.rms = nnx.LayerNorm(6, rngs=rngs), normjax.nnx.RMSNorm(6, rngs=rngs)
        self.bare = nnx.LayerNorm(6, use_scale=False, use_bias=False, rngs=rngs)
        self.running = normjax.nnx.RunningNorm(6)

    def __call__(self, x):
        return self.running(self.rms(self.bare(self.layer(x)))) + 1


@pytest.mark.parametrize("axis", [0, 1])
def test_a_row_for_each_layer_of_a_stack(axis):
    stack = nnx.vmap(lambda key: Norms(nnx.Rngs(key)), out_axes=axis)(jax.random.split(KEY, 3))
    stack.running.mean[...] += 0.1
    third = (2, 4) if axis == 0 else (4, 2)
    stack.running.var[...] = stack.running.var[...].at[third].set(-1)

    def forward(stack, x):
        scan = nnx.scan(lambda x, each: each(x), in_axes=(nnx.Carry, axis), out_axes=nnx.Carry)
        scan(x, stack)  # whose result nothing uses

    report, text = diagnosed(stack, data(1), forward=forward)
    assert "returned no array" in text
    names = [f"{name}[{i}]" for i in range(3) for name in ("layer", "bare", "rms", "running")]
    assert [layer.name for layer in report.layers] == names
    assert at_fault(report) == {"running[2]": "not-finite"}
    assert_close(report.layers[0].mean, data(1).reshape(-1, 6).astype(np.float64).mean(0))


def test_layers_in_a_scan_under_grad_and_in_a_wrapper():
    def forces(model, x):
        def energy(x):
            return jnp.sin(jax.lax.scan(lambda x, _: (model(x), None), x, length=1)[0]).sum()

        return jax.grad(energy)(x)

    block = nnx.Sequential(nnx.Linear(6, 6, rngs=nnx.Rngs(0)), nnx.BatchNorm(6, rngs=nnx.Rngs(0)))
    model = normjax.nnx.WeightNorm(block, rngs=nnx.Rngs(0))
    report, _ = diagnosed(model, data(1), forward=forces)
    assert [(row.name, row.cause) for row in report.layers] == [
        ("layer_instance.layers.1", "never-updated")
    ]


def test_one_row_for_a_layer_that_runs_at_every_time_step():
    def forward(model, x):
        return jax.lax.scan(lambda x, _: (model(x), None), x, length=5)[0]

    report, _ = diagnosed(Norms(nnx.Rngs(0)), data(1), forward=forward)
    assert [layer.name for layer in report.layers] == ["layer", "bare", "rms", "running"]


def test_an_ensemble_under_vmap_and_a_branch_that_is_not_taken():
    graphdef, state = nnx.split(Model())
    ensemble = nnx.merge(graphdef, jax.tree.map(lambda a: np.stack([a, a]), state))
    ensemble.z.mean.get_value()[1] += 9

    def forward(ensemble, x):
        y = nnx.vmap(lambda model: model.z(x))(ensemble)
        return nnx.cond(y.ndim < 0, nnx.vmap(lambda model: model.a(x)), lambda _: y, ensemble)

    report, text = diagnosed(ensemble, data(1), forward=forward)
    assert [(each.name, each.cause) for each in report.layers] == [
        ("z[0]", None),
        ("z[1]", "shifted"),
    ]
    assert "did not reach them: `a`" in text
    ensemble.z.bias.get_value()[0] = np.inf  # the monitor's reading cannot tell in which member
    report, _ = diagnosed(ensemble, data(1), forward=forward)
    assert at_fault(report) == {"z[1]": "shifted", "z": "not-finite"}


class ByHand(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(6, jnp.float16))

    def __call__(self, x):
        return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * self.scale[...]


class Half(nnx.Module):
    """Each gain multiplies the input of a norm, or the output."""

    def __init__(self):
        options = {"dtype": jnp.float16, "rngs": nnx.Rngs(0)}
        self.layer, self.batch = nnx.LayerNorm(6, **options), nnx.BatchNorm(6, **options)
        self.batch.mean[...] += 0.01
        self.by_hand, self.gains = ByHand(), nnx.Param(jnp.ones(3, jnp.float16))

    def __call__(self, x):
        x = self.batch(self.layer(x * self.gains[0]))
        return self.by_hand(x * self.gains[1]) * self.gains[2]


@pytest.mark.parametrize(
    ("changes", "where", "evidence"),
    [
        ({"gains": [6e4, 1, 1]}, "layer", "its input holds NaN or inf"),
        ({"layer": {"scale": [6e4] * 6}}, "layer", "its float16 output holds inf"),
        ({"batch": {"scale": [6e4] * 6}}, "batch", "its float16 output holds inf"),
        ({"gains": [1, 300, 1]}, "by_hand", "its squares overflow float16"),
        ({"gains": [1, 1, 6e4]}, "(output)", "it holds -inf and inf"),
    ],
)
def test_only_the_first_overflow_is_blamed(changes, where, evidence):
    model, batches = Half(), sample((8, 16, 6), np.float16)
    report, _ = diagnosed(model, batches)
    assert report.ok and [each.name for each in report.layers] == ["layer", "batch", "by_hand"]
    nnx.update(model, jax.tree.map(np.float16, changes, is_leaf=lambda x: isinstance(x, list)))
    report, text = diagnosed(model, batches)
    assert report.problems == {where: "not-finite"} and not report.ok
    assert evidence in text and "Recalibrate" not in text


def test_faults_of_a_variance_that_is_taken_carelessly():
    def one_pass(_, x):
        variance = jnp.mean(x * x, -1, keepdims=True) - x.mean(-1, keepdims=True) ** 2
        return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(jnp.maximum(variance, 0) + 1e-5)

    report, _ = diagnosed(nnx.Module(), data(1) + 1e4, forward=one_pass)
    assert list(report.problems.values()) == ["lost-digits"]
    layer = nn.RMSNorm(use_scale=False, force_float32_reductions=False)
    for top, ok in ((255, True), (256, False)):
        x = np.full((1, 2, 4), top, np.float16)
        assert normjax.linen.diagnose(layer, {}, x, show=False).ok is ok


def test_batches_that_are_no_fair_samples_raise_no_alarm():
    x = data(1).reshape(-1, 6)
    one_by_one = x[:64, None]
    report, text = diagnosed(Model(), one_by_one)
    assert report.ok and "too small or too unlike" in text
    assert problems(Model((0, 0.89)), one_by_one) == {"a": "lagging"}
    # What follows a fault cannot be judged from them.
    report, _ = diagnosed(Model((0.89, 0)), one_by_one)
    assert report.problems == {"z": "lagging"} and report.layers[1].distance is None
    # Sorting each channel keeps what the first layer stores, but no batch is like another.
    report, text = diagnosed(Model(), np.sort(x, 0).reshape(-1, 16, 6))
    assert report.layers[0].cause is None and "too small or too unlike" in text
    assert "too small or too unlike" not in diagnosed(Model(), data(1, 4))[1]


def test_training_mode_is_named_and_an_all_clear_has_its_limits():
    model = Model()
    model.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    report, text = diagnosed(model, data(1))
    assert report.training == ("z", "a", "dropout") and "The model is in training mode" in text
    model.eval()
    report, text = diagnosed(model, data(1))
    assert report.ok and not report.training and "training mode" not in text
    assert "No layer is at fault. diagnose cannot see" in text and "of one class" in text

    for training in (True, False):
        module = nn.BatchNorm(not training)
        variables = module.init(KEY, data(1)[0])
        report = normjax.linen.diagnose(module, variables, data(1), show=False)
        assert bool(report.training) is training


@pytest.mark.parametrize("offset", [0, 4])
@pytest.mark.parametrize("spreads", [[3] * 6, [0.2] * 6, [1.5, 2, 3, 4, 6, 9]])
def test_no_lag_is_seen_in_what_is_not_a_variance(offset, spreads):
    spreads = np.float32(spreads)
    layer, batches = nnx.BatchNorm(6, rngs=nnx.Rngs(0)), (sample((16, 16, 6)) - 0.5) / 2
    layer.mean[...] = offset * spreads
    for stored, name in ((spreads, "their standard dev"), (1 / spreads, "their reciprocal")):
        layer.var[...] = stored
        report, text = diagnosed(layer, (batches + offset) * spreads)
        assert report.problems == {"": "shifted"} and name in text


def test_no_lag_is_seen_where_the_means_or_debias_rule_it_out():
    model = Model((0.89, 0))
    model.z.mean.set_value(Model().z.mean[...] + 20)
    assert problems(model, data(1) + 20) == {"z": "shifted"}
    model = normjax.nnx.convert(Model((0.89, 0)))
    model.z.debias, model.z.updates = True, nnx.data(nnx.BatchStat(jnp.ones(6)))
    assert problems(model, data(1)) == {"z": "shifted"}


def test_advice_is_tried_before_it_is_given():
    batches, x = data(1), data(2).reshape(-1, 6)

    def likeness_to(teacher):
        teacher = nnx.view(teacher, use_running_average=True)
        return lambda model: -jnp.mean((model(x) - teacher(x)) ** 2)

    model = Model((0.89, 0))
    before = arrays(model)
    report, text = diagnosed(model, batches)
    assert report.score is report.score_recalibrated is report.recalibration_helps is None
    assert "untested" in text and "does harm" in text

    report, text = diagnosed(model, iter(batches), score=likeness_to(Model()))
    mended = nnx.clone(model)
    normjax.nnx.recalibrate(mended, batches)
    scores = [likeness_to(Model())(nnx.view(m, use_running_average=True)) for m in (model, mended)]
    assert_close([report.score, report.score_recalibrated], scores)
    assert report.recalibration_helps and "Recalibrate: on a copy" in text
    assert "untested" not in text

    # As after fine-tuning with frozen statistics, the stored ones are those that the task needs.
    report, text = diagnosed(model, batches, score=likeness_to(model))
    assert report.score == 0 and report.recalibration_helps is False
    assert "Do not recalibrate" in text and "Recalibrate" not in text
    assert_same(arrays(model), before)


def test_linen_scores_variables():
    module = nn.BatchNorm(True)
    variables = module.init(KEY, data(1)[0])
    report = normjax.linen.diagnose(
        module, variables, iter(data(1)), show=False, score=lambda v: v["batch_stats"]["var"][5]
    )
    assert_close([report.score, report.score_recalibrated], [1, data(1)[..., 5].var()])


def test_linen_stacks_of_layer_norms():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.RMSNorm(use_scale=False, name="bare")(nn.LayerNorm(name="norm")(x)), None

    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    model = nn.scan(Layer, **axes, length=3)()
    params = {"norm": {"scale": np.ones((3, 6), np.float32), "bias": np.zeros((3, 6), np.float32)}}
    params["norm"]["bias"][1, 0] = np.nan
    report = normjax.linen.diagnose(
        model, {"params": params}, data(1), show=False, method=lambda model, x: model(x, None)
    )
    assert len(report.layers) == 6 and at_fault(report) == {"norm[1]": "not-finite"}


def test_devices_that_share_a_batch_norm_make_one_call():
    model = Model()
    model.set_attributes(axis_name="i")
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    forward = nnx.shard_map(Model.__call__, mesh=mesh, in_specs=(P(), P("i")), out_specs=P("i"))
    sharded, plain = (
        diagnosed(model, data(1, 4) + 3, **options)[0] for options in ({"forward": forward}, {})
    )
    assert sharded.problems == plain.problems == {"z": "shifted"}
    assert_close(*([(row.distance, row.limit) for row in r.layers] for r in (sharded, plain)))


def fitted_to(x):
    layer = nnx.BatchNorm(6, use_running_average=True, rngs=nnx.Rngs(0))
    layer.mean[...], layer.var[...] = x.mean((0, 1)), x.var((0, 1))
    return layer


def test_inputs_that_moved_further_from_zero_are_not_called_lagging():
    x = 3 * sample((8, 32, 6)) + 2
    assert normjax.nnx.diagnose(fitted_to(x), x + 5, show=False).problems == {"": "shifted"}


def test_the_trial_reads_every_batch_of_a_loader_that_reuses_its_buffer():
    x = np.asarray(data(0))

    def loader():
        buffer = np.empty_like(x[0])
        for batch in x:
            buffer[...] = batch
            yield buffer

    report = normjax.nnx.diagnose(fitted_to(x), loader(), score=lambda layer: layer.var[0])
    np.testing.assert_allclose(report.score_recalibrated, x[..., 0].var(), rtol=1e-5)
