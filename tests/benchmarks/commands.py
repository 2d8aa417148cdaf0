"""Whole commands, on small and on full-size slides."""

import os
import shutil

import pandas as pd
import segmentation_models_pytorch as smp
import torch

import ftu
from tests.benchmarks.bench import FTU, run_python

SHORT_TRAINING = ("--set=folds.count=2", "--set=train.steps=20", "--set=predict.flips=false")


def measure_commands(bench):
    """Seconds for each command as a whole process, with runs of two short folds"""
    for size, directory in (("mini", bench.mini), ("full size", bench.full_size)):
        (output := bench.clear_directory("commands")).mkdir(parents=True)
        os.environ["FTU_HOME"] = str(output / "home")  # keeps the score out of the user's records
        for name, arguments in list_commands(directory, output).items():
            seconds = run_python(*FTU, *name.split(), *arguments).seconds
            print(f"  {size}, {name}: {seconds:.1f} s", flush=True)
        shutil.rmtree(output)


def list_commands(directory, output):
    """Each command's arguments, in an order in which its inputs exist."""
    data, runs = f"--data={directory}", [output / f"sweep/seed={seed}" for seed in (0, 1)]
    checkpoints = [output / f"fold{fold}.pth" for fold in (0, 1)]
    for path in checkpoints:
        torch.save(smp.Unet("tu-resnet34", encoder_weights=None).state_dict(), path)
    (folded := output / "folded").mkdir()
    (folded / "train_images").symlink_to(directory / "train_images")
    table = pd.read_csv(directory / "train.csv")
    table.assign(fold=table.index % 2).to_csv(folded / "train.csv", index=False)
    with_output = {
        "sweep": ("cpu", data, *SHORT_TRAINING),
        "import-model": (*checkpoints, "--config=notebook", "--data", folded),
        "blend": (*runs, "--weights=lung=0,1"),
        "average": (*runs, data),
        "predict": (runs[0], data),
        "kaggle bundle": (runs[0],),
    }
    return {name: (*with_output[name], "--out", output / name) for name in with_output} | {
        "estimate": ("cpu", data),
        "audit": (runs[0],),
        "compare": runs,
        "report": (runs[0], "--out", output / "report.html"),
        "kaggle record": (output / "kaggle bundle", "--public=0.5"),
        "kaggle scores": (),
    }


def measure_estimates(bench):
    """`ftu estimate` beside the real `ftu train`"""
    recipes = {
        "U-Net": ("cpu", "model.encoder=tu-resnet18", "train.steps=60", "folds.count=3"),
        "FPN": (
            "cpu",
            "model.architecture=fpn",
            "train.steps=50",
            "train.cpu_processes=1",
            "folds.count=2",
        ),
        "frozen ViT": ("dino", "train.cached_views=3", "train.steps=60", "folds.count=2"),
    }
    for name, (preset, *settings) in recipes.items():
        estimate = ftu.estimate_training(preset, bench.mini, set=settings)["measured"]
        result = bench.train(
            bench.clear_directory("estimated"), bench.mini, *settings, preset=preset
        )
        print(
            f"  {name}: estimated {estimate['total_seconds']:.0f} s, took {result.seconds:.0f} s",
            flush=True,
        )
