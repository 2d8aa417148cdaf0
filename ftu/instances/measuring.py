"""Measuring and outlining units."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from skimage import measure

from ftu.data.labels.units import UnitMap
from ftu.rle import Mask, Shape

ClosedRing = list[list[float]]
"""A closed line of [x, y], where (0, 0) is the top left corner of the first pixel."""


class Measurements(NamedTuple):
    centroid_x_px: float
    centroid_y_px: float
    area_um2: float
    major_axis_um: float
    minor_axis_um: float
    orientation_degrees: float
    """Of the major axis, anticlockwise from the horizontal as displayed: 0 to 180."""


class Unit(NamedTuple):
    measurements: Measurements
    number: int
    """Its value in the `UnitMap`."""
    polygons: list[list[ClosedRing]]
    """For each connected component, its exterior and then any holes."""


def measure_units(units: UnitMap, shape: Shape, pixel_size: float) -> list[Unit]:
    """Return the units from left to right. `units` may be coarser than the image of `shape`."""
    scale, measured = np.divide(shape, units.shape), []
    for region in measure.regionprops(units, spacing=tuple(scale)):
        centroid_y, centroid_x = region.centroid + scale / 2
        values = (
            centroid_x,
            centroid_y,
            region.area * pixel_size**2,
            region.axis_major_length * pixel_size,
            region.axis_minor_length * pixel_size,
            round(math.degrees(region.orientation) + 90, 2) % 180,
        )
        top, left = region.bbox[:2]
        polygons = [
            _trace_rings(
                component.image, (left + component.bbox[1], top + component.bbox[0]), scale[::-1]
            )
            for component in measure.regionprops(measure.label(region.image))
        ]
        measured.append(
            Unit(
                Measurements(*(round(float(value), 2) for value in values)), region.label, polygons
            )
        )
    return sorted(measured)


def _trace_rings(component: Mask, origin: tuple[int, int], scale: NDArray[Any]) -> list[ClosedRing]:
    rings = []
    # The topmost contour comes first, and that is the exterior.
    for contour in measure.find_contours(np.pad(component, 1), 0.5, fully_connected="high"):
        points = contour[:-1, ::-1] + origin - 0.5
        is_collinear = (np.roll(points, 1, axis=0) + np.roll(points, -1, axis=0) == 2 * points).all(
            1
        )
        vertices = (points[~is_collinear] * scale).round(2).tolist()
        rings.append([*vertices, vertices[0]])
    return rings
