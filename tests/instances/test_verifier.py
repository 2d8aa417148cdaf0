import cv2
import numpy as np
import pytest
from sklearn.ensemble import GradientBoostingClassifier

import ftu
from ftu.instances.features import Candidates, compute_max_correlation, describe_units
from ftu.instances.out_of_fold import RunUnits
from ftu.instances.verifier import Examples, Verifier
from tests.helpers import draw_disc, read_csv, record_calls


def draw_asymmetric_ellipse(degrees, centre=(50, 50)):
    """An ellipse with a dark spot at one end."""
    units = cv2.ellipse(np.zeros((100, 100), np.int32), (centre, (50, 24), degrees), 1, -1)
    x, y = centre + 14 * np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
    grey = 230 - 80 * units - 120 * draw_disc((100, 100), (y, x), 6)
    return describe_units(np.dstack([grey] * 3).astype(np.uint8), 2, 2, units, 0.8 * units)


@pytest.mark.parametrize("degrees", [35, 90, 150, 215])
def test_patches_are_invariant_to_rotation_and_translation(degrees):
    upright, turned = draw_asymmetric_ellipse(0), draw_asymmetric_ellipse(degrees, centre=(45, 56))
    assert compute_max_correlation(turned.patches, upright.patches) > 0.95
    assert turned.features == pytest.approx(upright.features, abs=0.2)


def test_the_stored_verifier_matches_the_scikit_learn_classifier(tmp_path, monkeypatch):
    rng, is_true = np.random.default_rng(0), np.arange(300) % 3 > 0
    patches = (rng.normal(size=(2, 40))[is_true.astype(int)] + rng.normal(size=(300, 40))) / 9
    examples = Examples(
        patches.astype("f4"), rng.random((300, 3), "f4"), 0 * is_true, np.arange(300) // 60, is_true
    )
    fits = record_calls(monkeypatch, GradientBoostingClassifier, "fit")
    Verifier.fit(examples.select(examples.folds > 0), 2).save(tmp_path / "verifier")
    verifier, unseen = Verifier.load(tmp_path / "verifier"), examples.select(examples.folds == 0)
    inputs = record_calls(monkeypatch, np, "column_stack")
    confidence = verifier.predict_confidence(Candidates(*unseen[:2]), 0)
    assert np.mean((confidence > 0.5) == unseen.is_true) > 0.9
    assert confidence == pytest.approx(
        fits[0][0].predict_proba(np.column_stack(*inputs[0]))[:, 1], abs=1e-6
    )
    assert Verifier.fit(examples.select(is_true), 2) is None


@pytest.fixture
def many_false_units(writable_run):
    """A run with many small false-positive components in its out-of-fold maps."""
    run, rng = ftu.open_run(writable_run), np.random.default_rng(0)
    for slide_id in run.slides:
        values = run.results.load_probabilities(slide_id)
        for centre in rng.uniform(0, 1, (6, 2)) * values.shape:
            values = np.maximum(values, 0.8 * draw_disc(values.shape, centre, 3.2))
        run.results.save_probabilities(slide_id, "plain", values.astype(np.float16))
    run.layout.verifier_file.unlink(missing_ok=True)
    return run


def test_the_verifier_is_cross_fitted_and_removes_false_units(many_false_units, monkeypatch):
    fits = record_calls(monkeypatch, Verifier, "fit")
    rules = RunUnits.from_run(many_false_units).compare_rules()
    assert [set(examples.folds) for examples, _ in fits] == [{1, 2}, {0, 2}, {0, 1}]
    assert rules["Verifier"].false_units < rules["Keep every unit"].false_units / 2
    assert rules["Verifier"].dice > rules["Keep every unit"].dice


def test_the_report_shows_the_rules_for_dropping_units(many_false_units, tmp_path):
    ftu.write_report(many_false_units, tmp_path / "report.html")
    outcome = RunUnits.from_run(many_false_units).compare_rules()["Verifier"]
    cells = f"<td>{outcome.false_units}</td><td>{outcome.true_units}</td></tr>"
    assert cells in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_segment_gives_each_unit_its_confidence_and_drops_none_unless_asked(
    many_false_units, data, tmp_path
):
    units = ftu.segment(many_false_units, tmp_path / "all", data=data)
    assert units["confidence"].between(0, 1).all()
    assert [float(row["confidence"]) for row in read_csv(tmp_path / "all/units.csv")] == list(
        units["confidence"]
    )
    assert '"confidence"' in (tmp_path / "all/100011.geojson").read_text()
    least = units["confidence"].quantile(0.3) + 5e-4
    confident_units = ftu.segment(
        many_false_units, tmp_path / "some", data=data, min_confidence=least
    )
    assert 0 < len(confident_units) < len(units)
    assert confident_units["confidence"].min() >= least - 1e-3
