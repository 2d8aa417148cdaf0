"""Masks drawn on slides, in Okabe and Ito's colours, which the colour-blind can tell apart."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ftu.data.images.pixels import Image
from ftu.data.labels.units import UnitMap, resize_units
from ftu.data.resampling import resize_mask
from ftu.rle import Mask

Colour = tuple[int, int, int]

TRUE_POSITIVE_COLOUR, FALSE_NEGATIVE_COLOUR, FALSE_POSITIVE_COLOUR = (
    (0, 114, 178),
    (240, 228, 66),
    (213, 94, 0),
)
_OPACITY = 115  # of 255
ERROR_PALETTE = np.array(
    [
        (0, 0, 0, 0),
        *(
            (*colour, alpha)
            for alpha in (_OPACITY, 255)
            for colour in (FALSE_POSITIVE_COLOUR, FALSE_NEGATIVE_COLOUR, TRUE_POSITIVE_COLOUR)
        ),
    ],
    np.uint8,
)
"""RGBA for each value of `classify_errors`."""
_TOP_LEVEL = 8
PROBABILITY_PALETTE = np.array(
    [
        *((*TRUE_POSITIVE_COLOUR, 210 * level // _TOP_LEVEL) for level in range(_TOP_LEVEL + 1)),
        (*FALSE_NEGATIVE_COLOUR, 255),
    ],
    np.uint8,
)
"""RGBA for each value of `quantize_probabilities`."""


def classify_errors(truth: Mask, predicted: Mask) -> NDArray[np.uint8]:
    """Return 0 for background, 1 false positive, 2 false negative, 3 true positive; +3 on edges."""
    classes = (2 * truth + predicted).astype(np.uint8)
    return classes + np.uint8(3) * (_find_boundaries(classes) & (classes > 0))


def quantize_probabilities(values: NDArray[np.float32], truth: Mask) -> NDArray[np.uint8]:
    """Return levels from 0 to 8 for `values`, and 9 on the outline of `truth`."""
    levels = np.round(values * _TOP_LEVEL)
    return np.where(_find_boundaries(truth), _TOP_LEVEL + 1, levels).astype(np.uint8)


def draw_errors(image: Image, truth: Mask, predicted: Mask) -> Image:
    """Overlay the error classes on a greyscale copy, since stain colours would hide them."""
    layer = ERROR_PALETTE[
        classify_errors(*(resize_mask(mask, image.shape[:2]) for mask in (truth, predicted)))
    ]
    grey, opacity = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None], layer[..., 3:] / 255
    return (grey * (1 - opacity) + layer[..., :3] * opacity).astype(np.uint8)


def draw_mask_outline(image: Image, mask: Mask) -> Image:
    return draw_unit_outlines(image, resize_mask(mask, image.shape[:2]).astype(np.int32))


def draw_unit_outlines(image: Image, units: UnitMap) -> Image:
    """Draw each unit's boundary in yellow on black, which is visible on any stain."""
    canvas, edges = (
        np.array(image, order="C"),
        _find_boundaries(resize_units(units, image.shape[:2])),
    )
    width = 1 + max(edges.shape) // 1500
    for colour, side in (((0, 0, 0), width + 2), (FALSE_NEGATIVE_COLOUR, width)):
        canvas[cv2.dilate(edges.view(np.uint8), np.ones((side, side), np.uint8)) > 0] = colour
    return canvas


def _find_boundaries(values: NDArray[Any]) -> Mask:
    """Return the pixels that have a 4-neighbour with another value."""
    edges = np.zeros(values.shape, bool)
    vertical_changes, horizontal_changes = (
        values[1:] != values[:-1],
        values[:, 1:] != values[:, :-1],
    )
    edges[1:] |= vertical_changes
    edges[:-1] |= vertical_changes
    edges[:, 1:] |= horizontal_changes
    edges[:, :-1] |= horizontal_changes
    return edges
