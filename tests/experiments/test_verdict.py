"""The intervals, how often they name a false winner, and the verdict of a whole study."""

import csv
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from experiments.false_winners import DESIGNS, Design, simulate
from normjax import cli
from normjax.studies import RunFolder, load_data, load_model, main
from normjax.studies._errors import StudyError
from normjax.studies._report.contest import hold_contest
from normjax.studies._report.differences import Scores, difference, pool_of

SAVED = Path(__file__).with_name("saved_run")
RANDOM = np.random.RandomState(0)


def interval(first, second, metric="loss", groups=None):
    """Of arrays of shape [folds, seeds, examples]."""
    seeds = list(range(first.shape[1]))
    found = difference(*(Scores(metric, seeds, list(x), groups) for x in (first, second)), 0.05)
    return pytest.approx((found.value - found.margin, found.value + found.margin))


@pytest.mark.parametrize("shape", [(1, 1, 30), (1, 30, 1)], ids=["examples", "seeds"])
def test_with_one_source_of_chance_the_interval_is_the_paired_t_tests(shape):
    a, b = RANDOM.rand(2, *shape)
    expected = stats.ttest_rel(a.ravel(), b.ravel()).confidence_interval()
    assert interval(*(np.broadcast_to(x, (1, 30, 30)) for x in (a, b))) == tuple(expected)


