"""Commands that estimate and compare recipes, and audit labels."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import ftu
from ftu.cli import options
from ftu.cli.options import ConfigName, Data, Extra, Relabel
from ftu.cli.output import print_audit, print_comparison

_COMPARISON_HEADER, _AUDIT_HEADER = "recipe,baseline,measure,", "id,organ,doubt,suspect,"


def estimate(
    config: ConfigName,
    data: Data,
    folds: options.Folds = None,
    overrides: options.Overrides = None,
    as_json: options.AsJson = False,
    extra: Extra = None,
    relabel: Relabel = None,
    plugin: options.Plugin = None,
) -> None:
    """Say what training would cost, from a few real steps."""
    from ftu.runs.estimates import TrainingEstimate

    result = ftu.estimate_training(
        config,
        data,
        folds=options.parse_folds(folds),
        set=overrides or (),
        extra=extra,
        relabel=relabel,
        plugin=plugin,
    )
    print(json.dumps(result, indent=2) if as_json else TrainingEstimate(**result).format_summary())


def sweep(
    config: ConfigName,
    data: Data,
    out: Annotated[Path, typer.Option(help="The directory for the runs, to create or to resume.")],
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B", help="Values to try: train.lr=1e-3,3e-3. Repeatable."),
    ] = None,
    seeds: Annotated[int, typer.Option(help="How many seeds to train each combination with.")] = 2,
    folds: options.Folds = None,
    overrides: options.Overrides = None,
    extra: Extra = None,
    relabel: Relabel = None,
    plugin: options.Plugin = None,
) -> None:
    """Train every combination of some settings, and compare them. Resumes."""
    from ftu.report.page import check_report_path

    check_report_path(page := out / "report.html")
    _check_comparison_path(table := out / "comparison.csv")
    runs = ftu.sweep(
        config,
        data,
        out,
        vary or (),
        seeds=seeds,
        folds=options.parse_folds(folds),
        set=overrides or (),
        extra=extra,
        relabel=relabel,
        plugin=plugin,
    )
    compare([run.directory for run in runs], table)
    ftu.write_report(runs, page)
    print(f"Wrote {page}.")


def compare(
    runs: Annotated[list[Path], typer.Argument(help="Run directories. The first is the baseline.")],
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write every row here.")
    ] = None,
) -> None:
    """Say which recipe is better. Runs that differ only in their seed are pooled."""
    from ftu.data.csv_files import write_table

    if csv:
        _check_comparison_path(csv)
    print_comparison(table := ftu.compare(runs))
    if csv:
        write_table(csv, table)
        print(f"Wrote {csv}.")


def audit(
    run: Annotated[Path, typer.Argument(help="A run with an out-of-fold score.")],
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write every slide here, for --relabel.")
    ] = None,
) -> None:
    """Rank the slides whose label the model confidently contradicts."""
    from ftu.data.csv_files import write_table
    from ftu.files import check_replaceable, file_starts_with
    from ftu.output_records import is_unedited_output, record_output

    def is_unedited_audit(path: Path) -> bool:  # an edited one holds the user's corrections
        return file_starts_with(path, _AUDIT_HEADER) and is_unedited_output(path)

    if csv:
        check_replaceable([csv], "a new file or an earlier audit, unedited", is_unedited_audit)
    print_audit(table := ftu.audit_labels(run))
    if csv:
        write_table(csv, table)
        record_output(csv)
        print(f"Wrote {csv}.")


def _check_comparison_path(path: Path) -> None:
    from ftu.files import check_replaceable, file_starts_with

    is_own_output = partial(file_starts_with, signature=_COMPARISON_HEADER)
    check_replaceable([path], "a new file or an earlier comparison", is_own_output)
