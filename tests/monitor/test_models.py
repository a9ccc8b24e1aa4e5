"""Names and state in each framework's models, and `monitor_grad`'s arguments."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import normjax
import normjax.linen
import normjax.nnx
from tests.monitor.helpers import assert_reads, assert_trees_close, normal, only, rms_norm

X = normal((4, 8))


class LinenBlock(nn.Module):
    library: object

    @nn.compact
    def __call__(self, x, _):
        return x + self.branch(x), None

    def branch(self, x):
        return nn.Dense(8)(self.library.RMSNorm(name="norm")(x))


class LinenModel(nn.Module):
    library: object

    @nn.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        x, _ = nn.scan(nn.remat(LinenBlock), length=3, **axes)(self.library, name="blocks")(x, None)
        x = self.library.LayerNorm(name="layer_norm", use_scale=False, use_bias=False)(x)
        return self.library.BatchNorm(use_running_average=True)(x)


@pytest.mark.parametrize("library", [nn, normjax.linen])
@pytest.mark.parametrize("wrap", [lambda f: f, normjax.rewrite])
def test_linen_names_are_paths(library, wrap):
    model = LinenModel(library)
    variables = jax.eval_shape(model.init, jax.random.key(0), X)
    _, readings = jax.eval_shape(normjax.monitor(wrap(model.apply)), variables, X)
    assert list(readings) == ["blocks.norm", "layer_norm", "BatchNorm_0"]
    assert readings["blocks.norm"].input_max.shape == (3,)


class Block(nnx.Module):
    def __init__(self, library, rngs):
        self.norm = library.RMSNorm(8, rngs=rngs)
        self.linear = nnx.Linear(8, 8, rngs=rngs)


class Model(nnx.Module):
    def __init__(self, library=nnx):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.vmap(lambda rngs: Block(library, rngs))(
            nnx.Rngs(jax.random.split(rngs(), 3))
        )
        self.head = nnx.Sequential(library.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    def __call__(self, x):
        @nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        def through(block, x):
            return x + block.linear(block.norm(x))

        return self.head(through(self.blocks, x))


def loss(model, x):
    return jnp.mean(jnp.sin(model(x)))


def values(model):
    return nnx.state(model, nnx.Not(nnx.RngKey))


NAMES = ["blocks.norm", "head.layers.0"]


@pytest.mark.parametrize("library", [nnx, normjax.nnx])
def test_an_nnx_model_is_differentiated_and_updated_as_by_nnx(library):
    model, twin = Model(library), Model(library)
    result, readings = nnx.jit(normjax.monitor_grad(loss))(model, X)
    assert_trees_close(result, nnx.jit(nnx.value_and_grad(loss))(twin, X))
    assert_trees_close(values(model), values(twin))
    assert list(readings) == NAMES
    assert_reads(readings["blocks.norm"], 0, input=X)


def test_nnx_names_however_the_model_is_passed():
    graphdef, params, rest = nnx.split(Model(), nnx.Param, ...)

    def pure(params, rest, x):
        return loss(nnx.merge(graphdef, params, rest, copy=True), x)

    def names(call):
        return list(jax.eval_shape(call)[1])

    assert names(lambda: normjax.monitor(Model())(X)) == NAMES
    assert names(lambda: normjax.monitor(loss)(Model(), X)) == NAMES
    assert names(lambda: normjax.monitor(loss)(x=X, model=Model())) == NAMES
    assert names(lambda: normjax.monitor_grad(pure)(params, rest, X)) == NAMES
    assert names(lambda: normjax.monitor_grad(loss, argnums=1)(Model(), X)) == NAMES
    assert names(lambda: normjax.monitor_grad(normjax.rewrite(loss))(Model(), X)) == NAMES


def test_an_nnx_filter_and_several_arguments():
    argnums = (nnx.DiffState(0, nnx.PathContains("scale")), 1)
    model, twin = (nnx.BatchNorm(8, rngs=nnx.Rngs(0)) for _ in range(2))
    result, _ = normjax.monitor_grad(loss, argnums)(model, X)
    assert_trees_close(result, nnx.value_and_grad(loss, argnums=argnums)(twin, X))
    assert_trees_close(values(model), values(twin))


def test_a_variable_that_two_models_share_has_its_gradient_in_the_first():
    def total(first, second):
        return loss(first, X) + loss(second, 2 * X[:2])

    shared = nnx.LayerNorm(8, rngs=nnx.Rngs(0))
    models = nnx.Sequential(shared), nnx.Sequential(jnp.tanh, shared)
    result, _ = normjax.monitor_grad(total, (0, 1))(*models)
    assert_trees_close(result, nnx.value_and_grad(total, argnums=(0, 1))(*models))


def test_a_ref_is_not_differentiated():
    with pytest.raises(TypeError, match="argument 0 is a ref"):
        normjax.monitor_grad(lambda ref: rms_norm(ref[...]).sum())(jax.new_ref(X))


def test_equinox():
    eqx = pytest.importorskip("equinox")
    layers = [eqx.nn.LayerNorm(8), eqx.nn.Lambda(jnp.tanh), eqx.nn.RMSNorm(8)]
    model = eqx.nn.Sequential(layers)

    def loss(model, x):
        return jnp.sum(jnp.sin(jax.vmap(model)(x)))

    result, readings = normjax.monitor_grad(loss)(model, X)
    assert_trees_close(result, eqx.filter_value_and_grad(loss)(model, X))
    assert list(readings) == ["layers.0", "layers.2"]
    assert_reads(readings["layers.2"], output=jax.vmap(model)(X))


def test_haiku():
    hk = pytest.importorskip("haiku")

    class Net(hk.Module):
        def __call__(self, x):
            return hk.BatchNorm(True, True, 0.9)(hk.LayerNorm(-1, True, True)(x), is_training=False)

    def forward(x):
        return Net()(x)

    params = {
        "net/layer_norm": {"scale": X[0], "offset": X[1]},
        "net/batch_norm": {"scale": X[:1], "offset": X[1:2]},
    }
    state = {f"net/batch_norm/~/{n}_ema": {"average": X[:1] ** 2} for n in ("mean", "var")}
    (y, _), readings = normjax.monitor(hk.transform_with_state(forward).apply)(
        params, state, None, X
    )
    assert list(readings) == ["net.layer_norm", "net.batch_norm"]
    assert_reads(readings["net.batch_norm"], output=y)


@pytest.mark.parametrize("name", ["BatchRenorm", "RunningNorm"])
@pytest.mark.parametrize("training", [True, False])
def test_a_stateful_layer_is_one_site(name, training):
    options = {"rngs": nnx.Rngs(0)} if name == "BatchRenorm" else {}
    model = nnx.Sequential(getattr(normjax.nnx, name)(8, **options))
    model.train() if training else model.eval()
    y, readings = nnx.jit(normjax.monitor(lambda model: model(X)))(model)
    assert_reads(only(readings), input=X, output=y)


def test_a_plain_function_is_named_by_its_line():
    _, readings = normjax.monitor(lambda p, x: rms_norm(x, p["block"]["w"]))(
        {"block": {"w": X[0]}}, X
    )
    assert list(readings) == [f"helpers.py:{rms_norm.__code__.co_firstlineno + 1}"]


def objective(weights, x, power=2, label=None):
    y = rms_norm(x * weights["gain"], weights["scale"])
    return jnp.sum(y**power * x), {"y": y, "steps": jnp.int32(1), "label": label}


@pytest.mark.parametrize("argnums", [0, -1, (1, 0), [0]])
def test_arguments_as_in_value_and_grad(argnums):
    args = {"gain": 2.0, "scale": np.asarray(X[0])}, X
    result, _ = normjax.monitor_grad(objective, argnums, has_aux=True)(*args, power=3)
    assert_trees_close(result, jax.value_and_grad(objective, argnums, True)(*args, power=3))


def test_an_array_that_is_passed_twice_is_differentiated_once():
    def product(a, b):
        return jnp.sum(rms_norm(a) * b**2)

    assert_trees_close(normjax.monitor_grad(product)(X, X)[0], jax.value_and_grad(product)(X, X))


def test_a_norm_that_the_loss_does_not_depend_on_spoils_no_gradient():
    def with_metric(x):
        return jnp.sum(x), rms_norm(jnp.sqrt(x))

    (_, gradient), readings = normjax.monitor_grad(with_metric, has_aux=True)(jnp.zeros(4))
    assert gradient.tolist() == [1] * 4 and only(readings).gradient_max == 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: normjax.monitor(X), TypeError, "fn must be a function or a model"),
        (lambda: normjax.monitor_grad(rms_norm)(X), TypeError, r"scalar, got float32\[4,8\]"),
        (lambda: normjax.monitor_grad(lambda x: (x.sum(), 1))(X), TypeError, "has_aux=True"),
        (lambda: normjax.monitor_grad(jnp.sum, has_aux=True)(X), TypeError, "must return a pair"),
        (lambda: normjax.monitor_grad(jnp.sum, 1)(X), TypeError, "has 1 positional"),
        (lambda: normjax.monitor_grad(jnp.sum, (0, 0))(X), ValueError, "each once"),
        (lambda: normjax.monitor_grad(len)({"n": 3}), TypeError, r"argument 0\['n'\] is int"),
    ],
    ids=range(7),
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("recompute", [False, True])
def test_a_rewritten_model_has_the_same_readings(recompute):
    """`rewrite` takes the residual add, and the bias of the layer before, into its norms."""

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(2):
                h = nn.LayerNorm()(nn.Dense(8, bias_init=nn.initializers.ones)(nn.RMSNorm()(x)))
                x = x + nn.Dense(8)(h)
            return jnp.sum(jnp.sin(nn.Dense(8)(nn.LayerNorm()(x))))

    def sizes(apply):
        _, readings = jax.jit(normjax.monitor_grad(apply))(variables, X)
        return readings.scalars()

    variables = jax.jit(Net().init)(jax.random.key(0), X)
    rewritten = sizes(normjax.rewrite(Net().apply, recompute=recompute))
    assert len(rewritten) == 5 * 6 and rewritten == pytest.approx(sizes(Net().apply), rel=1e-4)
