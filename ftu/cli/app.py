"""The `ftu` command. Each subcommand imports its dependencies late, to keep start-up fast."""

import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ftu import __version__
from ftu.cli import checks, demo, experiments, kaggle, leaderboard, modelling, visualization
from ftu.cli.teardown import skip_teardown_on_success
from ftu.errors import InputError
from ftu.garbage_collection import raise_collection_threshold
from ftu.interrupts import redeliver_interrupt


def _create_command_group(summary: str, *commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(
        help=summary,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in commands:
        group.command(command.__name__.strip("_").replace("_", "-"))(command)
    return group


app = _create_command_group(
    "Segment functional tissue units for Kaggle's HuBMAP + HPA competition.",
    *(demo.demo, checks.import_, checks.check, modelling.train, modelling.adapt, modelling.predict),
    *(checks.validate, checks.score, modelling.evaluate, modelling.rescore, modelling.blend),
    *(modelling.refit, modelling.pseudo_label, experiments.sweep, experiments.compare),
    *(experiments.estimate, experiments.audit, modelling.import_model, modelling.average),
    *(visualization.report, visualization.preview, visualization.segment),
)
app.add_typer(
    _create_command_group(
        "Train, rehearse and submit on Kaggle.",
        *(kaggle.download, kaggle.train, kaggle.bundle),
        *(kaggle.rehearse, kaggle.push, kaggle.submit),
        *(leaderboard.record, leaderboard.scores),
    ),
    name="kaggle",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ftu {__version__}")
        raise typer.Exit


@app.callback()
def _declare_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Options of `ftu` itself."""


def main() -> None:
    raise_collection_threshold()
    with skip_teardown_on_success():
        run_app()


def run_app() -> None:
    """Run the command in `sys.argv`, and convert errors in its input to an exit message."""
    sys.unraisablehook = redeliver_interrupt
    log = logging.getLogger("ftu")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        app(prog_name="ftu")
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except MemoryError as error:
        sys.exit(f"error: out of memory. {error}")
