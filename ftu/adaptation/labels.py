"""From probabilities to the pseudo-labels that a student is trained on."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ftu.data.images.pixels import Image, select_seeded_components
from ftu.postprocessing.pipeline import ImageGeometry, Pipeline
from ftu.rle import Mask

STUDENT_THRESHOLD = 0.5  # it is trained on hard masks, so it needs no lower threshold
_CONFIDENT_PEAK = 0.8  # of the image's highest probability
_MIN_AREA_RATIO = 0.85  # of the teachers' masks, some of which is false
_HISTOGRAM_BINS = 200


def compute_pseudo_label(
    probabilities: NDArray[Any], image: ImageGeometry, threshold: float, pipeline: Pipeline
) -> Mask:
    """Return the components of the pipeline's mask that have a confident peak. It may be empty.

    A peak of three times the threshold always suffices, so a low threshold keeps its large area.
    """
    values = probabilities.astype(np.float32)
    mask = pipeline.apply_steps(values, image, threshold) > threshold
    min_peak = min(_CONFIDENT_PEAK * float(values.max()), 3 * threshold)
    return select_seeded_components(mask, values >= min_peak)


def fill_lumens(mask: Mask, image: Image) -> Mask:
    """Fill the holes that are paler than the mask. Darker holes are tissue between units."""
    holes, count = ndimage.label(ndimage.binary_fill_holes(mask) & ~mask)
    if not count:
        return mask
    brightness = image.mean(axis=2)
    is_pale = ndimage.mean(brightness, holes, range(1, count + 1)) > brightness[mask].mean()
    return mask | np.append(False, is_pale)[holes]


def compute_area_preserving_threshold(maps: Iterable[NDArray[Any]], teacher_area: float) -> float:
    """Return the student's threshold, lowered if its masks would be much smaller than the
    teachers'.

    `teacher_area` is the mean share of an image that their masks cover. The training slides bias a
    student towards HPA's labels, which for lung cover far less than HuBMAP's.
    """
    histograms = [
        np.histogram(values.astype(np.float32), _HISTOGRAM_BINS, (0, 1))[0] / values.size
        for values in maps
    ]
    area_above = np.mean(histograms, axis=0)[::-1].cumsum()[::-1]
    level = int(np.sum(area_above >= _MIN_AREA_RATIO * teacher_area)) - 1
    return min(max(level, 1) / _HISTOGRAM_BINS, STUDENT_THRESHOLD)
