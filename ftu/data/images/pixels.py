"""Conversion to 8-bit RGB, and detection of a slide's unscanned area."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from ftu.errors import InputError

Image = NDArray[np.uint8]
"""(height, width, 3), RGB. Until `fill_unscanned_background` fills it, unscanned area is black."""

GLASS = 243
_CAMERA_BITS = (8, 10, 12, 14, 16)
_BLACK, _NEAR_BLACK = 4, 24  # levels; JPEG leaves noise beside an edge
_MIN_UNSCANNED_KERNEL = np.ones(
    (5, 5), np.uint8
)  # dark nuclei and pigment are smaller, or less black


def convert_to_rgb(pixels: NDArray[Any], bits: int | None = None) -> Image:
    """Convert grey or colour pixels, with or without alpha, to 8-bit RGB.

    `pixels` holds uint8, uint16, or floats from 0 to 1. `bits` is the bit depth; by default
    `infer_bit_depth` infers it.
    """
    channels = np.atleast_3d(pixels)
    if pixels.ndim not in (2, 3) or channels.shape[2] > 4 or not channels.size:
        raise InputError(
            "an image must have 1 to 4 channels and shape (height, width, channels), got "
            f"{pixels.shape}"
        )
    colours = _convert_to_8_bits(remove_alpha(channels), bits)
    colours = np.ascontiguousarray(colours if colours.shape[2] == 3 else colours[..., [0, 0, 0]])
    if channels.shape[2] % 2 or (alpha := _convert_to_8_bits(channels[..., -1], None)).min() == 255:
        return colours
    opacity = alpha.astype(np.float32) / 255
    colours = np.asarray(
        cv2.blendLinear(colours, np.full_like(colours, GLASS), opacity, 1 - opacity)
    )
    colours[
        cv2.morphologyEx((alpha == 0).view(np.uint8), cv2.MORPH_OPEN, _MIN_UNSCANNED_KERNEL) > 0
    ] = 0
    return colours


def remove_alpha(channels: NDArray[Any]) -> NDArray[Any]:
    """Return an array of (height, width, channels) without its alpha channel."""
    return channels[..., : 3 if channels.shape[2] >= 3 else 1]


def infer_bit_depth(max_value: int, stated_bits: int | None = None) -> int:
    """Infer the depth of data stored in 16 bits, assuming that a slide has bright pixels."""
    if stated_bits and stated_bits < 16 and max_value < 2**stated_bits:
        return stated_bits
    return next(bits for bits in _CAMERA_BITS if max_value < 2**bits)


def find_unscanned_area(image: Image) -> NDArray[np.bool_] | None:
    """Return the mask of the large black regions, which no stain produces, or None."""
    step = min(max(min(image.shape[:2]) // 128, 1), 32)
    if not cv2.countNonZero(
        _find_darker_pixels(np.ascontiguousarray(image[::step, ::step]), _BLACK)
    ):
        return None
    seeds = cv2.erode(_find_darker_pixels(image, _BLACK), _MIN_UNSCANNED_KERNEL) > 0
    if not seeds.any():
        return None
    return select_seeded_components(_find_darker_pixels(image, _NEAR_BLACK) > 0, seeds)


def select_seeded_components(
    mask: NDArray[np.bool_], seeds: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """Return the connected components of `mask` that contain a pixel of `seeds`."""
    count, components = cv2.connectedComponents(mask.view(np.uint8))
    component_labels = np.asarray(components, int)
    return np.take(
        np.bincount(component_labels[seeds & mask], minlength=count) > 0, component_labels
    )


def fill_unscanned_background(
    image: Image, *, resampled: bool = False
) -> tuple[Image, NDArray[np.bool_] | None]:
    """Return the image with its unscanned area in the colour of glass, and that area's mask.

    If the image was `resampled`, the area is dilated to cover its blurred border.
    """
    if (unscanned := find_unscanned_area(image)) is None:
        return image, None
    if resampled:
        unscanned = cv2.dilate(unscanned.view(np.uint8), np.ones((3, 3), np.uint8)) > 0
    return np.where(unscanned[..., None], np.uint8(GLASS), image), unscanned


def _find_darker_pixels(image: Image, level: int) -> NDArray[Any]:
    return cv2.inRange(image, np.zeros(3), np.full(3, float(level)))


def _convert_to_8_bits(values: NDArray[Any], bits: int | None) -> NDArray[np.uint8]:
    if values.dtype.kind == "f" and values.min() > -0.01 and values.max() < 1.01:
        return (values * 255).round().clip(0, 255).astype(np.uint8)
    if values.dtype == bool:
        return values * np.uint8(255)
    if values.dtype.kind != "u" or values.itemsize > 2:
        raise InputError(
            f"pixels must be uint8, uint16 or floats of 0 to 1, got {values.dtype} "
            f"of {values.min():g} to {values.max():g}"
        )
    bits = bits or (8 if values.itemsize == 1 else infer_bit_depth(int(values.max())))
    if bits < 8:
        return (values * (255 / (2**bits - 1))).round().astype(np.uint8)
    return (values >> (bits - 8) if bits > 8 else values).astype(np.uint8, copy=False)
