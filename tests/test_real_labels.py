"""Checks on the competition's own labels, which run where FTU_REAL_DATA names a copy of them."""

import gzip
import json
import os
import tarfile
from pathlib import Path

import pytest

from ftu import metrics, rle
from ftu.check import check_directory
from ftu.data.csv_files import write_csv
from ftu.data.directory import find_slide
from ftu.data.labels.outlines import read_outlines
from ftu.data.labels.units import find_unit_file, read_labelled_units
from ftu.data.tables import read_table
from ftu.errors import ErrorCollector
from ftu.submission.validation import validate_submission
from tests.helpers import read_csv, run_cli

REAL_DATA = Path(os.environ.get("FTU_REAL_DATA", ""))
pytestmark = pytest.mark.skipif("FTU_REAL_DATA" not in os.environ, reason="no real labels")


def get_shape(row):
    return int(row["img_height"]), int(row["img_width"])


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "train.csv"
    path.write_bytes(gzip.decompress((REAL_DATA / "labels/train_351.csv.gz").read_bytes()))
    return path


@pytest.mark.slow
def test_all_351_masks_round_trip(table):
    rows = read_csv(table)
    assert len(rows) == 351
    for row in rows:
        assert rle.encode(rle.decode(row["rle"], get_shape(row))) == row["rle"]


def test_the_real_table_parses_without_errors(table):
    errors = ErrorCollector()
    columns = ("organ", "img_height", "img_width", "pixel_size", "rle", "age", "sex")
    assert len(read_table(table, columns, (), errors)) == 351
    assert not errors


def test_polygons_agree_with_the_official_masks(tmp_path):
    with tarfile.open(REAL_DATA / "labels/train_annotations.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    for row in read_csv(REAL_DATA / "labels/train_141_real.csv"):
        outlines = read_outlines(tmp_path / "train_annotations" / f"{row['id']}.json")
        outlined = rle.union([outline.fill(get_shape(row)) for outline in outlines])
        assert metrics.Overlap.from_intervals(outlined, rle.parse(row["rle"])).dice > 0.95


@pytest.mark.slow
def test_the_real_slides_pass_the_check():
    findings = check_directory(REAL_DATA / "mini")
    assert not findings.errors
    assert [len(slides) for slides in findings.slides.values()] == [71, 30]


def test_the_ground_truth_is_a_valid_submission(tmp_path):
    rows = [(row["id"], row["rle"]) for row in read_csv(REAL_DATA / "mini_solution.csv")]
    write_csv(tmp_path / "submission.csv", ("id", "rle"), rows)
    verdict = validate_submission(tmp_path / "submission.csv", REAL_DATA / "mini")
    assert (verdict.row_count, verdict.errors, verdict.warnings) == (30, [], [])


@pytest.mark.parametrize(
    "case", sorted(path.parent.name for path in REAL_DATA.glob("import_cases/*/expected.json"))
)
def test_real_import_cases_give_their_expected_result(case, tmp_path, monkeypatch):
    monkeypatch.chdir(REAL_DATA / "import_cases" / case)
    description = json.loads(Path("expected.json").read_text())
    result = run_cli("import", *description["arguments"], "--out", tmp_path)
    if result.returncode or not description["expected"]:
        assert any(
            text in result.stderr.lower() for text in description.get("or_error_naming", [])
        ), result.stderr
        return
    for slide_id, expected in description["expected"].items():
        slide = find_slide(tmp_path, slide_id)
        assert (slide.pixel_size, slide.labels is None) == (
            expected["pixel_size"],
            expected["split"] == "test",
        )
        if "mask_area" in expected:
            assert rle.area(slide.intervals) == pytest.approx(expected["mask_area"], rel=0.01)
            assert (
                read_labelled_units(slide.label, find_unit_file(slide)).max()
                == expected["unit_count"]
            )
