import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy
from flax import linen as nn
from flax import serialization
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from flax.traverse_util import flatten_dict, unflatten_dict

import normjax.linen

from .helpers import KEY, TWO_BATCHES, LinenNet, assert_close, assert_same, sample


class Parallel(nn.Module):
    """Batch norms at "a", "ab" and "block/layers_0", all on the same input."""

    api: object = normjax.linen

    @nn.compact
    def __call__(self, x):
        def norm(**kwargs):
            return self.api.BatchNorm(use_running_average=False, momentum=0.0, **kwargs)

        block = nn.Sequential([norm(parent=None)], name="block")
        return norm(name="a")(x), norm(name="ab")(x), block(x)


@pytest.fixture(scope="module")
def variables():
    return jax.jit(Parallel().init)(KEY, TWO_BATCHES[0])


def train(model, variables, x):
    y, new = model.apply(variables, x, mutable=["batch_stats"])
    return y, {**variables, **new}


def means(variables):
    stats = variables["batch_stats"]
    return [float(s["mean"][0]) for s in (stats["a"], stats["ab"], stats["block"]["layers_0"])]


@pytest.mark.parametrize("model", [Parallel(), normjax.linen.convert(Parallel(nn))])
def test_freeze_by_path(model, variables):
    for spelling in ("block.layers_0", "block/layers_0", "/block/"):
        assert_same(
            normjax.linen.freeze(variables, spelling), normjax.linen.freeze(variables, "block")
        )
    step, x = jax.jit(train, static_argnums=0), TWO_BATCHES[1]
    frozen = normjax.linen.freeze(variables, "a", "block")
    for _ in range(2):
        y, frozen = step(model, frozen, x)
    assert means(frozen) == [0, 11, 0]
    assert_close(y, (x, x - 11, x))
    assert means(step(model, normjax.linen.unfreeze(frozen, "block/layers_0"), x)[1]) == [0, 11, 11]
    assert_same(normjax.linen.unfreeze(normjax.linen.freeze(variables)), variables)


def test_freeze_and_the_pool_survive_a_checkpoint(variables, tmp_path):
    state = normjax.linen.accumulate(normjax.linen.freeze(variables, "a"), 2)
    _, state = train(Parallel(), state, TWO_BATCHES[0])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", state)
    data = serialization.to_bytes(state)
    flat = safetensors.numpy.save(flatten_dict(jax.device_get(state), sep="."))
    for loaded in (
        restored,
        serialization.msgpack_restore(data),
        serialization.from_bytes(state, data),
        unflatten_dict(safetensors.numpy.load(flat), sep="."),
    ):
        assert means(train(Parallel(), loaded, TWO_BATCHES[1])[1]) == [0, 6, 6]


@pytest.mark.filterwarnings("error::UserWarning")
def test_restore_takes_the_mark_and_the_pool_from_the_checkpoint(variables):
    def holder(variables):
        stats = FrozenDict(variables["batch_stats"])
        return [TrainState(0, None, variables["params"], None, ()), {"stats": stats}]

    state = normjax.linen.accumulate(normjax.linen.freeze(variables, "a"), 2)
    _, state = train(Parallel(), state, TWO_BATCHES[0])
    restored = normjax.linen.restore(variables, serialization.to_bytes(state))
    assert means(train(Parallel(), restored, TWO_BATCHES[1])[1]) == [0, 6, 6]
    saved = serialization.to_bytes(holder(state))
    assert_same(normjax.linen.restore(holder(variables), saved), holder(state))

    with pytest.warns(UserWarning, match="drops the target's `batch_stats.a.frozen`"):
        assert_same(normjax.linen.restore(state, variables), variables)
    with pytest.raises(TypeError, match="For a file"):
        normjax.linen.restore(variables, "checkpoint.msgpack")


def test_checkpoints_with_the_mark_of_version_1_load(variables, tmp_path):
    old = jax.device_get(variables)
    old["batch_stats"]["a"]["frozen"] = None
    target = normjax.linen.freeze(variables, "a")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", old)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", target)
    for loaded in (restored, serialization.from_bytes(target, serialization.to_bytes(old))):
        assert means(train(Parallel(), loaded, TWO_BATCHES[1])[1]) == [0, 11, 11]
        assert_same(normjax.linen.freeze(loaded, "a"), target)
        assert_same(normjax.linen.unfreeze(loaded), variables)


@pytest.mark.parametrize(("tool", "argument"), [("freeze", "a"), ("accumulate", 2)])
def test_flaxs_own_layer_says_that_it_ignores_a_tool(variables, tool, argument, recwarn):
    changed = getattr(normjax.linen, tool)(variables, argument)

    def trace(model, variables):
        jax.eval_shape(lambda: train(model, variables, TWO_BATCHES[0]))

    trace(Parallel(), changed)
    trace(normjax.linen.convert(Parallel(nn)), changed)
    trace(Parallel(nn), variables)
    assert not recwarn.list
    trace(Parallel(nn), changed)
    assert f"{tool} has no effect on 'a'" in str(recwarn.list[0].message)


