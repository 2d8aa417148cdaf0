"""Steps that keep or remove whole connected components."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from ftu.data.images.pixels import select_seeded_components
from ftu.registry import register_postprocess
from ftu.rle import Mask

_EIGHT_CONNECTED = np.ones((3, 3), bool)


@register_postprocess("remove_small_objects")
def remove_small_objects(
    mask: Mask, _probabilities: NDArray[np.float32], pixel_size: float, *, min_area: float
) -> Mask:
    """Remove the components that are smaller than `min_area` µm²."""
    if not min_area >= 0:
        raise ValueError(f"min_area must be 0 or more, got {min_area}")
    components, _ = ndimage.label(mask, _EIGHT_CONNECTED)
    return mask & (np.bincount(components.ravel()) * pixel_size**2 >= min_area)[components]


@register_postprocess("fill_holes")
def fill_holes(
    mask: Mask,
    _probabilities: NDArray[np.float32],
    pixel_size: float,
    *,
    max_area: float = math.inf,
) -> Mask:
    """Fill the enclosed holes of at most `max_area` µm²."""
    if not max_area >= 0:
        raise ValueError(f"max_area must be 0 or more, got {max_area}")
    components, _ = ndimage.label(~mask)
    is_hole = np.bincount(components.ravel()) * pixel_size**2 <= max_area
    is_hole[components[[0, -1]]] = is_hole[components[:, [0, -1]]] = False
    return mask | is_hole[components]


@register_postprocess("remove_low_peak_objects")
def remove_low_peak_objects(
    mask: Mask, probabilities: NDArray[np.float32], _pixel_size: float, *, min_peak: float
) -> Mask:
    """Remove the components whose highest probability is below `min_peak`."""
    if not 0 <= min_peak <= 1:
        raise ValueError(f"min_peak must be 0 to 1, got {min_peak}")
    return select_seeded_components(mask, probabilities >= min_peak)
