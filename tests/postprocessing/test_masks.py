import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftu import metrics, rle
from ftu.data.resampling import resize_array
from ftu.postprocessing.masks import to_intervals, to_mask
from tests.helpers import draw_disc, shapes


def test_upsampled_probabilities_reproduce_the_mask():
    mask = draw_disc((900, 1400), (300, 1000), 200)
    assert (
        metrics.dice(to_mask(resize_array(mask.astype("f4"), (93, 141)), mask.shape, 0.5), mask)
        > 0.995
    )


@pytest.mark.parametrize("peak", [0.3, 1e-5])
def test_a_low_peak_gives_a_fallback_mask(peak):
    blob = draw_disc((40, 60), (10, 40), 6)
    probabilities = np.where(blob, peak, peak / 10).astype(np.float16)
    assert np.array_equal(to_mask(probabilities, blob.shape, 0.5), blob)
    assert not to_mask(probabilities, blob.shape, 0.5, allow_empty=True).any()


def test_a_single_pixel_peak_is_kept_when_downsampling():
    assert to_mask(draw_disc((90, 90), (45, 45), 0).astype(np.float16), (9, 9), 0.5).sum() == 1


def test_zero_probabilities_give_an_empty_mask():
    assert not to_mask(np.zeros((4, 4), np.float16), (8, 8), 0.5).any()


@given(shapes, st.tuples(st.integers(0, 60), st.integers(0, 60)), st.integers(0, 99))
def test_intervals_equal_upsampling_then_thresholding(small, extra, seed):
    probabilities = np.random.default_rng(seed).random(small, np.float32)
    shape = (small[0] + extra[0], small[1] + extra[1])
    plain = resize_array(probabilities, shape)
    runs = to_intervals(probabilities, shape, 0.4, allow_empty=True)
    mask = rle.draw(runs, shape)
    assert np.abs(plain[mask != (plain > 0.4)] - 0.4).max(initial=0) < 1e-5
    assert np.array_equal(runs, rle.find_intervals(mask))


def test_a_pixel_equal_to_the_threshold_is_background():
    probabilities = np.array([[0.5], [1], [0.5], [0], [0.5], [1]], np.float16)
    assert to_intervals(probabilities, (6, 1), 0.5).tolist() == [[1, 2], [5, 6]]


@given(shapes, st.tuples(st.integers(1, 30), st.integers(1, 30)), st.integers(0, 143))
def test_a_single_pixel_peak_always_gives_a_fallback_mask(small, shape, place):
    probabilities = np.zeros(small, np.float16)
    probabilities.flat[place % probabilities.size] = 0.01
    assert to_mask(probabilities, shape, 0.5).any()
