import numpy as np
import PIL.Image
import pytest
import tifffile

from ftu.data.images import files as images
from ftu.data.images.files import read_header, read_image
from ftu.data.images.pixels import convert_to_rgb
from ftu.errors import InputError

Y, X = np.indices((48, 80))
RGB = np.dstack([3 * X, 5 * Y, X + Y + 60]).astype(np.uint8)
PLANES = RGB.transpose(2, 0, 1)
GREY = RGB[..., 0]

TIFFS = {
    "plain": (RGB, {}),
    "lzw": (RGB, {"compression": "lzw"}),
    "deflate, tiled": (RGB, {"compression": "zlib", "tile": (16, 16)}),
    "planar": (PLANES, {"planarconfig": "separate"}),
    "five axes": (PLANES[None, None], {"planarconfig": "separate"}),
    "a page a channel": (PLANES[None, None], {"photometric": "minisblack"}),
    "alpha": (np.dstack([RGB, np.full_like(GREY, 255)]), {}),
    "16 bits": (RGB * np.uint16(257), {}),
    "big-endian": (RGB * np.uint16(257), {"byteorder": ">"}),
    "floats": (RGB / np.float32(255), {}),
}


@pytest.mark.parametrize("form", TIFFS)
def test_tiff_layouts_decode_to_rgb(tmp_path, form):
    pixels, options = TIFFS[form]
    tifffile.imwrite(tmp_path / "a.tif", pixels, **{"photometric": "rgb"} | options)
    assert read_header(tmp_path / "a.tif").shape == (48, 80)
    assert np.array_equal(read_image(tmp_path / "a.tif"), RGB)


def test_a_pyramid_decodes_to_its_largest_level(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tiff") as tiff:
        tiff.write(RGB, subifds=1)
        tiff.write(RGB[::2, ::2], subfiletype=1)
    assert np.array_equal(read_image(tmp_path / "a.tiff"), RGB)


def test_jpeg_decodes_from_tiff_and_jpeg_files(tmp_path):
    tifffile.imwrite(tmp_path / "a.tiff", RGB, compression="jpeg")
    PIL.Image.fromarray(RGB).save(tmp_path / "a.JPG", quality=95)
    for path in tmp_path.iterdir():
        assert np.abs(read_image(path).astype(int) - RGB).mean() < 2


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "LA", "P"])
def test_pillow_colour_modes_decode_to_rgb(tmp_path, suffix, mode):
    picture = PIL.Image.fromarray(RGB).convert(mode)
    picture.save(tmp_path / f"a{suffix}")
    assert np.array_equal(read_image(tmp_path / f"a{suffix}"), picture.convert("RGB"))


def test_16_bit_and_min_is_white_greyscale_decode_to_rgb(tmp_path):
    PIL.Image.fromarray(GREY * np.uint16(257)).save(tmp_path / "a.png")
    tifffile.imwrite(tmp_path / "a.tiff", ~GREY, photometric="miniswhite")
    for path in tmp_path.iterdir():
        assert np.array_equal(read_image(path), np.dstack([GREY] * 3))


@pytest.mark.parametrize("name", ["a.tiff", "a.png", "a.jpg"])
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_truncated_file_is_rejected_by_name(tmp_path, name, share):
    path = tmp_path / name
    PIL.Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name} cannot be read"):
        read_image(path)


def test_cmyk_and_oversized_files_are_rejected(tmp_path, monkeypatch):
    PIL.Image.fromarray(RGB).convert("CMYK").save(tmp_path / "a.tiff")
    with pytest.raises(InputError, match="save as RGB"):
        read_image(tmp_path / "a.tiff")
    PIL.Image.fromarray(RGB).save(tmp_path / "a.tiff")
    monkeypatch.setattr(images, "MAX_PIXELS", 100)
    with pytest.raises(InputError, match="over the limit"):
        read_image(tmp_path / "a.tiff")


@pytest.mark.parametrize("pixels", [RGB.astype(float), RGB.astype(int), PLANES, RGB[None]])
def test_arrays_with_ambiguous_range_or_layout_are_rejected(pixels):
    with pytest.raises(InputError):
        convert_to_rgb(pixels)
