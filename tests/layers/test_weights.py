"""WeightNorm and SpectralNorm, against PyTorch, Flax's Linen layers and float64."""

import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx, serialization
from jax.sharding import PartitionSpec as P

import normjax.linen
import normjax.nnx
import normjax.optim
from normjax.linen._weights import CONVERGING
from normjax.nnx._weights import converge_spectra

from .helpers import KEY, arrays, assert_close, assert_same, sample

wrappers = pytest.mark.parametrize("name", ["WeightNorm", "SpectralNorm"])
X = sample((5, 4))


def mixed(key, shape, dtype=np.float32):
    """An initializer of both signs that compiles nothing."""
    return jnp.asarray(sample(shape, dtype, seed=3) / 2)


def wrapped(name, api=normjax.nnx, layer=None, **options):
    layer = nnx.Linear(4, 3, rngs=nnx.Rngs(0)) if layer is None else layer
    return getattr(api, name)(layer, **options, rngs=nnx.Rngs(1))


call = nnx.jit(lambda layer, x: layer(x))


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("WeightNorm", "Linear", {"scale_init": mixed}),
        ("WeightNorm", "Conv", {"scale_init": mixed}),
        ("SpectralNorm", "Linear", {"n_steps": 1}),
        ("SpectralNorm", "Conv", {"n_steps": 200}),
    ],
)
def test_optimizer_steps_match_pytorch(name, kind, options):
    torch = pytest.importorskip("torch")
    parametrize = torch.nn.utils.parametrizations

    def tensor(array):
        return torch.tensor(np.asarray(array, np.float64))

    if kind == "Linear":
        inner, theirs, x = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), torch.nn.Linear(4, 3), X
    else:
        inner, theirs = (
            nnx.Conv(4, 3, 2, padding=0, kernel_init=mixed, rngs=nnx.Rngs(0)),
            torch.nn.Conv1d(4, 3, 2),
        )
        x = sample((2, 5, 4))
    ours = wrapped(name, layer=inner, **options)
    theirs.weight.data, theirs.bias.data = tensor(inner.kernel[...].T), tensor(inner.bias[...])
    if name == "WeightNorm":
        scale, weight = parametrize.weight_norm(theirs).parametrizations.weight.parameters()
        scale.data = tensor(ours.scales["kernel",][...]).reshape(scale.shape)
    else:
        # PyTorch keeps the other singular vector between steps, so it follows our iteration
        # step for step on the transposed matrix, and otherwise once both have converged.
        steps, dim = options["n_steps"], int(kind == "Linear")
        parametrize.spectral_norm(theirs, n_power_iterations=steps, dim=dim)
        weight = theirs.parametrizations.weight.original
        if kind == "Linear":
            theirs.parametrizations.weight[0]._v = tensor(ours.batch_stats["kernel", "u"][0])

    @nnx.jit
    def step(layer, optimizer):
        gradients, y = nnx.grad(lambda f: (jnp.sin(y := f(x)).mean(), y), has_aux=True)(layer)
        optimizer.update(layer, gradients)
        return y, gradients["layer_instance"]["kernel"][...]

    optimizer = nnx.Optimizer(ours, optax.sgd(0.5), wrt=nnx.Param)
    their_optimizer = torch.optim.SGD(theirs.parameters(), 0.5)
    for _ in range(4):
        their_optimizer.zero_grad()
        y = theirs(tensor(x).movedim(-1, 1)).movedim(1, -1)
        y.sin().mean().backward()
        their_optimizer.step()
        assert_close(step(ours, optimizer), (y.detach().numpy(), weight.grad.numpy().T))
    assert_close(inner.kernel[...], weight.detach().numpy().T)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64, jnp.float16])
