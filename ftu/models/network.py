"""The base classes of models that have one output for each organ."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from ftu.config import STRIDE, Config, Model
from ftu.files import wrap_read_errors, write_bytes

PRIOR_LOGIT = -2.0  # about one pixel in eight lies in an FTU


@dataclass(frozen=True)
class ModelSpec:
    """The argument of a registered model factory.

    Attributes:
        settings: The config's `[model]` section. `settings.args` holds a model's own arguments.
        classes: The organ of each output.
        crop: The side of the training crops, in pixels.
        pretrained: Whether to load pretrained weights. False when a trained run is opened.
    """

    settings: Model

    classes: Sequence[str]
    crop: int

    pretrained: bool = False

    @property
    def outputs(self) -> int:
        """The number of output channels."""
        return 1 if self.settings.single_output else len(self.classes)


class _ModuleReference(NamedTuple):
    """Holds a module without registering it, so that it is not saved, averaged or trained."""

    module: nn.Module


class SegmentationModel(nn.Module, ABC):
    """Maps uint8 images to logits, in two stages."""

    side_multiple = STRIDE
    fixed_side: int | None = None

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__()
        self.classes = list(classes)
        self._shared_encoder: _ModuleReference | None = None

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @property
    def trained_encoder(self) -> nn.Module | None:
        return None

    @property
    def shared_encoder(self) -> nn.Module | None:
        """A frozen encoder that all folds have in common. It is not in `state_dict()`."""
        return self._shared_encoder.module if self._shared_encoder else None

    @property
    def parts(self) -> list[nn.Module]:
        return [self] if self.shared_encoder is None else [self, self.shared_encoder]

    def set_shared_encoder(self, encoder: nn.Module) -> None:
        self._shared_encoder = _ModuleReference(encoder.requires_grad_(False).eval())

    def validate_config(self, config: Config) -> None:
        """Raise `InputError` for settings that this model would ignore."""

    def move_to_device(self, device: torch.device) -> Self:
        for module in self.parts:
            module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self

    def forward(
        self, inputs: Tensor, organs: Tensor, size: Sequence[int] | None = None
    ) -> list[Tensor]:
        """Return `decode`'s outputs for class indices (n) and inputs (n, height, width, channels).

        The inputs are uint8 images, or the shared encoder's cached features.
        """
        is_image = inputs.dtype == torch.uint8
        encoded = self.encode(inputs) if is_image else inputs.permute(0, 3, 1, 2).float()
        return self.decode(encoded, organs, size or inputs.shape[1:3])

    @abstractmethod
    def encode(self, images: Tensor) -> Tensor:
        """Run the stage that is identical for every fold of a run."""

    @abstractmethod
    def decode(self, encoded: Tensor, organs: Tensor, size: Sequence[int]) -> list[Tensor]:
        """Run the fold's own stage, and return each sample's logits (n, *size) for its organ.

        Any auxiliary outputs follow: masks of that shape, or organ logits (n, classes).
        """


class Network(SegmentationModel):
    """A neural network. Its input normalisation is stored with its weights."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, body: nn.Module, spec: ModelSpec, statistics: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(spec.classes)
        self.body, self.is_greyscale = body, spec.settings.channels == 1
        self.is_bgr = spec.settings.channel_order == "bgr"
        self.has_single_output = spec.settings.single_output
        statistics = statistics or {"mean": [0.5] * 3, "std": [0.25] * 3}
        for name in ("mean", "std"):
            values = getattr(spec.settings, name) or statistics[name]
            self.register_buffer(name, 255 * torch.tensor(values).view(1, 3, 1, 1))

    @property
    def trained_encoder(self) -> nn.Module | None:
        return getattr(self.body, "encoder", None)

    def encode(self, images: Tensor) -> Tensor:
        images = images.flip(3) if self.is_bgr else images
        pixels = (images.permute(0, 3, 1, 2) - self.mean) / self.std
        pixels = pixels.mean(1, keepdim=True) if self.is_greyscale else pixels
        return pixels if self.shared_encoder is None else self.shared_encoder(pixels)

    def decode(self, encoded: Tensor, organs: Tensor, size: Sequence[int]) -> list[Tensor]:
        outputs = self.body(encoded)
        return [
            output.float() if output.ndim == 2 else self._select_logits(output, organs, size)
            for output in ([outputs] if isinstance(outputs, Tensor) else outputs)
        ]

    def _select_logits(self, logits: Tensor, organs: Tensor, size: Sequence[int]) -> Tensor:
        channels = 0 if self.has_single_output else organs
        logits = logits[torch.arange(len(organs), device=organs.device), channels].float()
        if tuple(logits.shape[1:]) == tuple(size):
            return logits
        return F.interpolate(logits[:, None], tuple(size), mode="bilinear")[:, 0]


class NonParametricModel(SegmentationModel):
    """A model that is fitted to whole slides in one pass, without gradients."""

    @abstractmethod
    def fit_organ(
        self, organ: str, slides: Sequence[tuple[NDArray[np.uint8], ...]], seed: int
    ) -> None:
        """Fit one organ's output to pairs of an image and its mask of 0 to 255."""


def load_tensors(path: Path) -> dict[str, Tensor]:
    with wrap_read_errors(path):
        return safetensors.torch.load_file(path)


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    copies = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    write_bytes(path, safetensors.torch.save(copies))
