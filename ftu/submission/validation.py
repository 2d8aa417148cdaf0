"""Validating a submission at least as strictly as Kaggle, without any normalisation."""

import codecs
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ftu import rle
from ftu.competition import Competition
from ftu.data.competition_file import load_competition
from ftu.data.csv_files import read_cells
from ftu.data.directory import read_test_shapes
from ftu.errors import ErrorCollector, InputError
from ftu.files import file_starts_with

_SAMPLE_PLACEHOLDER = "12 34"
_MIN_RUNS_FOR_SHAPE_CHECK = 20


@dataclass
class ValidationResult:
    row_count: int = 0
    errors: ErrorCollector = field(default_factory=ErrorCollector)
    """What Kaggle would reject."""
    warnings: list[str] = field(default_factory=list)
    """What Kaggle would accept, and score at or near zero."""


def validate_submission(path: Path, data: Path) -> ValidationResult:
    """Validate the file against the ids and sizes of `data`'s test images."""
    competition = load_competition(data)
    return validate_against_shapes(path, read_test_shapes(data, competition), competition)


def validate_against_shapes(
    path: Path,
    shapes: Mapping[str, rle.Shape],
    competition: Competition,
    blanked: Collection[str] = (),
) -> ValidationResult:
    """Validate the file against each id's image shape. The `blanked` ids are meant to be empty."""
    table, result = read_cells(path), ValidationResult()
    if file_starts_with(path, codecs.BOM_UTF8.decode()):
        result.errors.append(
            f"{path}: a byte-order mark precedes the header; save it as plain UTF-8"
        )
    rows = (
        (line, [cell for cell in row if isinstance(cell, str)]) for line, *row in table.itertuples()
    )
    if tuple(header := next(rows, (0, []))[1]) != competition.submission_columns:
        expected, actual = ",".join(competition.submission_columns), ",".join(header)[:60]
        result.errors.append(f"{path}: the header must be exactly {expected!r}, got {actual!r}")
        return result

    lines: dict[str, int] = {}
    empty_ids = []
    for line, cells in rows:
        with result.errors.collect(
            f"{path} line {line} (id {cells[0][:40]})" if cells else f"{path}"
        ):
            slide_id, text = _validate_row(cells, line, shapes, lines)
            if not text:
                empty_ids.append(slide_id)
            elif warning := _validate_mask(text, shapes[slide_id], competition):
                result.warnings.append(f"id {slide_id}: {warning}")
    if missing := [slide_id for slide_id in shapes if slide_id not in lines]:
        result.errors.append(f"{path}: ids missing: {', '.join(missing)}")
    empty_ids = [
        slide_id
        for slide_id in empty_ids
        if slide_id not in blanked and not competition.allow_empty
    ]
    if empty_ids and len(empty_ids) == len(shapes) - len(blanked):
        result.errors.append(f"{path}: every mask is empty, so it would score zero")
    else:
        result.warnings += [
            f"id {slide_id}: the mask is empty and will score zero" for slide_id in empty_ids
        ]
    result.row_count = len(lines)
    return result


def _validate_row(
    cells: Sequence[str], line: int, ids: Collection[str], lines: dict[str, int]
) -> tuple[str, str]:
    """Return the row's id and RLE, and record its line number in `lines`."""
    if not cells:
        raise InputError(f"line {line} is blank")
    if (slide_id := cells[0]) not in ids:
        raise InputError(f"{slide_id[:40]!r} is not an id of the test set")
    if lines.setdefault(slide_id, line) != line:
        raise InputError(f"the id is also on line {lines[slide_id]}")
    if len(cells) != 2:
        raise InputError(f"the row has {len(cells)} cells, expected 2")
    return slide_id, cells[1]


def _validate_mask(text: str, shape: rle.Shape, competition: Competition) -> str | None:
    """Raise if the RLE is invalid. Return a warning if it is valid but almost certainly wrong."""
    intervals = rle.parse(text, shape, must_ascend=True)
    if text != " ".join(text.split()):
        raise InputError("the RLE must have one space between numbers, and none around them")
    if text == _SAMPLE_PLACEHOLDER:
        return "the mask is the sample submission's placeholder and will score zero"
    shape = shape[::-1] if competition.rle_order == "rows" else shape
    if rle.looks_row_major(intervals, shape):
        order = competition.rle_order
        return f"the mask looks transposed and will score near zero; the RLE order is by {order}"
    adjacent_area = rle.compute_intersection_area(intervals, intervals + shape[0])
    if len(intervals) >= _MIN_RUNS_FOR_SHAPE_CHECK and adjacent_area < 0.1 * rle.area(intervals):
        return "the mask is scattered and will score near zero; it may be encoded at another size"
    return None
