import shutil
import time

import numpy as np
import pandas as pd
import pytest

import ftu
from ftu.adaptation import adapt as adaptation
from ftu.adaptation import student
from ftu.adaptation.labels import (
    compute_area_preserving_threshold,
    compute_pseudo_label,
    fill_lumens,
)
from ftu.adaptation.teachers import Teachers
from ftu.data.directory import read_slides
from ftu.errors import DeadlineExceededError
from ftu.postprocessing.pipeline import Geometry, Pipeline
from ftu.splits.selection import FoldSlides
from ftu.training import loop
from tests.helpers import (
    assert_failure,
    assert_success,
    draw_disc,
    edit_csv,
    filter_rows,
    interrupt_training_at,
    read_csv,
    record_calls,
    requires_cpu,
    run_cli,
)

SHORT_ADAPTATION = {"adapt.steps": 30, "adapt.pixel_size": 8, "adapt.lr": 1e-3}


def test_pseudo_labels_keep_components_with_a_confident_peak():
    strong, faint = draw_disc((50, 100), (25, 25), 15), draw_disc((50, 100), (25, 75), 15)
    values = 0.9 * strong + 0.35 * faint
    image = Geometry("lung", values.shape, 4)
    assert np.array_equal(compute_pseudo_label(values, image, 0.3, Pipeline()), strong)
    assert np.array_equal(
        compute_pseudo_label(values, image, 0.08, Pipeline()), strong | faint
    )  # as for lung


def test_a_lumen_is_filled_but_not_the_tissue_between_units():
    lumen, tissue = draw_disc((50, 100), (25, 25), 8), draw_disc((50, 100), (25, 75), 8)
    image = np.dstack([150 + 90 * lumen - 50 * tissue] * 3).astype(np.uint8)
    assert np.array_equal(fill_lumens(~lumen & ~tissue, image), ~tissue)


def test_the_student_threshold_preserves_the_teacher_mask_area():
    values = np.linspace(0, 1, 10_000).reshape(100, 100)
    assert compute_area_preserving_threshold([values], 0.3) == 0.5
    assert (values > compute_area_preserving_threshold([values], 0.9)).mean() == pytest.approx(
        0.85 * 0.9, abs=0.01
    )


@pytest.mark.slow
def test_the_pseudo_label_update_weight_decays_in_late_rounds(
    run, two_organ_data, tmp_path, monkeypatch
):
    def load_teacher_probabilities(target):
        return np.zeros(target.cached.load_image().shape[:2], np.float32)

    def predict_all_foreground(_, slides):
        return [np.full(slide.load_image().shape[:2], 0.8) for slide in slides]

    monkeypatch.setattr(student.Target, "load_teacher_probabilities", load_teacher_probabilities)
    monkeypatch.setattr(student, "predict_cached", predict_all_foreground)
    labels = record_calls(monkeypatch, student, "compute_pseudo_label")
    ftu.adapt(
        run,
        two_organ_data,
        tmp_path / "out",
        set=SHORT_ADAPTATION | {"adapt.steps": 6, "adapt.round_steps": 1},
    )
    peaks = sorted({round(float(values.max()), 2) for values, *_ in labels})
    assert peaks == [0, 0.4, 0.6, 0.7, 0.73, 0.75]


@pytest.mark.slow
def test_an_adapted_run_predicts_and_bundles_but_has_no_score(run, data, tmp_path):
    # Long enough to converge: after 30 steps, the Dice still depends on the seed.
    settings = SHORT_ADAPTATION | {"adapt.steps": 150, "adapt.lr": 3e-3}
    out, options = tmp_path / "adapted", [f"--set={key}={value}" for key, value in settings.items()]
    printed = assert_success(run_cli("adapt", run, "--data", data, "--out", out, *options))
    assert f"adapted to 15 unlabelled images of {data.name}. It has no out-of-fold score" in printed
    assert not (out / "scores.json").exists()
    assert ftu.evaluate(out, data, data / "solution.csv").dice.mean() > 0.7
    assert_failure(run_cli("evaluate", out, "--data", data), "would be too high")
    assert_failure(run_cli("blend", out, "--out", tmp_path / "blend"), "is an adapted run")
    assert_success(run_cli("kaggle", "bundle", out, "--out", tmp_path / "bundle"))
    assert "adapted already" in run_cli("adapt", run, "--data", data, "--out", out, *options).stderr
    assert_failure(
        run_cli("adapt", run, run, "--data", data, "--out", out, *options), "from other runs"
    )
    assert_failure(
        run_cli("adapt", run, "--data", data, "--out", out, "--set=train.steps=9"),
        "set adapt.steps",
    )


