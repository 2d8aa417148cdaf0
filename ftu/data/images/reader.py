"""The interface of the image readers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftu.data.images.pixels import Image
from ftu.data.tables import MIN_PIXEL_SIZE
from ftu.errors import InputError
from ftu.rle import Shape

PixelSize = tuple[float, float]
"""A pixel's width and height in microns."""

MICRONS_PER_INCH = 25_400
_MAX_STATED_PIXEL_SIZE = 10  # microns; 72, 96 and 300 dpi are placeholders far above this
_PRINTER_DPI = (3200, 4800, 6400, 9600)


class ImageReader(ABC):
    """An open image file."""

    shapes: list[Shape]
    """The shape of each pyramid level, from the finest."""
    orientation = 1
    """The TIFF and EXIF tag: 1 if viewers display the pixels as they are stored."""
    is_lossy = False

    @abstractmethod
    def read_pixel_size(self) -> PixelSize | None:
        """Return the pixel size in the metadata, which may be a placeholder."""

    @abstractmethod
    def read_bands(self, level: int, band_pixels: int) -> Iterator[Image]:
        """Yield a level as RGB, in bands of rows of about `band_pixels` pixels."""

    def read_samples(self, band_pixels: int) -> Iterator[NDArray[Any]]:
        """Yield the finest level's stored values (rows, width, channels), for mask images."""
        return self.read_bands(0, band_pixels)

    def read_palette(self) -> NDArray[np.uint8] | None:
        """Return the displayed colour of each stored value, if the two differ."""
        return None


def is_plausible_pixel_size(microns: float) -> bool:
    """Return False for the placeholder resolutions that image editors write."""
    is_in_range = MIN_PIXEL_SIZE <= microns < _MAX_STATED_PIXEL_SIZE
    return is_in_range and round(MICRONS_PER_INCH / microns) not in _PRINTER_DPI


def check_pixel_count(shape: Shape, max_pixels: int) -> None:
    if shape[0] * shape[1] > max_pixels:
        raise InputError(f"{shape[0]} x {shape[1]} is over the limit of {max_pixels:,} pixels")
