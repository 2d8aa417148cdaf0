"""Counting a network's parameters, operations and activations."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ftu.models.network import SegmentationModel


class NetworkCost(NamedTuple):
    """The cost of one crop. A multiply-add is two operations."""

    parameters: int
    trained_parameters: int
    shared_flop: float
    """The shared encoder's forward pass."""
    forward_flop: float
    backward_flop: float
    activation_count: int
    """The number of values that the backward pass needs."""


def count_network_cost(network: SegmentationModel, side: int) -> NetworkCost:
    """Count one forward and backward pass, which leaves the network unchanged."""
    weights = [weight for part in network.parts for weight in part.parameters()]
    trained = [weight for weight in weights if weight.requires_grad]
    weight_addresses, activations = {weight.data_ptr() for weight in weights}, dict[int, int]()

    def record_activation(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weight_addresses:
            activations[tensor.data_ptr()] = tensor.numel()
        return tensor

    image = torch.zeros(1, side, side, 3, dtype=torch.uint8, device=network.device)
    organs = torch.zeros(1, dtype=torch.long, device=network.device)
    formulas = {torch.ops.aten.convolution_backward: _count_convolution_backward}
    with (
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
        torch.autograd.graph.saved_tensors_hooks(record_activation, lambda tensor: tensor),
    ):
        encoded = network.eval().encode(image)
        shared = counter.get_total_flops()
        outputs = network.decode(encoded, organs, (side, side))
        forward = counter.get_total_flops()
        torch.stack([output.mean() for output in outputs]).sum().backward()
        backward = counter.get_total_flops() - forward
    network.zero_grad()
    return NetworkCost(
        sum(map(Tensor.numel, weights)),
        sum(map(Tensor.numel, trained)),
        *(shared, forward - shared, backward),
        sum(activations.values()),
    )


def _count_convolution_backward(
    gradient_shape: Sequence[int],
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    *arguments: Any,
    **_: object,
) -> int:
    """Count one forward pass for each gradient. torch's formula ignores `groups`."""
    *_settings, is_transposed, _padding, _groups, gradient_mask = arguments
    batch_size, _channels, *positions = input_shape if is_transposed else gradient_shape
    return 2 * batch_size * math.prod([*positions, *weight_shape]) * sum(gradient_mask[:2])
