"""The user's model and a regression, the newer norms, and the diagnosis in a summary."""

import csv
import math
import typing

import jax
import numpy as np
import pytest
from flax import nnx

import normjax.nnx
from normjax.studies import Mlp, RunFolder, load_data, load_model, main
from normjax.studies._config import FactoryModel, ImageNorm
from normjax.studies._models import build_network
from normjax.studies._models.network import Shapes

NET = """\
from flax import nnx


def make(norm, input_shape, outputs, rngs, width):
    return nnx.Sequential(
        norm(nnx.Linear(input_shape[0], width, rngs=rngs)),
        nnx.tanh,
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(width, outputs, rngs=rngs),
    )
"""
CONFIG = """\
data = {kind = "csv", path = "houses.csv", label = "price", task = "regression"}
train = {steps = 40, evaluations = 2, batch_size = 16, learning_rate = 0.05}

[model]
factory = "net.py:make"
options.width = 8
norm = "batch"
"""


def prepare(folder, net=NET):
    area, town = np.random.RandomState(0).uniform(50, 90, 80), np.arange(80) % 2
    rows = [
        f"{a:.1f},{'AB'[t]},{900 * a + 9000 * t:.0f}\n" for a, t in zip(area, town, strict=True)
    ]
    (folder / "houses.csv").write_text("area,town,price\n" + "".join(rows))
    (folder / "net.py").write_text(net)
    (folder / "study.toml").write_text(CONFIG)
    return [str(folder / "study.toml"), f"--out={folder / 'run'}"]


def trained(path):
    run = RunFolder.open(path)
    return run, load_data(run.config.data), list(csv.DictReader((path / "summary.csv").open()))


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    assert main([*prepare(folder), "--set=model.momentum=[0.5, 1.0]"]) == 0
    return trained(folder / "run")


def test_the_scores_of_a_regression_are_those_of_its_model(swept):
    run, data, (row, _) = swept
    model = load_model(run, run.config.trials()[0], data)
    predicted = data.in_label_units(jax.jit(model.__call__)(data.test.inputs))
    prices = data.in_label_units(data.test.labels)
    error = np.mean((predicted - prices) ** 2)
    assert prices.min() > 45_000
    assert float(row["test_rmse_mean"]) == pytest.approx(math.sqrt(error), rel=1e-4)
    assert float(row["test_r2_mean"]) == pytest.approx(1 - error / prices.var(), rel=1e-4)
    assert float(row["test_r2_mean"]) > 0.8
    assert model.layers[2].rngs.count[...] == 40  # Dropout drew anew in each step.


def test_only_the_setting_whose_modes_disagree_is_diagnosed(swept):
    run, _, rows = swept
    assert [row["model.momentum"] for row in rows] == ["0.5", "1.0"]
    scores, diagnosis = (run.path / "summary.md").read_text().split("## Training and inference")
    assert "With one seed, any difference may be chance" in scores and "Best" not in scores
    assert "momentum = 1.0" in diagnosis and "momentum = 0.5" not in diagnosis
    assert "layers.0.layers.1" in diagnosis and "never-updated" in diagnosis
    assert "- Column 'town': 2 categories" in diagnosis


def test_a_changed_factory_is_noticed(swept, capsys):
    (swept[0].path.parent / "net.py").write_text(NET + "# edited\n")
    assert main([str(swept[0].path), "--check"]) == 0
    assert "Since this run started, net.py" in capsys.readouterr().out


def test_the_newer_norms_train_and_are_saved(tmp_path):
    norms = "--set=model.norm=[batch-renorm, running, weight, spectral]"
    keys = ["model.debias=true", "model.r_max=2", "train.weight_decay=0.01"]
    assert main([*prepare(tmp_path), norms, *(f"--set={key}" for key in keys)]) == 0
    run, data, rows = trained(tmp_path / "run")
    assert [float(row["test_r2_mean"]) > 0.5 for row in rows] == [True] * 4
    renorm, running, weight, spectral = (
        load_model(run, t, data).layers[0] for t in run.config.trials()
    )
    assert (renorm.layers[1].r_max, renorm.layers[1].debias) == (2, True)
    assert isinstance(running.layers[1], normjax.nnx.RunningNorm)
    assert isinstance(spectral, normjax.nnx.SpectralNorm)
    assert all((scale[...] != 1).all() for scale in weight.scales.values())


