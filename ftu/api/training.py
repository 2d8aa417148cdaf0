"""Creating runs."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ftu.adaptation.adapt import adapt_runs
from ftu.adaptation.check import check_adaptation, require_checkable
from ftu.adaptation.teachers import Teachers
from ftu.api.arguments import PathLike, Paths, convert_to_paths, load_plugins, load_training_plugin
from ftu.config import Config, Overrides, load_config, parse_variations
from ftu.data.directory import read_slides
from ftu.data.slides import Slide
from ftu.evaluation.out_of_fold import open_scored_run
from ftu.inference.options import PredictOptions
from ftu.runs.run import Run
from ftu.splits.selection import ExtraData, require_extra_data, select_fold_slides
from ftu.training import estimating, sweeps
from ftu.training.averaging import average_runs
from ftu.training.cross_validation import cross_validate, refit_run
from ftu.training.importing import IMPORT_DEFAULTS, import_checkpoints
from ftu.training.plans import TrainingInputs
from ftu.training.pseudo_labels import write_pseudo_labels
from ftu.training.rescoring import rescore_run


def train(
    config: str | Path | Config,
    data: PathLike,
    out: PathLike,
    *,
    folds: int | Sequence[int] = (),
    set: Overrides = (),
    extra: Paths | None = None,
    relabel: PathLike | None = None,
    plugin: PathLike | None = None,
    hours: float = math.inf,
) -> Run:
    """Train and score the folds. A second call resumes.

    Args:
        config: A preset's name, such as "cpu", or a TOML file.
        data: A directory with `train.csv` and `train_images/`.
        out: The run directory.
        folds: The folds to train, counted from 0. By default all.
        set: Settings to change, such as `{"train.lr": 1e-3}`.
        extra: Further labelled data directories, which the folds train on but are not scored on.
        relabel: A CSV file of `id` and `rle`, with other training masks for some slides.
        plugin: A Python file that registers your own models, losses, transforms or steps.
        hours: Save a checkpoint and return after this many hours, 0 or more.

    Raises:
        InputError: An input is invalid, `out` holds another run, or training diverged.
    """
    deadline, settings = time.time() + 3600 * hours, load_config(config, set)
    inputs = read_training_inputs(data, extra, relabel, plugin)
    return cross_validate(settings, inputs, Path(out), _convert_to_folds(folds), deadline)


def estimate_training(
    config: str | Path | Config,
    data: PathLike,
    *,
    folds: int | Sequence[int] = (),
    set: Overrides = (),
    extra: Paths | None = None,
    relabel: PathLike | None = None,
    plugin: PathLike | None = None,
) -> dict[str, Any]:
    """Estimate what `train` would cost, from a few real steps on this device.

    Args:
        config: As for `train`.
        data: As for `train`.
        folds: As for `train`.
        set: As for `train`.
        extra: As for `train`.
        relabel: As for `train`.
        plugin: As for `train`.

    Returns:
        `parameters`, `trained_parameters` and `folds`; each fold's `steps`, `epochs` and
        `fold_tflop`; `measured`, with this `device`, `step_seconds`, `peak_memory_gb` and
        `total_seconds`; and `projected_t4`, with the last two as computed for Kaggle's two T4s.

    Raises:
        InputError: As for `train`, or the GPU is out of memory.
    """
    settings = load_config(config, set)
    inputs = read_training_inputs(data, extra, relabel, plugin)
    return estimating.estimate_training(settings, inputs, _convert_to_folds(folds)).model_dump()


def import_model(
    checkpoints: Paths,
    config: str | Path | Config,
    data: PathLike,
    out: PathLike,
    *,
    set: Overrides = (),
    plugin: PathLike | None = None,
    prefix: str | None = None,
    unknown_folds: bool = False,
) -> Run:
    """Make a run from networks that were trained elsewhere, without running code from their files.

    Args:
        checkpoints: A `.pth`, `.ckpt` or `.safetensors` file for each fold, in order.
        config: A preset's name or a TOML file, which states the network and its preprocessing.
        data: As for `train`. Its `fold` column says which slides each checkpoint held out. Without
            that column, the run has no score.
        out: The new or empty run directory.
        set: As for `train`.
        plugin: The Python file that registers the network, if it is not one of smp's.
        prefix: The prefix of the tensors' names, such as "ema.", if a file holds several networks.
        unknown_folds: Ignore the `fold` column, and give the run no score.

    Raises:
        InputError: A tensor does not fit the network, an input is invalid, or `out` is not empty.
    """
    return import_checkpoints(
        convert_to_paths(checkpoints),
        load_config(config, set, IMPORT_DEFAULTS),
        read_training_inputs(data, plugin=plugin),
        Path(out),
        prefix,
        has_unknown_folds=unknown_folds,
    )


def average_weights(
    runs: Paths, data: PathLike, out: PathLike, *, plugin: Paths | None = None
) -> Run:
    """Average the runs' weights fold by fold, and score the result out of fold as a new run.

    Args:
        runs: Two or more cross-validated runs with the same folds and `[model]`. The new run takes
            its other settings from the first.
        data: The data directory that they were trained on.
        out: The new or empty run directory.
        plugin: The Python file or files that the runs use.

    Raises:
        InputError: The runs differ in their folds or networks, or `out` is not empty.
    """
    load_plugins(plugin)
    return average_runs(list(map(open_scored_run, convert_to_paths(runs))), Path(data), Path(out))


def sweep(
    config: str | Path | Config,
    data: PathLike,
    out: PathLike,
    vary: Mapping[str, Sequence[Any]] | Iterable[str] = (),
    *,
    seeds: int = 2,
    folds: int | Sequence[int] = (),
    set: Overrides = (),
    extra: Paths | None = None,
    relabel: PathLike | None = None,
    plugin: PathLike | None = None,
) -> list[Run]:
    """Train a run for each combination of settings and each seed. A second call resumes.

    Args:
        config: As for `train`.
        data: As for `train`.
        out: The directory for the runs.
        vary: The values to try, such as `{"train.lr": [1e-3, 3e-3]}`.
        seeds: The number of seeds for each combination, 1 or more.
        folds: As for `train`.
        set: As for `train`.
        extra: As for `train`.
        relabel: As for `train`.
        plugin: As for `train`.

    Returns:
        The runs, for `compare`.

    Raises:
        InputError: As for `train`, or there would be more than 200 runs.
    """
    return sweeps.run_sweep(
        load_config(config, set),
        parse_variations(vary),
        seeds,
        read_training_inputs(data, extra, relabel, plugin),
        Path(out),
        _convert_to_folds(folds),
    )


def refit(
    run: PathLike,
    data: PathLike,
    out: PathLike,
    *,
    set: Overrides = (),
    extra: Paths | None = None,
    relabel: PathLike | None = None,
    plugin: Paths | None = None,
) -> Run:
    """Train one network on all slides, with another run's config and thresholds.

    Args:
        run: A cross-validated run.
        data: As for `train`.
        out: The run directory. It has no out-of-fold score.
        set: As for `train`.
        extra: As for `train`. Required if `run` had it.
        relabel: As for `train`. Required if `run` had it.
        plugin: The Python file or files that `run` uses.

    Raises:
        InputError: As for `train`, or `data` has other organs than `run`.
    """
    load_plugins(plugin)
    source = Run.open(Path(run))
    refitted = refit_run(source, Path(data), Path(out), _build_extra_data(extra, relabel), set)
    _inherit_verifier(refitted, [source])
    return refitted


def rescore(
    run: PathLike, data: PathLike, out: PathLike, *, set: Overrides, plugin: Paths | None = None
) -> Run:
    """Copy a run, and score it out of fold with other prediction settings.

    Args:
        run: A cross-validated run.
        data: The data directory that it was trained on.
        out: The new or empty run directory.
        set: `predict.*` or `postprocess.*` settings, such as `{"predict.flips": False}`.
        plugin: The Python file or files that define the run's own model and the steps.

    Raises:
        InputError: `data` has changed, a setting would not affect the masks, or `out` is not empty.
    """
    load_plugins(plugin)
    return rescore_run(Run.open(Path(run)), Path(data), Path(out), PredictOptions.parse(set))


def adapt(
    runs: Paths,
    data: PathLike,
    out: PathLike,
    *,
    targets: Paths | None = None,
    set: Overrides = (),
    check: bool = False,
    extra: Paths | None = None,
    relabel: PathLike | None = None,
    plugin: Paths | None = None,
) -> Run:
    """Train a student on labelled slides and on unlabelled images. A second call resumes.

    Args:
        runs: The teachers, which label the images. The student starts from the first one whose
            encoder is not frozen.
        data: A directory with `train.csv` and `train_images/`.
        out: The run directory. It has no out-of-fold score.
        targets: The data directories whose test images it adapts to. By default `data`.
        set: Settings to change, such as `{"adapt.steps": 1200}`.
        check: Also adapt each fold to its held-out slides as simulated HuBMAP, and write their
            Dice before and after to `check.csv`. This takes one adaptation for each fold.
        extra: As for `train`. Required if a teacher had it.
        relabel: As for `train`. Required if a teacher had it.
        plugin: The Python file or files that the runs use.

    Raises:
        InputError: An input is invalid, or `out` holds another run.
    """
    load_plugins(plugin)
    teachers, inputs = (
        list(map(open_scored_run, convert_to_paths(runs))),
        read_training_inputs(data, extra, relabel),
    )
    Teachers(teachers).resolve_thresholds()  # fails early without a usable run
    require_extra_data(teachers, inputs.extra_data, inputs.competition)
    images: dict[str, list[Slide]] = {}
    for directory in convert_to_paths(targets or data):
        images.setdefault(directory.resolve().name, []).extend(read_slides(directory, "test"))
    if check:
        require_checkable(teachers, inputs.slides)
    (labelled,) = select_fold_slides(
        inputs.slides, {}, [0], Config(), inputs.extra_data, inputs.competition
    )
    run = adapt_runs(Teachers(teachers), labelled, images, Path(out), set)
    _inherit_verifier(run, teachers)
    if check:
        check_adaptation(run, teachers, inputs, set)
    return run


def pseudo_label(runs: Paths, data: PathLike, out: PathLike, *, plugin: Paths | None = None) -> int:
    """Label a directory's test images, for the `extra` argument of `train`.

    Args:
        runs: One or more cross-validated runs with the same folds.
        data: A directory with `test.csv` and `test_images/`.
        out: The new or empty data directory.
        plugin: The Python file or files that the runs use.

    Returns:
        The number of images.

    Raises:
        InputError: The runs' folds differ, an image is invalid, or `out` is not empty.
    """
    load_plugins(plugin)
    return write_pseudo_labels(list(map(Run.open, convert_to_paths(runs))), Path(data), Path(out))


def read_training_inputs(
    data: PathLike,
    extra: Paths | None = None,
    relabel: PathLike | None = None,
    plugin: Paths | None = None,
) -> TrainingInputs:
    """Read the training slides and load the plugin, from the arguments of `train`."""
    return TrainingInputs.read(
        Path(data), _build_extra_data(extra, relabel), load_training_plugin(plugin)
    )


def _build_extra_data(extra: Paths | None, relabel: PathLike | None) -> ExtraData:
    return ExtraData(tuple(convert_to_paths(extra)), Path(relabel) if relabel else None)


def _convert_to_folds(folds: int | Sequence[int]) -> list[int]:
    return np.atleast_1d(folds).tolist()


def _inherit_verifier(run: Run, sources: Sequence[Run]) -> None:
    from ftu.instances.out_of_fold import inherit_verifier  # scikit-image is slow to import

    inherit_verifier(run, sources)
