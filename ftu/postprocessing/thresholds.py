"""The thresholds to predict with: stored in runs, averaged over an ensemble, or given."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ftu.errors import InputError, format_suggestion
from ftu.files import read_json, wrap_read_errors
from ftu.names import parse_organ, parse_source
from ftu.postprocessing.tuning import Thresholds, ThresholdTuner, tune_thresholds
from ftu.runs.requirements import require_finished_fold
from ftu.runs.run import Run

GivenThresholds = float | Mapping[str, float] | Iterable[str]
"""One value for all; or by `ORGAN`, `SOURCE` or `SOURCE.ORGAN`, in a dict or as `KEY=0.3`."""


def select_threshold(thresholds: Thresholds, organ: str, source: str | None) -> float:
    """Return the threshold of `source`, or the base source's if `thresholds` lacks it."""
    return thresholds[resolve_threshold_source(thresholds, source)][organ]


def resolve_threshold_source(thresholds: Thresholds, source: str | None) -> str:
    return source if source and source in thresholds else next(iter(thresholds))


def list_threshold_organs(thresholds: Thresholds) -> list[str]:
    return list(next(iter(thresholds.values())))


def is_tuned(run: Run) -> bool:
    return len(run.finished_folds) > 1 if run.has_score else run.metadata.tuned


def read_thresholds(run: Run, fold: int | None = None) -> Thresholds:
    """Return the run's thresholds; with `fold`, those that were tuned without that fold."""
    require_finished_fold(run)
    organs, layout = run.organs, run.layout
    if not is_tuned(run):
        return tune_thresholds({}, organs, run.config.predict.threshold, run.competition)
    if run.needs_scoring:
        stored = ThresholdTuner(run).tune_without_fold(fold)
    elif not layout.thresholds_file.exists():
        raise InputError(
            f"{run.directory} was interrupted before it finished; run its command again"
        )
    elif fold is None:
        stored = read_json(layout.thresholds_file, Thresholds)
    else:
        with wrap_read_errors(layout.summary_file):
            stored = run.summary()["fold_thresholds"][str(fold)]
    return {
        source: {organ: threshold for organ, threshold in stored[source].items() if organ in organs}
        for source in run.competition.sources
    }


def average_thresholds(runs: Sequence[Run], folds: Sequence[int | None]) -> Thresholds:
    """Return each threshold's mean over the runs that tuned it, or over all runs if none did."""
    if len({run.competition.base_source for run in runs}) > 1:
        raise InputError("the runs were trained for competitions with different base sources")
    tables = [
        (is_tuned(run), read_thresholds(run, fold)) for run, fold in zip(runs, folds, strict=True)
    ]

    def average_threshold(organ: str, source: str) -> float:
        values = [
            (tuned, select_threshold(table, organ, source))
            for tuned, table in tables
            if organ in list_threshold_organs(table)
        ]
        return round(
            fmean([value for tuned, value in values if tuned] or [value for _, value in values]), 9
        )

    organs = sorted({organ for _, table in tables for organ in list_threshold_organs(table)})
    sources = dict.fromkeys(source for _, table in tables for source in table)
    return {
        source: {organ: average_threshold(organ, source) for organ in organs} for source in sources
    }


def parse_thresholds(overrides: GivenThresholds) -> dict[str, float]:
    """Return the thresholds by `SOURCE.ORGAN`, where an empty part means all."""
    pairs: Iterable[tuple[str, Any]]
    if isinstance(overrides, Mapping):
        pairs = overrides.items()
    elif isinstance(overrides, str) or not np.iterable(overrides):
        pairs = [str(overrides).rpartition("=")[::2]]
    else:
        pairs = [str(text).rpartition("=")[::2] for text in overrides]
    parsed = {}
    for key, value in pairs:
        source, _, organ = str(key).strip().rpartition(".")
        try:
            threshold = float(value)
        except (TypeError, ValueError):
            threshold = math.nan
        if not 0 < threshold < 1:
            raise InputError(
                "a threshold must lie between 0 and 1, as in 0.3, lung=0.1 or hubmap.lung=0.1; "
                f"got {f'{key}={value}' if key else value}"
            )
        parsed[f"{parse_source(source) or ''}.{organ and parse_organ(organ)}"] = threshold
    return parsed


def override_thresholds(thresholds: Thresholds, overrides: Mapping[str, float]) -> Thresholds:
    """Replace each threshold by the most specific entry of `given`, from `parse_thresholds`."""
    overrides = {
        f"{key[1:]}." if key[1:] in thresholds and key[0] == "." else key: value
        for key, value in overrides.items()
    }
    organs = list_threshold_organs(thresholds)
    for source, _, organ in (key.partition(".") for key in overrides):
        if source not in ("", *thresholds):
            raise InputError(
                f"a threshold is given for the unknown source {source!r}; "
                f"{format_suggestion(source, thresholds)}"
            )
        if organ not in ("", *organs):
            raise InputError(f"a threshold is given for {organ}, which no run was trained on")

    def resolve_threshold(source: str, organ: str) -> float:
        keys = (f"{source}.{organ}", f".{organ}", f"{source}.", ".")
        return next((overrides[key] for key in keys if key in overrides), thresholds[source][organ])

    return {
        source: {organ: resolve_threshold(source, organ) for organ in organs}
        for source in thresholds
    }