def test_copies_of_an_example_within_a_group_add_no_evidence():
    a, b = RANDOM.rand(2, 1, 3, 12)
    copies = (x.repeat(5, axis=-1) for x in (a, b))
    assert interval(*copies, groups=np.arange(60) // 5) == interval(a, b).expected


def test_the_interval_of_folds_is_nadeau_and_bengios():
    a, b = RANDOM.rand(2, 5, 1, 1).repeat(20, axis=-1)
    plain = stats.ttest_rel(a[:, 0, 0], b[:, 0, 0]).confidence_interval()
    middle, margin = np.mean(plain), np.ptp(plain) / 2 * math.sqrt(1 + 5 / 4)
    assert interval(a, b) == (middle - margin, middle + margin)


def test_the_pool_is_the_residual_of_a_two_way_analysis_of_variance():
    # Each setting's residuals are the same three numbers, so the variances are even.
    residuals = np.array([np.roll([1.0, 2.0, -3.0], shift) for shift in range(3)])
    table = RANDOM.rand(3, 1) + RANDOM.rand(1, 3) + residuals
    pool = pool_of([Scores("loss", [0, 1, 2], [row[:, None]]) for row in table])
    assert pool == pytest.approx((2 * np.square(residuals).sum() / 4, 4))


def test_one_erratic_setting_does_not_hide_a_difference_between_two_steady_ones():
    means = [[1, 1.001, 1.002], [2, 2.002, 2.001], [0, 10, 20]]
    rivals = [Scores("loss", [0, 1, 2], [np.repeat(m, 4).reshape(3, 4)]) for m in means]
    found = hold_contest(rivals, pairs=3).against_leader
    assert (found[1].is_clear, found[2].is_clear) == (True, False)


def test_seeds_are_paired_by_their_values():
    a = RANDOM.rand(3, 10)
    found = difference(Scores("loss", [0, 1, 2], [a]), Scores("loss", [2, 0], [a[[2, 0]]]), 0.05)
    assert (found.value, found.is_clear) == (0, False)


@pytest.mark.parametrize("name", [name for name in DESIGNS if "10,000" not in name])
@pytest.mark.parametrize("settings", [2, 5])
def test_equal_settings_differ_in_at_most_one_study_of_twenty(name, settings):
    studies = 300 // settings
    rates = simulate(DESIGNS[name]._replace(settings=settings), studies)
    assert rates.any_difference * studies <= stats.binom.isf(0.001, studies, 0.05)


def test_a_better_setting_wins():
    assert simulate(Design(seeds=5, settings=3), 50, advantage=1).winner > 0.9


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def compared(tmp_path, *runs):
    assert cli.main(["compare", *map(str, runs), f"--out={tmp_path / 'compared'}"]) == 0
    return (tmp_path / "compared/comparison.md").read_text()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A regression in 3 folds of groups. One layer norm over one unit sees no input."""
    folder = tmp_path_factory.mktemp("folds")
    x = np.random.RandomState(0).rand(120, 2)
    rows = [f"{a:.3f},{b:.3f},g{n // 2},{a + b:.3f}\n" for n, (a, b) in enumerate(x)]
    (folder / "d.csv").write_text("a,b,pair,y\n" + "".join(rows))
    (folder / "d.toml").write_text("""
        data = {kind = "csv", path = "d.csv", label = "y", folds = 3, group = "pair"}
        model = {kind = "mlp", norm = ["none", "layer"], widths = 1, activation = "tanh"}
        train = {steps = 100, evaluations = 1, learning_rate = [1e-6, 0.05]}
    """)
    with pytest.warns(UserWarning, match="one value"):
        assert main([str(folder / "d.toml"), f"--out={folder / 'run'}"]) == 0
    return RunFolder.open(folder / "run")


def test_the_summary_names_a_clear_winner_with_its_evidence(run):
    summary = (run.path / "summary.md").read_text()
    assert "Best by test RMSE: norm = none, learning_rate = 0.05." in summary
    assert "3 folds, each with 72 training, 8 validation and 40 test examples" in summary
    assert "on the same 120 test examples in 60 groups and 3 folds" in summary
    assert "over 1 seed in each of 3 folds" in summary
    assert "edge of its grid, as the highest tried" in summary
    assert "| baseline " in summary

    none, layer = (row for row in table(run.path / "summary.csv") if row["chosen"] == "True")
    (pair,) = table(run.path / "differences.csv")
    gap = float(layer["test_rmse_mean"]) - float(none["test_rmse_mean"])
    assert float(pair["difference"]) == pytest.approx(gap)
    assert 0 < float(pair["low"]) < gap < float(pair["high"])


def test_each_trial_and_the_baseline_are_scored_on_the_trials_own_fold(run):
    trials = run.config.trials()[3:6]
    last_rows = {row["trial"]: row for row in table(run.path / "metrics.csv")}
    baselines = []
    for trial in trials:
        data = load_data(run.config.at(trial).data)
        labels = data.in_label_units(data.test.labels)
        predicted = data.in_label_units(load_model(run, trial, data)(data.test.inputs))
        rmse = np.sqrt(np.mean((predicted - labels) ** 2))
        assert float(last_rows[trial.name]["test_rmse"]) == pytest.approx(rmse, rel=1e-4)
        mean = data.in_label_units(data.train.labels).mean()
        baselines.append(np.sqrt(np.mean((mean - labels) ** 2)))
    reported = float(table(run.path / "summary.csv")[0]["baseline_test_rmse"])
    assert reported == pytest.approx(np.mean(baselines), rel=1e-5)
    with pytest.raises(StudyError, match="of fold 2 and the data of fold 0"):
        load_model(run, trials[2], load_data(run.config.data))


def test_compare_gives_the_same_verdict(run, tmp_path):
    summary = (run.path / "summary.md").read_text()
    verdict = summary.partition("## Verdict\n")[2].partition("\n## ")[0]
    assert verdict.strip() and verdict in compared(tmp_path, run.path)


def test_a_run_does_not_beat_its_own_copy(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    text = compared(tmp_path, run.path, copy)
    assert "no clear difference" in text and "Best" not in text
    assert "all 6 pairs" in text


def test_missing_scores_give_no_verdict_until_the_checkpoints_restore_them(run, tmp_path):
    copy = shutil.copytree(run.path, tmp_path / "copy")
    (copy / "example_scores" / f"{run.config.trials()[4].name}.npz").unlink()
    text = compared(tmp_path, copy)
    assert "scores on each example are missing" in text and "Best" not in text
    assert main([str(copy)]) == 0
    assert (copy / "summary.md").read_text() == (run.path / "summary.md").read_text()
