import dataclasses

import numpy as np
import PIL.Image
import pytest
import torch

from ftu import metrics, predict, rle
from ftu.data.directory import read_slides
from ftu.data.images.files import read_image
from ftu.data.resampling import resize_array
from ftu.data.synthetic import SlideSpec, draw_slide
from ftu.errors import InputError
from ftu.inference.predictor import Predictor
from ftu.models.network import Network
from ftu.runs.run import Run
from tests.helpers import build_tiny_config, filter_rows, train_folds


def build_slide(organ, pixel_size, shape):
    return draw_slide(SlideSpec(organ, "HPA", pixel_size, shape), np.random.default_rng(5))


@pytest.fixture(scope="module")
def predictor(run):
    return Predictor.load(run, device="cpu")


def replace_predict_settings(predictor, **changes):
    return dataclasses.replace(
        predictor, members=[dataclasses.replace(predictor.members[0], **changes)]
    )


@pytest.mark.parametrize(
    ("pixel_size", "shape"), [(6.263, (160, 160)), (0.229, (4500, 2300)), (0.7562, (700, 1300))]
)
def test_prediction_supports_any_shape_and_pixel_size(predictor, pixel_size, shape):
    image, truth = build_slide("prostate", pixel_size, shape)
    assert metrics.dice(predictor.predict(image, "Prostate", pixel_size), truth) > 0.6


def test_a_single_blank_pixel_gets_a_mask_for_a_submission(predictor):
    image = np.full((1, 1, 3), 255, np.uint8)
    assert predictor.predict(image, "lung", 0.4, allow_empty=False).tolist() == [[True]]


def test_tiled_prediction_approximates_whole_image_prediction(predictor):
    image, _ = build_slide("prostate", 4, (400, 600))
    tiled = replace_predict_settings(predictor, config=build_tiny_config("predict.tile=96"))
    masks = [candidate.predict(image, "prostate", 4) for candidate in (predictor, tiled)]
    assert metrics.dice(*masks) > 0.95


@pytest.mark.parametrize("axis", [0, 1])
def test_flip_tta_is_flip_equivariant(predictor, axis):
    image, _ = build_slide("lung", 8, (64, 96))
    flipped = predictor.probabilities(np.flip(image, axis), "lung", 8)
    plain = predictor.probabilities(image, "lung", 8)
    np.testing.assert_allclose(np.flip(flipped, axis), plain, atol=5e-3)


def test_out_of_fold_probabilities_are_those_of_the_stored_fold(run, data):
    stored, predictor = Run.open(run), Predictor.load(run)
    for slide in read_slides(data, "train")[:5]:
        fold = stored.slides[slide.id].fold
        single_fold = replace_predict_settings(
            predictor, networks=predictor.members[0].networks[fold : fold + 1]
        )
        recomputed = single_fold.probabilities(
            read_image(slide.path), slide.organ, slide.pixel_size
        )
        assert np.array_equal(recomputed, stored.results.load_probabilities(slide.id))


def test_an_ensemble_may_mix_architectures_resolutions_and_organs(
    run, writable_data, tmp_path, caplog
):
    filter_rows(writable_data / "train.csv", lambda row: row["organ"] == "lung")
    config = build_tiny_config("model.architecture=fpn", "model.pixel_size=4", "model.channels=1")
    train_folds(config, writable_data, tmp_path / "lung", folds=[1])
    first, second, both = (
        Predictor.load(*runs) for runs in ([run], [tmp_path / "lung"], [run, tmp_path / "lung"])
    )
    assert "lacks folds 0, 2" in caplog.text

    image, _ = build_slide("lung", 2, (200, 280))
    maps = [
        candidate.probabilities(image, "lung", 2).astype("f4")
        for candidate in (first, second, both)
    ]
    np.testing.assert_allclose(
        maps[2], (resize_array(maps[0], (100, 140)) + maps[1]) / 2, atol=1e-3
    )
    assert both.threshold("lung") == first.threshold("lung")  # the second could not tune its own
    assert np.array_equal(both.predict(image, "spleen", 2), first.predict(image, "spleen", 2))
    with pytest.raises(InputError, match="none of the runs was trained on kidney"):
        predict([tmp_path / "lung"], writable_data, tmp_path / "submission.csv")


@pytest.mark.parametrize(("organ", "pixel_size"), [("liver", 0.4), ("lung", 0), ("lung", np.nan)])
def test_invalid_arguments_raise_input_error(predictor, organ, pixel_size):
    with pytest.raises(InputError):
        predictor.predict(np.zeros((8, 8, 3), np.uint8), organ, pixel_size)


