"""Units as objects, and comparisons' power."""

import shutil
import tarfile
from collections import Counter

import numpy as np
import pandas as pd
import PIL.Image

import ftu
from ftu.data.directory import read_slides
from ftu.data.labels.outlines import read_outlines
from ftu.data.labels.units import compute_unit_grid, read_labelled_units, resize_units
from ftu.evaluation.differences import compute_paired_difference
from ftu.instances.out_of_fold import RunUnits
from ftu.instances.splitting import split_units
from ftu.metrics import ObjectCounts
from ftu.postprocessing.thresholds import read_thresholds
from tests.benchmarks.bench import FTU, REFERENCE_RECIPE, run_python
from tests.benchmarks.mini import SEEDS
from tests.simulated_scores import simulate

UNSPLIT = {"predict.split_units": False, "predict.min_unit_area": 0}


def read_colon_tiles(bench):
    return [
        slide for slide in read_slides(bench.other_labs, "test") if slide.organ == "largeintestine"
    ]


def segment_tiles(bench, run, **options):
    """For each outside tile, the units in `ftu segment`'s GeoJSON, numbered at full size."""
    ftu.segment(run, out := bench.clear_directory("segmented"), data=bench.outside, **options)
    maps = {}
    for slide in read_slides(bench.outside, "test"):
        maps[slide.id] = np.zeros(slide.shape, np.int32)
        for number, outline in enumerate(read_outlines(out / f"{slide.id}.geojson"), start=1):
            maps[slide.id][ftu.rle.draw(outline.fill(slide.shape), slide.shape)] = number
    return maps


def measure_external_units(bench):
    """After `measure_mini_recipes`: object F1 on the colon tiles, and outside Dice"""
    truth = pd.concat(map(ftu.read_table, bench.solutions))
    glands = {
        tile.id: np.array(PIL.Image.open(bench.other_labs / f"gland_masks/{tile.id}.png"), np.int32)
        for tile in read_colon_tiles(bench)
    }
    variants = [
        ("reference", {"set": UNSPLIT}),
        ("reference", {}),
        ("reference", {"min_confidence": 0.5}),
        ("adapted", {}),
    ]
    for name, options in variants:
        for seed in SEEDS:
            maps = segment_tiles(bench, bench.work / f"{name}-{seed}", **options)
            counts = ObjectCounts.accumulate(
                ObjectCounts.from_unit_maps(units, maps[slide_id])
                for slide_id, units in glands.items()
            )
            masks = pd.DataFrame({"id": list(maps), "rle": map(ftu.rle.encode, maps.values())})
            scores = ftu.score(truth, masks)
            dice = scores.groupby([scores["id"].str.len(), "organ"])["dice"].mean().mean()
            figures = (
                f"F1 {counts.f1:.3f}, {counts.predicted} for {counts.labelled}, Dice {dice:.3f}"
            )
            print(f"  {name}-{seed} {options}: {figures}", flush=True)


def measure_out_of_fold_units(bench):
    """After `measure_mini_recipes`: units against the real polygons, and the verifier"""
    with tarfile.open(bench.material / "data/labels/train_annotations.tar.gz") as archive:
        archive.extractall(bench.work, filter="data")
    sides, rows = ftu.read_table(bench.real_labels).set_index("id")["img_width"], []
    for seed in SEEDS:
        run = ftu.open_run(bench.work / f"reference-{seed}")
        for slide_id, label in run.results.read_labels().items():
            microns = label.pixel_size * label.shape[1] / sides[slide_id]
            full_size = label._replace(shape=(sides[slide_id],) * 2, pixel_size=microns)
            truth = read_labelled_units(
                full_size, bench.work / f"train_annotations/{slide_id}.json"
            )
            truth = resize_units(truth, compute_unit_grid(label.shape, label.pixel_size))
            threshold = read_thresholds(run, run.slides[slide_id].fold)["hpa"][label.organ]
            for name, config in (
                ("unsplit", run.config.apply_overrides(UNSPLIT)),
                ("split", run.config),
            ):
                found = split_units(
                    run.results.load_probabilities(slide_id), label, threshold, config.predict
                )
                rows.append((label.organ, name, *ObjectCounts.from_unit_maps(truth, found)))
        print(f"  seed {seed}: {RunUnits.from_run(run).compare_rules()}")
    for group, row in pd.DataFrame(rows).groupby([0, 1]).sum().iterrows():
        counts = ObjectCounts(*row / len(SEEDS))
        print(f"  {group}: {counts.predicted} for {counts.labelled}, F1 {counts.f1:.3f}")


def measure_custom_class(bench):
    """After `measure_mini_recipes`: import, train and segment the colon tiles as a custom class"""
    directory = bench.clear_directory("own-class")
    for name in ("images", "labels"):
        (directory / name).mkdir(parents=True)
    for number, slide in enumerate(read_colon_tiles(bench)):
        shutil.copy(slide.path, directory / "images")
        if number % 4:
            shutil.copy(bench.other_labs / f"gland_masks/{slide.id}.png", directory / "labels")
    data, run = directory / "data", directory / "run"
    settings = [f"train.init_from={bench.work / 'reference-0'}", "train.steps=150", "folds.count=2"]
    image_options = "--organ=gland", "--pixel-size=0.93"
    for command in (
        (
            "import",
            directory / "images",
            "--labels",
            directory / "labels",
            *image_options,
            "--out",
            data,
        ),
        (
            "train",
            REFERENCE_RECIPE,
            "--data",
            data,
            "--out",
            run,
            *(f"--set={setting}" for setting in settings),
        ),
        ("segment", run, "--data", data, "--out", directory / "units"),
        ("evaluate", run, "--data", data),
    ):
        outcome = run_python(*FTU, *command)
        print(f"  {command[0]}: {outcome.seconds:.1f} s\n{outcome.output}", flush=True)


def measure_statistical_power(_):
    """How often a comparison says "better", by the true gain: 2,000 simulations of each"""
    rng = np.random.default_rng(0)
    for slides, seeds in ((71, 2), (71, 3), (71, 5), (351, 3), (351, 5)):
        shares = {}
        for gain in (0, 0.01, 0.02, 0.03, 0.05, 0.08):
            pairs = (simulate(rng, seeds, slides, gain, seed_noise=0.01) for _ in range(2000))
            verdicts = Counter(compute_paired_difference(*pair).verdict for pair in pairs)
            shares[gain] = f"{(verdicts['better'] + verdicts['worse'] * (not gain)) / 2000:.0%}"
        print(f"  {slides} slides, {seeds} seeds: {shares}")
