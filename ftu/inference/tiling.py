"""Sliding-window inference over an image of any size."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftu.config import STRIDE

ProbabilityMap = NDArray[np.float32]
"""(height, width)"""

_MAX_LUMEN_WIDTH = 750  # microns
_MAX_GLASS_RANGE = 12  # levels


def predict_tiled(
    predict: Callable[[NDArray[Any]], ProbabilityMap],
    image: NDArray[Any],
    tile_size: int,
    overlap: float,
    min_side: int = STRIDE,
    multiple: int = STRIDE,
    should_skip: Callable[[NDArray[Any]], bool] = lambda _: False,
) -> ProbabilityMap:
    """Apply `predict` to a (height, width, channels) image, in blended tiles if necessary.

    Tile sides are multiples of `multiple` from `min_side` to `tile_size`; a smaller image is
    reflection-padded. Neighbouring tiles overlap by at least `overlap` of a side. With several
    tiles, those for which `should_skip` is true are predicted as 0.
    """
    height, width = image.shape[:2]
    (tile_height, tops), (tile_width, lefts) = (
        compute_tile_offsets(length, tile_size, overlap, min_side, multiple)
        for length in (height, width)
    )
    if tile_height > height or tile_width > width:
        padding = ((0, max(tile_height - height, 0)), (0, max(tile_width - width, 0)), (0, 0))
        image = np.pad(image, padding, "reflect")
    if len(tops) == len(lefts) == 1:
        return predict(image)[:height, :width]

    blended = np.zeros(image.shape[:2], np.float32)
    row_weights, column_weights = (
        _compute_blending_weights(tops, tile_height),
        _compute_blending_weights(lefts, tile_width),
    )
    for top, left in product(tops, lefts):
        window = np.s_[top : top + tile_height, left : left + tile_width]
        if not should_skip(image[window]):
            blended[window] += predict(image[window]) * np.outer(
                row_weights[top], column_weights[left]
            )
    return blended[:height, :width]


def is_glass(tile: NDArray[np.uint8], pixel_size: float) -> bool:
    """Return whether a tile is uniform in colour and wider than any FTU's lumen."""
    if min(tile.shape[:2]) * pixel_size < _MAX_LUMEN_WIDTH:
        return False
    # Axis 0 first: numpy reduces whole rows far faster than single pixels.
    return bool((tile.max(0).max(0) - tile.min(0).min(0)).max() <= _MAX_GLASS_RANGE)


def compute_tile_offsets(
    length: int, tile_size: int, overlap: float, min_side: int, multiple: int
) -> tuple[int, list[int]]:
    """Return the minimal side and the offsets of the fewest tiles that cover `length`."""
    tile_count = max(math.ceil((length / tile_size - overlap) / (1 - overlap)), 1)
    side = math.ceil(length / (tile_count - (tile_count - 1) * overlap) / multiple) * multiple
    side = min(max(side, min_side), tile_size)
    return side, np.linspace(0, max(length - side, 0), tile_count).round().astype(int).tolist()


def _compute_blending_weights(offsets: list[int], side: int) -> dict[int, NDArray[np.float32]]:
    """Return each tile's Hann weights along one axis, normalised to sum to 1."""
    taper = np.hanning(side + 2)[1:-1].astype(np.float32)
    total = np.zeros(offsets[-1] + side, np.float32)
    for offset in offsets:
        total[offset : offset + side] += taper
    return {offset: taper / total[offset : offset + side] for offset in offsets}
