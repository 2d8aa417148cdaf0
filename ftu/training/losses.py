"""The training loss: a weighted sum of losses, each found by name."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, repeat

import segmentation_models_pytorch as smp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ftu.config import AuxiliaryOutput, Loss, Train
from ftu.errors import InputError
from ftu.registry import LOSSES

_BACKGROUND_LOGIT = -20.0
_DEFAULT_AUXILIARY_WEIGHT = AuxiliaryOutput().weight

Criterion = Callable[[Tensor, Tensor], Tensor]
"""From logits and targets of 0 to 1, both (n, 1, height, width), to one number."""


class Objective:
    """The training loss over all of a network's outputs."""

    def __init__(
        self,
        settings: Train,
        classes: Sequence[str],
        device: torch.device,
        plugin: str | None = None,
    ) -> None:
        self._mask_loss = build_loss(settings, plugin)
        self._auxiliary = [
            (output.weight, _sum_losses(output.losses, plugin) if output.losses else None)
            for output in settings.auxiliary
        ]
        thresholds = [settings.ignore_unlabelled.get(organ, 1) for organ in classes]
        self._ignore_thresholds = (
            torch.tensor(thresholds, device=device) if settings.ignore_unlabelled else None
        )

    def __call__(self, outputs: Sequence[Tensor], masks: Tensor, organs: Tensor) -> Tensor:
        """Return the loss for the network's `outputs`, and `masks` of 0 to 255."""
        targets, (logits, *auxiliary_outputs) = masks[:, None] / 255, outputs
        loss = self._mask_loss(self._ignore_unlabelled(logits, masks, organs), targets)
        settings = chain(self._auxiliary, repeat((_DEFAULT_AUXILIARY_WEIGHT, None)))
        for output, (weight, criterion) in zip(auxiliary_outputs, settings, strict=False):
            if output.ndim == 2:
                term = (criterion or F.cross_entropy)(output, organs)
            else:
                term = (criterion or self._mask_loss)(
                    self._ignore_unlabelled(output, masks, organs), targets
                )
            loss = loss + weight * term
        return loss

    def _ignore_unlabelled(self, logits: Tensor, masks: Tensor, organs: Tensor) -> Tensor:
        """Replace confident logits outside the label by a constant, which has no gradient."""
        if self._ignore_thresholds is not None:
            is_confident = logits.sigmoid() > self._ignore_thresholds[organs, None, None]
            logits = logits.masked_fill(is_confident & (masks == 0), _BACKGROUND_LOGIT)
        return logits[:, None]


def build_loss(settings: Train, plugin: str | None = None) -> Criterion:
    losses = settings.losses or {"bce": Loss(), "image_dice": Loss(weight=settings.dice_weight)}
    return _sum_losses(losses, plugin)


def _sum_losses(losses: Mapping[str, Loss], plugin: str | None) -> Criterion:
    terms = []
    for name, loss in losses.items():
        factory = LOSSES.get(name, plugin)
        try:
            terms.append((loss.weight, factory(**loss.model_extra or {})))
        except (AssertionError, TypeError, ValueError) as error:
            raise InputError(f"train.losses.{name}: {error}") from error
    return lambda *pair: torch.stack([weight * term(*pair) for weight, term in terms]).sum()


@LOSSES.register("image_dice")
def build_image_dice_loss(smooth: float = 1) -> Criterion:
    """Soft Dice of each crop, as the competition takes it image by image. smp's pools the batch.

    `smooth`, in pixels, makes an empty crop score 1 when nothing is predicted.
    """

    def compute_loss(logits: Tensor, targets: Tensor) -> Tensor:
        probabilities = logits.sigmoid()
        intersection = (probabilities * targets).sum((1, 2, 3))
        total = (probabilities + targets).sum((1, 2, 3))
        return 1 - ((2 * intersection + smooth) / (total + smooth)).mean()

    return compute_loss


@LOSSES.register("lovasz")
def build_lovasz_loss(per_image: bool = False) -> Criterion:
    hinge = smp.losses.LovaszLoss("binary", per_image)
    return lambda logits, targets: hinge(logits, targets.round())  # defined for hard labels only


@LOSSES.register("mcc")
def build_mcc_loss() -> Criterion:
    correlation = smp.losses.MCCLoss()
    return lambda logits, targets: correlation(logits.sigmoid(), targets)  # it takes no logits


LOSSES.add_built_in("bce", nn.BCEWithLogitsLoss)
LOSSES.add_built_in("cross_entropy", nn.CrossEntropyLoss)  # for an organ output
LOSSES.add_built_in("soft_bce", smp.losses.SoftBCEWithLogitsLoss)
LOSSES.add_built_in("dice", partial(smp.losses.DiceLoss, "binary"))
LOSSES.add_built_in("jaccard", partial(smp.losses.JaccardLoss, "binary"))
LOSSES.add_built_in("tversky", partial(smp.losses.TverskyLoss, "binary"))
LOSSES.add_built_in("focal", partial(smp.losses.FocalLoss, "binary"))
