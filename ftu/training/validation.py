"""Checking a network against its settings, before any time is spent on training."""

import torch

from ftu.competition import DEFAULT_COMPETITION
from ftu.config import Config
from ftu.errors import InputError, format_suggestion
from ftu.models.building import validate_input_sizes
from ftu.models.network import SegmentationModel
from ftu.training.losses import Objective
from ftu.training.optimizers import validate_optimizer


def validate_training(network: SegmentationModel, config: Config, plugin: str | None) -> None:
    network.validate_config(config)
    validate_input_sizes(network, config)
    _validate_organ_names(config, network.classes)
    _validate_objective(network, config, plugin)
    validate_optimizer(config.train)


def _validate_organ_names(config: Config, classes: list[str]) -> None:
    for key in ("model.organ_zoom", "train.ignore_unlabelled"):
        names = config.flatten_settings()[key].keys()
        if unknown := sorted(names - {*classes, *DEFAULT_COMPETITION.classes}):
            hint = format_suggestion(unknown[0], classes)
            raise InputError(f"{key} names the unknown organ {unknown[0]!r}; {hint}")


def _validate_objective(network: SegmentationModel, config: Config, plugin: str | None) -> None:
    settings, classes = config.train, network.classes
    objective = Objective(settings, classes, network.device, plugin)
    images = torch.zeros(1, settings.crop, settings.crop, 3, dtype=torch.uint8)
    organs = torch.tensor([len(classes) - 1])
    with torch.no_grad():
        outputs = network.eval()(images, organs)
    if len(settings.auxiliary) >= len(outputs):
        raise InputError(
            f"train.auxiliary has {len(settings.auxiliary)} entries, but the model has "
            f"{len(outputs) - 1} auxiliary outputs; smp adds one with model.args.aux_params"
        )
    try:
        objective(outputs, images[..., 0], organs)
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        shapes = ", ".join(str(list(output.shape)) for output in outputs)
        raise InputError(f"the losses do not fit outputs of shape {shapes}: {error}") from error
