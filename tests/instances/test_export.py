import json

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import tifffile

from ftu import metrics, rle, segment
from ftu.data import resampling
from ftu.data.directory import read_slides
from ftu.data.images.files import read_image
from ftu.errors import InputError
from ftu.inference.predictor import Predictor
from ftu.instances import export
from tests.helpers import assert_failure, read_csv, run_cli


@pytest.mark.slow
def test_mask_outlines_and_table_agree_with_the_predictor(run, data, tmp_path):
    segment([run], tmp_path, data=data, set="predict.min_unit_area=0")
    slide = read_slides(data, "test")[0]
    mask = np.asarray(PIL.Image.open(tmp_path / f"{slide.id}_mask.png"))
    arguments = read_image(slide.path), slide.organ, slide.pixel_size, slide.source
    assert metrics.dice(mask, Predictor.load(run).predict(*arguments, allow_empty=True)) > 0.999
    assert read_image(tmp_path / f"{slide.id}_overlay.jpg").shape[:2] == slide.shape

    areas = [
        float(row["area_um2"]) for row in read_csv(tmp_path / "units.csv") if row["id"] == slide.id
    ]
    assert 0 < sum(areas) == pytest.approx(mask.sum() * slide.pixel_size**2, abs=1)
    features = json.loads((tmp_path / f"{slide.id}.geojson").read_text())["features"]
    assert [feature["properties"]["measurements"]["area_um2"] for feature in features] == areas
    with pytest.raises(InputError, match="new or empty directory"):
        segment([run], tmp_path, data=data)


def test_segment_may_find_no_unit(writable_run, tmp_path):
    certain = {source: {"kidney": 0.999999} for source in ("hpa", "hubmap")}
    (writable_run / "thresholds.json").write_text(json.dumps(certain))
    PIL.Image.new("RGB", (90, 70), "white").save(tmp_path / "glass.png")
    segment(
        [writable_run], tmp_path / "out", image=tmp_path / "glass.png", organ="Kidney", pixel_size=4
    )
    assert read_csv(tmp_path / "out/units.csv") == []
    assert json.loads((tmp_path / "out/glass.geojson").read_text())["features"] == []


@pytest.fixture
def prostate(data):
    return read_image(data / "test_images/100010.tiff")[:700:4, ::4]


def read_exported_mask(directory, name="a"):
    return np.asarray(PIL.Image.open(directory / f"{name}_mask.png"))


@pytest.mark.parametrize(
    ("orientation", "suffix"), [*((n, ".png") for n in range(2, 9)), (3, ".tif")]
)
def test_outputs_follow_the_orientation_tag(run, prostate, tmp_path, orientation, suffix):
    (tmp_path / "in").mkdir()
    exif = PIL.Image.Exif()
    exif[274] = orientation
    PIL.Image.fromarray(prostate).save(tmp_path / f"in/a{suffix}", exif=exif)
    PIL.ImageOps.exif_transpose(PIL.Image.open(tmp_path / f"in/a{suffix}")).save(
        tmp_path / "in/b.png"
    )
    segment(run, tmp_path / "out", image=tmp_path / "in", organ="prostate", pixel_size=1.6)
    assert read_exported_mask(tmp_path / "out").any()
    assert np.array_equal(
        read_exported_mask(tmp_path / "out"), read_exported_mask(tmp_path / "out", "b")
    )


def test_an_id_never_becomes_a_formula_and_the_file_gives_the_pixel_size(run, prostate, tmp_path):
    image = tmp_path / "=1+1.ome.tif"
    tifffile.imwrite(image, prostate, metadata={"PhysicalSizeX": 1.6})
    units = segment(run, tmp_path / "out", image=image, organ="prostate")
    assert {row["id"] for row in read_csv(tmp_path / "out/units.csv")} == {"'=1+1"}
    assert units["area_um2"].sum() == pytest.approx(
        read_exported_mask(tmp_path / "out", "=1+1").sum() * 1.6**2
    )
    options = ("--image", image, "--organ", "prostate", "--out", tmp_path / "other")
    assert_failure(
        run_cli("segment", run, *options, "--pixel-size", 0.4), "states a pixel size of 1.6"
    )


def test_a_whole_slide_gives_the_same_area_without_a_full_size_mask(
    run, data, tmp_path, monkeypatch
):
    arguments = {"image": data / "test_images/100010.tiff", "organ": "prostate", "pixel_size": 0.4}
    monkeypatch.setattr(export, "load_or_fit_verifier", lambda _: None)  # it draws training masks
    small = segment(run, tmp_path / "small", **arguments)
    for module in (resampling, export):
        monkeypatch.setattr(module, "WHOLE_SLIDE_PIXELS", 300**2)
    monkeypatch.setattr(export, "_OVERLAY_SIDE", 256)
    monkeypatch.setattr("ftu.instances.mask_png._BAND_PIXELS", 300**2)
    monkeypatch.setattr(rle, "MAX_DRAWN_PIXELS", 300**2)
    large = segment(run, tmp_path / "large", **arguments)
    assert (
        metrics.dice(
            *(read_exported_mask(tmp_path / name, "100010") for name in ("small", "large"))
        )
        > 0.99
    )
    assert large["area_um2"].sum() == pytest.approx(small["area_um2"].sum(), rel=0.02)
    for axis in ("centroid_x_px", "centroid_y_px"):
        centres = [
            np.average(variant[axis], weights=variant["area_um2"]) for variant in (large, small)
        ]
        assert centres[0] == pytest.approx(centres[1], abs=3)
