"""A slide's Dice at every candidate threshold."""

from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ftu import rle
from ftu.data.resampling import resize_array
from ftu.data.slides import Label
from ftu.metrics import Overlap
from ftu.postprocessing.masks import to_intervals
from ftu.postprocessing.pipeline import Pipeline
from ftu.rle import Mask

CANDIDATE_THRESHOLDS = tuple(step / 50 for step in range(1, 50))
_TOP_LEVEL = 250  # so that each candidate lies on a level
_LEVELS = [round(threshold * _TOP_LEVEL) for threshold in CANDIDATE_THRESHOLDS]


def compute_dice_curve(
    probabilities: NDArray[Any], label: Label, pipeline: Pipeline, *, allow_empty: bool
) -> NDArray[np.float64]:
    """Return the Dice of the pipeline's mask at each candidate threshold."""
    label = label.reduce_whole_slide()
    if not pipeline.has_steps(label.organ):  # one histogram then gives every threshold
        counts = count_levels(probabilities, label.draw_mask())
        return convert_counts_to_dice(counts, probabilities, label, allow_empty=allow_empty)
    masks = (
        pipeline.compute_intervals(probabilities, label, threshold, allow_empty=allow_empty)
        for threshold in CANDIDATE_THRESHOLDS
    )
    return np.array([Overlap.from_intervals(label.intervals, mask).dice for mask in masks])


def convert_counts_to_dice(
    counts: Iterable[NDArray[np.int64]],
    probabilities: NDArray[Any],
    label: Label,
    *,
    allow_empty: bool,
) -> NDArray[np.float64]:
    """Return the Dice at each candidate threshold, from the result of `count_levels`."""
    predicted, intersection = (cumulative[_LEVELS] for cumulative in counts)
    dice = 2 * intersection / np.maximum(predicted + rle.area(label.intervals), 1)
    if not predicted.all():
        mask = to_intervals(probabilities, label.shape, 1, allow_empty=allow_empty)
        dice[predicted == 0] = Overlap.from_intervals(label.intervals, mask).dice
    return dice


def count_levels(
    probabilities: NDArray[Any], truth: Mask
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Count the image's pixels at or above each of 251 levels: all, and those in `truth`."""
    levels = (probabilities.astype(np.float32) * _TOP_LEVEL).astype(np.uint8)
    # Transpose before upsampling, to match the Fortran order of a decoded mask.
    levels = resize_array(np.ascontiguousarray(levels.T), truth.shape[::-1])
    return _count_cumulative_levels(levels), _count_cumulative_levels(levels[truth.T])


def _count_cumulative_levels(levels: NDArray[np.uint8]) -> NDArray[np.int64]:
    flat, counts = levels.ravel(), np.zeros(256, np.int64)
    # OpenCV counts far faster than numpy, but in float32, which is exact only up to 2**24.
    for start in range(0, len(flat), 2**24):
        chunk = flat[None, start : start + 2**24]
        counts += cv2.calcHist([chunk], [0], None, [256], [0, 256]).ravel().astype(np.int64)
    return counts[::-1].cumsum()[::-1][: _TOP_LEVEL + 1]
