import numpy as np
import pytest

from ftu import rle
from ftu.competition import DEFAULT_COMPETITION
from ftu.data.slides import Label
from ftu.postprocessing.curves import CANDIDATE_THRESHOLDS, compute_dice_curve
from ftu.postprocessing.masks import to_mask
from ftu.postprocessing.pipeline import Pipeline
from ftu.postprocessing.tuning import Curve, tune_thresholds
from tests.helpers import compute_reference_dice, draw_disc


def build_curve(threshold, organ="lung", source="hpa", fold=0):
    return Curve(organ, source, fold, 1 - 1.2 * (np.array(CANDIDATE_THRESHOLDS) - threshold) ** 2)


def tune_curves(curves, organs):
    return tune_thresholds(curves, organs, 0.5, DEFAULT_COMPETITION)


@pytest.mark.parametrize("peak", [1, 0.4, 0])
@pytest.mark.parametrize("radius", [30, -1])
@pytest.mark.parametrize("allow_empty", [False, True])
def test_the_curve_is_the_dice_of_each_thresholds_mask(peak, radius, allow_empty):
    probabilities = (peak * np.random.default_rng(0).random((20, 30))).astype(np.float16)
    truth = draw_disc((90, 140), (40, 50), radius)
    masks = (
        to_mask(probabilities, truth.shape, threshold, allow_empty=allow_empty)
        for threshold in CANDIDATE_THRESHOLDS
    )
    expected = [compute_reference_dice(mask, truth) for mask in masks]
    label = Label("1", "lung", truth.shape, 1, rle.find_intervals(truth))
    assert compute_dice_curve(
        probabilities, label, Pipeline(), allow_empty=allow_empty
    ).tolist() == pytest.approx(expected, abs=0.005)


def test_organs_are_tuned_separately_and_fall_back_to_the_default():
    curves = [build_curve(0.2), build_curve(0.4), build_curve(0.7, "kidney")] * 500
    tuned = tune_curves({"plain": curves}, ["lung", "kidney", "spleen"])["hpa"]
    assert tuned == {"lung": 0.3, "kidney": 0.7, "spleen": 0.5}


@pytest.mark.parametrize(
    ("organ", "peak", "expected"),
    [("kidney", 0.4, 0.32), ("kidney", 0.8, 0.35), ("spleen", 0.1, 0.25), ("lung", 0.4, 0.1)],
)
def test_hubmap_uses_the_lowest_near_optimal_threshold_within_its_bounds(organ, peak, expected):
    curves = {"plain": [build_curve(0.5, organ)], "simulated": [build_curve(peak, organ, "hubmap")]}
    assert tune_curves(curves, [organ]) == {"hpa": {organ: 0.5}, "hubmap": {organ: expected}}


def test_an_organ_with_one_slide_is_shrunk_towards_the_overall_mean():
    curves = [build_curve(0.9), *[build_curve(0.3, "kidney")] * 99]
    assert tune_curves({"plain": curves}, ["lung"])["hpa"] == {"lung": 0.36}
