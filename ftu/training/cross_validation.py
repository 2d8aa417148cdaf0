"""Training a run's folds, and scoring each on its held-out slides."""

import logging
import math
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from ftu.config import Config, Overrides, parse_overrides
from ftu.errors import DeadlineExceededError, InputError
from ftu.evaluation.out_of_fold import score_run
from ftu.files import remove_stale_temporary_files, write_json
from ftu.models.network import save_tensors
from ftu.parallel import map_collecting_errors
from ftu.postprocessing.thresholds import is_tuned, read_thresholds
from ftu.runs.requirements import require_cross_validated, require_plugin
from ftu.runs.run import Run
from ftu.runs.storage import lock_run
from ftu.splits.selection import ExtraData, require_extra_data
from ftu.training import distributed
from ftu.training.dataset import CropDataset
from ftu.training.estimating import log_estimate
from ftu.training.features import cache_features
from ftu.training.initialization import initialize_network
from ftu.training.labels import save_run_with_labels
from ftu.training.plans import TrainingInputs, TrainingPlan, plan_cross_validation, plan_training
from ftu.training.scheduling import schedule_folds
from ftu.training.validation import validate_training
from ftu.training.workers import plan_workers, run_in_workers

log = logging.getLogger(__name__)


def cross_validate(
    config: Config,
    inputs: TrainingInputs,
    out: Path,
    folds: Sequence[int] = (),
    deadline: float = math.inf,
) -> Run:
    """Train or resume `folds` (by default all) in `out`, and score every finished fold.

    At `deadline`, a `time.time()`, it saves a checkpoint and returns.
    """
    plan = plan_cross_validation(config, inputs, out, folds)
    train_plans([plan], deadline)
    return plan.run


def refit_run(
    source: Run, data: Path, out: Path, extra_data: ExtraData, overrides: Overrides = ()
) -> Run:
    """Train one network on all slides, with the config and thresholds of `source`."""
    require_cross_validated(source, "refitting")
    for key in parse_overrides(overrides):
        if key.startswith(("folds.", "predict.threshold")):
            raise InputError(
                f"{key} has no effect on a refit, which has no folds and keeps its run's thresholds"
            )
    inputs = TrainingInputs.read(data, extra_data, require_plugin(source))
    require_extra_data([source], extra_data, inputs.competition)
    thresholds = read_thresholds(source)
    plan = plan_training(source.config.apply_overrides(overrides), inputs, out, [0], {})
    run = plan.run
    if differing := sorted(set(run.metadata.fold_organs[0]) ^ set(source.organs)):
        raise InputError(
            f"{source.directory} and {data} differ in their organs: {', '.join(differing)}"
        )
    if run.competition != source.competition:
        raise InputError(f"{source.directory} and {data} differ in their competition.toml")
    run.metadata.tuned = is_tuned(source)
    train_plans([plan])
    write_json(run.layout.thresholds_file, thresholds)
    return run


def train_plans(plans: Sequence[TrainingPlan], deadline: float = math.inf) -> None:
    """Train the folds of all `plans` in one pool of workers, then score each run."""
    with distributed.join_process_group():
        for plan in plans:
            plan.config.check_batch_split(distributed.get_world_size())
        distributed.barrier()
        for plan in plans if distributed.is_main() else ():
            _prepare_run(plan)
        distributed.barrier()
        trainers = [
            plan.create_trainer(fold, deadline) for plan in plans for fold in plan.missing_folds
        ]
        job_count = (
            sum(len(plan.folds) for plan in plans) if distributed.get_world_size() == 1 else 1
        )
        workers = plan_workers(job_count, min(plan.config.train.cpu_processes for plan in plans))
        with suppress(DeadlineExceededError):
            run_in_workers(schedule_folds(trainers, len(workers)), workers)
        for run in (plan.run for plan in plans if distributed.is_main()):
            remove_training_files(run)
            with lock_run(run):
                if run.has_score and run.finished_folds:
                    score_run(run)


def remove_training_files(run: Run) -> None:
    remove_stale_temporary_files(run.directory, recursive=True)
    if not run.missing_folds:
        shutil.rmtree(run.layout.cache_directory, ignore_errors=True)
        for fold in run.folds:
            run.layout.get_checkpoint_file(fold).unlink(missing_ok=True)


def _prepare_run(plan: TrainingPlan) -> None:
    """Validate everything before saving the run, so that a corrected command can reuse `--out`."""
    run, config, cache = plan.run, plan.config, plan.cache
    if not (folds := plan.missing_folds):
        log.info("%s is trained already", run.directory)
        return
    network = None
    if not run.exists or config.model.freeze_encoder:
        network = initialize_network(
            run, config, config.train.seed, plan.initial_weights.get(folds[0])
        )
        validate_training(network, config, run.metadata.plugin)
        log_estimate(plan, network)
        torch.cuda.empty_cache()  # the workers need the memory
    scored_entries = cache.add_scored_slides(run, plan.scored_slides)
    train_slides = {cache.get_entry(slide): slide for slide in plan.train_slides}
    unscored = [train_slides[entry] for entry in train_slides.keys() - scored_entries]
    map_collecting_errors(cache.add_slide, unscored, "resample")
    dataset = CropDataset(plan.get_train_entries(folds[0]), config, run.metadata, 0)
    dataset[0]  # validates the transforms
    save_run_with_labels(plan)
    if network and network.shared_encoder and not run.layout.encoder_file.exists():
        save_tensors(run.layout.encoder_file, network.shared_encoder.state_dict())
    if network and config.train.cached_views:
        cache_features(network, list(train_slides), run)
