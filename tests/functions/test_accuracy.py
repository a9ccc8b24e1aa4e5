"""The accuracy that holds by default, on data that defeats the usual formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import normjax
from tests.functions.cases import Case, allowed_error, assert_close, check, compiled, with_gradients
from tests.gpu.shared import interpreting

OPTIMIZED = True  # see tests/compiling.py

LARGE = [
    Case("layer_norm", (2, 131_101)),
    Case("rms_norm", (2, 100_003)),
    Case("batch_norm", (100_003, 3)),
    Case("batch_norm", (7, 2, 15_013), channel_axis=1, mask=(7, 1, 15_013)),
    Case("group_norm", (1, 25_013, 8), num_groups=2),
    Case("instance_norm", (1, 2, 317, 317), channel_axis=1),
    Case("batch_norm", (50_021, 2, 2), channel_axis=1),
]
SMALL = [
    Case("layer_norm", (4, 48), mask=(4, 48)),
    Case("add_layer_norm", (4, 768)),
    Case("batch_norm", (64, 19)),
    Case("group_norm", (2, 9, 12), num_groups=3, strided=True),
]


# The accelerators' formulas run here too, and so does plain mode, whose gradients are autodiff's.
every_formula = pytest.mark.parametrize(
    "implementation", ["xla", "cpu", "gpu", "plain", "cuda", "tpu"], indirect=True
)
KINDS = [*SMALL, Case("layer_norm", (3, 1000)), Case("rms_norm", (3, 300)), *LARGE[2:5]]


@pytest.mark.parametrize("case", LARGE + SMALL, ids=repr)
def test_far_from_zero_and_with_an_outlier(case, implementation):
    given = case.inputs()
    for mean in (0, 1e2, -1e4, 1e6):
        check(case, implementation, given=given | {"x": given["x"] + np.float32(mean)})
    # An algorithm that shifts by the first element, or by a sample, fails on one of these.
    for place in (0, given["x"].size // 3, -1):
        x = given["x"].copy()
        x.flat[place] = 1e4
        check(case, implementation, given=given | {"x": x})


@pytest.mark.parametrize("case", [LARGE[0], LARGE[2]], ids=repr)
def test_mean_that_drifts_along_a_set(case, implementation):
    given = case.inputs()
    ramp = np.linspace(1e5, 1e5 + 100, given["x"].size, dtype=np.float32).reshape(case.shape)
    check(case, implementation, given=given | {"x": given["x"] + ramp})


@pytest.mark.parametrize(
    ("case", "dtype"), [(LARGE[0], jnp.float16), (LARGE[2], jnp.bfloat16)], ids=str
)
def test_half_precision_sums_are_wide(case, dtype, implementation):
    given = case.inputs(dtype)
    x = (given["x"].astype(np.float32) * 30 + 300).astype(dtype)
    check(case, implementation, dtype, given | {"x": x})


CONSTANTS = (0.1, 1e6 / 3, -7e12, 1.2345e7, 1.7e9, 1.2345e12, *np.geomspace(1e-3, 1e30, 23))


def check_constants(case, function, dtype=np.float32, constants=CONSTANTS):
    """y is the bias, and dx is the centred cotangent over the root of epsilon."""
    given = {name: v * (name != "residual") for name, v in case.inputs(dtype).items()}
    cotangents = case.cotangents(dtype)
    exact, exact_gradients = case.exact(given | {"x": 0 * given["x"]}, cotangents)
    for value in constants:
        outputs, gradients = function(given | {"x": np.full(case.shape, value, dtype)}, cotangents)
        assert_close(outputs["y"], exact["y"])
        assert_close(gradients["x"] / 1024, exact_gradients["x"] / 1024)  # 1e-3 is sqrt(epsilon)


@pytest.mark.parametrize("case", interpreting(SMALL, SMALL[3]), ids=repr)
def test_constant_sets_give_the_bias(case, implementation):
    interpreted = implementation == "gpu"
    check_constants(
        case, compiled(case, implementation), constants=CONSTANTS[: 3 if interpreted else None]
    )


@every_formula
@pytest.mark.parametrize("case", KINDS, ids=repr)
def test_every_formula_on_hard_data(case, implementation):
    given, rng = case.inputs(), np.random.default_rng(0)
    place = np.linspace(0, 1, given["x"].size, dtype=np.float32).reshape(case.shape)
    rows = np.arange(case.shape[0] * case.shape[1]).reshape(
        *case.shape[:2], *[1] * (place.ndim - 2)
    )
    for x in (
        given["x"] + 1e6,
        np.sort(given["x"], None).reshape(case.shape) * 50 + 1e4,
        given["x"] + 1e5 + 100 * place,
        given["x"] + 1e3 + 50 * (abs(place - 0.5) < 1 / 32),  # a sample may see only the bump
        given["x"] + 1e3 + 50 * (rows % 16 == 7),
        np.where(rng.random(case.shape) < 2 / given["x"].size, 1e4, given["x"]),
    ):
        check(case, implementation, given=given | {"x": x.astype(np.float32)})
    if case.mask:  # hides the first part of each set, which is far from the rest
        hidden = np.broadcast_to(np.arange(case.mask[-1]) < case.mask[-1] // 2, case.mask)
        x = np.where(hidden, given["x"] + 1e4 + 3, given["x"] + 1e4)
        check(case, implementation, given=given | {"x": x, "mask": ~hidden})
    if case.centers:
        check_constants(case, compiled(case, implementation))


@pytest.mark.parametrize("implementation", ["xla", "cuda"], indirect=True)
@pytest.mark.parametrize("case", [KINDS[3], KINDS[4], Case("batch_norm", (3001, 3))], ids=repr)
def test_every_formula_in_half_precision(case, implementation):
    given = case.inputs(jnp.bfloat16)
    x = (given["x"].astype(np.float32) * 30 + 300).astype(jnp.bfloat16)
    check(case, implementation, jnp.bfloat16, given | {"x": x})
    check_constants(case, compiled(case, implementation), jnp.bfloat16)


@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
def test_bfloat16_gradients_of_narrow_and_of_huge_sets(implementation):
    """The GPU's formula leaves the mean in x there, and multiplies x by the square of inv_std."""
    case = Case("batch_norm", (3001, 3))
    given, cotangents = case.inputs(jnp.bfloat16), case.cotangents(jnp.bfloat16)
    narrow = np.full(case.shape, 255.0 * 2**20)
    narrow[:2] -= 2**20  # the next value of bfloat16
    huge = given["x"].astype(np.float64) * 2.0**55
    cotangents["y"] = (cotangents["y"].astype(np.float32) * 2.0**-20).astype(jnp.bfloat16)
    cotangents = {name: each * (name == "y") for name, each in cotangents.items()}
    for x in (narrow, huge):
        arrays = given | {"x": x.astype(jnp.bfloat16)}
        dx = compiled(case, implementation)(arrays, cotangents)[1]["x"]
        exact = case.exact(arrays, cotangents)[1]["x"]
        np.testing.assert_allclose(np.float64(dx), exact, 2.0**-8, 2.0**-13 * abs(exact).max())


