from itertools import groupby
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ftu import rle
from ftu.errors import InputError
from tests.helpers import decode_reference, draw_disc, masks


def encode_reference(mask):
    words, position = [], 1
    for value, group in groupby(pixel for column in mask.T for pixel in column):
        length = len(list(group))
        words += [position, length] if value else []
        position += length
    return " ".join(map(str, words))


@pytest.mark.parametrize(
    ("mask", "text"),
    [
        ([[1, 0, 0], [1, 1, 0]], "1 2 4 1"),
        ([[1, 1, 1], [1, 1, 1]], "1 6"),
        ([[0, 0, 0], [0, 0, 1]], "6 1"),
        ([[0, 0, 0], [0, 0, 0]], ""),
        ([[1]], "1 1"),
    ],
)
def test_known_masks_encode_and_decode(mask, text):
    assert rle.encode(mask) == text
    assert rle.decode(text, np.shape(mask)).tolist() == mask


@given(masks)
def test_encode_matches_the_reference_in_any_memory_order(mask):
    text = encode_reference(mask)
    strided = np.repeat(mask, 2, axis=1)[:, ::2]
    backwards = np.asfortranarray(mask[::-1, ::-1])[::-1, ::-1]
    for layout in (mask, np.asfortranarray(mask), strided, backwards):
        assert rle.encode(layout) == text
    assert np.array_equal(rle.decode(text, mask.shape), mask)


@pytest.mark.parametrize("one", [np.uint8(255), np.int64(256), np.float32(1)])
def test_any_non_zero_is_foreground(one):
    assert rle.encode(np.eye(2, dtype=bool) * one) == "1 1 4 1"


@pytest.mark.parametrize("mask", [[[0.2, 0.9]], [[np.nan]], [1, 0], np.ones((2, 2, 3)), [[]]])
def test_encode_rejects_invalid_masks(mask):
    with pytest.raises(InputError):
        rle.encode(mask)


@pytest.mark.parametrize("text", ["4 1 1 2", " 1 2\t4 1\n", "1 1 2 1 4 1"])
def test_decode_accepts_any_order_and_spacing(text):
    assert rle.encode(rle.decode(text, (2, 3))) == "1 2 4 1"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 2 4", "odd"),
        ("1 x", "'x'"),
        ("1.0 2", "'1.0'"),
        ("-1 2", "'-1'"),
        ("0 2", "count from 1"),
        ("1 0", "holds a 0"),
        ("6 2", "outside the 2 x 3"),
        ("1 " + "9" * 30, "outside"),
        ("9" * 30 + " " + "9" * 30, "outside"),
        ("1 3 3 1", "overlap at pixel 3"),
        (float("nan"), "must be a string"),
    ],
)
def test_invalid_values_are_reported_with_their_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        rle.decode(text, (2, 3))


@pytest.mark.parametrize("shape", [(0, 3), (10**6, 10**6)])
def test_impossible_shapes_are_refused(shape):
    with pytest.raises(InputError, match="a mask holds"):
        rle.decode("1 1", shape)


@given(st.text("0123456789   -.eµ\x1c", max_size=12))
def test_arbitrary_text_decodes_correctly_or_raises(text):
    try:
        mask = rle.decode(text, (9, 11))
    except InputError:
        return
    assert np.array_equal(mask, decode_reference(text, (9, 11)))


@pytest.mark.parametrize("shape", [(60, 80), (80, 60), (200, 190)])
def test_row_major_runs_are_recognised(shape):
    mask = draw_disc(shape, (30, 30), 20)
    assert rle.looks_row_major(rle.find_intervals(mask.T), shape)
    assert not rle.looks_row_major(rle.find_intervals(mask), shape)


@given(masks)
def test_transposing_intervals_equals_transposing_the_mask(mask):
    with mock.patch.object(rle, "_BAND_PIXELS", 20):
        assert np.array_equal(
            rle.transpose(rle.find_intervals(mask), mask.shape), rle.find_intervals(mask.T)
        )
