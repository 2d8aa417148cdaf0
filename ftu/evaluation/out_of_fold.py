"""Scoring a run's finished folds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import safetensors.numpy
from numpy.typing import NDArray

from ftu.competition import View
from ftu.data.csv_files import write_csv, write_table
from ftu.evaluation.scores import average_pixel_rates, build_score_table, summarise_scores
from ftu.evaluation.threshold_table import list_threshold_rows
from ftu.files import wrap_read_errors, write_bytes, write_json
from ftu.metrics import Overlap
from ftu.postprocessing.thresholds import select_threshold
from ftu.postprocessing.tuning import (
    ProbabilityLoader,
    Thresholds,
    ThresholdTuner,
    get_view_source,
    permits_empty_mask,
)
from ftu.runs.requirements import require_finished_fold
from ftu.runs.run import Run, RunLike
from ftu.runs.storage import lock_run


def score_run(
    run: Run, loaders: Mapping[int | None, ProbabilityLoader] | None = None
) -> dict[str, Any]:
    """Write the thresholds, the out-of-fold masks and the scores, and return their summary.

    `loaders` is as for `ThresholdTuner`.
    """
    folds, layout, tuner = run.finished_folds, run.layout, ThresholdTuner(run, loaders)
    thresholds = {fold: tuner.tune_without_fold(fold) for fold in (*folds, None)}
    summaries = {
        view: summarise_scores(_score_view(run, view, tuner, thresholds), run.competition)
        for view in run.views
    }
    summary = summaries["plain"]
    if "simulated" in summaries:
        summary[str(run.competition.private_source)] = summaries["simulated"]
    summary |= {
        "folds": folds,
        "thresholds": thresholds[None],
        "fold_thresholds": {str(fold): thresholds[fold] for fold in folds},
    }
    if len(folds) > 1:
        curves = {
            view: list(tuner.compute_curves(tuner.loaders[None], view).values())
            for view in run.views
        }
        rows = list_threshold_rows(run, thresholds[None], curves, is_tuned=True)
        summary["costly_bounds"] = [row.describe_cost() for row in rows if row.is_costly]
    if not layout.summary_file.exists() or run.summary()["folds"] != folds:
        layout.verifier_file.unlink(missing_ok=True)  # it was fitted to other predictions
    if run.config.postprocess.steps:
        _save_curves(run, tuner)
    write_json(layout.thresholds_file, thresholds[None])
    write_table(layout.scores_file, scores := run.scores())
    summary["pixel_rates"] = {
        organ: average_pixel_rates(group) for organ, group in scores.groupby("organ")
    }
    write_json(layout.summary_file, summary)  # last, since it records which folds are scored
    return summary


def open_scored_run(directory: RunLike) -> Run:
    """Open a run, scoring it first if training was interrupted before that."""
    run = Run.open(directory)
    require_finished_fold(run)
    if run.needs_scoring:
        with lock_run(run):
            score_run(run)
    return run


def load_stored_curves(run: Run) -> dict[str, NDArray[np.float64]]:
    """Return the Dice curves by `VIEW/ID`, if the run has post-processing steps."""
    if not run.config.postprocess.steps:
        return {}
    with wrap_read_errors(run.layout.curves_file):
        return safetensors.numpy.load_file(run.layout.curves_file)


def _save_curves(run: Run, tuner: ThresholdTuner) -> None:
    """Store the curves for the report, which must not execute a plugin's steps."""
    curves = {
        f"{view}/{slide_id}": curve.dice
        for view in run.views
        for slide_id, curve in tuner.compute_curves(tuner.loaders[None], view).items()
    }
    write_bytes(run.layout.curves_file, safetensors.numpy.save(curves))


def _score_view(
    run: Run, view: View, tuner: ThresholdTuner, thresholds: Mapping[int | None, Thresholds]
) -> pd.DataFrame:
    masks, overlaps = {}, []
    for slide_id, label in tuner.labels[view].items():
        if (fold := run.slides[slide_id].fold) not in thresholds:
            continue  # another process has just finished this fold
        threshold = select_threshold(
            thresholds[fold], label.organ, get_view_source(run, slide_id, view)
        )
        probabilities, allow_empty = (
            tuner.loaders[fold](slide_id, view),
            permits_empty_mask(run, slide_id, view),
        )
        intervals = tuner.pipeline.compute_intervals(
            probabilities, label, threshold, allow_empty=allow_empty
        )
        overlaps.append((slide_id, label.organ, Overlap.from_intervals(label.intervals, intervals)))
        masks[slide_id] = run.competition.encode_rle(intervals, label.shape)
    write_csv(run.layout.get_oof_file(view), run.competition.submission_columns, masks.items())
    return build_score_table(overlaps)
