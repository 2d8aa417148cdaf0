"""Ranking slides by how confidently their out-of-fold prediction contradicts their label."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import ndimage

from ftu import rle
from ftu.data.resampling import (
    WHOLE_SLIDE_PIXELS,
    fit_shape_within,
    resample_mask_fraction,
    resize_array,
)
from ftu.data.slides import Label
from ftu.metrics import Overlap
from ftu.parallel import map_collecting_errors
from ftu.runs.run import Run

SUSPECT_DOUBT, _CERTAIN_DOUBT = 3, 10
_GRID_PIXEL_SIZE, _MIN_GRID_SIDE, _MAX_GRID_SIDE = 12, 320, 2048  # microns, pixels, pixels
_MIN_SPREAD = 0.05  # so that a small contradiction never ranks high, even in an easy organ
_REJECTION_PROBABILITY = 0.05
_MIN_ALIGNMENT_GAIN = 0.15
_MIN_ALIGNED_DICE = 0.5
_MAX_SHIFT = 0.25  # of the image's side
_FULL_COVERAGE = 0.9

Grid = NDArray[np.float32]


class _Finding(NamedTuple):
    dice: float
    unlabelled: float
    """The share of the mask's more confident half that is unlabelled, times probability."""
    rejected: float
    """The share of the label whose probability is under `_REJECTION_PROBABILITY`."""
    fault: str = ""
    """A description of a fault that is certain, however difficult the organ is."""
    correction: rle.Intervals | None = None
    """The label, if it fits after a flip, a transposition or a shift."""


class _Alignment(NamedTuple):
    description: str
    grid: NDArray[Any]
    transform_label: Callable[[], rle.Intervals]


def audit_run(run: Run) -> pd.DataFrame:
    """Return a row for each scored slide, the most doubtful first; see `ftu.audit_labels`."""
    labels = run.results.read_labels()
    return audit_masks(run, labels, run.results.read_masks(labels))


def audit_masks(
    run: Run, labels_by_id: Mapping[str, Label], masks: Mapping[str, rle.Intervals]
) -> pd.DataFrame:
    """Return `audit_run`'s table, from labels and out-of-fold masks that are already read."""
    labels = [labels_by_id[slide_id] for slide_id in masks]
    findings = map_collecting_errors(
        lambda label: _examine_slide(
            label, masks[label.id], run.results.load_probabilities(label.id)
        ),
        labels,
        "audit",
    )
    organs = pd.Series([label.organ for label in labels])
    table = pd.DataFrame(findings)
    scores = (_standardize(table[column], organs) for column in ("unlabelled", "rejected"))
    rows = []
    for label, finding, unlabelled_score, rejected_score in zip(
        labels, findings, *scores, strict=True
    ):
        doubt = max(unlabelled_score, rejected_score)
        doubt = max(doubt, 0) + _CERTAIN_DOUBT if finding.fault else doubt
        intervals = label.intervals if finding.correction is None else finding.correction
        rows.append(
            {
                "id": label.id,
                "organ": label.organ,
                "doubt": round(doubt, 3),
                "suspect": doubt >= SUSPECT_DOUBT,
                "dice": finding.dice,
                "reason": _describe_finding(finding, lacks_area=unlabelled_score >= rejected_score),
                "rle": run.competition.encode_rle(intervals, label.shape),
            }
        )
    return pd.DataFrame(rows).sort_values(
        "doubt", ascending=False, kind="stable", ignore_index=True
    )


def select_most_doubtful(audit: pd.DataFrame) -> pd.DataFrame:
    """Return the suspect rows of `audit_run`'s table, or its first tenth if that is more."""
    return audit.head(max(int(audit["suspect"].sum()), math.ceil(len(audit) / 10)))


def _standardize(values: "pd.Series[float]", organs: "pd.Series[str]") -> "pd.Series[float]":
    """Return robust z-scores within each organ, since organs differ in difficulty."""
    excess = values - values.groupby(organs).transform("median")
    spread = 1.4826 * excess.abs().groupby(organs).transform("median")
    return excess / np.hypot(spread, _MIN_SPREAD)


