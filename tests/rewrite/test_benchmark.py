"""The benchmarks' rewritten contender."""

import jax
import pytest

from experiments.benchmarks import networks, suites
from experiments.benchmarks.cpu import results
from normjax._jax import programs


@pytest.mark.parametrize("network", suites.CPU_NETWORKS[2:4], ids=lambda network: network.model)
def test_no_norm_of_flaxs_is_left(network):
    step, types = networks.training_step(network, "rewritten")
    names = [each.primitive.name for each in programs.walk(jax.make_jaxpr(step)(types))]
    assert names.count("normjax_forward") == sum("Norm" in name for name in types["params"])
    assert "rsqrt" not in names


def test_the_gain_and_the_memory():
    seconds = {"normjax": 0.009, "rewritten": 0.007, "flax": 0.010, "none": 0.006}
    figures = {"seconds": seconds, "temporary": {"normjax": 3, "rewritten": 2, "flax": 4}}
    text = results.text({"models": {"a": figures}})
    assert "| a | 10 | 1.11x | 1.43x | 1.67x |" in text
    assert "| a | 4e-06 | 0.75x | 0.50x |" in text
