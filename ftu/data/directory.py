"""Reading a data directory's tables and image headers into slides."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

from ftu import rle
from ftu.competition import Competition
from ftu.data.competition_file import load_competition
from ftu.data.images.discovery import find_slide_images, get_image_name, list_images
from ftu.data.images.files import check_no_orientation, read_header, resolve_pixel_size
from ftu.data.slides import DONOR_COLUMNS, Slide
from ftu.data.tables import SIZE_COLUMNS, index_by_id, read_table
from ftu.errors import ErrorCollector, InputError, format_suggestion, format_truncated_list
from ftu.names import parse_organ, parse_source

log = logging.getLogger(__name__)

Split = Literal["train", "test"]
SPLITS: tuple[Split, ...] = ("train", "test")

_IMAGE_COLUMNS = ("organ", *SIZE_COLUMNS, "pixel_size")


def read_slides(data: Path, split: Split, competition: Competition | None = None) -> list[Slide]:
    """Return the slides of a split, or raise every error in its rows and image headers."""
    competition = competition or load_competition(data)
    slides = read_valid_slides(data, split, competition, errors := ErrorCollector())
    errors.raise_if_any()
    images = data / competition.paths.get_images(split)
    if message := describe_unlisted_images(images, [slide.id for slide in slides]):
        log.warning("warning: %s", message)
    return slides


def find_slide(data: Path, slide_id: str) -> Slide:
    competition, errors = load_competition(data), ErrorCollector()
    for split in SPLITS:
        if (data / competition.paths.get_table(split)).exists():
            for slide in read_valid_slides(data, split, competition, errors):
                if slide.id == slide_id:
                    return slide
    raise InputError("\n".join([f"{data} has no readable slide with id {slide_id}", *errors]))


def read_slides_from_images(
    path: Path, organ: str, pixel_size: float | None, source: str | None
) -> list[Slide]:
    """Return a slide for an image file, or for each one in a directory. Its id is its name."""
    organ, source, errors, slides = parse_organ(organ), parse_source(source), ErrorCollector(), []
    images = find_slide_images(path)[0] if path.is_dir() else {get_image_name(path): path}
    for slide_id, file in images.items():
        with errors.collect():
            header = read_header(file)
            resolved = resolve_pixel_size(file, header, pixel_size)
            slides.append(Slide(slide_id, organ, source, header.shape, resolved, file))
    errors.raise_if_any()
    return slides


def read_valid_slides(
    data: Path,
    split: Split,
    competition: Competition,
    errors: ErrorCollector,
    *,
    trust_table: bool = False,
) -> list[Slide]:
    """Return the slides whose row and image header are valid, and add the rest to `errors`.

    With `trust_table`, the pixel size in an image's metadata is ignored.
    """
    table_path = data / competition.paths.get_table(split)
    required = [*_IMAGE_COLUMNS] if competition.is_default else []
    optional = [*_IMAGE_COLUMNS, "data_source", *DONOR_COLUMNS]
    if split == "train":
        required.append("rle")
        optional.append("fold")
    table = read_table(table_path, required, optional, errors, competition)
    directory = data / competition.paths.get_images(split)
    if not directory.is_dir():
        errors.append(f"{directory} does not exist")
        return []
    images, slides = _index_images(directory), []
    for row in table.to_dict("records"):
        with errors.collect():
            path = _select_image(row["id"], directory, images)
            slides.append(_create_slide(row, path, competition, trust_table))
    if _ends_inside_rle(table_path) and (
        message := describe_unlisted_images(directory, table["id"])
    ):
        errors.append(f"{message}, and its last line is unterminated; the file may be truncated")
    return slides


def read_test_shapes(data: Path, competition: Competition) -> dict[str, rle.Shape]:
    """Return each test image's shape: from the table if it has sizes, else from the header."""
    required = SIZE_COLUMNS if competition.is_default else ()
    table = read_table(
        data / competition.paths.test_table, required, SIZE_COLUMNS, None, competition
    )
    if table["shape"].notna().all():
        return index_by_id(table, "shape")
    return {slide.id: slide.shape for slide in read_slides(data, "test", competition)}


def describe_unlisted_images(directory: Path, ids: Iterable[str]) -> str | None:
    images = _index_images(directory)
    listed = {path for slide_id in ids for path in images.get(slide_id, ())}
    unlisted = sorted(
        {path.name for paths in images.values() for path in paths} - {path.name for path in listed}
    )
    if not unlisted:
        return None
    names = format_truncated_list(unlisted, max_count=5)
    return f"the table of {directory} has no row for {len(unlisted)} images: {names}"


def _ends_inside_rle(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 64, 0))
        return not file.read().strip(b"0123456789 ")


def _index_images(directory: Path) -> dict[str, list[Path]]:
    images = defaultdict(list)
    for path in list_images(directory):
        for name in {path.stem, get_image_name(path)}:
            images[name].append(path)
    # `normalize_ids` reads a column of ids such as `1.0` as `1`.
    return {re.sub(r"^(\d+)[.,]0+$", r"\1", name): paths for name, paths in images.items()} | images


def _select_image(slide_id: str, directory: Path, images: Mapping[str, list[Path]]) -> Path:
    if not (paths := images.get(slide_id)):
        raise InputError(f"{directory} has no image for id {slide_id} ({slide_id}.tiff)")
    if len(paths) > 1:
        raise InputError(
            f"id {slide_id} has several images: {format_truncated_list(paths)}; keep one"
        )
    return paths[0]


def _create_slide(
    row: dict[Any, Any], path: Path, competition: Competition, trust_table: bool
) -> Slide:
    header = read_header(path)
    if row["shape"] not in (None, header.shape):
        raise InputError(
            f"{path} is {header.shape[0]} high and {header.shape[1]} wide, "
            f"but its row says {row['shape'][0]} and {row['shape'][1]}"
        )
    organ, source = _resolve_organ(row, competition), row["data_source"]
    pixel_size = row["pixel_size"]
    pixel_size = pixel_size or competition.sources[
        competition.resolve_source(source)
    ].get_pixel_size(organ)
    if not (trust_table and pixel_size):
        pixel_size = resolve_pixel_size(path, header, pixel_size)
    if (intervals := row["intervals"]) is not None:
        check_no_orientation(path, header)
        if row["shape"] is None:
            _check_mask_fits(intervals, header.shape, path)
        intervals = competition.convert_to_column_major(intervals, header.shape)
    optional = {key: row.get(key) for key in (*DONOR_COLUMNS, "fold")}
    return Slide(row["id"], organ, source, header.shape, pixel_size, path, intervals, **optional)


def _resolve_organ(row: dict[Any, Any], competition: Competition) -> str:
    organ, classes = row["organ"], list(competition.classes)
    if organ is None and len(classes) > 1:
        raise InputError(
            f"the table needs a column {competition.columns.organ!r}, for {len(classes)} classes"
        )
    if organ is not None and organ not in classes and not competition.is_default:
        raise InputError(
            f"id {row['id']}: unknown class {organ!r}; {format_suggestion(organ, classes)}"
        )
    return organ or classes[0]


def _check_mask_fits(intervals: rle.Intervals, shape: rle.Shape, path: Path) -> None:
    with (errors := ErrorCollector()).collect(str(path)):
        rle.check_inside(intervals, shape)
    errors.raise_if_any()
