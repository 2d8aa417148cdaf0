"""A network's initial weights: pretrained, or copied from another run."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ftu.config import Config
from ftu.data.slides import Slide
from ftu.errors import InputError
from ftu.models.building import build_network, load_shared_encoder
from ftu.models.network import SegmentationModel, load_tensors
from ftu.runs.metadata import RunMetadata
from ftu.runs.run import Run
from ftu.splits.leakage import select_initial_folds


class InitialWeights(NamedTuple):
    run: Run
    fold: int


def select_initial_weights(
    run: Run, held_out: Mapping[int, Sequence[Slide]]
) -> dict[int, InitialWeights]:
    return {
        fold: InitialWeights(run, initial_fold)
        for fold, initial_fold in select_initial_folds(run, held_out).items()
    }


def initialize_network(
    run: Run, config: Config, seed: int, initial: InitialWeights | None = None
) -> SegmentationModel:
    """Return an untrained network for `run`. `config` is the run's, with local paths."""
    torch.manual_seed(seed)
    network = build_network(
        config, run.metadata, pretrained=config.model.pretrained and not initial
    )
    if initial:
        _copy_weights(network, initial, _find_class_axes(network, config, run.metadata))
        load_shared_encoder(network, initial.run)
    elif run.layout.encoder_file.exists():
        load_shared_encoder(network, run)
    return network


def _find_class_axes(
    network: SegmentationModel, config: Config, metadata: RunMetadata
) -> dict[str, int]:
    """Return the tensors that are indexed by class, each with that axis.

    Any architecture is supported, since they are the tensors that grow when a class is added.
    """
    with torch.random.fork_rng(devices=[]):
        larger = build_network(
            config, metadata.model_copy(update={"classes": [*metadata.classes, "probe"]})
        ).state_dict()
    return {
        name: axis
        for name, tensor in network.state_dict().items()
        for axis, length in enumerate(tensor.shape)
        if larger[name].shape[axis] != length
    }


def _copy_weights(
    network: SegmentationModel, initial: InitialWeights, class_axes: Mapping[str, int]
) -> None:
    """Copy every tensor. Class outputs are matched by name, and a new class keeps its own."""
    stored = load_tensors(initial.run.layout.get_weights_file(initial.fold))
    tensors, old_classes, classes = (
        network.state_dict(),
        initial.run.metadata.classes,
        network.classes,
    )
    if unmatched := sorted(tensors.keys() ^ stored.keys()):
        raise InputError(
            f"train.init_from: {initial.run.directory} has another [model]: only one of the two "
            f"has the tensor {unmatched[0]}"
        )
    for name, tensor in tensors.items():
        expected, axis = list(tensor.shape), class_axes.get(name)
        if axis is not None:
            expected[axis] = expected[axis] // len(classes) * len(old_classes)
        if (actual := list(stored[name].shape)) != expected:
            raise InputError(f"train.init_from: {name} has shape {actual}, expected {expected}")
        if axis is None:
            tensor.copy_(stored[name])
            continue
        old_outputs = dict(
            zip(old_classes, stored[name].chunk(len(old_classes), axis), strict=True)
        )
        for organ, output in zip(classes, tensor.chunk(len(classes), axis), strict=True):
            output.copy_(old_outputs.get(organ, output))
