"""A rewritten function is called as the original is, and a rewritten model is still a model."""

import collections
import copy
import dataclasses
import functools
import pickle

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import normjax
from normjax._jax import programs
from tests.rewrite.helpers import assert_close, normal, rms

X, W = map(jnp.asarray, normal((4, 8), (8,), dtype=np.float32))


def unchanged(fn):
    return fn


def count_norms(function, *args):
    equations = programs.walk(jax.make_jaxpr(function)(*args))
    return sum(each.primitive.name == "normjax_forward" for each in equations)


def rngs():
    return nnx.Rngs(jax.random.key(0, impl="unsafe_rbg"))  # quick to compile


def test_what_is_no_array_passes_as_it_is():
    @normjax.rewrite
    def function(data, axis, *, mode="train"):
        """Its own words."""
        return {"y": rms(data["x"], axis), "mode": mode, "data": data}

    data = {"x": X, 1: "keys that cannot be sorted"}
    result = function(data, 1, mode="eval")
    assert list(result) == ["y", "mode", "data"] and result["data"] is data
    assert result["mode"] == "eval" and function.__doc__ == "Its own words."
    assert_close(result["y"], rms(X, 1), 1e-5)


def test_nothing_is_kept_between_calls():
    class Config:
        gain = 1.0

    config, closed_over = Config(), {"shift": 0.0}
    function = normjax.rewrite(lambda x, config: rms(x) * config.gain + closed_over["shift"])
    first = function(W, config)
    config.gain, closed_over["shift"] = 2.0, 3.0
    assert_close(function(W, config), 2 * first + 3, 1e-6)


@pytest.mark.parametrize("gain", [float, jnp.float32])
def test_dicts_keep_their_order(gain):
    def function(x, gains):
        return jnp.stack([rms(x) * each for each in gains.values()])

    gains = {"stem": gain(2), "head": gain(3)}
    expected = function(W, gains)
    assert_close(normjax.rewrite(functools.partial(function, gains=gains))(W), expected, 1e-6)
    for each in (gains, collections.defaultdict(float, gains)):
        assert_close(normjax.rewrite(function)(W, each), expected, 1e-6)


def test_what_a_partial_binds_is_left_as_it_is():
    def function(sizes, x, *, gain):
        return rms(x[: sizes[0]]) * gain  # a traced size would fail

    bound = functools.partial(functools.partial(function, np.array([3])), gain=1.0)
    assert_close(normjax.rewrite(bound)(W, gain=2.0), bound(W, gain=2.0), 1e-6)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Counter:
    total: jax.Array


def test_changes_to_arguments_reach_the_caller():
    def function(x, cache, log, counter):
        y = rms(x)
        cache["inner"]["y"] = y
        cache["steps"] += 1
        del cache["old"]
        log.append(y.sum())
        counter.total += y[0]

    results = []
    for each in (normjax.rewrite(function), function):
        inner = collections.OrderedDict()
        state = {"steps": jnp.int32(0), "inner": inner, "old": 1}, [], Counter(jnp.float32(1))
        normjax.find_norms(function, W, *state)
        each(W, *state)
        assert state[0]["inner"] is inner
        results.append(state)
    assert_close(*results, 1e-6)


class Model(nnx.Module):
    def __init__(self):
        streams = rngs()
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=streams), nnx.Dropout(0.5, rngs=streams)

    def __call__(self, x):
        y = self.norm(x)
        self.seen = nnx.Intermediate(y)
        return self.dropout(y)


def test_nnx_models_are_updated():
    reference = Model()
    step = nnx.jit(Model.__call__)
    expected = [step(reference, X) for _ in range(2)]
    for prepare in (
        normjax.rewrite,
        lambda model: normjax.rewrite(model.__call__),
        lambda model: normjax.rewrite(functools.partial(Model.__call__, model)),
        lambda model: lambda x: nnx.jit(normjax.rewrite(lambda a, b: b(x)))(model, model),
    ):
        model = Model()
        assert len(normjax.find_norms(model, X).found) == 1
        function = prepare(model)
        assert_close([function(X), function(X)], expected, 1e-5)
        kept = nnx.Any(nnx.BatchStat, nnx.RngCount, nnx.Intermediate)
        assert_close(nnx.state(model, kept), nnx.state(reference, kept), 1e-5)


