"""The command from end to end: the run folder, resuming, and divergence."""

import csv
import json
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from experiments.__main__ import main
from normjax import cli
from normjax._backends import registry
from normjax.studies import _checkpoints, _study
from normjax.studies._checkpoints import Checkpoints
from normjax.studies._data import load_data
from normjax.studies._errors import StudyError
from normjax.studies._record import Record
from normjax.studies._report.tensorboard import logging_to
from normjax.studies._run_folder import RunFolder
from normjax.studies._study import load_model

OPTIMIZED = True  # see tests/compiling.py

ROOT = Path(__file__).parents[2]
SAVED = Path(__file__).parent / "saved_run"
CONFIG = SAVED / "study.toml"


def run(*arguments):
    return main([str(argument) for argument in arguments])


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "unbroken"
    assert run(CONFIG, "--out", folder) == 0
    return folder


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "copy")


def test_the_folder_describes_the_run(unbroken):
    description = json.loads((unbroken / "run.json").read_text())
    assert description["config"]["model"]["activation"] == "relu"
    assert description["versions"]["numpy"] == np.__version__
    assert (unbroken / "curves.png").read_bytes().startswith(b"\x89PNG")
    ends = [float(r["test_loss"]) for r in table(unbroken / "metrics.csv") if r["step"] == "40"]
    (summary,) = table(unbroken / "summary.csv")
    assert ends[0] != ends[1]
    assert float(summary["test_loss_mean"]) == pytest.approx((ends[0] + ends[1]) / 2)
    assert float(summary["test_loss_std"]) == pytest.approx(abs(ends[0] - ends[1]) / 2**0.5)


def test_the_reported_scores_are_those_of_the_checkpoint(unbroken):
    folder = RunFolder.open(unbroken)
    data = load_data(folder.config.data)
    model = load_model(folder, folder.config.trials()[-1], data)
    (block,) = model.blocks
    linear, norm, head = (
        {name: np.float64(getattr(layer, name)[...]) for name in names}
        for layer, names in (
            (block.linear, ["kernel"]),
            (block.norm, ["mean", "var", "scale", "bias"]),
            (model.head, ["kernel", "bias"]),
        )
    )
    whitened = (data.test.inputs @ linear["kernel"] - norm["mean"]) / np.sqrt(norm["var"] + 1e-5)
    logits = np.maximum(whitened * norm["scale"] + norm["bias"], 0) @ head["kernel"] + head["bias"]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(logits)), data.test.labels]
    last = table(unbroken / "metrics.csv")[-1]
    assert float(last["test_loss"]) == pytest.approx(losses.mean(), rel=1e-5)
    assert float(last["test_accuracy"]) == np.mean(logits.argmax(1) == data.test.labels)


def test_a_killed_run_resumes_to_the_same_result(unbroken, tmp_path):
    folder = tmp_path / "killed"
    command = [sys.executable, "-m", "experiments", CONFIG, "--out", folder]
    with subprocess.Popen(command, cwd=ROOT) as process:
        # Two entries mean one whole checkpoint, and another being written or removed.
        while process.poll() is None and len(list(folder.glob("checkpoints/*_s0/*"))) < 2:
            time.sleep(0.002)
        process.kill()
    assert not (folder / "summary.csv").exists()
    assert run(folder) == 0
    for name in ("metrics.csv", "summary.csv"):
        assert (folder / name).read_text() == (unbroken / name).read_text()


def test_an_interruption_within_a_checkpoint_loses_nothing(unbroken, tmp_path, monkeypatch, capsys):
    folder, save = tmp_path / "stopped", Checkpoints.save

    def stop_in_second(self, state, record):
        if len(record.rows) == 3:
            (trial,) = folder.glob("checkpoints/*")
            (trial / f"{record.step}.orbax-checkpoint-tmp/state").mkdir(parents=True)
            raise KeyboardInterrupt
        save(self, state, record)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", stop_in_second)
        assert run(CONFIG, "--out", folder) == 130
    assert f"Resume with: python -m experiments {folder}" in capsys.readouterr().err
    assert run(folder) == 0
    assert (folder / "metrics.csv").read_text() == (unbroken / "metrics.csv").read_text()
    assert [path.name for path in folder.glob("checkpoints/*/*")] == ["40", "40"]


