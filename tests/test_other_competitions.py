"""Other competitions, each described by a TOML file alone."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

import ftu
from ftu import rle
from ftu.data import resampling
from ftu.data.csv_files import write_csv
from ftu.data.synthetic import SlideSpec, draw_slide
from tests.helpers import (
    assert_failure,
    assert_success,
    compute_reference_dice,
    decode_reference,
    read_csv,
    run_cli,
    train_tiny_run,
    write_blank_image,
)

HUBMAP_2021 = (
    (Path(__file__).parents[1] / "docs/data.md")
    .read_text(encoding="utf-8")
    .partition("```toml")[2]
    .partition("```")[0]
)
ROW_MAJOR = """
slug = "row-major"
rle_order = "rows"
submission_columns = ["ImageId", "Mask"]
classes = { islet = "Islet", duct = "Duct" }
columns = { id = "ImageId", rle = "Mask", organ = "Class" }
sources.clinic = { pixel_size = 4, image_width = 400 }
"""


def write_split(data, table_name, image_directory, header, specs, order):
    """Write generated slides, and return their masks by id. An organ of None is blank glass."""
    (data / image_directory).mkdir(parents=True)
    masks, rows = {}, []
    for index, spec in enumerate(specs):
        slide_id = f"{image_directory[:2]}{index}e5"
        image, mask = draw_slide(
            spec._replace(organ="spleen"), np.random.default_rng([len(specs), index])
        )
        tifffile.imwrite(path := data / image_directory / f"{slide_id}.tiff", image)
        if spec.source == "blank":
            write_blank_image(path, spec.shape, index)
        masks[slide_id] = mask & (spec.source != "blank")
        encoded = rle.encode(masks[slide_id].T if order == "rows" else masks[slide_id])
        rows.append([slide_id, encoded if "train" in table_name else "", spec.organ][: len(header)])
    write_csv(data / table_name, header, rows)
    return masks


def run_pipeline(data, directory, masks, header, order):
    """Run every command from `check` to `rehearse`, and return the bundle directory."""
    assert assert_success(run_cli("check", data)).endswith("No errors found.\n")
    run, submission, bundle = (directory / name for name in ("run", "submission.csv", "bundle"))
    printed = assert_success(
        train_tiny_run(data, run, "--set=train.steps=80", "--set=folds.count=2")
    )
    assert "imulated" not in printed
    dice = ftu.open_run(run).summary()["dice"]
    assert (
        json.loads(assert_success(run_cli("score", data / "train.csv", run / "oof.csv", "--json")))[
            "dice"
        ]
        == dice
        > 0.6
    )
    assert ftu.evaluate(run, data)["dice"].mean() == pytest.approx(dice, abs=0.01)
    assert_success(run_cli("predict", run, "--data", data, "--out", submission))
    assert assert_success(run_cli("validate", submission, "--data", data)).endswith(
        f"{len(masks)} rows.\n"
    )
    assert_success(run_cli("kaggle", "bundle", run, "--out", bundle))
    assert_success(
        run_cli("kaggle", "rehearse", bundle, "--data", data, "--out", directory / "rehearsed.csv")
    )
    assert (directory / "rehearsed.csv").read_bytes() == submission.read_bytes()
    rows = read_csv(submission)
    assert list(rows[0]) == header
    for slide_id, text in (row.values() for row in rows):
        truth = masks[slide_id].T if order == "rows" else masks[slide_id]
        assert compute_reference_dice(decode_reference(text, truth.shape), truth) > 0.6
    return bundle


@pytest.mark.slow
def test_the_hubmap_2021_layout_runs_from_check_to_rehearsal(tmp_path, monkeypatch):
    monkeypatch.setattr(
        resampling, "WHOLE_SLIDE_PIXELS", 500**2
    )  # so that slides are read in bands
    data, spec = tmp_path / "data", SlideSpec("glomerulus", "Hubmap", 0.5, (900, 1200))
    write_split(data, "train.csv", "train", ["id", "encoding"], [spec] * 4, "columns")
    masks = write_split(
        data, "sample_submission.csv", "test", ["id", "predicted"], [spec] * 2, "columns"
    )
    (data / "competition.toml").write_text(HUBMAP_2021)
    bundle = run_pipeline(data, tmp_path, masks, ["id", "predicted"], "columns")
    metadata = json.loads((bundle / "kernel/kernel-metadata.json").read_text())
    assert metadata["competition_sources"] == ["hubmap-kidney-segmentation"]


@pytest.mark.slow
def test_a_row_major_competition_with_empty_masks_runs_from_check_to_rehearsal(tmp_path):
    data, header = tmp_path / "data", ["ImageId", "Mask", "Class"]
    specs = [
        SlideSpec(organ, source, 4, (100, 150))
        for organ in ("islet", "duct")
        for source in ("clinic", "blank")
    ]
    write_split(data, "train.csv", "train_images", header, specs + specs[::2] * 3, "rows")
    masks = write_split(data, "test.csv", "test_images", header, specs, "rows")
    (data / "competition.toml").write_text(ROW_MAJOR)
    bundle = run_pipeline(data, tmp_path, masks, header[:2], "rows")
    assert "2 valid rows" in assert_success(run_cli("kaggle", "rehearse", bundle))
    (data / "competition.toml").write_text(ROW_MAJOR.replace('"rows"', '"columns"'))
    assert_failure(run_cli("check", data), "transposed")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"rows"', '"row"', "rle_order"),
        ("rle_order", "rle_ordre", "rle_ordre"),
        ("pixel_size = 4", "pixel_size = 400", "sources.clinic: a pixel size must be"),
        ("islet =", "Islet =", "write the name 'Islet' as 'islet'"),
        ("image_width = 400", "hidden_counts = { lung = 3 }", "lung is not among the classes"),
        ("slug =", "slug", "not valid TOML"),
    ],
)
def test_an_invalid_description_is_named(tmp_path, old, new, message):
    (tmp_path / "competition.toml").write_text(ROW_MAJOR.replace(old, new))
    assert_failure(run_cli("check", tmp_path), message)
