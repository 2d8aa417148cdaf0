"""Creating a data directory from a directory of images and their labels."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from ftu import rle
from ftu.competition import DEFAULT_COMPETITION
from ftu.data.csv_files import write_table
from ftu.data.images.discovery import find_slide_images, get_image_name
from ftu.data.images.files import check_no_orientation, read_header, resolve_pixel_size
from ftu.data.import_table import read_import_table
from ftu.data.labels.classes import OutlineFile, select_unit_outlines
from ftu.data.labels.discovery import match_label_files
from ftu.data.labels.mask_images import Background, MaskImage
from ftu.data.labels.outlines import Outline, is_outline_file, read_outlines, write_outlines
from ftu.data.tables import check_id, parse_cell
from ftu.errors import InputError
from ftu.files import copy_file, link_file, stage_output_directory
from ftu.parallel import map_collecting_errors

log = logging.getLogger(__name__)


class LabelOptions(NamedTuple):
    directory: Path | None = None
    class_name: str | None = None
    background: Background | None = None


@dataclass(frozen=True)
class _ImageEntry:
    id: str
    image: Path
    label: Path | None
    columns: Mapping[str, Any]
    """Its values for the table: from `--table`, the image's header and the options."""

    @property
    def shape(self) -> rle.Shape:
        return self.columns["img_height"], self.columns["img_width"]

    @property
    def split(self) -> str:
        return "train" if self.label or "rle" in self.columns else "test"


def import_directory(
    images: Path, out: Path, labels: LabelOptions, table: Path | None, defaults: Mapping[str, Any]
) -> pd.DataFrame:
    """Link the images into the new directory `out`, and return its rows with their `split`.

    `defaults` holds the organ, pixel size and source of an image that has none of its own.
    """
    if not images.is_dir():
        files, masks = {get_image_name(images): images}, list[Path]()
    else:
        files, masks = find_slide_images(images, labels.directory)
    if masks and not labels.directory:
        raise InputError(f"{masks[0]} is named as a mask; pass --labels {images}, or move it")
    label_files = match_label_files(labels.directory, files) if labels.directory else {}
    rows = read_import_table(table, files) if table else {}
    entries = _describe_images(
        [
            _ImageEntry(name, path, label_files.get(name), rows.get(name, {}))
            for name, path in files.items()
        ],
        {
            column: parse_cell(column, str(value))
            for column, value in defaults.items()
            if value is not None
        },
    )
    outlines = _select_outlines(entries, labels.class_name)
    with stage_output_directory(out) as directory:

        def import_entry(entry: _ImageEntry) -> dict[str, Any]:
            link_file(
                entry.image, directory / f"{entry.split}_images" / f"{entry.id}{entry.image.suffix}"
            )
            row = {"id": entry.id, "split": entry.split, **entry.columns}
            if entry.split == "train":
                intervals = _import_label(
                    entry, directory, outlines.get(entry.id), labels.background
                )
                row["rle"] = rle.format_runs(intervals)
            return row

        imported = pd.DataFrame(
            map_collecting_errors(import_entry, entries, "import"), dtype=object
        )
        for split, split_rows in imported.groupby("split"):
            write_table(
                directory / f"{split}.csv",
                split_rows.drop(columns="split").dropna(axis=1, how="all"),
            )
    return imported


def _describe_images(
    entries: Sequence[_ImageEntry], defaults: Mapping[str, Any]
) -> list[_ImageEntry]:
    """Complete each entry's columns from its image's header and from `defaults`."""
    read = map_collecting_errors(
        lambda entry: (entry.id, read_header(entry.image)), entries, "read"
    )
    headers = dict(read)
    # --pixel-size is for the files that state none. If no file needs it, it must agree with them.
    is_option_needed = any(
        not headers[entry.id].pixel_size and "pixel_size" not in entry.columns for entry in entries
    )

    def describe_image(entry: _ImageEntry) -> _ImageEntry:
        header = headers[check_id(entry.id)]
        columns = {
            "img_height": header.shape[0],
            "img_width": header.shape[1],
            **defaults,
            **entry.columns,
        }
        if "organ" not in columns:
            raise InputError("it has no organ; give --organ, or an organ column in --table")
        pixel_size_override = columns.get("pixel_size")
        if header.pixel_size and "pixel_size" not in entry.columns:
            if not is_option_needed:
                resolve_pixel_size(entry.image, header, pixel_size_override)
            pixel_size_override = None
        columns["pixel_size"] = resolve_pixel_size(entry.image, header, pixel_size_override)
        if entry.label and columns.pop("rle", ""):
            raise InputError(f"it has both an RLE in --table and the label {entry.label}; keep one")
        if entry.split == "train":
            check_no_orientation(entry.image, header)
        return replace(entry, columns=columns)

    return map_collecting_errors(describe_image, entries, "read")


def _select_outlines(
    entries: Sequence[_ImageEntry], class_name: str | None
) -> dict[str, list[Outline]]:
    """Return the units' outlines by id. The class is chosen across all of an organ's files."""

    def read_file(entry: _ImageEntry) -> OutlineFile:
        assert entry.label
        return OutlineFile(entry.label, entry.shape, read_outlines(entry.label))

    outlined = [entry for entry in entries if entry.label and is_outline_file(entry.label)]
    if class_name and not outlined:
        raise InputError("--class selects outlines, but no label is a GeoJSON file")
    selected: dict[str, list[Outline]] = {}
    for organ in [None] if class_name else sorted({entry.columns["organ"] for entry in outlined}):
        group = [entry for entry in outlined if organ in (None, entry.columns["organ"])]
        unit_names = [DEFAULT_COMPETITION.classes.get(organ, organ), organ] if organ else []
        units = select_unit_outlines(
            map_collecting_errors(read_file, group, "read"), unit_names, class_name
        )
        selected |= zip((entry.id for entry in group), units, strict=True)
    return selected


def _import_label(
    entry: _ImageEntry, out: Path, outlines: Sequence[Outline] | None, background: Background | None
) -> rle.Intervals:
    """Return the mask, and copy into `out` whatever separates its units."""
    if not entry.label:
        return rle.parse(entry.columns["rle"], entry.shape)
    if outlines is not None:
        _check_outlines_inside(outlines, entry.shape, entry.label)
        write_outlines(out / "train_annotations" / f"{entry.id}.json", outlines)
        return rle.union([outline.fill(entry.shape) for outline in outlines])
    mask_image = MaskImage(entry.label, entry.shape)
    if mask_image.is_numbered:
        copy_file(entry.label, out / "train_masks" / f"{entry.id}{entry.label.suffix.lower()}")
    return mask_image.read_intervals(background)


def _check_outlines_inside(outlines: Sequence[Outline], shape: rle.Shape, path: Path) -> None:
    """Reject an outline that is wholly outside the image. Crossing its edge is allowed."""
    for outline in outlines:
        (left, top), (right, bottom) = outline.rings[0].min(axis=0), outline.rings[0].max(axis=0)
        if (
            top >= shape[0]
            or left >= shape[1]
            or min(right, bottom) + outline.has_pixel_vertices <= 0
        ):
            raise InputError(
                f"{path} has an outline outside its {shape[0]} x {shape[1]} image, at x = "
                f"{left:g} to {right:g}, y = {top:g} to {bottom:g}"
            )
