"""Each transformation of a norm equals the same transformation of its formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import normjax
from tests.functions.cases import Case, assert_close, with_gradients
from tests.transformations.norms import (
    ADD_RMS,
    BATCH,
    GROUP,
    INFERENCE,
    LAYER,
    NORMS,
    RESPONSE,
    in_rotation,
    kernel_calls,
    matches_plain,
    run,
    short,
    variables_of,
)


def inputs(case, dtype, seed=0):
    """The same float32 numbers in either dtype."""
    given = case.inputs(seed=seed)
    return {name: v if name == "mask" else v.astype(dtype) for name, v in given.items()}


def stacked(case, dtype, names):
    """Inputs with three versions of each named one, and `in_axes` to match."""
    versions = [inputs(case, dtype, seed) for seed in range(3)]
    axes = {name: 1 if name in names else None for name in versions[0]}
    mapped = {name: np.stack([v[name] for v in versions], 1) for name in names if name in axes}
    return versions[0] | mapped, axes


def loss_of(norm):
    """A scalar that depends on every output, moving statistics included, and not linearly."""
    return lambda given: sum(jnp.sin(each).mean() for each in norm(given).values())


def grad(function, given):
    return jax.grad(lambda variables: function(given | variables))(variables_of(given))


def jvp(norm, case, dtype):
    def push(given, dots):
        return jax.jvp(lambda v: norm(given | v), (variables_of(given),), (dots,))

    return run(push, inputs(case, dtype), variables_of(inputs(case, dtype, 1)))


def linearize_and_transpose_twice(norm, case, dtype):
    def linear(given, dots):
        outputs, push = jax.linearize(lambda v: norm(given | v), variables_of(given))
        pull = jax.linear_transpose(push, dots)
        return push(dots), pull(outputs), jax.linear_transpose(pull, outputs)((dots,))

    return run(linear, inputs(case, dtype), variables_of(inputs(case, dtype, 1)))


def jacobians(norm, case, dtype):
    def both(given):
        def corner(x):
            return norm(given | {"x": given["x"].at[:2, :2].set(x)})["y"][:2, :2]

        return [each(corner)(given["x"][:2, :2]) for each in (jax.jacfwd, jax.jacrev)]

    return run(both, inputs(case, dtype))


def hessian(norm, case, dtype):
    def of_corner(given):
        def loss(v):
            return loss_of(norm)(given | v | {"x": given["x"].at[0, :2].set(v["x"])})

        return jax.hessian(loss)({n: given[n] for n in case.parameters} | {"x": given["x"][0, :2]})

    return run(of_corner, inputs(case, dtype))


def gradient_penalty(norm, case, dtype):
    def penalty(given):
        return jnp.square(grad(loss_of(norm), given)["x"]).sum() * given["x"].size

    return run(lambda given: grad(penalty, given), inputs(case, dtype))


def grad_of_jvp(norm, case, dtype):
    def slope(given):
        return jax.jvp(lambda x: loss_of(norm)(given | {"x": x}), (given["x"],), (given["x"] ** 2,))

    return run(lambda given: grad(lambda g: slope(g)[1], given), inputs(case, dtype))


def vmap_both_ways(norm, given, axes):
    def both(given):
        inside = jax.vmap(lambda g: (norm(g), grad(loss_of(norm), g)), (axes,))(given)
        return inside, grad(loss_of(jax.vmap(norm, (axes,))), given)

    return run(both, given)


def vmap_over_inputs(norm, case, dtype):
    return vmap_both_ways(norm, *stacked(case, dtype, ("x", "mask")))


def vmap_over_parameters(norm, case, dtype):
    names = (*case.parameters[-1:], "var") if case.parameters else ("x",)
    return vmap_both_ways(norm, *stacked(case, dtype, names))


def vmap_twice(norm, case, dtype):
    given, axes = stacked(case, dtype, ("scale", "bias", "residual", "mean", "x"))
    outer = dict.fromkeys(axes) | {"x": 0}
    given["x"] = np.stack([given["x"], given["x"][::-1]])
    return vmap_both_ways(jax.vmap(norm, (axes,)), given, outer)


def scan_with_checkpoint(norm, case, dtype):
    """The output, and batch norm's moving statistics, are the next step's input."""

    @jax.checkpoint
    def step(given, _):
        outputs = norm(given)
        carried = {name: outputs[name] for name in ("mean", "var") if name in outputs}
        return given | carried | {"x": given["x"] + outputs["y"] / 2}, outputs

    def steps(given):
        return lax.scan(step, given, length=3)[1]

    return run(lambda given: grad(loss_of(steps), given), inputs(case, dtype))


def cond_in_vmap(norm, case, dtype):
    def branch(given):
        return lax.cond(given["x"].ravel()[0] > 0.7, loss_of(norm), lambda g: g["x"].sum(), given)

    given, axes = stacked(case, dtype, ("x",))
    return run(jax.vmap(lambda g: grad(branch, g), (axes,)), given)


TRANSFORMATIONS = {
    each.__name__: each
    for each in (
        jvp,
        linearize_and_transpose_twice,
        jacobians,
        hessian,
        gradient_penalty,
        grad_of_jvp,
        vmap_over_inputs,
        vmap_over_parameters,
        vmap_twice,
        scan_with_checkpoint,
        cond_in_vmap,
    )
}


@in_rotation(TRANSFORMATIONS, 3)
def test_equals_the_formula(name, case, implementation):
    # Second derivatives and chains of small sets are ill-conditioned: float32 would blur them.
    fragile = ("hessian", "gradient_penalty", "grad_of_jvp", "scan_with_checkpoint")
    dtype = np.float64 if name in fragile else np.float32
    matches_plain(TRANSFORMATIONS[name], case, implementation, dtype)


def epsilon_and_statistics(norm, case, dtype):
    names = ("epsilon", "mean", "var") if case.norm == "batch_norm" else ("epsilon",)

    def gradients(given, epsilon):
        given = given | {"epsilon": epsilon}
        return jax.grad(lambda v: loss_of(norm)(given | v))({n: given[n] for n in (*names, "x")})

    return run(jax.vmap(gradients, (None, 0)), inputs(case, dtype), np.array([0.125, 2], dtype))


@pytest.mark.parametrize("case", [LAYER, INFERENCE, BATCH], ids=short)
def test_mapped_epsilon_and_gradients_of_epsilon_and_statistics(case, implementation):
    matches_plain(epsilon_and_statistics, case, implementation)


def gradient_of_every_output(norm, case, dtype):
    return run(lambda given: grad(loss_of(norm), given), inputs(case, dtype))


def test_the_statistics_gradients_reach_a_gate_that_comes_first(implementation):
    case = Case("batch_norm", (6, 4), arrays={"gate": None}, gate_first=True, momentum=0.25)
    matches_plain(gradient_of_every_output, case, implementation)


def test_vmap_over_the_mask_alone(implementation):
    given, axes = stacked(GROUP, np.float32, ("mask",))
    both = jax.vmap(with_gradients(GROUP.on(implementation)), (axes, None))
    found = run(both, given, GROUP.cotangents())
    each = [
        GROUP.exact(given | {"mask": m}, GROUP.cotangents()) for m in given["mask"].swapaxes(0, 1)
    ]
    assert_close(found, jax.tree.map(lambda *values: np.stack(values), *each))


@pytest.mark.parametrize("used", ["y", "total"])
def test_one_result_of_an_add_form_unused(used, implementation):
    given, cotangents = ADD_RMS.inputs(), ADD_RMS.cotangents()
    found = run(with_gradients(ADD_RMS.on(implementation)), given, {used: cotangents[used]})
    assert_close(found, ADD_RMS.exact(given, {n: v * (n == used) for n, v in cotangents.items()}))


MODES = {
    "eager": lambda: jax.check_tracer_leaks(True),
    "disable_jit": jax.disable_jit,
    "debug_nans": lambda: jax.debug_nans(True),
}


@in_rotation(MODES, 3, [BATCH, GROUP, ADD_RMS, RESPONSE], interpreted=[("eager", ADD_RMS)])
def test_without_an_outer_jit(name, case, implementation):
    given, cotangents = case.inputs(), case.cotangents()
    if "mask" in given:
        given["x"] = np.where(given["mask"], given["x"], np.float32("nan"))
    on_device = jax.device_put(given)
    with MODES[name]():
        found = with_gradients(case.on(implementation))(on_device, cotangents)
    assert_close(found, case.exact(given, cotangents))


@pytest.mark.parametrize("case", NORMS, ids=short)
def test_types_under_x64_and_strict_promotion(case, implementation, x64):
    for dtype in (jnp.bfloat16, np.float32):
        given, cotangents = case.inputs(dtype), case.cotangents(dtype)
        both = with_gradients(case.on(implementation))
        with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
            jax.jit(both).lower(given, cotangents)  # the back ends are traced only now
            outputs, gradients = jax.eval_shape(both, given, cotangents)
        for name, value in (*outputs.items(), *gradients.items()):
            like = given.get(name, given["x"])
            assert (value.shape, value.dtype) == (like.shape, like.dtype)


@pytest.mark.parametrize("case", [BATCH, ADD_RMS, RESPONSE], ids=short)
def test_donated_buffers(case, implementation):
    given, cotangents = case.inputs(), case.cotangents()
    donated = jax.tree.map(jnp.array, (variables_of(given), cotangents))
    both = with_gradients(case.on(implementation))
    found = jax.jit(lambda v, c: both(given | v, c), donate_argnums=(0, 1))(*donated)
    assert donated[0]["x"].is_deleted()
    assert_close(found, case.exact(given, cotangents))


def test_vmap_of_nothing(implementation):
    gradient = jax.grad(lambda x: normjax.layer_norm(x, implementation=implementation).sum())
    assert jax.vmap(gradient)(np.zeros((0, 3), np.float32)).shape == (0, 3)


@pytest.mark.parametrize("implementation", ["cpu"], indirect=True)
@pytest.mark.parametrize("case", [c for c in NORMS if not c.infers], ids=short)
def test_reverse_mode_runs_each_kernel_once_by_default(case, implementation):
    lowered = jax.jit(with_gradients(case.call)).lower(case.inputs(), case.cotangents())
    assert [len(calls) for calls in kernel_calls(lowered.compile().as_text())] == [1, 1]


@pytest.mark.parametrize("implementation", ["cpu"], indirect=True)
@pytest.mark.parametrize("case", [Case("batch_norm", (8, 4)), LAYER, RESPONSE], ids=short)
def test_backward_kernel_runs_under_scan_checkpoint_and_vmap(case, implementation):
    def loss(given):
        step = jax.checkpoint(lambda x, _: (case.call(given | {"x": x})["y"], None))
        return jax.vmap(lambda x: lax.scan(step, x, length=3)[0])(given["x"]).sum()

    given = case.inputs() | {"x": np.ones((2, *case.shape), np.float32)}
    text = jax.jit(lambda given: grad(loss, given)).lower(given).compile().as_text()
    assert len(kernel_calls(text)[1]) == 1
    assert "sqrt" not in text  # no plain formula runs beside the kernels


@pytest.mark.filterwarnings("error")
def test_float64_inside_a_float32_program(implementation):
    # Only float64 can hold these differences, and only the block below has it.
    x = np.float32([[1, 2, 4, 8], [3, 1, 0, 2]])

    def far(norm):
        def loss(x):
            with jax.enable_x64():
                y = norm(x.astype(jnp.float64) + 1e9).astype(jnp.float32)
            return (y**3).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(loss)))(x)

    ours = far(lambda x: normjax.layer_norm(x, implementation=implementation))
    expected = jax.vmap(jax.value_and_grad(lambda x: (((x - x.mean()) / x.std()) ** 3).sum()))(x)
    assert_close(ours, expected)
