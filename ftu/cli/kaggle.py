"""The `ftu kaggle` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import ftu
from ftu.cli import checks, leaderboard, options
from ftu.cli.modelling import print_scores_and_write_report
from ftu.cli.options import ConfigName, RunOut, Runs
from ftu.cli.output import format_number, print_warnings
from ftu.errors import InputError, format_truncated_list

if TYPE_CHECKING:
    from ftu.kaggle.rehearsal import Rehearsal

BundleDirectory = Annotated[
    Path, typer.Argument(help="A directory written by `ftu kaggle bundle`.")
]
Trust = Annotated[bool, typer.Option("--trust", help="Run the code of a bundle made elsewhere.")]


def download(data: Annotated[Path, typer.Argument(help="The directory to fill.")]) -> None:
    """Fetch and unpack the competition's data, then check it."""
    from ftu.kaggle.download import download_competition_data

    download_competition_data(data)
    checks.check(data)


def bundle(
    runs: Runs,
    out: Annotated[Path, typer.Option(help="The directory to write; it names the kernel.")],
    owner: Annotated[
        str | None, typer.Option(help="Your Kaggle name. By default, whoever pushes.")
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(help="Predict only these rows: organ=lung, source=hubmap. Repeatable."),
    ] = None,
    hours: Annotated[
        float,
        typer.Option(
            min=0, max=9, help="Time limit in hours. To meet it, TTA is dropped first, then models."
        ),
    ] = 8.5,
    adapt: Annotated[
        bool, typer.Option("--adapt", help="In the kernel, also learn from the hidden test images.")
    ] = False,
    requires_adaptation: Annotated[
        bool,
        typer.Option(
            "--require-adapt", help="As --adapt, but fail rather than submit unadapted masks."
        ),
    ] = False,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change predict.*, postprocess.* or adapt.*. Repeatable.",
        ),
    ] = None,
    thresholds: options.Thresholds = None,
    plugins: options.Plugins = None,
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Your edited copy of kernels/submission.py.")
    ] = None,
    stock_script: Annotated[
        bool,
        typer.Option(
            "--stock-script", help="Replace the bundle's custom kernel with the stock one."
        ),
    ] = False,
) -> None:
    """Pack runs, ftu and wheels into a dataset and a kernel."""
    from ftu.api.arguments import load_plugins
    from ftu.kaggle.bundling import bundle_runs
    from ftu.kaggle.kernel.jobs import PredictJob
    from ftu.kaggle.scripts import read_script, read_stock_script

    if script and stock_script:
        raise InputError("--script and --stock-script exclude each other")
    source = read_script(script) if script else read_stock_script() if stock_script else None
    load_plugins(plugins)
    job = PredictJob.parse(
        only or (),
        hours,
        overrides or (),
        thresholds or (),
        adapt=adapt,
        requires_adaptation=requires_adaptation,
    )
    written = bundle_runs(runs, out, job, owner, source)
    size = sum((written.dataset_directory / name).stat().st_size for name in written.manifest.files)
    print(f"Wrote {out}: {size / 1e6:.0f} MB, for the kernel {written.manifest.slug}.")


def rehearse(
    bundle: BundleDirectory,
    data: Annotated[
        Path | None, typer.Option(help="Use this directory's test images, not generated ones.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Keep the submission as this file.")] = None,
    trust: Trust = False,
) -> None:
    """Run the kernel here, offline and from the bundle alone."""
    from ftu.kaggle.bundle import Bundle
    from ftu.kaggle.rehearsal import rehearse_bundle

    _print_rehearsal(rehearse_bundle(Bundle.open(bundle), data, out, trust=trust))


