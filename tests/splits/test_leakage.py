"""No slide is scored by a network that learned from it, its copy or its donor."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest
import tifffile

import ftu
from ftu import rle
from tests.helpers import (
    assert_failure,
    assert_success,
    build_tiny_config,
    edit_csv,
    filter_rows,
    read_csv,
    run_cli,
    train_tiny_run,
)

COPIES = {
    "png": (".png", lambda pixels: pixels),
    "jpeg": (".jpg", lambda pixels: pixels),
    "turned": (".png", np.rot90),
    "mirrored and smaller": (".png", lambda pixels: pixels[::2, ::-2]),
}


def read_folds(run):
    return {row["id"]: row["fold"] for row in read_csv(run / "folds.csv")}


def add_column(data, name, values):
    def add(rows):
        for row, value in zip(rows, values, strict=True):
            row[name] = value

    edit_csv(data / "train.csv", add)


def add_copy(data, directory, kind, new_id="copy"):
    """Add a copy of slide 3 of `data` to `directory`."""
    suffix, change = COPIES[kind]
    row = next(row for row in read_csv(data / "train.csv") if row["id"] == "3")
    image = tifffile.imread(data / "train_images/3.tiff")
    mask, pixels = change(rle.decode(row["rle"], image.shape[:2])), change(image)
    PIL.Image.fromarray(pixels).save(directory / f"train_images/{new_id}{suffix}")
    row |= {"id": new_id, "img_height": mask.shape[0], "img_width": mask.shape[1], "age": ""}
    row |= {"rle": rle.encode(mask), "pixel_size": 0.4 * (image.size / pixels.size) ** 0.5}
    edit_csv(directory / "train.csv", lambda rows: rows.append(row))


def test_slides_of_one_donor_share_a_fold_by_default(two_organ_data, tmp_path):
    add_column(two_organ_data, "age", [50, 50, 50, 60, 70, 70])
    add_column(two_organ_data, "sex", ["Male"] * 6)
    assert_success(train_tiny_run(two_organ_data, tmp_path / "run", "--fold", 0))
    assert read_folds(tmp_path / "run")["3"] == read_folds(tmp_path / "run")["8"]


@pytest.mark.slow
@pytest.mark.parametrize("column", ["patient", "Donor", "patient_id"])
def test_slides_of_one_patient_share_a_fold_across_organs(two_organ_data, tmp_path, column):
    add_column(two_organ_data, column, ["a", "b", "A", "a", "c", "c"])
    assert_success(train_tiny_run(two_organ_data, tmp_path / "run", "--fold", 0))
    a, b, a2, a3, c, c2 = read_folds(tmp_path / "run").values()
    assert a == a2 == a3 != b != c == c2


def test_a_fold_column_is_used_unless_it_leaks(two_organ_data, tmp_path):
    add_column(two_organ_data, "fold", [2, 2, 0, 1, 1, 1])
    assert_success(train_tiny_run(two_organ_data, tmp_path / "run", "--fold", 0))
    assert list(read_folds(tmp_path / "run").values()) == list("220111")
    assert_failure(
        train_tiny_run(two_organ_data, tmp_path / "other", "--set", "folds.count=5"),
        "set folds.count=3",
    )
    add_column(two_organ_data, "patient", "aabbcd")
    assert_failure(train_tiny_run(two_organ_data, tmp_path / "other"), "splits ids 8, 9")
    add_column(two_organ_data, "fold", [1, 1, 2, 2, 3, 3])
    assert_failure(train_tiny_run(two_organ_data, tmp_path / "other"), "from 0")


@pytest.mark.slow
def test_one_image_under_several_ids_stays_in_one_fold(two_organ_data, tmp_path):
    for kind in COPIES:
        add_copy(two_organ_data, two_organ_data, kind, kind)
    assert_success(train_tiny_run(two_organ_data, tmp_path / "run", "--fold", 0))
    assert len({read_folds(tmp_path / "run")[slide_id] for slide_id in ("3", *COPIES)}) == 1


@pytest.mark.parametrize("kind", COPIES)
def test_a_duplicate_of_a_scored_slide_is_detected_by_fingerprint(
    writable_run, data, external_data, tmp_path, kind
):
    filter_rows(external_data / "train.csv", lambda row: row["id"] == "100011")
    add_copy(data, external_data, kind)
    assert_failure(
        train_tiny_run(data, tmp_path / "other", "--extra", external_data), "ids copy of"
    )
    assert "1 slides are" in run_cli("evaluate", writable_run, "--data", external_data).stderr


@pytest.mark.slow
def test_a_copy_of_an_extra_slide_is_not_scored(two_organ_data, external_data, tmp_path):
    filter_rows(external_data / "train.csv", lambda row: row["id"] == "100011")
    assert_success(train_tiny_run(two_organ_data, tmp_path / "run", "--extra", external_data))
    copy = shutil.copytree(external_data, tmp_path / "copy") / "train_images/100011.tiff"
    PIL.Image.fromarray(tifffile.imread(copy)).save(copy.with_suffix(".png"))
    copy.unlink()
    assert_failure(
        run_cli("evaluate", tmp_path / "run", "--data", tmp_path / "copy"), "fitted to ids 100011"
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["P\u00a01", "p  1", "P 1\u200b"])
def test_whitespace_variants_are_one_patient(two_organ_data, tmp_path, variant):
    add_column(two_organ_data, "patient", ["P 1", "b", variant, "c", "d", "e"])
    assert_success(train_tiny_run(two_organ_data, tmp_path / "run", "--fold", 0))
    assert read_folds(tmp_path / "run")["3"] == read_folds(tmp_path / "run")["8"]


def test_an_extra_slide_of_an_implied_donor_is_left_out(two_organ_data, external_data, tmp_path):
    filter_rows(external_data / "train.csv", lambda row: row["id"] == "100007")
    donor = read_csv(two_organ_data / "train.csv")[0]
    edit_csv(
        external_data / "train.csv", lambda rows: rows[0].update(age=donor["age"], sex=donor["sex"])
    )
    run = ftu.train(
        build_tiny_config("train.exclude=[3, 8, 13]"),
        two_organ_data,
        tmp_path / "run",
        extra=external_data,
    )
    fold_organs = json.loads((run.folder / "run.json").read_text())["fold_organs"]
    assert ["lung" in organs for organs in fold_organs] == [
        str(fold) != read_folds(run.folder)["3"] for fold in range(3)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("donor_columns", [["patient"], ["age", "sex"]])
def test_evaluate_never_scores_a_donor_with_a_fold_that_trained_on_it(
    two_organ_data, external_data, tmp_path, donor_columns
):
    filter_rows(external_data / "train.csv", lambda row: row["id"] == "100007")
    add_column(two_organ_data, "patient", "abcdef")
    donor = read_csv(two_organ_data / "train.csv")[0]
    edit_csv(
        external_data / "train.csv",
        lambda rows: rows[0].update({name: donor[name] for name in donor_columns}),
    )
    run = ftu.train(build_tiny_config(), two_organ_data, tmp_path / "run")
    assert "holdout fold" in run_cli("evaluate", run.folder, "--data", external_data).stderr
    ftu.refit(run, two_organ_data, tmp_path / "refit")
    assert_failure(
        run_cli("evaluate", tmp_path / "refit", "--data", external_data), "of their donors"
    )
