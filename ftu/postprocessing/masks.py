"""Thresholding probabilities at the model's pixel size to a mask at the image's size."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftu import rle
from ftu.data.resampling import resize_array
from ftu.rle import Intervals, Mask, Shape

_BAND_SIZE = 2**18  # values interpolated at once, to fit the CPU cache
_MIN_OUTPUT_RANGE = 0.01


def to_intervals(
    probabilities: NDArray[Any], shape: Shape, threshold: float, *, allow_empty: bool = False
) -> Intervals:
    """Return `to_mask`'s mask as intervals, int64 of shape (n, 2), without allocating it.

    Args:
        probabilities: Floats from 0 to 1, of any shape (h, w).
        shape: The image's (height, width).
        threshold: From 0 to 1.
        allow_empty: If False, an empty mask is replaced as a submission requires.
    """
    intervals = _find_intervals_above(_limit_resolution(probabilities, shape), shape, threshold)
    return (
        intervals if allow_empty or len(intervals) else compute_fallback_mask(probabilities, shape)
    )


def to_mask(
    probabilities: NDArray[Any], shape: Shape, threshold: float, *, allow_empty: bool = False
) -> Mask:
    """Return the boolean mask where `probabilities`, resized to `shape`, exceed `threshold`.

    It applies no `[[postprocess.steps]]`; `Predictor.postprocess` does.

    Args:
        probabilities: Floats from 0 to 1, of any shape (h, w).
        shape: The image's (height, width), with at most 2**32 pixels.
        threshold: From 0 to 1.
        allow_empty: If False, an empty mask is replaced by the pixels above half the peak, as a
            submission requires. A uniform output stays empty.

    Raises:
        InputError: `shape` has too many pixels.
    """
    return rle.draw(to_intervals(probabilities, shape, threshold, allow_empty=allow_empty), shape)


def is_uniform_output(probabilities: NDArray[Any]) -> bool:
    return float(probabilities.max()) - float(probabilities.min()) < _MIN_OUTPUT_RANGE


def compute_fallback_mask(probabilities: NDArray[Any], shape: Shape) -> Intervals:
    """Return the pixels above half the peak, or no pixel if the output has no distinct peak."""
    if (
        is_uniform_output(probabilities)
        and np.mean(probabilities > probabilities.max() / 2) > 0.5
        and probabilities.size > 1
    ):
        return rle.union([])
    values = _limit_resolution(probabilities, shape)
    peak = float(values.max())
    intervals = _find_intervals_above(values, shape, peak / 2)
    # Bilinear upsampling can halve a single-pixel peak, but never quarter it.
    return intervals if len(intervals) else _find_intervals_above(values, shape, peak / 4)


def _limit_resolution(probabilities: NDArray[Any], shape: Shape) -> NDArray[Any]:
    height, width = map(int, np.minimum(probabilities.shape, shape))
    if (height, width) == probabilities.shape:
        return probabilities
    return resize_array(probabilities.astype(np.float32), (height, width))


def _find_intervals_above(values: NDArray[Any], shape: Shape, threshold: float) -> Intervals:
    """Return the intervals where `values`, upsampled bilinearly to `shape`, exceed `threshold`.

    Within a column the upsampled values are piecewise linear, so each interval boundary is the
    crossing of a line segment with the threshold.
    """
    (height, width), (rows, columns) = shape, values.shape
    column_values = np.ascontiguousarray(values.T, np.float32)
    column_values = column_values - np.float32(threshold)
    positions = ((np.arange(width) + 0.5) * columns / width - 0.5).clip(0, columns - 1)
    lefts = positions.astype(int)
    rights, fractions = np.minimum(lefts + 1, columns - 1), (positions - lefts).astype(np.float32)
    has_foreground = column_values.max(axis=1) > 0
    active_columns = np.flatnonzero(has_foreground[lefts] | has_foreground[rights])

    edges = [np.empty(0, np.int64)]
    for start in range(0, len(active_columns), step := max(_BAND_SIZE // rows, 1)):
        band_columns = active_columns[start : start + step]
        excess = column_values[lefts[band_columns]]
        excess += (column_values[rights[band_columns]] - excess) * fractions[band_columns, None]
        changes = np.diff(excess > 0, axis=1, prepend=False, append=False)
        column, row = np.divmod(np.flatnonzero(changes), rows + 1)
        before, after = (excess[column, (row + shift).clip(0, rows - 1)] for shift in (-1, 0))
        crossing = row - 0.5 + before / np.where(before == after, 1, before - after)
        crossing_rows = crossing * height / rows - 0.5
        crossing_rows = np.select(
            [row == 0, row == rows, after > 0],
            [0, height, np.floor(crossing_rows) + 1],
            np.ceil(crossing_rows),
        )
        edges.append(band_columns[column] * height + crossing_rows.astype(np.int64))
    # Coincident boundaries cancel: they bound an empty interval, or join two columns.
    boundaries, counts = np.unique(np.concatenate(edges), return_counts=True)
    return boundaries[counts % 2 == 1].reshape(-1, 2)
