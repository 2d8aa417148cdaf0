"""The commands that write reports, previews and segmentations."""

from pathlib import Path
from typing import Annotated

import typer

import ftu
from ftu.cli import options
from ftu.cli.options import ConfigName, Data, Extra, Runs


def report(
    runs: Annotated[list[Path], typer.Argument(help="A run, then any to compare with it.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")] = Path("report.html"),
) -> None:
    """Show a run in depth, or compare several."""
    ftu.write_report(runs, out)
    print(f"Wrote {out}.")


def preview(
    config: ConfigName,
    data: Data,
    out: Annotated[Path, typer.Option(help="The PNG file to write.")] = Path("sheet.png"),
    overrides: options.Overrides = None,
    extra: Extra = None,
    plugin: options.Plugin = None,
) -> None:
    """Draw a sheet of augmented crops with their masks."""
    from ftu.api.training import read_training_inputs
    from ftu.config import load_config
    from ftu.training.preview import write_preview

    write_preview(
        load_config(config, overrides or ()), read_training_inputs(data, extra, None, plugin), out
    )
    print(f"Wrote {out}.")


def segment(
    runs: Runs,
    out: Annotated[Path, typer.Option(help="The directory to create.")],
    image: Annotated[
        Path | None, typer.Option(help="An image file, or a directory of them.")
    ] = None,
    organ: Annotated[str | None, typer.Option(help="The images' organ.")] = None,
    pixel_size: Annotated[
        float | None, typer.Option(help="Microns per pixel, unless the file states it.")
    ] = None,
    source: Annotated[str | None, typer.Option(help="HuBMAP, for its lower thresholds.")] = None,
    data: Annotated[Path | None, typer.Option(help="Or a data directory's test images.")] = None,
    min_confidence: Annotated[
        float, typer.Option(min=0, max=1, help="Drop units that the verifier trusts less.")
    ] = 0,
    overrides: options.PredictOverrides = None,
    thresholds: options.Thresholds = None,
    plugins: options.Plugins = None,
) -> None:
    """Outline and measure each FTU in an image or a directory."""
    units = ftu.segment(
        runs,
        out,
        image=image,
        organ=organ,
        pixel_size=pixel_size,
        source=source,
        data=data,
        min_confidence=min_confidence,
        set=overrides or (),
        threshold=thresholds or (),
        plugin=plugins,
    )
    print(f"Units found: {len(units)}. Wrote {out}.")
