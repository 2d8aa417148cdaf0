from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ftu.config import Predict
from ftu.inference.orientations import list_orientations
from ftu.inference.tiling import is_glass, predict_tiled

sides = st.integers(1, 300)


@given(sides, sides, st.sampled_from([32, 64, 96, 320]), st.sampled_from([0, 0.25, 0.5, 0.75]))
def test_tiling_a_pixelwise_function_equals_applying_it_whole(height, width, tile, overlap):
    image = np.random.default_rng(0).random((height, width, 3), np.float32)

    def predict(part):
        assert all(side % 32 == 0 and min(64, tile) <= side <= tile for side in part.shape[:2])
        return part[..., 1]

    result = predict_tiled(predict, image, tile, overlap, min_side=64)
    np.testing.assert_allclose(result, image[..., 1], atol=1e-5)


def test_an_image_within_the_tile_size_is_predicted_in_one_call():
    seen = []
    predict_tiled(
        lambda tile: seen.append(tile.shape) or tile[..., 0], np.ones((100, 256, 3)), 256, 0.25
    )
    assert seen == [(128, 256, 3)]


def test_overlapping_tiles_are_blended_smoothly():
    values = iter([0.0, 1.0])
    row = predict_tiled(
        lambda part: np.full(part.shape[:2], next(values)), np.ones((32, 224, 3)), 128, 0.25
    )[0]
    np.testing.assert_allclose(row[[0, -1]], [0, 1])
    assert np.abs(np.diff(row)).max() < 0.1


def test_only_large_uniform_tiles_are_skipped():
    image = np.random.default_rng(0).integers(235, 245, (256, 1024, 3), np.uint8)
    image[100, 900] = (235, 215, 235)

    def count_tiles(pixel_size):
        skip = partial(is_glass, pixel_size=pixel_size)
        return predict_tiled(lambda tile: np.ones(tile.shape[:2]), image, 256, 0, should_skip=skip)[
            100
        ]

    assert count_tiles(4)[[0, 700, 900]].tolist() == [0, 0, 1]
    assert count_tiles(1).all()


@pytest.mark.parametrize(
    ("flips", "rotations", "count"),
    [(False, False, 1), (True, False, 4), (False, True, 4), (True, True, 8)],
)
def test_orientations_are_distinct_and_invertible(flips, rotations, count):
    image, orientations = (
        torch.arange(6).view(2, 3),
        list_orientations(Predict(flips=flips, rotations=rotations)),
    )
    views = [orientation.apply(image).tolist() for orientation in orientations]
    assert len(set(map(str, views))) == count
    assert (image.rot90().tolist() in views) == rotations
    assert all(
        orientation.invert(orientation.apply(image)).equal(image) for orientation in orientations
    )