def _examine_slide(label: Label, mask: rle.Intervals, probabilities: NDArray[Any]) -> _Finding:
    overlap = Overlap.from_intervals(label.intervals, mask)
    side = round(max(label.shape) * label.pixel_size / _GRID_PIXEL_SIZE)
    shape = fit_shape_within(label.shape, min(max(side, _MIN_GRID_SIDE), _MAX_GRID_SIDE))
    values = resize_array(probabilities.astype(np.float32), shape)
    truth, predicted = (
        np.ascontiguousarray(resample_mask_fraction(intervals, label.shape, shape), np.float32)
        / 255
        for intervals in (label.intervals, mask)
    )
    finding = partial(_Finding, overlap.dice, *_measure_contradictions(values, truth, predicted))
    if truth.mean() > _FULL_COVERAGE and overlap.recall < 1 - _MIN_ALIGNMENT_GAIN:
        shares = f"{truth.mean():.0%} of the image; the model marks {predicted.mean():.0%}"
        return finding(f"the label covers {shares}")
    if overlap.labelled and overlap.dice < 1 - _MIN_ALIGNMENT_GAIN:
        best = max(
            _list_alignments(label, truth, predicted),
            key=lambda alignment: _compute_soft_dice(alignment.grid, predicted),
        )
        dice = _compute_soft_dice(best.grid, predicted)
        if dice > max(overlap.dice + _MIN_ALIGNMENT_GAIN, _MIN_ALIGNED_DICE):
            reason = f"the label {best.description}: Dice rises to {dice:.2f} once that is undone"
            return finding(reason, best.transform_label())
    return finding()


def _measure_contradictions(values: Grid, truth: Grid, predicted: Grid) -> tuple[float, float]:
    rejected = float(truth[values < _REJECTION_PROBABILITY].sum()) / max(float(truth.sum()), 1)
    if not (mask := predicted > 0).any():
        return 0, rejected
    is_confident = mask & (values >= np.median(values[mask]))
    return float((values * (1 - truth))[is_confident].mean()), rejected


def _describe_finding(finding: _Finding, *, lacks_area: bool) -> str:
    if finding.fault:
        return finding.fault
    if max(finding.unlabelled, finding.rejected) < _MIN_SPREAD:
        return "no confident contradiction"
    if finding.rejected < _MIN_SPREAD or (lacks_area and finding.unlabelled >= _MIN_SPREAD):
        return f"the label lacks {finding.unlabelled:.0%} of the model's confident area"
    return f"the model rejects {finding.rejected:.0%} of the labelled area"


def _list_alignments(label: Label, truth: Grid, predicted: Grid) -> list[_Alignment]:
    """Return the label under each transformation that would undo a common conversion error."""
    (height, width), intervals = label.shape, label.intervals

    def read_in_other_order() -> rle.Intervals:
        return rle.transpose(intervals, (width, height))

    reordered = (
        truth.T
        if height == width
        else resample_mask_fraction(read_in_other_order(), label.shape, truth.shape) / 255
    )
    alignments = [_Alignment("is transposed", reordered, read_in_other_order)]
    if height * width > WHOLE_SLIDE_PIXELS:  # the others rasterize the label
        return alignments
    for axes, description in ((0, "is flipped vertically"), (1, "is flipped horizontally")):
        flip = partial(np.flip, axis=axes)
        alignments.append(_Alignment(description, flip(truth), partial(_transform, label, flip)))
    offset = _find_offset(truth, predicted)
    down, right = np.round(offset * label.shape / truth.shape).astype(int).tolist()
    alignments.append(
        _Alignment(
            f"is shifted by x={-right:+}, y={-down:+} px",
            _shift_array(truth, offset),
            partial(_transform, label, partial(_shift_array, offset=(down, right))),
        )
    )
    return alignments


def _find_offset(truth: Grid, predicted: Grid) -> NDArray[np.int64]:
    """Return the (rows, columns) by which to move `truth` for its largest overlap."""
    margins = np.ceil(_MAX_SHIFT * np.array(truth.shape)).astype(int)
    overlaps = cv2.matchTemplate(np.pad(predicted, margins[:, None]), truth, cv2.TM_CCORR)
    return np.unravel_index(overlaps.argmax(), overlaps.shape) - margins


def _shift_array(values: NDArray[Any], offset: Any) -> NDArray[Any]:
    return ndimage.shift(values, offset, order=0, prefilter=False)


def _transform(label: Label, function: Callable[[rle.Mask], NDArray[Any]]) -> rle.Intervals:
    return rle.find_intervals(function(label.draw_mask()))


def _compute_soft_dice(first: NDArray[Any], second: NDArray[Any]) -> float:
    total = float(first.sum() + second.sum())
    return 2 * float(np.minimum(first, second).sum()) / total if total else 1.0
