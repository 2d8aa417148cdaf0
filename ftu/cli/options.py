"""Arguments that several commands share."""

import re
from pathlib import Path
from typing import Annotated

import typer

from ftu.errors import InputError

Data = Annotated[Path, typer.Option(help="A directory in the competition's layout.")]
ConfigName = Annotated[str, typer.Argument(help="A preset (such as cpu or t4) or a TOML file.")]
RunOut = Annotated[Path, typer.Option(help="The run directory to create, or to resume.")]
NewRun = Annotated[Path, typer.Option(help="The run directory to create.")]
Runs = Annotated[list[Path], typer.Argument(help="Run directories; several form an ensemble.")]
Extra = Annotated[
    list[Path] | None,
    typer.Option(metavar="DATA", help="Also train on this labelled directory. Repeatable."),
]
Relabel = Annotated[
    Path | None, typer.Option(metavar="CSV", help="Train on these id,rle masks for some slides.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, unrounded.")]
Folds = Annotated[
    list[str] | None,
    typer.Option("--fold", metavar="K", help="Train only these folds, from 0: such as 0 or 0,1."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting: train.lr=3e-4. Repeatable."),
]
PredictOverrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="predict.KEY=VALUE",
        help="Change predict.* or postprocess.*, such as predict.flips=false. Repeatable.",
    ),
]
Thresholds = Annotated[
    list[str] | None,
    typer.Option(
        "--threshold",
        metavar="ORGAN=0.3",
        help="Replace a tuned threshold: 0.3, lung=0.1 or hubmap.lung=0.1. Repeatable.",
    ),
]
Plugin = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="A Python file with your own models, losses, transforms or steps."
    ),
]
Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin",
        metavar="FILE",
        help="The Python file of a run's own model or steps. Repeatable.",
    ),
]


def parse_folds(texts: list[str] | None) -> list[int]:
    tokens = [token for text in texts or () for token in re.split(r"[,\s]+", text.strip(", "))]
    if not all(re.fullmatch(r"-?[0-9]+", token) for token in tokens):
        raise InputError(f"--fold takes numbers, such as 0 or 0,1; got {' '.join(texts or ())!r}")
    return list(map(int, tokens))
