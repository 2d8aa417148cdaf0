"""The real Kaggle client, against the fake server."""

import json
import zipfile
from datetime import UTC, datetime, timedelta

import pytest
import timm
from safetensors.torch import save_file

from ftu.kaggle import client
from ftu.kaggle.bundling import bundle_runs
from ftu.kaggle.kernel.jobs import PredictJob, RowFilter
from ftu.runs.run import Run
from ftu.runs.storage import list_run_files
from tests.helpers import (
    TINY_OPTIONS,
    assert_failure,
    assert_success,
    build_tiny_config,
    read_csv,
    run_cli,
    train_folds,
)
from tests.kaggle.fake_kaggle_server import StatusError

SUBMIT = ("submit", "bundle", "-m", "first try")

pytestmark = pytest.mark.slow


def test_train_bundle_push_and_submit_end_to_end(kaggle, server, data, tmp_path):
    train = ("train", "demo", "--out", "run", *TINY_OPTIONS, "--set", "train.steps=15")
    assert "the same command resumes" in assert_success(kaggle(*train, "--hours", 0))
    assert Run.open(tmp_path / "run").layout.get_checkpoint_file(0).exists()
    assert "Out of fold, folds 0, 1, 2" in assert_success(kaggle(*train))
    assert_success(kaggle(*train))
    sessions = [version["request"] for version in server.kernels["ftu-train-run"]]
    assert [(session["enableInternet"], session["isPrivate"]) for session in sessions] == [
        (True, True)
    ] * 2

    run = Run.open(tmp_path / "run")
    local = train_folds(build_tiny_config("train.steps=15"), data, tmp_path / "local").summary()
    assert run.summary()["dice"] == pytest.approx(local["dice"], abs=0.01)
    assert len(list_run_files(run)) == len(list_run_files(Run.open(tmp_path / "local")))
    assert not run.layout.get_checkpoint_file(0).exists()

    assert_success(kaggle("bundle", "run", "--out", "bundle"))
    assert "529 hidden" in assert_success(kaggle("push", "bundle", REHEARSE="yes"))
    (pushed,) = (version["request"] for version in server.kernels["ftu-bundle"])
    assert (pushed["isPrivate"], pushed["enableGpu"]) == (True, True)
    assert not pushed.get("enableInternet")
    assert all(dataset["private"] for dataset in server.datasets.values())
    assert [row["id"] for row in read_csv(tmp_path / "bundle/output/submission.csv")] == ["100015"]
    assert not server.submissions

    assert f"{run.summary()['dice']:.4f}" in assert_success(kaggle(*SUBMIT))
    (entry,) = json.loads((tmp_path / "run/leaderboard.json").read_text())
    assert (entry["public"], entry["private"], entry["message"]) == (0.61, 0.52, "first try")
    assert entry["runs"][0]["dice"] == run.summary()["dice"]


def test_nothing_is_uploaded_pushed_or_submitted_twice(kaggle, server, bundle, run):
    assert_failure(kaggle(*SUBMIT), "has not passed `ftu kaggle push`")
    for _ in range(2):
        assert_success(kaggle("push", "bundle"))
        assert_success(kaggle(*SUBMIT))
        bundle_runs([run], bundle.directory, PredictJob())
    mutating_methods = (
        "CreateDataset",
        "CreateDatasetVersion",
        "SaveKernel",
        "CreateCodeSubmission",
    )
    assert [server.calls[method] for method in mutating_methods] == [1, 0, 1, 1]


def test_a_changed_bundle_waits_for_its_own_version(kaggle, server, bundle, run, tmp_path):
    assert_success(kaggle("push", "bundle"))
    bundle_runs([run], bundle.directory, PredictJob(only=RowFilter.parse(["organ=lung"])))
    assert_failure(kaggle(*SUBMIT), "has not passed")

    server.mounts_first_version = True
    stale = kaggle("push", "bundle")
    assert_failure(stale, "ended with status error")
    assert "the bundle is stale" in stale.stderr

    server.mounts_first_version, server.flat_mounts = False, True
    assert "Version 3" in assert_success(kaggle("push", "bundle"))
    assert server.calls["CreateDatasetVersion"] == 1
    assert read_csv(tmp_path / "bundle/output/submission.csv") == [{"id": "100015", "rle": ""}]


def test_push_rejects_a_public_dataset(kaggle, server, bundle):
    public = {"private": False, "versions": [None], "lag": 0, "description": ""}
    server.datasets["ftu-bundle-files"] = public
    assert_failure(kaggle("push", "bundle"), "is public")
    assert not server.blobs


def test_a_visible_run_with_a_failed_image_is_refused(kaggle, server, bundle, writable_data):
    (writable_data / "test_images/100003.tiff").write_bytes(b"II*\0")
    server.competition = writable_data
    assert_failure(kaggle("push", "bundle"), "could not predict ids 100003")
    assert_failure(kaggle(*SUBMIT), "has not passed")


