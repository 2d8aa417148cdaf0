"""The other commands in a row, on synthetic slides."""

from pathlib import Path
from typing import Annotated

import typer

from ftu.cli import checks, kaggle, modelling
from ftu.cli.options import Overrides
from ftu.cli.output import print_warnings
from ftu.errors import InputError


def demo(
    out: Annotated[Path, typer.Option(help="A directory for all it writes.")] = Path("runs/demo"),
    overrides: Overrides = None,
) -> None:
    """Run the whole pipeline on synthetic slides, offline."""
    from ftu.data.synthetic import write_synthetic_data
    from ftu.files import check_replaceable

    data, run, submission = out / "synthetic-data", out / "run", out / "submission.csv"
    outputs, solution_file = [data, run, submission, out / "bundle"], data / "solution.csv"
    check_replaceable(
        outputs,
        "a new directory or an earlier demo's",
        lambda path: path == data or solution_file.exists(),
    )
    print(f"Drawing synthetic slides in {data}")
    solution = write_synthetic_data(data)

    _print_command("check", data)
    checks.check(data)
    _print_command(
        "train demo --data",
        data,
        "--out",
        run,
        *(f"--set {override}" for override in overrides or ()),
    )
    modelling.train("demo", data, run, overrides=overrides)
    _print_command("predict", run, "--data", data, "--out", submission)
    modelling.predict([run], data, submission)
    _print_command("validate", submission, "--data", data)
    checks.validate(submission, data)
    _print_command("score", solution, submission)
    checks.score(solution, submission)
    _bundle_and_rehearse(run, out / "bundle")
    print("\nThese slides are synthetic: their scores say nothing about real tissue.")


def _bundle_and_rehearse(run: Path, bundle: Path) -> None:
    from ftu.kaggle.wheels import fetch_kaggle_wheels

    try:
        fetch_kaggle_wheels()
    except InputError as error:
        print_warnings([f"the demo ends without a Kaggle bundle, as {error}"])
        return
    _print_command("kaggle bundle", run, "--out", bundle)
    kaggle.bundle([run], bundle)
    _print_command("kaggle rehearse", bundle)
    kaggle.rehearse(bundle)


def _print_command(*arguments: object) -> None:
    print("\n$ ftu", *arguments, flush=True)
