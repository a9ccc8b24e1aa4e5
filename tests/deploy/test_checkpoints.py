"""Whole checkpoints where PyTorch is not needed: names, reports, refusals, files and settings."""

import json
import pickle

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import normjax.nnx as layers
from normjax import interop
from normjax.interop import export_torch_model, load_torch_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SQUARE = np.array([[1, 2], [3, 4]], np.float32)
FULL = {"fc.weight": SQUARE, "fc.bias": SQUARE[0]} | {
    f"bn.{name}": SQUARE[1] + i
    for i, name in enumerate(("weight", "bias", "running_mean", "running_var"))
}


def make(kind, *args, **options):
    return nnx.eval_shape(lambda: kind(*args, **options, rngs=nnx.Rngs(0)))


def linear(**options):
    return make(nnx.Linear, 2, 2, **options)


def net(**parts):
    return nnx.Dict({"fc": linear(), "bn": make(layers.BatchNorm, 2)} | parts)


def stack(module, *sizes):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*sizes, *x.shape), x.dtype), module)


def without(key):
    return {name: value for name, value in FULL.items() if name != key}


@pytest.mark.parametrize(
    ("state_dict", "options", "error", "message"),
    [
        (without("fc.bias") | {"fc.b": 0}, {}, KeyError, "lacks `fc.bias`.*its `fc.b`"),
        (FULL | {"bn.running_var": np.ones(3)}, {}, ValueError, r"`bn.running_var`.*\(3,\)"),
        (FULL | {"fc.weight": SQUARE.ravel()}, {}, ValueError, r"needs shape \(2, 2\)"),
        (FULL | {"fc.running_mean": 0, "bn.bias": ["a", "b"]}, {}, ValueError, "has dtype <U1"),
        (FULL, {"rename": {"f": "fc"}}, ValueError, "`rename` has `f`, which matches nothing"),
        (FULL, {"rename": "fc"}, TypeError, "mapping or a function"),
        (FULL, {"rename": len}, TypeError, "must give a string"),
        (FULL, {"per_layer": {"*norm": {}}}, ValueError, "matches nothing"),
        (FULL, {"per_layer": {"*": {"eps": 1}}}, TypeError, "gives `eps` to `fc`"),
        (FULL, {"per_layer": {"bn": {"num_features": 3}}}, ValueError, "num_features=3"),
        (FULL, {"stacked": ["fc"]}, ValueError, "does not fit the stacks"),
        (FULL, {"eps": -1}, ValueError, "`eps` must be a number"),
        (FULL | {"head.weight": 0}, {}, UserWarning, "Nothing reads.*`head.weight`"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(state_dict, options, error, message):
    model = net()
    with pytest.raises(error, match=message):
        load_torch_model(model, state_dict, **options)
    assert nnx.graphdef(model) == nnx.graphdef(net())
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model))


def test_a_bias_with_no_place_is_an_error():
    with pytest.raises(ValueError, match=r"no place for `fc\.bias`.*use_bias=True"):
        load_torch_model(net(fc=linear(use_bias=False)), FULL)


def test_loading_what_there_is():
    model = net(head=linear(), new=linear())
    state_dict = FULL | {"old.weight": 0, "bn.num_batches_tracked": 3}
    report = load_torch_model(model, state_dict, rename={"new": None}, strict=False)
    assert str(report).splitlines()[:4] == [
        "6 tensors loaded",
        "  missing: `head.weight`, `head.bias`",
        "  unused: `old.weight`",
        "  momentum=0.9, unbiased_moving_var=True for `bn`",
    ]
    np.testing.assert_array_equal(model.fc.kernel[...], SQUARE.T)
    with pytest.warns(UserWarning, match="Nothing was loaded"):
        load_torch_model(net(), FULL, rename={"": "module"}, strict=False)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_model_of_shapes(axis_type):
    with jax.set_mesh(jax.make_mesh((2,), ("model",), axis_types=(axis_type,))):
        model = net(fc=linear(kernel_metadata={"out_sharding": (None, "model")}))
        load_torch_model(model, FULL)
    shards = model.fc.kernel.get_value().addressable_shards
    assert [shard.data.tolist() for shard in shards] == [[[1], [2]], [[3], [4]]]


def test_options_by_layer():
    model = net(bn=make(layers.BatchNorm, 2, epsilon=0.25, momentum=0.5))
    options = {"per_layer": {"f?": {"transposed": True}, "bn": {"momentum": 0.25}}}
    load_torch_model(model, FULL, **options)
    assert (model.bn.epsilon, model.bn.momentum) == (0.25, 0.75)
    np.testing.assert_array_equal(model.fc.kernel[...], SQUARE)
    np.testing.assert_array_equal(export_torch_model(model, **options)[0]["fc.weight"], SQUARE)


def test_flaxs_batch_norm_is_loaded_with_a_warning():
    model = net(bn=make(nnx.BatchNorm, 2))
    with pytest.warns(UserWarning, match="biased moving variance"):
        load_torch_model(model, FULL)
    assert model.bn.momentum == 0.9 and model.bn.var[...].tolist() == [6, 7]


def test_debias_does_not_write_over_loaded_statistics():
    whole, single = (
        net(bn=make(layers.BatchNorm, 2, debias=True)),
        make(layers.BatchNorm, 2, debias=True),
    )
    load_torch_model(whole, FULL)
    interop.load_torch(single, FULL, "bn")
    for layer in (whole.bn, single):
        layer(SQUARE)
        expected = 0.9 * FULL["bn.running_mean"] + 0.1 * SQUARE.mean(0)
        np.testing.assert_allclose(layer.mean[...], expected, rtol=1e-6)


def test_a_shared_layer_needs_one_of_its_names():
    model = net()
    model["tied"] = model.fc
    assert not load_torch_model(model, FULL).missing
    assert {"fc.weight", "tied.weight"} <= export_torch_model(model)[0].keys()
    with pytest.raises(ValueError, match="is shared"):
        load_torch_model(model, FULL | {"tied.weight": -SQUARE})


def test_an_option_for_one_path_of_a_shared_norm_holds_for_all():
    norm = make(layers.RMSNorm, 2)
    state_dict = {"a.weight": SQUARE[0], "b.weight": SQUARE[0]}
    load_torch_model(nnx.Dict(a=norm, b=norm), state_dict, per_layer={"a": {"eps": 0.5}})
    assert norm.epsilon == 0.5


def test_the_keys_say_where_a_stack_is():
    block = nnx.Dict(mlp=nnx.Dict(fc=linear(use_bias=False)))
    model = nnx.Dict(encoder=nnx.Dict(layer=stack(block, 2)))
    state_dict = {f"encoder.layer.{i}.mlp.fc.weight": SQUARE + i for i in range(2)}
    load_torch_model(model, state_dict)
    np.testing.assert_equal(export_torch_model(model, stacked=["encoder.layer"])[0], state_dict)
    np.testing.assert_array_equal(model.encoder.layer.mlp.fc.kernel[1], SQUARE.T + 1)


def test_a_stack_in_a_stack():
    gate = nnx.Param(jax.ShapeDtypeStruct((), np.float32))
    block = nnx.Dict(experts=stack(linear(use_bias=False), 3), fc=linear(use_bias=False), gate=gate)
    model = nnx.Dict(h=stack(block, 2))
    state_dict = {f"h.{i}.experts.{j}.weight": SQUARE * i + j for i, j in np.ndindex(2, 3)}
    state_dict |= {f"h.{i}.fc.weight": SQUARE for i in range(2)} | {"h.0.gate": 5, "h.1.gate": 6}
    load_torch_model(model, state_dict)
    np.testing.assert_array_equal(model.h.experts.kernel[1, 2], SQUARE.T + 2)
    np.testing.assert_equal(export_torch_model(model)[0], state_dict)


def test_gemmas_offsets():
    model = nnx.Dict(ln=make(layers.RMSNorm, 2, epsilon=1e-6))
    state_dict = {"ln.weight": np.zeros(2)}
    with pytest.warns(UserWarning, match="`ln.weight` lie near 0"):
        load_torch_model(model, state_dict)
    load_torch_model(model, state_dict, zero_centered=True)
    assert model.ln.scale[...].tolist() == [1, 1]
    np.testing.assert_equal(export_torch_model(model, zero_centered=True)[0], state_dict)


def test_one_odd_weight_among_multipliers_is_not_taken_for_an_offset():
    """SmolLM2's first norm is like this one."""
    weights = [[0.03, -0.02], [0.2, 0.3], [0.3, 0.1]]
    state_dict = {f"layers.{i}.weight": weight for i, weight in enumerate(weights)}
    model = nnx.Sequential(*(make(layers.RMSNorm, 2) for _ in weights))
    load_torch_model(model, state_dict, eps=1e-5)
    interop.load_torch(model.layers[0], state_dict, "layers.0")


@pytest.mark.parametrize("api", [layers, nnx])
def test_the_users_epsilon_stays_and_defaults_change_with_one_warning(api):
    model = nnx.Dict(passed=make(api.LayerNorm, 2, epsilon=1e-6))
    model["a"], model["b"] = (make(api.LayerNorm, 2) for _ in range(2))
    model["stack"] = nnx.vmap(lambda _: api.LayerNorm(2, rngs=nnx.Rngs(0)))(np.arange(1))
    names = ("passed", "a", "b", "stack.0")
    state_dict = {f"{name}.{each}": SQUARE[0] for name in names for each in ("weight", "bias")}
    with pytest.warns(UserWarning, match="1e-06 to 1e-05 in `a`, `b`, `stack`") as caught:
        load_torch_model(model, state_dict)
    assert len(caught) == 1
    assert [layer.epsilon for layer in model.values()] == [1e-6, 1e-5, 1e-5, 1e-5]
    load_torch_model(model, state_dict, eps=0.5)
    assert model.passed.epsilon == 0.5


def test_linen_asks_for_no_other_epsilon_than_the_users():
    x, state_dict = SQUARE[0], {"weight": SQUARE[0]}
    shapes = jax.eval_shape(nn.RMSNorm().init, jax.random.key(0), x)
    interop.load_torch_variables(nn.RMSNorm(epsilon=1e-6), shapes, state_dict, x)
    with pytest.warns(UserWarning, match="epsilon=1.19"):
        interop.load_torch_variables(nn.RMSNorm(), shapes, state_dict, x)


def test_a_stack_along_a_later_axis_is_refused():
    model = nnx.Dict(
        h=nnx.vmap(lambda _: nnx.Linear(2, 2, rngs=nnx.Rngs(0)), out_axes=1)(np.ones(3))
    )
    with pytest.raises(ValueError, match="`h` is stacked along other than the first axes"):
        export_torch_model(model)


class Twins(nn.Module):
    @nn.compact
    def __call__(self, x):
        block = nn.jit(nn.Dense)
        return nn.RMSNorm(name="ln")(block(2, name="b")(block(2, name="a")(x)))


def test_linen_warns_of_settings_that_it_cannot_change():
    model, x = Twins(), jax.ShapeDtypeStruct((2,), np.float32)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    state_dict = {f"{n}.{k}": FULL[f"fc.{k}"] for n in "ab" for k in ("weight", "bias")}
    state_dict["ln.weight"] = SQUARE[0]
    with pytest.warns(UserWarning, match="epsilon=1e-05 for `ln`"):
        variables, _ = interop.load_torch_variables(model, shapes, state_dict, x, eps=1e-5)
    np.testing.assert_array_equal(variables["params"]["b"]["kernel"], SQUARE.T)
    with pytest.raises(ValueError, match=r"`variables` lacks params\.a\."):
        interop.load_torch_variables(model, shapes["params"], state_dict, x)
    with pytest.raises(TypeError, match="load_torch_variables"):
        load_torch_model(model, state_dict)


def test_shards(tmp_path):
    pytest.importorskip("safetensors")
    index = interop.save_safetensors(FULL | {"fc.weight": SQUARE.T}, tmp_path, max_shard_bytes=16)
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) == 4 and len(list(tmp_path.iterdir())) == 5
    (tmp_path / "usual").touch()
    assert len({each.stat().st_mode for each in tmp_path.iterdir()}) == 1
    for source in (index, tmp_path):
        load_torch_model(model := net(), source)
        np.testing.assert_array_equal(model.fc.kernel[...], SQUARE)
    with pytest.raises(FileExistsError, match="Choose another folder"):
        interop.save_safetensors(FULL, tmp_path)

    names = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": names | {"fc.bias": shards[0].name}}), "utf-16")
    with pytest.raises(ValueError, match=r"puts `fc\.bias` in model-00001"):
        load_torch_model(net(), index)
    shards[-1].unlink()
    with pytest.raises(FileNotFoundError, match="00004-of-00004"):
        load_torch_model(net(), index)
    index.write_text("{}")
    with pytest.raises(ValueError, match="not the index"):
        load_torch_model(net(), index)


