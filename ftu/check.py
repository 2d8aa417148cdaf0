"""`ftu check`: finding every error in a data directory."""

import math
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import cv2
import numpy as np

from ftu import rle
from ftu.competition import Competition
from ftu.data.competition_file import load_competition
from ftu.data.digests import fingerprint_image
from ftu.data.directory import SPLITS, Split, describe_unlisted_images, read_valid_slides
from ftu.data.images.pixels import Image, fill_unscanned_background
from ftu.data.labels.mask_images import Background, MaskImage
from ftu.data.labels.outlines import is_outline_file, read_outlines
from ftu.data.labels.units import find_unit_file
from ftu.data.resampling import create_thumbnail, read_at_resolution, resample_mask_fraction
from ftu.data.slides import Slide
from ftu.data.tables import read_ids
from ftu.errors import ErrorCollector, InputError, format_truncated_list
from ftu.metrics import Overlap
from ftu.parallel import map_in_threads
from ftu.splits.duplicates import find_duplicate_images

_MIN_LABEL_DICE = 0.9  # the official masks lie one row off their polygons, at about 0.995
_THUMBNAIL_SIDE = 256
_SIGNIFICANCE_LEVEL = 0.01


@dataclass
class CheckResult:
    slides: dict[Split, list[Slide]] = field(default_factory=dict)
    errors: ErrorCollector = field(default_factory=ErrorCollector)
    warnings: list[str] = field(default_factory=list)


def check_directory(data: Path) -> CheckResult:
    """Read every table, image and unit file in `data`, and compare them with each other."""
    result, competition = CheckResult(), load_competition(data)
    paths = competition.paths
    splits = [
        split
        for split in SPLITS
        if (data / paths.get_table(split)).exists() or (data / paths.get_images(split)).exists()
    ]
    if not splits:
        raise InputError(f"{data} holds neither {paths.train_table} nor {paths.test_table}")
    for split in splits:
        with result.errors.collect():
            result.slides[split] = read_valid_slides(data, split, competition, result.errors)
    for split, slides in result.slides.items():
        ids = [slide.id for slide in slides]
        with suppress(InputError):  # already reported by `read_valid_slides`
            ids = read_ids(data / paths.get_table(split), competition)
        if slides and (message := describe_unlisted_images(data / paths.get_images(split), ids)):
            result.warnings.append(message)
        _check_images(split, slides, competition, result)
    for slide in result.slides.get("train", []):
        if not len(slide.intervals) and not competition.permits_empty(slide.organ, slide.source):
            result.warnings.append(f"id {slide.id}: the mask is empty")
        with result.errors.collect(f"id {slide.id}"):
            _check_mask(slide, competition)
    return result


def _describe_transposition(competition: Competition) -> str:
    return f"transposed; the competition's RLE order is by {competition.rle_order}"


def _check_images(
    split: Split, slides: list[Slide], competition: Competition, result: CheckResult
) -> None:
    def inspect_image(slide: Slide) -> tuple[str, str, float] | None:
        with result.errors.collect():
            downsampling = max(max(slide.shape) / (2 * _THUMBNAIL_SIDE), 1)
            image = create_thumbnail(
                read_at_resolution(slide.path, 1, downsampling).image, _THUMBNAIL_SIDE
            )
            return slide.id, fingerprint_image(image), _compute_transposition_gain(slide, image)
        return None

    if not (
        inspections := list(filter(None, map_in_threads(inspect_image, slides, f"{split} images")))
    ):
        return
    ids, fingerprints, gains = zip(*inspections, strict=True)
    # A duplicate counts twice in the score. Among test images it is harmless.
    messages = result.errors if split == "train" else result.warnings
    messages.extend(
        f"{split} ids {format_truncated_list(ids[other] for other in duplicates)} are the same "
        "image"
        for index, duplicates in enumerate(find_duplicate_images(fingerprints, fingerprints))
        if len(duplicates) > 1 and duplicates[0] == index
    )
    positive_count, count = sum(gain > 0 for gain in gains), sum(gain != 0 for gain in gains)
    message = f"{positive_count} of {count} square images fit their masks better if these are "
    message += _describe_transposition(competition)
    sign_test = (
        sum(math.comb(count, successes) for successes in range(positive_count, count + 1))
        / 2**count
    )
    if sign_test < _SIGNIFICANCE_LEVEL:
        result.errors.append(message)
    elif 2 * positive_count > count:
        result.warnings.append(message)


def _compute_transposition_gain(slide: Slide, image: Image) -> float:
    """Return how much better colour and texture predict the transposed mask; 0 if not square."""
    if slide.labels is None or slide.shape[0] != slide.shape[1]:
        return 0
    mask = resample_mask_fraction(slide.labels, slide.shape, image.shape[:2]) / 255
    colours = fill_unscanned_background(image, resampled=True)[0].astype(np.float32) / 255
    detail = np.abs(colours - cv2.GaussianBlur(colours, (0, 0), 1))
    layers = [
        cv2.GaussianBlur(layer, (0, 0), sigma) for layer in (colours, detail) for sigma in (1, 4)
    ]
    features = np.dstack([*layers, *np.square(layers), np.ones_like(mask)])[::2, ::2]
    features = features.reshape(-1, features.shape[2])
    masks = np.column_stack([mask[::2, ::2].ravel(), mask.T[::2, ::2].ravel()])
    fitted = features @ np.linalg.lstsq(features, masks)[0]
    error, transposed_error = np.square(fitted - masks).mean(axis=0)
    return round(float(error - transposed_error), 6)


def _check_mask(slide: Slide, competition: Competition) -> None:
    transposed_error = InputError(f"the mask is {_describe_transposition(competition)}")
    if rle.looks_row_major(slide.intervals, slide.shape):
        raise transposed_error
    if not (file := find_unit_file(slide)):
        return
    if is_outline_file(file):
        outlines = read_outlines(file)
        dice = _compute_dice(slide, rle.union([outline.fill(slide.shape) for outline in outlines]))
        transposed = rle.union(
            [outline.transpose().fill(slide.shape[::-1]) for outline in outlines]
        )
        if dice < _MIN_LABEL_DICE <= _compute_dice(slide, transposed):
            raise transposed_error
    else:
        mask_image, dice = MaskImage(file, slide.shape), 0.0
        for background in (None, *get_args(Background)):
            with suppress(InputError):  # the background was ambiguous, and given at import
                if dice < _MIN_LABEL_DICE:
                    dice = max(dice, _compute_dice(slide, mask_image.read_intervals(background)))
    if dice < _MIN_LABEL_DICE:
        raise InputError(f"the mask disagrees with {file} (Dice {dice:.2f})")


def _compute_dice(slide: Slide, intervals: rle.Intervals) -> float:
    return Overlap.from_intervals(slide.intervals, intervals).dice
