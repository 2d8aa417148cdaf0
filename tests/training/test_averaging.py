import pytest
import torch
from safetensors.torch import load_file

import ftu
from ftu.data.directory import find_slide
from tests.helpers import assert_failure, assert_success, build_tiny_config, run_cli, train_folds


def test_the_average_has_mean_weights_and_its_own_score(two_organ_data, tmp_path):
    runs = [
        train_folds(
            build_tiny_config(f"train.seed={seed}"), two_organ_data, tmp_path / str(seed), [0, 1]
        )
        for seed in (0, 1)
    ]
    options = ("--data", two_organ_data, "--out", tmp_path / "mean")
    assert "Out of fold" in assert_success(
        run_cli("average", *(run.directory for run in runs), *options)
    )
    average = ftu.open_run(tmp_path / "mean")
    name = "body.segmentation_head.0.weight"
    first, second, mean = (
        load_file(run.layout.get_weights_file(1))[name] for run in (*runs, average)
    )
    torch.testing.assert_close(mean, (first + second) / 2)
    slide = find_slide(two_organ_data, slide_id := average.scores()["id"][0])
    predictor = ftu.Predictor.from_runs(
        [average], torch.device("cpu"), folds=[average.slides[slide_id].fold]
    )
    assert average.results.load_probabilities(slide_id) == pytest.approx(
        predictor.predict_slide_probabilities(slide), abs=0.02
    )
    assert len(ftu.compare([runs[0], average])["recipe"].unique()) == 2


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("folds.seed=3", "averaging needs runs that agree"),
        ("model.pixel_size=9", "differ in model.pixel_size"),
    ],
)
def test_runs_with_other_folds_or_networks_are_not_averaged(
    two_organ_data, tmp_path, setting, message
):
    for name, settings in (("a", ()), ("b", [setting])):
        train_folds(build_tiny_config(*settings), two_organ_data, tmp_path / name, [0])
    options = ("--data", two_organ_data, "--out", tmp_path / "mean")
    assert_failure(run_cli("average", tmp_path / "a", tmp_path / "b", *options), message)
