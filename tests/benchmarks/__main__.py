"""Measure ftu beside its peers: python -m tests.benchmarks MATERIAL [NAME...]"""

import argparse
from pathlib import Path

from tests.benchmarks import (
    accuracy,
    audit,
    commands,
    gpu,
    masks,
    mini,
    prediction,
    scale,
    training,
    units,
)
from tests.benchmarks.bench import Bench

SUITES = {
    "speed": [
        *(masks.measure_rle, masks.measure_scoring, masks.measure_tuning, masks.measure_startup),
        *(training.measure_loader, training.measure_training, training.measure_logging),
        *(
            prediction.measure_prediction,
            prediction.measure_prediction_overhead,
            prediction.measure_tiling,
        ),
    ],
    "scale": [
        scale.measure_many_slides,
        scale.measure_pyramid,
        scale.measure_large_training_slides,
    ],
    "accuracy": [
        accuracy.measure_reference,
        accuracy.measure_baseline,
        accuracy.measure_import,
        accuracy.measure_recipes,
        audit.measure_audit,
        accuracy.measure_ignored_pixels,
        accuracy.measure_long_recipe,
        accuracy.measure_blend,
        accuracy.measure_donor_folds,
    ],
    "adapting": [
        accuracy.measure_single_teachers,
        accuracy.measure_adaptation,
        accuracy.measure_adaptation_check,
    ],
    "gpu": [gpu.measure_gpu_steps, gpu.measure_gpu_fold],
    "mini": [mini.measure_mini_recipes, mini.measure_precision, mini.measure_resampling_loss],
    "units": [
        units.measure_external_units,
        units.measure_out_of_fold_units,
        units.measure_custom_class,
    ],
    "commands": [
        commands.measure_commands,
        commands.measure_estimates,
        units.measure_statistical_power,
    ],
    "ablation": [mini.measure_ablation],
}


def main():
    names = [*SUITES, *(benchmark.__name__ for suite in SUITES.values() for benchmark in suite)]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"names: {', '.join(names)}")
    parser.add_argument("material", type=Path, help="the directory that holds data/ and tools/")
    parser.add_argument("names", nargs="*", default=["speed"])
    parser.add_argument("--work", type=Path, default=Path("runs/benchmarks"))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"unknown: {', '.join(unknown)}")
    bench = Bench(arguments.material.resolve(), arguments.work.resolve())
    for name, suite in SUITES.items():
        for measure in suite:
            if {name, measure.__name__} & set(arguments.names):
                print(f"\n{measure.__doc__}", flush=True)
                measure(bench)


if __name__ == "__main__":
    main()
