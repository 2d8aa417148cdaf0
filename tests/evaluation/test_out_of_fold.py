import numpy as np
import pytest

from ftu import score
from ftu.evaluation.out_of_fold import score_run
from ftu.evaluation.scores import summarise_scores
from ftu.inference.predictor import Predictor
from ftu.runs.run import Run
from tests.helpers import SOURCES, VIEWS


def test_thresholds_are_cross_fitted(writable_run):
    run = Run.open(writable_run)
    original_thresholds = run.summary()["fold_thresholds"]
    for slide_id in (slide_id for slide_id, slide in run.slides.items() if slide.fold == 0):
        for view in VIEWS:
            run.results.save_probabilities(
                slide_id, view, run.results.load_probabilities(slide_id, view) / np.float16(5)
            )
    updated_thresholds = score_run(run)["fold_thresholds"]
    assert updated_thresholds["0"] == original_thresholds["0"]
    assert all(
        updated_thresholds["1"][source] != original_thresholds["1"][source] for source in SOURCES
    )


def test_the_simulated_score_can_be_checked_from_its_files(run):
    run = Run.open(run)
    rescored = summarise_scores(
        score(run.layout.get_labels_file("simulated"), run.layout.get_oof_file("simulated"))
    )
    assert rescored == run.summary()["hubmap"]
    assert rescored["dice"] != run.summary()["dice"]


@pytest.mark.parametrize(
    ("source", "key"), [("HPA", "hpa"), ("Hubmap", "hubmap"), (None, "hpa"), ("our lab", "hpa")]
)
def test_each_source_gets_its_thresholds(run, source, key):
    assert (
        Predictor.load(run).threshold("lung", source)
        == Run.open(run).summary()["thresholds"][key]["lung"]
    )
