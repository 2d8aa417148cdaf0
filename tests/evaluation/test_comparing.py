from collections import Counter

import numpy as np
import pandas as pd
import pytest

import ftu
from ftu.evaluation.differences import compute_paired_difference
from ftu.training import cache, fold
from tests.helpers import (
    TINY_OPTIONS,
    assert_failure,
    assert_success,
    build_tiny_config,
    record_calls,
    run_cli,
)
from tests.simulated_scores import simulate


@pytest.mark.slow
@pytest.mark.parametrize(("seeds", "slides"), [(2, 8), (2, 71), (3, 16), (5, 351)])
@pytest.mark.parametrize("seed_noise", [0, 0.015, 0.05])
def test_the_false_positive_rate_is_at_most_five_percent(seeds, slides, seed_noise):
    rng = np.random.default_rng(0)
    pairs = (simulate(rng, seeds, slides, seed_noise=seed_noise) for _ in range(2000))
    verdicts = Counter(compute_paired_difference(*pair).verdict for pair in pairs)
    assert verdicts["better"] + verdicts["worse"] <= 0.05 * 2000


def test_a_true_difference_is_detected():
    first, second = simulate(np.random.default_rng(0), 3, 71, gain=0.1)
    found = compute_paired_difference(first, second)
    assert (found.verdict, compute_paired_difference(second, first).verdict) == ("better", "worse")
    assert found.low < found.difference == pytest.approx(second.mean() - first.mean())


@pytest.mark.parametrize(("seeds", "slides", "needs"), [(1, 71, "2 seeds"), (3, 2, "8 slides")])
def test_too_few_seeds_or_slides_give_no_verdict(seeds, slides, needs):
    found = compute_paired_difference(*simulate(np.random.default_rng(0), seeds, slides, gain=0.2))
    assert (found.verdict, needs in found.needs, np.isnan(found.low)) == (
        "too few to tell",
        True,
        True,
    )


@pytest.mark.slow
def test_a_sweep_shares_its_cache_resumes_and_pools_its_seeds(data, tmp_path, monkeypatch):
    reads, fits = (
        record_calls(monkeypatch, cache, "read_at_resolution"),
        record_calls(monkeypatch, fold, "train_network"),
    )
    command = ("sweep", "demo", "--data", data, "--out", tmp_path, "--fold=0,1", *TINY_OPTIONS)
    assert_failure(run_cli(*command, "--vary", "train.lr=1e-3,fast"), "train.lr = 'fast'")
    printed = assert_success(run_cli(*command, "--vary", "train.lr=1e-3,3e-2"))
    assert "train.lr=0.03 - train.lr=0.001" in printed
    assert "2 x 10" in printed
    runs = sorted(tmp_path.glob("lr=*"))
    assert [directory.name for directory in runs] == [
        f"lr={difference},seed={seed}" for difference in (0.001, 0.03) for seed in (0, 1)
    ]
    assert (
        ftu.sweep(build_tiny_config(), data, tmp_path, {"train.lr": [1e-3]}, folds=[0, 1])[
            1
        ].directory
        == runs[1]
    )
    assert (len(reads), len(fits)) == (15, 8)

    table = ftu.compare([*runs, runs[0]])
    assert table["dice"].tolist() == pytest.approx(
        pd.read_csv(tmp_path / "comparison.csv")["dice"].tolist()
    )
    overall = table.query("organ == 'all' and measure == 'out of fold'").to_dict("records")
    means = np.reshape(
        [ftu.open_run(directory).summary()["dice"] for directory in runs], (2, 2)
    ).mean(axis=1)
    assert [(row["seeds"], row["slides"]) for row in overall] == [(2, 10)] * 2
    assert overall[1]["difference"] == pytest.approx(means[1] - means[0])
    assert set(table.query("organ != 'all'")["verdict"].dropna()) == {"too few to tell"}
    assert ftu.compare(runs[:2])["verdict"].isna().all()
    assert_failure(run_cli("compare", *runs, "--csv", runs[0] / "oof.csv"), "would be overwritten")


@pytest.mark.slow
def test_external_scores_are_stored_until_the_run_changes(data, two_organ_data, tmp_path):
    run = ftu.train(build_tiny_config(), data, tmp_path / "run", folds=0)
    truth = two_organ_data / "solution.csv"
    ftu.evaluate(run, two_organ_data, truth, threshold=0.9)
    assert set(ftu.compare(run)["measure"]) == {"out of fold", "simulated HuBMAP"}
    dice = ftu.evaluate(run, two_organ_data, truth)["dice"].mean()
    assert ftu.compare(run).iloc[-1][["measure", "dice"]].tolist() == [
        "outside: data",
        pytest.approx(dice),
    ]
    ftu.train(build_tiny_config(), data, run, folds=1)
    assert "outside: data" not in set(ftu.compare(run)["measure"])
