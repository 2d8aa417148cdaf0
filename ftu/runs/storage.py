"""Saving, locking and listing the files of a run."""

from pathlib import Path

from filelock import FileLock

import ftu
from ftu.data.csv_files import write_csv
from ftu.files import hash_file, hash_value, write_bytes, write_json
from ftu.registry import get_loaded_plugin
from ftu.runs.metadata import FoldAssignment
from ftu.runs.migrations import RUN_FORMAT
from ftu.runs.resume import list_result_files, resolve_stored_run
from ftu.runs.run import Run


def save_run(run: Run) -> None:
    """Create the run's description in its directory, unless a compatible one exists."""
    with lock_run(run):
        if resolve_stored_run(run) is run:
            write_description(run)


def write_description(run: Run) -> None:
    """Write `folds.csv`, the plugins, and last `run.json`, which marks the directory as a run."""
    layout, rows = run.layout, ((slide_id, *slide) for slide_id, slide in run.slides.items())
    write_csv(layout.folds_file, ("id", *FoldAssignment._fields), rows)
    if plugin := get_loaded_plugin(run.metadata.plugin):
        write_bytes(layout.plugin_file, plugin.source)
    for step in run.config.postprocess.steps:
        if plugin := get_loaded_plugin(step.plugin):
            write_bytes(layout.step_plugin_directory / f"{plugin.digest}.py", plugin.source)
    manifest = {"format": RUN_FORMAT, "ftu": ftu.__version__, **run.metadata.model_dump()}
    write_json(layout.manifest_file, manifest | {"config": run.config.model_dump()})


def lock_run(run: Run) -> FileLock:
    """Return the blocking, reentrant lock on the files that all folds share."""
    return FileLock(run.directory.resolve() / ".lock", is_singleton=True)


def lock_fold(run: Run, fold: int) -> FileLock:
    """Return the non-blocking lock on one fold."""
    return FileLock(run.layout.get_fold_directory(fold) / ".lock", blocking=False)


def compute_run_digest(run: Run) -> str:
    """Return a digest of every file that affects the run's predictions."""
    return hash_value(list(map(hash_file, list_prediction_files(run))), 16)


def list_prediction_files(run: Run) -> list[Path]:
    """Return the files that prediction reads. They hold no pixel or label."""
    layout = run.layout
    files = [layout.manifest_file, layout.folds_file, layout.thresholds_file, layout.encoder_file]
    files += map(layout.get_weights_file, run.folds)
    return [
        *filter(Path.exists, files),
        *(file for part in run.parts for file in list_prediction_files(part)),
    ]


def list_run_files(run: Run) -> list[Path]:
    """Return all of the run's files. The weights, which mark a fold as finished, come last."""
    layout = run.layout
    files = {*list_prediction_files(run), *list_result_files(run)}
    for slide_id, slide in run.slides.items():
        files.update(
            layout.get_probabilities_file(slide.fold, slide_id, view) for view in run.views
        )
        files.update((layout.get_thumbnail_file(slide_id), layout.get_units_file(slide_id)))
    files.update(layout.targets_directory.glob("*.jpg"), layout.step_plugin_directory.glob("*.py"))
    files.update(
        map(layout.get_history_file, run.folds), map(layout.get_checkpoint_file, run.missing_folds)
    )
    return sorted(filter(Path.exists, files), key=lambda path: (path.stem == "weights", path))
