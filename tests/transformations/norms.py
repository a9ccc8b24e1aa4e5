"""The calls that every transformation is tried on, and what compiled programs show of them."""

import functools
import itertools
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.functions.cases import DIFFERENTIABLE, Case, assert_close
from tests.gpu.shared import interpreting

BATCH = Case("batch_norm", (4, 3, 4), mask=(4, 3, 1), momentum=0.5, unbiased_moving_var=True)
LAYER = Case("layer_norm", (4, 3, 4), activation="silu", epsilon=0.1)
# The mask leaves sets of two elements, whose gradients are ill-conditioned at a small epsilon.
GROUP = Case(
    "group_norm", (4, 4, 5), num_groups=2, strided=True, channel_axis=1, mask=(4, 1, 5), epsilon=0.1
)
ADD_RMS = Case("add_rms_norm", (4, 3, 4), zero_centered=True, epsilon=0.1)
RESPONSE = Case("local_response_norm", (4, 3, 4), size=3, alpha=0.5)
GATED = Case("rms_norm", (4, 3, 4), arrays={"gate": None}, gate_first=True, epsilon=0.1)
MODULATED = Case(
    "batch_norm",
    (4, 3, 4),
    arrays={"modulation_scale": (1, 3, 4), "shortcut": None, "gate": None},
    activation=jnp.tanh,
)
INFERENCE = Case("batch_norm", (4, 4, 3), channel_axis=1, training=False)
NORMS = [
    BATCH,
    LAYER,
    RESPONSE,
    GROUP,
    ADD_RMS,
    INFERENCE,
    Case("instance_norm", (4, 256, 4)),  # sets so large that their moments are saved
    Case("l2_norm", (4, 3, 4), axis=(1, 2)),
    Case("add_layer_norm", (4, 3, 4), axis=1, mask=(4, 1, 4), epsilon=0.1),
    Case("rms_norm", (4, 3, 4), axis=(1, 2)),
    Case("mean_std_norm", (4, 3, 4), axis=(1, 2)),
    GATED,
    MODULATED,
]


def in_rotation(names, each, norms=NORMS, interpreted=()):
    """Parametrizes `name` and `case`: every name gets `each` of the norms, dealt in turn.

    With NORMJAX_TEST_ALL=1 every name gets every norm, which takes several times as long.
    """
    dealt = itertools.cycle(norms)
    count = len(norms) if os.environ.get("NORMJAX_TEST_ALL") else each
    pairs = [(name, next(dealt)) for name in names for _ in range(count)]
    return pytest.mark.parametrize(("name", "case"), interpreting(pairs, *interpreted), ids=short)


def short(value):
    if isinstance(value, Case):
        if value.arrays:
            return "gated" if value is GATED else "modulated"
        return "inference" if value.infers else value.norm.removesuffix("_norm")
    return str(value)


def variables_of(given):
    return {name: given[name] for name in DIFFERENTIABLE if name in given}


def run(function, *args):
    return jax.jit(function)(*args)


def matches_plain(transformation, case, implementation, dtype=np.float32):
    """`transformation(norm, case, dtype)` gives the same for normjax as for the formula."""
    with jax.enable_x64(dtype == np.float64):
        found = transformation(case.on(implementation), case, dtype)
    assert_close(found, _plain(transformation, case))


@functools.cache
def _plain(transformation, case):
    with jax.enable_x64(True):
        return jax.device_get(transformation(case.plain, case, np.float64))


def kernel_calls(text):
    """The forward and backward CPU kernel calls in a program's text, each as its line."""
    lines = re.findall(r"^.*custom[-_]call.*normjax_cpu_.*$", text, re.MULTILINE)
    return [
        [line for line in lines if re.search(f"normjax_cpu_(response_)?{direction}", line)]
        for direction in ("forward", "backward")
    ]


def collectives(text):
    """Each collective of a compiled program, as its kind and the number of values it returns."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    return [
        (kind, sum(_size(shape) for shape in re.findall(r"\w\[([\d,]*)\]", result)))
        for result, kind in re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", text)
    ]


def largest_array(line):
    """The size of a compiled instruction's largest floating-point array."""
    return max(map(_size, re.findall(r"f32\[([\d,]*)\]", line)))


def _size(shape):
    return int(np.prod([int(size) for size in shape.split(",") if size]))