@wrappers
def test_formula_on_weights_whose_squares_overflow_half_precision(name, dtype):
    layer = nnx.Linear(4, 3, use_bias=False, kernel_init=mixed, param_dtype=dtype, rngs=nnx.Rngs(0))
    layer.kernel[...] = kernel = 300 * sample((4, 3), dtype)
    wrapper = wrapped(name, layer=layer, **({"n_steps": 100} if name == "SpectralNorm" else {}))
    exact = kernel.astype(np.complex128)
    length = np.linalg.norm(exact, axis=0) if name == "WeightNorm" else np.linalg.norm(exact, 2)
    tolerance = max(1e-5, jnp.finfo(dtype).eps)
    assert_close(call(wrapper, np.eye(4, dtype=dtype)), exact / length, tolerance)
    assert_same(layer.kernel[...], kernel)


def test_spectral_norm_follows_its_mode_and_survives_a_zero_weight():
    layer = wrapped("SpectralNorm")
    start, kernel = arrays(layer, nnx.BatchStat), layer.layer_instance.kernel[...]
    layer(X, update_stats=False)
    nnx.view(layer, use_running_average=True)(X)
    layer.layer_instance.kernel[...] = 0 * kernel
    assert_same(layer(X), np.zeros((5, 3)))
    assert_same(arrays(layer, nnx.BatchStat), start)
    layer.layer_instance.kernel[...] = 1e-7 * kernel
    for _ in range(40):
        y = call(layer, np.eye(4))
    assert_close(np.linalg.norm(y, 2), 1)


@wrappers
def test_the_wrapped_layer_keeps_its_own_state_and_arguments(name):
    class Block(nnx.Module):
        def __init__(self):
            self.linear = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
            self.norm = normjax.nnx.BatchNorm(3, momentum=0.0, rngs=nnx.Rngs(0))

        def __call__(self, x, *, gain):
            self.seen = nnx.Intermediate(gain * self.linear(x))
            return self.norm(self.seen[...])

    block = Block()
    nnx.jit(lambda layer: layer(X, gain=2))(wrapped(name, layer=block))
    assert_close(block.norm.mean[...], block.seen[...].mean(0))


@wrappers
def test_a_sharded_weight(name):
    def run(layer):
        layer = nnx.clone(layer)
        gradients = nnx.grad(lambda layer: jnp.sin(layer(x)).sum())(layer)
        return nnx.to_pure_dict(gradients), arrays(layer, nnx.BatchStat)

    class Product(nnx.Module):
        def __init__(self):
            self.kernel = nnx.Param(jnp.asarray(sample((3, 2, 4))))

        def __call__(self, x):
            return self.kernel[...] * x

    layer, x = wrapped(name, layer=Product()), sample((3, 2, 4), seed=1)
    expected = jax.jit(run)(layer)
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"))):
        kernel = layer.layer_instance.kernel
        kernel.set_value(jax.device_put(kernel[...], P(None, "i", "j")))
        assert_close(jax.jit(run)(layer), expected)


@wrappers
def test_a_checkpoint_of_flaxs_nnx_wrapper_loads(name, tmp_path):
    theirs = wrapped(name, nnx, **({"scale_init": mixed} if name == "WeightNorm" else {}))
    call(theirs, X)
    theirs.eval()
    restored = wrapped(name, nnx)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(theirs))
        checkpointer.wait_until_finished()
        nnx.update(restored, checkpointer.restore(tmp_path / "state", nnx.state(restored)))
    ours = normjax.nnx.convert(restored)
    ours.eval()
    assert jax.tree.structure(nnx.state(ours)) == jax.tree.structure(nnx.state(wrapped(name)))
    assert_close(call(ours, X), call(theirs, X))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("WeightNorm", {"scale_init": mixed}),
        ("WeightNorm", {"use_scale": False, "feature_axes": None}),
        ("SpectralNorm", {}),
    ],
)
def test_nnx_bakes_stacks_and_spares_other_users_of_the_weight(name, options):
    graphdef, state = nnx.split(wrapped(name, **options))
    layers = nnx.merge(graphdef, jax.tree.map(lambda a: np.stack([a, a**2 - 1]), state))
    model = nnx.Dict(wrapped=layers, plain=layers.layer_instance)
    model.eval()
    run = nnx.jit(nnx.vmap(lambda model: (model.wrapped(X), model.plain(X))))
    baked = normjax.nnx.bake_weights(model)
    assert_close(run(baked), run(model))
    assert set(arrays(baked.wrapped)) == {"layer_instance"}
    linear = baked.wrapped.layer_instance
    assert_close(run(baked)[0], X @ linear.kernel[...] + linear.bias[:, None])


