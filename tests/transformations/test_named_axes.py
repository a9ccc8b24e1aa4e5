"""Statistics pooled over a named axis, under `shard_map`, `pmap` and `vmap`."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import normjax
from tests.functions.cases import Case, assert_close, with_gradients
from tests.transformations.norms import BATCH, NORMS, collectives, in_rotation, short


def mesh_of(size, axis_type=AxisType.Auto):
    return jax.make_mesh((size,), ("i",), (axis_type,), devices=jax.devices("cpu")[:size])


def by_shard_map(function):
    """Maps over the leading axis of every argument, as `pmap` does."""

    def on_shard(*args):
        results = function(*jax.tree.map(lambda each: each[0], args))
        return jax.tree.map(lambda each: each[None], results)

    def mapped(*args):
        mesh = mesh_of(len(jax.tree.leaves(args)[0]))
        return jax.shard_map(on_shard, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(*args)

    return jax.jit(mapped)


MAPS = {
    "shard_map": by_shard_map,
    "pmap": lambda function: jax.pmap(function, "i"),
    "vmap": lambda function: jax.jit(jax.vmap(function, axis_name="i")),
}


def stack(trees):
    return jax.tree.map(lambda *values: np.stack(values), *trees)


def check_pooled(case, name, implementation, groups, axis=0, shift=0):
    """Four devices each hold one `case`, and a group's are joined along `axis` for the formula."""
    shared = case.inputs()
    divided = ("x", "residual", "mask")
    parts = [
        shared | {n: v for n, v in case.inputs(seed=seed).items() if n in divided}
        for seed in range(4)
    ]
    for index, part in enumerate(parts):
        part["x"] = part["x"] + np.float32(shift + index)
    cotangents = [case.cotangents(seed=seed + 4) for seed in range(4)]
    norm = case.on(implementation, axis_name="i", axis_index_groups=groups)
    found = jax.device_get(MAPS[name](with_gradients(norm))(stack(parts), stack(cotangents)))

    for group in groups or [[0, 1, 2, 3]]:
        given = shared | {
            n: np.concatenate([parts[i][n] for i in group], axis) for n in divided if n in shared
        }
        dy = {n: np.concatenate([cotangents[i][n] for i in group], axis) for n in cotangents[0]}

        def join(name, values, group=group):
            if name in ("scale", "bias"):
                return values[group].sum(0)
            return (
                values[group[-1]]
                if name in ("mean", "var")
                else np.concatenate(values[group], axis)
            )

        joined = tuple({n: join(n, v) for n, v in each.items()} for each in found)
        assert_close(joined, case.but(shape=given["x"].shape).exact(given, dy))


@pytest.mark.parametrize("groups", [None, [[0, 3], [2, 1]]], ids=["all", "groups"])
@pytest.mark.parametrize("name", MAPS)
def test_batch_norm_far_from_zero(name, groups, implementation):
    check_pooled(BATCH, name, implementation, groups, shift=1e6)


@in_rotation(
    MAPS,
    1,
    [
        Case("add_rms_norm", (3, 5), without=("scale",)),
        Case("group_norm", (2, 3, 4), num_groups=2, mask=(2, 3, 1), activation="silu"),
        Case("layer_norm", (3, 5), without=("scale", "bias")),
        Case("instance_norm", (2, 3, 4)),
    ],
)
def test_other_norms_pool_too(name, case, implementation):
    check_pooled(case, name, implementation, None, axis=1)


@in_rotation(["pmap"], 3, NORMS[1:])
def test_pmap_without_pooling(name, case, implementation):
    parts = [(case.inputs(seed=seed), case.cotangents(seed=seed + 2)) for seed in range(2)]
    found = MAPS[name](with_gradients(case.on(implementation)))(*stack(parts))
    assert_close(found, stack([case.exact(*part) for part in parts]))


@pytest.mark.parametrize("name", MAPS)
def test_devices_count_by_their_valid_elements(name, implementation):
    x = np.float32([[0, 0, 0], [8, 5, 5], [np.nan, np.inf, 7]])[..., None]
    mask = np.array([[1, 1, 1], [1, 0, 0], [0, 0, 0]], bool)[..., None]

    def train(x, mask):
        return normjax.batch_norm(
            x, training=True, momentum=0, mask=mask, axis_name="i", implementation=implementation
        )

    for devices in (2, 3):
        y, moving = MAPS[name](train)(x[:devices], mask[:devices])
        np.testing.assert_array_equal(np.asarray(moving)[..., 0].T, [[2, 12]] * devices)
        assert np.isfinite(y).all()


