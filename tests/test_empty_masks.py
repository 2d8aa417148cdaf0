"""An empty mask is replaced only where the competition's rule says that it scores 0."""

import numpy as np
import pytest
import tifffile

import ftu
from tests.helpers import (
    blank_out_slides,
    build_tiny_config,
    filter_rows,
    set_column,
    write_blank_image,
)


def test_blank_glass_has_no_mask_by_default(run, tmp_path):
    write_blank_image(path := tmp_path / "glass.tiff", (200, 200))
    predictor = ftu.Predictor.load(run)
    assert not predictor.predict(tifffile.imread(path), "kidney", 4).any()
    assert not len(predictor.predict_file(path, "kidney", 4))


@pytest.mark.parametrize(
    ("source", "is_empty"), [("HPA", False), ("Hubmap", False), ("our lab", True), ("", True)]
)
def test_only_the_competitions_images_get_the_fallback_mask(run, two_organ_data, source, is_empty):
    set_column(two_organ_data / "test.csv", "data_source", [source])
    masks = ftu.predict(run, two_organ_data, threshold=0.999999)["rle"]
    assert masks.eq("").tolist() == [is_empty] * 6


@pytest.mark.slow
def test_a_correct_negative_slide_of_a_custom_class_scores_one(writable_data, tmp_path):
    for split in ("train", "test"):
        filter_rows(
            writable_data / f"{split}.csv", lambda row: row["organ"] in ("kidney", "spleen")
        )
        set_column(writable_data / f"{split}.csv", "organ", ["islet"])
    blank_out_slides(writable_data, "train", ["5"])
    blank_out_slides(writable_data, "test", ["100001"])
    run = ftu.train(
        build_tiny_config("train.steps=80", "folds.count=2"), writable_data, tmp_path / "run"
    )
    for scores in (run.scores(), ftu.evaluate(run, writable_data)):
        assert scores.set_index("id")["dice"]["5"] == 1
    masks = ftu.predict(run, writable_data).set_index("id")["rle"]
    assert (masks["100001"], bool(masks["100013"])) == ("", True)


@pytest.mark.parametrize("level", [1e-4, 0.2])
def test_a_uniform_output_has_no_fallback_mask(level):
    assert not ftu.to_mask(np.full((30, 30), level, np.float16), (90, 90), 0.5).any()


@pytest.mark.slow
def test_adaptation_does_not_label_blank_targets(run, two_organ_data, tmp_path):
    blank_out_slides(two_organ_data, "test", ["100011"])
    filter_rows(two_organ_data / "test.csv", lambda row: row["id"] in ("100011", "100012"))
    set_column(two_organ_data / "test.csv", "organ", ["spleen"])
    glass = tifffile.imread(two_organ_data / "test_images/100011.tiff"), "spleen", 6.263, "HuBMAP"
    assert not ftu.Predictor.load(run).predict(*glass, allow_empty=True).any()
    settings = {"adapt.steps": 60, "adapt.pixel_size": 8}
    student = ftu.Predictor.load(ftu.adapt(run, two_organ_data, tmp_path / "out", set=settings))
    assert not student.predict(*glass, allow_empty=True).any()