OVERFLOWS = """\
import jax.numpy as jnp
from flax import nnx


class make(nnx.Module):
    def __init__(self, norm, rngs, width):
        self.first, self.second, self.third = norm(3), norm(3), norm(3)
        self.head = nnx.Linear(3, 1, rngs=rngs)
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        x = self.first(x) * jnp.where(self.calls[...] < 27, 1, jnp.inf)
        return self.head(self.third(self.second(x)))
"""


def test_norms_are_monitored_and_a_divergence_is_traced_to_its_step_and_norm(tmp_path, capsys):
    keys = ["--set=model.norm=layer", "--set=train.measure=monitor"]
    assert main([*prepare(tmp_path, OVERFLOWS), *keys]) == 0
    assert "It began in step 27, at the norm second." in capsys.readouterr().out
    run, data, _ = trained(tmp_path / "run")
    assert "The norm before it, first, still" in (run.path / "summary.md").read_text()
    assert (run.path / "monitor.png").exists()
    rows = list(csv.DictReader((run.path / "metrics.csv").read_text().splitlines()))
    for row in rows[:2]:
        batch = next(data.train.batches(16, seed=0, start=int(row["step"])))
        assert float(row["monitor/input_max/first"]) == np.abs(batch.inputs).max()
        assert float(row["monitor/gradient_rms/third"]) > 0


