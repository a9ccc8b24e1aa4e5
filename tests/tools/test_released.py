"""What the last release pickled still opens, and computes what it did."""

import pickle
from pathlib import Path

import flax
import numpy as np
import pytest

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