@pytest.mark.parametrize("width", [3, 7, 100, 768, 1000, 4099])
def test_tangents_of_constant_and_nearly_constant_rows(width):
    x = np.repeat(np.float32(CONSTANTS)[:, None], width, 1)
    dx = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    push = jax.jit(lambda x: jax.jvp(normjax.layer_norm, (x,), (dx,)))
    y, dy = push(x)
    np.testing.assert_array_equal(y, 0)
    assert_close(dy / 1000, dx - dx.mean(1, keepdims=True, dtype=np.float64))
    x = np.minimum(x, 1e20)
    x[:, 0] = np.nextafter(x[:, 0], np.inf)
    case = Case("layer_norm", x.shape, without=("scale", "bias"))
    assert_close(push(x)[0], case.exact({"x": x - x[:, 1:2]})["y"])


@pytest.mark.parametrize("name", ["jit", "shard_map"])
def test_constant_sets_across_devices(name, implementation):
    case = Case("batch_norm", (1003 * 3, 5), momentum=0)
    mesh = jax.make_mesh(
        (3,), ("a",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:3]
    )
    specs = {n: jax.P("a") if n == "x" else jax.P() for n in case.inputs()}
    norm = case.on(implementation, axis_name="a" if name == "shard_map" else None)
    if name == "shard_map":
        out_specs = {"y": jax.P("a"), "mean": jax.P(), "var": jax.P()}
        norm = jax.shard_map(norm, in_specs=(specs,), out_specs=out_specs)
    with jax.set_mesh(mesh):
        both = jax.jit(with_gradients(norm), in_shardings=(specs, jax.P("a")))
        check_constants(case, both, constants=[c for c in CONSTANTS if c < 1e20])