def test_no_tracer_is_kept():
    def loss(model, log, x):
        log.append(model(x) @ x.T)
        return {"loss": log[0].sum()}

    def gradient(x):
        return jax.grad(lambda x: normjax.rewrite(loss, recompute=True)(Gain(), [], x)["loss"])(x)

    with jax.checking_leaks():
        assert jax.eval_shape(gradient, X).shape == X.shape


def test_nnx_objects_come_back_as_from_nnx_jit():
    @normjax.rewrite
    def function(model):
        y = model(X)
        model.eval()
        return model, model.norm, nnx.Param(y)

    model = Model()
    same, part, new = function(model)
    assert same is model and part is model.norm and model.norm.use_running_average
    assert new.shape == X.shape and np.isfinite(new[...]).all()


def test_an_nnx_model_as_the_carry_of_a_scan():
    def body(model, x):
        return model, model(x)

    results = []
    for prepare in (normjax.rewrite, unchanged):
        model = nnx.BatchNorm(8, rngs=rngs())
        _, ys = nnx.scan(prepare(body))(model, jnp.stack([X, 2 * X]))
        results.append((ys, nnx.state(model)))
    assert_close(*results, 1e-5)


def test_only_a_model_that_does_not_change_may_be_closed_over():
    model = nnx.LayerNorm(8, rngs=rngs())
    rewritten = normjax.rewrite(model)
    jax.jit(rewritten)(X + 1)
    model.scale[...] = W
    assert_close(jax.jit(lambda x: rewritten(x))(X), model(X), 1e-5)
    for changing in (nnx.BatchNorm(8, rngs=rngs()), Model()):
        with pytest.raises(flax.errors.TraceContextError):
            jax.eval_shape(lambda x: normjax.rewrite(changing)(x), X)  # noqa: B023
        assert not any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(changing))


def test_nnx_variables_that_hold_refs_are_updated_in_place():
    with nnx.var_defaults(ref=True):
        model = nnx.BatchNorm(8, momentum=0.5, rngs=rngs())
    ref = model.mean.get_raw_value()
    normjax.rewrite(model)(X)
    assert model.mean.get_raw_value() is ref
    assert_close(ref[...], X.mean(0) / 2, 1e-6)


def test_a_rewritten_nnx_layer_trains_in_a_larger_model():
    def loss(model):
        return (model(X) * W).sum()

    ours, theirs = (nnx.Sequential(prepare(Model())) for prepare in (normjax.rewrite, unchanged))
    assert count_norms(lambda: loss(nnx.clone(ours))) == 1
    assert_close(*(nnx.jit(nnx.grad(loss))(model) for model in (ours, theirs)), 1e-5)
    assert_close(nnx.state(ours, nnx.BatchStat), nnx.state(theirs, nnx.BatchStat), 1e-6)
    ours.eval()
    assert isinstance(ours.layers[0], Model) and ours.layers[0].norm.use_running_average


def test_inside_nnx_grad():
    def loss(model):
        return (model(X) * W).sum()

    ours, theirs = Model(), Model()
    pairs = ((normjax.rewrite(loss), ours), (loss, theirs))
    assert_close(*(nnx.jit(nnx.grad(function))(model) for function, model in pairs), 1e-5)
    assert_close(ours.norm.mean[...], theirs.norm.mean[...], 1e-6)


class Gain(nnx.Module):
    def __init__(self):
        self.gain = nnx.Param(W)

    def __call__(self, x):
        return rms(x) * self.gain


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_rewritten_model_is_rewritten(duplicate):
    model = duplicate(normjax.rewrite(normjax.rewrite(Gain)()))
    assert count_norms(model, X) == 1
    assert_close(model(X), Gain()(X), 1e-6)


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, *, train):
        return linen.Dropout(0.5, deterministic=False)(linen.BatchNorm(not train)(x))


