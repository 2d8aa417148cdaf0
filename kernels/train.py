"""The training kernel: trains until the time is up, then packs the run as the kernel's output."""

import runpy
from pathlib import Path

# `ftu kaggle train` fills these in, so that the kernel accepts no other version of its dataset.
DATASET = ""
MANIFEST_SHA256 = ""

inputs = Path("../input")
datasets = [*inputs.glob(f"datasets/*/{DATASET}"), inputs / DATASET]  # Kaggle mounts it either way
bundle = runpy.run_path(f"{datasets[0]}/install_ftu.py")["install"](MANIFEST_SHA256)

import ftu  # noqa: E402 (the bundle holds it)

with ftu.TrainingKernel(bundle) as kernel:  # keeps the run, even if training fails
    if kernel.is_estimate:
        kernel.estimate = ftu.estimate_training(
            kernel.config,
            data=bundle.data,
            folds=kernel.folds,
            extra=kernel.extra,
            relabel=kernel.relabel,
            plugin=kernel.plugin,
        )
    else:
        ftu.train(
            kernel.config,
            data=bundle.data,
            out=kernel.run_directory,
            folds=kernel.folds,
            extra=kernel.extra,
            relabel=kernel.relabel,
            plugin=kernel.plugin,
            hours=kernel.hours_left,
        )
