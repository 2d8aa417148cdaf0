"""Dice on the real training slides with the published folds, and on other laboratories' tiles."""

import json
from statistics import fmean

import pandas as pd
import torch

import ftu
from ftu.report.findings import ReportData
from tests.benchmarks.bench import FTU, REFERENCE_RECIPE, run_python

BASELINE_FOLD_SECONDS = 300
SELECTION_FOLDS = (0, 1)


def score_with_reference(bench, truth, masks):
    """Each organ's Dice and their `mean`, from the reference scorer."""
    lines = run_python(bench.get_tool_path("reference_score"), truth, masks).output.splitlines()
    return {name: float(dice) for name, dice in map(str.split, lines)}


def print_scores(bench, name, run, data, seconds=None):
    """`run` holds the outside tiles' masks as `submission.csv`."""
    figures = {} if seconds is None else {"seconds": round(seconds)}
    if (run / "oof.csv").exists():
        figures |= score_with_reference(bench, data / "train.csv", run / "oof.csv")
        if "fold" in (table := pd.read_csv(data / "train.csv")):
            dice = ftu.score(data / "train.csv", run / "oof.csv")["dice"]
            is_selected = table["fold"].isin(SELECTION_FOLDS)
            figures |= {
                "folds 0-1": dice[is_selected].mean(),
                "folds 2-4": dice[~is_selected].mean(),
            }
    if (run / "scores.json").exists():
        figures["simulated"] = json.loads((run / "scores.json").read_text())["hubmap"]["dice"]
    pas, other_lab_scores = (
        score_with_reference(bench, truth, run / "submission.csv") for truth in bench.solutions
    )
    del other_lab_scores["mean"]
    groups = {"PAS": pas["mean"]} | {
        f"outside {organ}": dice for organ, dice in other_lab_scores.items()
    }
    figures |= groups | {"outside": fmean(groups.values())}
    print(
        f"  {name}:", ", ".join(f"{key} {value:.4g}" for key, value in figures.items()), flush=True
    )


def create_and_score_run(bench, name, *command, data=None):
    """Make a run, unless an earlier benchmark has, and print its scores."""
    run, seconds = bench.work / name, None
    if not (run / "report.html").exists():
        seconds = run_python(*FTU, *command, "--out", bench.clear_directory(name)).seconds
    ftu.predict(run, bench.outside, run / "submission.csv")
    print_scores(bench, name, run, data or bench.hpa, seconds)
    return run


def train_and_score(bench, name, preset, *settings):
    options = (f"--set={setting}" for setting in settings)
    return create_and_score_run(bench, name, "train", preset, "--data", bench.hpa, *options)


def measure_reference(bench):
    """The recipe whose time is the unit of the others'"""
    train_and_score(bench, "reference", REFERENCE_RECIPE)


def measure_baseline(bench):
    """The baseline notebook's own functions, on the published folds"""
    (run := bench.clear_directory("baseline")).mkdir(parents=True)
    table, baseline, images = (
        pd.read_csv(bench.hpa / "train.csv"),
        bench.baseline,
        bench.hpa / "train_images",
    )
    models, masks = [], {}
    torch.manual_seed(0)
    for fold, held_out in table.groupby("fold"):
        slides = baseline.Slides(table.drop(held_out.index), images, 256)
        models.append(baseline.train(slides, BASELINE_FOLD_SECONDS))
        torch.save(models[-1].state_dict(), run / f"fold{fold}.pth")
        for slide_id in held_out["id"]:
            masks[slide_id] = baseline.predict(models[-1:], images / f"{slide_id}.tiff", 256)
    tiles = {
        path.stem: baseline.predict(models, path, 256)
        for path in (bench.outside / "test_images").iterdir()
    }
    for name, rows in (("oof.csv", masks), ("submission.csv", tiles)):
        pd.Series(rows, name="rle").to_csv(run / name, index_label="id")
    print_scores(bench, "baseline", run, bench.hpa)


def measure_import(bench):
    """After `measure_baseline`: Dice between the baseline's masks and its imported run's"""
    baseline, run = bench.work / "baseline", bench.clear_directory("imported")
    options = ("--config=notebook", "--data", bench.hpa, "--out", run)
    result = run_python(*FTU, "import-model", *sorted(baseline.glob("*.pth")), *options)
    masks = ftu.predict(run, bench.outside, threshold=0.5)
    dice = ftu.score(baseline / "submission.csv", masks)["dice"]
    print(f"  {result.seconds:.0f} s, out of fold {ftu.open_run(run).summary()['dice']:.4f}")
    print(f"  agreement: mean {dice.mean():.4f}, least {dice.min():.4f}")


def measure_recipes(bench):
    """`cpu`, and the same with fewer steps"""
    train_and_score(bench, "cpu", "cpu")
    train_and_score(bench, "cpu-250-steps", "cpu", "train.steps=250")
    quickest = ("train.steps=40", "train.cpu_processes=2", "predict.flips=false")
    train_and_score(bench, "cpu-40-steps", "cpu", *quickest)


def measure_long_recipe(bench):
    """`cpu-long`, and where it loses Dice"""
    run = train_and_score(bench, "cpu-long", "cpu-long")
    print(ReportData.from_run(ftu.open_run(run)).summarise_errors().round(3).to_string())


def measure_donor_folds(bench):
    """`cpu-long` on ftu's default folds"""
    data = bench.hpa_by_donor
    create_and_score_run(bench, "by-donor", "train", "cpu-long", "--data", data, data=data)


def measure_blend(bench):
    """After `measure_long_recipe`: `dino`, and its blend with `cpu-long`"""
    dino = train_and_score(bench, "dino", "dino", "train.cached_views=6")
    create_and_score_run(bench, "blend", "blend", bench.work / "cpu-long", dino)


def measure_ignored_pixels(bench):
    """`cpu` at 250 steps, without the loss of lung's confident unlabelled pixels"""
    settings = ("train.steps=250", "train.ignore_unlabelled.lung=0.7")
    train_and_score(bench, "cpu-ignoring", "cpu", *settings)


def build_adapt_command(bench, teachers=("cpu-long", "dino")):
    runs = (bench.work / teacher for teacher in teachers)
    return "adapt", *runs, "--data", bench.hpa, *bench.target_options


def measure_single_teachers(bench):
    """After `measure_recipes` and `measure_long_recipe`: adapting from one teacher"""
    for teacher in ("cpu", "cpu-long"):
        create_and_score_run(bench, f"{teacher}-adapted", *build_adapt_command(bench, [teacher]))


def measure_adaptation(bench):
    """After `measure_blend`: adapting from two teachers, and the same for three times the steps"""
    run = create_and_score_run(bench, "adapted", *build_adapt_command(bench))
    steps = 3 * ftu.open_run(run).config.adapt.steps
    create_and_score_run(bench, "longer", *build_adapt_command(bench), f"--set=adapt.steps={steps}")


def measure_adaptation_check(bench):
    """After `measure_adaptation`: ftu adapt --check"""
    options = ("--out", bench.work / "adapted", "--check")
    print(run_python(*FTU, *build_adapt_command(bench), *options).output, flush=True)
