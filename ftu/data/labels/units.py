"""A labelled slide's units, as a label image."""

import os
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ftu import rle
from ftu.data.images.discovery import IMAGE_SUFFIXES
from ftu.data.labels.mask_images import MaskImage, compute_nearest_indices
from ftu.data.labels.outlines import OUTLINE_SUFFIXES, is_outline_file, read_outlines
from ftu.data.resampling import compute_resampled_shape, resample_mask_fraction
from ftu.data.slides import Label, Slide
from ftu.files import require_file

UnitMap = NDArray[np.int32]
"""(height, width): each pixel's unit number from 1, or 0 for background."""

_GRID_PIXEL_SIZE = 2.0  # microns; a crypt is about 25 pixels wide
_MAX_GRID_PIXELS = 2**24
_MIN_COMPONENT_SHARE = 0.1  # of the largest component with the same value


def compute_unit_grid(shape: rle.Shape, pixel_size: float) -> rle.Shape:
    """Return the shape at which an image's units are split and matched."""
    min_pixel_size = pixel_size * (shape[0] * shape[1] / _MAX_GRID_PIXELS) ** 0.5
    return compute_resampled_shape(shape, pixel_size, max(_GRID_PIXEL_SIZE, min_pixel_size))


def find_unit_file(slide: Slide, directory: Path | None = None) -> Path | None:
    """Find the slide's numbered mask or outlines, in `directory` or beside its image directory."""
    images = slide.path.parent
    split = images.name.removesuffix("_images")
    siblings = [images.with_name(f"{split}_{kind}") for kind in ("masks", "annotations")]
    for parent in [directory] if directory else filter(Path.is_dir, siblings):
        for suffix in (*IMAGE_SUFFIXES, *OUTLINE_SUFFIXES):
            if os.path.lexists(path := parent / f"{slide.id}{suffix}"):
                require_file(path)
                return path
    return None


def read_labelled_units(label: Label, file: Path | None = None) -> UnitMap:
    """Return the units on the unit grid. Without a `file`, touching units count as one."""
    grid = compute_unit_grid(label.shape, label.pixel_size)
    if file and is_outline_file(file):
        column_major = np.zeros(grid[0] * grid[1], np.int32)
        for number, outline in enumerate(read_outlines(file), start=1):
            for start, stop in outline.scale(grid[1] / label.shape[1]).fill(grid).tolist():
                column_major[start:stop] = number
        return renumber_units(column_major.reshape(grid[::-1]).T)
    if file and (mask_image := MaskImage(file, label.shape)).is_numbered:
        is_outside = resample_mask_fraction(label.intervals, label.shape, grid) <= 127
        return _separate_components(mask_image.sample_values(grid), is_outside)
    mask = label.reduce_whole_slide().draw_mask()
    return renumber_units(resize_units(cv2.connectedComponents(mask.T.view(np.uint8))[1].T, grid))


def resize_units(units: NDArray[np.generic], shape: rle.Shape) -> UnitMap:
    rows, columns = map(compute_nearest_indices, shape, units.shape)
    return np.asarray(units[rows][:, columns], np.int32)


def renumber_units(units: NDArray[np.integer]) -> UnitMap:
    """Number the units consecutively from 1."""
    renumbered, is_unit = np.zeros(units.shape, np.int32), units > 0
    renumbered[is_unit] = np.unique(units[is_unit], return_inverse=True)[1] + 1
    return renumbered


def _separate_components(values: NDArray[np.int64], is_outside: rle.Mask) -> UnitMap:
    """Give each connected region of one value its own number, since values may be classes.

    A fragment, as left by sampling a thin neck, joins the largest region of its value.
    """
    from skimage import measure  # slow to import

    outside_values, counts = np.unique(values[is_outside], return_counts=True)
    background = outside_values[counts.argmax()] if len(counts) else 0
    components = measure.label(values, background=background)
    regions = pd.DataFrame(
        {"area": np.bincount(components.ravel(), minlength=1), "value": background}
    )
    component_values = np.full(len(regions), background)
    component_values[components] = values
    by_value = regions.assign(value=component_values).groupby("value")["area"]
    is_fragment = regions["area"] < _MIN_COMPONENT_SHARE * by_value.transform("max")
    numbers = np.where(is_fragment, by_value.transform("idxmax"), regions.index)
    return renumber_units(numbers[components])
