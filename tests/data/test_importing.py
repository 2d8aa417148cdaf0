import json
import shlex
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given
from skimage import measure

from ftu import metrics, rle
from ftu.data.directory import read_slides
from ftu.data.labels import mask_images
from ftu.data.labels.outlines import Outline
from ftu.data.labels.units import find_unit_file, read_labelled_units
from ftu.instances.measuring import measure_units
from tests.helpers import (
    TINY_OPTIONS,
    assert_failure,
    assert_success,
    mask_pairs,
    masks,
    read_csv,
    run_cli,
)

NUMBERED = np.zeros((60, 80), np.uint8)
NUMBERED[10:30, 10:30], NUMBERED[10:30, 30:50] = 1, 2  # they touch
SQUARES = [
    [[side, 10], [side + 20, 10], [side + 20, 30], [side, 30], [side, 10]] for side in (10, 30)
]
POLYGONS = [[[side, 10], [side + 19, 10], [side + 19, 29], [side, 29]] for side in (10, 30)]


def build_feature(rings, name="Islet"):
    geometry = {"type": "Polygon", "coordinates": rings}
    return {
        "type": "Feature",
        "geometry": geometry,
        "properties": {"classification": {"name": name}},
    }


def write_file(path, content):
    if isinstance(content, list | dict):
        path.write_text(json.dumps(content))
    elif path.suffix == ".tif":
        tifffile.imwrite(path, content, rowsperstrip=7, compression="zlib")
    else:
        PIL.Image.fromarray(content).save(path, quality=95)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mask_images, "_BAND_PIXELS", 1)
    for name in ("images", "labels"):
        Path(name).mkdir()
    rng = np.random.default_rng(0)
    for name in ("a.png", "b.tif"):
        write_file(Path("images", name), rng.integers(50, 255, (60, 80, 3), np.uint8))
    return tmp_path


def run_import(*options):
    return run_cli("import", "images", "--out", "data", *options)


ISLETS = ("--labels", "labels", "--organ", "Islet", "--pixel-size", 2)
TISSUE = build_feature([[[0, 0], [80, 0], [80, 60], [0, 60]]], "Tissue")
LABELS = {
    "binary": ("a.png", (NUMBERED > 0) * np.uint8(255), 1),
    "one bit": ("a_mask.png", NUMBERED > 0, 1),
    "ones": ("a.tif", (NUMBERED > 0).astype(np.float32), 1),
    "jpeg": ("a.jpg", (NUMBERED > 0) * np.uint8(255), 1),
    "numbered": ("a_anno.bmp", NUMBERED, 2),
    "deep numbers": ("a.tif", NUMBERED * np.int32(70_000), 2),
    "colours": ("a.png", np.array([[0, 0, 0], [255, 0, 0], [0, 0, 255]], np.uint8)[NUMBERED], 2),
    "qupath": (
        "a.geojson",
        {"type": "FeatureCollection", "features": [build_feature([square]) for square in SQUARES]},
        2,
    ),
    "qupath's list": (
        "a.png.geojson",
        [TISSUE, *(build_feature([square]) for square in SQUARES)],
        2,
    ),
    "polygons": ("a.json", POLYGONS, 2),
}


@pytest.mark.parametrize("form", LABELS)
def test_every_label_format_gives_the_same_mask(directory, form):
    name, content, count = LABELS[form]
    write_file(Path("labels", name), content)
    assert "1 training slides and 1 test images" in assert_success(run_import(*ISLETS))
    (slide,) = read_slides(Path("data"), "train")
    assert (slide.organ, slide.path.is_symlink()) == ("islet", True)
    assert np.array_equal(slide.label.draw_mask(), NUMBERED > 0)
    assert read_labelled_units(slide.label, find_unit_file(slide)).max() == count
    assert_success(run_cli("check", "data"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.png", NUMBERED, "c.png has no image"),
        ("a.png", NUMBERED[:50], "a.png is 50 high and 80 wide"),
        ("a.json", [[[500, 500], [600, 500], [600, 600]]], "outside its 60 x 80 image"),
        ("a.geojson", [TISSUE, build_feature([SQUARES[0]], "Duct")], "choose one with --class"),
        ("a.tif", NUMBERED / 3, "apply a threshold"),
    ],
)
def test_an_invalid_label_is_rejected_by_name(directory, name, content, message):
    write_file(Path("labels", name), content)
    assert_failure(run_import(*ISLETS), message)
    assert not Path("data").exists()


