"""Outputs and gradients of every function and option, in every dtype, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.functions.cases import Case, assert_close, check, with_gradients
from tests.gpu.shared import interpreting

OPTIMIZED = True  # see tests/compiling.py

RESPONSE = {"alpha": 0.7, "kappa": 1.5}
# Sizes are awkward on purpose: 1, primes, and just off the multiples of every vector width.
CASES = [
    Case("layer_norm", (3, 199)),
    Case("layer_norm", (1128,), without=("bias",), activation="gelu"),
    Case("layer_norm", (5, 1)),
    Case("layer_norm", (2, 17, 33), axis=1, zero_centered=True, epsilon=1e-2),
    Case("layer_norm", (3, 5, 7, 9), axis=(-1, 1), without=("scale",), activation="relu"),
    Case("layer_norm", (4, 6, 65), axis=(1, 2), mask=(4, 6, 1), activation="silu"),
    Case("layer_norm", (31, 5), axis=0, mask=(31, 5), without=("scale", "bias")),
    Case("rms_norm", (3, 760), zero_centered=True),
    Case("rms_norm", (2, 9, 15), axis=(0, 2), without=("scale",), activation="gelu"),
    Case("rms_norm", (2, 3, 47), mask=(47,), epsilon=0.1),
    Case("add_layer_norm", (5, 257), activation="silu"),
    Case("add_layer_norm", (2, 19, 6), axis=1, mask=(2, 19, 6), zero_centered=True),
    Case("add_rms_norm", (2, 3, 63), zero_centered=True),
    Case("add_rms_norm", (7, 33), mask=(7, 33), activation="relu", without=("scale",)),
    Case("batch_norm", (199, 17)),
    Case("batch_norm", (3, 5, 7, 33), activation="relu", momentum=0.6, unbiased_moving_var=True),
    Case("batch_norm", (3, 5, 7, 11), channel_axis=1, activation="gelu", momentum=0.0),
    Case("batch_norm", (3, 100), channel_axis=0, without=("scale", "bias")),
    Case("batch_norm", (6, 3, 5, 4), channel_axis=(1, 3), without=("scale",)),
    Case("batch_norm", (37, 1), momentum=1),
    Case("batch_norm", (4, 9, 18), mask=(4, 9, 1), unbiased_moving_var=True, momentum=0.5),
    Case("batch_norm", (4, 3, 35), channel_axis=1, mask=(4, 1, 35), activation="silu"),
    Case("batch_norm", (3, 7, 19), training=False, activation="relu"),
    Case("batch_norm", (2, 3, 41), training=False, channel_axis=1, mask=(2, 1, 41)),
    Case("group_norm", (2, 5, 7, 24), num_groups=4, activation="silu"),
    Case("group_norm", (2, 13, 24), num_groups=3, strided=True, without=("bias",)),
    Case("group_norm", (3, 6, 9, 11), num_groups=2, channel_axis=1),
    Case("group_norm", (1, 6, 43), num_groups=2, channel_axis=1, strided=True, mask=(1, 6, 43)),
    Case("group_norm", (2, 3, 10, 5), num_groups=5, channel_axis=2, activation="relu"),
    Case("group_norm", (5, 40), num_groups=1, without=("scale",)),
    Case("group_norm", (3, 11, 12), num_groups=3, mask=(3, 11, 1)),
    Case("instance_norm", (2, 17, 17, 9)),
    Case("instance_norm", (2, 3, 67), channel_axis=1, mask=(2, 1, 67), activation="gelu"),
    Case("instance_norm", (3, 4)),
    Case("mean_std_norm", (3, 5, 13), axis=(1, 2)),
    Case("l2_norm", (4, 37)),
    Case("l2_norm", (9, 40), axis=0, epsilon=11.0),  # some columns fall below the floor
    Case("local_response_norm", (2, 3, 37)),
    Case("local_response_norm", (2, 7, 19), axis=1, size=3, beta=0.5, scaled=False, **RESPONSE),
    Case("local_response_norm", (2, 6, 7, 9), axis=(1, 2), size=3, beta=1, **RESPONSE),
    Case("local_response_norm", (2, 5, 21), axis=(1, 2), size=4, even="after", **RESPONSE),
    Case("local_response_norm", (3, 18), size=2, even="before", beta=0.6, alpha=2, kappa=0.25),
    Case("local_response_norm", (3, 23), size=5, alpha=1, kappa=0),
    Case("local_response_norm", (2, 40), size=19, **RESPONSE),
    Case("local_response_norm", (5, 2), size=7, **RESPONSE),
]
OTHER_DTYPES = ["bfloat16", "float16", "float64"]


@pytest.mark.parametrize("case", interpreting(CASES, CASES[7], CASES[10], CASES[15]), ids=repr)
def test_float32(case, implementation):
    check(case, implementation)


@pytest.mark.parametrize(
    ("case", "dtype"), [(case, OTHER_DTYPES[i % 3]) for i, case in enumerate(CASES)], ids=str
)
def test_other_dtypes(case, dtype, implementation):
    with jax.enable_x64(dtype == "float64"):
        check(case, implementation, jnp.dtype(dtype))


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        (Case("layer_norm", (3, 45), dtype="bfloat16", activation="gelu"), "float32"),
        pytest.param(
            Case("add_rms_norm", (3, 45), dtype="float32"),
            "bfloat16",
            marks=pytest.mark.interpreted,
        ),
        (Case("add_layer_norm", (3, 45)), "bfloat16"),
        (Case("batch_norm", (45, 19), dtype="float32"), "float16"),
        (Case("group_norm", (2, 4, 21), num_groups=2, channel_axis=1, dtype="float16"), "bfloat16"),
        (Case("instance_norm", (2, 9, 5), dtype="float64"), "float32"),
        (Case("rms_norm", (3, 45), dtype="float16"), "float64"),
    ],
    ids=str,
)
def test_result_in_another_dtype(case, dtype, implementation):
    with jax.enable_x64("float64" in (dtype, case.options.get("dtype"))):
        check(case, implementation, jnp.dtype(dtype))


@pytest.mark.parametrize("wanted", [("x",), ("scale",), ("bias",), ("x", "bias")], ids="+".join)
def test_gradients_of_some_arguments(wanted, implementation):
    for case in (Case("layer_norm", (5, 19), activation="silu"), Case("batch_norm", (19, 5))):
        given, cotangents = case.inputs(), case.cotangents()
        _, found = jax.jit(with_gradients(case.on(implementation), wanted))(given, cotangents)
        _, exact = case.exact(given, cotangents)
        assert_close(found, {name: exact[name] for name in wanted})


@pytest.mark.parametrize("case", [CASES[i] for i in (5, 11, 21, 27, 36, 40)], ids=repr)
def test_closed_form_reference_is_jax_grad_of_the_formula(case, x64):
    given, cotangents = case.inputs(np.float64), case.cotangents(np.float64)
    found = jax.jit(with_gradients(case.plain))(given, cotangents)
    assert_close(found, case.exact(given, cotangents))


@pytest.mark.parametrize(
    "case",
    [
        Case("add_layer_norm", (3, 7), mask=(3, 7)),
        Case("rms_norm", (3, 7)),
        Case("batch_norm", (7, 3)),
        Case("batch_norm", (7, 3), training=False),
        Case("group_norm", (2, 3, 4), num_groups=2),
        Case("l2_norm", (3, 7)),
        Case("local_response_norm", (3, 7), **RESPONSE),
    ],
    ids=repr,
)
def test_complex(case):
    given, cotangents = case.inputs(np.complex64), case.cotangents(np.complex64)
    outputs, gradients = jax.jit(with_gradients(case.call))(given, cotangents)
    assert outputs["y"].dtype == np.complex64
    assert_close(outputs, case.exact(given))
    assert_close(gradients, jax.jit(with_gradients(case.plain))(given, cotangents)[1])
