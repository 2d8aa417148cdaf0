"""A run's stored labels, out-of-fold predictions and scores."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ftu import rle
from ftu.competition import Competition, View
from ftu.data.slides import Label, read_labels
from ftu.data.tables import index_by_id, read_table
from ftu.errors import InputError
from ftu.files import save_array, wrap_read_errors
from ftu.metrics import Overlap
from ftu.runs.layout import RunLayout
from ftu.runs.metadata import FoldAssignment
from ftu.runs.migrations import has_outdated_probabilities

SCORE_COLUMNS: dict[View, tuple[str, str]] = {
    "plain": ("dice", "iou"),
    "simulated": ("simulated_dice", "simulated_iou"),
}


@dataclass(frozen=True)
class RunResults:
    layout: RunLayout
    slides: Mapping[str, FoldAssignment]
    competition: Competition

    def read_labels(self, view: View = "plain") -> dict[str, Label]:
        """Return the ground truth of the slides whose fold is finished, by id."""
        with wrap_read_errors(path := self.layout.get_labels_file(view)):
            labels = {label.id: label for label in read_labels(path)}
            folds = {self.slides[slide_id].fold for slide_id in labels}
        finished = set(filter(self._is_finished, folds))
        return {
            slide_id: label
            for slide_id, label in labels.items()
            if self.slides[slide_id].fold in finished
        }

    def read_masks(
        self, labels: Mapping[str, Label], view: View = "plain"
    ) -> dict[str, rle.Intervals]:
        """Return the out-of-fold masks as column-major intervals. `labels` gives their shapes."""
        table = read_table(self.layout.get_oof_file(view), ("rle",), competition=self.competition)
        return {
            slide_id: self.competition.convert_to_column_major(intervals, labels[slide_id].shape)
            for slide_id, intervals in index_by_id(table, "intervals").items()
        }

    def compute_scores(self, views: Iterable[View]) -> pd.DataFrame:
        """Return each scored slide's id, organ and fold, and its metrics."""
        overlaps = {view: self._compute_overlaps(view) for view in views}
        sources: dict[str, tuple[View, str]] = {
            column: (view, metric)
            for view in overlaps
            for column, metric in zip(SCORE_COLUMNS[view], ("dice", "iou"), strict=True)
        }
        for metric in ("precision", "recall", "area_ratio"):
            sources[metric] = "plain", metric
        columns = {
            column: {
                slide_id: getattr(overlap, metric) for slide_id, overlap in overlaps[view].items()
            }
            for column, (view, metric) in sources.items()
        }
        table = pd.DataFrame(self.slides.values(), list(self.slides))[["organ", "fold"]]
        return table.join(pd.DataFrame(columns), how="inner").reset_index(names="id")

    def save_probabilities(self, slide_id: str, view: View, values: NDArray[np.float16]) -> None:
        save_array(
            self.layout.get_probabilities_file(self.slides[slide_id].fold, slide_id, view), values
        )

    def load_probabilities(self, slide_id: str, view: View = "plain") -> NDArray[np.float16]:
        """Return a slide's out-of-fold probabilities, at the model's pixel size."""
        if has_outdated_probabilities(self.layout, fold := self.slides[slide_id].fold):
            raise InputError(
                f"{self.layout.directory} is partly rescored; copy it with `ftu rescore`"
            )
        with wrap_read_errors(path := self.layout.get_probabilities_file(fold, slide_id, view)):
            return np.load(path, allow_pickle=False)

    def _compute_overlaps(self, view: View) -> dict[str, Overlap]:
        labels = self.read_labels(view)
        return {
            slide_id: Overlap.from_intervals(labels[slide_id].intervals, mask)
            for slide_id, mask in self.read_masks(labels, view).items()
        }

    def _is_finished(self, fold: int) -> bool:
        first_part = RunLayout(
            self.layout.get_part_directory(0)
        )  # a blend's weights are in its parts
        return any(layout.get_weights_file(fold).exists() for layout in (self.layout, first_part))
