import pytest

from ftu import evaluate, predict, score
from ftu.errors import InputError
from ftu.evaluation.scores import summarise_scores
from ftu.runs.run import Run
from tests.helpers import build_tiny_config, train_folds


@pytest.mark.slow
def test_evaluate_equals_the_score_of_the_submission(writable_run, data, external_data, tmp_path):
    predict([writable_run], data, tmp_path / "submission.csv")
    expected = score(data / "solution.csv", tmp_path / "submission.csv")
    for scores in (
        evaluate([writable_run], data, data / "solution.csv"),
        evaluate(writable_run, external_data),
    ):
        assert scores[expected.columns].equals(expected)


def test_a_runs_own_slides_are_scored_out_of_fold(run, data):
    assert summarise_scores(evaluate([run], data))["dice"] == Run.open(run).summary()["dice"]


def test_evaluate_rejects_slides_without_a_holdout_fold(data, tmp_path):
    train_folds(build_tiny_config(), data, tmp_path, [0])
    with pytest.raises(InputError, match="would be too high"):
        evaluate([tmp_path], data)
