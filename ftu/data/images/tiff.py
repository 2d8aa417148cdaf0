"""TIFF files, read with tifffile in bands of rows."""

import math
import re
from collections.abc import Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPageSeries

from ftu.data.images.pixels import Image, convert_to_rgb, infer_bit_depth, remove_alpha
from ftu.data.images.reader import (
    ImageReader,
    PixelSize,
    check_pixel_count,
    is_plausible_pixel_size,
)
from ftu.data.images.tiff_metadata import (
    read_ome_pixels,
    read_series_pixel_size,
    read_stated_bit_depth,
)
from ftu.errors import InputError
from ftu.rle import MAX_PIXELS, Shape

_JPEG_COMPRESSIONS = (
    COMPRESSION.JPEG,
    COMPRESSION.OJPEG,
    COMPRESSION.JPEG_LOSSY,
    COMPRESSION.ALT_JPEG,
)
_SUPPORTED_PHOTOMETRICS = ("RGB", "MINISBLACK", "MINISWHITE", "PALETTE", "YCBCR")
_CHROMA_STEP_OFFSET = 46  # of the chroma subsampling factor in a JPEG 2000 codestream
_SAMPLE_PIXELS = 2**20
_AUXILIARY_IMAGE_NAME = re.compile("label|macro|overview|preview|thumbnail", re.IGNORECASE)


_StoredBand = tuple[NDArray[Any], list[tuple[slice, slice]]]
"""Stored values (rows, width, samples), and the windows for which the file has no tile."""