def compact_network(prepare):
    class Network(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = prepare(Block())(x, train=True)
            x = prepare(Block)()(x, train=True)
            return prepare(lambda x: Block()(x, train=True))(x)

    return Network()


def network_with_setup(prepare):
    class Network(linen.Module):
        def setup(self):
            self.first, self.second = prepare(Block()), Block()
            self.third = Block()

        @prepare
        def rest(self, x):
            return self.second(x, train=True)

        def __call__(self, x):
            return prepare(self.third.__call__)(self.rest(self.first(x, train=True)), train=True)

    return Network()


def whole_network(prepare):
    return prepare(compact_network(unchanged))


@pytest.mark.parametrize("make", [compact_network, network_with_setup, whole_network])
def test_linen_modules_keep_their_names_keys_and_statistics(make):
    def run(model):
        key = jax.random.key(0, impl="unsafe_rbg")
        variables = model.init(key, X)
        return variables, model.apply(variables, X, rngs={"dropout": key}, mutable=True)

    ours, theirs = make(normjax.rewrite), make(unchanged)
    assert count_norms(lambda: run(ours)) == 6
    assert_close(*jax.jit(lambda: (run(ours), run(theirs)))(), 1e-5)


def test_a_linen_module_records_each_call_once():
    def recorded(prepare):
        model = prepare(linen.Sequential([linen.Dense(3), linen.LayerNorm()]))
        variables = model.init(jax.random.key(0), X)
        return model.apply(variables, X, capture_intermediates=True)

    assert_close(recorded(normjax.rewrite), recorded(unchanged), 1e-5)


@pytest.mark.parametrize("jit", [jax.jit, unchanged])
def test_under_strict_dtype_promotion(jit):
    def block(x, weight, keep):
        y = rms(x.astype(jnp.float32)) * weight.astype(jnp.float32)
        return y * keep.astype(y.dtype)

    args = jnp.asarray(X, jnp.bfloat16), jnp.asarray(X[0], jnp.float16), jnp.asarray(X > 0)
    with jax.numpy_dtype_promotion("strict"):
        assert_close(jit(normjax.rewrite(block))(*args), block(*args), 1e-5)


def test_any_pytree_that_can_be_called_keeps_its_arrays():
    def loss(model):
        return (model(X) ** 3).sum()

    model = jax.tree_util.Partial(lambda w, x: rms(x) * w, W)
    ours, theirs = (jax.grad(loss)(each) for each in (normjax.rewrite(model), model))
    assert_close(jax.tree.leaves(ours), jax.tree.leaves(theirs), 1e-5)


def test_equinox_models_train():
    eqx = pytest.importorskip("equinox")

    class Outer(eqx.Module):
        norm: eqx.nn.LayerNorm

        def encode(self, x):
            return self.norm(x)

    def loss(model):
        return (model(W) ** 3).sum()

    norm = eqx.nn.LayerNorm(8)
    expected = jax.tree.leaves(eqx.filter_grad(loss)(norm))
    rewritten = normjax.rewrite(norm)
    for model in (rewritten, eqx.nn.Sequential([rewritten]), normjax.rewrite(Outer(norm).encode)):
        assert count_norms(lambda: loss(model)) == 1  # noqa: B023
        assert_close(jax.tree.leaves(eqx.filter_grad(loss)(model)), expected, 1e-5)
    assert_close(jax.jit(rewritten)(W), rewritten(W), 1e-6)
    assert rewritten.weight is norm.weight


def test_inside_haiku_transform():
    hk = pytest.importorskip("haiku")

    def block(x):
        x = hk.BatchNorm(True, True, 0.9)(hk.Linear(8)(x), is_training=True)
        return hk.dropout(hk.next_rng_key(), 0.5, x)

    def run(prepare):
        first = prepare(block)

        @hk.transform_with_state
        def model(x):
            if prepare is normjax.rewrite:
                normjax.find_norms(hk.get_channel_index, "NHWC")
            return (block(first(first(x))) ** 3).sum()

        key = jax.random.key(0)
        params, state = model.init(key, X)
        step = jax.value_and_grad(model.apply, has_aux=True)
        doubled = jax.tree.map(lambda each: 2 * each, params)
        return params, state, step(params, state, key, X), step(doubled, state, key, X)

    assert_close(*jax.jit(lambda: (run(normjax.rewrite), run(unchanged)))(), 1e-4)


def test_keras_layers_keep_their_variables(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # it writes a settings file
    keras = pytest.importorskip("keras", "3")

    def run(prepare):
        alone, inner, given = (keras.layers.BatchNormalization() for _ in range(3))
        model = keras.Sequential([keras.Input(X.shape[1:]), prepare(inner)])
        groups = (model.trainable_variables, model.non_trainable_variables)
        values = [[each.value for each in group] for group in groups]
        results = [
            jax.jit(functools.partial(model.stateless_call, training=True))(*values, X),
            model(X, training=True),
            prepare(alone)(X, training=True),
            prepare(lambda layer, x: layer(x, training=True))(given, X),
        ]
        return results, [each.value for layer in (alone, model, given) for each in layer.variables]

    assert_close(run(normjax.rewrite), run(unchanged), 1e-5)
