"""A run's learning curves, averaged over its folds."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from ftu.evaluation.comparing import ALL_ORGANS
from ftu.files import read_json
from ftu.runs.metadata import History
from ftu.runs.run import Run

_MAX_POINT_COUNT = 60


class LearningCurves(NamedTuple):
    """Learning curves, each indexed by step."""

    loss: "pd.Series[float]"
    rate: "pd.Series[float]"
    dice: pd.DataFrame
    """On the held-out slides: a column for each organ, and one for all."""


def compute_learning_curves(run: Run) -> LearningCurves | None:
    files = {fold: run.layout.get_history_file(fold) for fold in run.finished_folds}
    histories = {fold: read_json(file, History) for fold, file in files.items() if file.exists()}
    if not histories:
        return None
    loss = (
        pd.DataFrame([history.loss for history in histories.values()])
        .mean()
        .rename(lambda index: index + 1)
    )
    bins = np.array_split(loss.index.to_numpy(), min(_MAX_POINT_COUNT, len(loss)))
    steps = [int(steps_in_bin.mean()) for steps_in_bin in bins]
    rate = pd.Series([run.config.train.compute_learning_rate(step - 1) for step in steps], steps)
    return LearningCurves(
        pd.Series([loss[steps_in_bin].mean() for steps_in_bin in bins], steps),
        rate,
        _average_validation_dice(run, histories),
    )


def _average_validation_dice(run: Run, histories: dict[int, History]) -> pd.DataFrame:
    """Average over slides, interpolating since folds may validate at different steps."""
    steps = min((sorted(history.dice) for history in histories.values()), key=len)
    counts = Counter((slide.fold, slide.organ) for slide in run.slides.values())
    totals: dict[str, np.ndarray] = {}
    slides = Counter[str]()
    for fold, history in histories.items():
        for organ, curve in pd.DataFrame(history.dice).T.sort_index().items():
            values = np.interp(steps, curve.index, curve) * counts[fold, str(organ)]
            for group in (str(organ), ALL_ORGANS):
                totals[group] = totals.get(group, 0) + values
                slides[group] += counts[fold, str(organ)]
    return pd.DataFrame({group: totals[group] / slides[group] for group in sorted(totals)}, steps)