class Gain(nnx.Module):
    def __init__(self):
        self.kernel = nnx.Param(jnp.eye(4))

    def __call__(self, inputs, gain=1):
        return gain * inputs @ self.kernel[...]


def test_inputs_reach_the_layer_or_are_refused():
    spectral, weight = wrapped("SpectralNorm", layer=Gain()), wrapped("WeightNorm", layer=Gain())
    for second in (0.5, 1, np.ones(4), jnp.float32(1)):
        with pytest.raises(TypeError, match="second argument is update_stats"):
            spectral(X, second)
    for y in (spectral(X, np.False_, gain=2), spectral(x=X, gain=2)):
        assert_close(y, 2 * X)
    for y in (weight(X, 2), weight(x=X, gain=2), weight(inputs=X, gain=2)):
        assert_close(y, 2 * X)
    one_input = wrapped("SpectralNorm")
    assert_same(one_input(X, update_stats=0), one_input(X, False))


@pytest.mark.parametrize("api", [normjax.nnx, normjax.linen], ids=["nnx", "linen"])
def test_spectral_norm_warns_of_a_bias_and_takes_a_filter(api):
    def bias_in_use(**options):
        small, x = nn.initializers.constant(0.001), np.zeros(4, np.float32)
        if api is normjax.nnx:
            layer = nnx.LinearGeneral(4, (2, 3), bias_init=small, rngs=nnx.Rngs(0))
            return wrapped("SpectralNorm", layer=layer, **options)(x)
        module = api.SpectralNorm(nn.DenseGeneral((2, 3), bias_init=small), **options)
        return module.apply(module.init(KEY, x, update_stats=False), x, update_stats=False)

    with pytest.warns(UserWarning, match="here bias too"):
        assert_close(bias_in_use(), np.full((2, 3), 6**-0.5))
    kernels = nnx.PathContains("kernel") if api is normjax.nnx else {"kernel"}
    with warnings.catch_warnings(action="error"):
        assert_close(bias_in_use(variable_filter=kernels), np.full((2, 3), 0.001), 1e-8)


def test_spectral_norm_warns_of_an_adapters_factors():
    lora = nnx.LoRALinear(4, 3, lora_rank=2, rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match="here lora.lora_a, lora.lora_b too"):
        wrapped("SpectralNorm", layer=lora)
    layer = wrapped("SpectralNorm", layer=lora, variable_filter=nnx.Not(nnx.LoRAParam))
    assert set(layer.batch_stats) == {("kernel", "u"), ("kernel", "sigma")}
    own = Gain()
    own.down, own.up = nnx.Param(jnp.ones((4, 1))), nnx.Param(jnp.ones((1, 4)))
    with pytest.warns(UserWarning, match="here down, up too"):
        wrapped("SpectralNorm", layer=own)