def test_metadata_precedence_is_file_then_table_then_options(directory):
    assert_failure(run_import("--organ", "kidney"), "does not state its pixel size")
    assert_failure(run_import("--organ", "kidny", "--pixel-size", 1), "did you mean 'kidney'")
    tifffile.imwrite("images/c.ome.tif", NUMBERED, metadata={"PhysicalSizeX": 0.25})
    Path("facts.csv").write_text(
        "File;Organ;Pixel size;Patient;Source\na.png;Lung;0,5;P1;HuBMAP\nb;;;P2;\n"
    )
    assert_success(run_import("--organ", "kidney", "--pixel-size", 1, "--table", "facts.csv"))
    columns = ["id", "organ", "pixel_size", "data_source", "patient"]
    assert [[row[column] for column in columns] for row in read_csv(Path("data/test.csv"))] == [
        ["a", "lung", "0.5", "hubmap", "p1"],
        ["b", "kidney", "1.0", "", "p2"],
        ["c", "kidney", "0.25", "", ""],
    ]


@given(masks)
def test_exported_outlines_rasterize_to_their_mask(mask):
    units = measure_units(measure.label(mask), mask.shape, 1)
    parts = [
        Outline(list(map(np.array, rings))).fill(mask.shape)
        for unit in units
        for rings in unit.polygons
    ]
    assert np.array_equal(rle.union(parts), rle.find_intervals(mask))


@given(mask_pairs)
def test_embedding_and_union_of_intervals_match_mask_operations(pair):
    (height, width), whole = pair[0].shape, np.zeros((20, 20), bool)
    whole[20 - height :, :width] = pair[0]
    whole[:height, 3 : 3 + width] |= pair[1]
    parts = [rle.embed_mask(pair[0], 20 - height, 0, 20), rle.embed_mask(pair[1], 0, 3, 20)]
    assert np.array_equal(rle.union(parts), rle.find_intervals(whole))


@pytest.mark.slow
def test_the_documented_import_to_segment_workflow_runs(run, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("slides", "labels"):
        Path(name).mkdir()
    for slide_id in ("100010", "100011", "100012", "100013", "100014", "100015"):
        row = next(row for row in read_csv(data / "solution.csv") if row["id"] == slide_id)
        image = tifffile.imread(data / f"test_images/{slide_id}.tiff")
        tifffile.imwrite(
            f"slides/{slide_id}.ome.tif",
            image,
            metadata={"PhysicalSizeX": float(row["pixel_size"])},
        )
        if slide_id != "100012":
            truth = rle.decode(row["rle"], image.shape[:2])
            write_file(Path(f"labels/{slide_id}.png"), measure.label(truth).astype(np.uint8))
    Path("runs").mkdir()
    Path("runs/cpu").symlink_to(run)
    manual = (Path(__file__).parents[2] / "docs/own-slides.md").read_text(encoding="utf-8")
    for line in manual.split("```")[1].removeprefix("sh").strip().splitlines():
        words = shlex.split(line, comments=True)[1:]
        if words[0] == "train":
            words = ["train", "demo", *words[2:], *TINY_OPTIONS, "--set=train.steps=40"]
        printed = assert_success(run_cli(*words))
        assert "HuBMAP" not in printed
    assert {row["organ"] for row in read_csv(Path("units/units.csv"))} == {"islet"}
    features = json.loads(Path("units/100012.geojson").read_text())["features"]
    assert features[0]["properties"]["classification"]["name"] == "Islet"
    mask = np.asarray(PIL.Image.open("units/100012_mask.png"))
    row = next(row for row in read_csv(data / "solution.csv") if row["id"] == "100012")
    assert metrics.dice(mask, rle.decode(row["rle"], mask.shape)) > 0.5
    assert (
        "imulated"
        not in Path("runs/islets/report.html").read_text(encoding="utf-8").partition("<script")[0]
    )
    assert_failure(
        run_cli("kaggle", "bundle", "runs/islets", "--out", "bundle"), "competition's organs"
    )
    assert_success(
        run_cli("adapt", "runs/islets", "--data", "data", "--out", "adapted", "--set=adapt.steps=2")
    )