class TiffReader(ImageReader):
    """Reads the largest image of a file that may also hold an overview and a label."""

    def __init__(self, file: TiffFile) -> None:
        self._file = file
        self._series, *other_series = sorted(file.series, key=_count_pixels, reverse=True)
        self._levels, self._page = self._series.levels, self._series.keyframe
        self.shapes = list(map(_get_shape, self._levels))
        self.orientation = int(self._page.tags.valueof("Orientation", 1))
        self.is_lossy = self._page.compression in _JPEG_COMPRESSIONS
        check_pixel_count(self.shapes[0], MAX_PIXELS)
        if any(map(self._is_second_scan, other_series)):
            raise InputError(
                "it holds several images of scanned regions; save each in its own file"
            )
        _check_single_image(self._series)
        if "S" not in self._series.axes and self._series.size > _count_pixels(self._series):
            self._check_brightfield()

    def read_pixel_size(self) -> PixelSize | None:
        return read_series_pixel_size(self._file, self._series)

    def read_palette(self) -> NDArray[np.uint8] | None:
        page = self._page
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            return convert_to_rgb(page.colormap.T[None])[0]
        if page.photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample <= 8:
            return np.linspace(255, 0, 2**page.bitspersample).astype(np.uint8)[:, None]
        return None

    def _is_second_scan(self, series: TiffPageSeries) -> bool:
        """Return whether `series` is too large or too fine to be an overview or a label."""
        if 2 * _count_pixels(series) > _count_pixels(self._series):
            return True
        sizes = self.read_pixel_size(), read_series_pixel_size(self._file, series)
        if not (sizes[0] and sizes[1]) or _AUXILIARY_IMAGE_NAME.search(series.name):
            return False
        (height, width), (main_height, main_width) = _get_shape(series), self.shapes[0]
        # Some writers copy the scan's resolution tags to its thumbnail.
        is_thumbnail = series.kind != "ome" and abs(width * main_height / main_width - height) <= 1
        is_fine = is_plausible_pixel_size(sizes[1][0]) and sizes[1][0] <= 2.1 * sizes[0][0]
        return is_fine and not is_thumbnail

    def _check_brightfield(self) -> None:
        """Reject a three-channel stack that is fluorescence, and not planar RGB."""
        channels = read_ome_pixels(self._file, self._series).get("Channel", [])
        has_fluorophore = re.search("Fluor|Wavelength|DAPI|Hoechst|FITC", str(channels))
        series = self._levels[-1]
        height = _get_shape(series)[0]
        step = _get_band_height(series, _SAMPLE_PIXELS)
        top = height // 2 // step * step
        samples, _ = self._read_stored_band(series, range(top, min(top + step, height)))
        nonzero_samples = samples[samples.any(axis=2)]
        # In brightfield, glass and pale tissue are bright in all three channels at once.
        is_dark = len(nonzero_samples) and np.percentile(
            nonzero_samples.min(axis=1), 90
        ) < 0.2 * np.percentile(nonzero_samples, 99.9)
        if has_fluorophore or is_dark:
            raise InputError("it holds fluorescence channels; expected a brightfield RGB image")

    def read_bands(self, level: int, band_pixels: int) -> Iterator[Image]:
        series, bits = self._levels[level], self._page.bitspersample
        if series.dtype == np.uint16 and self._page.photometric != PHOTOMETRIC.PALETTE:
            # All bands need the same scale, so a first pass finds the maximum.
            max_value = max(
                remove_alpha(band).max() for band, _ in self._read_stored_bands(series, band_pixels)
            )
            bits = infer_bit_depth(
                int(max_value), min(bits, read_stated_bit_depth(self._file, self._series))
            )
        for samples, missing in self._read_stored_bands(series, band_pixels):
            image = self._convert_to_rgb(samples, bits, series.keyframe)
            for window in missing:
                image[window] = 0
            yield image

    def read_samples(self, band_pixels: int) -> Iterator[NDArray[Any]]:
        return (band for band, _ in self._read_stored_bands(self._levels[0], band_pixels))

    def _read_stored_bands(self, series: TiffPageSeries, band_pixels: int) -> Iterator[_StoredBand]:
        height, step = _get_shape(series)[0], _get_band_height(series, band_pixels)
        for top in range(0, height, step):
            yield self._read_stored_band(series, range(top, min(top + step, height)))

    def _read_stored_band(self, series: TiffPageSeries, rows: range) -> _StoredBand:
        missing: list[tuple[slice, slice]] = []
        planes = [plane for page in series.pages for plane in self._read_rows(page, rows, missing)]
        samples = planes[0] if len(planes) == 1 else np.dstack(planes)
        extra = series.keyframe.extrasamples
        has_padding = extra and extra[0] == EXTRASAMPLE.UNSPECIFIED and samples.shape[2] != 3
        return (remove_alpha(samples) if has_padding else samples), missing

    def _read_rows(
        self, page: Any, rows: range, missing: list[tuple[slice, slice]]
    ) -> NDArray[Any]:
        """Return one page's `rows` as (planes, rows, width, samples), and extend `missing`."""
        keyframe, handle = page.keyframe, self._file.filehandle
        planes, _, height, width, samples = keyframe.shaped
        offsets, sizes = page.dataoffsets, page.databytecounts
        if keyframe.is_memmappable:  # avoids a copy
            dtype = keyframe.dtype.newbyteorder(self._file.byteorder)
            stored = handle.memmap_array(dtype, (planes, height, width, samples), offsets[0])
            return np.asarray(stored[:, rows.start : rows.stop], keyframe.dtype)
        tile_height, tile_width = (
            keyframe.tilelength or keyframe.rowsperstrip,
            keyframe.tilewidth or width,
        )
        row_count, column_count = math.ceil(height / tile_height), math.ceil(width / tile_width)
        first, last = (
            rows.start // tile_height * column_count,
            math.ceil(rows.stop / tile_height) * column_count,
        )
        indices = [
            plane_index * row_count * column_count + index
            for plane_index in range(planes)
            for index in range(first, last)
        ]
        pixels = np.zeros((planes, len(rows), width, samples), keyframe.dtype)
        segment_ranges = [offsets[index] for index in indices], [sizes[index] for index in indices]
        for data, index in handle.read_segments(*segment_ranges, indices):
            _check_segment(data, sizes[index], keyframe)
            tile, (plane, _, y, x, _), _ = keyframe.decode(
                data, index, jpegtables=page.jpegtables, jpegheader=keyframe.jpegheader
            )
            window = np.s_[y - rows.start : y - rows.start + tile_height, x : x + tile_width]
            if tile is None:
                missing.append(window)
            else:
                target = pixels[plane][window]
                target[:] = tile[0, : target.shape[0], : target.shape[1]]
        return pixels

    def _convert_to_rgb(self, samples: NDArray[Any], bits: int, page: Any) -> Image:
        if page.photometric == PHOTOMETRIC.PALETTE:
            palette = convert_to_rgb(page.colormap.T[None])[0]
            return palette[samples[..., 0]]
        image = convert_to_rgb(samples, bits)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            return ~image
        if self._is_still_ycbcr(page):
            return np.asarray(cv2.cvtColor(image[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB), np.uint8)
        return image

    def _is_still_ycbcr(self, page: Any) -> bool:
        """The JPEG decoder converts to RGB; the JPEG 2000 one does if colour is subsampled."""
        if page.compression != COMPRESSION.APERIO_JP2000_YCBC:
            converted = page.compression in _JPEG_COMPRESSIONS and page.shaped[0] == 1
            return page.photometric == PHOTOMETRIC.YCBCR and not converted
        self._file.filehandle.seek(max(page.dataoffsets))
        header = self._file.filehandle.read(256)
        return header[header.find(b"\xff\x4f\xff\x51") + _CHROMA_STEP_OFFSET] == 1


def _get_shape(series: TiffPageSeries) -> Shape:
    return series.keyframe.imagelength, series.keyframe.imagewidth


def _count_pixels(series: TiffPageSeries) -> int:
    return math.prod(_get_shape(series))


def _get_band_height(series: TiffPageSeries, band_pixels: int) -> int:
    page = series.keyframe
    segment_height = 1 if page.is_memmappable else page.tilelength or page.rowsperstrip
    return max(band_pixels // page.imagewidth // segment_height, 1) * segment_height


def _check_single_image(series: TiffPageSeries) -> None:
    page = series.keyframe
    sizes = [
        (axis, length) for axis, length in zip(series.axes, series.shape, strict=True) if length > 1
    ]
    extra_axes = [(axis, length) for axis, length in sizes if axis not in "YX"]
    # Three channels, or three unnamed planes, are how HuBMAP stores red, green and blue.
    if extra_axes not in ([], [("S", 2)], [("S", 3)], [("S", 4)], [("C", 3)], [("Q", 3)]):
        raise InputError(
            f"it holds a stack of shape {series.shape} (axes {series.axes}), not one RGB image"
        )
    if (photometric := PHOTOMETRIC(page.photometric).name) not in _SUPPORTED_PHOTOMETRICS:
        raise InputError(f"its photometric interpretation is {photometric}; save as RGB")


def _check_segment(data: Any, size: int, page: Any) -> None:
    """Reject a truncated segment, which the JPEG decoder would pad with grey."""
    if data is None:
        return
    is_whole_jpeg = page.compression == COMPRESSION.JPEG and page.jpegheader is None
    if len(data) < size or (is_whole_jpeg and data.rfind(b"\xff\xd9") < data.rfind(b"\xff\xda")):
        raise InputError(f"a TIFF segment is truncated: it ends after {len(data)} bytes")
