"""Splitting a mask into units."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special
from skimage import morphology, segmentation

from ftu.config import Predict
from ftu.data.labels.units import UnitMap, compute_unit_grid, renumber_units
from ftu.data.resampling import resize_array
from ftu.postprocessing.pipeline import ImageGeometry
from ftu.rle import Mask

# Two peaks are separate units if, between them, the log distance to the boundary drops by
# _MIN_LOG_DISTANCE_DROP, or the logit by _MIN_LOGIT_DROP, or both by complementary fractions.
_MIN_LOG_DISTANCE_DROP, _MIN_LOGIT_DROP = 0.7, 2.0
_TIE_BREAK = 1e-6


def split_units(
    probabilities: NDArray[Any], image: ImageGeometry, threshold: float, settings: Predict
) -> UnitMap:
    """Return the units on the image's unit grid, without those under `predict.min_unit_area`.

    `probabilities` come from `Pipeline.apply_steps`. A watershed splits touching units where the
    mask narrows or the probability drops.
    """
    grid = compute_unit_grid(image.shape, image.pixel_size)
    values = resize_array(probabilities.astype(np.float32), grid)
    min_pixels = settings.min_unit_area / (image.pixel_size * image.shape[1] / grid[1]) ** 2
    count, components = cv2.connectedComponents((values > threshold).view(np.uint8))
    units = components.astype(np.int32)
    for number, box in enumerate(
        ndimage.find_objects(components) if settings.split_units else (), 1
    ):
        window = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)
        if np.count_nonzero(component := components[window] == number) >= 2 * min_pixels:
            parts = _split_component(component, values[window], min_pixels)
            units[window][component] = count + parts[component]
            count += int(parts.max())
    return renumber_units(np.where((np.bincount(units.ravel()) >= min_pixels)[units], units, 0))


def _split_component(
    component: Mask, probabilities: NDArray[np.float32], min_pixels: float
) -> UnitMap:
    """Run the watershed. The log distance makes the criterion independent of the unit's size."""
    filled = ndimage.binary_fill_holes(component)
    distance = cv2.distanceTransform(filled.view(np.uint8), cv2.DIST_L2, 5)
    distance = distance.clip(max=max(component.shape))  # infinite if there is no boundary
    logits = special.logit(probabilities.clip(1e-3, 1 - 1e-3))
    height = np.log1p(distance) / _MIN_LOG_DISTANCE_DROP + logits / _MIN_LOGIT_DROP
    height = np.where(filled, height - height[filled].min() + 2, 0)
    # `h_maxima` keeps every one of several equally high peaks, however shallow the saddle.
    ramp = np.linspace(0, _TIE_BREAK, height.size).reshape(height.shape)
    peaks = morphology.h_maxima(height + ramp, 1) & filled
    count, seeds = cv2.connectedComponents(peaks.astype(np.uint8))
    if count <= 2:
        return np.ones(component.shape, np.int32)
    parts = segmentation.watershed(-height, seeds, connectivity=2, mask=filled)
    is_large = np.bincount(parts[component], minlength=count) >= min_pixels
    if is_large[1:].all():
        return parts
    # An undersized part joins a neighbour, so that splitting loses no area.
    return segmentation.watershed(
        -height, seeds * is_large[seeds], connectivity=2, mask=filled
    ).clip(1)