def test_a_built_in_model_wraps_its_layers_in_a_weight_norm():
    (block,) = nnx.eval_shape(lambda: Mlp(4, 3, widths=[8], norm="weight", rngs=nnx.Rngs(0))).blocks
    assert isinstance(block.linear, normjax.nnx.WeightNorm) and block.norm is None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("def make", "def build", "has no make. It has: build"),
        ("rngs, width", "key, width", "missing a required argument: 'key'"),
        ("norm(nnx", "(nnx", "never called `norm`"),
        ("nnx.tanh", "norm(width)", "Write norm(nnx.Linear(...))"),
        ("(width, outputs", "(width, 2", "to outputs of shape (16, 1), got (16, 2)"),
        ("nnx.tanh", "1 / 0", 'net.py", line 7, in make'),
        ("return nnx", "nnx", "must return a flax.nnx.Module or a flax.linen.Module, got NoneType"),
        ("[0], width", "[0], 10**9", "is over the limit of 1,000,000,000"),
        ("import nnx", "import", "SyntaxError"),
    ],
)
def test_a_faulty_factory_is_named_before_any_work(tmp_path, capsys, old, new, message):
    arguments = prepare(tmp_path, NET.replace(old, new))
    assert main([*arguments, "--set=model.norm=[layer, weight]"]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


LINEN_NET = """\
from collections.abc import Callable

from flax import linen as nn


class make(nn.Module):
    norm: Callable
    outputs: int
    width: int

    @nn.compact
    def __call__(self, x, train):
        x = self.norm(nn.Dense(self.width))(x)
        x = nn.Dropout(0.1, deterministic=not train)(nn.tanh(x))
        return nn.Dense(self.outputs)(x)
"""


def test_a_linen_model_is_trained_diagnosed_and_recalibrated(tmp_path):
    keys = [
        "model.momentum=1.0",
        "train.weight_decay=0.01",
        "train.measure=[recalibrated, monitor]",
    ]
    net = LINEN_NET.replace("width))(x)", "width))(x + 100)")  # far from the starting mean of 0
    assert main([*prepare(tmp_path, net), *(f"--set={key}" for key in keys)]) == 0
    run, data, (row,) = trained(tmp_path / "run")
    model = load_model(run, run.config.trials()[0], data)
    outputs = jax.jit(lambda v: model.module.apply(v, data.test.inputs, False))(model.variables)
    loss = np.mean((np.asarray(outputs) - data.test.labels) ** 2)
    assert float(row["test_loss_mean"]) == pytest.approx(loss, rel=1e-4)
    assert "monitor/gradient_rms/TrialNorm_0.BatchNorm_0" in (run.path / "metrics.csv").read_text()
    # With a momentum of 1 the moving statistics never move, which both tools must notice.
    assert "never-updated" in (run.path / "summary.md").read_text()
    assert float(row["recalibrated_test_rmse_mean"]) < 0.9 * float(row["test_rmse_mean"])


def linen_network(folder, norm, net=LINEN_NET):
    (folder / "net.py").write_text(net)
    keys = {"factory": f"{folder}/net.py:make", "options": {"width": 8}}
    config = FactoryModel(kind="factory", norm=norm, **keys)
    return build_network(config, norm, Shapes((3, 2), np.dtype("float32"), 1))


@pytest.mark.parametrize("norm", typing.get_args(ImageNorm))
def test_every_norm_follows_the_mode_of_a_linen_model(tmp_path, norm):
    network = linen_network(tmp_path, norm)

    def trace(x):
        before, changed = network.init(0), []
        for training in (True, False):
            model = network.model(before, training=training)
            assert model(x).shape == (4, 3, 1)
            old = jax.tree.leaves(before.moving.get("batch_stats"))
            new = jax.tree.leaves(model.variables.get("batch_stats"))
            changed.append(any(a is not b for a, b in zip(old, new, strict=True)))
        assert changed == [norm in ("batch", "batch-renorm", "running", "spectral"), False]

    jax.eval_shape(trace, np.ones((4, 3, 2), np.float32))
    assert network.has_batch_norms == norm.startswith("batch")


def test_a_linen_model_starts_the_same_whatever_the_norm_and_draws_anew_in_each_step(tmp_path):
    # This one has its mode in a field.
    net = LINEN_NET.replace(", train)", ")").replace("not train", "not self.train")
    net = net.replace("width: int", "width: int\n    train: bool = False")
    plain, wrapped = linen_network(tmp_path, "none", net), linen_network(tmp_path, "weight")
    start = plain.init(1)
    # Linen's weight norm stores the drawn kernel with its columns scaled to length 1.
    kernel = start.params["Dense_0"]["kernel"]
    np.testing.assert_allclose(
        wrapped.init(1).params["Dense_0"]["kernel"],
        kernel / np.linalg.norm(kernel, axis=0),
        rtol=1e-6,
    )

    @jax.jit
    def twice(x):
        model = plain.model(start, training=True)
        return model(x), plain.model(plain.variables_of(model), training=True)(x)

    assert not np.allclose(*twice(np.ones((4, 3, 2), np.float32)))


@pytest.mark.parametrize("made", ["norm(width)", "norm()", "norm(name='mine')"])
def test_a_linen_factory_may_make_its_norms_at_once(tmp_path, made):
    net = "from flax import linen as nn\n"
    net += f"make = lambda norm, width: nn.Sequential([nn.Dense(width), {made}])"
    network = linen_network(tmp_path, "batch", net)
    statistics = jax.eval_shape(lambda: network.init(0)).moving["batch_stats"]
    assert [leaf.shape for leaf in jax.tree.leaves(statistics)] == [(8,), (8,)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("self.norm(", "(", "never called `norm`"),
        ("nn.tanh(x)", "self.norm(x)", "Write norm(features)(x)"),
        ("not train", "False", "Give its __call__ an argument `train`"),
        ("return", "self.sow('losses', 'size', x.sum()); return", "gains variables"),
    ],
)
def test_a_faulty_linen_model_is_named_before_any_work(tmp_path, capsys, old, new, message):
    assert main(prepare(tmp_path, LINEN_NET.replace(old, new))) == 2
    assert message in capsys.readouterr().err
