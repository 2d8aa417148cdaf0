import shutil
from dataclasses import replace

import numpy as np
import pytest

import ftu
from ftu import blend, score
from ftu.data.images.files import read_image
from ftu.data.resampling import resize_mask
from ftu.errors import InputError
from ftu.evaluation.scores import summarise_scores
from ftu.inference.predictor import Predictor
from ftu.runs.run import Run
from tests.helpers import (
    VIEWS,
    assert_failure,
    assert_success,
    build_tiny_config,
    run_cli,
    train_folds,
)


def invert_predictions(directory, folds):
    """Corrupt a run's out-of-fold predictions in `folds`."""
    run = Run.open(directory)
    for slide_id in (slide_id for slide_id, slide in run.slides.items() if slide.fold in folds):
        for view in VIEWS:
            run.results.save_probabilities(
                slide_id, view, run.results.load_probabilities(slide_id, view)[::-1]
            )


def compute_mean_weight(summary, run_index):
    return sum(summary["organ_weights"][run_index][1].values()) / len(summary["organs"])


def test_a_run_that_lowers_dice_gets_a_low_weight(run, writable_run, data, tmp_path):
    invert_predictions(writable_run, [0, 1, 2])
    summary = blend([run, writable_run], tmp_path / "blend").summary()
    assert compute_mean_weight(summary, 1) <= 0.2
    assert summary["dice"] == pytest.approx(Run.open(run).summary()["dice"], abs=0.02)
    rescored = summarise_scores(score(data / "train.csv", tmp_path / "blend/oof.csv"))
    assert rescored["dice"] == summary["dice"]


def test_a_gain_on_one_slide_changes_no_weight(run, writable_run, tmp_path):
    other = Run.open(writable_run)
    slide_id = other.scores().sort_values("dice")["id"].iloc[-1]
    other.results.save_probabilities(
        slide_id, "plain", 1 - other.results.load_probabilities(slide_id)
    )
    summary = blend([run, writable_run], tmp_path / "blend").summary()
    assert {
        dice for _, dice_by_run in summary["organ_weights"] for dice in dice_by_run.values()
    } == {0.5}


def test_blend_weights_are_cross_fitted(run, writable_run, tmp_path):
    invert_predictions(writable_run, [0])
    blend([run, writable_run], tmp_path / "blend")
    blended = Run.open(tmp_path / "blend")
    for slide_id in (slide_id for slide_id, slide in blended.slides.items() if slide.fold == 0):
        original_probabilities = Run.open(run).results.load_probabilities(slide_id)
        np.testing.assert_allclose(
            blended.results.load_probabilities(slide_id),
            (original_probabilities + original_probabilities[::-1]) / 2,
            atol=1e-3,
        )
    assert compute_mean_weight(blended.summary(), 0) > 0.5


@pytest.mark.slow
def test_a_blend_is_self_contained_and_predicts_with_its_weights(writable_run, data, tmp_path):
    other = tmp_path / "other"
    train_folds(build_tiny_config("model.pixel_size=6"), data, other)
    shares = [
        view
        for _, view in blend([writable_run, other], tmp_path / "blend").summary()["organ_weights"]
    ]
    image = read_image(data / "test_images/100011.tiff"), "prostate", 6.263
    parts = [Predictor.load(directory).members[0] for directory in (writable_run, other)]
    weighted = [
        replace(part, weights=part_weights)
        for part, part_weights in zip(parts, shares, strict=True)
        if part_weights
    ]
    shutil.rmtree(writable_run), shutil.rmtree(other)
    blended = Predictor.load(tmp_path / "blend").probabilities(*image)
    assert np.array_equal(blended, Predictor(weighted, {}).probabilities(*image))


@pytest.mark.slow
def test_blending_rejects_other_folds_and_a_non_empty_directory(run, writable_run, data, tmp_path):
    train_folds(build_tiny_config("folds.seed=1"), data, tmp_path / "other")
    with pytest.raises(InputError, match="differ in slides, folds"):
        blend([run, tmp_path / "other"], tmp_path / "blend")
    with pytest.raises(InputError, match="new or empty directory"):
        blend([run], writable_run)


def test_a_run_for_one_organ_gets_a_weight_for_that_organ_alone(writable_run, data, tmp_path):
    lung = train_folds(build_tiny_config("train.organs=['lung']"), data, tmp_path / "lung")
    assert {entry.organ for entry in lung.slides.values()} == {"lung"} == set(lung.metadata.classes)
    inaccurate_run = Run.open(writable_run)
    for view in VIEWS:
        for slide_id, label in lung.results.read_labels(view).items():
            truth = resize_mask(
                label.draw_mask(), lung.results.load_probabilities(slide_id, view).shape
            ).astype("f2")
            lung.results.save_probabilities(slide_id, view, truth)
            inaccurate_run.results.save_probabilities(slide_id, view, 1 - truth)
    blended = blend([writable_run, lung], tmp_path / "blend")
    general, special = (weights for _, weights in blended.summary()["organ_weights"])
    assert special.keys() == {"lung"}
    assert special["lung"] > 0.5
    assert (general["kidney"], len(blended.scores())) == (1, 15)
    image = read_image(data / "test_images/100011.tiff"), "prostate", 6.263
    assert np.array_equal(
        *(Predictor.load(directory).probabilities(*image) for directory in (blended, writable_run))
    )


def test_given_weights_replace_the_search_for_their_organ(run, tmp_path):
    assert_success(
        run_cli(
            "blend", run, run, "--out", tmp_path, "--weights", "Lung=0,1", "--weights=spleen=3, 1"
        )
    )
    first, second = ftu.open_run(tmp_path).metadata.blend_weights
    assert ("lung" in first, second["lung"], first["spleen"], first["kidney"]) == (
        False,
        1,
        0.75,
        0.5,
    )


@pytest.mark.parametrize(
    "weights", ["lung=1", "lung=0,0", "lung=-1,2", "lung=nan,1", "lung=1,nan", "a,b", "islet=1,1"]
)
def test_invalid_weights_are_rejected(run, tmp_path, weights):
    assert_failure(run_cli("blend", run, run, "--out", tmp_path, "--weights", weights), "--weights")
