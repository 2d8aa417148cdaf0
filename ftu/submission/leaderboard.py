"""Leaderboard scores, recorded beside the runs' local scores."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, JsonValue

from ftu.competition import DEFAULT_COMPETITION, Competition
from ftu.files import read_json
from ftu.runs.run import Run

LEADERBOARD_FILE = "leaderboard.json"


class LocalScore(BaseModel):
    """A bundled run's out-of-fold Dice, if it has one."""

    run: str
    dice: float | None = None
    hubmap_dice: float | None = None

    @classmethod
    def from_run(cls, run: Run) -> Self:
        scores = run.summary() if run.layout.summary_file.exists() else {}
        simulated = scores.get(run.competition.private_source or "", {}).get("dice")
        return cls(run=run.name, dice=scores.get("dice"), hubmap_dice=simulated)


class LeaderboardEntry(BaseModel):
    ref: int
    """Kaggle's id, or a negative number for a score that was entered by hand."""
    kernel: str
    message: str
    only: str
    """A probe's organs and sources, joined by commas."""
    runs: list[LocalScore]
    public: float | None
    private: float | None
    bundle: str = ""
    """A digest of the bundle's script, which names its dataset's version."""
    settings: dict[str, JsonValue] = {}
    """The bundle's options."""
    thresholds: dict[str, dict[str, float]] = {}
    competition: Competition = DEFAULT_COMPETITION


def read_leaderboard(directory: Path) -> list[LeaderboardEntry]:
    """Return the submissions recorded in a run, a bundle or ftu's home directory."""
    if not (path := directory / LEADERBOARD_FILE).exists():
        return []
    return read_json(path, list[LeaderboardEntry])
