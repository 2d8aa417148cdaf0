"""timm's optimizers by name, with their parameter groups and their stored state."""

import json
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any
from unittest import mock

import timm.optim
import torch
from timm.optim import muon
from torch import Tensor, nn
from torch.optim import Optimizer

from ftu.config import Train
from ftu.errors import InputError, format_suggestion
from ftu.models.blocks import map_parameter_depths
from ftu.models.devices import get_compute_dtype, get_default_device
from ftu.models.network import SegmentationModel

_STRUCTURE_KEY = "structure"


def build_optimizer(network: SegmentationModel, settings: Train) -> Optimizer:
    """Return the optimizer. Each group has an `lr_scale`, relative to `train.lr`."""
    encoder = network.trained_encoder
    depths = map_parameter_depths(encoder) if encoder else {}
    encoder_scale = (settings.encoder_lr or settings.lr) / settings.lr
    groups = defaultdict(list)
    # timm exempts biases and normalisation from weight decay.
    for group in timm.optim.param_groups_weight_decay(network, settings.weight_decay):
        for weight in group["params"]:
            scale = (
                encoder_scale * settings.layer_decay ** depths[weight] if weight in depths else 1
            )
            groups[group["weight_decay"], scale].append(weight)
    return _create_optimizer(
        [
            {"params": weights, "weight_decay": decay, "lr_scale": scale}
            for (decay, scale), weights in groups.items()
        ],
        settings,
    )


def validate_optimizer(settings: Train) -> None:
    """Take one step, since some optimizers need a missing package or second derivatives."""
    if settings.optimizer.lower() not in (names := list(map(str, timm.optim.list_optimizers()))):
        hint = format_suggestion(settings.optimizer, names)
        raise InputError(f"unknown train.optimizer {settings.optimizer!r}; {hint}")
    if reserved := sorted({"lr", "weight_decay", "layer_decay"} & settings.optimizer_args.keys()):
        raise InputError(f"train.optimizer_args cannot hold {reserved[0]}; use train.{reserved[0]}")
    weight = nn.Parameter(torch.eye(4, device=get_default_device()))
    weight.square().sum().backward()
    try:
        _create_optimizer([{"params": [weight]}], settings).step()
    except Exception as error:
        raise InputError(f"train.optimizer={settings.optimizer} cannot be used: {error}") from error


def serialize_optimizer(optimizer: Optimizer, names: Mapping[Tensor, str]) -> dict[str, Tensor]:
    """Return the state's tensors, and its structure as the bytes of a JSON text."""
    tensors: dict[str, Tensor] = {}

    def store_tensor(tensor: Tensor) -> dict[str, str]:
        tensors[key := str(len(tensors))] = tensor
        return {"tensor": key}

    structure = {
        "state": {names[weight]: state for weight, state in optimizer.state.items()},
        # Some optimizers, such as Adan, count steps in their groups.
        "steps": [group.get("step") for group in optimizer.param_groups],
    }
    text = json.dumps(structure, default=store_tensor)
    return tensors | {_STRUCTURE_KEY: torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8)}


def restore_optimizer(
    optimizer: Optimizer, names: Mapping[Tensor, str], sections: Mapping[str, Mapping[str, Tensor]]
) -> None:
    """Restore the state from a checkpoint's `sections`."""
    if tensors := sections.get("optimizer"):
        structure = json.loads(
            tensors[_STRUCTURE_KEY].numpy().tobytes(),
            object_hook=lambda item: tensors[item["tensor"]] if item.keys() == {"tensor"} else item,
        )
    else:
        structure = {"state": _migrate_adam_state(names, sections), "steps": []}
    for group, step in zip(optimizer.param_groups, structure["steps"], strict=False):
        if step is not None:
            group["step"] = step
    for weight, name in names.items():
        if state := structure["state"].get(name):
            optimizer.state[weight] = {
                key: _move_to_weight(value, weight) for key, value in state.items()
            }


def _migrate_adam_state(
    names: Mapping[Tensor, str], sections: Mapping[str, Mapping[str, Tensor]]
) -> dict[str, Any]:
    """Format 2 had a section for each name. Format 1 numbered them, the matrices first."""
    ordered = sorted(names.items(), key=lambda pair: pair[0].ndim <= 1)
    return {
        name: sections.get(f"adam.{name}") or sections.get(str(index))
        for index, (_, name) in enumerate(ordered)
    }


def _move_to_weight(value: Any, weight: Tensor) -> Any:
    if isinstance(value, list):
        return [_move_to_weight(item, weight) for item in value]
    if not isinstance(value, Tensor):
        return value
    if value.shape == weight.shape:  # a fused optimizer needs the weight's memory format
        return torch.empty_like(weight, dtype=value.dtype).copy_(value)
    return value.to(weight.device)


def _create_optimizer(groups: list[dict[str, Any]], settings: Train) -> Optimizer:
    arguments: dict[str, Any] = {"fused": True} if settings.optimizer.lower() == "adamw" else {}
    arguments.update(settings.optimizer_args)
    optimizer = timm.optim.create_optimizer_v2(groups, settings.optimizer, settings.lr, **arguments)
    if (
        isinstance(optimizer, muon.Muon)
        and get_compute_dtype(get_default_device()) != torch.bfloat16
    ):
        # timm has no option for this dtype, and emulated bf16 takes longer than the network.
        in_fp32 = partial(muon.zeropower_via_newtonschulz, dtype=torch.float32)
        use_fp32 = mock.patch.object(muon, "zeropower_via_newtonschulz", in_fp32)
        optimizer.step = use_fp32(optimizer.step)  # type: ignore[method-assign]
    return optimizer