def test_converging_leaves_a_u_that_is_another_singular_vector():
    kernel, stale = np.float32([[4, 0], [0, 2]]), np.float32([[0, 1]])
    for api in (nnx, normjax.nnx):
        layer = wrapped("SpectralNorm", api, nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
        layer.layer_instance.kernel[...], layer.batch_stats["kernel", "u"][...] = kernel, stale
        converge_spectra(nnx.Sequential(layer))
        assert_close(layer(np.eye(2)), kernel / 4)

    module, x = normjax.linen.SpectralNorm(nn.Dense(2)), np.eye(2, dtype=np.float32)
    variables = module.init(KEY, x, update_stats=False)
    variables["params"]["layer_instance"]["kernel"] = kernel
    variables["batch_stats"]["layer_instance/kernel/u"] = stale
    with CONVERGING(True):
        variables |= module.apply(variables, x, update_stats=False, mutable=["batch_stats"])[1]
    assert_close(module.apply(variables, x, update_stats=False), kernel / 4)


def test_converging_a_stack_inside_another_wrapper():
    graphdef, state = nnx.split(wrapped("WeightNorm", layer=wrapped("SpectralNorm")))
    layers = nnx.merge(graphdef, jax.tree.map(lambda a: np.stack([a, a**2 - 2]), state))
    converge_spectra(layers)
    maps = nnx.vmap(lambda layer: layer(np.eye(4)) - layer(np.zeros(4)))(layers)
    assert_close(np.linalg.norm(maps, 2, axis=(1, 2)), np.ones(2))


@pytest.mark.parametrize("api", [nnx, normjax.nnx], ids=["converted", "ours"])
def test_pure_dicts_restore_with_no_target(api, tmp_path):
    def build(change):
        block = nnx.Sequential(wrapped("SpectralNorm", api))
        model = normjax.nnx.convert(wrapped("WeightNorm", api, block))
        nnx.update(model, jax.tree.map(change, nnx.state(model)))
        model.eval()
        return model

    saved = build(jnp.cos)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", arrays(saved))
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state")
    for restored in (
        from_orbax,
        serialization.msgpack_restore(serialization.to_bytes(arrays(saved))),
    ):
        graphdef, state = nnx.split(build(jnp.exp))
        nnx.replace_by_pure_dict(state, restored)
        assert_same(arrays(nnx.merge(graphdef, state)), arrays(saved))
    assert_same(call(nnx.merge(graphdef, state), X), call(saved, X))


@wrappers
@pytest.mark.parametrize("depth", [2, 11])
def test_states_with_tuples_as_keys_load(name, depth):
    """Flax's wrappers have them. At depth 11 their text would sort in another order."""

    def build(api):
        layers = (nnx.Linear(4, 4, kernel_init=mixed, rngs=nnx.Rngs(0)) for _ in range(depth))
        return wrapped(name, api, nnx.Sequential(*layers))

    leaves, tree = jax.tree.flatten(arrays(build(nnx)))
    stored = tree.unflatten(leaf + number for number, leaf in enumerate(leaves))
    updated = build(normjax.nnx)
    merged = nnx.merge(nnx.graphdef(updated), stored)
    nnx.update(updated, pickle.loads(pickle.dumps(stored)))
    own = "scales" if name == "WeightNorm" else "batch_stats"
    for model in (updated, merged):
        assert_same({path: v[...] for path, v in getattr(model, own).items()}, stored[own])


@wrappers
def test_linen_runs_after_unboxing_or_boxing(name):
    mode = {"update_stats": False} if name == "SpectralNorm" else {}
    boxed, plain = (
        getattr(normjax.linen, name)(nn.Dense(3, kernel_init=init))
        for init in (nn.with_partitioning(mixed, (None, "i")), mixed)
    )
    variables = boxed.init(KEY, X, **mode)
    expected = boxed.apply(variables, X, **mode)
    assert_same(boxed.apply(nn.unbox(variables), X, **mode), expected)
    reboxed = plain.init(KEY, X, **mode)
    reboxed["params"]["layer_instance"] = variables["params"]["layer_instance"]
    assert_close(boxed.apply(reboxed, X, **mode), expected)


class Model(nn.Module):
    """Wrappers in a scan, around a block, inside one another, and called twice."""

    api: object

    @nn.compact
    def __call__(self, x, train=False):
        scan = nn.scan(Step, variable_axes={"params": 0}, split_rngs={"params": True}, length=2)
        x, _ = scan(self.api, name="stack")(x, None)
        inner = nn.Conv(4, (2,), kernel_init=mixed, parent=None)
        twice = self.api.WeightNorm(inner, scale_init=mixed, feature_axes=(0, 2), name="twice")
        dense = nn.Dense(3, kernel_init=mixed, bias_init=mixed, parent=None)
        block = self.api.WeightNorm(dense, variable_filter=None, parent=None)
        return self.api.SpectralNorm(block, n_steps=2)(twice(twice(x)), update_stats=train)


class Step(nn.Module):
    api: object

    @nn.compact
    def __call__(self, x, _):
        return self.api.WeightNorm(nn.Dense(4, kernel_init=mixed), scale_init=mixed)(x), None


@pytest.fixture(scope="module")
def variables():
    return jax.jit(Model(nn).init)(KEY, X)


def test_linen_has_flaxs_variables_values_and_gradients(variables):
    def run(model):
        def loss(params):
            given, x = {**variables, "params": params}, np.float64(X)
            y, new = model.apply(given, x, True, mutable=["batch_stats"])
            return jnp.sin(y).sum(), (y, new)

        with jax.enable_x64():  # the model magnifies rounding errors
            params = jax.tree.map(np.float64, jax.device_get(variables["params"]))
            return jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(params))

    assert_close(jax.jit(Model(normjax.linen).init)(KEY, X), variables)
    assert_close(run(Model(normjax.linen)), run(Model(nn)), 1e-6)  # u is a float32


