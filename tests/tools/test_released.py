"""What the last release pickled still opens, and computes what it did."""

import json
import pickle
from pathlib import Path

import flax
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import normjax.nnx
from normjax import interop

pytestmark = pytest.mark.skipif(
    flax.__version__ != "0.12.8", reason="a pickle of Flax's classes needs the Flax that wrote it"
)
STORED = pickle.loads((Path(__file__).parent / "released" / "296a9c8.pickle").read_bytes())


@pytest.mark.parametrize("name", STORED["nnx"])
def test_nnx_models(name):
    pickled, y = STORED["nnx"][name]
    np.testing.assert_allclose(pickle.loads(pickled)(STORED["x"]), y, atol=1e-4)


@pytest.mark.parametrize("name", STORED["linen"])
def test_linen_models(name):
    pickled, y = STORED["linen"][name]
    module, variables, options = pickle.loads(pickled)
    np.testing.assert_allclose(module.apply(variables, STORED["x"], **options), y, atol=1e-4)


@pytest.mark.parametrize("name", ["fold", "load"])
def test_reports(name):
    pickled, text = STORED["reports"][name]
    assert str(pickle.loads(pickled)) == text


def test_a_diagnosis():
    pickled, text = STORED["reports"]["diagnosis"]
    diagnosis = pickle.loads(pickled)
    assert diagnosis.layers
    assert "layers.3" in text
    assert "layers.3" in str(diagnosis)


def part_of_the_model(start, stop):
    return nnx.Sequential(*pickle.loads(STORED["nnx"]["layers"][0]).layers[start:stop])


def test_an_export_with_flaxs_own_paths_to_the_wrappers_variables():
    model = jax.tree.map(np.zeros_like, part_of_the_model(0, 2))
    report = interop.load_torch_model(model, STORED["wrappers"]["state_dict"])
    assert "layers.0.scales.('kernel',)" in report.loaded
    np.testing.assert_allclose(model(STORED["x"]), STORED["wrappers"]["y"], atol=1e-4)


@pytest.mark.filterwarnings("ignore:Sharding info")
def test_settings_without_frozen(tmp_path):
    model = part_of_the_model(3, 7)
    model.layers[0].epsilon = 0.5
    normjax.nnx.freeze(model)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", STORED["settings"])
        checkpointer.wait_until_finished()
        target = interop.norm_settings(model)
        del target["layers.3"]  # a RunningNorm, which had no settings
        restored = checkpointer.restore(tmp_path / "run", target)
        assert restored == checkpointer.restore(
            tmp_path / "run", interop.norm_settings(model, version=1)
        )
    interop.restore_norm_settings(model, restored)
    assert interop.norm_settings(model, version=1) == STORED["settings"]
    assert model.layers[0].frozen


@pytest.mark.filterwarnings("ignore:Sharding info")
def test_frozen_is_restored_however_the_settings_were_saved(tmp_path):
    model = part_of_the_model(3, 7)
    model.layers[2].epsilon = 0.0
    normjax.nnx.freeze(model.layers[2])
    saved, target = interop.norm_settings(model), interop.norm_settings(part_of_the_model(3, 7))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", saved)
        checkpointer.wait_until_finished()
        ways = [checkpointer.restore(tmp_path / "run", each) for each in (target, None)]
    ways.append(flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved)))
    ways += [json.loads(json.dumps(saved)), pickle.loads(pickle.dumps(saved))]
    for restored in ways:
        fresh = part_of_the_model(3, 7)
        interop.restore_norm_settings(fresh, restored)
        assert interop.norm_settings(fresh) == saved
        assert (fresh.layers[0].frozen, fresh.layers[2].frozen) == (False, True)
