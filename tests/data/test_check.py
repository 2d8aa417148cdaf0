import json
import shutil

import numpy as np
import PIL.Image
import pytest
import tifffile

from ftu import rle
from ftu.check import check_directory
from ftu.data.csv_files import write_csv
from ftu.data.synthetic import SlideSpec, write_train_split
from ftu.errors import InputError
from tests.helpers import (
    HUBMAP_PIXEL_SIZES,
    ORGANS,
    assert_failure,
    assert_success,
    edit_csv,
    filter_rows,
    run_cli,
    train_tiny_run,
)

SQUARE = [[10, 50], [39, 50], [39, 79], [10, 79]]


def test_synthetic_data_is_valid_and_covers_the_real_pixel_sizes(data):
    findings = check_directory(data)
    assert (findings.errors, findings.warnings) == ([], [])
    assert {slide.pixel_size for slide in findings.slides["test"]} == {
        0.4,
        *HUBMAP_PIXEL_SIZES.values(),
    }


def test_check_reports_all_errors_together(writable_data):
    images = writable_data / "train_images"
    (images / "1.tiff").unlink()
    (images / "2.tiff").write_bytes((images / "2.tiff").read_bytes()[:5000])
    shutil.copy(images / "6.tiff", images / "7.tiff")
    shutil.copy(images / "8.tiff", images / "8.tif")

    def corrupt_rows(rows):
        rows[2].update(organ="lungs")
        rows[3].update(img_height=5000)
        shape = int(rows[4]["img_height"]), int(rows[4]["img_width"])
        rows[4].update(rle=rle.encode(rle.decode(rows[4]["rle"], shape).T))
        rows[6].update(rows[5] | {"id": "7"})
        rows[8].update(rle="")

    edit_csv(writable_data / "train.csv", corrupt_rows)
    findings = check_directory(writable_data)
    causes = [
        "no image for id 1",
        "2.tiff cannot be read",
        "unknown organ 'lungs'",
        "its row says 5000",
        "id 5: the mask is transposed",
        "ids 6, 7 are the same image",
        "id 8 has several images",
    ]
    assert [sum(cause in message for message in findings.errors) for cause in causes] == [1] * 7
    assert len(findings.errors) == 7
    assert findings.warnings == ["id 9: the mask is empty"]


@pytest.mark.parametrize(
    ("polygons", "cause"),
    [
        ([SQUARE], None),
        ([[corner[::-1] for corner in SQUARE]], "transposed"),
        ([SQUARE[:3]], "disagrees"),
        ({"geometry": 1}, "not a JSON list of polygons"),
    ],
)
def test_masks_are_compared_with_their_polygons(tmp_path, polygons, cause):
    mask = np.zeros((100, 100), bool)
    mask[50:80, 10:40] = True
    header = ["id", "organ", "img_height", "img_width", "pixel_size", "rle"]
    write_csv(tmp_path / "train.csv", header, [(1, "lung", 100, 100, 0.4, rle.encode(mask))])
    for name in ("train_images", "train_annotations"):
        (tmp_path / name).mkdir()
    tifffile.imwrite(tmp_path / "train_images/1.tiff", np.full((100, 100, 3), 200, np.uint8))
    (tmp_path / "train_annotations/1.json").write_text(json.dumps(polygons))
    assert [cause in message for message in check_directory(tmp_path).errors] == [True] * bool(
        cause
    )


@pytest.mark.parametrize("rle_last", [False, True])
def test_a_table_truncated_inside_an_rle_is_rejected(writable_data, rle_last):
    if rle_last:
        edit_csv(
            writable_data / "train.csv",
            lambda rows: [(row.pop("age"), row.pop("sex")) for row in rows],
        )
    lines = (writable_data / "train.csv").read_text().splitlines()
    row, _, text = lines[9].partition(",4,")
    (writable_data / "train.csv").write_text(
        "\n".join([*lines[:9], f"{row},4,{' '.join(text.split()[:40])}"])
    )
    for result in (
        run_cli("check", writable_data),
        train_tiny_run(writable_data, writable_data / "run"),
    ):
        assert_failure(result, "the file may be truncated")


def test_images_without_a_row_are_reported(writable_data):
    filter_rows(writable_data / "train.csv", lambda row: int(row["id"]) < 14)
    result = run_cli("check", writable_data)
    assert "no row for 2 images: 14.tiff, 15.tiff" in result.stderr
    assert assert_success(result).endswith("but see the warnings.\n")


def test_row_major_masks_in_square_images_are_detected(tmp_path):
    write_train_split(tmp_path, [SlideSpec(organ, "HPA", 2, (300, 300)) for organ in ORGANS * 2])
    assert assert_success(run_cli("check", tmp_path)).endswith("No errors found.\n")
    shutil.copy(tmp_path / "train.csv", tmp_path / "truth.csv")

    def encode_row_major(rows):
        for row in rows:
            row["rle"] = rle.encode(rle.decode(row["rle"], (300, 300)).T)

    edit_csv(tmp_path / "train.csv", encode_row_major)
    assert_failure(run_cli("check", tmp_path), "transposed")
    assert (
        "along the rows" in run_cli("score", tmp_path / "truth.csv", tmp_path / "train.csv").stderr
    )


@pytest.mark.parametrize("suffix", [".svs", ".ome.tif", ".bmp", ".PNG"])
def test_other_image_suffixes_are_found(two_organ_data, suffix):
    image = two_organ_data / "train_images/3.tiff"
    if suffix in (".bmp", ".PNG"):
        PIL.Image.fromarray(tifffile.imread(image)).save(image.with_suffix(suffix))
    else:
        tifffile.imwrite(image.with_name(f"3{suffix}"), tifffile.imread(image))
    image.unlink()
    assert assert_success(run_cli("check", two_organ_data)).endswith("No errors found.\n")


@pytest.mark.parametrize(
    ("per_inch", "refused"),
    [
        (25_400 / 0.93, True),
        (25_400 / 0.41, False),
        *((resolution, False) for resolution in (1, 72, 96, 300, 2400, 4800)),
    ],
)
def test_a_row_must_not_contradict_its_files_pixel_size(two_organ_data, per_inch, refused):
    image = two_organ_data / "train_images/3.tiff"
    tifffile.imwrite(image, tifffile.imread(image), resolution=(per_inch, per_inch))
    assert (
        "states a pixel size of 0.93 µm, not 0.4" in run_cli("check", two_organ_data).stderr
    ) == refused


def test_a_labelled_image_with_an_orientation_tag_is_ambiguous(two_organ_data):
    image = two_organ_data / "train_images/3.tiff"
    tifffile.imwrite(image, tifffile.imread(image), extratags=[(274, "H", 1, 3)])
    assert_failure(run_cli("check", two_organ_data), "orientation tag")


def test_a_directory_without_tables_is_rejected(tmp_path):
    with pytest.raises(InputError, match="neither"):
        check_directory(tmp_path)
