"""The competition's tables, parsed to DataFrames of validated values."""

import dataclasses
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import pandas as pd

from ftu import rle
from ftu.competition import DEFAULT_COMPETITION, Competition
from ftu.data.csv_files import normalize_ids, read_sheet
from ftu.errors import ErrorCollector, InputError
from ftu.names import normalize_name, parse_organ, parse_source

MIN_PIXEL_SIZE, MAX_PIXEL_SIZE = 0.05, 50
SIZE_COLUMNS = ("img_height", "img_width")
_SPREADSHEET_CELL_LIMIT = 32_767
_BLANKS = {"", "nan", "na", "n/a", "#n/a", "<na>", "none", "null"}


def read_table(
    path: Path,
    required_columns: Collection[str],
    optional_columns: Collection[str] = (),
    errors: ErrorCollector | None = None,
    competition: Competition = DEFAULT_COMPETITION,
) -> pd.DataFrame:
    """Return the `id` and the requested columns of the valid rows, by line number.

    `rle` becomes `intervals`, in the table's own RLE order, and the two sizes become `shape`. A
    blank cell or an absent optional column is None. Errors in rows are raised together, or appended
    to `errors` if it is given.
    """
    collected = ErrorCollector() if errors is None else errors
    table = parse_sheet(
        read_competition_sheet(path, ("id", *required_columns), collected, competition),
        path,
        {*required_columns, *optional_columns},
        collected,
    )
    if errors is None:
        collected.raise_if_any()
    return table


def parse_sheet(
    sheet: pd.DataFrame, name: object, selected_columns: Collection[str], errors: ErrorCollector
) -> pd.DataFrame:
    """Parse a table of strings as `read_table` does. Error messages call the table `name`."""
    columns = ["id", *sorted(set(selected_columns) - {"id"})]
    if duplicated := sorted(set(sheet.columns[sheet.columns.duplicated()]) & set(columns)):
        raise InputError(f"{name} has more than one column for {', '.join(duplicated)}")
    sheet = sheet.filter(columns).assign(id=normalize_ids(sheet["id"]))
    if "patient" in sheet:
        sheet["patient"] = normalize_ids(sheet["patient"])
    first_lines = sheet.index.to_series().groupby(sheet["id"]).transform("first").to_dict()
    # A longer cell proves that no spreadsheet truncated this file.
    max_rle_length = max(map(len, sheet.get("rle", [])), default=0)

    rows: dict[Any, dict[str, Any]] = {}
    for line, cells in sheet.to_dict("index").items():
        with errors.collect(f"{name} line {line} (id {cells['id'][:40]})"):
            if cells["id"] and first_lines[line] != line:
                raise InputError(f"the id is also on line {first_lines[line]}")
            if max_rle_length <= _SPREADSHEET_CELL_LIMIT:
                check_not_truncated(cells.get("rle", ""))
            rows[line] = dict.fromkeys(columns) | _parse_row(cells)
    names = [*(name for name in columns if name != "rle"), "shape", "intervals"]
    return pd.DataFrame(list(rows.values()), list(rows), names, dtype=object)


def read_competition_sheet(
    path: Path, required_columns: Collection[str], errors: ErrorCollector, competition: Competition
) -> pd.DataFrame:
    """Read a table of strings, renaming the competition's columns to ftu's."""
    aliases = {alias: name for name, alias in dataclasses.asdict(competition.columns).items()}
    aliases |= dict(zip(competition.submission_columns, ("id", "rle"), strict=True))
    return read_sheet(path, required_columns, errors, aliases=aliases)


def read_ids(path: Path, competition: Competition = DEFAULT_COMPETITION) -> list[str]:
    """Return every id in the table, even if other cells of its row are invalid."""
    sheet = read_competition_sheet(path, ("id",), errors := ErrorCollector(), competition)
    errors.raise_if_any()
    return normalize_ids(sheet["id"]).unique().tolist()


