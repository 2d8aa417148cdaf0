"""Making a run whose weights are the mean of other runs', fold by fold."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from ftu.data.directory import read_slides
from ftu.errors import InputError
from ftu.evaluation.out_of_fold import score_run
from ftu.files import copy_file, hash_file, hash_value, stage_output_directory
from ftu.models.network import load_tensors, save_tensors
from ftu.runs.metadata import RunMetadata
from ftu.runs.resume import find_identical_run
from ftu.runs.run import Run
from ftu.runs.storage import compute_run_digest, write_description
from ftu.splits.assignment import build_fold_assignments
from ftu.splits.leakage import require_same_folds, require_training_data
from ftu.training.rescoring import predict_out_of_fold

log = logging.getLogger(__name__)


def average_runs(runs: Sequence[Run], data: Path, out: Path) -> Run:
    """Write the average of `runs` to the new directory `out`, and score it out of fold."""
    if len(runs) < 2:
        raise InputError(f"averaging needs at least two runs, got {len(runs)}")
    require_same_folds(runs, "averaging")
    first, *other_runs = runs
    for other in other_runs:
        _require_same_network(first, other)
    slides = require_training_data(first, read_slides(data, "train", first.competition))
    digest = hash_value(list(map(compute_run_digest, runs)), 16)
    if existing := find_identical_run(out, digest):
        return existing
    fold_of = {slide_id: slide.fold for slide_id, slide in first.slides.items()}
    assignments, metadata = build_fold_assignments(slides, fold_of), _merge_metadata(runs, digest)
    with stage_output_directory(out) as directory:
        write_description(run := Run(directory, first.config, assignments, metadata))
        for file in _list_copied_files(first):
            copy_file(file, directory / file.relative_to(first.directory))
        for fold in first.finished_folds:
            save_tensors(run.layout.get_weights_file(fold), _average_fold(runs, fold))
        predict_out_of_fold(run, slides)
        dice = score_run(run)["dice"]
    if dice < (lowest := min(source.summary()["dice"] for source in runs)):
        log.warning(
            "warning: the average scores %.4f, and every run at least %.4f. Weights average well "
            "only if the runs share a trained start (train.init_from); otherwise use `ftu blend`",
            *(dice, lowest),
        )
    return Run.open(out)


def _require_same_network(first: Run, other: Run) -> None:
    def describe_network(run: Run) -> dict[str, object]:
        encoder_file = run.layout.encoder_file
        return {
            f"model.{key}": value
            for key, value in run.config.model
            if key not in ("weights", "pretrained")
        } | {
            "organs": run.metadata.classes,
            "plugin": run.metadata.plugin_model and run.metadata.plugin,
            "frozen encoder": encoder_file.exists() and hash_file(encoder_file),
        }

    expected, actual = describe_network(first), describe_network(other)
    if keys := [key for key in expected if expected[key] != actual[key]]:
        raise InputError(
            f"{first.directory} and {other.directory} differ in {', '.join(keys)}; averaging needs "
            "one network, but `ftu blend` takes any"
        )
    if first.config.model.architecture == "texture":
        raise InputError("the texture model has no weights to average")


def _merge_metadata(runs: Sequence[Run], digest: str) -> RunMetadata:
    """Return the first run's metadata, with the training data of all, for the leakage checks."""
    merged = {
        field: sorted({item for run in runs for item in getattr(run.metadata, field)})
        for field in ("extra_slide_digests", "extra_fingerprints", "extra_donors")
    }
    changes = {"weights_digest": digest, "input_digest": digest, "has_sources": True}
    return runs[0].metadata.model_copy(update=merged | changes)


def _list_copied_files(run: Run) -> list[Path]:
    layout = run.layout
    files = [layout.encoder_file, layout.plugin_file, *map(layout.get_labels_file, run.views)]
    files += [*map(layout.get_thumbnail_file, run.slides), *map(layout.get_units_file, run.slides)]
    return list(filter(Path.exists, files))


def _average_fold(runs: Sequence[Run], fold: int) -> dict[str, Tensor]:
    states = [load_tensors(run.layout.get_weights_file(fold)) for run in runs]
    return {
        name: torch.stack([state[name] for state in states]).mean(0)
        if tensor.is_floating_point()
        else tensor
        for name, tensor in states[0].items()
    }