def test_linen_never_overwrites_and_bakes(variables):
    variables = jax.tree.map(lambda array: 2 * array, variables)
    model = normjax.linen.convert(Model(nn))
    y, new = jax.jit(lambda variables: model.apply(variables, X, mutable=True))(variables)
    assert_same(new, variables)
    module, baked = normjax.linen.bake_weights(Model(nn), variables, X)
    assert set(baked) == {"params"}
    assert set(baked["params"]["twice"]) == {"baked", "layer_instance"}
    assert_close(jax.jit(module.apply)(baked, X), y)
    assert "sqrt" not in str(jax.make_jaxpr(module.apply)(baked, X))


def test_linen_refuses_to_bake_a_weight_that_is_also_used_bare():
    class Tied(nn.Module):
        @nn.compact
        def __call__(self, x):
            dense = nn.Dense(3, kernel_init=mixed)
            return normjax.linen.WeightNorm(dense, scale_init=mixed)(x) + dense(x)

    with pytest.raises(ValueError, match="also used outside its wrapper"):
        normjax.linen.bake_weights(Tied(), jax.jit(Tied().init)(KEY, X), X)


def test_weight_decay_spares_the_scales_alone():
    layer = wrapped("WeightNorm")
    assert normjax.optim.weight_decay_mask(layer)(arrays(layer)) == {
        "layer_instance": {"bias": True, "kernel": True},
        "scales": {"('kernel',)": False},
    }
    module = normjax.linen.WeightNorm(nn.Dense(3))
    params = jax.eval_shape(module.init, KEY, X)["params"]
    assert normjax.optim.weight_decay_mask(module, X)(params) == {
        "layer_instance": {"bias": True, "kernel": True},
        "layer_instance/kernel/scale": False,
    }


@wrappers
def test_nothing_to_normalize_or_bake_gets_a_warning(name):
    norm, mode = nnx.LayerNorm(4, rngs=nnx.Rngs(0)), {"update_stats": False}
    with pytest.warns(UserWarning, match="nothing to normalize in this LayerNorm"):
        wrapped(name, layer=norm)
    with pytest.warns(UserWarning, match="nothing to normalize in this LayerNorm"):
        module = getattr(normjax.linen, name)(nn.LayerNorm())
        jax.eval_shape(lambda: module.init(KEY, X, **(mode if name == "SpectralNorm" else {})))
    with pytest.warns(UserWarning, match="found no WeightNorm or SpectralNorm"):
        normjax.nnx.bake_weights(norm)


def test_shapes_that_fit_no_rule():
    with pytest.raises(ValueError, match=r"feature_axes=2 is out of range .* \(4, 3\)"):
        wrapped("WeightNorm", feature_axes=2)
    module = normjax.linen.SpectralNorm(nn.Conv(3, (2,)), error_on_non_matrix=True)
    with pytest.raises(ValueError, match=r"\(2, 4, 3\) is 3D"):
        jax.eval_shape(lambda: module.init(KEY, X, update_stats=False))
    layer = wrapped("SpectralNorm")
    layer.layer_instance.extra = nnx.Param(jnp.ones((2, 2)))
    with pytest.raises(RuntimeError, match=r"changed since it was wrapped, at \[\('extra',\)\]"):
        layer(X)