def parse_dataframe(
    table: pd.DataFrame, name: object, optional_columns: Collection[str], errors: ErrorCollector
) -> pd.DataFrame:
    """Parse a user's DataFrame of `id` and `rle` as `read_table` parses a file."""
    table = table.reset_index() if table.index.name == "id" else table.reset_index(drop=True)
    if "rle" not in table:
        table = table.rename(columns=dict.fromkeys(("encoding", "predicted"), "rle"))
    if missing := [column for column in ("id", "rle") if column not in table]:
        raise InputError(f"{name} has no column {', '.join(missing)}")
    sheet = table.filter(["id", "rle", *optional_columns]).astype(object).fillna("").map(str)
    return parse_sheet(sheet, name, ("rle", *optional_columns), errors)


def index_by_id(table: pd.DataFrame, column: str) -> dict[str, Any]:
    return dict(zip(table["id"], table[column], strict=True))


def check_pixel_size(pixel_size: float) -> float:
    if not MIN_PIXEL_SIZE <= pixel_size <= MAX_PIXEL_SIZE:
        raise InputError(
            f"a pixel size must be {MIN_PIXEL_SIZE} to {MAX_PIXEL_SIZE} microns, got {pixel_size:g}"
        )
    return pixel_size


def check_id(text: str) -> str:
    if not text:
        raise InputError("is missing")
    if re.search(r"[/\\:\x00-\x1f]", text) or len(text.encode()) > 200:
        raise InputError("must be a short file name, without '/', '\\' or ':'")
    return text


def parse_cell(column: str, text: str) -> Any:
    return _PARSERS.get(column, str)(text.strip())


def check_not_truncated(text: str) -> None:
    # Some programs strip a trailing space from the truncated cell.
    if len(text) in (_SPREADSHEET_CELL_LIMIT - 1, _SPREADSHEET_CELL_LIMIT):
        raise InputError(
            f"the RLE has {len(text):,} characters, the length at which spreadsheets truncate a "
            "cell; "
            "use the original file"
        )


def _parse_row(cells: dict[Any, str]) -> dict[str, Any]:
    errors, text = ErrorCollector(), cells.pop("rle", None)
    values: dict[str, Any] = {"intervals": None}
    for column, cell in cells.items():
        with errors.collect(column):
            values[column] = parse_cell(column, cell)
    height, width = map(values.get, SIZE_COLUMNS)
    values["shape"] = (height, width) if height and width else None
    if text is not None:
        with errors.collect():
            values["intervals"] = rle.parse("" if is_blank(text) else text, values["shape"])
    errors.raise_if_any()
    return values


def is_blank(text: str) -> bool:
    return text[:20].strip().lower() in _BLANKS and not text[20:].strip()


def _allow_blank(parse: Callable[[str], object]) -> Callable[[str], object]:
    return lambda text: None if is_blank(text) else parse(text)


def _parse_number(text: str) -> float:
    if not re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text):
        raise InputError(f"{text[:20]!r} is not a number" if text else "is missing")
    return float(text.replace(",", "."))


def _parse_integer(text: str) -> int:
    if not (number := _parse_number(text)).is_integer():
        raise InputError(f"{text!r} is not an integer")
    return int(number)


def _parse_side(text: str) -> int:
    if re.fullmatch(r"\d{1,3}[.,]\d{3}", text):
        raise InputError(f"{text!r} could be a thousands or a decimal mark; write digits only")
    if (side := _parse_integer(text)) < 1:
        raise InputError(f"{text!r} is not a positive integer")
    return side


_PARSERS: dict[str, Callable[[str], object]] = {
    "id": check_id,
    "organ": parse_organ,
    "data_source": _allow_blank(parse_source),
    "img_height": _parse_side,
    "img_width": _parse_side,
    "pixel_size": lambda text: check_pixel_size(_parse_number(text)),
    "age": _allow_blank(_parse_number),
    "sex": _allow_blank(lambda text: text[0].lower()),
    "patient": _allow_blank(normalize_name),
    "fold": _parse_integer,
}
KNOWN_COLUMNS = (*_PARSERS, "rle")
