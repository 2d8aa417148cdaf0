"""Dividing a slide's lost Dice among boundary errors, missed area and false area."""

from typing import NamedTuple

import cv2
import numpy as np

from ftu import rle
from ftu.data.resampling import compute_resampled_shape, resample_mask_fraction
from ftu.data.slides import Label
from ftu.metrics import Overlap

BOUNDARY_WIDTH = 16  # microns
_GRID_PIXEL_SIZE, _MAX_GRID_SIDE = 2, 6000  # microns, pixels


class DiceLoss(NamedTuple):
    """The parts of 1 - Dice."""

    boundary: float
    """Wrong pixels within `BOUNDARY_WIDTH` of a true positive."""
    missed: float
    """The other false negatives."""
    false: float
    """The other false positives."""


def decompose_dice_loss(label: Label, prediction: rle.Intervals) -> DiceLoss:
    overlap = Overlap.from_intervals(label.intervals, prediction)
    if overlap.dice == 1:
        return DiceLoss(0, 0, 0)
    width = max(label.shape) * label.pixel_size
    pixel_size = max(label.pixel_size, _GRID_PIXEL_SIZE, width / _MAX_GRID_SIDE)
    shape = compute_resampled_shape(label.shape, label.pixel_size, pixel_size)
    truth, predicted = (
        resample_mask_fraction(intervals, label.shape, shape) > 127
        for intervals in (label.intervals, prediction)
    )
    distances = cv2.distanceTransform(np.uint8(1) - (truth & predicted), cv2.DIST_L2, 5)
    is_distant = distances > BOUNDARY_WIDTH / pixel_size

    def compute_distant_loss(errors: rle.Mask, area: int) -> float:
        # The grid gives only the share, so that the parts add up to the exact loss.
        share = float(is_distant[errors].mean()) if errors.any() else float(not overlap.shared)
        return share * (area - overlap.shared) / overlap.total

    missed = compute_distant_loss(truth & ~predicted, overlap.labelled)
    false = compute_distant_loss(predicted & ~truth, overlap.predicted)
    return DiceLoss(max(1 - overlap.dice - missed - false, 0), missed, false)