@every_formula
@pytest.mark.parametrize(
    "case",
    [
        *interpreting(SMALL, SMALL[1]),
        Case("rms_norm", (4, 48)),
        Case("l2_norm", (4, 48)),
        Case("local_response_norm", (4, 48), beta=0.5),
    ],
    ids=repr,
)
def test_overflow_is_never_finite_and_wrong(case, implementation):
    given, cotangents = case.inputs(), case.cotangents()
    for size in (1e15, 2e18, 1e19, 1e25, 5e37):
        huge = given | {"x": given["x"] * np.float32(size)}
        outputs, gradients = compiled(case, implementation)(huge, cotangents)
        exact, exact_gradients = case.exact(huge, cotangents)
        pairs = [(outputs["y"], exact["y"])]
        pairs += [(gradients[name], exact_gradients[name]) for name in gradients]
        for found, wanted in pairs:
            found = np.asarray(found)
            right = np.abs(found - wanted) <= allowed_error(wanted, np.float32)
            assert (right | ~np.isfinite(found)).all(), size
            assert size > 1e15 or right.all()


def test_subnormal_inputs(implementation):
    for case in SMALL:
        given = case.inputs()
        tiny = {n: given[n] * np.float32(1e-41) for n in ("x", "residual") if n in given}
        # With x at 0, dx is 1000 times a difference of cotangents, so it has their error.
        outputs, gradients = compiled(case, implementation)(given | tiny, case.cotangents())
        exact, exact_gradients = case.exact(given | tiny, case.cotangents())
        assert_close(outputs, exact)
        assert_close(gradients["x"] / 1000, exact_gradients["x"] / 1000)


def test_subnormal_moving_variance(implementation):
    case = Case("batch_norm", (5, 3), training=False)
    var = np.float32([6e-45, 0, 1e-39])
    check(case, implementation, given=case.inputs() | {"var": var})


def test_subnormal_float16_is_read_and_written(implementation):
    x = np.float16([[-6e-8, 0, 6e-8] * 7])
    y = normjax.mean_std_norm(x, epsilon=0, implementation=implementation)
    np.testing.assert_array_equal(y, np.float16([[-1.2247, 0, 1.2247] * 7]))
    scale = np.full(21, 1e-6, np.float32)
    y = normjax.layer_norm(x, scale, epsilon=0, implementation=implementation)
    np.testing.assert_array_equal(y, np.float16([[-1.2247e-6, 0, 1.2247e-6] * 7]))


@pytest.mark.parametrize(
    "case",
    [
        Case("local_response_norm", (2, 70), alpha=1),
        Case("local_response_norm", (70, 9), axis=0, size=21, alpha=1),
        Case("local_response_norm", (9, 11, 3), axis=(0, 1), size=3, alpha=1),
    ],
    ids=repr,
)
def test_response_window_forgets_a_large_value(case, implementation):
    x = case.inputs()["x"]
    x.flat[4] = 1e8
    check(case, implementation, given={"x": x})