def push(
    bundle: BundleDirectory,
    trust: Trust = False,
    allow_cpu: Annotated[
        bool, typer.Option("--allow-cpu", help="Accept a kernel that got no GPU.")
    ] = False,
) -> None:
    """Rehearse, upload, run on Kaggle and check; never submits."""
    from ftu.kaggle.submitting import push_bundle

    session = push_bundle(bundle, _print_rehearsal, trust=trust, allow_cpu=allow_cpu)
    print(
        f"Version {session.push_state.kernel_version} of {session.url} ran, and its output is "
        "valid."
    )
    print(f"To spend a submission on it: ftu kaggle submit {bundle} -m MESSAGE")


def submit(
    bundle: BundleDirectory,
    message: Annotated[str, typer.Option("--message", "-m", help="What this submission tries.")],
    again: Annotated[
        bool, typer.Option("--again", help="If the submission failed on Kaggle, send it again.")
    ] = False,
) -> None:
    """Spend one submission on the pushed kernel, and record its score."""
    from ftu.kaggle.submitting import submit_bundle

    entry = submit_bundle(bundle, message, again=again)
    leaderboard.scores()
    print(
        f"Submission {entry.ref} of {entry.kernel} has a public score of "
        f"{format_number(entry.public)}."
    )


def train(
    config: ConfigName,
    out: RunOut,
    folds: options.Folds = None,
    overrides: options.Overrides = None,
    extra: options.Extra = None,
    relabel: options.Relabel = None,
    plugin: options.Plugin = None,
    estimate: Annotated[
        bool, typer.Option("--estimate", help="Only time a few steps there, in a few minutes.")
    ] = False,
    dataset: Annotated[
        str | None,
        typer.Option(metavar="OWNER/SLUG", help="Train on this dataset, not the competition's."),
    ] = None,
    hours: Annotated[
        float, typer.Option(min=0, max=11.75, help="Save and stop after this long.")
    ] = 11.5,
) -> None:
    """Train on Kaggle's GPUs and fetch the run. Resumes."""
    from ftu.config import load_config
    from ftu.kaggle.training import TrainingRequest, estimate_on_kaggle, train_on_kaggle
    from ftu.splits.selection import ExtraData

    settings, selected_folds = load_config(config, overrides or ()), options.parse_folds(folds)
    if settings.model.weights:
        from ftu.models.encoders import resolve_hub_model  # loads torch

        settings = resolve_hub_model(settings)
    request = TrainingRequest(
        settings,
        out,
        selected_folds,
        dataset,
        hours,
        ftu.load_plugin(plugin) if plugin else None,
        ExtraData(extra or (), relabel),
    )
    if estimate:
        print(estimate_on_kaggle(request).format_summary())
        return
    run = train_on_kaggle(request)
    if run.layout.summary_file.exists():
        print_scores_and_write_report(run)
    if unfinished := [
        fold for fold in run.missing_folds if not selected_folds or fold in selected_folds
    ]:
        print(
            f"Folds {format_truncated_list(unfinished)} reached the time limit; the same command "
            "resumes."
        )


def _print_rehearsal(rehearsal: "Rehearsal") -> None:
    report, minutes = rehearsal.report, rehearsal.projected_seconds / 60
    blank = f", {len(report.blanked)} of them left blank" if report.blanked else ""
    print(f"Rehearsed on {', '.join(report.devices)}: {len(report.images)} valid rows{blank}.")
    if adapted := report.adaptation:
        print(
            f"Adapted to {adapted.images} images in {adapted.steps} steps, to prove that it runs."
        )
    print(f"Peak memory {rehearsal.peak_bytes / 1e9:.1f} GB.")
    if hidden_count := sum(rehearsal.job.competition.hidden_counts.values()):
        suffix = ", before adapting" if adapted else ""
        print(
            f"Projected time for the {hidden_count} hidden images on this hardware: {minutes:.1f} "
            f"minutes{suffix}."
        )
    if report.share_of_work < 1 or minutes > 60 * rehearsal.job.hours:
        print_warnings(
            [f"on this hardware it must drop TTA or models to end in {rehearsal.job.hours:g} h"]
        )
