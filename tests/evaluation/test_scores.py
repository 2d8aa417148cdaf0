import numpy as np
import pytest
from scipy import stats

import ftu
from ftu.errors import InputError
from ftu.evaluation.scores import build_score_table, compute_bootstrap_interval, summarise_scores
from ftu.metrics import Overlap
from tests.helpers import ORGANS

TRUTH = "id,organ,img_height,img_width,rle\n1,lung,3,3,1 2 4 2\n2,lung,3,3,\n3,kidney,3,3,1 9\n"


@pytest.fixture
def score_rows(tmp_path):
    def score_rows(rows, truth=TRUTH, **options):
        (tmp_path / "truth.csv").write_text(truth)
        (tmp_path / "guess.csv").write_text("id,rle\n" + rows)
        return summarise_scores(
            ftu.score(tmp_path / "truth.csv", tmp_path / "guess.csv", **options)
        )

    return score_rows


def test_the_mean_is_over_images_matched_by_id(score_rows):
    summary = score_rows("3,\n1,5 2 8 2\n2,\n")
    assert (summary["dice"], summary["iou"]) == pytest.approx((1.25 / 3, (1 + 1 / 7) / 3))
    assert summary["organs"]["lung"] == pytest.approx({"dice": 0.625, "iou": 4 / 7, "images": 2})
    assert summary["organs"]["kidney"]["dice"] == 0
    assert "hidden_mix_dice" not in summary


def test_missing_predictions_are_skipped_only_with_partial(score_rows):
    with pytest.raises(InputError, match="lacks ids 1, 2"):
        score_rows("3,1 9\n")
    assert score_rows("3,1 9\n", partial=True)["dice"] == 1
    with pytest.raises(InputError, match="no id in common"):
        score_rows("9,1 9\n", partial=True)


def test_a_prediction_that_exceeds_its_image_is_rejected(score_rows):
    with pytest.raises(InputError, match=r"\(id 3\).*outside the 3 x 3"):
        score_rows("1,\n2,\n3,1 10\n")


def test_two_submissions_can_be_compared(score_rows, caplog):
    assert score_rows("1,1 3\n5,\n", truth="id,rle\n1,3 1\n")["dice"] == 0.5
    assert "ids 5" in caplog.text


def test_the_hidden_mix_is_that_of_the_448_hubmap_images():
    scores = build_score_table(
        (organ, organ, Overlap(int(organ == "lung"), 1, 1)) for organ in ORGANS
    )
    assert summarise_scores(scores)["hidden_mix_dice"] == pytest.approx(115 / 448)


def test_the_interval_is_about_two_standard_errors_each_way():
    values = np.random.default_rng(1).normal(0.6, 0.1, 400)
    margin = 1.96 * values.std() / 20
    expected = [values.mean() - margin, values.mean() + margin]
    assert compute_bootstrap_interval(values) == pytest.approx(expected, abs=1e-3)


def test_the_interval_matches_the_scipy_bootstrap():
    values = np.random.default_rng(1).beta(4, 1, 70)
    expected = stats.bootstrap((values,), np.mean, method="percentile", rng=0).confidence_interval
    assert compute_bootstrap_interval(values) == pytest.approx(list(expected), abs=0.004)
