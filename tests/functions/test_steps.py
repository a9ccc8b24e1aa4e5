"""The steps around a norm, fused or not, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normjax
from tests.functions.cases import DIFFERENTIABLE, Case, assert_close, check, with_gradients
from tests.gpu.shared import interpreting
from tests.transformations.norms import kernel_calls

OPTIMIZED = True  # see tests/compiling.py

TOKENS, MAPS = (3, 70, 37), (3, 9, 8, 20)
PER_TOKEN, PER_MAP = (3, 1, 37), (3, 1, 1, 20)


def modulation(shape):
    return {"modulation_scale": shape, "modulation_shift": shape}


FUSED = [
    Case("layer_norm", TOKENS, arrays=modulation(PER_TOKEN), without=("scale", "bias")),  # DiT
    Case("group_norm", MAPS, arrays=modulation(PER_MAP), num_groups=4, activation="silu"),
    Case("batch_norm", MAPS, arrays={"scale": PER_MAP, "bias": PER_MAP}),  # conditional
    Case("batch_norm", MAPS, arrays=modulation(None), without=("scale", "bias")),  # SPADE
    Case("batch_norm", MAPS, arrays={"shortcut": None}, activation="relu"),
    Case("rms_norm", TOKENS, arrays={"gate": None}),
    Case("add_rms_norm", TOKENS, arrays={"gate": None}, gate_first=True),
    Case("rms_norm", MAPS, arrays={"scale": (1, 1, 8, 20)}, zero_centered=True),  # per head
    Case(
        "instance_norm",
        (2, 5, 37),
        arrays={"modulation_shift": (2, 5, 1), "shortcut": None, "gate": None},
        channel_axis=1,
        activation="gelu",
    ),
    Case("group_norm", MAPS, arrays={"shortcut": None}, num_groups=4, activation="relu"),
    Case("layer_norm", (9, 37), arrays={"shortcut": None, "gate": None}, activation="gelu"),
    Case("batch_norm", MAPS, arrays={"shortcut": None}, activation="relu", channel_axis=1),
    Case("rms_norm", TOKENS, arrays={"gate": None}, gate_first=True),
]
OTHERS = [
    Case("layer_norm", TOKENS, arrays={"scale": (3, 70, 1), "gate": (1, 70, 1)}),
    Case("layer_norm", TOKENS, arrays={"shortcut": None, "gate": None}, activation=jnp.tanh),
    Case("batch_norm", MAPS, arrays=modulation(PER_MAP) | {"gate": None}, training=False),
    Case("batch_norm", MAPS, arrays={"bias": PER_MAP, "gate": None}, gate_first=True),
    Case("group_norm", (5, 6, 4), num_groups=2, batch_axes=0, channel_axis=1),
    Case("instance_norm", (2, 3, 6, 4), batch_axes=2),
    Case("add_rms_norm", TOKENS, arrays={"gate": PER_TOKEN}, gate_first=True),
]


@pytest.mark.parametrize(
    "case", interpreting(FUSED + OTHERS, FUSED[0], FUSED[9], FUSED[10]), ids=repr
)
def test_values_and_gradients(case, implementation):
    check(case, implementation)


@pytest.mark.parametrize(
    "case", [FUSED[i] for i in (1, 4, 5, 6, 11, 12)] + [OTHERS[1], OTHERS[6]], ids=repr
)
def test_bfloat16(case, implementation):
    check(case, implementation, jnp.bfloat16)


@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
@pytest.mark.parametrize("case", [FUSED[i] for i in (0, 1, 4, 6, 9, 10)], ids=repr)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_gpu_formula(case, dtype, implementation):
    check(case, implementation, dtype)


@pytest.mark.parametrize("first", [False, True])
def test_padding_may_hold_anything(first, implementation):
    arrays = {"gate": None, "shortcut": None, "modulation_scale": PER_TOKEN}
    case = Case("batch_norm", TOKENS, arrays=arrays, mask=(3, 70, 1), gate_first=first)
    given = case.inputs()
    for name in ("x", "gate", "shortcut"):
        given[name] = np.where(given["mask"], given[name], np.float32("nan"))
    check(case, implementation, given=given)


@pytest.mark.parametrize("implementation", ["cpu"], indirect=True)
@pytest.mark.parametrize("case", FUSED, ids=repr)
def test_the_cpu_kernels_fuse_them(case, implementation):
    """Nothing but a kernel makes an array of x's size."""
    lowered = jax.jit(with_gradients(case.call)).lower(case.inputs(), case.cotangents()).as_text()
    assert all(kernel_calls(lowered))
    size = "x".join(map(str, case.shape)) + "xf32>"
    arithmetic = ("multiply", "add", "maximum", "select", "transpose")
    lines = [line for line in lowered.splitlines() if size in line]
    assert not [line for line in lines if any(f"stablehlo.{op} " in line for op in arithmetic)]