def test_missing_or_mismatched_credentials_are_rejected(kaggle, server, bundle, run):
    no_credentials = {"KAGGLE_USERNAME": None, "KAGGLE_KEY": None}
    assert_failure(kaggle("push", "bundle", **no_credentials), "no valid Kaggle credentials")
    result = kaggle(*SUBMIT, **no_credentials, KAGGLE_API_TOKEN="dummy-token", VERBOSE="1")
    assert_failure(result, "has not passed")
    assert "dummy-token" not in result.stdout + result.stderr
    bundle_runs([run], bundle.directory, PredictJob(), "other")
    assert_failure(kaggle("push", "bundle"), "signed in as dummy")


def test_push_resumes_after_each_server_error(kaggle, server, bundle):
    for method, errors, message in [
        ("GetDataset", [StatusError(401, "Unauthenticated")], "create a token"),
        ("GetDataset", ["hang"], "timed out after 1 s"),
        ("GetDataset", [b"<html>"], "could not look up"),
        ("Put", ["drop"] * 2, "could not upload"),
        ("Put", ["hang", "drop"], "could not upload"),
        ("CreateDataset", [{"status": "Error", "error": "Storage is full"}], "Storage is full"),
        ("SaveKernel", [{"error": "Maximum weekly GPU quota reached"}], "GPU quota"),
        ("SaveKernel", [{"invalidCompetitionSources": ["hubmap"]}], "accept the rules"),
        ("SaveKernel", ["drop_response"], "the connection failed"),
        ("GetKernelSessionStatus", [StatusError(503, "Down")], "server error"),
        ("ListKernelSessionOutput", ["drop"], "could not fetch"),
    ]:
        server.faults[method] = errors.copy()
        request_timeout, timeout = (
            "1" if "hang" in errors else None,
            "0" if "Status" in method else None,
        )
        assert_failure(
            kaggle(
                "push",
                "bundle",
                REQUEST_TIMEOUT_SECONDS=request_timeout,
                RETRY_TIMEOUT_SECONDS=timeout,
            ),
            message,
        )
    server.faults["GetKernelSessionStatus"] = [
        "drop",
        StatusError(429, "Slow down"),
        "drop",
        "drop",
    ]
    assert "Version 1" in assert_success(kaggle("push", "bundle"))
    assert len(server.datasets["ftu-bundle-files"]["versions"]) == 1


def test_submit_resumes_after_each_server_error_and_submits_once(kaggle, server, bundle):
    server.submissions.append({"ref": 7, "description": "first try"})
    assert_success(kaggle("push", "bundle"))
    for method, fault, message in [
        ("CreateCodeSubmission", StatusError(403, "Forbidden"), "accept the rules"),
        ("CreateCodeSubmission", {"message": "You have used your allowance"}, "your allowance"),
        ("CreateCodeSubmission", "drop", "could not submit"),
        ("CreateCodeSubmission", "drop_response", "could not submit"),
        ("ListSubmissions", "drop", None),
        ("GetSubmission", {"status": "ERROR", "errorDescription": "Timeout"}, "Kaggle: Timeout"),
    ]:
        server.faults[method] = [fault]
        result = kaggle(*SUBMIT)
        assert_failure(result, message) if message else assert_success(result)
    assert "Submission 1001" in assert_success(kaggle(*SUBMIT))
    assert len(server.submissions) == 2


def test_a_crashed_hidden_run_fails_and_can_be_resubmitted(kaggle, server, bundle):
    assert_success(kaggle("push", "bundle"))
    server.crashes_hidden_run = True
    for _ in range(2):
        assert_failure(kaggle(*SUBMIT), "Notebook Threw Exception")
    assert len(server.submissions) == 1
    assert not (bundle.directory / "leaderboard.json").exists()
    server.crashes_hidden_run = False
    for _ in range(2):
        assert "Submission 1001" in assert_success(kaggle(*SUBMIT, "--again"))


@pytest.mark.parametrize("refresh_faults", [[], ["drop"]], ids=["refreshed", "first refresh lost"])
def test_polling_refreshes_an_expired_oauth_token(kaggle, server, bundle, tmp_path, refresh_faults):
    server.faults["GenerateAccessToken"] = refresh_faults.copy()
    expiry = (datetime.now(UTC) + timedelta(hours=1)).isoformat()
    credentials = {"refresh_token": "dummy", "access_token": server.token, "username": "dummy"}
    (tmp_path / "home/.kaggle").mkdir()
    (tmp_path / "home/.kaggle/credentials.json").write_text(
        json.dumps(credentials | {"access_token_expiration": expiry})
    )
    server.faults["GetKernelSessionStatus"] = [None, "expire"]
    server.faults["GetSubmission"] = [None, "expire"]
    for command in (("push", "bundle"), SUBMIT):
        assert_success(kaggle(*command, KAGGLE_USERNAME=None, KAGGLE_KEY=None))
    assert server.calls["GenerateAccessToken"] == 2 + len(refresh_faults)


