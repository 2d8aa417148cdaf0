"""Content hashes of slides.

A digest changes with any byte of the image file or the label. A fingerprint is a perceptual hash:
it is invariant to the file format, compression, resizing, flips and rotation by 90 degrees.
"""

import hashlib
from functools import cache
from pathlib import Path

import cv2
import numpy as np

from ftu import rle
from ftu.data.images.pixels import Image, fill_unscanned_background
from ftu.data.resampling import create_thumbnail, read_at_resolution, resize_array
from ftu.data.slides import Slide
from ftu.files import hash_file

_DIGEST_LENGTH = 16
_DCT_SIZE = 64
_FREQUENCIES = slice(4, 20)  # lower frequencies only encode the round shape of a tissue core


def compute_digest(slide: Slide) -> str:
    """Return the hash of the image file, followed by the hash of the mask and pixel size."""
    image_digest = _hash_image_file(*_get_file_version(slide.path))
    return image_digest + compute_label_digest(slide.labels, slide.pixel_size)


def compute_label_digest(intervals: rle.Intervals | None, pixel_size: float) -> str:
    mask = b"" if intervals is None else intervals.astype("<i8").tobytes()
    return hashlib.sha256(mask + repr(pixel_size).encode()).hexdigest()[:_DIGEST_LENGTH]


def get_image_digest(slide_digest: str) -> str:
    return slide_digest[:_DIGEST_LENGTH]


def compute_fingerprint(slide: Slide) -> str:
    return _fingerprint_file(max(slide.shape), *_get_file_version(slide.path))


def fingerprint_image(image: Image) -> str:
    """Return the signs of 256 DCT coefficients, as 64 hex digits."""
    small, _ = fill_unscanned_background(create_thumbnail(image, 4 * _DCT_SIZE), resampled=True)
    grey = resize_array(small.mean(axis=2, dtype=np.float32), (_DCT_SIZE, _DCT_SIZE))
    return np.packbits(cv2.dct(grey)[_FREQUENCIES, _FREQUENCIES] > 0).tobytes().hex()


def _get_file_version(path: Path) -> tuple[Path, int, int, int]:
    status = path.stat()
    return path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def _hash_image_file(path: Path, *_version: int) -> str:
    return hash_file(path)[:_DIGEST_LENGTH]


@cache
def _fingerprint_file(side: int, path: Path, *_version: int) -> str:
    return fingerprint_image(read_at_resolution(path, 1, max(side / 512, 1)).image)
