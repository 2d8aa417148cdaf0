"""Dividing any encoder into blocks, for layer-wise decay and gradient checkpointing."""

import re
from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

# A parameter's name up to its first list index, such as `layer2.0` or `blocks.3.1`.
_BLOCK_NAME = re.compile(r"(.*?\.)??(\d+\.)+")


def map_parameter_depths(encoder: nn.Module) -> dict[Tensor, int]:
    """Return the number of blocks that come after each parameter's block.

    A parameter outside any block, such as the stem's, counts with the block before it.
    """
    blocks, indices = dict[str, None](), {}
    for name, weight in encoder.named_parameters():
        if block := _find_block_name(name):
            blocks.setdefault(block)
        indices[weight] = len(blocks)
    return {weight: len(blocks) - index for weight, index in indices.items()}


def enable_gradient_checkpointing(encoder: nn.Module) -> None:
    """Recompute each block's activations in the backward pass, instead of storing them."""
    names = {_find_block_name(name) for name, _ in encoder.named_parameters()}
    for block in map(encoder.get_submodule, filter(None, names)):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _find_block_name(parameter_name: str) -> str | None:
    match = _BLOCK_NAME.match(parameter_name)
    return match[0].removesuffix(".") if match else None