def test_tools_say_when_they_have_nothing_to_do(variables):
    bare = {"params": {"scale": np.ones(1)}}
    for tool, more in [("freeze", ()), ("unfreeze", ()), ("accumulate", (2,))]:
        with pytest.warns(UserWarning, match=f"^{tool} found no batch norm"):
            assert_same(getattr(normjax.linen, tool)(bare, *more), bare)
    for given in (bare, normjax.linen.freeze(variables)):
        with pytest.warns(UserWarning, match="measured nothing.*no batch norm that is not frozen"):
            assert_same(normjax.linen.recalibrate(Parallel(), given, TWO_BATCHES), given)
    with pytest.warns(UserWarning, match="no valid element reached 'a', 'ab'"):
        normjax.linen.recalibrate(Parallel(), variables, TWO_BATCHES, method=lambda _, x: x)


def test_recalibrate_on_labelled_batches_names_the_remedy(variables):
    with pytest.raises((TypeError, ValueError), match="pass method=lambda"):
        normjax.linen.recalibrate(Parallel(), variables, [(TWO_BATCHES[0], np.zeros(2))])


def test_tools_keep_the_type_of_mapping(variables):
    assert isinstance(normjax.linen.freeze(FrozenDict(variables)), FrozenDict)
    assert type(normjax.linen.freeze(variables)["batch_stats"]["a"]) is dict


def test_bad_arguments(variables):
    with pytest.raises(ValueError, match=r"below 'bloc'\. There are: a, ab, block.layers_0\."):
        normjax.linen.freeze(variables, "bloc")
    with pytest.raises(TypeError, match="A path is a string"):
        normjax.linen.freeze(variables, ["a"])
    with pytest.raises(TypeError, match="Pass the whole dict"):
        normjax.linen.freeze(variables["batch_stats"])
    with pytest.raises(ValueError, match="steps must be a positive integer"):
        normjax.linen.accumulate(variables, 0)
    with pytest.raises(ValueError, match="at least one batch"):
        normjax.linen.recalibrate(Parallel(), variables, [])


@pytest.mark.parametrize("api", [normjax.linen, nn])
def test_recalibrate_pools_by_count_and_changes_nothing_else(api):
    model, batches = LinenNet(api), [sample((8, 3)), sample((2, 3), seed=1) + 5]
    old = jax.jit(lambda: model.init(KEY, batches[0], train=False))()
    new = normjax.linen.recalibrate(model, old, iter(batches), train=False)

    seen = np.concatenate(batches).astype(np.float64) @ np.asarray(
        old["params"]["Dense_0"]["kernel"]
    )
    assert_close(new["batch_stats"], {"BatchNorm_0": {"mean": seen.mean(0), "var": seen.var(0)}})
    assert_same(new["params"], old["params"])
    assert_same(old["batch_stats"]["BatchNorm_0"]["mean"], np.zeros(4))


def test_recalibrate_spares_frozen_layers_and_reports_bad_batches(variables):
    frozen = normjax.linen.freeze(variables, "ab")
    batches = [(x, 0) for x in (*TWO_BATCHES, TWO_BATCHES[0] * np.nan)]
    with pytest.warns(RuntimeWarning, match=r"in 'a', 'block.layers_0'\."):
        new = normjax.linen.recalibrate(
            Parallel(), frozen, batches, method=lambda model, batch: model(batch[0])
        )
    assert means(new) == [6, 0, 6]
    assert jax.tree.structure(new) == jax.tree.structure(frozen)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + 100, normjax.linen.BatchNorm(False, momentum=0.0, name="bn")(x)


def test_tools_on_layers_stacked_by_scan():
    axes = {"params": 0, "batch_stats": 0}
    model = nn.scan(nn.remat(Step), variable_axes=axes, split_rngs={"params": True}, length=2)()
    variables = jax.jit(model.init)(KEY, TWO_BATCHES[0], None)
    expected = {"bn": {"mean": np.array([[6], [106]]), "var": np.array([[26], [26]])}}
    new = normjax.linen.recalibrate(model, variables, TWO_BATCHES, method=lambda m, x: m(x, None))
    assert_close(new["batch_stats"], expected)

    step = jax.jit(lambda variables, x: model.apply(variables, x, None, mutable=True)[1])
    state = normjax.linen.accumulate(variables, 2)
    for x in TWO_BATCHES:
        state = step(state, x)
    assert_close(normjax.linen.accumulate(state, 1)["batch_stats"], expected)

    frozen = normjax.linen.freeze(variables)
    assert_same(step(frozen, TWO_BATCHES[1]), frozen)


def test_accumulation_keeps_step_with_multi_steps_inside_scan():
    model = normjax.linen.BatchNorm(False, momentum=0.5)
    variables = normjax.linen.accumulate(model.init(KEY, TWO_BATCHES[0]), 2)
    tx = optax.MultiSteps(optax.sgd(1.0), 2)

    def step(carry, x):
        params, stats, opt_state = carry

        def loss(params):
            y, new = train(model, {"params": params, "batch_stats": stats}, x)
            return y.mean(), new["batch_stats"]

        gradients, stats = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = tx.update(gradients, opt_state)
        params = optax.apply_updates(params, updates)
        return (params, stats, opt_state), (params["bias"][0], stats["mean"][0], stats["var"][0])

    start = (variables["params"], variables["batch_stats"], tx.init(variables["params"]))
    _, history = jax.lax.scan(step, start, np.tile(TWO_BATCHES, (2, 1, 1)))
    assert_close(
        np.array(history), np.array([[0, -1, -1, -2], [0, 3, 3, 4.5], [1, 13.5, 13.5, 19.75]])
    )