@pytest.mark.slow
@requires_cpu
def test_adaptation_resumes_and_is_independent_of_image_order_and_ids(
    run, two_organ_data, tmp_path, monkeypatch
):
    uninterrupted = ftu.adapt(run, two_organ_data, tmp_path / "unbroken", set=SHORT_ADAPTATION)
    for image in list((two_organ_data / "test_images").iterdir()):
        image.rename(image.with_stem(image.stem[::-1]))
    edit_csv(
        two_organ_data / "test.csv",
        lambda rows: (rows.reverse(), [row.update(id=row["id"][::-1]) for row in rows]),
    )

    with interrupt_training_at(23):
        ftu.adapt(run, two_organ_data, tmp_path / "broken", set=SHORT_ADAPTATION)
    steps = record_calls(monkeypatch, loop, "run_training_step")
    resumed = ftu.adapt(run, two_organ_data, tmp_path / "broken", set=SHORT_ADAPTATION)
    assert len(steps) == 10
    assert (
        resumed.layout.get_weights_file(0).read_bytes()
        == uninterrupted.layout.get_weights_file(0).read_bytes()
    )
    assert (
        resumed.layout.thresholds_file.read_text()
        == uninterrupted.layout.thresholds_file.read_text()
    )


@pytest.mark.slow
def test_adaptation_supports_one_external_image_and_two_students(
    run, data, two_organ_data, tmp_path, monkeypatch
):
    filter_rows(two_organ_data / "test.csv", lambda row: row["id"] == "100011")
    fits = record_calls(monkeypatch, student, "train_network")
    settings = SHORT_ADAPTATION | {"adapt.steps": 2, "adapt.students": 2}
    adapted = ftu.adapt(run, data, tmp_path / "out", targets=two_organ_data, set=settings)
    assert (adapted.finished_folds, adapted.metadata.adaptation.images) == ([0, 1], {"prostate": 1})
    assert len(ftu.predict(adapted, data)) == 15
    drawn = pd.DataFrame(
        [(entry.organ, entry.is_target) for entry in map(fits[0][1].get_slide, range(1000))]
    )
    assert drawn[1].groupby(drawn[0]).mean()["prostate"] == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_adaptation_reduces_its_steps_to_meet_the_deadline(
    run, two_organ_data, tmp_path, monkeypatch
):
    monkeypatch.setattr(adaptation, "measure_step_seconds", lambda *_: 10)
    teachers, slides = Teachers([ftu.open_run(run)]), read_slides(two_organ_data, "train")
    arguments = (
        teachers,
        FoldSlides(slides),
        {"test": read_slides(two_organ_data, "test")},
        tmp_path / "out",
    )
    settings = SHORT_ADAPTATION | {"adapt.steps": 10_000}
    with pytest.raises(DeadlineExceededError):
        adaptation.adapt_runs(*arguments, settings, time.time() + 600)
    assert (
        100
        <= adaptation.adapt_runs(*arguments, settings, time.time() + 2000).config.train.steps
        < 140
    )


@pytest.mark.slow
def test_the_check_adapts_each_fold_to_its_held_out_slides(run, data, tmp_path, monkeypatch):
    fits = record_calls(monkeypatch, student, "train_network")
    options = (
        "--data",
        data,
        "--out",
        tmp_path / "out",
        "--set=adapt.steps=2",
        "--set=adapt.pixel_size=8",
    )
    assert "Dice before" in assert_success(run_cli("adapt", run, *options, "--check"))
    teacher, rows = ftu.open_run(run), read_csv(tmp_path / "out/check.csv")
    simulated = teacher.scores().set_index("id")["simulated_dice"]
    assert [float(row["before"]) for row in rows] == pytest.approx(
        [simulated[row["id"]] for row in rows], abs=0.02
    )
    for fold, (_, crops, *_) in enumerate(fits[2::2]):
        sources = {slide.id for slide in crops.slides if not slide.is_target}
        assert sources == {
            slide_id for slide_id, slide in teacher.slides.items() if slide.fold != fold
        }
    assert (len(rows), len(fits)) == (15, 8)
    shutil.copytree(tmp_path / "out", tmp_path / "moved")
    assert_failure(
        run_cli("adapt", tmp_path / "moved", *options, "--check"), "--check needs runs from"
    )


@pytest.mark.slow
def test_the_cache_holds_the_labels_of_one_round(run, two_organ_data, tmp_path):
    with interrupt_training_at(11):
        ftu.adapt(
            run,
            two_organ_data,
            tmp_path / "out",
            set=SHORT_ADAPTATION | {"adapt.steps": 12, "adapt.round_steps": 2},
        )
    assert [path.name for path in (tmp_path / "out/.slide-cache").glob("student_*")] == [
        "student_0_round_5"
    ]
