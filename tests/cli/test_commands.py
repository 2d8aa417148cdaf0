import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest

from ftu.data import synthetic
from tests.helpers import TINY_OPTIONS, read_csv, run_cli, run_cli_process


@pytest.mark.slow
def test_predict_validate_and_score_need_only_the_test_split(run, data, tmp_path):
    shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("train*", "s*.csv"))
    predicted = run_cli_process("predict", run, "--data", "data", cwd=tmp_path)
    assert predicted.returncode == 0
    assert "leaked" not in predicted.stderr
    assert all(row["rle"] for row in read_csv(tmp_path / "submission.csv"))
    valid = run_cli_process("validate", "submission.csv", "--data", "data", cwd=tmp_path)
    assert (valid.returncode, valid.stdout) == (0, "submission.csv is valid: 15 rows.\n")
    scores = run_cli_process(
        "score", data / "solution.csv", "submission.csv", "--json", cwd=tmp_path
    )
    assert json.loads(scores.stdout)["dice"] > 0.5


def test_score_reproduces_the_run_summary(run, data):
    scored = json.loads(
        run_cli_process("score", data / "train.csv", run / "oof.csv", "--json").stdout
    )
    assert {"dice", "iou", "organs"} <= scored.keys()
    assert scored.items() <= json.loads((run / "scores.json").read_text()).items()


@pytest.mark.slow
def test_the_demo_runs_every_command_and_prints_its_score(tmp_path, monkeypatch):
    smaller = partial(synthetic.write_synthetic_data, per_organ=3, microns=200)
    monkeypatch.setattr(synthetic, "write_synthetic_data", smaller)
    result = run_cli("demo", "--out", tmp_path, *TINY_OPTIONS)
    assert result.returncode == 0, result.stderr
    dice = json.loads((tmp_path / "run/scores.json").read_text())["dice"]
    for words in ("No errors", f"Mean Dice {dice:.6f}", "hidden set", "is valid", "529 hidden"):
        assert words in result.stdout
    assert "fold 2: 100%" in result.stderr
    assert f"{dice:.3f}" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check nowhere", "neither train.csv nor test.csv"),
        ("score train.csv nowhere.csv", "nowhere.csv does not exist"),
        ("score train.csv train_images", "train_images"),
        ("validate train.csv --data .", "header"),
        ("train cpu --data . --out run --set train.step=1", "train.steps"),
        ("segment run --image train_images/1.tiff --out out", "--image with --organ"),
        ("report nowhere --out train.csv", "would be overwritten"),
        ("train cpu --data . --out run --fold one", "such as 0 or 0,1"),
        ("predict nowhere --data .", "not a run directory"),
    ],
)
def test_invalid_input_prints_one_error_line(data, monkeypatch, command, message):
    monkeypatch.chdir(data)
    result = run_cli(*command.split())
    assert (result.returncode, result.stdout) == (1, "")
    assert [message in line for line in result.stderr.splitlines()] == [True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "--help",
        "--version",
        "check .",
        "score train.csv train.csv",
        "validate sample_submission.csv --data .",
    ],
)
def test_commands_without_a_network_never_import_torch(data, command):
    result = run_cli_process(
        *command.split(), cwd=data, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


def test_stderr_stays_open_until_the_process_exits():
    code = (
        "import atexit, os; atexit.register(os.write, 2, b'late error'); "
        "from ftu.cli import app; app.main()"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, "--version"], capture_output=True, check=True
    )
    assert result.stderr == b"late error"


def test_the_command_line_starts_without_importing_numpy():
    code = "import sys, ftu.cli.app; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
