import numpy as np
import pytest

from ftu import metrics, rle
from ftu.data.slides import Label
from ftu.evaluation.simulation import simulate_image, simulate_label
from tests.helpers import HUBMAP_PIXEL_SIZES, draw_disc


def build_slide(organ, centre):
    """A dark FTU in brown tissue, on glass, 400 x 600 microns."""
    mask, tissue = draw_disc((200, 300), centre, 20), draw_disc((200, 300), (100, 150), 170)
    image = np.full((200, 300, 3), 245, np.uint8)
    image[tissue], image[mask] = (190, 150, 120), (60, 40, 30)
    return image, Label("7", organ, mask.shape, 2.0, rle.find_intervals(mask))


@pytest.mark.parametrize("organ", HUBMAP_PIXEL_SIZES)
def test_the_simulated_image_and_mask_are_aligned_at_the_private_pixel_size(organ):
    image, label = build_slide(organ, (90, 170))
    pixel_size = HUBMAP_PIXEL_SIZES[organ]
    image, label = simulate_image(image, label, pixel_size), simulate_label(label, pixel_size)
    assert image.shape[:2] == label.shape
    assert label.pixel_size == HUBMAP_PIXEL_SIZES[organ]
    assert np.multiply(label.shape, label.pixel_size) == pytest.approx([280, 420], rel=0.02)
    darkest = image[..., 1] <= np.quantile(image[..., 1], label.draw_mask().mean())
    assert metrics.dice(darkest, label.draw_mask()) > 0.9


def test_simulated_restaining_is_deterministic():
    image, label = build_slide("kidney", (90, 170))
    red, green, blue = simulate_image(image, label, 0.5).mean((0, 1))
    assert green < min(red, blue)
    assert np.array_equal(simulate_image(image, label, 0.5), simulate_image(image, label, 0.5))


def test_the_crop_moves_to_keep_an_ftu_at_the_edge():
    _, label = build_slide("lung", (100, 22))
    assert simulate_label(label, 0.7562).draw_mask().sum() * 0.7562**2 == pytest.approx(
        np.pi * 40**2, rel=0.03
    )
