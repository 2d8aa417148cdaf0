"""Making a run from checkpoints that were trained elsewhere."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import timm
from torch import Tensor

from ftu.config import Config
from ftu.data.digests import compute_digest
from ftu.errors import InputError
from ftu.evaluation.out_of_fold import score_run
from ftu.files import hash_file, hash_value, require_file, stage_output_directory, write_json
from ftu.models.building import build_network, validate_input_sizes
from ftu.models.checkpoints import read_checkpoint, select_tensors
from ftu.models.network import Network, save_tensors
from ftu.postprocessing.thresholds import read_thresholds
from ftu.runs.resume import find_identical_run
from ftu.runs.run import Run
from ftu.training.labels import save_run_with_labels
from ftu.training.plans import TrainingInputs, TrainingPlan, plan_cross_validation, plan_training
from ftu.training.rescoring import predict_out_of_fold

log = logging.getLogger(__name__)

IMPORT_DEFAULTS = {
    "model.decoder_channels": (256, 128, 64, 32, 16),
    "model.mean": timm.data.IMAGENET_DEFAULT_MEAN,
    "model.std": timm.data.IMAGENET_DEFAULT_STD,
}
"""The defaults of smp and of albumentations' `Normalize`, which most notebooks keep."""


def import_checkpoints(
    checkpoints: Sequence[Path],
    config: Config,
    inputs: TrainingInputs,
    out: Path,
    prefix: str | None = None,
    *,
    has_unknown_folds: bool = False,
) -> Run:
    """Write a run with a fold for each checkpoint. It is scored if the data has a `fold` column."""
    is_scored = inputs.slides[0].fold is not None and not has_unknown_folds
    weights_digest = _compute_weights_digest(checkpoints)
    if is_scored:
        config = config.apply_overrides({"folds.count": _count_folds(inputs, len(checkpoints))})
    slides = [(compute_digest(slide), slide.fold) for slide in inputs.slides]
    plugin = inputs.plugin and inputs.plugin.digest
    input_digest = hash_value([weights_digest, config, slides, plugin, prefix, is_scored], 16)
    if existing := find_identical_run(out, input_digest):
        return existing
    with stage_output_directory(out) as directory:
        plan, network = _plan_import(checkpoints[0], config, inputs, directory, prefix, is_scored)
        run = plan.run
        run.metadata.weights_digest, run.metadata.input_digest = weights_digest, input_digest
        if not is_scored:
            run.metadata.fold_organs *= len(checkpoints)
            run.metadata.tuned = False
        plan.cache.add_scored_slides(run, plan.scored_slides)
        save_run_with_labels(plan)
        for fold, path in enumerate(checkpoints):
            network.body.load_state_dict(_select(path, read_checkpoint(path), network, prefix))
            save_tensors(run.layout.get_weights_file(fold), network.state_dict())
        log.info(_describe_interface(run))
        if is_scored:
            predict_out_of_fold(run, plan.scored_slides)
            score_run(run)
        else:
            write_json(run.layout.thresholds_file, read_thresholds(run))
    return Run.open(out)


def _compute_weights_digest(checkpoints: Sequence[Path]) -> str:
    if not checkpoints:
        raise InputError("expected at least one checkpoint, got none")
    paths: dict[str, Path] = {}
    for path in checkpoints:
        require_file(path)
        if (digest := hash_file(path)) in paths:
            raise InputError(f"{paths[digest]} and {path} are equal; each fold needs its own")
        paths[digest] = path
    return hash_value(list(paths), 16)


def _count_folds(inputs: TrainingInputs, checkpoint_count: int) -> int:
    if (fold_count := len({slide.fold for slide in inputs.slides})) != checkpoint_count:
        raise InputError(
            f"the fold column holds {fold_count} folds, so it needs {fold_count} checkpoints in "
            f"fold order, got {checkpoint_count}; --unknown-folds imports them without a score"
        )
    return fold_count


def _plan_import(
    path: Path,
    config: Config,
    inputs: TrainingInputs,
    directory: Path,
    prefix: str | None,
    is_scored: bool,
) -> tuple[TrainingPlan, Network]:
    """Plan the run with the output layout that fits the checkpoint at `path`."""
    layouts: list[dict[str, object]] = [{}]
    if not (config.model.output_organs or config.model.single_output):
        organs = {*inputs.competition.classes, *(slide.organ for slide in inputs.slides)}
        layouts += [{"model.single_output": True}, {"model.output_organs": sorted(organs)}]
    stored, errors = read_checkpoint(path), []
    for layout in map(config.apply_overrides, layouts):
        plan = (
            plan_cross_validation(layout, inputs, directory, ())
            if is_scored
            else plan_training(layout, inputs, directory, [0], {})
        )
        network = build_network(plan.config, plan.run.metadata)
        if not isinstance(network, Network) or network.shared_encoder is not None:
            raise InputError(f"model.architecture={config.model.architecture} cannot be imported")
        try:
            _select(path, stored, network, prefix)
        except InputError as error:
            errors.append(error)
            continue
        validate_input_sizes(network, plan.config)
        return plan, network
    # The layouts differ only in the last layer, so any other error is the informative one.
    raise min(errors, key=lambda error: "segmentation_head" in str(error))


def _select(
    path: Path, stored: Mapping[str, Tensor], network: Network, prefix: str | None
) -> dict[str, Tensor]:
    try:
        return select_tensors(stored, network.body.state_dict(), prefix)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _describe_interface(run: Run) -> str:
    """State the assumptions that no tensor's shape can confirm."""
    model = run.config.model
    size = f"{model.input_size} px square" if model.input_size else f"{model.pixel_size:g} µm/px"
    outputs = "one for all organs" if model.single_output else ", ".join(run.metadata.classes)
    return (
        f"inputs: {size}, {model.channel_order.upper()}, mean {model.mean}, std {model.std}\n"
        f"outputs: {outputs}"
    )
