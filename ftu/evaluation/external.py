"""Scoring runs on another labelled data directory."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import pandas as pd

from ftu.competition import Competition
from ftu.data.labels.units import find_unit_file, read_labelled_units
from ftu.data.slides import Slide
from ftu.errors import InputError, format_truncated_list
from ftu.evaluation.scores import build_score_table
from ftu.inference.batch import map_slides
from ftu.inference.options import PredictOptions
from ftu.inference.predictor import Predictor
from ftu.instances.splitting import split_units
from ftu.metrics import ObjectCounts, Overlap
from ftu.models.devices import get_default_device
from ftu.runs.run import Run
from ftu.splits.leakage import select_evaluation_folds


def evaluate_slides(
    runs: Sequence[Run],
    slides: Sequence[Slide],
    options: PredictOptions,
    competition: Competition,
    unit_directory: Path | None = None,
) -> pd.DataFrame:
    """Return each slide's scores and unit counts.

    A slide whose image or donor is in a run's training set is predicted by its holdout fold alone.
    `unit_directory` holds numbered masks or outlines.
    """
    options.resolve_thresholds(runs)  # fails early for invalid options
    settings = options.resolve_unit_settings(runs)
    unit_files = {slide.id: find_unit_file(slide, unit_directory) for slide in slides}
    if unit_directory and (
        missing := [slide_id for slide_id, file in unit_files.items() if not file]
    ):
        raise InputError(
            f"{unit_directory} has no numbered mask or outlines for ids "
            f"{format_truncated_list(missing)}"
        )
    run_folds = [select_evaluation_folds(run, slides) for run in runs]
    load_predictor = cache(partial(Predictor.from_runs, runs, get_default_device(), options))
    predictors = {
        slide.id: load_predictor(tuple(folds.get(slide.id) for folds in run_folds))
        for slide in slides
    }

    def score_slide(by_id: dict[str, Predictor], slide: Slide) -> tuple[Overlap, ObjectCounts]:
        predictor, allow_empty = (
            by_id[slide.id],
            competition.permits_empty(slide.organ, slide.source),
        )
        probabilities, threshold = (
            predictor.predict_slide_probabilities(slide),
            predictor.threshold(slide.organ, slide.source),
        )
        intervals = predictor.postprocess(probabilities, slide, threshold, allow_empty=allow_empty)
        units = split_units(
            predictor.pipeline.apply_steps(probabilities, slide, threshold),
            slide,
            threshold,
            settings,
        )
        counts = ObjectCounts.from_unit_maps(
            read_labelled_units(slide.label, unit_files[slide.id]), units
        )
        return Overlap.from_intervals(slide.intervals, intervals), counts

    results = list(map_slides(score_slide, [predictors], slides))
    scores = build_score_table((slide.id, slide.organ, overlap) for slide, (overlap, _) in results)
    return scores.join(pd.DataFrame([counts for _, (_, counts) in results]))