@pytest.mark.parametrize("case", [*FUSED[:7], OTHERS[1]], ids=repr)
def test_backward_pass_keeps_only_the_operands(case):
    case = case.but(shape=(3, 30, 30, 20) if len(case.shape) == 4 else (3, 700, 37))
    given = case.inputs(jnp.bfloat16)

    def pull_back(given):
        variables = {name: given[name] for name in DIFFERENTIABLE if name in given}
        return jax.vjp(lambda v: case.call(given | v)["y"], variables)[1]

    kept = sum(
        each.size * each.dtype.itemsize
        for each in jax.tree.leaves(jax.eval_shape(pull_back, given))
    )
    assert kept <= 1.05 * sum(each.nbytes for name, each in given.items() if name != "residual")


@pytest.mark.parametrize("dtype", interpreting([jnp.bfloat16, np.float16], jnp.bfloat16))
def test_rounding_before_the_scale(dtype, implementation):
    case = Case("rms_norm", (16, 300), round_before_scale=True)
    given, cotangents = case.inputs(dtype), case.cotangents(dtype)
    given["scale"] = given["scale"].astype(np.float32)
    outputs, gradients = jax.jit(with_gradients(case.on(implementation)))(given, cotangents)
    rounded = case.exact({"x": given["x"]})["y"].astype(dtype).astype(np.float64)
    assert np.mean(np.asarray(outputs["y"]) == (rounded * given["scale"]).astype(dtype)) >= 0.999
    assert_close(gradients["x"], case.exact(given, cotangents)[1]["x"])
    # A tie that falls the other way moves one term by a unit in its last place.
    exact = (cotangents["y"].astype(np.float64) * rounded).sum(0)
    assert (
        np.mean(np.abs(np.asarray(gradients["scale"]) - exact) <= 1e-5 * (1 + np.abs(exact)))
        >= 0.99
    )


def test_an_activation_may_close_over_a_parameter():
    def loss(slope):
        return normjax.layer_norm(
            [1.0, 3.0], activation=lambda z: jax.nn.leaky_relu(z, slope)
        ).sum()

    np.testing.assert_allclose(jax.jit(jax.value_and_grad(loss))(0.25), [0.75, -1], rtol=1e-5)


def test_one_image():
    x = np.float32([[[0], [2]], [[10], [12]]])
    one = jax.vmap(lambda x: normjax.group_norm(x, num_groups=1, batch_axes=0))
    np.testing.assert_allclose(one(x[None]).ravel(), np.array([-6, -4, 4, 6]) / 26**0.5, rtol=1e-5)
    with pytest.raises(ValueError, match=r"batch_axes must be the number.*\(0, 1\)"):
        normjax.group_norm(x, num_groups=1, batch_axes=(0, 1))


def test_8_bit_sums_are_normalized_as_rounded(implementation):
    x, residual = (np.array(each, jnp.float8_e4m3fn) for each in ([64, 64, 64], [-1, 0, 1]))
    y, total = normjax.add_layer_norm(x, residual, implementation=implementation)
    assert (y.tolist(), total.tolist()) == ([0, 0, 0], [64, 64, 64])


@pytest.mark.parametrize("activation", interpreting(["relu", "silu", "gelu"], "relu"))
def test_a_nan_output_spoils_the_gradient_of_its_bias(activation, implementation):
    case = Case("batch_norm", (5, 2), activation=activation)
    given = case.inputs()
    given["x"][0, 0] = np.nan
    _, gradients = jax.jit(with_gradients(case.on(implementation)))(given, case.cotangents())
    assert np.isnan(gradients["bias"]).tolist() == [True, False]


def test_response_to_the_power_0_is_x(implementation):
    x = np.float32([1, np.nan, 3])
    y, pull_back = jax.vjp(
        lambda x: normjax.local_response_norm(x, beta=0, implementation=implementation), x
    )
    np.testing.assert_array_equal([y, *pull_back(np.ones_like(x))], [x, [1, 1, 1]])


@pytest.mark.parametrize(
    "norm",
    [
        normjax.layer_norm,
        normjax.rms_norm,
        normjax.instance_norm,
        lambda x: normjax.group_norm(x.T, num_groups=3),
    ],
)
def test_sets_of_one_element_get_a_warning(norm):
    with pytest.warns(normjax.SingleValueWarning, match=r"one value in each set") as caught:
        norm(np.ones((3, 1), np.float32))
    assert caught[0].filename == __file__
