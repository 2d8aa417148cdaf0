import shutil
from pathlib import Path

import pytest

from ftu import predict
from ftu.errors import InputError
from ftu.files import get_resource_directory
from ftu.kaggle import rehearsal
from ftu.kaggle.bundling import bundle_runs
from ftu.kaggle.kernel.jobs import ImageReport, PredictJob, PredictReport, RowFilter
from ftu.kaggle.rehearsal import Rehearsal, rehearse_bundle
from tests.helpers import assert_success, run_cli
from tests.kaggle.fake_kaggle_server import run_kernel

CHILD_PROCESS = """
import multiprocessing, sys
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=exec, args=({probe!r}, {{}}))
    child.start()
    child.join()
    sys.exit(child.exitcode)
"""
PROBE = """
import importlib.util, socket, sys
found = [name for name in ("ftu", "imagecodecs", "segmentation_models_pytorch", "torch",
                           "kaggle", "pytest", "selenium")
         if importlib.util.find_spec(name)]
with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
    try:
        client.connect(server.getsockname())
    except OSError as error:
        sys.exit(f"found {found}; {error.strerror}")
"""

pytestmark = pytest.mark.slow


def test_the_kernels_masks_are_those_of_ftu_predict(bundle, run, data, tmp_path):
    result = rehearse_bundle(bundle, data, tmp_path / "rehearsed.csv")
    predict([run], data, tmp_path / "predicted.csv")
    assert (tmp_path / "rehearsed.csv").read_bytes() == (tmp_path / "predicted.csv").read_bytes()
    assert result.peak_bytes > 1e8


@pytest.mark.parametrize("on_linux", [True, False])
@pytest.mark.parametrize("in_child_process", [False, True])
def test_the_script_has_no_network_and_only_kaggles_packages(
    bundle, data, capfd, caplog, monkeypatch, on_linux, in_child_process
):
    monkeypatch.setattr(
        rehearsal, "is_compatible_wheel", lambda wheel: on_linux or "linux" not in wheel
    )
    probe = CHILD_PROCESS.format(probe=PROBE) if in_child_process else PROBE
    bundle.script_file.write_text(f'MANIFEST_SHA256 = "{bundle.digest}"' + probe)
    with pytest.raises(InputError, match="the rehearsal failed"):
        rehearse_bundle(bundle, data, trust=True)
    found = ["torch"] if on_linux else ["imagecodecs", "torch"]
    assert f"found {found}; this kernel has no network" in capfd.readouterr().err
    assert ("using the local package" in caplog.text) != on_linux


def test_the_time_projection_is_weighted_by_the_hidden_counts():
    images = {
        "1": ImageReport(organ="lung", source="hubmap", shape=(1, 1), seconds=6),
        "2": ImageReport(organ="lung", source="hpa", shape=(1, 1), seconds=2),
    }
    times = {"start_up_seconds": 10, "seconds": 4, "share_of_work": 1}
    report = PredictReport(images=images, blanked=[], failed=[], devices=[], **times)
    for only, seconds in (
        (RowFilter(organs=["lung"]), 115 * 3 + 14),
        (RowFilter(), 115 * 3 + 14 + 400 * 2),
    ):
        job = PredictJob(only=only, hours=9)
        assert Rehearsal(job, report, 0).projected_seconds == 10 + seconds


def test_a_custom_script_runs_with_overridden_settings(run, two_organ_data, tmp_path):
    script = (get_resource_directory("kernels") / "submission.py").read_text()
    (tmp_path / "mine.py").write_text(script.replace("slide, threshold", "slide, threshold / 2"))
    flips, bundle = "--set=predict.flips=false", tmp_path / "bundle"
    script_options, data = (
        ("--script", tmp_path / "mine.py", "--threshold=0.6"),
        ("--data", two_organ_data),
    )
    assert_success(run_cli("kaggle", "bundle", run, "--out", bundle, *script_options, flips))
    assert_success(run_cli("kaggle", "rehearse", bundle, *data, "--out", tmp_path / "a.csv"))
    assert_success(
        run_cli("predict", run, *data, "--out", tmp_path / "b.csv", "--threshold=0.3", flips)
    )
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()


def test_the_documented_notebook_cell_applies_the_bundle_options(run, two_organ_data, tmp_path):
    options = {"set": ["predict.flips=false"], "threshold": ["0.7", "hubmap.lung=0.2"]}
    job = PredictJob.parse((), 9, *options.values(), adapt=False)
    bundle = bundle_runs([run], tmp_path / "bundle", job)
    manual = (Path(__file__).parents[2] / "docs/kaggle.md").read_text(encoding="utf-8")
    cell = manual.partition("## Your own notebook")[2].split("```")[1].removeprefix("python")
    inputs = {
        "datasets/me/ftu-t4-files": bundle.dataset_directory,
        bundle.manifest.data: two_organ_data,
    }
    status, log, files = run_kernel(cell, inputs)
    assert status == 0, log
    predict(run, two_organ_data, tmp_path / "submission.csv", **options)
    assert files["submission.csv"] == (tmp_path / "submission.csv").read_bytes()


def test_adapting_is_rehearsed_in_a_few_steps(run, two_organ_data, tmp_path):
    assert_success(run_cli("kaggle", "bundle", run, "--out", tmp_path / "bundle", "--adapt"))
    shutil.rmtree(two_organ_data / "train_images"), (two_organ_data / "train.csv").unlink()
    assert "Adapted to 4 images in 4 steps" in assert_success(
        run_cli("kaggle", "rehearse", tmp_path / "bundle", "--data", two_organ_data)
    )