def test_a_failed_prediction_keeps_the_earlier_submission(run, writable_data, tmp_path):
    last_image = writable_data / "test_images/100015.tiff"
    last_image.write_bytes(last_image.read_bytes()[:2000])
    (tmp_path / "submission.csv").write_text("id,rle\n1,1 1\n")
    with pytest.raises(InputError, match=r"100015\.tiff cannot be read"):
        predict([run], writable_data, tmp_path / "submission.csv")
    assert (tmp_path / "submission.csv").read_text() == "id,rle\n1,1 1\n"


@pytest.mark.parametrize("name", ["train.csv", "test_images/100001.tiff", "../run/run.json"])
def test_only_a_submission_is_ever_replaced(writable_run, writable_data, name):
    original_content = (writable_data / name).read_bytes()
    with pytest.raises(InputError, match="would be overwritten"):
        predict([writable_run], writable_data, writable_data / name)
    assert (writable_data / name).read_bytes() == original_content


def test_out_of_memory_retries_with_smaller_tiles(predictor, monkeypatch, caplog):
    image, _ = build_slide("prostate", 4, (400, 600))
    whole, forward, max_pixel_count = (
        predictor.predict(image, "prostate", 4),
        Network.encode,
        128**2,
    )

    def forward_with_memory_limit(network, images):
        if images[..., 0].numel() > max_pixel_count:
            raise torch.OutOfMemoryError
        return forward(network, images)

    monkeypatch.setattr(Network, "encode", forward_with_memory_limit)
    assert metrics.dice(predictor.predict(image, "prostate", 4), whole) > 0.95
    assert "tiles of 128 px" in caplog.text
    max_pixel_count = 0
    with pytest.raises(InputError, match="even for small tiles"):
        predictor.predict(image, "prostate", 4)


def test_scales_are_averaged_at_the_models_pixel_size(predictor):
    image, _ = build_slide("lung", 8, (64, 96))
    plain, half, both = (
        replace_predict_settings(
            predictor, config=build_tiny_config(f"predict.scales={scales}")
        ).probabilities(image, "lung", 8)
        for scales in ([1], [0.5], [1, 0.5])
    )
    small = predictor.probabilities(resize_array(image, (32, 48)), "lung", 8)
    np.testing.assert_allclose(half, resize_array(small.astype("f4"), (64, 96)), atol=1e-3)
    np.testing.assert_allclose(both, (plain + half) / 2, atol=2e-3)


def test_predict_file_accepts_a_string_path(predictor, data):
    arguments = "prostate", 6.263
    path = data / "test_images/100011.tiff"
    assert np.array_equal(
        predictor.predict_file(str(path), *arguments), predictor.predict_file(path, *arguments)
    )


@pytest.mark.slow
@pytest.mark.parametrize("organ", ["kidney", "lung", "prostate", "spleen"])
@pytest.mark.parametrize("unscanned", [(0, 0, 0, 255), (3, 0, 2, 255), (200, 90, 40, 0)])
def test_the_unscanned_area_is_predicted_as_background(predictor, tmp_path, organ, unscanned):
    image, _ = build_slide(organ, 2, (300, 300))
    wide = np.full((300, 600, 4), unscanned, np.uint8)
    wide[:, :300] = np.dstack([image, np.full((300, 300), 255, np.uint8)])
    PIL.Image.fromarray(wide).save(tmp_path / "a.png")
    mask = rle.draw(predictor.predict_file(tmp_path / "a.png", organ, 2, "HuBMAP"), (300, 600))
    assert not mask[:, 302:].any()
    assert metrics.dice(mask[:, :300], predictor.predict(image, organ, 2, "HuBMAP")) > 0.85


def test_reduced_precision_keeps_the_masks(predictor, run):
    image, _ = build_slide("prostate", 4, (400, 600))
    full = Predictor.load(run, device="cpu", set={"predict.precision": "fp32"})
    assert (
        metrics.dice(*(candidate.predict(image, "prostate", 4) for candidate in (predictor, full)))
        > 0.995
    )


def test_predict_pad_equals_reflection_padding(predictor, run):
    image, _ = build_slide("lung", 8, (64, 96))
    padded = Predictor.load(run, device="cpu", set="predict.pad=16").probabilities(image, "lung", 8)
    mirrored = np.pad(image, ((16, 16), (16, 16), (0, 0)), "reflect")
    assert np.array_equal(padded, predictor.probabilities(mirrored, "lung", 8)[16:-16, 16:-16])
