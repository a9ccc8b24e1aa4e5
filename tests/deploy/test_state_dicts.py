"""Loading and exporting where PyTorch is not needed: files, placement and refusals."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import normjax.nnx as layers
from normjax.interop import export_torch, load_torch

safetensors = pytest.importorskip("safetensors.numpy")
NAMES = ("weight", "bias", "running_mean", "running_var")
FULL = {f"bn.{name}": np.arange(4, dtype=np.float32) + i for i, name in enumerate(NAMES)}


def make(kind=layers.BatchNorm, **options):
    return kind(4, **options, rngs=nnx.Rngs(0))


def without(*names):
    return {key: value for key, value in FULL.items() if key[3:] not in names}


AFFINE = without("running_mean", "running_var")
GROUPS = {"kind": layers.GroupNorm, "num_groups": 2}


@pytest.mark.parametrize(
    ("options", "state_dict", "torch_kwargs", "error", "message"),
    [
        ({}, without("running_var"), {}, KeyError, "no `bn.running_var`"),
        ({}, without("bias"), {}, KeyError, "no `bn.bias`.*use_bias=False"),
        ({}, AFFINE, {}, KeyError, "no `bn.running_mean`.*track_running_stats=False"),
        ({}, {f"module.{k}": v for k, v in FULL.items()}, {}, KeyError, "module.bn.weight"),
        ({}, FULL | {"bn.running_var": np.ones(1)}, {}, ValueError, r"bn.running_var.*\(1,\)"),
        ({}, FULL | {"bn.bias": np.ones((2, 2))}, {}, ValueError, r"`bn.bias` has shape \(2, 2\)"),
        ({}, FULL | {"bn.bias": np.ones(4) * 1j}, {}, ValueError, "`bn.bias` has dtype complex"),
        ({"param_dtype": jnp.float16}, FULL | {"bn.bias": [1e6] * 4}, {}, ValueError, "overflows"),
        ({"use_scale": False}, FULL, {}, ValueError, "no place for `bn.weight`"),
        ({"kind": layers.RMSNorm}, AFFINE, {}, ValueError, "no place for `bn.bias`"),
        ({"kind": layers.InstanceNorm}, FULL, {}, ValueError, "track_running_stats=True"),
        ({}, FULL, {"track_running_stats": False}, ValueError, "track_running_stats=False"),
        ({}, FULL, {"momentum": None}, ValueError, "cumulative average"),
        ({}, FULL, {"momentum": 1.5}, ValueError, "`momentum` must be a number from 0 to 1"),
        ({}, FULL, {"eps": "1e-5"}, ValueError, "`eps` must be a number"),
        ({}, FULL, {"epsilon": 1e-3}, TypeError, "no argument `epsilon`.*eps"),
        ({}, FULL, {"affine": False}, ValueError, "use_scale=False"),
        (GROUPS, AFFINE, {"num_groups": 4}, ValueError, "Build it with `num_groups=4`"),
        (GROUPS | {"strided": True}, AFFINE, {}, ValueError, "strided=False"),
        (
            {"kind": layers.LayerNorm, "reduction_axes": (1, 2)},
            AFFINE,
            {},
            ValueError,
            "same value",
        ),
        ({"kind": nnx.BatchNorm}, FULL, {}, TypeError, "normjax.nnx.convert"),
        ({}, list(FULL.values()), {}, TypeError, "must be a mapping"),
    ],
)
def test_refusal_leaves_the_layer_as_it_was(options, state_dict, torch_kwargs, error, message):
    layer = make(**options)
    with pytest.raises(error, match=message):
        load_torch(layer, state_dict, "bn.", **torch_kwargs)
    assert nnx.graphdef(layer) == nnx.graphdef(make(**options))
    jax.tree.map(np.testing.assert_array_equal, nnx.state(layer), nnx.state(make(**options)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.parametrize("theirs", [False, True])
def test_zero_centered_weights(ours, theirs):
    layer, weight = make(layers.RMSNorm, zero_centered=ours), np.array([0, 0, 0.5, -0.5])
    load_torch(layer, {"weight": weight}, zero_centered=theirs, eps=0)
    np.testing.assert_allclose(layer(np.ones(4, np.float32)), weight + theirs, rtol=1e-6)
    np.testing.assert_array_equal(export_torch(layer, zero_centered=theirs)[0]["weight"], weight)


@pytest.mark.parametrize(
    ("options", "weight", "message"),
    [
        ({"zero_centered": True}, [0, 0, 0, 0], "zero_centered=True"),
        ({"zero_centered": True}, [0.2, 0.1, 0.3, 2], "zero_centered=True"),
        ({}, [0.1, -0.1, 0.2, 0], "zero_centered=True"),
        ({"zero_centered": True}, [0.9, 1, 1, 1.2], None),
        ({}, [0.03, 0.01, 0.002, 0.1], None),
    ],
)
def test_likely_mistakes_get_a_warning(options, weight, message, recwarn):
    load_torch(make(layers.RMSNorm, **options), {"weight": weight}, eps=1e-6)
    warned = [str(each.message) for each in recwarn if each.category is UserWarning]
    assert [bool(re.search(message, text)) for text in warned] == [True] * bool(message)


def test_a_replaced_momentum_gets_a_warning():
    with pytest.warns(UserWarning, match="pass `momentum=0.2`"):
        load_torch(make(momentum=0.8), FULL, "bn")


@pytest.mark.filterwarnings("error")
def test_the_users_epsilon_stays_and_a_default_changes_with_a_warning():
    passed, default = make(layers.LayerNorm, epsilon=1e-6), make(layers.LayerNorm)
    load_torch(passed, AFFINE, "bn")
    with pytest.warns(UserWarning, match="from 1e-06 to 1e-05 in `LayerNorm`"):
        load_torch(default, AFFINE, "bn")
    assert (passed.epsilon, default.epsilon) == (1e-6, 1e-5)


def test_float8_files_are_refused_with_the_reason(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.save_file(FULL | {"bn.bias": np.ones(4, jnp.float8_e4m3fn)}, path)
    with pytest.raises(ValueError, match=r"`bn.bias` is stored as float8 .* unquantized"):
        load_torch(make(), path, "bn")


def test_bad_files_are_named(tmp_path):
    path = tmp_path / "model.safetensors"
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        load_torch(make(), path, "bn")
    with pytest.raises(IsADirectoryError, match="folder"):
        load_torch(make(), tmp_path, "bn")
    path.write_bytes(safetensors.save(FULL)[:-4])
    with pytest.raises(ValueError, match=r"model\.safetensors is not a complete"):
        load_torch(make(), str(path), "bn")


def test_round_trip_through_a_file_never_imports_torch(tmp_path):
    safetensors.save_file(FULL, tmp_path / "in")
    script = """
