"""A light decoder on any timm encoder. It suits a frozen foundation model, such as DINOv2."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ftu.errors import InputError
from ftu.models import encoders
from ftu.models.network import PRIOR_LOGIT, ModelSpec, Network
from ftu.registry import MODELS

_BLOCK_COUNT = 3
_UPSCALE = 4  # outputs along each side of a patch


class JoinedFeatures(encoders.TimmFeatures):
    """Concatenates the selected blocks' features at the middle block's resolution."""

    def forward(self, pixels: Tensor) -> Tensor:  # type: ignore[override]
        maps = super().forward(pixels)
        size = maps[len(maps) // 2].shape[2:]
        resized = [
            features if features.shape[2:] == size else F.interpolate(features, size, mode="area")
            for features in maps
        ]
        return torch.cat(resized, dim=1)


class LightDecoder(nn.Module):
    def __init__(
        self, channels: int, output_count: int, width: int = 96, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.project = _create_conv_block(channels, width, kernel=1)
        self.context = nn.ModuleList(
            _create_conv_block(width, width, 3, dilation) for dilation in (1, 2)
        )
        self.head = nn.Conv2d(width, output_count * _UPSCALE**2, 1)
        nn.init.constant_(self.head.get_parameter("bias"), PRIOR_LOGIT)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.project(self.dropout(features))
        for block in self.context:
            hidden = hidden + block(hidden)
        return F.pixel_shuffle(self.head(hidden), _UPSCALE)


@MODELS.register("light")
def build_light_network(spec: ModelSpec) -> Network:
    with encoders.wrap_model_errors(spec):
        encoder = JoinedFeatures(spec, _BLOCK_COUNT)
    try:
        decoder = LightDecoder(sum(encoder.channels), spec.outputs, **spec.settings.args)  # type: ignore[arg-type]
    except TypeError:
        raise InputError("for light, model.args takes width and dropout") from None
    if spec.settings.freeze_encoder:
        network = Network(decoder, spec, encoders.get_normalisation(spec))
        network.set_shared_encoder(encoder)
    else:
        body = nn.Sequential(OrderedDict(encoder=encoder, decoder=decoder))
        network = Network(body, spec, encoders.get_normalisation(spec))
    network.side_multiple, network.fixed_side = encoder.strides[-1], encoder.fixed_side
    return network


def _create_conv_block(
    in_channels: int, out_channels: int, kernel: int, dilation: int = 1
) -> nn.Module:
    padding = dilation * (kernel // 2)
    convolution = nn.Conv2d(in_channels, out_channels, kernel, 1, padding, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.GELU())
