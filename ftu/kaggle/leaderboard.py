"""Records a submission's score in the bundle, the runs and ftu's home directory."""

from pathlib import Path

from ftu.errors import InputError
from ftu.files import hash_file, write_json
from ftu.home import get_home_directory
from ftu.kaggle.bundle import Bundle, lock_directory
from ftu.kaggle.kernel.jobs import PredictJob
from ftu.kaggle.scripts import compute_script_digest, find_custom_script, read_script
from ftu.runs.run import Run
from ftu.submission.leaderboard import (
    LEADERBOARD_FILE,
    LeaderboardEntry,
    LocalScore,
    read_leaderboard,
)


def build_leaderboard_entry(bundle: Bundle, **fields: object) -> LeaderboardEntry:
    """Return an entry that describes `bundle`, with the submission's own `fields`."""
    manifest, job = bundle.manifest, bundle.require_predict_job()
    settings = job.options.settings | (job.adapt or {})
    for key, threshold in job.options.given_thresholds.items():
        settings[f"threshold {key.strip('.')}".strip()] = threshold
    if job.adapt is not None:
        settings["adapt"] = "required" if job.requires_adaptation else True
    if job.hours != PredictJob().hours:
        settings["hours"] = job.hours
    if script := find_custom_script(bundle.directory):
        settings["script"] = compute_script_digest(read_script(script))[:6]
    description = {
        "only": str(job.only),
        "runs": manifest.scores,
        "bundle": hash_file(bundle.script_file)[:12],
        "settings": settings,
        "thresholds": manifest.thresholds,
        "competition": job.competition,
    }
    return LeaderboardEntry.model_validate(description | fields)


def record_scores(
    directory: Path, public: float | None, private: float | None, message: str | None = None
) -> None:
    """Record scores that the user read on Kaggle, keeping this bundle's other stored values."""
    entered_scores = {"public": public, "private": private}
    if not (
        scores := {board: score for board, score in entered_scores.items() if score is not None}
    ):
        raise InputError("pass --public, --private or both")
    for board, score in scores.items():
        if not 0 <= score <= 1:
            raise InputError(f"--{board} takes a Dice from 0 to 1, got {score}")
    bundle = Bundle.open(directory)
    with lock_directory(directory):
        entry = build_leaderboard_entry(
            bundle,
            ref=0,
            kernel=bundle.manifest.slug,
            message=directory.resolve().name,
            public=None,
            private=None,
        )
        entry.ref = -int(entry.bundle, 16)
        stored = [other for other in read_leaderboard(directory) if other.bundle == entry.bundle]
        latest = stored[-1] if stored else entry
        changes = scores | ({"message": message} if message else {})
        record_leaderboard_entry(latest.model_copy(update=changes), bundle)


def record_leaderboard_entry(entry: LeaderboardEntry, bundle: Bundle) -> None:
    """Add `entry` to the bundle, the home directory and each run unchanged since bundling."""
    pairs = zip(bundle.read_origin().runs, entry.runs, strict=False)
    runs = [directory for directory, score in pairs if _has_same_score(directory, score)]
    for directory in (bundle.directory, get_home_directory(), *runs):
        entries = {
            stored_entry.ref: stored_entry for stored_entry in [*read_leaderboard(directory), entry]
        }
        write_json(
            directory / LEADERBOARD_FILE,
            [
                stored_entry.model_dump(mode="json", exclude_defaults=True)
                for stored_entry in entries.values()
            ],
        )


def _has_same_score(directory: Path, score: LocalScore) -> bool:
    try:
        return LocalScore.from_run(Run.open(directory)) == score
    except InputError:
        return False