import sys, normjax.interop as interop, normjax.nnx, safetensors.numpy
from flax import nnx
layer = normjax.nnx.BatchNorm(4, rngs=nnx.Rngs(0))
interop.load_torch(layer, sys.argv[1], "bn")
safetensors.numpy.save_file(interop.export_torch(layer, "bn")[0], sys.argv[2])
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script, tmp_path / "in", tmp_path / "out"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    np.testing.assert_equal(
        safetensors.load_file(tmp_path / "out"), FULL | {"bn.num_batches_tracked": 0}
    )


def test_variables_keep_dtype_and_sharding():
    layer = make(param_dtype=jnp.bfloat16)
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("model",)), jax.P("model"))
    layer.scale.set_value(jax.device_put(layer.scale[...], sharding))
    load_torch(layer, FULL, "bn")
    assert layer.scale.dtype == jnp.bfloat16 and layer.scale.get_value().sharding == sharding
    assert not layer.bias.get_value().committed
    np.testing.assert_array_equal(export_torch(layer)[0]["weight"], FULL["bn.weight"], strict=True)


def test_fills_an_abstract_layer():
    layer = nnx.eval_shape(make)
    load_torch(layer, FULL, "bn")
    np.testing.assert_array_equal(layer.var[...], FULL["bn.running_var"])


def test_export_asks_for_a_shape_that_the_layer_does_not_know():
    with pytest.raises(ValueError, match="`normalized_shape`"):
        export_torch(make(layers.LayerNorm, reduction_axes=(1, 2), feature_axes=(1, 2)))
