"""Features of a candidate unit: a circular patch, its moments, texture and probabilities."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from skimage import measure

from ftu.data.images.pixels import Image, fill_unscanned_background
from ftu.data.labels.units import UnitMap
from ftu.data.resampling import compute_resampled_shape, resize_array

_PATCH_SIZE = 24
_PATCH_RADIUS = 1.5  # a patch's radius, in radii of its unit
_MEAN_SHIFT_STEPS = 3
_LAWS = np.array([(1, 4, 6, 4, 1), (-1, -2, 0, 2, 1), (-1, 0, 2, 0, -1), (1, -4, 6, -4, 1)], "f4")
_Y, _X = np.mgrid[-1 : 1 : _PATCH_SIZE * 1j, -1 : 1 : _PATCH_SIZE * 1j]
_CIRCLE_MASK = np.hypot(_Y, _X) <= 1
_FEATURE_COUNT = 19
PEAK_COLUMN = 0
"""The column that holds the network's highest probability in the unit."""


class Candidates(NamedTuple):
    patches: NDArray[np.float32]
    """(n, pixels): zero mean and unit length, so that a dot product is their correlation."""
    features: NDArray[np.float32]
    """(n, features)"""


def describe_units(
    image: Image,
    pixel_size: float,
    patch_pixel_size: float,
    units: UnitMap,
    probabilities: NDArray[Any],
) -> Candidates:
    """Return the patches and features of all units, from the image at `patch_pixel_size`."""
    grid_pixel_size = pixel_size * image.shape[1] / units.shape[1]
    image = resize_array(
        image, compute_resampled_shape(image.shape[:2], pixel_size, patch_pixel_size)
    )
    grey = cv2.cvtColor(fill_unscanned_background(image, resampled=True)[0], cv2.COLOR_RGB2GRAY)
    darkness, scale = 255 - grey.astype(np.float32), image.shape[1] / units.shape[1]
    values = resize_array(probabilities.astype(np.float32), units.shape)
    patches, rows, max_probability = [], [], max(float(values.max()), 1e-6)
    for unit in measure.regionprops(units, values):
        radius = max(_PATCH_RADIUS * scale * unit.equivalent_diameter_area / 2, 2)
        centre = _apply_mean_shift(
            darkness, (np.array(unit.centroid[::-1]) + 0.5) * scale - 0.5, radius / _PATCH_RADIUS
        )
        patch = _extract_patch(darkness, centre, radius, np.pi / 2 - unit.orientation)
        inside = patch[_CIRCLE_MASK] - patch[_CIRCLE_MASK].mean()
        patches.append(inside / (np.linalg.norm(inside) + 1e-6))
        confidence = unit.intensity_max, unit.intensity_mean, unit.intensity_max / max_probability
        shape = np.log(unit.area * grid_pixel_size**2), unit.eccentricity, *unit.moments_hu[:2]
        rows.append([*confidence, *shape, *_compute_moments(patch), *_compute_laws_energies(patch)])
    return Candidates(
        np.array(patches, np.float32).reshape(-1, np.count_nonzero(_CIRCLE_MASK)),
        np.array(rows, np.float32).reshape(-1, _FEATURE_COUNT),
    )


def compute_max_correlation(
    patches: NDArray[np.float32], bank: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return each patch's maximum correlation with `bank`, allowing a rotation by 180°."""
    oriented_bank = np.concatenate([bank, bank[:, ::-1]])
    return (patches @ oriented_bank.T).max(axis=1, initial=-1)


def _apply_mean_shift(darkness: NDArray[Any], centre: NDArray[Any], radius: float) -> NDArray[Any]:
    """Move `centre` towards the centroid of `darkness` within `radius`."""
    for _ in range(_MEAN_SHIFT_STEPS):
        mass = _extract_patch(darkness, centre, radius, 0) * _CIRCLE_MASK + 1e-6
        centre = centre + radius * np.array([(mass * _X).sum(), (mass * _Y).sum()]) / mass.sum()
    return centre


def _extract_patch(
    darkness: NDArray[Any], centre: NDArray[Any], radius: float, angle: float
) -> NDArray[Any]:
    side, (cos, sin) = 2 * _PATCH_SIZE, (np.cos(angle), np.sin(angle))
    linear = np.array([[cos, -sin], [sin, cos]]) * 2 * radius / side
    to_image = np.column_stack([linear, centre - linear @ np.full(2, (side - 1) / 2)])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    oversampled = cv2.warpAffine(
        darkness, to_image, (side, side), None, flags, cv2.BORDER_REFLECT_101
    )
    return resize_array(oversampled, (_PATCH_SIZE, _PATCH_SIZE))


def _compute_moments(patch: NDArray[Any]) -> list[float]:
    """Return the patch's radial moment, elongation and coefficient of variation."""
    mass = patch * _CIRCLE_MASK / (patch[_CIRCLE_MASK].sum() + 1e-6)
    contrast = patch[_CIRCLE_MASK].std() / (patch[_CIRCLE_MASK].mean() + 1)
    return [(mass * (_X**2 + _Y**2)).sum(), (mass * (_X**2 - _Y**2)).sum(), contrast]


def _compute_laws_energies(patch: NDArray[Any]) -> list[float]:
    """Return Laws' texture energies, normalised by the patch's contrast."""
    pairs = [
        (first, second) for index, first in enumerate(_LAWS) for second in _LAWS[max(index, 1) :]
    ]
    scaled = patch / (patch[_CIRCLE_MASK].std() + 1)
    responses = (
        np.abs(cv2.sepFilter2D(scaled, -1, first, second))
        + np.abs(cv2.sepFilter2D(scaled, -1, second, first))
        for first, second in pairs
    )
    return [np.log1p(response[_CIRCLE_MASK].mean()) for response in responses]
