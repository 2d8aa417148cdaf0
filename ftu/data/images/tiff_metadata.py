"""The pixel size and bit depth in the metadata of a TIFF's image."""

from typing import Any

import numpy as np
import tifffile
from tifffile import TiffFile, TiffPageSeries
from tifffile.tifffile import svs_description_metadata

from ftu.data.images.reader import MICRONS_PER_INCH, PixelSize

_MICRONS_PER_UNIT = {
    **dict.fromkeys(("µm", "μm", "um", "micron", "microns", "\\u00B5m"), 1),
    **{"pm": 1e-6, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6},
}
_MICRONS_PER_RESOLUTION_UNIT = {2: MICRONS_PER_INCH, 3: 1e4, 4: 1e3, 5: 1}


def read_ome_pixels(file: TiffFile, series: TiffPageSeries) -> dict[str, Any]:
    """Return the OME `Pixels` element of `series`, or {} if the file is no OME-TIFF."""
    if series.kind != "ome" or not file.ome_metadata:
        return {}
    images = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
    images = images if isinstance(images, list) else [images]
    shape = series.keyframe.imagelength, series.keyframe.imagewidth
    elements = (image["Pixels"] for image in images)
    return next((pixels for pixels in elements if (pixels["SizeY"], pixels["SizeX"]) == shape), {})


def read_series_pixel_size(file: TiffFile, series: TiffPageSeries) -> PixelSize | None:
    """Return the pixel size from OME's, Aperio's or ImageJ's metadata, or the resolution tags."""
    page, pixels = series.keyframe, read_ome_pixels(file, series)
    width, height = (
        _parse_decimal(pixels.get(f"PhysicalSize{axis}", 0))
        * _MICRONS_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    if width not in (0, 1):  # 1 is the placeholder of many OME writers
        return width, height or width
    if page.is_svs and (
        width := _parse_decimal(svs_description_metadata(page.description).get("MPP", 0))
    ):
        return width, width
    unit = _MICRONS_PER_RESOLUTION_UNIT.get(page.resolutionunit, 0)
    unit = unit or _MICRONS_PER_UNIT.get((file.imagej_metadata or {}).get("unit", ""), 0)
    resolutions = (page.tags.valueof(f"{axis}Resolution", (0, 0)) for axis in "XY")
    width, height = (unit * length / count if count else 0 for count, length in resolutions)
    return (width, height or width) if width else None


def read_stated_bit_depth(file: TiffFile, series: TiffPageSeries) -> int:
    max_value = int(np.max(series.keyframe.tags.valueof("MaxSampleValue", 0)))
    return int(read_ome_pixels(file, series).get("SignificantBits") or max_value.bit_length() or 16)


def _parse_decimal(value: object) -> float:
    """Parse a number that a scanner wrote with its locale's decimal mark."""
    return float(str(value).replace(",", "."))
