"""A score is the score of what is predicted, and a setting has an effect or is rejected."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ftu
from ftu.adaptation import student
from ftu.evaluation import differences
from tests.helpers import assert_failure, build_tiny_config, filter_rows, run_cli, set_column

QUICK_ADAPTATION = {"adapt.steps": 2, "adapt.pixel_size": 8}


@pytest.mark.slow
@pytest.mark.parametrize("sources", [["HuBMAP"], ["HuBMAP", "HPA", "HPA"]])
def test_hubmap_training_slides_are_scored_as_they_are_predicted(two_organ_data, tmp_path, sources):
    set_column(two_organ_data / "train.csv", "data_source", sources)
    run = ftu.train(build_tiny_config("train.steps=30"), two_organ_data, tmp_path / "run")
    assert ftu.evaluate(run, two_organ_data)["dice"].tolist() == pytest.approx(
        run.scores()["dice"].tolist()
    )
    ftu.write_report(run, tmp_path / "report.html")
    if sources == ["HuBMAP"]:
        assert run.summary()["thresholds"]["hubmap"] == run.summary()["thresholds"]["hpa"]


@pytest.mark.slow
@pytest.mark.parametrize("classes", [("lung", "prostate"), ("prostate", "spleen")])
def test_init_from_matches_outputs_by_organ(data, tmp_path, classes):
    first = ftu.train(
        build_tiny_config("train.organs=kidney,lung", "train.steps=10"),
        data,
        tmp_path / "a",
        folds=0,
    )
    settings = (
        f"train.organs={','.join(classes)}",
        f"train.init_from={first.folder}",
        "train.lr=1e-9",
    )
    second = ftu.train(build_tiny_config(*settings), data, tmp_path / "b", folds=0)
    old, new = (
        load_file(run.folder / "fold_0/weights.safetensors")["body.segmentation_head.0.weight"]
        for run in (first, second)
    )
    is_copied = [[torch.allclose(output, source, atol=1e-6) for source in old] for output in new]
    assert is_copied == [[False, organ == "lung"] for organ in classes]


def test_adaptation_needs_and_uses_the_teachers_extra_data(
    two_organ_data, external_data, tmp_path, monkeypatch
):
    (relabel := tmp_path / "fixed.csv").write_text("id,rle\n3,\n")
    extra_data = {"extra": external_data, "relabel": relabel}
    teacher = ftu.train(build_tiny_config(), two_organ_data, tmp_path / "teacher", **extra_data)
    for partial_options in ({}, {"extra": external_data}, {"relabel": relabel}):
        with pytest.raises(ftu.InputError, match="pass them again"):
            ftu.adapt(
                teacher, two_organ_data, tmp_path / "out", set=QUICK_ADAPTATION, **partial_options
            )
    masks = {}

    def record_masks(state, dataset, *arguments, original=student.train_network, **options):
        masks.update({slide.id: slide.load_mask().any() for slide in dataset.slides})
        original(state, dataset, *arguments, **options)

    monkeypatch.setattr(student, "train_network", record_masks)
    ftu.adapt(teacher, two_organ_data, tmp_path / "out", set=QUICK_ADAPTATION, **extra_data)
    assert (masks["3"], masks["4"], masks["100001"]) == (False, True, True)


@pytest.mark.slow
def test_compare_identifies_targets_by_content(run, two_organ_data, tmp_path):
    adapted = []
    for name, slide_id in (("a", "100011"), ("b", "100012")):
        target = shutil.copytree(two_organ_data, tmp_path / name / "data")
        filter_rows(target / "test.csv", lambda row, slide_id=slide_id: row["id"] == slide_id)
        adapted.append(
            ftu.adapt(
                run, two_organ_data, tmp_path / f"run_{name}", targets=target, set=QUICK_ADAPTATION
            )
        )
        ftu.evaluate(adapted[-1], target, two_organ_data / "solution.csv")
    assert set(ftu.compare(adapted)["recipe"]) == {"run_a", "run_b"}


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1])
def test_a_one_fold_trial_does_not_hide_the_complete_run(two_organ_data, tmp_path, seed):
    trial = ftu.train(
        build_tiny_config(f"train.seed={seed}"), two_organ_data, tmp_path / "trial", folds=0
    )
    complete = ftu.train(build_tiny_config(), two_organ_data, tmp_path / "complete")
    row = (
        ftu.compare([trial, complete]).query("organ == 'all' and measure == 'out of fold'").iloc[0]
    )
    assert (row["slides"], row["dice"]) == (6, pytest.approx(complete.summary()["dice"]))


@pytest.mark.parametrize(
    ("seed_noise", "slide_noise", "needs"), [(0.05, 1e-3, "seeds"), (1e-4, 0.2, "more slides")]
)
def test_a_comparison_asks_for_more_of_what_causes_the_variance(seed_noise, slide_noise, needs):
    by_seed, by_slide = seed_noise * np.array([[-1], [1]]), slide_noise * np.tile([-1, 1], 20)
    first = np.full((2, 40), 0.5) + by_seed
    assert needs in differences.compute_paired_difference(first, first + 0.001 + by_slide).needs


@pytest.mark.parametrize(
    "setting", ["predict.min_unit_area=5000", "predict.split_units=false", "predict.threshold=0.2"]
)
@pytest.mark.parametrize("command", ["rescore", "predict"])
def test_a_setting_that_would_change_no_mask_is_rejected(run, data, tmp_path, command, setting):
    result = run_cli(command, run, "--data", data, "--out", tmp_path / "out", "--set", setting)
    assert_failure(result, setting.partition("=")[0])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("setting", ["train.lr=0.1", "augment.restain=0", "model.channels=1"])
def test_the_texture_model_rejects_settings_that_it_would_ignore(two_organ_data, tmp_path, setting):
    options = "--data", two_organ_data, "--out", tmp_path / "run", "--set=folds.count=2", "--fold=0"
    assert_failure(
        run_cli("train", "texture", *options, "--set", setting), setting.partition("=")[0]
    )


def test_segment_does_not_depend_on_the_order_of_the_runs(
    run, writable_run, two_organ_data, tmp_path
):
    manifest = json.loads((writable_run / "run.json").read_text())
    manifest["config"]["predict"]["min_unit_area"] = 9000
    (writable_run / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(ftu.InputError, match=r"differ in predict\.min_unit_area"):
        ftu.segment([run, writable_run], tmp_path / "out", data=two_organ_data)
    tables = [
        ftu.segment(runs, tmp_path / name, data=two_organ_data, set="predict.min_unit_area=500")
        for name, runs in (("a", [run, writable_run]), ("b", [writable_run, run]))
    ]
    assert len(tables[0])
    assert tables[0].equals(tables[1])


def test_min_confidence_must_be_a_probability(run, two_organ_data, tmp_path):
    with pytest.raises(ftu.InputError, match="0 to 1, got 50"):
        ftu.segment(run, tmp_path / "out", data=two_organ_data, min_confidence=50)
