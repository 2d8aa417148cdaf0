"""A whole slide's mask as a one-bit PNG, written in bands. Pillow would need it all in memory."""

import struct
import zlib
from pathlib import Path

import numpy as np

from ftu import rle
from ftu.files import write_atomically

_BAND_PIXELS = 2**22


def write_mask_png(path: Path, row_major_intervals: rle.Intervals, shape: rle.Shape) -> None:
    """Write a mask of `shape`, given as the intervals of its transpose."""
    height, width = shape
    step, compressor = max(_BAND_PIXELS // width, 1), zlib.compressobj(1, strategy=zlib.Z_RLE)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(
            b"\x89PNG\r\n\x1a\n" + _encode_chunk(b"IHDR", struct.pack(">IIB4x", width, height, 1))
        )
        for top in range(0, height, step):
            rows = rle.draw_columns(
                row_major_intervals, width, range(top, min(top + step, height))
            ).T
            lines = np.pad(np.packbits(rows, axis=1), ((0, 0), (1, 0)))  # each starts with filter 0
            if compressed := compressor.compress(lines.tobytes()):
                file.write(_encode_chunk(b"IDAT", compressed))
        file.write(_encode_chunk(b"IDAT", compressor.flush()) + _encode_chunk(b"IEND", b""))


def _encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return (
        struct.pack(">I", len(data))
        + chunk_type
        + data
        + struct.pack(">I", zlib.crc32(chunk_type + data))
    )
