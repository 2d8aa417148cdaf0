"""Every architecture of segmentation-models-pytorch, on its own encoders or timm's."""

import inspect
from typing import Any

import segmentation_models_pytorch as smp
import timm
import torch.nn.functional as F
from torch import Tensor, nn

from ftu.config import HUB_PREFIX, Model
from ftu.errors import InputError
from ftu.models import encoders
from ftu.models.network import PRIOR_LOGIT, ModelSpec, Network
from ftu.registry import MODELS

_PYRAMID_ENCODER_NAME = "ftu-pyramid"
_PYRAMID_WIDTH = 32  # channels at 1/4 of the size; each coarser level has twice as many


def build_smp_network(spec: ModelSpec) -> Network:
    with encoders.wrap_model_errors(spec):
        body, statistics = _create_body(spec), encoders.get_normalisation(spec)
    _remove_unused_blocks(body, spec.settings)
    network = Network(body, spec, statistics)
    is_pyramid = isinstance(body.encoder, TransformerPyramid)
    network.fixed_side = (
        body.encoder.features.fixed_side if is_pyramid else encoders.get_fixed_side(spec)
    )
    return network


for _name in smp.MODEL_ARCHITECTURES_MAPPING:
    MODELS.register(_name)(build_smp_network)


class TransformerPyramid(nn.Module):
    """A ViT's blocks resized to the scales that smp's decoders expect, as in ViTDet."""

    def __init__(self, spec: ModelSpec, depth: int, output_stride: int) -> None:
        super().__init__()
        self.features, self.output_stride = encoders.TimmFeatures(spec, depth - 1), output_stride
        widths = [_PYRAMID_WIDTH << level for level in range(depth - 1)]
        self.out_channels = [spec.settings.channels, 0, *widths]
        self.projections = nn.ModuleList(
            nn.Conv2d(self.features.channels[0], width, 1) for width in widths
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        blocks, levels = self.features(pixels), [pixels, pixels[:, :0, ::2, ::2]]
        for level, project in enumerate(self.projections):
            size = [side // min(4 << level, self.output_stride) for side in pixels.shape[2:]]
            block = blocks[min(level, len(blocks) - 1)]
            levels.append(F.interpolate(project(block), size, mode="bilinear"))
        return levels

    def set_in_channels(self, *_: object, **__: object) -> None:
        """Do nothing: smp calls this and `make_dilated`, but the constructor has set both."""

    make_dilated = set_in_channels


def _create_body(spec: ModelSpec) -> Any:
    settings = spec.settings
    architecture = smp.MODEL_ARCHITECTURES_MAPPING[settings.architecture.lower()]
    parameters = inspect.signature(architecture).parameters
    if unknown := sorted(settings.args.keys() - parameters.keys()):
        raise InputError(f"smp's {settings.architecture} has no argument {unknown[0]} (model.args)")
    options: dict[str, Any] = {"in_channels": settings.channels, "classes": spec.outputs}
    widths = parameters.get("decoder_channels")
    if widths and isinstance(widths.default, list | tuple):  # the U-Net family
        channels = _get_decoder_channels(settings)
        options |= {"decoder_channels": channels, "encoder_depth": len(channels)}
    options |= settings.args
    if isinstance(organ_head := options.get("aux_params"), dict):
        options["aux_params"] = {"classes": len(spec.classes)} | organ_head

    if encoders.is_plain_transformer(settings) and architecture is not smp.DPT:
        entry = {"encoder": lambda **sizes: TransformerPyramid(spec, **sizes), "params": {}}
        smp.encoders.encoders[_PYRAMID_ENCODER_NAME] = entry
        try:
            return architecture(encoder_name=_PYRAMID_ENCODER_NAME, encoder_weights=None, **options)
        finally:
            del smp.encoders.encoders[_PYRAMID_ENCODER_NAME]
    if encoders.get_timm_name(settings):
        weights = spec.pretrained or None  # False would still download
        if architecture is smp.DPT and "patch14" in settings.encoder:
            options["patch_size"] = 16  # DPT halves and doubles; timm resamples the weights to fit
        options |= encoders.build_timm_arguments(spec)
        body = architecture(encoder_name=settings.encoder, encoder_weights=weights, **options)
    elif settings.encoder_args or settings.weights.startswith(HUB_PREFIX):
        raise InputError("model.encoder_args and hf-hub weights need a timm encoder, named tu-NAME")
    else:
        weights_name = "imagenet" if spec.pretrained and not settings.weights else None
        body = architecture(encoder_name=settings.encoder, encoder_weights=weights_name, **options)
        if spec.pretrained and settings.weights:
            body.encoder.load_state_dict(timm.models.load_state_dict(settings.weights))
    encoders.check_weights_loaded(body.encoder, spec)
    return body


def _count_dropped_blocks(settings: Model) -> int:
    """Return how many final U-Net decoder blocks bilinear upsampling replaces."""
    return settings.output_stride // 2 if settings.architecture.lower() == "unet" else 0


def _get_decoder_channels(settings: Model) -> tuple[int, ...]:
    widths, dropped_count = settings.decoder_channels, _count_dropped_blocks(settings)
    if not 3 <= len(widths) + dropped_count <= 5:
        raise InputError(
            f"at model.output_stride={settings.output_stride}, "
            f"model.decoder_channels takes {3 - dropped_count} to {5 - dropped_count} widths"
        )
    return widths + widths[-1:] * dropped_count


def _remove_unused_blocks(body: Any, settings: Model) -> None:
    """Delete blocks whose output is unused, and initialise the head's bias to the prior."""
    if dropped_count := _count_dropped_blocks(settings):
        del body.decoder.blocks[-dropped_count:]
    # Unlike its other encoders, timm's MobileNet family runs past the last feature asked for.
    encoder: Any = getattr(body.encoder, "model", None)
    if isinstance(encoder, timm.models.EfficientNetFeatures | timm.models.MobileNetV3Features):
        del encoder.blocks[int(encoder.feature_info.module_name()[-1].split(".")[1]) + 1 :]
    *_, last_convolution = (
        module for module in body.segmentation_head.modules() if isinstance(module, nn.Conv2d)
    )
    if last_convolution.bias is not None:
        nn.init.constant_(last_convolution.bias, PRIOR_LOGIT)