def test_a_run_saved_by_the_first_release_resumes(unbroken, tmp_path):
    """It was stopped at step 20 of its first trial. Never write it anew: it is the promise."""
    folder = shutil.copytree(SAVED / "format_1", tmp_path / "old")
    (checkpoints,) = folder.glob("checkpoints/*")
    saved = Checkpoints(checkpoints).record()
    assert (saved.step, saved.status) == (20, "running")
    assert run(folder, "--data", SAVED / "points.csv") == 0
    resumed, fresh = table(folder / "metrics.csv"), table(unbroken / "metrics.csv")
    assert float(resumed[2]["test_loss"]) == saved.rows[2]["test_loss"]
    assert [row["step"] for row in resumed] == [row["step"] for row in fresh]
    for old, new in zip(resumed, fresh, strict=True):
        # Another processor or JAX rounds otherwise, in each of 40 float32 steps.
        assert float(old["test_loss"]) == pytest.approx(float(new["test_loss"]), rel=1e-4)


def test_a_run_saved_in_format_2_resumes(tmp_path):
    """A swept regression, stopped on being extended from 10 steps to 20. Never write it anew."""
    folder = shutil.copytree(SAVED / "format_2", tmp_path / "old")
    before = table(folder / "metrics.csv")
    assert run(folder, "--data", SAVED / "flats.csv") == 0
    rows = table(folder / "metrics.csv")
    assert [row["step"] for row in rows] == ["0", "5", "10", "20"] * 2
    assert [row["test_rmse"] for row in rows[:3] + rows[4:7]] == [r["test_rmse"] for r in before]
    # What the version that wrote it went on to.
    assert [float(row["test_rmse"]) for row in rows[3::4]] == pytest.approx(
        [31.352, 38.9906], rel=1e-4
    )


def test_a_run_saved_in_format_3_is_compared_and_resumes(tmp_path):
    """Two norms in two folds of groups, with only its last checkpoint. Never write it anew."""
    folder = shutil.copytree(SAVED / "format_3", tmp_path / "old")
    assert cli.main(["compare", str(folder), f"--out={tmp_path / 'compared'}"]) == 0
    (then,), (now,) = (table(f / "differences.csv") for f in (folder, tmp_path / "compared"))
    for name in ("difference", "low", "high"):
        assert float(now[name]) == pytest.approx(float(then[name]))
    before = table(folder / "metrics.csv")
    assert run(folder, "--data", SAVED / "flats.csv") == 0
    for old, new in zip(before, table(folder / "metrics.csv"), strict=True):
        assert float(new["test_rmse"]) == pytest.approx(float(old["test_rmse"]), rel=1e-4)


def test_a_format_2_run_keeps_the_classes_that_a_new_run_would_question(tmp_path):
    folder = shutil.copytree(SAVED / "format_2", tmp_path / "old")
    description = json.loads((folder / "run.json").read_text())
    description["config"]["data"]["task"] = None
    (folder / "run.json").write_text(json.dumps(description))
    rows = "".join(f"{n % 3},{n % 60 * 7}\n" for n in range(200))
    (tmp_path / "d.csv").write_text("area,rent\n" + rows)
    assert len(load_data(RunFolder.open(folder, tmp_path / "d.csv").config.data).classes) == 60


def test_an_existing_folder_is_never_overwritten(copy, capsys):
    before = contents(copy)
    assert run(CONFIG, "--out", copy) == 2
    assert "never overwritten" in capsys.readouterr().err
    assert contents(copy) == before


def test_running_a_config_again_makes_a_new_folder(unbroken, tmp_path, monkeypatch):
    first = shutil.copytree(unbroken, tmp_path / "runs/study")
    before = contents(first)
    monkeypatch.chdir(tmp_path)
    assert run(CONFIG, "--set", "train.seed=1") == 0
    assert contents(first) == before
    # A seed gives the same numbers, whatever else is in the sweep.
    assert table(tmp_path / "runs/study-2/metrics.csv") == table(first / "metrics.csv")[5:]


