"""Opening, reading and writing image files, whatever their format."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import tifffile
from numpy.typing import NDArray

from ftu.data.images.pillow import PillowReader
from ftu.data.images.pixels import Image, fill_unscanned_background
from ftu.data.images.reader import (
    ImageReader,
    PixelSize,
    check_pixel_count,
    is_plausible_pixel_size,
)
from ftu.data.images.scanners import SCANNER_SUFFIXES, needs_openslide, open_scanner_image
from ftu.data.images.tiff import TiffReader
from ftu.data.tables import check_pixel_size
from ftu.errors import InputError
from ftu.files import file_starts_with, require_file, write_bytes
from ftu.rle import MAX_DRAWN_PIXELS, MAX_PIXELS, Shape

_PIXEL_SIZE_TOLERANCE = 1.1  # 0.25 and 0.2527 describe the same scanner
_MAX_PIXEL_ASPECT_RATIO = 1.02


class Header(NamedTuple):
    shape: Shape
    pixel_size: PixelSize | None
    """None if the file states no pixel size, or only a placeholder."""
    orientation: int


@contextmanager
def open_image(path: Path) -> Iterator[ImageReader]:
    """Open an image. Any exception in the block becomes an `InputError` that names the file."""
    require_file(path)
    try:
        with ExitStack() as stack:
            reader = _create_reader(path, stack)
            check_pixel_count(reader.shapes[0], MAX_PIXELS)
            yield reader
    except MemoryError:
        raise
    except Exception as error:  # each codec has its own exception types
        cause = error if isinstance(error, InputError) else f"it is corrupt or truncated ({error})"
        raise InputError(f"{path} cannot be read: {cause}") from error


def _create_reader(path: Path, stack: ExitStack) -> ImageReader:
    if path.suffix.lower() in SCANNER_SUFFIXES:
        return stack.enter_context(open_scanner_image(path))
    if not any(file_starts_with(path, byte_order) for byte_order in ("II", "MM")):
        return PillowReader(path, stack.enter_context(PIL.Image.open(path)))
    tiff = stack.enter_context(tifffile.TiffFile(path))
    if needs_openslide(tiff, path):
        return stack.enter_context(open_scanner_image(path))
    return TiffReader(tiff)


def read_header(path: Path) -> Header:
    with open_image(path) as reader:
        width, height = reader.read_pixel_size() or (0, 0)
        pixel_size = (round(width, 5), round(height, 5)) if is_plausible_pixel_size(width) else None
        orientation = reader.orientation if 1 <= reader.orientation <= 8 else 1
        return Header(reader.shapes[0], pixel_size, orientation)


def resolve_pixel_size(path: Path, header: Header, override: float | None) -> float:
    """Return the `given` pixel size, or else the header's. Raise if the two contradict."""
    if override is not None:
        check_pixel_size(override)
    if not header.pixel_size:
        if override is None:
            raise InputError(f"{path} does not state its pixel size; give --pixel-size")
        return override
    width, height = header.pixel_size
    if max(width, height) > _MAX_PIXEL_ASPECT_RATIO * min(width, height):
        raise InputError(
            f"{path} has pixels that are not square: {width:g} x {height:g} µm; "
            "resample it to square pixels"
        )
    if override and max(width, override) > _PIXEL_SIZE_TOLERANCE * min(width, override):
        raise InputError(
            f"{path} states a pixel size of {width:g} µm, not {override:g}; "
            "use that value, or save the image without its wrong resolution"
        )
    return override or width


def check_no_orientation(path: Path, header: Header) -> None:
    if header.orientation != 1:
        raise InputError(
            f"{path} has an orientation tag, so its mask may match either the stored or the "
            "rotated pixels; save it again without the tag"
        )


def decode_whole(reader: ImageReader) -> Image:
    check_pixel_count(reader.shapes[0], MAX_DRAWN_PIXELS)
    (image,) = reader.read_bands(0, 2 * MAX_PIXELS)
    return image


def read_image(path: str | Path) -> Image:
    """Return the stored pixels at full size, with the unscanned area in the colour of glass."""
    with open_image(Path(path)) as reader:
        return fill_unscanned_background(decode_whole(reader))[0]


def apply_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Rotate and flip stored pixels as a viewer does for the `orientation` tag."""
    flipped_axes = ((), (1,), (0, 1), (0,))[(orientation - 1) % 4]
    return np.flip(pixels.swapaxes(0, 1) if orientation > 4 else pixels, flipped_axes)


def write_image(path: Path, pixels: NDArray[Any], **options: Any) -> None:
    """Write RGB or boolean pixels in the format of the suffix, with Pillow's save `options`."""
    content = io.BytesIO()  # Pillow's JPEG encoder does not report a full disk
    image_format = PIL.Image.registered_extensions()[path.suffix.lower()]
    PIL.Image.fromarray(pixels).save(content, image_format, quality=90, **options)
    write_bytes(path, content.getvalue())
