"""The commands that import, check and score files."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import ftu
from ftu.cli.options import AsJson, Data
from ftu.cli.output import print_scores, print_slides, print_warnings


def check(data: Annotated[Path, typer.Argument(help="The directory to check.")]) -> None:
    """List every error in a data directory, and summarise it."""
    from ftu.check import check_directory

    result = check_directory(data)
    for split, slides in result.slides.items():
        print_slides(split, slides)
    print_warnings(result.warnings)
    result.errors.raise_if_any()
    print(f"No errors found{', but see the warnings' if result.warnings else ''}.")


def import_(
    images: Annotated[Path, typer.Argument(help="A directory of images or whole slides.")],
    out: Annotated[Path, typer.Option(help="The data directory to create.")],
    labels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Mask images, GeoJSON or polygon files.")
    ] = None,
    organ: Annotated[
        str | None, typer.Option(help="Such as kidney, or a class of your own.")
    ] = None,
    pixel_size: Annotated[
        float | None, typer.Option(help="Microns per pixel, for files that do not state it.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="The laboratory, such as HuBMAP.")] = None,
    table: Annotated[
        Path | None,
        typer.Option(metavar="CSV", help="Each file's organ, pixel size, patient or source."),
    ] = None,
    class_name: Annotated[
        str | None, typer.Option("--class", help="The GeoJSON class of the units, or several: A,B.")
    ] = None,
    background: Annotated[
        Literal["black", "white"] | None,
        typer.Option(help="The mask images' background, if it is ambiguous."),
    ] = None,
) -> None:
    """Make a data directory from images and their labels."""
    rows = ftu.import_images(
        images,
        out,
        labels=labels,
        organ=organ,
        pixel_size=pixel_size,
        source=source,
        table=table,
        class_name=class_name,
        background=background,
    )
    labelled = int((rows["split"] == "train").sum())
    print(f"Wrote {out}: {labelled} training slides and {len(rows) - labelled} test images.")


def validate(
    submission: Annotated[Path, typer.Argument(help="The CSV file to check.")], data: Data
) -> None:
    """Check a submission for rows that Kaggle would reject or score as zero."""
    from ftu.submission.validation import validate_submission

    result = validate_submission(submission, data)
    print_warnings(result.warnings)
    result.errors.raise_if_any()
    suffix = f", but {len(result.warnings)} would score zero or near it" if result.warnings else ""
    print(f"{submission} is valid: {result.row_count} rows{suffix}.")


def score(
    truth: Annotated[Path, typer.Argument(help="The true masks, such as train.csv.")],
    predicted: Annotated[Path, typer.Argument(help="A submission or a run's oof.csv.")],
    as_json: AsJson = False,
    partial: Annotated[
        bool, typer.Option("--partial", help="Leave out the images that have no prediction.")
    ] = False,
) -> None:
    """Mean Dice and IoU, overall and for each organ."""
    print_scores(ftu.score(truth, predicted, partial=partial), truth.parent, as_json=as_json)
