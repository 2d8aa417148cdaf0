import numpy as np
import pytest
from hypothesis import given
from skimage import draw, measure

from ftu.config import Predict
from ftu.data.overlays import (
    FALSE_NEGATIVE_COLOUR,
    FALSE_POSITIVE_COLOUR,
    TRUE_POSITIVE_COLOUR,
    draw_errors,
)
from ftu.instances.measuring import measure_units
from ftu.instances.splitting import split_units
from ftu.metrics import ObjectCounts
from ftu.postprocessing.pipeline import Geometry
from tests.helpers import draw_disc, masks


def find_units(mask, pixel_size):
    return measure_units(measure.label(mask), mask.shape, pixel_size)


def rasterize_unit(unit, shape):
    outline, *holes = (draw.polygon2mask(shape, np.fliplr(ring) - 0.5) for ring in unit.polygons[0])
    return outline & ~np.any(holes, axis=0)


@pytest.mark.parametrize("degrees", [0, 30, 90, 135])
def test_an_ellipse_is_measured_in_microns(degrees):
    mask = np.zeros((200, 300), bool)
    mask[draw.ellipse(90, 200, 20, 50, rotation=np.radians(degrees))] = True
    (unit,) = find_units(mask, 0.5)
    assert unit.measurements[:5] == pytest.approx((200.5, 90.5, np.pi * 250, 50, 20), rel=0.015)
    assert unit.measurements.orientation_degrees == pytest.approx(degrees, abs=0.5)


def test_orientation_is_anticlockwise_as_displayed():
    rising = np.fliplr(np.eye(9, dtype=bool))
    assert find_units(rising, 1)[0].measurements.orientation_degrees == 45


@given(masks)
def test_the_outlines_enclose_exactly_the_mask(mask):
    units = find_units(mask, 1)
    assert all(
        len(ring) >= 4 and ring[0] == ring[-1] for unit in units for ring in unit.polygons[0]
    )
    assert np.array_equal(sum((rasterize_unit(unit, mask.shape) for unit in units), 0 * mask), mask)


def draw_discs(*circles):
    return np.any([draw_disc((100, 300), (50, x), radius) for x, radius in circles], axis=0)


def test_units_match_at_an_iou_over_a_half():
    truth = measure.label(draw_discs((20, 15), (60, 15), (100, 15)))
    counts = ObjectCounts.from_unit_maps(
        truth, measure.label(draw_discs((22, 15), (60, 10), (150, 9), (200, 9)))
    )
    assert (counts, counts.f1, counts.count_error) == ((1, 2, 3), 2 / 7, pytest.approx(1 / 3))
    assert ObjectCounts.from_unit_maps(truth, np.ones_like(truth)) == (0, 3, 1)
    assert ObjectCounts.from_unit_maps(0 * truth, 0 * truth).f1 == 1


def split_map(probabilities, **settings):
    return split_units(
        probabilities, Geometry("lung", probabilities.shape, 2), 0.4, Predict(**settings)
    )


def test_touching_units_are_split_and_small_ones_removed():
    touching = 0.9 * draw_discs((40, 20), (76, 20), (112, 20))
    units = split_map(touching + 0.9 * draw_discs((200, 4)))
    assert sorted(units[50, [40, 76, 112]]) == [1, 2, 3]
    assert np.array_equal(units > 0, touching > 0)
    assert (
        split_map(touching + 0.9 * draw_discs((200, 4)), split_units=False, min_unit_area=0).max()
        == 2
    )


def test_a_probability_drop_splits_a_convex_component():
    values = np.zeros((100, 300))
    values[30:70, 20:100], values[30:70, 59:62] = 0.98, 0.5
    assert split_map(values).max() == 2


def test_rings_ellipses_and_branching_glands_are_not_split():
    gland = np.zeros((100, 300), bool)
    gland[35:65, 20:280] = gland[5:50, 80:105] = gland[50:95, 180:205] = True
    ellipse = np.zeros_like(gland)
    ellipse[draw.ellipse(50, 150, 25, 90)] = True
    ring = draw_discs((150, 45)) & ~draw_discs((150, 25))
    assert [split_map(0.9 * mask).max() for mask in (gland, ellipse, ring)] == [1, 1, 1]


def test_each_error_class_has_its_colour():
    truth, predicted = np.array([[1, 1, 0, 0]], bool), np.array([[1, 0, 1, 0]], bool)
    painted = draw_errors(np.full((1, 4, 3), 99, np.uint8), truth, predicted)
    assert list(map(tuple, painted[0])) == [
        TRUE_POSITIVE_COLOUR,
        FALSE_NEGATIVE_COLOUR,
        FALSE_POSITIVE_COLOUR,
        (99, 99, 99),
    ]
