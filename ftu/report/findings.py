"""The figures in a scored run's report, computed from its directory alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ftu import rle
from ftu.competition import View
from ftu.data.slides import Label
from ftu.evaluation.audit import audit_masks, select_most_doubtful
from ftu.evaluation.comparing import ALL_ORGANS
from ftu.evaluation.error_analysis import decompose_dice_loss
from ftu.evaluation.out_of_fold import load_stored_curves
from ftu.evaluation.scores import average_pixel_rates, compute_bootstrap_interval
from ftu.evaluation.threshold_table import ThresholdRow, list_threshold_rows
from ftu.instances.out_of_fold import RunUnits
from ftu.metrics import ObjectCounts
from ftu.parallel import map_collecting_errors
from ftu.postprocessing.curves import convert_counts_to_dice, count_levels
from ftu.postprocessing.thresholds import (
    is_tuned,
    read_thresholds,
)
from ftu.postprocessing.tuning import (
    Curve,
    build_curve,
    permits_empty_mask,
)
from ftu.runs.results import SCORE_COLUMNS
from ftu.runs.run import Run

_MAX_DOUBTFUL_SLIDES = 36


class Estimate(NamedTuple):
    """A mean over images, and its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        return cls(fmean(values), *compute_bootstrap_interval(values))


class PixelCurves(NamedTuple):
    """Rates over all of an organ's pixels, from the highest threshold to the lowest."""

    false_positives: NDArray[np.float64]
    recall: NDArray[np.float64]
    precision: NDArray[np.float64]

    @classmethod
    def from_counts(cls, level_counts: NDArray[np.int64]) -> Self:
        """Compute the curves from the summed results of `count_levels`."""
        predicted, true_positive_counts = level_counts[:, level_counts[0] > 0][:, ::-1]
        false_positive_counts, precision = (
            predicted - true_positive_counts,
            true_positive_counts / predicted,
        )
        false_positives, recall = (
            np.append(0, counts / max(counts[-1], 1))
            for counts in (false_positive_counts, true_positive_counts)
        )
        return cls(false_positives, recall, np.append(precision[0], precision))

    @property
    def roc_area(self) -> float:
        return float(np.trapezoid(self.recall, self.false_positives))

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall) @ self.precision[1:])


@dataclass(frozen=True)
class ReportData:
    run: Run
    scores: pd.DataFrame
    labels: dict[View, dict[str, Label]]
    masks: dict[View, dict[str, rle.Intervals]]
    curves: dict[View, list[Curve]]
    pixels: dict[str, PixelCurves]
    units: RunUnits
    audit: pd.DataFrame

    @classmethod
    def from_run(cls, run: Run) -> Self:
        stored_curves, organ_counts = load_stored_curves(run), dict[str, Any]()

        def compute_curve(view: View, label: Label) -> tuple[Curve, NDArray[np.int64]]:
            values, label = (
                run.results.load_probabilities(label.id, view),
                label.reduce_whole_slide(),
            )
            counts = np.array(count_levels(values, label.draw_mask()))
            dice = stored_curves.get(f"{view}/{label.id}")
            if dice is None:
                dice = convert_counts_to_dice(
                    counts, values, label, allow_empty=permits_empty_mask(run, label.id, view)
                )
            return build_curve(run, label.id, view, dice), counts

        labels, masks, curves = {}, {}, {}
        for view in run.views:
            masks[view] = run.results.read_masks(view_labels := run.results.read_labels(view), view)
            labels[view] = {slide_id: view_labels[slide_id] for slide_id in masks[view]}
            results = map_collecting_errors(
                partial(compute_curve, view), list(labels[view].values()), "report"
            )
            curves[view] = [curve for curve, _ in results]
            for curve, counts in results if view == "plain" else ():
                organ_counts[curve.organ] = organ_counts.get(curve.organ, 0) + counts
        pixels = {
            organ: PixelCurves.from_counts(organ_counts[organ]) for organ in sorted(organ_counts)
        }
        scores, units = run.scores(), RunUnits.from_run(run)
        audit = audit_masks(run, labels["plain"], masks["plain"])
        return cls(run, scores, labels, masks, curves, pixels, units, audit)

    @property
    def organs(self) -> dict[str, pd.DataFrame]:
        return {str(organ): scores for organ, scores in self.scores.groupby("organ")}

    @property
    def groups(self) -> dict[str, pd.DataFrame]:
        return self.organs | {ALL_ORGANS: self.scores}

    def get_view_title(self, view: View) -> str:
        return "Plain" if view == "plain" else f"Simulated {self.run.competition.private_title}"

    def compute_estimates(self, group: str) -> list[Estimate]:
        """Return Dice and IoU for each view in turn."""
        columns = [column for view in self.run.views for column in SCORE_COLUMNS[view]]
        return [Estimate.from_values(self.groups[group][column].tolist()) for column in columns]

    def count_units(self, group: str) -> ObjectCounts:
        return ObjectCounts.accumulate(
            self.units.slides[slide_id].counts for slide_id in self.groups[group]["id"]
        )

    def list_threshold_rows(self) -> list[ThresholdRow]:
        thresholds = read_thresholds(self.run)
        return list_threshold_rows(self.run, thresholds, self.curves, is_tuned=is_tuned(self.run))

    def summarise_errors(self) -> pd.DataFrame:
        """Return each group's precision, recall, area ratio, and lost Dice by cause."""
        labels, masks = self.labels["plain"], self.masks["plain"]
        losses = pd.DataFrame(
            map_collecting_errors(
                lambda label: decompose_dice_loss(label, masks[label.id]),
                list(labels.values()),
                "errors",
            ),
            list(labels),
        )
        suspect_ids = self.audit["id"][self.audit["suspect"]]
        rows = [
            {"group": group}
            | average_pixel_rates(scores)
            | losses.loc[scores["id"]].mean().to_dict()
            | {"on_suspects": ((1 - scores["dice"]) * scores["id"].isin(suspect_ids)).mean()}
            for group, scores in self.groups.items()
        ]
        return pd.DataFrame(rows)

    @property
    def doubtful_slides(self) -> pd.DataFrame:
        return select_most_doubtful(self.audit).head(_MAX_DOUBTFUL_SLIDES)
