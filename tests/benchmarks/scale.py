"""Memory, as slides grow in number and in size."""

import itertools
import json
from functools import cache

import imagecodecs
import numpy as np
import pandas as pd
import tifffile

from ftu.data.directory import read_slides
from ftu.data.images.files import read_image
from ftu.data.resampling import read_at_resolution, resize_array
from tests.benchmarks.bench import FTU, REFERENCE_RECIPE, print_ratios, run_python, time_per_item

# A small network, so that it hides no growth.
SMALL = ("model.encoder=tu-test_resnet", "model.pretrained=false", "train.steps=100")
ONE_VIEW = "predict.flips=false"


def link_slides(bench, count):
    data = bench.clear_directory(f"linked-{count}")
    for split in ("train", "test"):
        (data / f"{split}_images").mkdir(parents=True)
        table = pd.read_csv(bench.full_size / f"{split}.csv")
        table = table.iloc[np.arange(count) % len(table)]
        for new, old in enumerate(table.id):
            target = bench.full_size / f"{split}_images/{old}.tiff"
            (data / f"{split}_images/{new}.tiff").symlink_to(target)
        table.assign(id=range(count)).to_csv(data / f"{split}.csv", index=False)
    return data


def measure_many_slides(bench):
    """Peak memory with more full-size slides"""
    for count in (351, 1404):
        data, run = link_slides(bench, count), bench.clear_directory("many")
        train = bench.train(run, data, *SMALL, ONE_VIEW, folds=[0])
        predict = run_python(*FTU, "predict", run, "--data", data, "--out", run / "submission.csv")
        print(
            f"  {count}: train {train.megabytes:.0f} MB, predict {predict.megabytes:.0f} MB",
            flush=True,
        )
        print(f"    the report: {(run / 'report.html').stat().st_size / 1e6:.1f} MB")


def write_whole_slide(bench, path, shape, levels):
    """A tiled JPEG pyramid, each level a quarter as wide, whose left half is kidney."""
    side = 512
    kidney = next(
        slide for slide in read_slides(bench.full_size, "train") if slide.organ == "kidney"
    )
    core = read_image(kidney.path)[540:2460, 540:2460]
    path.parent.mkdir(parents=True, exist_ok=True)
    glass = imagecodecs.jpeg8_encode(np.full((side, side, 3), 240, np.uint8))
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for level in range(levels):
            height, width, period = (length // 4**level for length in (*shape, 6 * side))
            tissue = np.tile(resize_array(core, (period, period)), (1 + side // period,) * 2 + (1,))
            tissue = np.tile(tissue, (2, 2, 1))
            encode = cache(
                lambda y, x, tissue=tissue: imagecodecs.jpeg8_encode(
                    np.ascontiguousarray(tissue[y : y + side, x : x + side])
                )
            )
            tiles = (
                encode(y % period, x % period) if x < width / 2 else glass
                for y, x in itertools.product(range(0, height, side), range(0, width, side))
            )
            layout = {"shape": (height, width, 3), "dtype": "u1", "tile": (side, side)}
            tiff.write(
                tiles, compression="jpeg", subfiletype=min(level, 1), metadata=None, **layout
            )


def measure_pyramid(bench):
    """After `measure_mini_recipes`: 80,000 x 60,000 px at 0.25 microns, half of it tissue"""
    import openslide

    shape, run = (60_000, 80_000), bench.work / "reference-0"
    for name, levels in (("pyramid", 4), ("full level", 1)):
        write_whole_slide(
            bench, path := bench.clear_directory("whole") / "slide.tif", shape, levels
        )
        image_options = "--image", path, "--organ=kidney", "--pixel-size=0.25"
        outcome = run_python(*FTU, "segment", run, *image_options, "--out", path.with_name("units"))
        print(f"  segment, {name}: {outcome.seconds:.1f} s, {outcome.megabytes:.0f} MB", flush=True)
        read_seconds = time_per_item(
            lambda path: read_at_resolution(path, 0.25, 4), [path], 3 if levels > 1 else 1
        )
        if levels == 1:
            print_ratios("reading at 4 microns, full level", read_seconds)
            continue
        peer_result = time_per_item(
            lambda path: np.asarray(openslide.OpenSlide(path).get_thumbnail((5000, 3750))), [path]
        )
        print_ratios("reading at 4 microns", read_seconds, OpenSlide=peer_result)


def measure_large_training_slides(bench):
    """Peak memory with two labelled slides of 20,000 x 20,000 px at 0.5 microns"""
    directory, rng = bench.clear_directory("large"), np.random.default_rng(0)
    (directory / "labels").mkdir(parents=True)
    circle = 150 * np.column_stack(
        [function(np.linspace(0, 6.2, 40)) for function in (np.cos, np.sin)]
    )
    for name in "ab":
        write_whole_slide(bench, directory / f"images/{name}.tif", (20_000, 20_000), 1)
        polygons = [(circle + rng.uniform(200, (9_800, 19_800))).tolist() for _ in range(300)]
        (directory / f"labels/{name}.json").write_text(json.dumps(polygons))
    with tifffile.TiffFile(directory / "images/b.tif", mode="r+") as tiff:  # so that it is no copy
        order = rng.permutation(len(tiff.pages[0].dataoffsets))
        for tag in ("TileOffsets", "TileByteCounts"):
            tiff.pages[0].tags[tag].overwrite(
                tuple(np.array(tiff.pages[0].tags[tag].value)[order].tolist())
            )
    data, run = directory / "data", bench.work / "reference-0"
    image_options = ("--organ=kidney", "--pixel-size=0.5")
    settings = [
        f"--set={setting}"
        for setting in ("train.steps=20", "folds.count=2", "train.cpu_processes=1")
    ]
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
        ("check", data),
        (
            "train",
            REFERENCE_RECIPE,
            "--data",
            data,
            "--out",
            directory / "run",
            "--fold=0",
            *settings,
        ),
        (
            "segment",
            run,
            "--image",
            directory / "images/a.tif",
            *image_options,
            "--out",
            directory / "units",
        ),
    ):
        outcome = run_python(*FTU, *command)
        print(f"  {command[0]}: {outcome.seconds:.1f} s, {outcome.megabytes:.0f} MB", flush=True)
