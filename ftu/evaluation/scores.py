"""The competition's score: the mean over images of Dice."""

import logging
import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from ftu import rle
from ftu.competition import DEFAULT_COMPETITION, Competition
from ftu.data.csv_files import normalize_ids
from ftu.errors import ErrorCollector, InputError, format_truncated_list
from ftu.metrics import ObjectCounts, Overlap

log = logging.getLogger(__name__)

_RESAMPLE_COUNT, _RESAMPLE_BATCH_SIZE = 2000, 100
_MAX_SUSPECT_DICE, _MAX_SUSPECT_COUNT, _MIN_TRANSPOSITION_GAIN = 0.6, 12, 0.15


def build_score_table(overlaps: Iterable[tuple[str, str | None, Overlap]]) -> pd.DataFrame:
    """Return a table of id, organ, dice and iou, from each image's id, organ and overlap."""
    rows = [(slide_id, organ, overlap.dice, overlap.iou) for slide_id, organ, overlap in overlaps]
    return pd.DataFrame(rows, columns=["id", "organ", "dice", "iou"])


def score_masks(
    truth: pd.DataFrame, predicted: pd.DataFrame, names: Sequence[object], *, partial: bool = False
) -> pd.DataFrame:
    """Score two tables from `read_table`. With `partial`, skip images without a prediction."""
    (truth_name, name), errors = names, ErrorCollector()
    # A submission is not escaped, so a column of ids such as `1.0` is read from it as `1`.
    if predicted["id"].isin(normalized := normalize_ids(truth["id"])).all():
        predicted = predicted.assign(
            id=predicted["id"].map(dict(zip(normalized, truth["id"], strict=True)))
        )
    pairs = truth.merge(predicted[["id", "intervals"]], on="id", suffixes=("", "_predicted"))
    for slide_id, intervals, shape in pairs[["id", "intervals_predicted", "shape"]].to_numpy():
        with errors.collect(f"{name} (id {slide_id})"):
            rle.check_inside(intervals, shape)
    if len(missing := truth["id"][~truth["id"].isin(pairs["id"])]) and not partial:
        errors.append(
            f"{name} lacks ids {format_truncated_list(missing)}; --partial scores the rest"
        )
    errors.raise_if_any()
    if pairs.empty:
        raise InputError(f"{truth_name} and {name} have no id in common")
    if len(unknown := predicted["id"][~predicted["id"].isin(pairs["id"])]):
        log.warning(
            "not scored, as %s lacks them: ids %s", truth_name, format_truncated_list(unknown)
        )
    overlaps = map(Overlap.from_intervals, pairs["intervals"], pairs["intervals_predicted"])
    scores = build_score_table(zip(pairs["id"], pairs["organ"], overlaps, strict=True))
    _warn_if_transposed(pairs.assign(dice=scores["dice"]))
    return scores


def summarise_scores(
    scores: pd.DataFrame, competition: Competition = DEFAULT_COMPETITION
) -> dict[str, Any]:
    """Return mean Dice and IoU, overall and by organ: the content of `ftu score --json`."""
    organs = {organ: _compute_means(group) for organ, group in scores.groupby("organ")}
    summary = _compute_means(scores) | {
        "dice_interval": compute_bootstrap_interval(scores["dice"].tolist()),
        "organs": organs,
    }
    if (counts := competition.private_counts) and organs.keys() == counts.keys():
        dice = [organs[organ]["dice"] for organ in counts]
        summary["hidden_mix_dice"] = fmean(dice, counts.values())
    return summary


def average_pixel_rates(scores: pd.DataFrame) -> dict[str, float | None]:
    """Return mean precision and recall, and the median area ratio, which resists outliers."""
    averages = scores.agg({"precision": "mean", "recall": "mean", "area_ratio": "median"})
    return {str(name): None if math.isnan(value) else value for name, value in averages.items()}


def compute_bootstrap_interval(values: Sequence[float]) -> list[float]:
    """Return the 95% percentile bootstrap interval of the mean."""
    # Not `scipy.stats.bootstrap`: importing that package takes longer than all of `ftu score`.
    rng, sorted_values = np.random.default_rng(0), np.sort(values)
    means = [
        rng.choice(sorted_values, (_RESAMPLE_BATCH_SIZE, len(values))).mean(axis=1)
        for _ in range(_RESAMPLE_COUNT // _RESAMPLE_BATCH_SIZE)
    ]
    return np.percentile(means, [2.5, 97.5]).tolist()


def _compute_means(scores: pd.DataFrame) -> dict[str, Any]:
    means: dict[str, Any] = {metric: fmean(scores[metric]) for metric in ("dice", "iou")} | {
        "images": len(scores)
    }
    if "true_positives" in scores:
        counts = ObjectCounts.accumulate(scores[list(ObjectCounts._fields)].to_numpy())
        means |= {"labelled_units": counts.labelled, "predicted_units": counts.predicted}
        means |= {"object_f1": counts.f1, "count_error": counts.count_error}
    return means


def _warn_if_transposed(pairs: pd.DataFrame) -> None:
    """Warn if low scores rise after transposing. An RLE in the wrong order is still valid."""
    drawable = (
        pairs["shape"].map(lambda shape: bool(shape) and shape[0] * shape[1] <= 2**26).astype(bool)
    )
    worst_pairs = pairs[drawable & (pairs["dice"] < _MAX_SUSPECT_DICE)].head(_MAX_SUSPECT_COUNT)
    gains = []
    for row in worst_pairs.to_dict("records"):
        masks, shape = (row["intervals"], row["intervals_predicted"]), row["shape"]
        transposed = rle.find_intervals(rle.draw(masks[0], shape).T)
        gains.append(Overlap.from_intervals(transposed, masks[1]).dice - row["dice"])
    if gains and fmean(gains) > _MIN_TRANSPOSITION_GAIN:
        log.warning(
            "warning: ids %s would score %.2f higher transposed, so one of the two tables was "
            "encoded along the rows and the other along the columns",
            *(format_truncated_list(worst_pairs["id"], max_count=3), fmean(gains)),
        )
