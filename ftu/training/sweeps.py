"""Training every combination of some settings, for several seeds."""

import math
import re
import shutil
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from ftu.config import Config
from ftu.errors import InputError
from ftu.files import hash_value
from ftu.runs.layout import CACHE_DIRECTORY_NAME
from ftu.runs.run import Run
from ftu.training.cross_validation import train_plans
from ftu.training.plans import TrainingInputs, plan_cross_validation

_MAX_RUNS = 200
_MAX_VALUE_LENGTH = 40


def run_sweep(
    config: Config,
    vary: Mapping[str, Sequence[Any]],
    seed_count: int,
    inputs: TrainingInputs,
    out: Path,
    folds: Sequence[int],
) -> list[Run]:
    """Train or resume a run in `out` for each combination of `vary` and each seed."""
    if "train.seed" in vary or seed_count < 1:
        raise InputError(
            "--seeds sets the number of seeds and must be 1 or more; --vary cannot set train.seed"
        )
    axes = {**vary, "train.seed": range(config.train.seed, config.train.seed + seed_count)}
    if not 0 < (run_count := math.prod(map(len, axes.values()))) <= _MAX_RUNS:
        raise InputError(f"a sweep has 1 to {_MAX_RUNS} runs, not {run_count}")
    combinations = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    configs = {
        _format_run_name(combination, config): config.apply_overrides(combination)
        for combination in combinations
    }
    plans = [
        plan_cross_validation(run_config, inputs, out / name, folds, out / CACHE_DIRECTORY_NAME)
        for name, run_config in configs.items()
    ]
    train_plans(plans)
    if not any(plan.run.missing_folds for plan in plans):
        shutil.rmtree(out / CACHE_DIRECTORY_NAME, ignore_errors=True)
    return [plan.run for plan in plans]


def _format_run_name(settings: Mapping[str, Any], config: Config) -> str:
    """Return a name such as `lr=0.001,seed=0`. Unsafe values are truncated and hashed."""
    validated, name_parts = config.apply_overrides(settings).flatten_settings(), []
    for key, raw_value in settings.items():
        value = str(validated.get(key, raw_value))
        if not re.fullmatch(rf"[\w.+-]{{1,{_MAX_VALUE_LENGTH}}}", value):
            sanitized = "_".join(re.findall(r"[\w.+-]+", value))[:_MAX_VALUE_LENGTH]
            value = f"{sanitized}-{hash_value(value)}"
        name_parts.append(re.sub(r"\W", "_", key.partition(".")[2]) + f"={value}")
    return ",".join(name_parts)
