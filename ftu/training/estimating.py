"""Estimating a run's cost, by counting and by timing a few real steps."""

import copy
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from ftu.config import Config
from ftu.errors import InputError
from ftu.models import devices
from ftu.models.costs import NetworkCost, count_network_cost
from ftu.models.network import NonParametricModel, SegmentationModel
from ftu.runs.estimates import Projection, TrainingEstimate
from ftu.training import distributed
from ftu.training.initialization import initialize_network
from ftu.training.plans import TrainingInputs, TrainingPlan, plan_cross_validation
from ftu.training.scheduling import count_rounds
from ftu.training.timing import measure_training
from ftu.training.validation import validate_training

log = logging.getLogger(__name__)

_MIN_TIMED_TFLOP = 20  # a smaller run ends about as soon as its timing would
# A T4 reaches about a third of its 65 TFLOP/s in fp16, and each stored activation passes through
# its 320 GB/s of memory about ten times.
_T4_FLOP_RATE, _T4_ACTIVATION_RATE, _T4_COUNT = 20e12, 15e9, 2
_T4_MIN_STEP_SECONDS = 0.03  # the time for Python to launch a step's kernels
_KERNEL_OVERHEAD_SECONDS = 600  # resampling, scoring and packing
_BYTES_PER_ACTIVATION, _BYTES_PER_TRAINED_PARAMETER, _CUDA_CONTEXT_BYTES = 2.6, 20, 0.5e9
_CHECKPOINTED_ACTIVATION_SHARE = 0.35


def estimate_training(
    config: Config, inputs: TrainingInputs, folds: Sequence[int]
) -> TrainingEstimate:
    """Estimate the training of `folds`, by default all, in a temporary directory."""
    with tempfile.TemporaryDirectory() as directory:
        plan = plan_cross_validation(config, inputs, Path(directory), folds)
        plan.config.check_batch_split(1)
        network = initialize_network(
            plan.run, plan.config, 0, plan.initial_weights.get(plan.folds[0])
        )
        if isinstance(network, NonParametricModel):
            raise InputError(f"the {config.model.architecture} model has no training steps to time")
        validate_training(network, plan.config, plan.run.metadata.plugin)
        estimate, cost = _count_training_cost(plan, network)
        estimate.measured = measure_training(plan, network, cost)
        return estimate


def log_estimate(plan: TrainingPlan, network: SegmentationModel) -> None:
    """Log the estimate for a run that is about to start. `network` is not changed."""
    if isinstance(network, NonParametricModel):
        return
    estimate, cost = _count_training_cost(plan, network := copy.deepcopy(network))
    if (
        estimate.fold_tflop * estimate.folds >= _MIN_TIMED_TFLOP
        and distributed.get_world_size() == 1
    ):
        estimate.measured = measure_training(plan, network, cost)
    log.info(estimate.format_summary())


def _count_training_cost(
    plan: TrainingPlan, network: SegmentationModel
) -> tuple[TrainingEstimate, NetworkCost]:
    settings, folds = plan.config.train, plan.missing_folds
    if plan.config.model.freeze_encoder and network.trained_encoder:
        network.trained_encoder.requires_grad_(False)
    cost = count_network_cost(network.move_to_device(devices.get_default_device()), settings.crop)
    crop_count = settings.steps * settings.batch_size
    encoded_count = settings.cached_views * len(plan.train_slides) / len(folds) or crop_count
    forward_passes = 2 if settings.gradient_checkpointing else 1
    fold_flop = encoded_count * cost.shared_flop + crop_count * (
        forward_passes * cost.forward_flop + cost.backward_flop
    )
    estimate = TrainingEstimate(
        parameters=cost.parameters,
        trained_parameters=cost.trained_parameters,
        folds=len(folds),
        steps=settings.steps,
        epochs=crop_count / fmean(len(plan.fold_slides[fold].train_slides) for fold in folds),
        fold_tflop=fold_flop / 1e12,
        measured=None,
        projected_t4=_project_to_t4(plan, cost, fold_flop),
    )
    return estimate, cost


def _project_to_t4(plan: TrainingPlan, cost: NetworkCost, fold_flop: float) -> Projection:
    settings = plan.config.train
    activations = cost.activation_count * settings.batch_size
    fold_seconds = max(
        fold_flop / _T4_FLOP_RATE + settings.steps * activations / _T4_ACTIVATION_RATE,
        settings.steps * _T4_MIN_STEP_SECONDS,
    )
    stored_share = _CHECKPOINTED_ACTIVATION_SHARE if settings.gradient_checkpointing else 1
    memory = (
        _BYTES_PER_ACTIVATION * stored_share * activations / settings.accumulate
        + _BYTES_PER_TRAINED_PARAMETER * cost.trained_parameters
        + 4 * cost.parameters
        + _CUDA_CONTEXT_BYTES
    )
    rounds = count_rounds(len(plan.missing_folds), _T4_COUNT)
    return Projection(
        peak_memory_gb=memory / 1e9, total_seconds=rounds * fold_seconds + _KERNEL_OVERHEAD_SECONDS
    )
