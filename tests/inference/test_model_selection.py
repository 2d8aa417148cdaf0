"""Prediction loads the expected thresholds and networks."""

import json

import numpy as np
import pytest

from ftu.errors import InputError
from ftu.inference.predictor import Predictor
from ftu.training import cross_validation
from tests.helpers import (
    assert_failure,
    assert_success,
    build_tiny_config,
    edit_csv,
    read_csv,
    run_cli,
    train_folds,
    train_tiny_run,
)


def test_only_hubmap_gets_hubmaps_thresholds(run, two_organ_data, tmp_path):
    def predict(source):
        edit_csv(
            two_organ_data / "test.csv",
            lambda rows: [row.update(data_source=source) for row in rows],
        )
        assert_success(
            run_cli("predict", run, "--data", two_organ_data, "--out", tmp_path / "submission.csv")
        )
        return read_csv(tmp_path / "submission.csv")

    assert predict("") == predict("Our lab") == predict("HPA") != predict("HuBMAP")
    image = ("--image", two_organ_data / "test_images/100007.tiff", "--organ", "lung")
    segment = ("segment", run, *image, "--pixel-size", 0.4, "--out")
    assert_success(run_cli(*segment, tmp_path / "unsaid"))
    assert_success(run_cli(*segment, tmp_path / "hpa", "--source", "HPA"))
    assert read_csv(tmp_path / "unsaid/units.csv") == read_csv(tmp_path / "hpa/units.csv")
    assert_failure(
        run_cli(*segment, tmp_path / "typo", "--source", "HubMab"), "did you mean 'hubmap'"
    )


@pytest.mark.slow
def test_a_run_that_was_killed_before_scoring_predicts_with_tuned_thresholds(
    data, tmp_path, monkeypatch
):
    def train(folds, *, killed):
        def kill(*_):
            raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            patch.setattr(cross_validation, "score_run", kill)
            with pytest.raises(KeyboardInterrupt):
                train_folds(build_tiny_config(), data, tmp_path / "run", folds)
        thresholds = [
            Predictor.load(tmp_path / "run").threshold(organ) for organ in ("lung", "spleen")
        ]
        if not killed:
            train_folds(build_tiny_config(), data, tmp_path / "run", folds)
        return thresholds

    assert train([0], killed=False) == [0.4, 0.4]
    unscored = train([], killed=True)
    assert_success(run_cli("kaggle", "bundle", tmp_path / "run", "--out", tmp_path / "bundle"))
    tuned = json.loads((tmp_path / "run/scores.json").read_text())
    assert tuned["folds"] == [0, 1, 2]
    assert (
        unscored
        == [tuned["thresholds"]["hpa"][organ] for organ in ("lung", "spleen")]
        != [0.4, 0.4]
    )


@pytest.mark.slow
def test_untuned_thresholds_are_low_for_lung_and_excluded_from_averages(run, data, tmp_path):
    assert_success(train_tiny_run(data, tmp_path, "--fold", 0))
    single_run, tuned, ensemble = (
        Predictor.load(*runs) for runs in ([tmp_path], [run], [run, tmp_path])
    )
    assert (single_run.threshold("lung", "HuBMAP"), single_run.threshold("kidney", "HuBMAP")) == (
        0.06,
        0.24,
    )
    assert ensemble.threshold("lung", "HuBMAP") == tuned.threshold("lung", "HuBMAP")


@pytest.mark.slow
def test_a_run_does_not_predict_an_organ_that_it_was_not_trained_on(run, data, tmp_path):
    assert_success(train_tiny_run(data, tmp_path / "run", "--set", "train.exclude=[4, 9, 14]"))
    image = np.random.default_rng(0).integers(50, 255, (64, 64, 3), np.uint8), "prostate", 8
    single_run, ensemble = Predictor.load(run), Predictor.load(run, tmp_path / "run")
    assert np.array_equal(single_run.probabilities(*image), ensemble.probabilities(*image))
    assert single_run.threshold("prostate") == ensemble.threshold("prostate")
    with pytest.raises(InputError, match="trained on prostate"):
        Predictor.load(tmp_path / "run").predict(*image)


@pytest.mark.slow
def test_a_fold_does_not_predict_an_organ_that_it_was_not_trained_on(data, tmp_path):
    assert_success(train_tiny_run(data, tmp_path, "--set", "train.exclude=[4, 9]"))
    image = np.random.default_rng(0).integers(50, 255, (64, 64, 3), np.uint8), "prostate", 8
    original_probabilities = Predictor.load(tmp_path).probabilities(*image)
    fold = next(row["fold"] for row in read_csv(tmp_path / "folds.csv") if row["id"] == "14")
    other = tmp_path / f"fold_{(int(fold) + 1) % 3}/weights.safetensors"
    (tmp_path / f"fold_{fold}/weights.safetensors").write_bytes(other.read_bytes())
    assert np.array_equal(original_probabilities, Predictor.load(tmp_path).probabilities(*image))
