"""Tables, slides and scores."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ftu import rle
from ftu.api.arguments import PathLike
from ftu.competition import DEFAULT_COMPETITION
from ftu.data import tables
from ftu.data.competition_file import load_competition
from ftu.data.tables import read_competition_sheet
from ftu.errors import ErrorCollector, InputError
from ftu.evaluation.scores import score_masks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Table = PathLike | pd.DataFrame


def read_table(path: PathLike) -> pd.DataFrame:
    """Read and validate `train.csv`, `test.csv`, a submission, or any table with an `id` column.

    Args:
        path: A UTF-8 CSV file.

    Returns:
        Its rows. Ids are strings, an empty `rle` is "", and organs and sources are in lower case.
            Unknown columns are kept.

    Raises:
        InputError: The file is missing or has invalid cells. The message lists them all.
    """
    sheet = read_competition_sheet(
        Path(path), ("id",), errors := ErrorCollector(), load_competition(Path(path).parent)
    )
    known_columns = [name for name in tables.KNOWN_COLUMNS if name in sheet]
    parsed = tables.parse_sheet(sheet, path, known_columns, errors)
    errors.raise_if_any()
    if "rle" in known_columns:
        parsed["rle"] = parsed["intervals"].map(rle.format_runs)
    columns: dict[Any, Any] = {}
    for name, cells in sheet.items():
        if name in known_columns:
            columns[name] = parsed[name].infer_objects()
        elif name:
            columns[name] = cells.str.strip()
            with suppress(ValueError):
                columns[name] = pd.to_numeric(columns[name])
    return pd.DataFrame(columns).reset_index(drop=True)


def import_images(
    images: PathLike,
    out: PathLike,
    *,
    labels: PathLike | None = None,
    organ: str | None = None,
    pixel_size: float | None = None,
    source: str | None = None,
    table: PathLike | None = None,
    class_name: str | None = None,
    background: Literal["black", "white"] | None = None,
) -> pd.DataFrame:
    """Create a data directory from a directory of images, which are linked and not copied.

    Args:
        images: A directory of image files or whole slides.
        out: The new or empty data directory.
        labels: A directory of mask images, GeoJSON or polygon files, named as their images. Images
            with a label become training slides, and the rest test images.
        organ: The images' organ or class, such as "kidney" or "islet".
        pixel_size: Microns per pixel, from 0.05 to 50, for files that do not state theirs.
        source: The laboratory. "HuBMAP" selects HuBMAP's thresholds.
        table: A CSV file with a `file` column, and any of `organ`, `pixel_size`, `patient`,
            `source`, `fold`, `age`, `sex` and `rle`.
        class_name: The GeoJSON class of the units, or several separated by commas.
        background: The background colour of the mask images. By default it is inferred.

    Returns:
        A row for each image, with its `split`.

    Raises:
        InputError: A file is unreadable or ambiguous, or `out` is not empty.
    """
    from ftu.data import importing

    defaults = {"organ": organ, "pixel_size": pixel_size, "data_source": source}
    if background not in (None, "black", "white"):
        raise InputError(f"background must be black or white, got {background!r}")
    options = importing.LabelOptions(Path(labels) if labels else None, class_name, background)
    return importing.import_directory(
        Path(images), Path(out), options, Path(table) if table else None, defaults
    )


def load_slide(data: PathLike, id: str | int) -> tuple[NDArray[np.uint8], rle.Mask | None]:
    """Read a slide at full size.

    Args:
        data: A data directory.
        id: The id of a training or test slide.

    Returns:
        Its RGB image, uint8 of shape (height, width, 3); and its mask, booleans of shape (height,
            width), or None for a test image.

    Raises:
        InputError: There is no readable slide with that id, or it has over 2**32 pixels.
    """
    from ftu.data.directory import find_slide
    from ftu.data.images.files import read_image  # `score` needs no image library

    slide = find_slide(Path(data), str(id))
    return read_image(slide.path), None if slide.labels is None else slide.label.draw_mask()


def show(image: NDArray[Any], mask: NDArray[Any] | None = None, ax: "Axes | None" = None) -> "Axes":
    """Draw an image with its mask outlined, and return matplotlib's Axes.

    Args:
        image: RGB of shape (height, width, 3): uint8, uint16, or floats from 0 to 1.
        mask: Shape (height, width). Any non-zero integer is foreground.
        ax: The Axes to draw in. By default, those of a new figure.

    Raises:
        InputError: The image's type is unsupported, or the shapes differ.
    """
    import matplotlib.pyplot as plt

    from ftu.data.images.pixels import convert_to_rgb
    from ftu.data.overlays import draw_mask_outline
    from ftu.data.resampling import create_thumbnail

    picture, (height, width) = create_thumbnail(convert_to_rgb(image), 1024), image.shape[:2]
    if mask is not None:
        if np.shape(mask) != (height, width):
            raise InputError(f"the mask has shape {np.shape(mask)}, expected {(height, width)}")
        picture = draw_mask_outline(picture, rle.convert_to_mask(mask))
    ax = ax or plt.subplots()[1]
    ax.imshow(picture, extent=(0, width, height, 0))
    ax.set_axis_off()
    return ax


def score(truth: Table, predicted: Table, *, partial: bool = False) -> pd.DataFrame:
    """Score predicted masks against the ground truth.

    Args:
        truth: A DataFrame or CSV file with `id` and `rle`, and optionally organs and sizes.
        predicted: A DataFrame or CSV file with `id` and `rle`, in the same RLE order.
        partial: Skip the images that have no prediction, instead of raising.

    Returns:
        A row for each image: id, organ, dice and iou. The competition's score is `.dice.mean()`.

    Raises:
        InputError: A table is invalid, or a prediction is missing or exceeds its image.
    """
    errors, names = ErrorCollector(), []
    competition = (
        DEFAULT_COMPETITION
        if isinstance(truth, pd.DataFrame)
        else load_competition(Path(truth).parent)
    )

    def read_masks(table: Table, description: str, optional: tuple[str, ...]) -> pd.DataFrame:
        names.append(description if isinstance(table, pd.DataFrame) else str(table))
        if isinstance(table, pd.DataFrame):
            return tables.parse_dataframe(table, description, optional, errors)
        return tables.read_table(Path(table), ("rle",), optional, errors, competition)

    true_masks = read_masks(truth, "the truth", ("organ", *tables.SIZE_COLUMNS))
    predicted_masks = read_masks(predicted, "the prediction", ())
    errors.raise_if_any()
    return score_masks(true_masks, predicted_masks, names, partial=partial)
