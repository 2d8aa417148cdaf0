"""Deciding whether a planned run may be written to, or resumed from, its directory."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ftu.config import PREDICTION_SECTIONS
from ftu.errors import InputError, format_truncated_list
from ftu.files import check_replaceable, file_starts_with
from ftu.runs.layout import RunLayout
from ftu.runs.metadata import FoldAssignment
from ftu.runs.run import Run


def resolve_stored_run(planned: Run) -> Run:
    """Return the run stored in the planned run's directory, or `planned` if there is none.

    Raises if the directory holds a different run, or other files that saving would overwrite.
    """
    if not planned.exists:
        # A `folds.csv` of ours without `run.json` is left by an interrupted start.
        is_own_output = partial(file_starts_with, signature="id,organ,fold,digest")
        check_replaceable(
            _list_output_paths(planned),
            "a run directory, or one without these files",
            is_own_output,
        )
        return planned
    stored = Run.open(planned.directory)
    if differences := _list_differences(stored, planned):
        heading = f"{planned.directory} holds another run; choose another --out, or delete it."
        raise InputError("\n  ".join([heading, *differences]))
    return stored


def find_identical_run(directory: Path, input_digest: str) -> Run | None:
    """Return the run in `directory` if it was made from the same inputs."""
    if not RunLayout(directory).manifest_file.exists():
        return None
    run = Run.open(directory)
    return run if run.metadata.input_digest == input_digest else None


def list_result_files(run: Run) -> list[Path]:
    layout = run.layout
    files = [layout.summary_file, layout.scores_file, layout.thresholds_file, layout.curves_file]
    files += [layout.plugin_file, layout.targets_file, layout.check_file, layout.verifier_file]
    return [*files, *map(layout.get_oof_file, run.views), *map(layout.get_labels_file, run.views)]


def _list_output_paths(run: Run) -> list[Path]:
    layout = run.layout
    paths = [layout.folds_file, layout.report_file, layout.encoder_file, *list_result_files(run)]
    paths += [layout.thumbnails_directory, layout.units_directory, layout.targets_directory]
    paths += [
        *map(layout.get_fold_directory, run.folds),
        *map(layout.get_logs_directory, run.folds),
    ]
    return [run.directory] if run.directory.is_file() else paths


def _list_differences(stored: Run, planned: Run) -> list[str]:
    old, new = stored.metadata, planned.metadata
    if old.kind != new.kind:
        return [f"its kind is {old.kind}, not {new.kind}"]
    changes = planned.config.list_changes(stored.config)
    lines = [line for line in changes if new.adaptation or not line.startswith("adapt.")]
    lines += _list_slide_changes(stored.slides, planned.slides)
    checks = {
        "it was adapted from other runs, or to other images": new.adaptation
        and old.input_digest != new.input_digest,
        "it was trained on other --extra or --relabel slides": old.extra_slide_digests
        != new.extra_slide_digests,
        "it was trained with another --plugin, or the file was edited": old.plugin != new.plugin,
        "its weights were imported or averaged": old.weights_digest != new.weights_digest,
        "it was trained with another competition.toml": old.competition != new.competition,
    }
    lines += [message for message, has_changed in checks.items() if has_changed]
    if not lines and any(
        stored.slides[slide_id].fold != slide.fold for slide_id, slide in planned.slides.items()
    ):
        lines.append("it was split into other folds")
    if lines and all(line.startswith(PREDICTION_SECTIONS) for line in lines):
        lines.append(
            "to use these settings without training, pass them to `ftu rescore` or `ftu predict`"
        )
    return lines


def _list_slide_changes(
    old: Mapping[str, FoldAssignment], new: Mapping[str, FoldAssignment]
) -> list[str]:
    def has_changed(slide_id: str) -> bool:
        old_slide, new_slide = old[slide_id], new[slide_id]
        has_other_source = old_slide.data_source not in ("", new_slide.data_source)
        return has_other_source or (old_slide.organ, old_slide.digest) != (
            new_slide.organ,
            new_slide.digest,
        )

    changes = {
        "added": new.keys() - old.keys(),
        "removed": old.keys() - new.keys(),
        "changed": set(filter(has_changed, old.keys() & new.keys())),
    }
    return [
        f"slides {kind}: {format_truncated_list(sorted(ids))}"
        for kind, ids in changes.items()
        if ids
    ]
