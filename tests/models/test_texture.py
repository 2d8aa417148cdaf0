import numpy as np
import pytest
import torch

from ftu import write_report
from ftu.config import load_config
from ftu.data.directory import read_slides
from ftu.data.images.files import read_image
from ftu.inference.predictor import Predictor
from ftu.models.architectures.texture import compute_texture_energies
from ftu.runs.run import Run
from tests.helpers import compute_reference_dice, train_folds


def test_texture_energies_depend_on_frequency_and_not_on_orientation():
    def draw_stripes(period):
        return np.dstack([np.indices((96, 96))[0] % period < period / 2] * 3).astype("u1") * 200

    images = draw_stripes(4), draw_stripes(4).transpose(1, 0, 2), draw_stripes(16)
    fine, turned, coarse = (compute_texture_energies(image)[12, 12] for image in images)
    np.testing.assert_allclose(fine, turned, atol=0.01)
    assert np.abs(fine - coarse).max() > 1


@pytest.mark.slow
def test_the_texture_model_trains_predicts_and_beats_an_all_foreground_mask(data, tmp_path):
    scores = train_folds(load_config("texture", ["folds.count=3"]), data, tmp_path).summary()
    slides, run = read_slides(data, "train"), Run.open(tmp_path)
    all_foreground_dice = np.mean(
        [
            compute_reference_dice(slide.label.draw_mask(), np.ones(slide.shape, bool))
            for slide in slides
        ]
    )
    assert scores["dice"] > all_foreground_dice + 0.1

    slide = slides[0]
    stored = Predictor.from_runs([run], torch.device("cpu"), folds=[run.slides[slide.id].fold])
    recomputed = stored.probabilities(read_image(slide.path), slide.organ, slide.pixel_size)
    assert np.array_equal(recomputed, run.results.load_probabilities(slide.id))
    write_report([tmp_path], tmp_path / "report.html")
    assert f"{scores['dice']:.3f}" in (tmp_path / "report.html").read_text(encoding="utf-8")
