"""Dice and IoU of one image, without smoothing, as the competition counts them; and object F1."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ftu import rle
from ftu.errors import InputError


class Overlap(NamedTuple):
    """Pixel counts of a label, a prediction and their intersection. Two empty masks score 1."""

    shared: int
    labelled: int
    predicted: int

    @classmethod
    def from_masks(cls, truth: ArrayLike, prediction: ArrayLike) -> Self:
        """Count the pixels of two masks of equal shape."""
        first, second = rle.convert_to_mask(truth), rle.convert_to_mask(prediction)
        if first.shape != second.shape:
            raise InputError(f"the masks differ in shape: {first.shape} and {second.shape}")
        return cls(*(int(np.count_nonzero(mask)) for mask in (first & second, first, second)))

    @classmethod
    def from_intervals(cls, truth: rle.Intervals, prediction: rle.Intervals) -> Self:
        """Count the pixels of two interval arrays."""
        shared = rle.compute_intersection_area(truth, prediction)
        return cls(shared, rle.area(truth), rle.area(prediction))

    @property
    def total(self) -> int:
        """The sum of both areas."""
        return self.labelled + self.predicted

    @property
    def dice(self) -> float:
        """The Dice coefficient, from 0 to 1."""
        return 2 * self.shared / self.total if self.total else 1.0

    @property
    def iou(self) -> float:
        """The intersection over union, from 0 to 1."""
        return self.shared / (self.total - self.shared) if self.total else 1.0

    @property
    def precision(self) -> float:
        """The labelled share of the predicted area; NaN for an empty prediction."""
        return self.shared / self.predicted if self.predicted else math.nan

    @property
    def recall(self) -> float:
        """The predicted share of the labelled area; NaN for an empty label."""
        return self.shared / self.labelled if self.labelled else math.nan

    @property
    def area_ratio(self) -> float:
        """The predicted area divided by the labelled area; NaN for an empty label."""
        return self.predicted / self.labelled if self.labelled else math.nan


class ObjectCounts(NamedTuple):
    """Instance counts. A labelled and a predicted unit match if their IoU is over 0.5."""

    true_positives: int
    false_negatives: int
    false_positives: int

    @classmethod
    def from_unit_maps(cls, truth: NDArray[np.int32], predicted: NDArray[np.int32]) -> Self:
        """Match two label images of equal shape, in which 0 is background."""
        in_both = (truth > 0) & (predicted > 0)
        true_areas, predicted_areas = (np.bincount(units.ravel()) for units in (truth, predicted))
        keys = truth[in_both].astype(np.int64) * len(predicted_areas) + predicted[in_both]
        pairs, shared = np.unique(keys, return_counts=True)
        true_labels, predicted_labels = np.divmod(pairs, len(predicted_areas))
        matches = np.count_nonzero(
            3 * shared > true_areas[true_labels] + predicted_areas[predicted_labels]
        )
        unmatched = (
            np.count_nonzero(areas[1:]) - matches for areas in (true_areas, predicted_areas)
        )
        return cls(int(matches), *map(int, unmatched))

    @classmethod
    def accumulate(cls, counts: Iterable[Iterable[int]]) -> Self:
        """Sum the counts of several images."""
        return cls(*(int(sum(column)) for column in zip(*counts, strict=True)))

    @property
    def labelled(self) -> int:
        """The number of labelled units."""
        return self.true_positives + self.false_negatives

    @property
    def predicted(self) -> int:
        """The number of predicted units."""
        return self.true_positives + self.false_positives

    @property
    def f1(self) -> float:
        """The object F1 score; 1 if there is no labelled or predicted unit."""
        units = self.labelled + self.predicted
        return 2 * self.true_positives / units if units else 1.0

    @property
    def count_error(self) -> float | None:
        """The predicted count divided by the labelled count, minus 1."""
        return self.predicted / self.labelled - 1 if self.labelled else None


def dice(first: ArrayLike, second: ArrayLike) -> float:
    """Return the Dice coefficient of two masks, from 0 to 1. Two empty masks score 1.

    Args:
        first: A mask of any shape. Any non-zero integer is foreground.
        second: A mask of the same shape.

    Raises:
        InputError: The shapes differ, or a mask holds fractions.

    Examples:
        >>> dice([[1, 1, 0]], [[0, 1, 1]])
        0.5
    """
    return Overlap.from_masks(first, second).dice


def iou(first: ArrayLike, second: ArrayLike) -> float:
    """Return the intersection over union of two masks, from 0 to 1. Two empty masks score 1.

    Args:
        first: A mask of any shape. Any non-zero integer is foreground.
        second: A mask of the same shape.

    Raises:
        InputError: The shapes differ, or a mask holds fractions.

    Examples:
        >>> iou([[1, 1, 1, 0]], [[0, 0, 1, 1]])
        0.25
    """
    return Overlap.from_masks(first, second).iou