def test_a_diverged_trial_is_recorded_and_the_sweep_goes_on(tmp_path):
    settings = ["model.norm=none", "train.seed=0", "train.learning_rate=[1e30, 0.01]"]
    assert run(CONFIG, "--out", tmp_path / "run", *(f"--set={s}" for s in settings)) == 0
    rows = table(tmp_path / "run/summary.csv")
    assert [(row["diverged"], row["chosen"]) for row in rows] == [("1", "False"), ("0", "True")]
    assert table(tmp_path / "run/metrics.csv")[1]["status"] == "diverged"
    summary = (tmp_path / "run/summary.md").read_text()
    assert "Not compared, because trials diverged: norm = none, learning_rate = 1e+30." in summary
    assert "It began in step 2, with a loss of" in summary


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.stepz=1", "nearest known key is 'steps'"),
        ("train.batch_size=999", "at most the 43 training examples"),
        ("model.kind=convnet", "needs examples of shape (height, width)"),
        ("data.path=absent.csv", "No such file"),
    ],
)
def test_a_fault_is_found_before_any_work(tmp_path, capsys, setting, message):
    assert run(CONFIG, "--out", tmp_path / "run", "--set", setting) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_resuming_refuses_changed_data(copy, tmp_path, capsys):
    changed = tmp_path / "changed.csv"
    changed.write_text((SAVED / "points.csv").read_text() + "0,0,inner\n")
    assert run(copy, "--data", changed) == 2
    assert "The data has changed" in capsys.readouterr().err


def test_resuming_refuses_another_format(copy, capsys):
    file = copy / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    assert run(copy) == 2
    assert "format version 99" in capsys.readouterr().err


def test_resuming_refuses_a_folder_in_use(copy, capsys):
    with RunFolder.open(copy).locked():
        assert run(copy) == 2
    assert "Another process is running" in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["{", '{"rows": []}'])
def test_a_damaged_checkpoint_is_named_and_changes_no_file(copy, capsys, damage):
    next(copy.glob("checkpoints/*_s1/40/record/metadata")).write_text(damage)
    before = contents(copy)
    assert run(copy) == run(copy, "--set=train.steps=50") == 2
    assert "_s1 cannot be read" in capsys.readouterr().err
    assert contents(copy) == before


def test_a_trial_without_its_checkpoint_keeps_its_rows(copy, unbroken, monkeypatch):
    def stop_at_second(learner, trial, *_):
        if trial.seed == 1:
            raise KeyboardInterrupt
        return Checkpoints(unbroken / "checkpoints" / trial.name).record()

    shutil.rmtree(copy / "checkpoints")
    monkeypatch.setattr(_study, "train", stop_at_second)
    assert run(copy) == 130
    assert (copy / "metrics.csv").read_text() == (unbroken / "metrics.csv").read_text()


def test_an_old_checkpoint_goes_only_once_the_new_one_is_on_the_disk(tmp_path, monkeypatch):
    checkpoints, synced = Checkpoints(tmp_path), set()
    checkpoints.save({"w": np.ones(2)}, Record([{"step": 1}]))
    monkeypatch.setattr(_checkpoints, "sync", lambda p: (tmp_path / "1").exists() and synced.add(p))
    checkpoints.save({"w": np.ones(2)}, Record([{"step": 2}]))
    assert not (tmp_path / "1").exists()
    assert synced >= {tmp_path, *tmp_path.rglob("*")}


@pytest.fixture(scope="module")
def extended(unbroken, tmp_path_factory):
    folder = shutil.copytree(unbroken, tmp_path_factory.mktemp("runs") / "extended")
    assert run(folder, "--set=train.steps=60", "--set=train.seed=[0, 1, 2]", "--tensorboard") == 0
    return folder


def test_a_run_is_extended_with_steps_and_seeds(extended, unbroken, tmp_path):
    rows = table(extended / "metrics.csv")
    assert [int(row["step"]) for row in rows] == [0, 10, 20, 30, 40, 45, 60] * 3
    assert rows[:5] + rows[7:12] == table(unbroken / "metrics.csv")
    assert table(extended / "summary.csv")[0]["seeds"] == "3"
    assert "This run was extended" in (extended / "summary.md").read_text()
    # Going on from the checkpoint gives what a seed that is added later gets.
    keys = ["train.steps=60", "train.extended_from=40", "train.seed=0"]
    assert run(CONFIG, "--out", tmp_path / "run", *(f"--set={key}" for key in keys)) == 0
    assert table(tmp_path / "run/metrics.csv") == rows[:7]
    assert RunFolder.open(extended).config.train.extended_from == (40,)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.steps=39", "can only rise from 40"),
        ("train.epochs=99", "is in steps"),
        ("train.seed=[1, 2]", "must still list all of [0, 1]"),
        ("model.momentum=0.5", "cannot change from 0.9 to 0.5"),
        ("model.momentum=[0.9, 0.5]", "was not swept"),
        ("data.standardize=false", "data.standardize cannot change"),
    ],
)
def test_a_change_that_would_make_results_untrue_is_refused(unbroken, capsys, setting, message):
    before = contents(unbroken)
    assert run(unbroken, "--set", setting) == 2
    assert message in capsys.readouterr().err
    assert contents(unbroken) == before


