"""The table of `ftu import --table`, which describes each image."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from ftu.data.csv_files import normalize_ids, read_sheet
from ftu.data.tables import check_not_truncated, is_blank, parse_cell
from ftu.errors import ErrorCollector, InputError

_COLUMNS = ("organ", "data_source", "pixel_size", "patient", "fold", "age", "sex", "rle")
_SIMILAR_HEADERS = {
    "patient": "patient|donor",
    "pixel_size": "pixel|mpp|micron|resolution",
    "rle": "(^|_)rle(_|$)|encod",
}


def read_import_table(path: Path, images: Mapping[str, Path]) -> dict[str, dict[str, Any]]:
    """Return the parsed, non-blank cells of each image's row. An `rle` cell is kept as text."""
    sheet = read_sheet(path, (), errors := ErrorCollector(), keys=("file", "id"))
    key = "file" if "file" in sheet else "id"
    _check_headers(sheet, key, path)
    sheet = sheet.assign(
        **{name: normalize_ids(sheet[name]) for name in (key, "patient") if name in sheet}
    )
    ids = {re.sub(r"^(\d+)\.0+$", r"\1", slide_id): slide_id for slide_id in images}
    ids |= {name: slide_id for slide_id, file in images.items() for name in (slide_id, file.name)}
    rows: dict[str, dict[str, Any]] = {}
    for line, cells in sheet.filter([key, *_COLUMNS]).to_dict("index").items():
        name = re.split(r"[/\\]", cells.pop(key))[-1]
        with errors.collect(f"{path} line {line} ({name[:40]})"):
            if name not in ids:
                raise InputError("there is no such image")
            if ids[name] in rows:
                raise InputError("the image has an earlier row")
            rows[ids[name]] = _parse_cells(cells)
    errors.raise_if_any()
    return rows


def _check_headers(sheet: pd.DataFrame, key: str, path: Path) -> None:
    if duplicated := sorted(set(sheet.columns[sheet.columns.duplicated()]) & {key, *_COLUMNS}):
        raise InputError(f"{path} has more than one column for {', '.join(duplicated)}")
    for column, pattern in _SIMILAR_HEADERS.items():
        similar = [
            name for name in sheet.columns if name not in _COLUMNS and re.search(pattern, name)
        ]
        if similar and column not in sheet:
            unit = ", in microns" if column == "pixel_size" else ""
            raise InputError(
                f"{path} has the unknown column {similar[0]!r}; rename it to {column}{unit}, or "
                "remove it"
            )


def _parse_cells(cells: dict[Any, str]) -> dict[str, Any]:
    values = {
        column: parse_cell(column, text) for column, text in cells.items() if not is_blank(text)
    }
    if "rle" in cells:  # a blank cell is an empty mask, as in train.csv
        check_not_truncated(cells["rle"])
        values.setdefault("rle", "")
    return values
