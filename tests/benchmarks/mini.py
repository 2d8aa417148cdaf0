"""Dice on the small copy of the task: quick runs for the unit and ablation benchmarks."""

from functools import partial

import pandas as pd

import ftu
from ftu import metrics
from ftu.data.directory import read_slides
from ftu.data.images.files import read_image
from ftu.data.resampling import compute_resampled_shape, resize_array, resize_mask
from ftu.data.slides import replace_labels
from ftu.evaluation.simulation import simulate_image, simulate_label
from ftu.inference.options import PredictOptions
from ftu.models.devices import get_default_device
from tests.benchmarks.accuracy import create_and_score_run
from tests.benchmarks.bench import REFERENCE_RECIPE
from tests.helpers import HUBMAP_PIXEL_SIZES

SEEDS = (0, 1)
ABLATIONS = {
    "reference": [],
    "three scales": ["predict.scales=[1, 0.8, 1.25]"],
    "no restaining": ["augment.restain=0"],
    "no restaining or density": ["augment.restain=0", "augment.density=1"],
}
ABLATION_FOLDS = (0, 1)


def measure_mini_recipes(bench):
    """The reference recipe and `dino`, their blend and their adaptation, and `texture`, on mini"""
    create_run = partial(create_and_score_run, bench, data=bench.mini)
    create_run("texture", "train", "texture", "--data", bench.mini)
    for seed in SEEDS:
        options = ("--data", bench.mini, f"--set=train.seed={seed}")
        runs = [
            create_run(f"{name}-{seed}", "train", config, *options)
            for name, config in (("reference", REFERENCE_RECIPE), ("dino", "dino"))
        ]
        create_run(f"blend-{seed}", "blend", *runs)
        create_run(f"adapted-{seed}", "adapt", *runs, *options, *bench.target_options)


def measure_precision(bench):
    """After `measure_mini_recipes`: the CPU's bf16 beside fp32"""
    run, fp32 = ftu.open_run(bench.work / "reference-0"), "predict.precision=fp32"
    half, full = (
        ftu.rescore(run, bench.mini, bench.clear_directory("rescored"), set=override).summary()
        for override in ((), fp32)
    )
    agreement = ftu.score(
        *(ftu.predict(run, bench.outside, set=override) for override in ((), fp32))
    )["dice"]
    print(f"  out of fold {half['dice']:.4f}, in fp32 {full['dice']:.4f}")
    print(f"  Dice between masks: mean {agreement.mean():.4f}, least {agreement.min():.4f}")


def measure_resampling_loss(bench):
    """After `measure_mini_recipes`: Dice lost by resampling slides to the HuBMAP pixel size"""
    rows = []
    for slide, predictor in iterate_held_out_slides(
        bench, ftu.open_run(bench.work / "reference-0"), range(5)
    ):
        image, truth = read_image(slide.path), slide.label.draw_mask()
        native_dice = metrics.dice(predictor.predict(image, slide.organ, slide.pixel_size), truth)
        microns = HUBMAP_PIXEL_SIZES[slide.organ]
        shape = compute_resampled_shape(slide.shape, slide.pixel_size, microns)
        values = predictor.probabilities(resize_array(image, shape), slide.organ, microns)
        truth, row = resize_mask(truth, shape), {"organ": slide.organ}
        for source in ("hpa", "hubmap"):
            mask = ftu.to_mask(values, shape, predictor.threshold(slide.organ, source))
            row[f"at {source} thresholds"] = native_dice - metrics.dice(mask, truth)
        rows.append(row)
    print(pd.DataFrame(rows).groupby("organ").mean().round(3))


def measure_ablation(bench):
    """One change at a time to reference.toml: two folds, at the fixed threshold"""
    tiles = replace_labels(read_slides(bench.mini, "test"), bench.solutions[0])
    rows = {}
    for name, settings in ABLATIONS.items():
        training = [setting for setting in settings if not setting.startswith("predict.")]
        directory = bench.work / "ablation" / (name if training else "reference")
        bench.train(directory, bench.mini, "folds.by_donor=false", *training, folds=ABLATION_FOLDS)
        options = PredictOptions.parse(
            [*set(settings) - set(training), "predict.precision=fp32"], 0.4
        )
        rows[name] = score_ablation(bench, ftu.open_run(directory), options, tiles)
        print(f"  {name}: {rows[name].round(3).to_dict()}", flush=True)
    print("Rank correlation with PAS:", pd.DataFrame(rows).T.corr("spearman")["PAS"].to_dict())


def score_ablation(bench, run, options, tiles):
    def score_image(predictor, image, label):
        return metrics.dice(
            predictor.predict(image, label.organ, label.pixel_size), label.draw_mask()
        )

    rows, ensemble = [], ftu.Predictor.from_runs([run], get_default_device(), options)
    for slide, predictor in iterate_held_out_slides(bench, run, ABLATION_FOLDS, options):
        image, label = read_image(slide.path), slide.label
        pixel_size = HUBMAP_PIXEL_SIZES[slide.organ]
        simulated = score_image(
            predictor, simulate_image(image, label, pixel_size), simulate_label(label, pixel_size)
        )
        rows.append({"out of fold": score_image(predictor, image, label), "simulated": simulated})
        if slide.organ == "kidney":
            rows.append({"simulated kidney": simulated})
    rows += [{"PAS": score_image(ensemble, read_image(tile.path), tile.label)} for tile in tiles]
    return pd.DataFrame(rows).mean()


def iterate_held_out_slides(bench, run, folds, options=None):
    """Each slide of `folds`, with the predictor that never saw it."""
    slides = read_slides(bench.mini, "train")
    for fold in folds:
        predictor = ftu.Predictor.from_runs([run], get_default_device(), options, [fold])
        yield from ((slide, predictor) for slide in slides if run.slides[slide.id].fold == fold)
