"""A command replaces only its own earlier output."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ftu import files
from ftu.kaggle.bundle import Bundle
from tests.helpers import assert_failure, assert_success, read_csv, run_cli, train_tiny_run


@pytest.mark.parametrize(
    "content",
    ["My slides\nid,organ,rle\n1,lung,1 1\n", "name,price\ntea,3\n", "", "id,rle\n3,1 1\n"],
    ids=["a title row", "unrelated", "empty", "masks of training slides"],
)
def test_predict_keeps_other_tables(run, two_organ_data, tmp_path, content):
    (tmp_path / "mine.csv").write_text(content)
    assert_failure(
        run_cli("predict", run, "--data", two_organ_data, "--out", tmp_path / "mine.csv"),
        "would be overwritten",
    )
    assert (tmp_path / "mine.csv").read_text() == content


@pytest.mark.parametrize("name", ["oof.csv", "oof_hubmap.csv"])
def test_predict_keeps_any_runs_own_masks(run, writable_run, two_organ_data, name):
    assert_failure(
        run_cli("predict", run, "--data", two_organ_data, "--out", writable_run / name),
        "would be overwritten",
    )


def test_predict_replaces_its_own_submission(run, two_organ_data, tmp_path):
    for _ in range(2):
        assert_success(
            run_cli("predict", run, "--data", two_organ_data, "--out", tmp_path / "first.csv")
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "result"),
    [("segment", "units.csv"), ("blend", "run.json"), ("pseudo-label", "train.csv")],
)
def test_the_working_directory_can_be_the_output(
    run, two_organ_data, tmp_path, monkeypatch, command, result
):
    (working_directory := tmp_path / "here").mkdir()
    (working_directory / "lost+found").mkdir()  # as on a fresh mount point
    inode = working_directory.stat().st_ino
    monkeypatch.chdir(working_directory)
    assert_success(
        run_cli(
            command, run, "--out", ".", *([] if command == "blend" else ["--data", two_organ_data])
        )
    )
    assert result in os.listdir(".")  # noqa: PTH208 (the directory that the process is in)
    assert working_directory.stat().st_ino == inode


def test_a_failed_command_leaves_no_directory(run, two_organ_data, tmp_path):
    image = two_organ_data / "test_images/100012.tiff"
    image.write_bytes(image.read_bytes()[:1000])
    assert_failure(
        run_cli("segment", run, "--data", two_organ_data, "--out", tmp_path / "out"), "100012"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_blend_interrupted_before_its_report_resumes(run, writable_run, tmp_path):
    command = ("blend", run, "--out", tmp_path / "blend")
    printed = assert_success(run_cli(*command))
    (tmp_path / "blend/report.html").unlink()
    assert assert_success(run_cli(*command)) == printed
    assert (tmp_path / "blend/report.html").exists()
    assert_failure(run_cli(*command, writable_run), "would be overwritten")


@pytest.mark.slow
def test_only_temporary_files_of_dead_processes_are_removed(run, two_organ_data, tmp_path):
    killed_writer_script = (
        "import os, pathlib, sys; from ftu.files import stage_output_directory, write_atomically\n"
        "root = pathlib.Path(sys.argv[1])\n"
        "with stage_output_directory(root / 'units'), write_atomically(root / 'a.csv') as a, "
        "write_atomically(root / 'run/.slide-cache/b.npy') as b, write_atomically(root / "
        "'run/c.csv') as c:\n"
        "    a.touch(), b.touch(), c.touch(), os._exit(1)"
    )
    subprocess.run([sys.executable, "-c", killed_writer_script, tmp_path], check=False)
    assert len(list(tmp_path.rglob(".partial*"))) == 4
    with files.write_atomically(tmp_path / "slow.csv") as active_temporary_path:
        active_temporary_path.touch()
        assert_success(
            run_cli("predict", run, "--data", two_organ_data, "--out", tmp_path / "submission.csv")
        )
        assert_success(
            run_cli("segment", run, "--data", two_organ_data, "--out", tmp_path / "units")
        )
        assert_success(train_tiny_run(two_organ_data, tmp_path / "run", "--fold", 0))
        assert list(tmp_path.rglob(".partial*")) == [active_temporary_path]


def test_training_can_be_retried_after_a_damaged_extra_image(
    two_organ_data, external_data, tmp_path
):
    image = external_data / "train_images/100010.tiff"
    backup_path = shutil.copy(image, tmp_path)
    image.write_bytes(image.read_bytes()[:3000])
    options = ("--fold", 0, "--extra", external_data)
    assert_failure(
        train_tiny_run(two_organ_data, tmp_path / "run", *options), "100010.tiff cannot be read"
    )
    assert_failure(
        train_tiny_run(two_organ_data, tmp_path / "run", *options), "100010.tiff cannot be read"
    )
    shutil.copy(backup_path, image)
    assert_success(train_tiny_run(two_organ_data, tmp_path / "run", *options))


@pytest.mark.parametrize("name", ["solution.csv", "submission_truth.csv", "sample_submission.csv"])
def test_predict_keeps_a_ground_truth_with_the_submission_columns(
    run, two_organ_data, tmp_path, name
):
    content = "id,rle\n" + "".join(
        f"{row['id']},{row['rle']}\n" for row in read_csv(two_organ_data / "solution.csv")
    )
    (tmp_path / name).write_text(content)
    assert (
        run_cli("predict", run, "--data", two_organ_data, "--out", tmp_path / name).returncode == 1
    )
    assert (tmp_path / name).read_text() == content


def test_a_users_partial_directory_is_not_a_temporary_file(run, two_organ_data, tmp_path):
    (tmp_path / ".partial-results").mkdir()
    (notes := tmp_path / ".partial-results/notes.txt").write_text("mine")
    assert_success(
        run_cli("predict", run, "--data", two_organ_data, "--out", tmp_path / "submission.csv")
    )
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    "content", ['{"name": "my-app"}', '{"format": 1, "files": []}', "not JSON"]
)
def test_another_programs_bundle_json_is_not_a_bundle(run, tmp_path, content):
    (tmp_path / "bundle.json").write_text(content)
    assert_failure(run_cli("kaggle", "bundle", run, "--out", tmp_path), "an empty")
    assert (tmp_path / "bundle.json").read_text() == content


@pytest.mark.slow
@pytest.mark.parametrize("is_edited_in_place", [True, False])
def test_a_custom_kernel_stays_until_another_is_requested(run, tmp_path, is_edited_in_place):
    command, script = (
        ("kaggle", "bundle", run, "--out", tmp_path / "bundle"),
        tmp_path / "bundle/kernel/script.py",
    )
    for number in (1, 2):
        assert_success(run_cli(*command))
        edited = script if is_edited_in_place else tmp_path / "mine.py"
        edited.write_text(f"{script.read_text()}# edit {number}\n")
        assert_success(run_cli(*command, *([] if is_edited_in_place else ["--script", edited])))
        assert_success(run_cli(*command, "--threshold=0.3"))
        assert f"# edit {number}" in script.read_text()
        Bundle.open(tmp_path / "bundle").verify()
        assert_success(run_cli(*command, "--stock-script"))
        assert "# edit" not in script.read_text()
    backups = sorted((tmp_path / "bundle").glob("replaced_script*.py"))
    assert [path.read_text().splitlines()[-1] for path in backups] == ["# edit 1", "# edit 2"]


def test_bundling_again_does_not_make_a_foreign_script_trusted(run, tmp_path, monkeypatch):
    command, script = (
        ("kaggle", "bundle", run, "--out", tmp_path / "bundle"),
        tmp_path / "bundle/kernel/script.py",
    )
    with monkeypatch.context() as patch:
        (tmp_path / "other_home").mkdir()
        (tmp_path / "other_home/wheels").symlink_to(Path(os.environ["FTU_HOME"], "wheels"))
        patch.setenv("FTU_HOME", str(tmp_path / "other_home"))
        assert_success(run_cli(*command))
    script.write_text(f"{script.read_text()}# foreign code\n")
    for _ in range(2):
        assert_success(run_cli(*command))
        assert_failure(run_cli("kaggle", "rehearse", tmp_path / "bundle"), "--trust")
