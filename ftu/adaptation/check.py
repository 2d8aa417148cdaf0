"""Measuring the gain from adaptation, without labels for the target.

Each fold is adapted to the simulated view of its held-out slides, whose labels only score it.
"""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from ftu.adaptation.adapt import adapt_runs
from ftu.adaptation.teachers import Teachers
from ftu.config import Config, Overrides, parse_overrides
from ftu.data.csv_files import write_csv, write_table
from ftu.data.images.files import write_image
from ftu.data.resampling import compute_resampled_shape, read_at_resolution, resize_array
from ftu.data.slides import Label, Slide
from ftu.errors import InputError
from ftu.evaluation.simulation import simulate_image
from ftu.inference.predictor import Predictor
from ftu.metrics import Overlap
from ftu.models.devices import get_default_device
from ftu.runs.run import Run
from ftu.splits.leakage import require_same_folds, require_training_data
from ftu.splits.selection import FoldSlides, select_fold_slides
from ftu.training.plans import TrainingInputs
from ftu.training.workers import plan_workers, run_in_workers


def require_checkable(runs: Sequence[Run], slides: Sequence[Slide]) -> None:
    require_same_folds(runs, "--check")
    if "simulated" not in runs[0].views:
        raise InputError(
            "--check scores the simulated view, so it needs the competition's organs and its "
            "private source"
        )
    require_training_data(runs[0], slides)


def check_adaptation(
    adapted: Run, runs: Sequence[Run], inputs: TrainingInputs, overrides: Overrides
) -> None:
    """Write `check.csv` into `adapted`: each held-out slide's Dice before and after adaptation."""
    if adapted.layout.check_file.exists():
        return
    directory, folds = adapted.directory / ".check", runs[0].finished_folds
    settings = parse_overrides(overrides) | {"adapt.students": 1}
    fold_of = {slide_id: slide.fold for slide_id, slide in runs[0].slides.items()}
    config = Config(folds=runs[0].config.folds)
    selections = select_fold_slides(
        inputs.slides, fold_of, folds, config, inputs.extra_data, inputs.competition
    )
    jobs = {
        f"the check of fold {fold}": partial(
            _check_fold, Teachers(runs, fold), selection, settings, adapted, directory / str(fold)
        )
        for fold, selection in zip(folds, selections, strict=True)
        if not (directory / f"{fold}.csv").exists()
    }
    run_in_workers(jobs.items(), plan_workers(len(folds), adapted.config.train.cpu_processes))
    tables = [
        pd.read_csv(directory / f"{fold}.csv", dtype={"id": str}, keep_default_na=False)
        for fold in folds
    ]
    write_table(adapted.layout.check_file, pd.concat(tables))
    shutil.rmtree(directory)


def _check_fold(
    teachers: Teachers, selection: FoldSlides, overrides: Overrides, adapted: Run, directory: Path
) -> None:
    run, device = teachers.runs[0], get_default_device()
    labels, source = run.results.read_labels("simulated"), run.competition.private_source
    min_pixel_size = min(
        other.config.model.finest_pixel_size for other in (adapted, *teachers.runs)
    )
    targets = [
        _write_simulated_slide(
            replace(slide, source=source),
            labels[slide.id],
            min_pixel_size,
            directory / f"{slide.id}.png",
        )
        for slide in selection.held_out
        if slide.organ in run.organs
    ]
    labelled = FoldSlides(
        [slide for slide in selection.official if slide.id in run.slides], selection.extra
    )
    student = adapt_runs(teachers, labelled, {"simulated": targets}, directory / "run", overrides)
    predictors = teachers.load_predictor(device), Predictor.from_runs([student], device)

    def score_slide(predictor: Predictor, slide: Slide) -> float:
        label, threshold = labels[slide.id], predictor.threshold(slide.organ, source)
        allow_empty = run.competition.permits_empty(slide.organ, source)
        mask = predictor.postprocess(
            predictor.predict_slide_probabilities(slide), label, threshold, allow_empty=allow_empty
        )
        return Overlap.from_intervals(label.intervals, mask).dice

    rows = [
        (
            slide.id,
            slide.organ,
            teachers.fold,
            *(score_slide(predictor, slide) for predictor in predictors),
        )
        for slide in targets
    ]
    write_csv(
        directory.with_suffix(".csv"),
        ("id", "organ", "fold", "before", "after"),
        rows,
        escape=False,
    )


def _write_simulated_slide(slide: Slide, label: Label, min_pixel_size: float, path: Path) -> Slide:
    """Write the simulated view, no finer than `min_pixel_size`, as an unlabelled slide."""
    image = read_at_resolution(slide.path, slide.pixel_size, min_pixel_size).image
    pixel_size = max(label.pixel_size, min_pixel_size)
    shape = compute_resampled_shape(label.shape, label.pixel_size, pixel_size)
    write_image(path, resize_array(simulate_image(image, slide.label, label.pixel_size), shape))
    return replace(slide, shape=shape, pixel_size=pixel_size, path=path, labels=None)
