"""What released versions stored, from synthetic slides. Every later version must open it."""

import json
import shutil
from pathlib import Path

import PIL.Image
import pytest
from safetensors.torch import load_file

import ftu
from ftu import metrics
from ftu.data.images.files import read_image
from ftu.files import copy_file, map_relative_names, write_pack
from ftu.kaggle.bundle import Bundle
from ftu.kaggle.bundling import bundle_runs
from ftu.kaggle.kernel.jobs import PredictJob, RowFilter
from ftu.kaggle.rehearsal import rehearse_bundle
from ftu.kaggle.wheels import fetch_kaggle_wheels
from ftu.models.building import build_network
from ftu.runs.migrations import RUN_FORMAT
from ftu.runs.run import Run
from ftu.runs.storage import list_prediction_files, list_run_files
from ftu.training.state import TrainingState
from tests.helpers import filter_rows, read_csv

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=range(1, RUN_FORMAT + 1))
def stored(request, tmp_path):
    return shutil.copytree(STORED / f"format_{request.param}", tmp_path / "stored")


@pytest.fixture
def format_1(tmp_path):
    return shutil.copytree(STORED / "format_1", tmp_path / "stored")


def test_a_stored_run_predicts_its_stored_mask(stored):
    predictor = ftu.Predictor.load(stored / "run", device="cpu", set="predict.precision=fp32")
    mask = predictor.predict(read_image(stored / "prostate.png"), "prostate", 4, "HPA")
    assert metrics.dice(mask, PIL.Image.open(stored / "prostate_mask.png")) > 0.995


@pytest.mark.slow
def test_a_stored_run_supports_scores_blending_reports_and_bundling(stored, tmp_path):
    run = ftu.open_run(stored / "run")
    assert set(list_run_files(run)) == {path for path in run.directory.rglob("*") if path.is_file()}
    dice = run.summary()["dice"]
    assert run.scores()["dice"].mean() == pytest.approx(dice)
    assert ftu.blend(run, tmp_path / "blend").summary()["dice"] == pytest.approx(dice, abs=0.05)
    ftu.write_report([run, tmp_path / "blend"], tmp_path / "report.html")
    assert f"{dice:.3f}" in (tmp_path / "report.html").read_text(encoding="utf-8")
    bundle_runs([run], tmp_path / "bundle", PredictJob(only=RowFilter(organs=["lung"]))).verify()


def test_a_format_1_checkpoint_resumes(format_1):
    config = Run.open(format_1 / "unfinished").config
    run = ftu.train(config, format_1 / "data", format_1 / "unfinished")
    losses, uninterrupted_losses = (
        json.loads(path.read_text())["loss"]
        for path in (run.layout.get_history_file(1), format_1 / "unbroken_history.json")
    )
    assert run.summary()["folds"] == [0, 1]
    assert losses[:10] == uninterrupted_losses[:10]
    assert losses[10:] == pytest.approx(uninterrupted_losses[10:], abs=0.25)


def test_the_optimizer_state_of_format_1_reaches_its_parameters(format_1):
    run = Run.open(format_1 / "unfinished")
    state = TrainingState(build_network(run.config, run.metadata), run.config)
    state.restore(checkpoint := run.layout.get_checkpoint_file(1))
    stored = load_file(checkpoint)
    parameters = [
        weight
        for is_matrix in (True, False)
        for weight in state.network.parameters()
        if (weight.ndim > 1) == is_matrix
    ]
    moments = {
        index: state.optimizer.state[weight]["exp_avg"].cpu()
        for index, weight in enumerate(parameters)
        if f"{index}/exp_avg" in stored
    }
    assert len(moments) == sum(key.endswith("/exp_avg") for key in stored) > 10
    assert all(moment.equal(stored[f"{index}/exp_avg"]) for index, moment in moments.items())


def test_a_format_1_fold_has_the_low_lung_threshold_and_detects_its_slides(format_1):
    assert ftu.Predictor.load(format_1 / "unfinished").threshold("lung", "HuBMAP") == 0.06
    for image in (format_1 / "data/train_images").iterdir():
        image.write_bytes(image.read_bytes() + b"\0")
    with pytest.raises(ftu.InputError, match="fitted to ids 3, 9"):
        ftu.evaluate(format_1 / "unfinished", format_1 / "data")


def test_format_1_blends_and_refits_are_migrated(format_1, tmp_path):
    def rewrite_json(name, **changes):
        directory = shutil.copytree(format_1 / "run", tmp_path / name)
        manifest = json.loads((directory / "run.json").read_text())
        (directory / "run.json").write_text(json.dumps(manifest | changes))
        return directory

    blend = rewrite_json("blend", kind="blend", shares=[0.25, 0.75])
    refit = rewrite_json("refit", kind="refit")
    for part in (0, 1):
        shutil.copytree(format_1 / "run", blend / f"part_{part}")
    weights = [member.get_weight("lung") for member in ftu.Predictor.load(blend).members]
    assert weights == [0.25, 0.75]
    assert ftu.Predictor.load(refit).threshold("lung", "HuBMAP") == 0.39


@pytest.mark.slow
def test_a_stored_bundle_rehearses(stored, two_organ_data, tmp_path):
    """The wheels and the run's pack are not stored. Made again, they must match the manifest."""
    bundle, run = Bundle.open(stored / "bundle"), stored / "run"
    for wheel in fetch_kaggle_wheels():
        copy_file(wheel, bundle.dataset_directory / wheel.name)
    files = map_relative_names(list_prediction_files(Run.open(run)), run, "runs/0/")
    write_pack(bundle.dataset_directory / "run-0.pack", files)
    filter_rows(two_organ_data / "test.csv", lambda row: row["id"] == "100011")
    rehearse_bundle(bundle, two_organ_data, tmp_path / "submission.csv", trust=True)
    assert [bool(row["rle"]) for row in read_csv(tmp_path / "submission.csv")] == [True]
