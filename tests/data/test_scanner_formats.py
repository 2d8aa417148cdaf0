"""Pixel sizes and scanners' layouts, in generated files."""

import struct
import sys
import zlib

import numpy as np
import PIL.Image
import pytest
import tifffile

import ftu

PIXELS = np.random.default_rng(0).integers(60, 256, (16, 32, 3), np.uint8).repeat(8, 0).repeat(8, 1)
LEICA_IMAGE = """<image name="{index}"><creationDate>2020-01-01T00:00:00Z</creationDate>
<device model="Leica SCN400" version="1"/>
<pixels sizeX="{width}" sizeY="128">
<dimension sizeX="{width}" sizeY="128" r="0" ifd="{index}"/></pixels>
<view sizeX="{nanometres}" sizeY="{height}"
offsetX="{offset}" offsetY="0" spacingZ="0"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>
<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>
</illuminationSettings></scanSettings></image>"""
VENTANA_SCAN = '<iScan Magnification="20" ScanRes="0.5"/>'
VENTANA_JOINT = """<TileJointInfo FlagJoined="1" Confidence="100"
Direction="{}" Tile1="{}" Tile2="{}" OverlapX="{}" OverlapY="{}"/>"""
VENTANA_STITCHING = """<EncodeInfo Ver="2"><SlideInfo>{scan}</SlideInfo><SlideStitchInfo>
<ImageInfo AOIScanned="1" Width="128" Height="64" NumRows="2" NumCols="2" Pos-X="0" Pos-Y="0">
{joints}</ImageInfo></SlideStitchInfo>
<AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>"""


@pytest.fixture
def import_slide(tmp_path):
    """Return a function that imports `tmp_path`/images, and returns its one row and image."""
    (tmp_path / "images").mkdir()

    def import_slide(**options):
        (row,) = ftu.import_images(
            tmp_path / "images", tmp_path / "data", organ="kidney", **options
        ).to_dict("records")
        return row, ftu.load_slide(tmp_path / "data", row["id"])[0]

    return import_slide


def write_ome(path, *images):
    with tifffile.TiffWriter(path) as tiff:
        for pixels, pixel_size in images:
            tiff.write(pixels, metadata={"PhysicalSizeX": pixel_size, "PhysicalSizeY": pixel_size})


def test_an_ome_scan_has_its_own_pixel_size_not_the_overviews(import_slide, tmp_path):
    write_ome(tmp_path / "images/a.ome.tif", (PIXELS[::8, ::8], 4), (PIXELS, 0.5))
    with pytest.raises(ftu.InputError, match=r"states a pixel size of 0\.5 µm, not 4"):
        import_slide(pixel_size=4)
    assert import_slide()[0]["pixel_size"] == 0.5


def test_a_small_second_ome_region_is_not_an_overview(import_slide, tmp_path):
    write_ome(tmp_path / "images/a.ome.tif", (PIXELS, 0.5), (PIXELS[:40, :80], 0.5))
    with pytest.raises(ftu.InputError, match="several images"):
        import_slide()


@pytest.mark.parametrize("tile", [None, (64, 64)])
def test_aperios_pixel_size_may_have_a_decimal_comma(import_slide, tmp_path, tile):
    description = "Aperio Image Library\n|AppMag = 4|MPP = 2,52"
    tifffile.imwrite(
        tmp_path / "images/a.svs", PIXELS, description=description, metadata=None, tile=tile
    )
    row, image = import_slide()
    assert (row["pixel_size"], np.array_equal(image, PIXELS)) == (2.52, True)


@pytest.mark.parametrize("name", ["a.ome.tif", "a.tif", "a.png"])
def test_pixels_that_are_not_square_are_rejected(import_slide, tmp_path, name):
    path = tmp_path / "images" / name
    if name == "a.ome.tif":
        tifffile.imwrite(path, PIXELS, metadata={"PhysicalSizeX": 0.5, "PhysicalSizeY": 1.0})
    else:
        PIL.Image.fromarray(PIXELS).save(path, dpi=(50_800, 25_400))
    with pytest.raises(ftu.InputError, match="not square"):
        import_slide()


