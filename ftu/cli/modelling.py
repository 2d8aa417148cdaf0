"""Commands that train or run networks."""

import os
from pathlib import Path
from typing import Annotated

import typer

import ftu
from ftu.cli import options
from ftu.cli.options import AsJson, ConfigName, Data, Extra, NewRun, Relabel, RunOut, Runs
from ftu.cli.output import print_adaptation, print_run_scores, print_scores


def train(
    config: ConfigName,
    data: Data,
    out: RunOut,
    folds: options.Folds = None,
    overrides: options.Overrides = None,
    extra: Extra = None,
    relabel: Relabel = None,
    plugin: options.Plugin = None,
) -> None:
    """Train the folds and score them out of fold. Resumes."""
    from ftu.config import load_config

    # Validate these before the slow import of torch.
    settings, selected_folds = load_config(config, overrides or ()), options.parse_folds(folds)
    run = ftu.train(
        settings, data, out, folds=selected_folds, extra=extra, relabel=relabel, plugin=plugin
    )
    if os.environ.get("RANK", "0") == "0":  # under torchrun, only rank 0 reports
        print_scores_and_write_report(run)


def print_scores_and_write_report(run: "ftu.Run") -> None:
    from ftu.runs.storage import lock_run

    print_run_scores(run)
    with lock_run(run):  # another process may be scoring its own fold
        ftu.write_report(run, run.layout.report_file)
    print(f"Wrote {run.layout.report_file}.")


def refit(
    run: Annotated[Path, typer.Argument(help="The run whose config and thresholds to use.")],
    data: Data,
    out: RunOut,
    overrides: options.Overrides = None,
    extra: Extra = None,
    relabel: Relabel = None,
    plugins: options.Plugins = None,
) -> None:
    """Train one network on all slides. Resumes."""
    ftu.refit(run, data, out, set=overrides or (), extra=extra, relabel=relabel, plugin=plugins)
    print(f"Wrote {out}. It has no score of its own, since it has seen every slide.")


def import_model(
    checkpoints: Annotated[
        list[Path],
        typer.Argument(help="A .pth, .ckpt or .safetensors file for each fold, in order."),
    ],
    config: Annotated[
        str, typer.Option(help="A preset or TOML file: the network and its preprocessing.")
    ],
    data: Annotated[Path, typer.Option(help="Its fold column says what each checkpoint held out.")],
    out: NewRun,
    overrides: options.Overrides = None,
    plugin: options.Plugin = None,
    prefix: Annotated[
        str | None, typer.Option(help="Of the tensors' names, if a file holds several networks.")
    ] = None,
    unknown_folds: Annotated[
        bool, typer.Option("--unknown-folds", help="Ignore the fold column, and claim no score.")
    ] = False,
) -> None:
    """Make a run from checkpoints that were trained elsewhere."""
    run = ftu.import_model(
        checkpoints,
        config,
        data,
        out,
        set=overrides or (),
        plugin=plugin,
        prefix=prefix,
        unknown_folds=unknown_folds,
    )
    if run.has_score:
        print_scores_and_write_report(run)
    else:
        print(
            f"Wrote {out}. It has no score, since no fold column says what each network held out."
        )


def average(
    runs: Annotated[list[Path], typer.Argument(help="Runs with the same folds and [model].")],
    data: Annotated[Path, typer.Option(help="The directory that they were trained on.")],
    out: NewRun,
    plugins: options.Plugins = None,
) -> None:
    """Average runs' weights fold by fold, and score the result."""
    print_scores_and_write_report(ftu.average_weights(runs, data, out, plugin=plugins))


def rescore(
    run: Annotated[Path, typer.Argument(help="The run to score again.")],
    data: Annotated[Path, typer.Option(help="The directory that it was trained on.")],
    out: NewRun,
    overrides: options.PredictOverrides = None,
    plugins: options.Plugins = None,
) -> None:
    """Score other prediction settings out of fold, without training."""
    print_scores_and_write_report(ftu.rescore(run, data, out, set=overrides or (), plugin=plugins))


def adapt(
    runs: Annotated[
        list[Path],
        typer.Argument(help="The teachers. The student starts from the first that is not frozen."),
    ],
    data: Data,
    out: RunOut,
    targets: Annotated[
        list[Path] | None,
        typer.Option(
            "--target", metavar="DATA", help="Adapt to its test images, not --data's. Repeatable."
        ),
    ] = None,
    overrides: options.Overrides = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Also measure the gain on simulated HuBMAP, fold by fold."),
    ] = False,
    extra: Extra = None,
    relabel: Relabel = None,
    plugins: options.Plugins = None,
) -> None:
    """Learn from unlabelled test images (self-training). Resumes."""
    run = ftu.adapt(
        runs,
        data,
        out,
        targets=targets,
        set=overrides or (),
        check=check,
        extra=extra,
        relabel=relabel,
        plugin=plugins,
    )
    print_adaptation(run)
    ftu.write_report(run, run.layout.report_file)
    print(f"Wrote {run.layout.report_file}.")


def blend(
    runs: Runs,
    out: NewRun,
    given_weights: Annotated[
        list[str] | None,
        typer.Option(
            "--weights",
            metavar="ORGAN=A,B",
            help="Set the runs' weights by hand: lung=0,1, or 2,1 for all organs. Repeatable.",
        ),
    ] = None,
    plugins: options.Plugins = None,
) -> None:
    """Weight runs by their out-of-fold predictions."""
    run = ftu.blend(runs, out, weights=given_weights or (), plugin=plugins)
    for name, weights in run.summary()["organ_weights"]:
        shares = ", ".join(f"{organ} {share:.2f}" for organ, share in weights.items())
        print(f"Weights of {name}: {shares or 'none'}")
    print_scores_and_write_report(run)


def predict(
    runs: Runs,
    data: Data,
    out: Annotated[Path, typer.Option(help="The CSV file to write.")] = Path("submission.csv"),
    overrides: options.PredictOverrides = None,
    thresholds: options.Thresholds = None,
    plugins: options.Plugins = None,
) -> None:
    """Predict the test images into a submission."""
    masks = ftu.predict(
        runs, data, out, set=overrides or (), threshold=thresholds or (), plugin=plugins
    )
    print(f"Wrote {len(masks)} masks to {out}.")


def evaluate(
    runs: Runs,
    data: Data,
    truth: Annotated[
        Path | None, typer.Option(help="Score the test images against these masks instead.")
    ] = None,
    units: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Numbered masks or outlines, for object F1."),
    ] = None,
    as_json: AsJson = False,
    overrides: options.PredictOverrides = None,
    thresholds: options.Thresholds = None,
    plugins: options.Plugins = None,
) -> None:
    """Score runs on another directory's labelled slides."""
    scores = ftu.evaluate(
        runs,
        data,
        truth,
        units=units,
        set=overrides or (),
        threshold=thresholds or (),
        plugin=plugins,
    )
    print_scores(scores, data, as_json=as_json)


def pseudo_label(
    runs: Runs,
    data: Data,
    out: Annotated[Path, typer.Option(help="The data directory to create.")],
    plugins: options.Plugins = None,
) -> None:
    """Label a directory's test images, for `train --extra`."""
    count = ftu.pseudo_label(runs, data, out, plugin=plugins)
    print(f"Wrote {count} model-labelled slides to {out}.")
