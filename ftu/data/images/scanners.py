"""Scanners' own formats, read with OpenSlide."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from ftu.data.images.pixels import Image, convert_to_rgb
from ftu.data.images.reader import ImageReader, PixelSize
from ftu.errors import InputError

SCANNER_SUFFIXES = (".mrxs", ".vms", ".vmu", ".svslide", ".czi", ".dcm")
"""Formats that are not TIFF. All but `.czi` and `.svslide` refer to files beside them."""
_MIN_BAND_ROWS = 256  # about one row of tiles, so that few tiles are decoded twice


def needs_openslide(tiff: tifffile.TiffFile, path: Path) -> bool:
    """Return whether a TIFF has a scanner's layout. The competition's TIFFs never do."""
    page = tiff.pages.first
    is_ventana = page.is_bif or "<iScan" in str(page.tags.valueof("XMP", ""))
    is_aperio = page.is_svs and page.is_tiled and path.suffix.lower() == ".svs"
    is_trestle = page.software.startswith("MedScan")
    return is_ventana or is_aperio or is_trestle or page.is_scn or page.is_ndpi or page.is_philips


@contextmanager
def open_scanner_image(path: Path) -> Iterator["OpenSlideReader"]:
    import openslide  # not needed, and not assumed, in a Kaggle kernel

    try:
        slide = openslide.OpenSlide(path.resolve())  # companion files lie beside a link's target
    except openslide.OpenSlideError as error:
        raise InputError(
            f"OpenSlide cannot open this scanner file ({error}); check that its companion files "
            "are present, or export it as an RGB OME-TIFF"
        ) from error
    with slide:
        if slide.properties.get("openslide.vendor") == "generic-tiff":
            raise InputError(
                "OpenSlide does not know this scanner's layout; export an RGB OME-TIFF"
            )
        if min(slide.dimensions) < 1:  # reading such a slide never returns
            raise InputError(
                f"OpenSlide computes the invalid size {slide.dimensions} from its tile positions; "
                "export an RGB OME-TIFF"
            )
        yield OpenSlideReader(slide)


class OpenSlideReader(ImageReader):
    """Reads the bounding box of the scanned regions, which is also what QuPath displays."""

    def __init__(self, slide: Any) -> None:
        self._slide = slide
        defaults = zip(("x", "y", "width", "height"), (0, 0, *slide.dimensions), strict=True)
        self._left, self._top, width, height = (
            int(slide.properties.get(f"openslide.bounds-{key}", value)) for key, value in defaults
        )
        self.shapes = [
            (max(round(height / factor), 1), max(round(width / factor), 1))
            for factor in slide.level_downsamples
        ]

    def read_pixel_size(self) -> PixelSize | None:
        width, height = (
            float(self._slide.properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy"
        )
        return (width, height or width) if width else None

    def read_bands(self, level: int, band_pixels: int) -> Iterator[Image]:
        height, width = self.shapes[level]
        step, factor = (
            max(band_pixels // width, _MIN_BAND_ROWS),
            self._slide.level_downsamples[level],
        )
        for top in range(0, height, step):
            origin = self._left, self._top + round(top * factor)
            region = self._slide.read_region(origin, level, (width, min(step, height - top)))
            yield convert_to_rgb(np.asarray(region))
