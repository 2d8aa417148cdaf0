import numpy as np
import pytest
from hypothesis import given

from ftu import metrics, rle
from ftu.errors import InputError
from tests.helpers import compute_reference_dice, mask_pairs


def test_dice_and_iou_of_two_squares_with_one_common_pixel():
    first_mask, second_mask = np.zeros((2, 3, 3), np.uint8)
    first_mask[:2, :2], second_mask[1:, 1:] = 1, 254
    assert metrics.iou(first_mask, second_mask) == 1 / 7
    assert metrics.dice(first_mask, second_mask) == 1 / 4


def test_two_empty_masks_score_one():
    empty, full = np.zeros((2, 2)), np.ones((2, 2))
    assert metrics.dice(empty, empty) == metrics.iou(empty, empty) == 1
    assert metrics.dice(empty, full) == metrics.iou(full, empty) == 0


@given(mask_pairs)
def test_dice_matches_the_reference_and_the_iou_identity(pair):
    iou = metrics.iou(*pair)
    assert (
        metrics.dice(*pair) == compute_reference_dice(*pair) == pytest.approx(2 * iou / (1 + iou))
    )


@given(mask_pairs)
def test_interval_overlap_equals_mask_overlap(pair):
    assert metrics.Overlap.from_intervals(
        *map(rle.find_intervals, pair)
    ) == metrics.Overlap.from_masks(*pair)


def test_overlap_is_exact_beyond_32_bit_offsets():
    first_intervals, second_intervals = (
        rle.parse("4000000001 5 4000000006 5"),
        rle.parse("4000000004 2 4000000006 20"),
    )
    assert metrics.Overlap.from_intervals(first_intervals, second_intervals) == (7, 10, 22)


def test_shapes_are_not_broadcast():
    with pytest.raises(InputError, match="differ in shape"):
        metrics.dice(np.ones((1, 3)), np.ones((3, 3)))
