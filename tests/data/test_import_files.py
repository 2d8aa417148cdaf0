"""No file or column is silently skipped, and ids survive a round trip."""

from pathlib import Path

import PIL.Image
import pytest

import ftu
from tests.helpers import assert_failure, assert_success, read_csv, run_cli


@pytest.mark.parametrize(
    "name", ["c_mask.png", "c.czi", "c.vsi", "c.mrxs", "more/c.png", "slides.zip"]
)
@pytest.mark.parametrize("command", ["import", "segment"])
def test_an_entry_that_is_no_readable_slide_is_named(run, run_import, name, command):
    (path := Path("images", name)).parent.mkdir(exist_ok=True)
    PIL.Image.new("RGB", (200, 160), "pink").save(path, "JPEG")
    options = "--image=images", "--organ=kidney", "--pixel-size=2", "--out=units"
    assert_failure(
        run_import(labels=None) if command == "import" else run_cli("segment", run, *options),
        name.partition("/")[0],
    )


def test_a_mask_beside_its_image_is_no_slide(run, run_import):
    PIL.Image.new("L", (200, 160)).save("images/a_mask.png")
    ftu.segment(run, "units", image="images", organ="kidney", pixel_size=2)
    assert sorted(path.stem for path in Path("units").glob("*.geojson")) == ["a", "b"]
    assert_failure(run_import(labels=None), "pass --labels")
    assert "1 training slides and 1 test" in assert_success(run_import(labels="images"))


@pytest.mark.parametrize(
    "header",
    [
        "file,Pixel size (um),Patient no",
        "Image name,MPP,Case ID",
        "filename,pixel_size [µm/px],Donor #",
    ],
)
def test_common_header_variants_are_recognised(run_import, header):
    Path("table.csv").write_text(f"{header}\na.png,0.5,7\nb.png,0.25,7\n", encoding="utf-8")
    assert_success(run_import("--table=table.csv", labels=None))
    rows = read_csv(Path("data/test.csv"))
    assert [(row["pixel_size"], row.get("patient")) for row in rows] == [
        ("0.5", "7"),
        ("0.25", "7"),
    ]


@pytest.mark.parametrize("column", ["Pixel size (nm)", "Patient pseudonym"])
def test_a_similar_header_is_rejected(run_import, column):
    Path("table.csv").write_text(f"file,{column}\na.png,500\n")
    assert_failure(run_import("--table=table.csv", labels=None), "unknown column")


@pytest.mark.parametrize("column", ["rle", "EncodedPixels"])
def test_a_tables_rle_column_is_the_label(run_import, read_imported, column):
    Path("table.csv").write_text(f"file,{column}\na.png,5 20\n")
    assert "1 training slides and 1 test" in assert_success(
        run_import("--table=table.csv", labels=None)
    )
    assert ftu.rle.encode(read_imported()[0]) == "5 20"


@pytest.mark.slow
@pytest.mark.parametrize("ids", [["1.0", "2.0"], ["=1+1", "@a"]])
def test_ids_round_trip_and_are_never_formulas(run, data, run_import, ids):
    for name, slide_id in zip("ab", ids, strict=True):
        Path(f"images/{name}.png").rename(f"images/{slide_id}.png")
    assert_success(run_import(labels=None))
    assert [row["id"][0] for row in read_csv(Path("data/test.csv"))] == ["'", "'"]
    assert ftu.predict(run, "data", "submission.csv")["id"].tolist() == ids
    ftu.adapt(run, data, "adapted", targets="data", set=["adapt.steps=2", "adapt.pixel_size=8"])
    assert not any(row["name"][0] in "=@" for row in read_csv(Path("adapted/targets.csv")))


def test_a_source_may_contain_the_letters_of_hpa(run_import):
    assert_success(run_import("--source=Zurich Pathology", labels=None))


def test_a_broken_image_link_names_its_target(run_import):
    assert_success(run_import(labels=None))
    Path("images/a.png").unlink()
    assert "broken link: its target" in run_cli("check", "data").stderr
