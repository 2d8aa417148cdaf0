import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from ftu import rle
from ftu.data import resampling
from ftu.data.images import files as images
from ftu.data.resampling import (
    compute_resampled_shape,
    downsample_bands,
    read_at_resolution,
    resample_mask_fraction,
    resize_array,
)
from ftu.errors import InputError
from tests.helpers import draw_disc, shapes

IMAGE = np.random.default_rng(0).integers(0, 256, (150, 110, 3), np.uint8)
PLANES = np.moveaxis(IMAGE, 2, 0)


@pytest.mark.parametrize(
    ("shape", "pixel_size", "expected"),
    [((160, 160), 6.263, (251, 251)), ((4500, 3000), 0.229, (258, 172)), ((1, 2), 0.4, (1, 1))],
)
def test_the_resampled_shape_preserves_the_physical_size(shape, pixel_size, expected):
    assert compute_resampled_shape(shape, pixel_size, 4.0) == expected


def test_an_oversized_upsampling_is_rejected_before_decoding(tmp_path, monkeypatch):
    tifffile.imwrite(tmp_path / "a.tiff", shape=(3000, 3000), dtype="u1")
    monkeypatch.delattr(resampling, "decode_whole")
    with pytest.raises(InputError, match="over the limit"):
        read_at_resolution(tmp_path / "a.tiff", 40, 1.2)


@given(shapes, st.tuples(st.integers(12, 150), st.integers(12, 110)), st.integers(1, 40))
def test_banded_downsampling_equals_area_averaging(small, shape, bands):
    image = IMAGE[: shape[0], : shape[1]]
    plain = cv2.resize(image.astype("f4"), small[::-1], interpolation=cv2.INTER_AREA)
    parts = [part for part in np.array_split(image, bands) if len(part)]
    assert np.abs(downsample_bands(parts, shape, small) - plain).max() < 0.7
    assert np.abs(resize_array(image, small) - plain).max() < 0.7


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (IMAGE, {}),
        (IMAGE, {"tile": (16, 32), "compression": "zlib"}),
        (IMAGE.astype("u2") << 8, {"rowsperstrip": 7, "compression": "lzw"}),
        (PLANES, {"planarconfig": "separate", "photometric": "rgb", "tile": (16, 16)}),
        (PLANES[None, None], {"photometric": "minisblack", "tile": (16, 16)}),
    ],
)
def test_banded_reading_equals_resizing_the_decoded_image(tmp_path, monkeypatch, pixels, options):
    tifffile.imwrite(tmp_path / "a.tiff", pixels, **options)
    monkeypatch.setattr(resampling, "WHOLE_SLIDE_PIXELS", 0)
    monkeypatch.setattr(resampling, "_BAND_PIXELS", 32 * 110)
    with images.open_image(tmp_path / "a.tiff") as file:
        assert max(map(len, file.read_bands(0, 32 * 110))) <= 32
    image, pixel_size, _ = read_at_resolution(tmp_path / "a.tiff", 0.5, 3)
    assert pixel_size == 3
    assert np.array_equal(image, resize_array(IMAGE, (25, 18)))


@pytest.mark.parametrize(("needed", "level"), [(0.9, 0), (1, 1), (1.99, 2), (4, 2)])
def test_a_whole_slide_is_read_from_the_coarsest_sufficient_level(
    tmp_path, monkeypatch, needed, level
):
    with tifffile.TiffWriter(tmp_path / "a.tiff") as tiff:
        for index in range(3):
            options = {"subfiletype": 1} if index else {"subifds": 2}
            tiff.write(
                np.full((256 >> index, 512 >> index, 3), 100 + index, "u1"),
                tile=(32, 32),
                **options,
            )
    monkeypatch.setattr(resampling, "WHOLE_SLIDE_PIXELS", 0)
    scan = read_at_resolution(tmp_path / "a.tiff", 0.5, needed)
    assert np.unique(scan.image).tolist() == [100 + level]
    assert (scan.image.shape[1], scan.full_shape) == (round(256 / needed), (256, 512))


def test_a_whole_slides_mask_is_reduced_in_bands(monkeypatch):
    mask = rle.find_intervals(draw_disc((150, 110), (60, 50), 45)), (150, 110), (31, 23)
    whole = resample_mask_fraction(*mask)
    monkeypatch.setattr(resampling, "WHOLE_SLIDE_PIXELS", 0)
    monkeypatch.setattr(resampling, "_BAND_PIXELS", 1000)
    assert np.abs(resample_mask_fraction(*mask).astype(int) - whole).max() <= 1