def test_every_leica_region_is_read(import_slide, tmp_path):
    regions = [
        (PIXELS[:, :128], 800, 200, 0),
        (PIXELS, 256, 128, 0),
        (PIXELS[:, :64], 64, 128, 320),
    ]  # first, the macro
    images = "".join(
        LEICA_IMAGE.format(
            index=index,
            width=pixels.shape[1],
            nanometres=500 * width,
            height=500 * height,
            offset=500 * left,
        )
        for index, (pixels, width, height, left) in enumerate(regions)
    )
    description = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection name="c" sizeX="400000" sizeY="100000"><barcode/>{images}</collection></scn>'
    )
    with tifffile.TiffWriter(tmp_path / "images/a.scn") as tiff:
        for pixels, *_ in regions:
            tiff.write(pixels, tile=(64, 64), description=description, metadata=None)
    _, image = import_slide(pixel_size=0.5)
    assert np.array_equal(image[:, :256], PIXELS)
    assert np.array_equal(image[:, 320:], PIXELS[:, :64])


def write_ventana(path, joints):
    """Write 2 x 2 tiles whose columns overlap by 32 pixels."""
    stored = np.hstack([PIXELS[:, :128], PIXELS[:, 96:224]])
    stitching = VENTANA_STITCHING.format(
        scan=VENTANA_SCAN, joints="".join(VENTANA_JOINT.format(*joint) for joint in joints)
    )
    pages = [
        (stored[:16, :16], "Label Image", None, VENTANA_SCAN),
        (stored, "level=0 mag=20 quality=95", (64, 128), stitching),
    ]
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for pixels, description, tile, xml in pages:
            tags = [(700, "B", len(xml), xml.encode())]
            tiff.write(pixels, tile=tile, description=description, metadata=None, extratags=tags)


def test_overlapping_ventana_tiles_are_stitched(import_slide, tmp_path):
    joints = [("RIGHT", 1, 2, 32, 0), ("RIGHT", 4, 3, 32, 0), ("UP", 2, 3, 0, 0)]
    write_ventana(tmp_path / "images/a.bif", joints)
    row, image = import_slide()
    assert (row["pixel_size"], image.shape[1]) == (0.5, 224)
    assert np.array_equal(image, PIXELS[:, :224])


def test_a_ventana_file_without_vertical_joints_is_rejected(import_slide, tmp_path):
    write_ventana(tmp_path / "images/a.bif", [("RIGHT", 1, 2, 32, 0)])
    with pytest.raises(ftu.InputError, match="invalid size"):
        import_slide()


@pytest.mark.parametrize("has_names", [True, False])
def test_fluorescence_is_not_rgb(import_slide, tmp_path, has_names):
    rng = np.random.default_rng(0)
    channels = np.where(rng.random((3, 64, 64)) < 0.1, 200, 5).astype(np.uint8)
    metadata = {"axes": "CYX"} | (
        {"Channel": {"Name": ["DAPI", "CD31", "CD45"]}} if has_names else {}
    )
    tifffile.imwrite(
        tmp_path / "images/a.ome.tif",
        255 - channels if has_names else channels,
        photometric="minisblack",
        metadata=metadata,
    )
    with pytest.raises(ftu.InputError, match="fluorescence"):
        import_slide(pixel_size=0.5)


def test_the_competitions_tiffs_need_no_openslide(import_slide, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openslide", None)
    description = "Aperio Image Library\n|MPP = 0.4"
    tifffile.imwrite(
        tmp_path / "images/1.tiff", PIXELS, description=description, metadata=None, tile=(64, 64)
    )
    assert np.array_equal(import_slide()[1], PIXELS)


def test_a_png_over_the_pixel_limit_is_rejected_from_its_header(import_slide, tmp_path):
    PIL.Image.new("L", (1, 1)).save(path := tmp_path / "images/a.png")
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 70_000, 70_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(ftu.InputError, match="limit of 4,294,967,296 pixels"):
        ftu.import_images(tmp_path / "images", tmp_path / "data", organ="kidney", pixel_size=1)