@pytest.mark.filterwarnings("ignore:Sharding info")
def test_settings_survive_orbax(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")

    def contents(model):
        return {"state": nnx.state(model), "norms": interop.norm_settings(model)}

    loaded, fresh = net(), net()
    load_torch_model(loaded, FULL, eps=1e-3)
    layers.freeze(loaded)
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", contents(loaded))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "run", contents(fresh))
    interop.restore_norm_settings(fresh, restored["norms"])
    assert (fresh.bn.epsilon, fresh.bn.momentum, fresh.bn.unbiased_moving_var) == (1e-3, 0.9, True)
    assert fresh.bn.frozen and nnx.graphdef(fresh) == nnx.graphdef(loaded)

    with pytest.raises(ValueError, match="the model lacks `bn: frozen`, `bn: unbiased"):
        interop.restore_norm_settings(net(bn=make(nnx.BatchNorm, 2)), restored["norms"])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("api", [layers, nnx])
def test_what_was_passed_survives_a_shared_jit_and_a_pickle(api, order):
    built = [api.RMSNorm(2, rngs=nnx.Rngs(0), **options) for options in ({}, {"epsilon": 1e-6})]
    default, passed = built if api is layers else layers.convert(built)
    call = nnx.jit(lambda layer: layer(SQUARE))
    for layer in (default, passed)[::order]:
        call(layer)
    models = [default, passed, *pickle.loads(pickle.dumps((default, passed)))]
    with pytest.warns(UserWarning, match="Loading changes `epsilon`"):
        for layer in models:
            load_torch_model(layer, {"weight": SQUARE[0]})
    assert [layer.epsilon for layer in models] == [2**-23, 1e-6] * 2


@pytest.mark.parametrize("kind", [layers.BatchNorm, layers.BatchRenorm])
def test_a_biased_variance_that_was_asked_for_is_replaced_with_a_warning(kind):
    model = net(bn=make(kind, 2, unbiased_moving_var=False))
    with pytest.warns(UserWarning, match="replaces `unbiased_moving_var=False`.*`bn`"):
        load_torch_model(model, FULL)
    with pytest.warns(UserWarning, match="replaces `unbiased_moving_var=False`"):
        interop.load_torch(make(kind, 2, unbiased_moving_var=False), FULL, "bn")
    assert model.bn.unbiased_moving_var


@pytest.mark.parametrize("frozen", [False, True])
def test_settings_that_have_become_jax_arrays(frozen):
    model, fresh = net(), net()
    model.bn.epsilon, model.bn.frozen = 0.5, frozen
    interop.restore_norm_settings(fresh, jax.device_put(interop.norm_settings(model)))
    assert (fresh.bn.epsilon, fresh.bn.frozen) == (0.5, frozen)