def logged_losses(folder):
    (log,) = folder.iterdir()
    content, logged = log.read_bytes(), {}
    while content:  # A record is its length, a checksum, an event and another checksum.
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        for value in event.summary.value:
            logged[value.tag, event.step] = value.simple_value
    return {step: value for (tag, step), value in logged.items() if tag == "test_loss"}


def test_tensorboard_gets_every_evaluation(extended):
    rows = table(extended / "metrics.csv")[:7]
    losses = logged_losses(next(extended.glob("tensorboard/*_s0")))
    assert losses == {int(row["step"]): np.float32(row["test_loss"]) for row in rows}


def test_tensorboard_gets_an_evaluation_at_once(tmp_path):
    record = Record([])
    with logging_to(tmp_path) as log:
        for step in range(5):
            record.rows.append({"step": step, "test_loss": step / 2})
            log(record)
            assert logged_losses(tmp_path)[step] == step / 2


def test_runs_are_compared_without_their_checkpoints(extended, copy, tmp_path, capsys):
    shutil.rmtree(copy / "checkpoints")
    assert cli.main(["compare", str(copy), str(extended), f"--out={tmp_path / 'both'}"]) == 0
    printed = capsys.readouterr().out
    assert (tmp_path / "both/comparison.png").read_bytes().startswith(b"\x89PNG")
    compared = table(tmp_path / "both/comparison.csv")
    assert [(r["run"], r["train.steps"], r["seeds"]) for r in compared] == [
        ("copy", "40", "2"),
        ("extended", "60", "3"),
    ]
    assert "model.momentum" not in compared[0]
    ends = [float(r["test_loss"]) for r in table(extended / "metrics.csv") if r["step"] == "60"]
    assert float(compared[1]["test_loss_std"]) == pytest.approx(np.std(ends, ddof=1))
    assert f"{np.mean(ends):.3f} ± {np.std(ends, ddof=1):.3f}" in printed
    assert cli.main(["compare", str(copy), str(SAVED / "format_1")]) == 2
    assert "has no results yet" in capsys.readouterr().err


def test_a_title_stays_text(copy):
    assert run(copy, "--set", r'title="<b>x</b> [a](b) *c* $\\frac$ all_norms\n# _d_"') == 0
    first, second, *_ = (copy / "summary.md").read_text().splitlines()
    assert first == r"# &lt;b&gt;x&lt;/b&gt; [a\](b) \*c\* \$\\frac\$ all_norms \# \_d\_"
    assert second == ""


def test_missing_kernels_are_said(monkeypatch, capsys):
    monkeypatch.setattr(registry, "availability", lambda: {"cpu": "it was not built"})
    assert run(CONFIG, "--check") == 0
    assert "on XLA, not on the CPU kernels, because it was not built" in capsys.readouterr().out


def test_a_shipped_config_is_named_and_copied_from_any_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("wu_he").mkdir()
    assert cli.main(["train", "wu_he", "--copy", "mine.toml"]) == 0
    assert cli.main(["train", "xiong", "--copy", "mine.toml"]) == 2
    assert Path("mine.toml").read_text() == (ROOT / "configs/wu_he.toml").read_text()
    assert cli.main(["train", "digit"]) == 2
    assert "shipped configs: all_norms, digits" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["train", "compare"])
def test_a_missing_extra_is_named(monkeypatch, capsys, command):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    assert cli.main([command, "digits"]) == 2
    assert "pip install '.[experiments]'" in capsys.readouterr().err


def test_a_run_folder_takes_what_load_data_returns(tmp_path):
    (tmp_path / "d.csv").write_text("id,ring\n" + "".join(f"{n},{n % 2}\n" for n in range(30)))
    old = RunFolder.open(SAVED / "format_1", tmp_path / "d.csv")
    data = load_data(old.config.data)
    RunFolder.open(RunFolder.create(tmp_path / "run", old.config, data).path).check_data(data)
    with pytest.raises(StudyError, match="The data has changed"):
        old.check_data(data)


def test_a_format_1_run_reads_its_data_as_it_did(tmp_path):
    """Today the first column would be left out, and the labels questioned."""
    (tmp_path / "d.csv").write_text("id,ring\n" + "".join(f"{n},{7 * n}\n" for n in range(30)))
    data = load_data(RunFolder.open(SAVED / "format_1", tmp_path / "d.csv").config.data)
    assert (data.features, len(data.classes)) == (("id",), 30)
