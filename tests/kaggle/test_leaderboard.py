import json
from dataclasses import replace

import pytest

from ftu.competition import DEFAULT_COMPETITION
from ftu.home import get_home_directory
from ftu.submission import probes
from ftu.submission.leaderboard import LeaderboardEntry, LocalScore, read_leaderboard
from tests.helpers import assert_failure, assert_success, run_cli


@pytest.fixture(autouse=True)
def _empty_home(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/wheels").symlink_to(get_home_directory() / "wheels")
    monkeypatch.setenv("FTU_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("COLUMNS", "140")


def build_entry(only="", public=None, private=None, **fields):
    fields = {"ref": 1, "kernel": "k", "message": "m", "runs": [LocalScore(run="run")]} | fields
    return LeaderboardEntry(only=only, public=public, private=private, **fields)


@pytest.mark.parametrize(
    ("only", "public_share", "private_share"),
    [
        ("lung, hubmap", 57.5 / 305, 115 / 448),
        ("lung", 71.5 / 305, 115 / 448),
        ("hubmap", 224 / 305, 1),
    ],
)
def test_a_probe_is_divided_by_its_share_of_each_board(only, public_share, private_share):
    entry = build_entry(only, 0.7 * public_share, 0.6 * private_share)
    dice = [probes.estimate_part_dice(entry, board) for board in probes.BOARDS]
    assert dice == pytest.approx([0.7, 0.6])


def test_no_part_dice_is_claimed_without_rows_or_where_blank_rows_can_score():
    assert probes.estimate_part_dice(build_entry("hpa", 0.2, 0.0), "private") is None
    competition = replace(DEFAULT_COMPETITION, allow_empty=True)
    assert (
        probes.estimate_part_dice(build_entry("lung", 0.2, competition=competition), "public")
        is None
    )


def test_recorded_probes_are_listed_by_threshold(writable_run, tmp_path):
    (writable_run / "leaderboard.json").unlink(missing_ok=True)  # other tests submit this run
    assert "No submission is recorded" in assert_success(run_cli("kaggle", "scores"))
    for threshold, score in ((0.3, 0.12), (0.05, 0.15)):
        options = (
            "--only=organ=lung",
            "--only=source=hubmap",
            f"--threshold=hubmap.lung={threshold}",
        )
        assert_success(run_cli("kaggle", "bundle", writable_run, "--out", tmp_path / "b", *options))
        assert_success(run_cli("kaggle", "record", tmp_path / "b", "--private", score))
    assert_success(run_cli("kaggle", "record", tmp_path / "b", "--public", 0.1, "-m", "[low]"))
    lines = [
        " ".join(line.split()) for line in assert_success(run_cli("kaggle", "scores")).splitlines()
    ]
    assert any(line.startswith("[low] threshold hubmap.lung: 0.05") for line in lines)
    assert not any("runs:" in line for line in lines)
    assert lines.index("0.05 0.530 0.584") + 1 == lines.index("0.3 - 0.467")
    assert "half of the 448 hidden HuBMAP images" in lines[-1]
    stored = [(entry.public, entry.private) for entry in read_leaderboard(writable_run)]
    assert stored == [(None, 0.12), (0.1, 0.15)]


def test_probes_with_other_settings_form_no_series():
    thresholds = {"hpa": {"lung": 0.4}, "hubmap": {"lung": 0.1}}
    entries = [
        build_entry("lung", thresholds=thresholds, settings=settings)
        for settings in ({}, {"adapt": True})
    ]
    assert not probes.find_threshold_series(entries)


def test_an_entry_of_an_earlier_release_is_listed():
    entry = {"ref": 1, "kernel": "k", "message": "old", "only": "lung", "runs": [{"run": "run"}]}
    (get_home_directory() / "leaderboard.json").write_text(
        json.dumps([entry | {"public": 0.15, "private": None}])
    )
    assert "0.640" in assert_success(run_cli("kaggle", "scores"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((), "pass --public"),
        (("--public", "78.1"), "from 0 to 1"),
        (("--private", "nan"), "from 0 to 1"),
    ],
)
def test_an_invalid_score_is_not_recorded(bundle, options, message):
    assert_failure(run_cli("kaggle", "record", bundle.directory, *options), message)
    assert not read_leaderboard(get_home_directory())
