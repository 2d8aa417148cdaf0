"""Mask images: binary or numbered, in any colours, with exact or soft edges."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ftu import rle
from ftu.data.images.files import open_image
from ftu.data.images.pixels import remove_alpha
from ftu.data.images.reader import ImageReader
from ftu.errors import InputError

Background = Literal["black", "white"]

_BAND_PIXELS = 2**23
_MIN_BAND_ROWS = 32
_MIN_CONTRAST = 40  # levels of 255; compression noise stays below this
_SMOOTH_KERNEL, _MAX_SMOOTH_RANGE = np.ones((5, 5), np.uint8), 16
_CHANNEL_BITS = 16


class _ValueCounts(NamedTuple):
    """The number of pixels of each packed colour."""

    total: Counter[int]
    interior: Counter[int]
    """Pixels that are equal to their four neighbours."""
    border: Counter[int]


class MaskImage:
    """A mask file, read in bands so that a whole slide's mask is never held in memory."""

    def __init__(self, path: Path, shape: rle.Shape) -> None:
        self.path, self.shape = path, shape
        with open_image(path) as reader:
            actual, self._is_lossy = reader.shapes[0], reader.is_lossy
            self._palette = _read_informative_palette(reader)
            has_orientation = 1 < reader.orientation <= 8
        if has_orientation:
            raise InputError(f"{path} has an orientation tag; save it again without the tag")
        if actual != shape:
            raise InputError(
                f"{path} is {actual[0]} high and {actual[1]} wide, "
                f"but its image is {shape[0]} and {shape[1]}"
            )
        self._channel_count, self._white_level = 1, 255
        self._counts = self._count_values()

    def read_intervals(self, background: Background | None = None) -> rle.Intervals:
        """Return the foreground. By default, the background colour is inferred."""
        colour = self._choose_background(background)
        if threshold := self._choose_soft_threshold(colour):
            masks = (
                (top, self._compute_contrast(band, colour) >= threshold)
                for top, band in self._read_bands()
            )
        else:
            self._check_no_void_border(colour)
            masks = ((top, _pack_colours(band) != colour) for top, band in self._read_bands())
        return rle.union([rle.embed_mask(mask, top, 0, self.shape[0]) for top, mask in masks])

    @property
    def is_numbered(self) -> bool:
        """Whether it has several exact foreground values, which can separate touching units."""
        background = self._counts.border.most_common(1)[0][0]
        return len(self._counts.total) > 2 and not self._choose_soft_threshold(background)

    def sample_values(self, shape: rle.Shape) -> NDArray[np.int64]:
        """Return each pixel's packed colour, sampled on a grid of `shape`."""
        rows, columns = map(compute_nearest_indices, shape, self.shape)
        parts = [
            _pack_colours(band[rows[(rows >= top) & (rows < top + len(band))] - top][:, columns])
            for top, band in self._read_bands()
        ]
        return np.concatenate(parts).astype(np.int64)

    def _read_bands(self) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield each band's first row and its displayed colours (rows, width, channels)."""
        with open_image(self.path) as reader:
            top = 0
            for samples in reader.read_samples(max(_BAND_PIXELS, _MIN_BAND_ROWS * self.shape[1])):
                displayed = (
                    samples
                    if self._palette is None
                    else self._palette[
                        samples[..., 0]
                        .view(f"u{samples.itemsize}")
                        .clip(max=len(self._palette) - 1)
                    ]
                )
                yield top, _composite_on_black(displayed)
                top += len(samples)

    def _count_values(self) -> _ValueCounts:
        counts = _ValueCounts(Counter(), Counter(), Counter())
        for top, band in self._read_bands():
            self._channel_count = band.shape[2]
            self._white_level = 2**16 - 1 if band.dtype == np.uint16 else 255
            values = _pack_colours(band)
            centre, is_interior = values[1:-1, 1:-1], np.ones_like(values[1:-1, 1:-1], bool)
            for shifted in (
                values[:-2, 1:-1],
                values[2:, 1:-1],
                values[1:-1, :-2],
                values[1:-1, 2:],
            ):
                is_interior &= centre == shifted
            edges = [values[:, 0], values[:, -1]]
            edges += [
                values[row]
                for row, limit in ((0, 0), (-1, self.shape[0] - len(band)))
                if top == limit
            ]
            for counter, pixels in zip(
                counts, (values, centre[is_interior], np.concatenate(edges)), strict=True
            ):
                counter.update(_count_runs(pixels.ravel()))
        return counts

    def _choose_background(self, requested: Background | None) -> int:
        white = self._pack_grey(self._white_level)
        if requested:
            return 0 if requested == "black" else white
        total, _, border = self._counts
        dominant = border.most_common(1)[0][0]
        border_share, area_share = (
            self._compute_share(counts, dominant) for counts in (border, total)
        )
        if self._compute_share(border, 0) > 0.5:
            return 0
        stored_zero = (
            0
            if self._palette is None
            else _pack_colours(_composite_on_black(self._palette[None]))[0, 0]
        )
        if not self._compute_share(total, 0):
            if area_share < 1 and border_share > 0.5:
                return dominant
        elif stored_zero:
            if dominant == stored_zero and border_share > 0.75:
                return dominant
        elif border_share < 0.9 or area_share < 0.5:
            return 0
        raise InputError(
            f"{self.path} has an ambiguous background: {border_share:.0%} of its border and "
            f"{area_share:.0%} of its pixels have one colour that is not black; "
            "pass --background black or --background white"
        )

    def _choose_soft_threshold(self, background: int) -> float | None:
        """Return half the faintest unit's contrast if the edges are soft, else None."""
        total, interior, _ = self._counts
        foreground = total.keys() - {background}
        if not foreground or not (
            self._is_lossy or 2 * len(foreground - interior.keys()) >= len(foreground) > 1
        ):
            return None
        histogram, max_contrast = np.zeros(256, np.int64), 0
        for _, band in self._read_bands():
            contrast = self._compute_contrast(band, background)
            is_smooth = (
                cv2.morphologyEx(contrast, cv2.MORPH_GRADIENT, _SMOOTH_KERNEL) <= _MAX_SMOOTH_RANGE
            )
            histogram += np.bincount(
                contrast[is_smooth & (contrast >= _MIN_CONTRAST)], minlength=256
            )
            max_contrast = max(max_contrast, int(contrast.max()))
        if histogram.any():
            return int(histogram.cumsum().searchsorted(0.02 * histogram.sum())) / 2
        if not self._is_lossy:
            return None  # small unit numbers, not the levels of a blurred edge
        if max_contrast < _MIN_CONTRAST:
            raise InputError(
                f"{self.path} is lossy and its contrast is only {max_contrast} of 255, so its "
                "values are corrupt; save the mask as PNG"
            )
        return max_contrast / 2

    def _check_no_void_border(self, background: int) -> None:
        total, interior, _ = self._counts
        white = self._pack_grey(self._white_level)
        foreground_count = total.total() - total[background]
        is_thin = total[white] > 0.02 * foreground_count and not interior[white]
        if white != background and is_thin and interior.keys() - {background}:
            raise InputError(
                f"{self.path} has thin lines of the value 255 beside other values, which may mean "
                "'ignore' or 'unit'; set them to the background's or a unit's value"
            )

    def _compute_share(self, counts: Counter[int], colour: int) -> float:
        """Return the share of `counts` with `colour`, up to compression noise in a lossy file."""
        if not self._is_lossy:
            return counts[colour] / counts.total()
        contrast = self._compute_contrast(self._unpack_colours(list(counts))[None], colour)[0]
        return sum(compress(counts.values(), contrast < _MIN_CONTRAST)) / counts.total()

    def _compute_contrast(self, band: NDArray[Any], background: int) -> NDArray[np.uint8]:
        """Return each pixel's largest channel difference from `background`, as 0 to 255."""
        difference = np.abs(band.astype(np.int32) - self._unpack_colours([background])[0]).max(
            axis=2
        )
        return (difference // (self._white_level // 255)).clip(max=255).astype(np.uint8)

    def _pack_grey(self, level: int) -> int:
        return int(_pack_colours(np.full((1, 1, self._channel_count), level))[0, 0])

    def _unpack_colours(self, values: Sequence[int]) -> NDArray[np.int32]:
        channels = np.array(values, np.int64)[:, None] >> _CHANNEL_BITS * np.arange(
            self._channel_count
        )
        return (channels % 2**_CHANNEL_BITS if self._channel_count > 1 else channels).astype(
            np.int32
        )


def compute_nearest_indices(new_length: int, length: int) -> NDArray[np.int64]:
    return ((np.arange(new_length) + 0.5) * length / new_length).astype(np.int64)


def _read_informative_palette(reader: ImageReader) -> NDArray[np.uint8] | None:
    """Return the palette, unless it gives a used index the same colour as index 0."""
    if (palette := reader.read_palette()) is None:
        return None
    used = {
        index
        for band in reader.read_samples(_BAND_PIXELS)
        for index in _count_runs(band[..., 0].ravel())
    }
    hides_index = 0 in used and any(
        index and (palette[int(index)] == palette[0]).all() for index in used
    )
    return None if hides_index else palette


def _composite_on_black(samples: NDArray[Any]) -> NDArray[Any]:
    """Return integer colours without alpha. A black mask with alpha is defined by that alpha."""
    if samples.dtype.kind in "bf":
        rle.convert_to_mask(samples)  # rejects probabilities
        return (
            samples.astype(np.int32) if samples.dtype.kind == "f" else (samples > 0) * np.uint8(255)
        )
    colours = remove_alpha(samples)
    if samples.shape[2] % 2 or (alpha := samples[..., -1:]).min() == np.iinfo(samples.dtype).max:
        return colours
    is_black = ~colours.any(axis=2, keepdims=True)
    if (is_black | (alpha == 0)).all():
        return np.repeat(alpha, colours.shape[2], axis=2)
    return np.where(alpha > alpha.max() // 2, colours, 0).astype(samples.dtype)


def _pack_colours(band: NDArray[Any]) -> NDArray[Any]:
    if band.shape[2] == 1:
        return band[..., 0]
    red, green, blue = (band[..., channel].astype(np.int64) for channel in range(3))
    return red | green << _CHANNEL_BITS | blue << 2 * _CHANNEL_BITS


def _count_runs(values: NDArray[Any]) -> dict[int, int]:
    """Count each value. A mask has long runs, so this is much faster than `np.unique` alone."""
    if not len(values):
        return {}
    starts = np.append(0, np.flatnonzero(values[1:] != values[:-1]) + 1)
    unique, inverse = np.unique(values[starts], return_inverse=True)
    counts = np.bincount(inverse, np.diff(starts, append=len(values))).astype(np.int64)
    return dict(zip(unique.tolist(), counts.tolist(), strict=True))
