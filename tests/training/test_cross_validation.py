import json

import numpy as np
import pytest
import torch

from ftu import rle
from ftu.data.directory import read_slides
from ftu.errors import InputError
from ftu.postprocessing.masks import to_mask
from ftu.runs.run import Run
from ftu.runs.storage import lock_fold
from ftu.training import cache, loop
from ftu.training import fold as fold_module
from tests.helpers import (
    build_tiny_config,
    compute_reference_dice,
    decode_reference,
    edit_csv,
    filter_rows,
    interrupt_training_at,
    read_csv,
    record_calls,
    requires_cpu,
    train_folds,
)


def read_weights(directory, fold=0):
    return Run.open(directory).layout.get_weights_file(fold).read_bytes()


def test_the_reported_dice_equals_the_dice_of_oof_csv(run, data):
    masks = {row["id"]: row["rle"] for row in read_csv(run / "oof.csv")}
    dice = [
        compute_reference_dice(
            decode_reference(masks[slide.id], slide.shape), slide.label.draw_mask()
        )
        for slide in read_slides(data, "train")
    ]
    assert json.loads((run / "scores.json").read_text())["dice"] == pytest.approx(np.mean(dice))
    assert np.mean(dice) > 0.6


def test_oof_masks_use_the_cross_fitted_thresholds(run, data):
    stored, scores = Run.open(run), json.loads((run / "scores.json").read_text())
    for slide, row in zip(read_slides(data, "train"), read_csv(run / "oof.csv"), strict=True):
        threshold = scores["fold_thresholds"][str(stored.slides[slide.id].fold)]["hpa"][slide.organ]
        mask = to_mask(stored.results.load_probabilities(slide.id), slide.shape, threshold)
        assert row["rle"] == rle.encode(mask)


def test_no_fold_trains_on_its_held_out_slides_and_each_slide_is_resampled_once(
    data, tmp_path, monkeypatch
):
    fits, reads = (
        record_calls(monkeypatch, fold_module, "train_network"),
        record_calls(monkeypatch, cache, "read_at_resolution"),
    )
    train_folds(build_tiny_config(), data, tmp_path)
    assignments = Run.open(tmp_path).slides
    assert len(fits) == 3
    for fold, (_, crops, *_) in enumerate(fits):
        assert {slide.id for slide in crops.slides} == {
            slide_id for slide_id in assignments if assignments[slide_id].fold != fold
        }
    assert len(reads) == 15

    train_folds(build_tiny_config(), data, tmp_path)
    assert (len(fits), len(reads)) == (3, 15)


def test_one_fold_is_scored_at_the_fixed_threshold_and_folds_can_be_added(data, tmp_path):
    config = build_tiny_config("predict.threshold=0.37")
    scores = train_folds(config, data, tmp_path, folds=[2]).summary()
    assert (scores["folds"], scores["images"]) == ([2], 5)
    assert scores["thresholds"] == scores["fold_thresholds"]["2"]
    assert set(scores["thresholds"]["hpa"].values()) == {0.37}
    assert train_folds(config, data, tmp_path, folds=[0]).summary()["folds"] == [0, 2]


def test_an_organ_with_one_slide_still_trains(writable_data, tmp_path):
    filter_rows(writable_data / "train.csv", lambda row: row["organ"] == "lung" or row["id"] == "1")
    scores = train_folds(build_tiny_config(), writable_data, tmp_path / "run").summary()
    assert scores["organs"]["kidney"]["images"] == 1


@pytest.mark.slow
@requires_cpu
def test_a_seed_reproduces_the_weights(data, tmp_path):
    for name, seed, folds in (("a", 0, [0, 1]), ("b", 0, [1]), ("c", 1, [1])):
        train_folds(build_tiny_config(f"train.seed={seed}"), data, tmp_path / name, folds)
    assert (
        read_weights(tmp_path / "a", 1)
        == read_weights(tmp_path / "b", 1)
        != read_weights(tmp_path / "c", 1)
    )


@pytest.mark.slow
@requires_cpu
def test_an_interrupted_fold_resumes_to_the_same_weights(data, tmp_path, monkeypatch):
    narrow = "model.args={decoder_pyramid_channels=32, decoder_segmentation_channels=64}"
    config = build_tiny_config(
        "train.steps=25", "model.architecture=fpn", narrow
    )  # FPN has dropout
    train_folds(config, data, tmp_path / "unbroken", [0])

    with interrupt_training_at(15):
        train_folds(config, data, tmp_path / "broken", [0])
    steps = record_calls(monkeypatch, loop, "run_training_step")
    train_folds(config, data, tmp_path / "broken", [0])
    assert len(steps) == 15
    assert read_weights(tmp_path / "broken") == read_weights(tmp_path / "unbroken")


def test_another_config_or_other_data_is_refused_with_the_difference(writable_run, writable_data):
    original_weights = read_weights(writable_run)
    edit_csv(writable_data / "train.csv", lambda rows: (rows[0].update(rle="1 1"), rows.pop()))
    with (writable_data / "train_images/2.tiff").open("ab") as file:
        file.write(b"\0")
    with pytest.raises(InputError) as caught:
        train_folds(build_tiny_config(), writable_data, writable_run)
    differences = ["train.steps was 150, now 4", "slides removed: 15", "slides changed: 1, 2"]
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == differences
    assert read_weights(writable_run) == original_weights


@pytest.mark.parametrize(
    "name", ["oof.csv", "folds.csv", "thumbnails/1.jpg", "report.html", "fold_0/history.json"]
)
def test_foreign_files_are_not_overwritten(data, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="would be overwritten"):
        train_folds(build_tiny_config(), data, tmp_path)


def test_a_rejected_config_leaves_the_output_directory_reusable(data, tmp_path):
    with pytest.raises(InputError, match="the folds are 0 to 2"):
        train_folds(build_tiny_config(), data, tmp_path, [3])
    with pytest.raises(InputError, match=r"unknown model\.encoder"):
        train_folds(build_tiny_config("model.encoder=nothing"), data, tmp_path, [0])
    with pytest.raises(InputError, match="multiple of 32, such as 96"):
        train_folds(build_tiny_config("train.crop=100"), data, tmp_path, [0])
    with pytest.raises(InputError, match="unknown loss 'focl'"):
        train_folds(build_tiny_config("train.losses.focl=1"), data, tmp_path, [0])
    with pytest.raises(InputError, match="cannot take 32 px"):
        train_folds(build_tiny_config("model.architecture=pan"), data, tmp_path, [0])
    assert train_folds(build_tiny_config(), data, tmp_path, [0]).summary()["folds"] == [0]


def test_a_fold_is_trained_by_one_process_at_a_time(data, tmp_path):
    train_folds(build_tiny_config(), data, tmp_path, [0])
    with lock_fold(Run.open(tmp_path), 1), pytest.raises(InputError, match="another process"):
        train_folds(build_tiny_config(), data, tmp_path, [1])


def test_a_diverging_loss_stops_the_run(data, tmp_path):
    with pytest.raises(InputError, match=r"lower train\.lr"):
        train_folds(build_tiny_config("train.lr=1e30"), data, tmp_path, [0])
    assert not Run.open(tmp_path).finished_folds


def test_gpu_out_of_memory_suggests_gradient_accumulation(data, tmp_path, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(loop, "run_training_step", raise_out_of_memory)
    with pytest.raises(InputError, match=r"train\.accumulate"):
        train_folds(build_tiny_config(), data, tmp_path, [0])
