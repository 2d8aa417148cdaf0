"""Slides and their labels."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from ftu import rle
from ftu.competition import DEFAULT_COMPETITION, Competition
from ftu.data.csv_files import write_csv
from ftu.data.resampling import WHOLE_SLIDE_PIXELS, fit_shape_within, resample_mask_fraction
from ftu.data.tables import SIZE_COLUMNS, parse_dataframe, read_table
from ftu.errors import ErrorCollector, InputError, format_truncated_list

LABEL_COLUMNS = ("id", "organ", *SIZE_COLUMNS, "pixel_size", "rle")
DONOR_COLUMNS = ("patient", "age", "sex")
_REDUCED_SIDE = 6000


class Label(NamedTuple):
    """A ground-truth mask, without its image."""

    id: str
    organ: str
    shape: rle.Shape
    pixel_size: float
    intervals: rle.Intervals

    def draw_mask(self) -> rle.Mask:
        return rle.draw(self.intervals, self.shape)

    def reduce_whole_slide(self) -> "Label":
        """Return the label itself or, for a whole slide, a copy small enough to rasterize."""
        if self.shape[0] * self.shape[1] <= WHOLE_SLIDE_PIXELS:
            return self
        shape = fit_shape_within(self.shape, _REDUCED_SIDE)
        mask = resample_mask_fraction(self.intervals, self.shape, shape) > 127
        pixel_size = self.pixel_size * self.shape[1] / shape[1]
        return self._replace(shape=shape, pixel_size=pixel_size, intervals=rle.find_intervals(mask))


@dataclass(frozen=True)
class Slide:
    """An image file and its row in the table.

    Attributes:
        id: The id in the table.
        organ: The class, in lower case.
        source: The laboratory in lower case, or None.
        shape: (height, width) in pixels.
        pixel_size: Microns per pixel, from 0.05 to 50.
        path: The image file.
        labels: The mask as column-major intervals, int64 of shape (n, 2), or None.
    """

    id: str
    organ: str
    source: str | None
    shape: rle.Shape
    pixel_size: float
    path: Path = field(repr=False)
    labels: rle.Intervals | None = field(default=None, repr=False, compare=False)
    patient: str | None = field(default=None, repr=False)
    age: float | None = field(default=None, repr=False)
    sex: str | None = field(default=None, repr=False)
    fold: int | None = field(default=None, repr=False)

    @property
    def demographics(self) -> tuple[str, float, str] | None:
        """Organ, age and sex, which identify a donor if the table names no patient."""
        return None if self.age is None or self.sex is None else (self.organ, self.age, self.sex)

    @property
    def donor(self) -> Hashable:
        """A key that is equal for the slides of one donor, or None if the donor is unknown."""
        return self.patient or self.demographics

    @property
    def intervals(self) -> rle.Intervals:
        """The mask's intervals. Raises `InputError` if the slide has no label."""
        if self.labels is None:
            raise InputError(f"slide {self.id} has no label")
        return self.labels

    @property
    def label(self) -> Label:
        """The mask with its shape and pixel size. Raises `InputError` if there is none."""
        return Label(self.id, self.organ, self.shape, self.pixel_size, self.intervals)


def read_labels(path: Path) -> list[Label]:
    table = read_table(path, LABEL_COLUMNS[1:])
    return list(map(Label._make, table[list(Label._fields)].to_numpy()))


def write_labels(path: Path, labels: Iterable[Label]) -> None:
    rows = (
        (label.id, label.organ, *label.shape, label.pixel_size, rle.format_runs(label.intervals))
        for label in labels
    )
    write_csv(path, LABEL_COLUMNS, rows)


def replace_labels(
    slides: Sequence[Slide],
    table: Path | pd.DataFrame,
    competition: Competition = DEFAULT_COMPETITION,
    *,
    complete: bool = False,
) -> list[Slide]:
    """Return `slides` with the masks of an `id,rle` table, and its donors where they had none.

    If `complete`, every slide needs a row. Otherwise, every row needs a slide.
    """
    errors, optional_columns = ErrorCollector(), (*SIZE_COLUMNS, *DONOR_COLUMNS)
    if isinstance(table, pd.DataFrame):
        name, parsed = "truth", parse_dataframe(table, "truth", optional_columns, errors)
    else:
        name, parsed = (
            str(table),
            read_table(table, ("rle",), optional_columns, errors, competition),
        )
    errors.raise_if_any()
    rows, ids = parsed.set_index("id").to_dict("index"), [slide.id for slide in slides]
    if complete and (missing := [slide_id for slide_id in ids if slide_id not in rows]):
        errors.append(f"{name} lacks ids {format_truncated_list(missing)}")
    if not complete and (unknown := sorted(map(str, rows.keys() - set(ids)))):
        errors.append(
            f"{name} has ids that are not among the slides: {format_truncated_list(unknown)}"
        )
    relabelled = {}
    for slide in (slide for slide in slides if slide.id in rows):
        row = rows[slide.id]
        with errors.collect(f"{name} (id {slide.id}): the mask is for an image of another size"):
            rle.check_inside(row["intervals"], slide.shape)
            if row["shape"] not in (None, slide.shape):
                raise InputError(f"expected {slide.shape}, got {row['shape']}")
            intervals = competition.convert_to_column_major(row["intervals"], slide.shape)
            donor = {key: row[key] for key in DONOR_COLUMNS if getattr(slide, key) is None}
            relabelled[slide.id] = replace(slide, labels=intervals, **donor)
    errors.raise_if_any()
    return [relabelled.get(slide.id, slide) for slide in slides]
