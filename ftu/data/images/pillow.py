"""PNG, JPEG and the other formats that are decoded whole."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from ftu.data.images.pixels import Image, convert_to_rgb
from ftu.data.images.reader import MICRONS_PER_INCH, ImageReader, PixelSize, check_pixel_count
from ftu.errors import InputError
from ftu.files import file_starts_with
from ftu.rle import MAX_DRAWN_PIXELS

_ORIENTATION_TAG = 274

PIL.Image.MAX_IMAGE_PIXELS = None  # its default is below a real slide; the reader has its own limit


class PillowReader(ImageReader):
    def __init__(self, path: Path, picture: PIL.Image.Image) -> None:
        self._path, self._picture = path, picture
        self.shapes = [(picture.height, picture.width)]
        check_pixel_count(self.shapes[0], MAX_DRAWN_PIXELS)
        # `getexif` decodes a PNG whose header has no EXIF chunk.
        tags = picture.getexif() if "exif" in picture.info else {}
        self.orientation = int(tags.get(_ORIENTATION_TAG, 1))
        self.is_lossy = picture.format in ("JPEG", "MPO") or (
            picture.format == "WEBP" and not file_starts_with(path, "VP8L", max_offset=4096)
        )
        if picture.format != "MPO" and getattr(picture, "n_frames", 1) > 1:
            raise InputError("it holds several frames; expected one image")

    def read_pixel_size(self) -> PixelSize | None:
        x_dpi, y_dpi = map(float, self._picture.info.get("dpi", (0, 0)))
        if x_dpi > 0 and y_dpi > 0:
            return MICRONS_PER_INCH / x_dpi, MICRONS_PER_INCH / y_dpi
        return None

    def read_bands(self, level: int, band_pixels: int) -> Iterator[Image]:
        picture = self._picture
        if picture.format in ("PNG", "JPEG2000"):  # Pillow would drop the low 8 of 16 bits
            decode = (
                imagecodecs.png_decode if picture.format == "PNG" else imagecodecs.jpeg2k_decode
            )
            yield convert_to_rgb(decode(self._path.read_bytes()))
        else:
            mode = "RGBA" if picture.has_transparency_data else "RGB"
            yield convert_to_rgb(np.asarray(picture.convert(mode)))

    def read_samples(self, band_pixels: int) -> Iterator[NDArray[Any]]:
        picture = self._picture
        is_other_colour_space = picture.mode in ("CMYK", "YCbCr")
        yield np.atleast_3d(
            np.asarray(picture.convert("RGB") if is_other_colour_space else picture)
        )

    def read_palette(self) -> NDArray[np.uint8] | None:
        if self._picture.mode != "P":
            return None
        ramp = self._picture.resize((256, 1), PIL.Image.Resampling.NEAREST)  # keeps the palette
        ramp.frombytes(bytes(range(256)))
        return np.asarray(ramp.convert("RGBA"))[0]
