"""Every contender computes the same thing, and the CPU report says what was measured."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from experiments.benchmarks import jax_layers, networks, suites, timing
from experiments.benchmarks.cpu import layers, results
from experiments.benchmarks.data import data_for
from experiments.benchmarks.rows import TRAINING, Row

TOKENS, IMAGES = (2, 3, 16), (2, 3, 4, 64)
ROWS = [
    Row("layer", TOKENS, adds=True, activation="gelu"),
    Row("rms", TOKENS, zero_centered=True, masked=True),
    Row("batch", IMAGES, activation="relu", channels_first=True),
    Row("batch", (6, 8), frozen=True),
    Row("group", IMAGES, masked=True, channels_first=True),
    Row("instance", IMAGES),
    Row("response-across", IMAGES),
    Row("response-within", IMAGES, channels_first=True),
]
STEPS = [
    replace(row, shape=TOKENS if len(row.shape) == 3 else IMAGES, dtype="float32")
    for row in suites.CPU["steps"]
    if row.dtype == "bfloat16"
]


def inputs_of(row):
    data = data_for(row)
    if row.masked:  # what a masked position holds is each library's own choice
        data["cotangents"]["y"] *= data["constants"]["mask"]
    return data


def in_jax(row, contender):
    step = jax.jit(jax_layers.step(jax_layers.layer(row, contender), TRAINING))
    outputs, _, gradients = jax.device_get(step(jax_layers.placed(row, inputs_of(row))))
    return comparable(row, outputs, gradients, row.channels_first)


def comparable(row, outputs, gradients, channels_first):
    arrays = outputs | {f"gradient of {name}": each for name, each in gradients.items()}
    if channels_first:
        arrays = {k: np.moveaxis(a, 1, -1) if a.ndim == 4 else a for k, a in arrays.items()}
    return arrays | {"y": arrays["y"] * inputs_of(row)["constants"].get("mask", 1)}


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=2e-5 * abs(array).max(), err_msg=name)


@pytest.mark.parametrize(
    "row",
    [*ROWS, *STEPS],
    ids=lambda row: row.name,
)
def test_normjax_computes_what_flax_does(row):
    assert_same(in_jax(row, "normjax"), in_jax(row, "flax"))


@pytest.mark.parametrize("row", [*ROWS, *STEPS], ids=lambda row: row.name)
def test_pytorch_computes_what_flax_does(row):
    pytest.importorskip("torch")
    from experiments.benchmarks import torch_layers

    inputs = torch_layers.placed(row, inputs_of(row), channels_last=not row.channels_first)
    outputs, gradients = torch_layers.step(row, TRAINING)(inputs)
    named = outputs, dict(zip(row.operands, gradients, strict=True))
    arrays = jax.tree.map(lambda tensor: tensor.detach().numpy(), named)
    assert_same(comparable(row, *arrays, channels_first=True), in_jax(row, "flax"))


@pytest.mark.parametrize("network", suites.CPU_NETWORKS, ids=lambda network: network.model)
def test_a_network_has_the_same_variables_with_either_library(network):
    ours, flax = (networks.training_step(network, name)[1] for name in ("normjax", "flax"))
    assert ours == flax
    assert any("Norm" in name for name in ours["params"])


def test_names_tell_a_benchmarks_rows_apart():
    for rows in (suites.CPU.values(), suites.ABSENT.values(), [suites.GPU]):
        names = [row.name for suite in rows for row in suite]
        assert len(set(names)) == len(names)


def test_contenders_take_turns_after_one_call_that_is_not_timed():
    order = []
    found = timing.in_turns({name: lambda name=name: order.append(name) for name in "ab"}, 2)
    assert "".join(order) == "aabbab"
    assert [len(each) for each in found.values()] == [2, 2]


def test_a_pass_that_is_repeated_in_one_program_stays_in_the_loop():
    row = Row("layer", TOKENS)
    inputs = jax_layers.placed(row, data_for(row))
    program = layers._repeating(row, TRAINING, "normjax").lower(inputs, 99).compile()
    outside_the_loop = program.as_text().partition("\nENTRY ")[2]
    assert " while(" in outside_the_loop
    assert "custom-call" not in outside_the_loop
    outputs, _, gradients = program(inputs, 99)
    expected, _, expected_gradients = layers._program(row, TRAINING, "flax")(inputs)
    assert_same(outputs | gradients, expected | expected_gradients)


def test_pytorchs_best_is_the_faster_of_its_two_modes_in_each_row():
    def row(name, eager, compiled):
        seconds = {"normjax": 1, "flax": 3, "eager": eager, "compiled": compiled}
        return {"name": name, "bytes": 1, "forward": seconds}

    text = results.text({"steps": [row("a", 8, 16), row("b", 2, 0.5)]})
    assert "eager PyTorch | inference | 4.00x | 0 of 2 under 1x | 2.00x, b |" in text
    assert "PyTorch's best | inference | 2.00x | 1 of 2 under 1x | 0.50x, b |" in text
