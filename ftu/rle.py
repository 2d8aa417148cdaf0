"""The competition's run-length encoding: `start length` pairs, from 1, down the columns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ftu.errors import InputError

MAX_PIXELS = 2**36
MAX_DRAWN_PIXELS = 2**32

Mask = NDArray[np.bool_]
Shape = tuple[int, int]
"""(height, width)"""
Intervals = NDArray[np.int64]
"""(n, 2): the start and stop of each RLE run, counted from 0, stop excluded; ascending."""

_BAND_PIXELS = 2**24
_RLE_CHARACTERS = b"0123456789 \t\r\n"


def encode(mask: ArrayLike) -> str:
    """Encode a mask as a column-major RLE string.

    Args:
        mask: Shape (height, width). Any non-zero integer is foreground.

    Raises:
        InputError: `mask` is not two-dimensional, or holds fractions.

    Examples:
        >>> encode([[1, 0, 0], [1, 1, 0]])
        '1 2 4 1'
    """
    return format_runs(find_intervals(mask))


def format_runs(intervals: Intervals) -> str:
    """Format intervals as an RLE string.

    Args:
        intervals: int64, shape (n, 2): each run's start and exclusive stop, counted from 0.
    """
    starts, stops = intervals.T
    numbers = np.column_stack([starts + 1, stops - starts]).ravel().tolist()
    return (b"%d " * len(numbers) % tuple(numbers))[:-1].decode()  # twice as fast as joining


def decode(text: str, shape: Shape) -> Mask:
    """Decode a column-major RLE string to a boolean mask.

    Args:
        text: `start length` pairs, counted from 1. An empty string is an empty mask.
        shape: (height, width), with 1 to 2**32 pixels.

    Raises:
        InputError: `text` is malformed, or its runs overlap or exceed `shape`.

    Examples:
        >>> decode("1 2 4 1", (2, 3)).astype(int).tolist()
        [[1, 0, 0], [1, 1, 0]]
    """
    return draw(parse(text, shape), shape)


def parse(text: str, shape: Shape | None = None, *, must_ascend: bool = False) -> Intervals:
    """Parse an RLE string to sorted intervals: int64, shape (n, 2).

    Args:
        text: `start length` pairs, counted from 1.
        shape: The image's (height, width), if it is known.
        must_ascend: Reject runs that are not in ascending order.

    Raises:
        InputError: `text` is malformed, or its runs overlap or exceed `shape`.
    """
    if not isinstance(text, str):
        raise InputError(f"an RLE must be a string, got {text!r}; an empty mask is ''")
    numbers = _parse_numbers(text)
    if len(numbers) % 2:
        raise InputError(f"the RLE has {len(numbers)} numbers, an odd count; it may be truncated")
    if not numbers.all():
        raise InputError("the RLE holds a 0; pixels count from 1 and a run has 1 or more")
    starts, lengths = numbers[::2] - 1, numbers[1::2]
    intervals = np.column_stack([starts, starts + lengths])
    check_inside(intervals, shape)
    if (starts[1:] < starts[:-1]).any():
        if must_ascend:
            raise InputError("the RLE's runs are not in ascending order")
        intervals = intervals[starts.argsort()]
    overlapping = intervals[1:, 0] < intervals[:-1, 1]
    if overlapping.any():
        pixel = intervals[overlapping.argmax() + 1, 0] + 1
        raise InputError(f"the RLE's runs overlap at pixel {pixel}")
    return intervals


def check_inside(intervals: Intervals, shape: Shape | None) -> None:
    """Raise `InputError` if `intervals` exceed `shape`, or `MAX_PIXELS` without a shape."""
    pixels = int(shape[0]) * int(shape[1]) if shape else MAX_PIXELS
    if shape and not (min(shape) > 0 and pixels <= MAX_PIXELS):
        raise InputError(f"a mask holds 1 to {MAX_PIXELS:,} pixels, not {shape[0]} x {shape[1]}")
    starts, stops = intervals.T
    outside = (stops > pixels) | (stops < starts)  # a huge length overflows int64
    if outside.any():
        start, stop = intervals[outside.argmax()].tolist()
        image = f"the {shape[0]} x {shape[1]} image" if shape else "any image"
        run = f"{start + 1} {(stop - start) % 2**64}"
        raise InputError(f"the RLE's run '{run}' lies outside {image}")


def _parse_numbers(text: str) -> NDArray[np.int64]:
    raw = text.encode(errors="replace").strip()
    if raw.translate(None, _RLE_CHARACTERS):
        token = next(token for token in raw.split() if not token.isdigit()).decode()
        raise InputError(f"the RLE holds {token[:20]!r}; it takes whole numbers and spaces only")
    return np.fromstring(raw, dtype=np.int64, sep=" ")


def find_intervals(mask: ArrayLike) -> Intervals:
    """Return the intervals of the non-zero pixels of a (height, width) mask."""
    pixels = np.asarray(mask)
    if pixels.ndim != 2 or not pixels.size:
        raise InputError(f"a mask must have shape (height, width), got {pixels.shape}")
    if pixels.dtype != np.uint8:
        pixels = convert_to_mask(pixels).view(np.uint8)
    height, width = pixels.shape
    # Find changes in the mask's own memory order: transposing it would cost more than all else.
    if pixels.flags.f_contiguous:
        boundaries = _find_transitions(pixels.ravel("F"), 1)
    else:
        rows, columns = np.divmod(_find_transitions(pixels.ravel("C"), width), width)
        column_starts = np.flatnonzero((pixels[0, 1:] > 0) != (pixels[-1, :-1] > 0)) + 1
        boundaries = np.sort(np.append(columns * height + rows, column_starts * height))
    first, last = np.flatnonzero(pixels[0, 0]), np.flatnonzero(pixels[-1, -1]) + pixels.size
    return np.concatenate([first, boundaries, last]).reshape(-1, 2)


def _find_transitions(flat: NDArray[np.uint8], step: int) -> NDArray[np.int64]:
    """Return the indices at which `flat` and `flat` shifted by `step` differ in being non-zero."""
    before, after = flat[:-step], flat[step:]
    aligned_length = len(after) // 8 * 8  # masks are mostly uniform, so compare 8 pixels per word
    word_indices = np.flatnonzero(
        before[:aligned_length].view(np.uint64) != after[:aligned_length].view(np.uint64)
    )
    indices = np.append(
        8 * word_indices[:, None] + np.arange(8), np.arange(aligned_length, len(after))
    )
    return indices[(before[indices] > 0) != (after[indices] > 0)] + step


def draw(intervals: Intervals, shape: Shape) -> Mask:
    """Rasterize intervals to a boolean mask.

    Args:
        intervals: int64, shape (n, 2): each run's start and exclusive stop, counted from 0.
        shape: (height, width), with at most 2**32 pixels.

    Raises:
        InputError: `shape` has too many pixels.
    """
    height, width = map(int, shape)
    if height * width > MAX_DRAWN_PIXELS:
        raise InputError(f"a mask holds 1 to {MAX_DRAWN_PIXELS:,} pixels, not {height} x {width}")
    lengths = np.diff(intervals.ravel(), prepend=0, append=height * width)
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(width, height).T


def draw_columns(intervals: Intervals, height: int, columns: range) -> Mask:
    """Rasterize a range of `columns` of a mask that is too large to allocate."""
    start, stop = columns.start * height, columns.stop * height
    first, last = intervals[:, 1].searchsorted(start), intervals[:, 0].searchsorted(stop)
    return draw(intervals[first:last].clip(start, stop) - start, (height, len(columns)))


def embed_mask(mask: Mask, top: int, left: int, height: int) -> Intervals:
    """Return the intervals of `mask` at (`top`, `left`) in a larger mask of `height` rows."""
    padded_height = len(mask) + 1  # the padding row ends every interval within its column
    columns, rows = np.divmod(find_intervals(np.pad(mask, ((0, 1), (0, 0)))), padded_height)
    return (columns + left) * height + rows + top


def union(parts: Sequence[Intervals]) -> Intervals:
    """Merge interval arrays into one sorted array without overlaps."""
    joined = np.concatenate([np.empty((0, 2), np.int64), *parts])
    starts, stops = np.sort(joined, axis=0).T
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    first, last = np.append(starts[:1], starts[gaps + 1]), np.append(stops[gaps], stops[-1:])
    return np.column_stack([first, last])


def transpose(intervals: Intervals, shape: Shape) -> Intervals:
    """Return the intervals of the transpose of a mask of `shape`, rasterizing it in bands."""
    height, width = shape
    step = max(_BAND_PIXELS // height, 1)
    bands = (range(left, min(left + step, width)) for left in range(0, width, step))
    return union(
        [
            embed_mask(draw_columns(intervals, height, band).T, band.start, 0, width)
            for band in bands
        ]
    )


def convert_to_mask(mask: ArrayLike) -> Mask:
    """Convert to booleans. Raise `InputError` for probabilities that were not thresholded."""
    pixels: NDArray[Any] = np.asarray(mask)
    if pixels.dtype.kind == "f" and (pixels != pixels.round()).any():
        raise InputError("the mask holds fractions or NaN; apply a threshold first")
    return pixels.astype(bool, copy=False)


def area(intervals: Intervals) -> int:
    """Return the number of pixels in `intervals`."""
    return int((intervals[:, 1] - intervals[:, 0]).sum())


def compute_intersection_area(first: Intervals, second: Intervals) -> int:
    """Return the number of pixels in both interval arrays, without rasterizing them."""
    if not len(first):
        return 0
    # The cumulative area of `first` is piecewise linear in the pixel index.
    lengths = first[:, 1] - first[:, 0]
    totals = lengths.cumsum()
    cumulative_area = np.interp(
        second, first.ravel(), np.column_stack([totals - lengths, totals]).ravel()
    )
    return round((cumulative_area[:, 1] - cumulative_area[:, 0]).sum())


def looks_row_major(intervals: Intervals, shape: Shape) -> bool:
    """Return whether the runs form connected shapes only in row-major order.

    The result is always False for a square image.
    """
    height, width = shape
    # In a connected shape, nearly every pixel has a neighbour one stride later.
    isolated_by_columns, isolated_by_rows = (
        area(intervals) - compute_intersection_area(intervals, intervals + stride)
        for stride in (height, width)
    )
    return len(intervals) >= 20 and isolated_by_columns > 3 * isolated_by_rows
