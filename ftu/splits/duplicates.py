"""Finding duplicate images by their fingerprints."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

_MAX_HAMMING_DISTANCE = 32  # of 256 bits; unrelated slides differ in about 128


def find_duplicate_images(
    fingerprints: Sequence[str], references: Sequence[str]
) -> list[list[int]]:
    """Return, for each of `fingerprints`, the indices of the same image in `references`."""
    reference_words, duplicates = _decode_fingerprints(references).view(np.uint64), []
    for bits in _decode_fingerprints(fingerprints):
        differences = reference_words[:, None] ^ _list_orientations(bits)
        distances = np.bitwise_count(differences).sum(axis=2).min(axis=1)
        duplicates.append(np.flatnonzero(distances <= _MAX_HAMMING_DISTANCE).tolist())
    return duplicates


def _decode_fingerprints(fingerprints: Iterable[str]) -> NDArray[np.uint8]:
    return np.frombuffer(bytes.fromhex("".join(fingerprints)), np.uint8).reshape(-1, 32)


def _list_orientations(bits: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Return the fingerprints of all 8 orientations. A flip negates every odd DCT frequency."""
    signs = np.unpackbits(bits).reshape(16, 16)
    rows, columns = np.indices(signs.shape, np.uint8) % 2
    flips = (0, rows, columns, rows ^ columns)
    return np.array(
        [np.packbits(matrix ^ flip) for matrix in (signs, signs.T) for flip in flips]
    ).view("u8")
