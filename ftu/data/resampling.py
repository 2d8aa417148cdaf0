"""Resampling of images, masks and probabilities between pixel sizes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ftu import rle
from ftu.data.images.files import decode_whole, open_image
from ftu.data.images.pixels import Image
from ftu.errors import InputError
from ftu.rle import Mask, Shape

MAX_RESAMPLED_PIXELS = 2**29
WHOLE_SLIDE_PIXELS = 2**26  # pixels; larger images and masks are processed in bands
_BAND_PIXELS = 2**24
_LEVEL_TOLERANCE = 1.02  # a pyramid's levels are seldom exact multiples
_BLOCK_ROWS = 32


def compute_resampled_shape(shape: Shape, pixel_size: float, new_pixel_size: float) -> Shape:
    height, width = (max(round(side * pixel_size / new_pixel_size), 1) for side in shape)
    if height * width > MAX_RESAMPLED_PIXELS:
        raise InputError(
            f"{shape[0]} x {shape[1]} pixels of {pixel_size:g} µm would be {height} x {width} for "
            f"the model, over the limit of {MAX_RESAMPLED_PIXELS:,} pixels; check pixel_size"
        )
    return height, width


class ScaledImage(NamedTuple):
    image: Image
    pixel_size: float
    full_shape: Shape
    """The file's shape, which may be larger than that of `image`."""


def read_at_resolution(path: Path, pixel_size: float, target_pixel_size: float) -> ScaledImage:
    """Read an image at its own pixel size or, for a whole slide, at `target_pixel_size`.

    A whole slide is read in bands, from the coarsest pyramid level with enough resolution.
    """
    with open_image(path) as file:
        shape = file.shapes[0]
        new_shape = compute_resampled_shape(
            shape, pixel_size, target_pixel_size
        )  # checks the limit
        if shape[0] * shape[1] <= WHOLE_SLIDE_PIXELS or target_pixel_size <= pixel_size:
            return ScaledImage(decode_whole(file), pixel_size, shape)
        level = max(
            index
            for index, level_shape in enumerate(file.shapes)
            if level_shape[1] * _LEVEL_TOLERANCE >= new_shape[1]
        )
        bands = file.read_bands(level, _BAND_PIXELS)
        return ScaledImage(
            downsample_bands(bands, file.shapes[level], new_shape), target_pixel_size, shape
        )


def fit_shape_within(shape: Shape, max_side: int) -> Shape:
    """Return `shape`, scaled down if necessary so that no side exceeds `max_side`."""
    return compute_resampled_shape(shape, min(max_side / max(shape), 1), 1)


def create_thumbnail(image: Image, side: int = 512) -> Image:
    return resize_array(image, fit_shape_within(image.shape[:2], side))


def resize_array(pixels: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Resize (height, width) or (height, width, channels): by area down, bilinear up."""
    if pixels.shape[:2] == shape:
        return pixels
    if pixels.ndim == 3 and pixels.dtype == np.uint8 and pixels.shape[0] >= 4 * shape[0]:
        return downsample_bands([pixels], pixels.shape[:2], shape)
    shrinking = shape[0] * shape[1] < pixels.shape[0] * pixels.shape[1]
    method = cv2.INTER_AREA if shrinking else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(pixels, shape[::-1], interpolation=method))


def downsample_bands(bands: Iterable[Image], shape: Shape, new_shape: Shape) -> Image:
    """Downsample an image of `shape` by area averaging, from its bands in top-down order.

    Merging rows before columns is two to three times as fast as OpenCV's 2-D resize.
    """
    (height, width), (new_height, new_width) = shape, new_shape
    edges = np.arange(new_height + 1) * height / new_height
    starts, stops = edges[:-1].astype(int), np.ceil(edges[1:]).astype(int)
    row_edges = starts[:, None] + np.arange((stops - starts).max() + 1)
    weights = np.diff(row_edges.clip(edges[:-1, None], edges[1:, None])) * new_height / height
    weights = weights.astype(np.float32)

    parts, finished_rows, top = [], 0, 0
    buffered_rows: NDArray[np.uint8] = np.empty((0, 0), np.uint8)
    for band in bands:
        rows = band.reshape(len(band), -1)
        buffered_rows = np.concatenate([buffered_rows, rows]) if len(buffered_rows) else rows
        available_rows = int(np.searchsorted(stops, top + len(buffered_rows), "right"))
        for first in range(finished_rows, available_rows, _BLOCK_ROWS):
            block = range(first, min(first + _BLOCK_ROWS, available_rows))
            merged = np.empty((len(block), rows.shape[1]), np.float32)
            for merged_row, row in zip(merged, block, strict=True):
                sources = buffered_rows[starts[row] - top : stops[row] - top]
                np.dot(weights[row, : len(sources)], sources.astype(np.float32), out=merged_row)
            resized_block = resize_array(
                merged.reshape(len(block), width, -1), (len(block), new_width)
            )
            parts.append(cv2.convertScaleAbs(resized_block))
        finished_rows = available_rows
        buffered_rows, top = (
            buffered_rows[int(edges[finished_rows]) - top :],
            int(edges[finished_rows]),
        )
    return np.concatenate(parts)


def resample_mask_fraction(
    intervals: rle.Intervals, shape: Shape, new_shape: Shape
) -> NDArray[np.uint8]:
    """Return each new pixel's foreground fraction as 0 to 255, in bands for a whole slide."""
    height, width = shape
    if height * width <= WHOLE_SLIDE_PIXELS:
        return resize_array(rle.draw(intervals, shape).T * np.uint8(255), new_shape[::-1]).T
    step = max(_BAND_PIXELS // height, 1)
    bands = (
        rle.draw_columns(intervals, height, range(left, min(left + step, width))).T * np.uint8(255)
        for left in range(0, width, step)
    )
    return downsample_bands(bands, shape[::-1], new_shape[::-1]).T


def resize_mask(mask: Mask, shape: Shape) -> Mask:
    # A decoded mask is in Fortran order.
    return resize_array(mask.T * np.uint8(255), shape[::-1]).T > 127


def average_maps(maps: Sequence[NDArray[Any]], weights: Sequence[float]) -> NDArray[np.float16]:
    """Return the weighted mean of one image's probability maps, at the finest resolution."""
    if len(maps) == 1:
        return maps[0].astype(np.float16)
    finest_shape = max(maps, key=np.size).shape
    mean = np.zeros(finest_shape, np.float32)
    for probabilities, weight in zip(maps, weights, strict=True):
        mean += resize_array(probabilities.astype(np.float32, copy=False), finest_shape) * (
            weight / sum(weights)
        )
    return mean.astype(np.float16)  # as stored out of fold, so that both give the same mask
