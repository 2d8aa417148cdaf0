"""The simulated view: a training slide cropped, restained and at the private source's pixel size.

Restaining maps each pixel's brightness rank to a palette. Training augmentation mixes optical
densities instead, so a model cannot score well here by having learned the transform.
"""

import math
import zlib

import cv2
import numpy as np

from ftu import rle
from ftu.data.images.pixels import Image, fill_unscanned_background
from ftu.data.resampling import compute_resampled_shape, resize_array, resize_mask
from ftu.data.slides import Label

Window = tuple[slice, slice]

_CROP_FRACTION = 0.7  # the square inside a round core: HuBMAP's images are mostly tissue
_MAX_CROP_WIDTH = 1500  # microns
_GLASS_MARGIN = 12  # grey levels below the brightest that still count as glass
_RANKS = (0, 0.15, 0.6, 1)
_PALETTES = (  # from nuclei to the palest tissue, chosen by eye from how the stains look
    ((50, 15, 90), (130, 45, 140), (195, 105, 180), (235, 205, 230)),  # PAS
    ((55, 30, 105), (150, 80, 155), (220, 135, 180), (245, 215, 228)),  # H&E
)
_GLASS_COLOUR = (240, 238, 242)


def simulate_image(image: Image, label: Label, pixel_size: float) -> Image:
    """Return the deterministic simulated image at `pixel_size`, aligned with `simulate_label`."""
    label = label.reduce_whole_slide()
    return resize_array(
        crop_and_restain(image, label),
        _compute_simulated_shape(_choose_window(label), label, pixel_size),
    )


def crop_and_restain(image: Image, label: Label) -> Image:
    """Return the simulated image at the resolution of `image`, not at that of the label."""
    label = label.reduce_whole_slide()
    rows, columns = (
        slice(
            axis_slice.start * output_side // input_side,
            math.ceil(axis_slice.stop * output_side / input_side),
        )
        for axis_slice, output_side, input_side in zip(
            _choose_window(label), image.shape, label.shape, strict=False
        )
    )
    rng = np.random.default_rng(zlib.crc32(label.id.encode()))
    return _restain_window(fill_unscanned_background(image)[0], (rows, columns), rng)


def simulate_label(label: Label, pixel_size: float) -> Label:
    label = label.reduce_whole_slide()
    window = _choose_window(label)
    shape = _compute_simulated_shape(window, label, pixel_size)
    intervals = rle.find_intervals(resize_mask(label.draw_mask()[window], shape))
    return Label(label.id, label.organ, shape, pixel_size, intervals)


def _compute_simulated_shape(window: Window, label: Label, pixel_size: float) -> rle.Shape:
    height, width = (axis_slice.stop - axis_slice.start for axis_slice in window)
    return compute_resampled_shape((height, width), label.pixel_size, pixel_size)


def _choose_window(label: Label) -> Window:
    """Return the central window, moved onto an FTU if it holds under a quarter of the mask."""
    mask, max_side = label.draw_mask(), _MAX_CROP_WIDTH / label.pixel_size
    sides = [max(round(min(_CROP_FRACTION * length, max_side)), 1) for length in mask.shape]

    def centre_window(row: float, column: float) -> Window:
        top, left = (
            int(np.clip(centre - side / 2, 0, length - side))
            for centre, side, length in zip((row, column), sides, mask.shape, strict=True)
        )
        return slice(top, top + sides[0]), slice(left, left + sides[1])

    central_window = centre_window(mask.shape[0] / 2, mask.shape[1] / 2)
    if 4 * np.count_nonzero(mask[central_window]) >= np.count_nonzero(mask):
        return central_window
    column = int(mask.sum(0).argmax())
    return centre_window(int(mask[:, column].argmax()), column)


def _restain_window(image: Image, window: Window, rng: np.random.Generator) -> Image:
    grey = np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), np.uint8)
    counts = np.bincount(grey[::4, ::4].ravel(), minlength=256).cumsum()
    glass = max(int(np.searchsorted(counts, 0.98 * counts[-1])) - _GLASS_MARGIN, 0)
    ranks = (counts / max(int(counts[glass]), 1)) ** (2 ** rng.uniform(-0.5, 1))  # pale to dense
    palette = np.transpose(_PALETTES[rng.integers(len(_PALETTES))])
    colours = np.column_stack([np.interp(ranks, _RANKS, channel) for channel in palette])
    colours[glass + 1 :] = _GLASS_COLOUR
    return colours.astype(np.uint8).take(grey[window], axis=0)
