"""Mask images in the colours and formats that people save them in."""

import shutil
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile
from scipy import ndimage

from ftu import metrics
from tests.helpers import assert_failure, assert_success, draw_disc, run_cli

NUMBERS = sum(
    number * draw_disc((160, 200), centre, 25)
    for number, centre in enumerate([(40, 40), (50, 140), (115, 90)], 1)
)
MASK = NUMBERS > 0
BLACK, WHITE, RED, GREEN, BLUE = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 160, 0), (0, 0, 255)


def draw_units(*colours):
    """Return an image with the first colour as background, and the rest repeated over the units."""
    return PIL.Image.fromarray(np.array([colours[0], *colours[1:] * 3], np.uint8)[NUMBERS])


def build_palette_image(indices, *colours):
    image = PIL.Image.fromarray(indices.astype(np.uint8))
    image.putpalette([level for colour in colours for level in colour])
    return image


def blur(image, sigma):
    return PIL.Image.fromarray(cv2.GaussianBlur(np.array(image), (0, 0), sigma))


EXACT_MASKS = {
    "red on white": draw_units(WHITE, RED),
    "colours on purple": draw_units((68, 1, 84), RED, GREEN, BLUE),
    "2 on 1": draw_units(1, 2),
    "white first in the palette": build_palette_image(~MASK, WHITE, BLACK),
    "inverted palette": build_palette_image(MASK, WHITE, BLACK),
    "palette without colours": build_palette_image(NUMBERS, BLACK, BLACK, BLACK, BLACK),
    "255 beside other values": draw_units(0, 255, 255, 127),
    "255 beside small numbers": draw_units(0, 255, 255, 1),
    "class values": draw_units(0, 1, 2, 1),
    "transparent": draw_units((*WHITE, 0), (*BLACK, 255)),
}
SOFT_MASKS = {
    "red.jpg": draw_units(BLACK, RED),
    "blue.jpg": draw_units(BLACK, BLUE),
    "colours_on_white.jpg": draw_units(WHITE, RED, GREEN, BLUE),
    "white.webp": draw_units(BLACK, WHITE),
    "green.webp": draw_units(BLACK, GREEN),
    "blurred_grey.png": blur(draw_units(0, 200), 1),
    "blurred_red.png": blur(draw_units(BLACK, RED), 2),
    "blurred_on_white.png": blur(draw_units(WHITE, BLUE), 1),
}


@pytest.mark.parametrize("case", EXACT_MASKS)
def test_exact_mask_images_import_without_loss(run_import, read_imported, case):
    EXACT_MASKS[case].save("labels/a.png")
    assert_success(run_import())
    mask, unit_count = read_imported()
    assert (np.array_equal(mask, MASK), unit_count) == (True, 3)
    assert_success(run_cli("check", "data"))


@pytest.mark.parametrize("name", SOFT_MASKS)
def test_lossy_and_blurred_masks_are_thresholded(run_import, read_imported, name):
    SOFT_MASKS[name].save(f"labels/a{Path(name).suffix}", quality=75)
    assert_success(run_import())
    mask, unit_count = read_imported()
    assert (metrics.dice(mask, MASK) > 0.98, unit_count) == (True, 3)


@pytest.mark.parametrize("stored", [MASK, ~MASK], ids=["black units", "white units"])
@pytest.mark.parametrize("dtype", [bool, np.uint8])
def test_min_is_white_masks_are_not_inverted(run_import, read_imported, stored, dtype):
    tifffile.imwrite("labels/a.tif", (255 * stored).astype(dtype), photometric="miniswhite")
    assert_success(run_import())
    assert np.array_equal(read_imported()[0], MASK)


@pytest.mark.parametrize(("background", "expected"), [("white", MASK), ("black", ~MASK)])
def test_black_on_white_needs_the_background_option(
    run_import, read_imported, background, expected
):
    draw_units(255, 0).save("labels/a.png")
    assert_failure(run_import(), "ambiguous background")
    assert_success(run_import("--background", background))
    assert np.array_equal(read_imported()[0], expected)


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("a.png", draw_units(255, 255), "100% of its pixels"),
        ("a.jpg", draw_units(0, 3), "save the mask as PNG"),
        (
            "a.png",
            PIL.Image.fromarray(
                np.where(MASK, 1, 255 * ndimage.binary_dilation(MASK)).astype(np.uint8)
            ),
            "'ignore'",
        ),
    ],
)
def test_ambiguous_masks_are_rejected(run_import, name, image, message):
    image.save(f"labels/{name}")
    assert_failure(run_import(), message)


def test_later_changes_to_the_labels_do_not_change_the_units(run_import, read_imported):
    touching = np.where(MASK, 1 + (np.indices(MASK.shape)[1] > 40), 0).astype(np.uint8)
    PIL.Image.fromarray(touching).save("labels/a.png")
    assert_success(run_import())
    shutil.rmtree("labels")
    assert read_imported()[1] == 4
    PIL.Image.fromarray(touching[::-1]).save("data/train_masks/a.png")
    assert_failure(run_cli("check", "data"), "disagrees with")
    Path("data/train_masks/a.png").unlink()
    Path("data/train_masks/a.png").symlink_to("moved.png")
    assert_failure(run_cli("check", "data"), "broken link")
