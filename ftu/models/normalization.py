"""Normalisation that does not depend on the batch, for `model.norm = "group"`."""

import math

from torch import nn

_MAX_GROUP_COUNT = 8


def replace_batch_norm(module: nn.Module, excluded: nn.Module | None) -> None:
    """Replace each `BatchNorm2d` outside `excluded` by a `GroupNorm`."""
    for name, child in module.named_children():
        if type(child) is nn.BatchNorm2d:
            # A group needs two values, even in a branch that pools to one pixel.
            group_count = math.gcd(_MAX_GROUP_COUNT, child.num_features, child.num_features // 2)
            setattr(module, name, nn.GroupNorm(group_count, child.num_features))
        elif child is not excluded:
            replace_batch_norm(child, excluded)


def freeze_batch_statistics(encoder: nn.Module) -> None:
    """Keep a pretrained encoder's statistics, since its weights depend on them."""
    for module in encoder.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.eval()
