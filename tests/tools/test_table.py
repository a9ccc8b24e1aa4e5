"""Every layer against every tool, in both frameworks and every arrangement.

Each test is one tool's column. It runs the tool once, and checks every row against `rows.py`.
"""

import contextlib
import inspect
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx

import normjax.linen
import normjax.nnx
from normjax import interop
from normjax.optim import weight_decay_mask
from tests.layers.helpers import sample
from tests.tools.models import ARRANGEMENTS, DEPTH, LinenCase, NnxCase, address, leaves
from tests.tools.rows import CHANNELS, MOMENTUM, ROWS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Sharding info")


@pytest.fixture(params=ARRANGEMENTS)
def arrangement(request):
    mesh = jax.make_mesh((2,), ("model",), axis_types=(jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh) if request.param == "partitioned" else contextlib.nullcontext():
        yield request.param


@pytest.fixture(params=[NnxCase, LinenCase], ids=["nnx", "linen"])
def case(request, arrangement):
    return request.param.make(arrangement)


@pytest.fixture
def batches(arrangement):
    dtype = jnp.bfloat16 if arrangement == "bfloat16" else np.float32
    return [(sample((4, 3, CHANNELS), seed=seed) + seed).astype(dtype) for seed in range(2)]


class Cell:
    """One row's layer, or one member of its stack, with the variables that it had at first."""

    def __init__(self, case, name, index):
        self.name, self.row, self.index = name, ROWS[name], index
        self.path = f"block.{name}.layer"
        self.prefix = ".".join(["block", *map(str, index), name])
        self.calls = 2 if case.arrangement == "shared" else 1
        # A few roundings in each of two layers.
        dtype = jnp.bfloat16 if case.arrangement == "bfloat16" else jnp.float32
        self.tolerance = (4 if dtype == jnp.bfloat16 else 64) * float(jnp.finfo(dtype).eps)
        found = leaves(case.state)
        self.before, self.start = self.variables(found, "before"), self.variables(found)

    def variables(self, found, module="layer"):
        own = {key[2]: leaf for key, leaf in found.items() if key[:2] == (self.name, module)}
        return {name: np.asarray(leaf, np.float64)[self.index] for name, leaf in own.items()}

    def input(self, x):
        return np.asarray(x, np.float64) @ self.before["kernel"] + self.before["bias"]

    def check(self, actual, expected):
        assert jax.tree.structure(actual) == jax.tree.structure(expected), self.prefix
        for (keys, ours), theirs in zip(
            jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
        ):
            ours, atol = np.asarray(ours, np.float64), self.tolerance * np.abs(theirs).max()
            assert ours.shape == np.shape(theirs), (self.prefix, keys)
            np.testing.assert_allclose(ours, theirs, 0, atol, err_msg=f"{self.prefix} {keys}")


def cells_of(case):
    indices = [(i,) for i in range(DEPTH)] if case.arrangement in ("scan", "vmap") else [()]
    return [Cell(case, name, index) for name in ROWS for index in indices]


def check_inference(cells, outputs, x):
    for cell in cells:
        y = np.asarray(outputs[cell.name])[cell.index]
        cell.check(y, cell.row.inference(cell.input(x), cell.start))


def types(case):
    return {key: (leaf.shape, leaf.dtype) for key, leaf in leaves(case.state).items()}


def pytorchs_state_dict(case, cells):
    state_dict = {}
    for cell in cells:
        state_dict[f"{cell.prefix}.before.weight"] = cell.before["kernel"].T
        state_dict[f"{cell.prefix}.before.bias"] = cell.before["bias"]
        has_twin = case.arrangement == "shared" and isinstance(case, NnxCase)
        for module in ("layer", "twin") if has_twin else ("layer",):
            for name, tensor in cell.row.to_torch(cell.start).items():
                state_dict[f"{cell.prefix}.{module}.{name}"] = tensor
    return state_dict


def blank(state):
    return jax.tree.map(lambda x: jax.device_put(np.zeros(x.shape, x.dtype), x.sharding), state)


@pytest.mark.parametrize(("api", "module"), [(normjax.nnx, nnx.Module), (normjax.linen, nn.Module)])
def test_every_layer_has_a_row_here_and_in_the_docs(api, module):
    public = [getattr(api, name) for name in api.__all__]
    layers = {cls.__name__ for cls in public if inspect.isclass(cls) and issubclass(cls, module)}
    assert layers == set(ROWS)
    page = (Path(__file__).parents[2] / "docs" / "training-tools.md").read_text()
    table = page.partition("## What each tool does to each layer")[2]
    first_cells = "".join(line.split("|")[1] for line in table.splitlines() if line[:1] == "|")
    assert [name for name in layers if f"`{name}`" not in first_cells] == []


def test_the_tools_refuse_a_layer_that_was_never_declared():
    new = type(nnx.Module)("NewNorm", (normjax.nnx.LayerNorm,), {"__module__": "normjax.nnx._new"})
    with pytest.raises(TypeError, match=r"what to do with a NewNorm.*kinds\.py"):
        normjax.nnx.freeze(new(2, rngs=nnx.Rngs(0)))


def test_load(case, batches):
    cells, before = cells_of(case), leaves(case.state)
    state_dict = pytorchs_state_dict(case, cells)
    case.state = blank(case.state)
    if isinstance(case, NnxCase):
        report = interop.load_torch_model(case.model, state_dict)
    else:
        with pytest.warns(UserWarning, match="with unbiased_moving_var=True for `block.BatchNorm"):
            case.state, report = interop.load_torch_variables(
                *case.arguments, state_dict, batches[0]
            )
    after = leaves(case.state)
    for cell in cells:
        cell.check(cell.variables(after, "before"), cell.before)
        cell.check(cell.variables(after), cell.start)
        changed = {"unbiased_moving_var": True} if cell.row.statistics == "moving" else None
        assert report.settings.get(cell.path) == changed
    for key, old in before.items():
        assert (after[key].dtype, after[key].sharding) == (old.dtype, old.sharding), key


def test_export(case, batches):
    cells = cells_of(case)
    if isinstance(case, NnxCase):
        state_dict, _ = interop.export_torch_model(case.model)
    else:
        state_dict, _ = interop.export_torch_variables(*case.arguments, batches[0])
    cells[0].check(state_dict, pytorchs_state_dict(case, cells))


def test_settings(case):
    if isinstance(case, LinenCase):
        with pytest.raises(TypeError, match="fields hold its settings"):
            interop.norm_settings(case.model)
        return
    fresh = NnxCase.make(case.arrangement)
    for cell in cells_of(case):
        assert interop.norm_settings(case.model).get(cell.path, {}) == cell.row.settings
    for name, row in ROWS.items():
        for setting, value in row.settings.items():
            other = not value if isinstance(value, bool) else value / 2
            setattr(case.model.block[name].layer, setting, other)
    saved = json.dumps(interop.norm_settings(case.model))
    interop.restore_norm_settings(fresh.model, json.loads(saved))
    assert nnx.graphdef(fresh.model) == nnx.graphdef(case.model)


def test_freeze(case, batches):
    cells, before = cells_of(case), types(case)
    case.change("freeze")
    check_inference(cells, case.run(batches[0], train=True), batches[0])
    case.change("unfreeze")
    assert types(case) == before
    after = leaves(case.state)
    for cell in cells:
        cell.check(cell.variables(after), cell.start)


def test_accumulate(case, batches):
    cells, before = cells_of(case), types(case)
    case.change("accumulate", len(batches) * cells[0].calls)
    for x in batches:
        case.run(x, train=True)
    case.change("accumulate", 1)
    assert types(case) == before

    after = leaves(case.state)
    for cell in cells:
        seen = cell.input(np.concatenate(batches * cell.calls)).reshape(-1, CHANNELS)
        actual, expected, start = cell.variables(after), dict(cell.start), cell.start
        if cell.row.statistics == "moving":
            expected["mean"] = MOMENTUM * start["mean"] + (1 - MOMENTUM) * seen.mean(0)
            expected["var"] = MOMENTUM * start["var"] + (1 - MOMENTUM) * seen.var(0)
        elif cell.row.statistics == "running":
            count = start["count"] + len(seen)
            mean = (start["count"] * start["mean"] + seen.sum(0)) / count
            squares = start["count"] * (start["var"] + start["mean"] ** 2) + (seen**2).sum(0)
            expected = {"count": count, "mean": mean, "var": squares / count - mean**2}
            actual = {name: actual[name] for name in expected}
        cell.check(actual, expected)


def test_recalibrate(case, batches):
    cells, before = cells_of(case), types(case)

    def stale(keys, leaf):
        is_stale = address(keys)[2] in ("u", "sigma")
        return jax.device_put(np.ones_like(leaf), leaf.sharding) if is_stale else leaf

    case.state = jax.tree.map_with_path(stale, case.state)
    case.recalibrate(batches)
    assert types(case) == before
    after = leaves(case.state)
    for cell in cells:
        seen, expected = cell.input(np.concatenate(batches)), dict(cell.start)
        if cell.row.statistics == "moving":
            expected |= {"mean": seen.mean((0, 1)), "var": seen.var((0, 1))}
        actual = cell.variables(after)
        if "u" in actual:
            actual["u"] = np.abs(actual["u"])
        cell.check(actual, expected)


def test_diagnose(case, batches):
    report = case.api.diagnose(*case.arguments, batches, show=False)
    for cell in cells_of(case):
        found = [each for each in report.layers if each.path == cell.path and each.channels]
        assert bool(found) == cell.row.diagnosed, cell.path
        if cell.row.statistics:
            (layer,) = [each for each in found if each.index in (None, *cell.index)]
            seen = cell.input(np.concatenate(batches))
            cell.check([layer.mean, layer.moving_var], [seen.mean((0, 1)), cell.start["var"]])


def test_fold(case, batches):
    cells = cells_of(case)
    case.replace(case.api.fold_batch_norm(*case.arguments, batches[0]))
    check_inference(cells, case.run(batches[0]), batches[0])
    after = leaves(case.state)
    for cell in cells:
        if cell.row.statistics == "moving":
            assert cell.variables(after).keys() <= {"folded"}, cell.path
        else:
            cell.check(cell.variables(after), cell.start)


def test_bake(case, batches):
    cells, example = cells_of(case), batches[:1] if isinstance(case, LinenCase) else ()
    case.replace(case.api.bake_weights(*case.arguments, *example))
    check_inference(cells, case.run(batches[0]), batches[0])
    after = leaves(case.state)
    for cell in cells:
        actual, expected = cell.variables(after), cell.start
        if cell.row.wraps:
            actual.pop("baked", None)
            kernel = cell.row.inference(np.eye(CHANNELS), expected) - expected["bias"]
            expected = {"kernel": kernel, "bias": expected["bias"]}
        cell.check(actual, expected)


def test_convert(case, batches):
    flaxs = type(case).make(case.arrangement, use_flaxs=True)
    # Given an example, it would warn of any norm that still computes Flax's own formula.
    flaxs.model = case.api.convert(flaxs.model, batches[0])
    check_inference(cells_of(case), flaxs.run(batches[0]), batches[0])
    assert types(flaxs) == types(case)


def test_weight_decay_mask(case, batches):
    example = batches[:1] if isinstance(case, LinenCase) else ()
    mask = leaves(weight_decay_mask(case.model, *example)(case.parameters))
    assert mask.keys() == leaves(case.parameters).keys()
    for (name, module, variable), decays in mask.items():
        is_linear = module == "before" or (ROWS[name].wraps and variable != "scale")
        assert decays is is_linear, (name, module, variable)


def test_orbax(case, tmp_path):
    fresh = type(case).make(case.arrangement)
    case.change("accumulate", 2)
    case.change("freeze")
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "run", case.state)
        checkpointer.wait_until_finished()
        if isinstance(case, NnxCase):
            fresh.change("accumulate", 2)
            fresh.state = blank(fresh.state)
            fresh.state = checkpointer.restore(tmp_path / "run", fresh.state)
        else:
            saved = checkpointer.restore(tmp_path / "run")
            fresh.state = normjax.linen.restore(blank(fresh.state), saved)
    assert types(fresh) == types(case)
    np.testing.assert_equal(*(jax.device_get(leaves(each.state)) for each in (fresh, case)))


def test_pickle(case, batches):
    cells = cells_of(case)
    case.change("freeze")
    check_inference(cells, pickle.loads(pickle.dumps(case)).run(batches[0], train=True), batches[0])
