"""`data.folds`, `data.split_seed` and `data.group`."""

import numpy as np
import pytest

from normjax.studies._config import CsvData, DigitsData, NpzData
from normjax.studies._data import load_data
from normjax.studies._errors import StudyError

ROWS = np.arange(200)
RARE = (ROWS >= 180).astype(int)  # sorted by class, and one in ten
PATIENT = ROWS // 4


@pytest.fixture
def folds(tmp_path):
    """Each fold's data, in which an example's only input is its row."""

    def folds(labels=RARE, patients=PATIENT, **keys):
        lines = [f"{n},p{p},{y}\n" for n, p, y in zip(ROWS, patients, labels, strict=True)]
        (tmp_path / "d.csv").write_text("row,patient,y\n" + "".join(lines))
        keys = {"ignore": [] if "group" in keys else "patient", "standardize": False, **keys}
        data = CsvData(kind="csv", path=str(tmp_path / "d.csv"), label="y", keep="row", **keys)
        return [load_data(section) for section in data.in_each_fold()]

    return folds


def rows(split):
    (column,) = split.inputs.T
    return column.astype(int)


def test_a_config_without_these_keys_keeps_its_released_splits():
    assert load_data(DigitsData(kind="digits")).fingerprint == "f85357886bace1c3"


@pytest.mark.parametrize("labels", [RARE, ROWS / 7], ids=["classes", "quantities"])
@pytest.mark.parametrize("keys", [{}, {"group": "patient"}], ids=["rows", "groups"])
def test_each_example_is_tested_in_one_fold(folds, labels, keys):
    datasets = folds(labels, folds=5, **keys)
    assert sorted(np.concatenate([rows(data.test) for data in datasets])) == list(ROWS)
    for data in datasets:
        assert sorted(np.concatenate([rows(split) for split in data[:3]])) == list(ROWS)
        assert [split.size for split in data[:3]] == [144, 16, 40]
        if data.classes:
            assert data.test.labels.sum() == 4
            assert data.test.labels.tolist() == RARE[rows(data.test)].tolist()
        if keys:
            assert sum(len(set(PATIENT[rows(split)])) for split in data[:3]) == 50
            assert data.test_groups.tolist() == PATIENT[rows(data.test)].tolist()


@pytest.mark.parametrize("keys", [{}, {"group": "patient"}], ids=["rows", "groups"])
def test_the_split_seed_draws_another_split_with_each_class_in_its_share(folds, keys):
    first, again, other = (folds(split_seed=seed, **keys)[0] for seed in (1, 1, 2))
    assert rows(first.test).tolist() == rows(again.test).tolist() != rows(other.test).tolist()
    assert first.fingerprint == again.fingerprint != other.fingerprint
    for data in (first, other):
        assert (data.test.size, data.test.labels.sum()) == (40, 4)
        if keys:
            assert sum(len(set(PATIENT[rows(split)])) for split in data[:3]) == 50


def test_a_fold_is_standardized_by_its_own_training_split(folds):
    for data in folds(ROWS**2 / 7, folds=3, standardize=True):
        for array in data.train:
            np.testing.assert_allclose([array.mean(), array.std()], [0, 1], atol=1e-6)


def test_a_class_with_one_example_is_no_obstacle(folds):
    datasets = folds(np.where(ROWS == 0, 2, RARE), folds=4)
    assert "A fold's training split lacks 1 of the 3 classes." in datasets[0].notices


def test_an_npz_names_its_groups_by_an_array(tmp_path):
    np.savez(tmp_path / "d.npz", x=ROWS[:, None], y=ROWS % 2, who=PATIENT.astype(str))
    path = str(tmp_path / "d.npz")
    data = load_data(NpzData(kind="npz", path=path, group="who", standardize=False))
    assert sum(len(set(PATIENT[rows(split)])) for split in data[:3]) == 50


def test_a_key_that_does_nothing_says_so(folds):
    assert "data.test_fraction has no effect" in folds(folds=2, test_fraction=0.3)[0].notices[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"group": "patient", "folds": 51}, "more than the 50 groups"),
        ({"labels": ROWS % 10, "folds": 21}, "more than the 20 examples in the largest class"),
        ({"group": "patient", "patients": ROWS % 2}, "takes 1 of 1 groups"),
        ({"group": "doctor"}, "data.group names 'doctor', but the columns are"),
        ({"group": "y"}, "data.group names the label"),
    ],
)
def test_a_split_that_cannot_be_made_names_the_cause(folds, keys, message):
    with pytest.raises(StudyError, match=message):
        folds(**keys)
