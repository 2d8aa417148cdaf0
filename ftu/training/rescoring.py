"""Scoring other prediction settings out of fold, without training."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from ftu.data.directory import read_slides
from ftu.data.slides import Slide
from ftu.evaluation.out_of_fold import score_run
from ftu.files import copy_file, hash_value, stage_output_directory
from ftu.inference.members import EnsembleMember
from ftu.inference.options import PredictOptions
from ftu.models.devices import get_default_device
from ftu.progress import create_progress_bar
from ftu.runs.migrations import has_outdated_probabilities
from ftu.runs.requirements import require_cross_validated
from ftu.runs.resume import find_identical_run
from ftu.runs.run import Run
from ftu.runs.storage import compute_run_digest, list_run_files, write_description
from ftu.splits.assignment import build_fold_assignments
from ftu.splits.leakage import require_training_data
from ftu.training.cache import SlideCache
from ftu.training.fold import save_out_of_fold


def rescore_run(source: Run, data: Path, out: Path, options: PredictOptions) -> Run:
    """Copy `source` to `out`, with the settings of `options` and the scores that they give."""
    require_cross_validated(source, "rescoring")
    if "predict.threshold" in options.settings:
        options.resolve_thresholds([source])  # raises if the setting would have no effect
    options.resolve_steps([source])
    slides = require_training_data(source, read_slides(data, "train", source.competition))
    input_digest = hash_value([compute_run_digest(source), options], 16)
    if existing := find_identical_run(out, input_digest):
        return existing
    metadata = source.metadata.model_copy(
        update={"input_digest": input_digest, "has_sources": True}
    )
    assignments = build_fold_assignments(
        slides, {slide_id: slide.fold for slide_id, slide in source.slides.items()}
    )
    with stage_output_directory(out) as directory:
        run = Run(directory, options.apply_settings(source).config, assignments, metadata)
        for file in set(list_run_files(source)) - {
            source.layout.summary_file,
            source.layout.curves_file,
        }:
            copy_file(file, directory / file.relative_to(source.directory))
        write_description(run)
        is_outdated = any(has_outdated_probabilities(source.layout, fold) for fold in source.folds)
        if is_outdated or run.config.predict != source.config.predict:
            predict_out_of_fold(run, slides)
        score_run(run)
    return Run.open(out)


def predict_out_of_fold(run: Run, slides: Sequence[Slide]) -> None:
    cache, folds = (
        SlideCache(run.layout.cache_directory, run.config.model),
        run.finished_folds,
    )
    entries = cache.add_scored_slides(
        run, [slide for slide in slides if run.slides[slide.id].fold in folds]
    )
    for fold in create_progress_bar(folds, "predict folds"):
        held_out = [entry for entry in entries if run.slides[entry.id].fold == fold]
        save_out_of_fold(run, EnsembleMember.load(run, get_default_device(), fold), held_out)
    shutil.rmtree(cache.directory)