def test_polling_is_no_faster_than_the_official_clients(monkeypatch):
    pauses, answers = [], iter([None] * 9 + ["done"])
    monkeypatch.setattr(client.time, "sleep", pauses.append)
    assert client.poll_until_done(lambda: next(answers), hours=1) == "done"
    assert (pauses[:2], pauses[-1]) == ([5, 7.5], 60)


def test_a_kernel_without_a_gpu_is_not_valid(kaggle, server, bundle):
    server.gives_gpu = False
    assert_failure(kaggle("push", "bundle"), "verify your phone number")
    assert_failure(kaggle(*SUBMIT), "has not passed")
    assert_success(kaggle("push", "bundle", "--allow-cpu"))
    assert "verify your phone number" in kaggle("train", "demo", "--out", "run").stderr


def test_an_edited_script_is_pushed_as_a_new_version(kaggle, server, bundle):
    assert_success(kaggle("push", "bundle"))
    bundle.script_file.write_text(
        bundle.script_file.read_text().replace("import ftu", "raise SystemExit(3)")
    )
    assert_failure(kaggle("push", "bundle", "--trust"), "ended with status error")
    assert (server.calls["SaveKernel"], server.calls["CreateDatasetVersion"]) == (2, 0)


def test_kaggle_training_resumes_after_a_dropped_connection(kaggle, server, two_organ_data):
    server.datasets["slides"] = {"private": True, "versions": [two_organ_data], "lag": 0}
    train = ("train", "demo", "--out", "run", "--fold", 1, "--dataset", "x/slides", *TINY_OPTIONS)
    server.faults["ListKernelSessionOutput"] = ["drop"]
    assert_failure(kaggle(*train), "could not fetch")
    assert_failure(kaggle(*train, "--set", "train.lr=1"), "with other settings")
    assert "Fold 1 alone" in assert_success(kaggle(*train))
    assert server.calls["SaveKernel"] == 1
    assert "train.lr was 0.01, now 1" in kaggle(*train, "--set", "train.lr=1").stderr


@pytest.mark.slow
def test_kaggle_training_takes_local_inputs_and_estimates(
    kaggle, server, two_organ_data, external_data, tmp_path
):
    server.datasets["slides"] = {"private": True, "versions": [two_organ_data], "lag": 0}
    initial = train_folds(build_tiny_config(), two_organ_data, tmp_path / "initial", [1])
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "w.safetensors")
    slide_id = next(slide_id for slide_id, slide in initial.slides.items() if slide.fold != 1)
    (tmp_path / "fixed.csv").write_text(f"id,rle\n{slide_id},1 500\n")
    (external_data / "notes.txt").write_text("private")
    options = [
        *(
            "--fold",
            1,
            *TINY_OPTIONS,
            "--extra",
            external_data,
            "--relabel",
            tmp_path / "fixed.csv",
        ),
        *(f"--set=train.init_from={initial.directory}", f"--set=model.weights={weights}"),
        "--set=model.pretrained=true",
    ]
    train = ("train", "demo", "--out", "run", "--dataset", "x/slides", *options)
    assert "a step, peak memory" in assert_success(kaggle(*train, "--estimate"))
    assert not (tmp_path / "run/run.json").exists()
    assert "Fold 1 alone" in assert_success(kaggle(*train))
    local_options = ("--data", two_organ_data, "--out", tmp_path / "local", *options)
    assert_success(run_cli("train", "demo", *local_options))
    fetched, local = (Run.open(tmp_path / name) for name in ("run", "local"))
    assert (fetched.config, fetched.metadata) == (local.config, local.metadata)
    uploaded = server.datasets["ftu-train-run-files"]["versions"][-1]
    assert str(tmp_path) not in (uploaded / "manifest.json").read_text()
    assert not any("notes" in name for name in zipfile.ZipFile(uploaded / "inputs.pack").namelist())
    assert "Fold 1 alone" in assert_success(kaggle(*train))
    assert server.calls["SaveKernel"] == 2


def test_download_extracts_the_data_without_overwriting(kaggle, server, competition, tmp_path):
    server.faults["DownloadDataFiles"] = [StatusError(403, "Forbidden")]
    assert_failure(kaggle("download", "data"), "accept the rules")
    server.faults["Get"] = [b"not a zip"]
    assert_failure(kaggle("download", "data"), "archive is damaged")
    (tmp_path / "data/solution.csv").write_text("mine")
    for _ in range(2):
        assert "No errors found" in assert_success(kaggle("download", "data"))
    assert server.calls["Get"] == 2
    assert (tmp_path / "data/solution.csv").read_text() == "mine"
    names = [
        {path.relative_to(directory) for path in directory.rglob("*")}
        for directory in (competition, tmp_path / "data")
    ]
    assert names[0] == names[1]
