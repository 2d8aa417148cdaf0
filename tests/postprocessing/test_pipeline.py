import shutil
from pathlib import Path

import numpy as np
import pytest

import ftu
from ftu import registry, rle
from ftu.config import Step
from ftu.postprocessing.pipeline import Geometry, Pipeline
from tests.helpers import (
    assert_failure,
    assert_success,
    build_tiny_config,
    draw_disc,
    filter_rows,
    read_csv,
    run_cli,
    train_tiny_run,
)

PLUGIN = """
import ftu


@ftu.register_postprocess("clear_left")
def clear_left(mask, probabilities, pixel_size, *, width):
    mask[:, : round(width / pixel_size)] = False
    return mask
"""
LARGE, SMALL, HOLE = (
    draw_disc((60, 120), (30, 30), 20),
    draw_disc((60, 120), (30, 90), 4),
    draw_disc((60, 120), (30, 30), 5),
)
PROBABILITIES = (0.9 * (LARGE & ~HOLE) + 0.6 * SMALL).astype(np.float16)
IMAGE = Geometry("kidney", (60, 120), 2)


def apply_step(image=IMAGE, allow_empty=True, **step):
    intervals = Pipeline([Step(**step)]).compute_intervals(
        PROBABILITIES, image, 0.5, allow_empty=allow_empty
    )
    return rle.draw(intervals, image.shape)


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"name": "remove_small_objects", "min_area": 4 * SMALL.sum() + 1}, LARGE & ~HOLE),
        ({"name": "remove_small_objects", "min_area": 4 * SMALL.sum()}, LARGE & ~HOLE | SMALL),
        (
            {"name": "remove_small_objects", "min_area": 1e9, "organs": ["lung"]},
            LARGE & ~HOLE | SMALL,
        ),
        ({"name": "fill_holes"}, LARGE | SMALL),
        ({"name": "fill_holes", "max_area": 4 * HOLE.sum() - 1}, LARGE & ~HOLE | SMALL),
        ({"name": "remove_low_peak_objects", "min_peak": 0.7}, LARGE & ~HOLE),
    ],
)
def test_built_in_steps_produce_the_expected_mask(step, expected):
    assert np.array_equal(apply_step(**step), expected)


def test_a_step_keeps_the_sub_pixel_edges_of_the_other_objects():
    image = Geometry("kidney", (600, 1200), 0.2)
    unprocessed = ftu.to_mask(PROBABILITIES, image.shape, 0.5)
    unprocessed[:, 700:] = False
    assert np.array_equal(
        apply_step(image, name="remove_small_objects", min_area=1000), unprocessed
    )


def test_the_fallback_follows_the_steps():
    step = {"name": "remove_small_objects", "min_area": 1e9}
    assert not apply_step(**step).any()
    assert apply_step(allow_empty=False, **step).any()


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("name='remove_small_object'", "did you mean 'remove_small_objects'"),
        ("name='remove_small_objects'", "min_area"),
        ("name='remove_low_peak_objects', min_peak=50", "must be 0 to 1, got 50"),
        ("name='fill_holes', size=3", "size"),
        ("name='fill_holes', organs=['islet']", "unknown organ 'islet'"),
    ],
)
def test_an_invalid_step_fails_before_training(two_organ_data, tmp_path, step, message):
    assert_failure(
        train_tiny_run(two_organ_data, tmp_path / "run", f"--set=postprocess.steps=[{{{step}}}]"),
        message,
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_runs_with_different_steps_are_no_ensemble(run, data, two_organ_data, tmp_path):
    steps = {"postprocess.steps": [{"name": "fill_holes", "organs": ["lung"]}]}
    rescored = ftu.rescore(run, data, tmp_path / "rescored", set=steps)
    with pytest.raises(ftu.InputError, match=r"differ in postprocess\.steps for lung"):
        ftu.predict([run, rescored], two_organ_data)
    assert ftu.predict([run, rescored], two_organ_data, set=steps, threshold=0.4).equals(
        ftu.predict([run, run], two_organ_data, set=steps, threshold=0.4)
    )
    assert ftu.blend(rescored, tmp_path / "blend").summary()["dice"] == rescored.summary()["dice"]


@pytest.mark.slow
def test_a_plugin_step_gives_the_same_masks_everywhere(two_organ_data, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_loaded_plugins", {})
    (plugin := tmp_path / "steps.py").write_text(PLUGIN)
    plain = ftu.train(
        build_tiny_config("train.steps=30"), two_organ_data, tmp_path / "plain", folds=0
    )
    steps = {"postprocess.steps": [{"name": "clear_left", "width": 160}]}
    run = ftu.rescore(plain, two_organ_data, tmp_path / "run", set=steps, plugin=plugin)
    oof = read_csv(run.directory / "oof.csv")
    assert oof != read_csv(plain.directory / "oof.csv")

    held_out = tmp_path / "held_out"  # the held-out slides, as both training and test slides
    held_out.mkdir()
    for split in ("train", "test"):
        (held_out / f"{split}_images").symlink_to(two_organ_data / "train_images")
        filter_rows(
            Path(shutil.copy(two_organ_data / "train.csv", held_out / f"{split}.csv")),
            lambda row: run.slides[row["id"]].fold == 0,
        )
    assert ftu.evaluate(run, held_out)["dice"].tolist() == run.scores()["dice"].tolist()
    assert ftu.predict(run, held_out).to_dict("records") == oof
    ftu.pseudo_label(run, held_out, tmp_path / "pseudo")
    assert read_csv(tmp_path / "pseudo/labels_all_folds.csv") == oof
    assert ftu.segment(run, tmp_path / "units", data=held_out)["centroid_x_px"].min() > 160 / 0.4
    assert_success(
        run_cli(
            "kaggle",
            "bundle",
            run.directory,
            "--out",
            tmp_path / "bundle",
            "--only=organ=lung",
            "--only=organ=prostate",
        )
    )
    assert_success(
        run_cli(
            "kaggle",
            "rehearse",
            tmp_path / "bundle",
            "--data",
            held_out,
            "--out",
            tmp_path / "rehearsed.csv",
        )
    )
    assert read_csv(tmp_path / "rehearsed.csv") == oof
    adapted = ftu.adapt(
        run, two_organ_data, tmp_path / "adapted", set=["adapt.steps=2", "adapt.pixel_size=8"]
    )
    assert adapted.config.postprocess == run.config.postprocess

    registry._loaded_plugins.clear()
    ftu.write_report(run, tmp_path / "report.html")
    with pytest.raises(ftu.InputError, match="needs its plugin"):
        ftu.predict(run, held_out)
    assert len(ftu.predict(run, held_out, plugin=list(run.layout.step_plugin_directory.iterdir())))


def test_a_custom_script_that_would_skip_the_steps_is_rejected(run, tmp_path):
    (script := tmp_path / "mine.py").write_text('DATASET = ""\nMANIFEST_SHA256 = ""\n')
    options = "--script", script, "--set=postprocess.steps=[{name='fill_holes'}]"
    assert_failure(
        run_cli("kaggle", "bundle", run, "--out", tmp_path / "bundle", *options), "would skip"
    )
