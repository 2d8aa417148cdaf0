"""Reading and writing of CSV files, as DataFrames of strings."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from ftu.errors import ErrorCollector, InputError
from ftu.files import write_atomically

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 50
_MICRON_UNIT = r"(_(in_)?([uµμ]m|microns?|micromet(er|re)s?|mpp)(_(per_)?(px|pixel))?)?"
_HEADER_PATTERNS = {
    "rle": r"encoding|predicted|encoded_?pixels|(mask_)?rle(_mask)?",
    "data_source": r"source",
    "file": r"file_?name|image(_?(file|name|path))?|slide(_?name)?|path",
    "fold": r"k_?fold",
    "patient": r"(patient|donor|subject|case)(_?(id|no|nr|num|number|name|code))?",
    "pixel_size": rf"(pixel_?size|mpp|([uµμ]m|microns?)_(per_)?(px|pixel)){_MICRON_UNIT}",
    "age": r"(patient_|donor_)?age(_(in_)?(y|yrs?|years))?",
    "sex": r"(patient_|donor_)?(sex|gender)(_m_f|_f_m)?",
}
_FORMULA = r"'*\s*([=+@]|-(?![\d.]+$))"
_FLOAT_ID = r"'*\d+[.,]0+$"

csv.field_size_limit(2**31 - 1)  # real RLEs pass the default


@contextmanager
def open_table(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path} does not exist") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None


def read_cells(
    path: Path, skipped_lines: int = 0, delimiter: str = ",", *, strip_spaces: bool = False
) -> pd.DataFrame:
    """Return the rows after `skipped_lines` as strings, indexed by their first line number.

    A cell past the end of its row is NaN, and an empty cell is "".
    """
    with open_table(path) as file:
        counts = [
            (line.count(delimiter), line.count('"')) for line in islice(file, skipped_lines, None)
        ]
        if not counts:
            return pd.DataFrame()
        # A quoted cell can span lines, so a row can have more cells than any one line.
        width = (
            1
            + max(count for count, _ in counts)
            + sum(count for count, quotes in counts if quotes % 2)
        )
        file.seek(0)
        for _ in range(skipped_lines):
            file.readline()
        try:
            cells = pd.read_csv(
                file,
                sep=delimiter,
                names=range(width),
                dtype=object,
                engine="python",  # the C engine pads short rows, and accepts stray quotes
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=strip_spaces,
            )
        except pd.errors.ParserError:
            quoted = [
                (quotes % 2 == 0, index) for index, (_, quotes) in enumerate(counts) if quotes
            ]
            is_balanced, line_index = min(quoted)
            location = f"line {skipped_lines + 1 + line_index}{' or later' if is_balanced else ''}"
            raise InputError(f"{path} {location}: a quotation mark is unbalanced") from None
    line_counts = pd.Series(1, cells.index)
    if len(cells) < len(counts):
        line_counts += cells.fillna("").map(lambda cell: cell.count("\n")).sum(axis=1)
    return cells.set_axis(skipped_lines + 1 + line_counts.cumsum() - line_counts)


def read_sheet(
    path: Path,
    required: Collection[str],
    errors: ErrorCollector,
    keys: Sequence[str] = ("id",),
    aliases: Mapping[str, str] | None = None,
) -> pd.DataFrame:
    """Return the rows below the header that has one of `keys`, indexed by line number.

    `aliases` maps other column names to ftu's. Malformed rows are reported to `errors`.
    """
    skipped_lines, delimiter = _find_header(path, keys, aliases or {})
    cells = read_cells(path, skipped_lines, delimiter, strip_spaces=True)
    header = _normalize_column_names(cells.iloc[0].dropna(), aliases or {})
    if missing := [name for name in required if name not in header]:
        raise InputError(f"{path} has no column {', '.join(missing)}")

    rows = cells.iloc[1:]
    is_filled = rows.fillna("").map(lambda cell: bool(cell) and not cell.isspace()).astype(bool)
    if not is_filled.any(axis=None):
        raise InputError(f"{path} has no rows")
    rows, is_filled = rows[is_filled.any(axis=1)], is_filled[is_filled.any(axis=1)]
    counts = rows.notna().sum(axis=1)
    has_too_few_cells = counts <= max(index for index, name in enumerate(header) if name)
    is_malformed = has_too_few_cells | is_filled.iloc[:, len(header) :].any(axis=1)
    for line, count in zip(rows.index[is_malformed], counts[is_malformed], strict=True):
        cause = (
            "; the file may be truncated"
            if has_too_few_cells[line] and line == rows.index[-1]
            else ""
        )
        errors.append(f"{path} line {line}: {count} cells under {len(header)} headings{cause}")
    return rows[~is_malformed].iloc[:, : len(header)].fillna("").set_axis(header, axis=1)


def write_table(path: Path, table: pd.DataFrame, *, escape: bool = True) -> None:
    """Write a CSV file.

    With `escape`, an apostrophe precedes each cell that a spreadsheet would evaluate as a formula,
    and each id such as `1.0`. `normalize_ids` removes it again.
    """
    if escape:
        table = pd.DataFrame(
            {
                name: _escape_cells(cells, f"{_FORMULA}|{_FLOAT_ID}" if name == "id" else _FORMULA)
                for name, cells in table.items()
            }
        )
    with write_atomically(path) as temporary_path:
        table.to_csv(temporary_path, index=False, lineterminator="\n")


def write_csv(
    path: Path, header: Sequence[str], rows: Iterable[Sequence[object]], *, escape: bool = True
) -> None:
    write_table(path, pd.DataFrame(list(rows), columns=list(header), dtype=object), escape=escape)


def normalize_ids(ids: "pd.Series[Any]") -> "pd.Series[Any]":
    """Undo pandas' conversion of an integer column to `62.0`, and `write_table`'s escaping."""
    ids = ids.map(str.strip).astype(object)
    if ids.str.fullmatch(r"\d*([.,]0+)?").all():
        return ids.str.replace(r"[.,].*", "", regex=True)
    return unescape_cells(ids)


def unescape_cells(cells: "pd.Series[Any]") -> "pd.Series[Any]":
    return cells.str.replace(f"^'(?={_FORMULA}|{_FLOAT_ID})", "", regex=True)


def _escape_cells(cells: "pd.Series[Any]", pattern: str) -> "pd.Series[Any]":
    escaped = [
        f"'{cell}" if isinstance(cell, str) and re.match(pattern, cell) else cell for cell in cells
    ]
    return pd.Series(escaped, dtype=object)


def _find_header(path: Path, keys: Sequence[str], aliases: Mapping[str, str]) -> tuple[int, str]:
    """Return the number of lines above the header, and the delimiter."""
    with open_table(path) as file:
        for line_index, line in enumerate(islice(file, _MAX_LINES_ABOVE_HEADER)):
            for delimiter in _DELIMITERS:
                cells = next(csv.reader([line], delimiter=delimiter), [])
                if len(cells) > 1 and set(keys) & set(_normalize_column_names(cells, aliases)):
                    return line_index, delimiter
    raise InputError(f"{path} has no header row with a column {keys[0]!r}")


def _normalize_column_names(cells: Iterable[str], aliases: Mapping[str, str]) -> list[str]:
    """Convert to snake case, and replace each alias unless ftu's own name is present too."""
    explicit = {_convert_to_snake_case(alias): name for alias, name in aliases.items()}
    names = [explicit.get(name, name) for name in map(_convert_to_snake_case, cells)]

    def resolve_alias(name: str) -> str:
        for canonical, pattern in _HEADER_PATTERNS.items():
            if canonical not in names and re.fullmatch(pattern, name):
                return canonical
        return name

    return list(map(resolve_alias, names))


def _convert_to_snake_case(header: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", header[:200].lower()))
