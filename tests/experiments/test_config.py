import pickle
import re
from pathlib import Path

import numpy as np
import pytest

from normjax.studies import _config as schema
from normjax.studies._config import DigitsData, Train
from normjax.studies._config_file import load_config
from normjax.studies._errors import StudyError
from normjax.studies._plan import learning_rate, stops, total_steps
from normjax.studies._sweep import Trial, parse_config

CLEAN = """\
[data]
kind = "csv"
path = "table.csv"
label = "class"

[model]
kind = "mlp"
norm = ["batch", "layer"]

[train]
optimizer = "sgd"
steps = 10
seed = [0, 1]
"""


@pytest.fixture
def load(tmp_path):
    def load(content=CLEAN, *settings):
        path = tmp_path / "study.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(path, settings)

    return load


def test_lists_are_swept_and_the_data_is_found_beside_the_config(load, tmp_path):
    config = load()
    points = [(trial.norm, trial.seed) for trial in config.trials()]
    assert points == [("batch", 0), ("batch", 1), ("layer", 0), ("layer", 1)]
    assert Path(config.data.path) == tmp_path.resolve() / "table.csv"


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        re.sub('"(csv|mlp|batch|sgd)"', lambda word: word[0].upper(), CLEAN),
    ],
    ids=["bom", "crlf", "upper case"],
)
def test_reads_the_same_however_saved(load, content):
    assert load(content) == load()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.learning_rat=0.1", "train.learning_rat: unknown key.*'learning_rate'"),
        ("model.Widths=[3]", "model.Widths: unknown key.*'widths'"),
        ("model.batch_size=3", r"'batch_size' is a key of \[train\]"),
        ("trian.steps=3", "trian: unknown key.*'train'"),
        ("model.norm=bach", "model.norm: should be 'none', 'batch'.*got 'bach'"),
        ("model.kind=cnn", r"model.kind: must be one of \['mlp', 'convnet', 'transformer', "),
        ("train.learning_rate=[0.1, -1]", "train.learning_rate: should be greater than 0, got -1"),
        ("train.learning_rate=inf", "train.learning_rate: should be a finite number"),
        ("train.steps=true", "train.steps: should be a valid integer, got True"),
        ("train.seed=[1, 1]", "train.seed: needs one or more values with no repeats"),
        ("train.seed=[]", "train.seed: needs one or more values"),
        ("train.measure=layer-gradients", 'needs model.kind = "transformer"'),
        ("model.momentum=[0.5, 2]", "model.momentum: should be less than or equal to 1, got 2"),
        ("model.activation=[relu, ReLU]", "model.activation: needs no repeats"),
        ("model.groups=[]", "model.groups: should be a valid integer"),
        ("model.widths=[4, [4]]", "model.widths: should be a valid integer"),
        ("train.steps.x=1", "--set takes SECTION.KEY=VALUE"),
        ("steps", "--set takes SECTION.KEY=VALUE"),
    ],
)
def test_a_fault_is_named_with_what_is_allowed(load, setting, message):
    with pytest.raises(StudyError, match=message):
        load(CLEAN, setting)


def test_keys_that_disagree_are_all_reported(load):
    with pytest.raises(StudyError, match=r"(?s)groups \(3\) must divide.*steps and train.epochs"):
        load(CLEAN + "epochs = 1", "model.norm=group", "model.groups=3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "Save it as UTF-8"),
        (CLEAN.encode("utf-16-le"), "Save it as UTF-8"),
        (CLEAN + "learning_rate = 0,1", "line 14.*decimal point"),
        ("", "data: is required"),
    ],
)
def test_an_unreadable_file_names_the_cause(load, content, message):
    with pytest.raises(StudyError, match=message):
        load(content)


def test_the_manual_names_every_key():
    manual = (Path(__file__).parents[2] / "docs/experiments.md").read_text("utf-8")
    sections = [*schema.DataConfig.__args__, *schema.ModelConfig.__args__, Train]
    assert not {k for section in sections for k in section.model_fields if f"`{k}`" not in manual}


def test_learning_rate_is_scaled_warmed_up_and_decayed():
    train = Train(epochs=2, schedule="linear", reference_batch_size=8)
    trial = Trial("batch", batch_size=4, warmup_steps=2, learning_rate=0.2, seed=0)
    end = total_steps(train, batch_size=4, examples=11)
    rates = [learning_rate(train, trial, step, end) for step in range(end)]
    np.testing.assert_allclose(rates, [0.05, 0.075, 0.05, 0.025], rtol=1e-7)


def test_evaluations_end_at_the_last_step_and_at_each_earlier_end():
    def planned(**keys):
        return list(stops(Train(**keys), batch_size=1, examples=1))

    assert planned(steps=10, evaluations=3) == [(3, 10), (6, 10), (10, 10)]
    assert planned(steps=2, evaluations=5) == [(1, 2), (2, 2)]
    assert planned(steps=10, extended_from=6, evaluations=2) == [(3, 6), (6, 6), (10, 10)]


def test_any_key_is_swept(load):
    lists = ["model.momentum=[0.5, 1]", "model.widths=[[4], [8, 8]]", "train.optimizer=[SGD, adam]"]
    config = load(CLEAN, *lists, "train.momentum=0.9", "model.groups=[2]")
    trials = config.trials()
    assert len({trial.name for trial in trials}) == len(trials) == 32
    first, last = config.at(trials[0]), config.at(trials[-1])
    assert (first.model.momentum, first.model.widths, first.train.optimizer) == (0.5, (4,), "sgd")
    assert (last.model.momentum, last.model.widths, last.train.optimizer) == (1, (8, 8), "adam")
    assert last.model.groups == 2
    assert trials[-1].name.endswith("_s1_model.momentum=1.0_model.widths=8x8_train.optimizer=adam")
    with pytest.raises(StudyError, match=r'train.momentum needs train.optimizer = "sgd"'):
        load(CLEAN, "train.optimizer=adam", "train.momentum=0.9")


@pytest.mark.parametrize(
    "settings",
    [
        ["model.kind=[mlp, convnet]"],
        ["data.label=['../a', 'A', 'a']", "data.ignore=[[], ['x']]"],
        ["model={factory='n.py:f', norm='rms', options={a=[[1, 2]], b=[1, 2], c=true}}"],
    ],
)
def test_a_sweep_is_saved_whole_and_names_safe_folders(load, settings):
    config = load(CLEAN, *settings)
    assert parse_config(config.as_dict()) == config
    names = {trial.name.lower() for trial in config.trials()}
    assert len(names) == len(config.trials()) > 2
    assert all(Path(name).name == name for name in names)


def test_a_section_that_was_pickled_before_it_had_folds():
    whole = DigitsData(kind="digits", test_fraction=0.3)
    earlier = whole.model_copy()
    del vars(earlier)["folds"], vars(earlier)["split_seed"]
    assert pickle.loads(pickle.dumps(earlier)) == whole
