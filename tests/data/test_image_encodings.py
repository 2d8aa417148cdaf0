"""Ordinary image files that are easy to misread."""

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile

from ftu.data.images import files as images
from ftu.data.images.files import read_image
from ftu.errors import InputError

REFERENCE_IMAGE = (
    np.random.default_rng(0).integers(40, 256, (8, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
)
YCBCR = PIL.Image.fromarray(REFERENCE_IMAGE).convert("YCbCr")
PLANES = np.moveaxis(REFERENCE_IMAGE, 2, 0)


def convert_to_bit_depth(bits, pixels=REFERENCE_IMAGE):
    return pixels.astype(np.uint16) << bits - 8


def assert_close(image, expected=REFERENCE_IMAGE, levels=0):
    assert image.shape == expected.shape
    assert np.abs(image.astype(int) - expected).max() <= levels


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize("form", ["packed", "ome", "untagged", "png"])
def test_bit_depths_below_16_are_scaled_to_8_bits(tmp_path, bits, form):
    path = tmp_path / {"ome": "a.ome.tif", "png": "a.png"}.get(form, "a.tif")
    if form == "png":
        path.write_bytes(imagecodecs.png_encode(convert_to_bit_depth(bits)))
    else:
        options = {
            "packed": {"bitspersample": max(bits, 10)},
            "ome": {"metadata": {"SignificantBits": bits}},
        }
        tifffile.imwrite(
            path,
            convert_to_bit_depth(max(bits, 10) if form == "packed" else bits),
            **options.get(form, {}),
        )
    assert_close(read_image(path))


def test_4_bit_samples_are_scaled_to_8_bits(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", REFERENCE_IMAGE >> 4, bitspersample=4)
    assert_close(read_image(tmp_path / "a.tif"), levels=15)


def test_a_stated_bit_depth_overrides_the_inferred_one(tmp_path):
    tifffile.imwrite(
        tmp_path / "a.ome.tif",
        convert_to_bit_depth(12, REFERENCE_IMAGE // 4),
        metadata={"SignificantBits": 12},
    )
    assert_close(read_image(tmp_path / "a.ome.tif"), REFERENCE_IMAGE // 4)


def test_every_band_gets_the_same_scale(tmp_path):
    pixels = np.vstack([REFERENCE_IMAGE // 4, REFERENCE_IMAGE])
    tifffile.imwrite(
        tmp_path / "a.tif", convert_to_bit_depth(12, pixels), rowsperstrip=8, compression="zlib"
    )
    with images.open_image(tmp_path / "a.tif") as file:
        assert_close(np.vstack(list(file.read_bands(0, 1))), pixels)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "tiff_adobe_deflate", "jpeg"])
def test_ycbcr_is_converted_to_rgb(tmp_path, compression):
    YCBCR.save(tmp_path / "a.tif", compression=compression)
    assert_close(read_image(tmp_path / "a.tif"), levels=8 if compression == "jpeg" else 3)


@pytest.mark.parametrize(
    ("compression", "stored"), [(33003, np.array(YCBCR)), (33005, REFERENCE_IMAGE)]
)
@pytest.mark.parametrize("name", ["a.tif", "a.svs"])
def test_aperio_jpeg_2000_decodes_to_rgb(tmp_path, name, compression, stored):
    tile = imagecodecs.jpeg2k_encode(stored, codecformat="j2k", mct=False)
    layout = {"shape": REFERENCE_IMAGE.shape, "dtype": "u1", "tile": (64, 64), "photometric": "rgb"}
    tifffile.imwrite(
        tmp_path / name, iter([tile]), compression=compression, metadata=None, **layout
    )
    assert_close(read_image(tmp_path / name), levels=3)


@pytest.mark.parametrize("name", ["alpha.png", "alpha.tif", "keyed.png", "sparse.tif", "black.tif"])
def test_the_unscanned_area_is_filled_with_the_background_colour(tmp_path, name):
    wide, path = np.zeros((64, 128, 4), np.uint8), tmp_path / name
    wide[:, :64, :3], wide[:, :64, 3] = REFERENCE_IMAGE, 255
    if name == "sparse.tif":
        layout = {"shape": (64, 128, 3), "dtype": "u1", "tile": (64, 64), "compression": "zlib"}
        tifffile.imwrite(path, iter([REFERENCE_IMAGE, None]), **layout)
    elif name == "keyed.png":
        wide[:, 64:, 1] = 255
        PIL.Image.fromarray(wide[..., :3]).save(path, transparency=(0, 255, 0))
    else:
        PIL.Image.fromarray(wide[..., :3] if name == "black.tif" else wide).save(path)
    image = read_image(path)
    assert_close(image[:, :64])
    assert image[:, 64:].min() > 230


def test_dark_nuclei_are_not_treated_as_unscanned(tmp_path):
    pixels = REFERENCE_IMAGE.copy()
    pixels[8:11, 8:11], pixels[30:50, 30:50] = 0, (25, 8, 12)
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    assert_close(read_image(tmp_path / "a.tif"), pixels)


def test_overview_and_label_images_are_ignored(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        for pixels in (REFERENCE_IMAGE[::8, ::8], REFERENCE_IMAGE, REFERENCE_IMAGE[:20, :30]):
            tiff.write(pixels, metadata=None)
    assert_close(read_image(tmp_path / "a.tif"))


@pytest.mark.parametrize(
    ("name", "pixels", "options"),
    [
        ("a.ome.tif", PLANES, {"metadata": {"axes": "ZYX"}}),
        ("a.ome.tif", PLANES, {"metadata": {"axes": "TYX"}}),
        ("a.ome.tif", PLANES[:2], {"metadata": {"axes": "CYX"}}),
        ("a.tif", PLANES, {"imagej": True, "metadata": {"axes": "ZYX"}}),
        ("a.tif", PLANES, {"metadata": None}),
    ],
)
def test_a_multi_plane_stack_is_rejected(tmp_path, name, pixels, options):
    tifffile.imwrite(tmp_path / name, pixels, photometric="minisblack", **options)
    with pytest.raises(InputError, match="stack"):
        read_image(tmp_path / name)


def test_two_slides_in_one_file_are_ambiguous(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(REFERENCE_IMAGE)
        tiff.write(REFERENCE_IMAGE[:60])
    with pytest.raises(InputError, match="several images"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("file_is_cut", [True, False])
def test_a_truncated_jpeg_strip_is_rejected(tmp_path, file_is_cut):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, REFERENCE_IMAGE, compression="jpeg")
    if file_is_cut:
        path.write_bytes(path.read_bytes()[:-200])
    else:
        with tifffile.TiffFile(path, mode="r+") as tiff:
            tiff.pages[0].tags["StripByteCounts"].overwrite(tiff.pages[0].databytecounts[0] - 200)
    with pytest.raises(InputError, match="truncated"):
        read_image(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.tif", {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}),
        ("a.ome.tif", {"metadata": {"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}}),
        (
            "a.svs",
            {"description": "Aperio Image Library\n|AppMag = 20|MPP = 0.5", "metadata": None},
        ),
        ("a.tif", {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}}),
    ],
)
def test_the_pixel_size_is_read_from_metadata(tmp_path, name, options):
    tifffile.imwrite(tmp_path / name, REFERENCE_IMAGE, **options)
    assert images.read_header(tmp_path / name).pixel_size == (0.5, 0.5)