@pytest.mark.filterwarnings("error")
def test_one_value_on_each_device_is_no_cause_for_a_warning():
    train = jax.vmap(lambda x: normjax.batch_norm(x, training=True, axis_name="i"), axis_name="i")
    np.testing.assert_allclose(train(np.float32([[[1]], [[3]]]))[0].ravel(), [-1, 1], atol=1e-5)


def test_only_training_needs_the_named_axis():
    case = Case("batch_norm", (3, 4), training=False, axis_name="i", axis_index_groups=[[0], [1]])
    assert_close(case.call(case.inputs()), case.exact(case.inputs()))
    with pytest.raises(NameError, match="unbound axis name: i"):
        jax.eval_shape(case.but(training=True, axis_index_groups=None).call, case.inputs())


def test_vmap_inside_shard_map_pools_over_both(implementation):
    case = Case("batch_norm", (24, 4))
    given, cotangents = case.inputs(), case.cotangents()
    norm = Case("batch_norm", (3, 4)).on(implementation, axis_name=("j", "i"))
    axes = dict.fromkeys(given) | {"x": 0}
    in_specs = {name: P("i") if name == "x" else P() for name in given}
    mapped = jax.shard_map(
        jax.vmap(norm, (axes,), {"y": 0, "mean": None, "var": None}, axis_name="j"),
        mesh=mesh_of(4),
        in_specs=(in_specs,),
        out_specs={"y": P("i"), "mean": P(), "var": P()},
    )

    def whole(given):
        outputs = mapped(given | {"x": given["x"].reshape(8, 3, 4)})
        return outputs | {"y": outputs["y"].reshape(24, 4)}

    assert_close(jax.jit(with_gradients(whole))(given, cotangents), case.exact(given, cotangents))


@pytest.mark.parametrize("case", [Case("batch_norm", (64, 9, 5)), BATCH], ids=["whole", "masked"])
@pytest.mark.parametrize("name", ["automatic", "explicit", "shard_map"], ids=short)
def test_two_all_reduces_forward_and_one_backward(name, case, implementation):
    mesh = mesh_of(4, AxisType.Explicit if name == "explicit" else AxisType.Auto)
    given, cotangents = case.inputs(), case.cotangents()
    specs = {n: P("i") if n in ("x", "mask") else P() for n in given}
    given = jax.device_put(given, {n: NamedSharding(mesh, spec) for n, spec in specs.items()})
    cotangents = jax.device_put(cotangents, NamedSharding(mesh, P("i")))
    norm = case.on(implementation)
    if name == "shard_map":
        out_specs = {"y": P("i"), "mean": P(), "var": P()}
        norm = case.on(implementation, axis_name="i")
        norm = jax.shard_map(norm, mesh=mesh, in_specs=(specs,), out_specs=out_specs)
    with jax.set_mesh(mesh):
        forward = collectives(jax.jit(norm).lower(given).compile().as_text())
        both = jax.jit(with_gradients(norm)).lower(given, cotangents).compile().as_text()
    both = collectives(both)
    assert {kind for kind, _ in both} == {"all-reduce"}
    assert len(forward) <= 2
    assert len(both) <= len(forward) + 1
    assert sum(size for _, size in both) <= 8 * case.shape[-1]


@pytest.mark.parametrize("name", MAPS)
@pytest.mark.parametrize("center", [False, True])
def test_each_device_may_have_its_own_epsilon(name, center, implementation):
    x, residual, weights = np.random.default_rng(0).normal(size=(3, 4, 2, 8)).astype(np.float32)
    epsilon = np.float32([0.1, 1, 3, 10])
    norm = normjax.add_layer_norm if center else normjax.add_rms_norm

    def on_device(x, residual, epsilon):
        return norm(x, residual, epsilon=epsilon, axis_name="i", implementation=implementation)[0]

    def formula(x, residual, epsilon):
        total = x + residual
        if center:
            total -= total.mean((0, 2), keepdims=True)
        return total / ((total**2).mean((0, 2), keepdims=True) + epsilon[:, None, None]) ** 0.5

    def value_and_gradients(function):
        y, pull_back = jax.vjp(function, x, residual, epsilon)
        return y, pull_back(weights)

    assert_close(value_and_gradients(MAPS[name](on_device)), value_and_gradients(jax.jit(formula)))
