"""timm's encoders and their pretrained weights: from the hub by name, or from a local file."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ftu.config import HUB_PREFIX, Config, Model
from ftu.errors import InputError, format_suggestion
from ftu.files import wrap_read_errors
from ftu.models.hub import call_with_cached_weights
from ftu.models.network import ModelSpec

# timm warns that an encoder has no use for the classifier among its pretrained weights.
logging.getLogger("timm").setLevel(logging.ERROR)

_IMAGENET = {"mean": timm.data.IMAGENET_DEFAULT_MEAN, "std": timm.data.IMAGENET_DEFAULT_STD}
_OFFLINE_ADVICE = (
    "Copy the directory ~/.cache/huggingface from a machine that has them, and set HF_HOME to the "
    "copy and HF_HUB_OFFLINE=1; or give a file as model.weights. To do without, pass "
    "--set model.pretrained=false."
)


def resolve_hub_model(config: Config) -> Config:
    """Store the architecture of `hf-hub:OWNER/NAME` in the config, so the run opens offline."""
    model = config.model
    if not model.weights.startswith(HUB_PREFIX):
        return config
    with _wrap_hub_errors(model.weights):
        pretrained_config, name, arguments = call_with_cached_weights(
            partial(timm.models.load_model_config_from_hf, _get_hub_id(model))
        )
    statistics = {
        f"model.{statistic}": getattr(model, statistic) or pretrained_config.get(statistic)
        for statistic in ("mean", "std")
    }
    arguments = {key: value for key, value in arguments.items() if key != "num_classes"}
    encoder = {"model.encoder": f"tu-{name}", "model.encoder_args": arguments | model.encoder_args}
    return config.apply_overrides(encoder | statistics)


def get_timm_name(settings: Model) -> str | None:
    """Return the encoder's name in timm, or None for one of smp's own encoders."""
    name = settings.encoder.partition(".")[0]
    smp_names = smp.encoders.get_encoder_names()
    if not (timm.is_model(name[3:]) if name.startswith("tu-") else name in smp_names):
        timm_names = [f"tu-{timm_name}" for timm_name in timm.list_models()]
        hint = format_suggestion(settings.encoder, [*smp_names, *timm_names])
        raise InputError(f"unknown model.encoder {settings.encoder!r}; {hint}")
    return settings.encoder[3:] if settings.encoder.startswith("tu-") else None


def build_timm_arguments(spec: ModelSpec) -> dict[str, Any]:
    """Return the keyword arguments for `timm.create_model`."""
    settings, arguments = spec.settings, dict[str, Any](spec.settings.encoder_args)
    if reserved_keys := [
        key for key in arguments if re.match("pretrained|checkpoint|cache_dir", key)
    ]:
        raise InputError(f"model.encoder_args cannot hold {reserved_keys[0]}; use model.weights")
    pretrained_config = timm.models.get_pretrained_cfg(get_timm_name(settings) or "")
    if (
        pretrained_config
        and pretrained_config.fixed_input_size
        and pretrained_config.input_size[-1] != spec.crop
    ):
        arguments.setdefault("img_size", spec.crop)
    if spec.pretrained and settings.weights:
        source = {"hf_hub_id": _get_hub_id(settings), "hf_hub_filename": None, "url": None}
        source = source if settings.weights.startswith(HUB_PREFIX) else {"file": settings.weights}
        arguments["pretrained_cfg_overlay"] = source | {"custom_load": False}
    return arguments


def get_fixed_side(spec: ModelSpec) -> int | None:
    """Return the encoder's input size if it accepts only one, else None."""
    pretrained_config = timm.models.get_pretrained_cfg(get_timm_name(spec.settings) or "")
    if not (pretrained_config and pretrained_config.fixed_input_size):
        return None
    side = build_timm_arguments(spec).get("img_size", spec.crop)
    return side if isinstance(side, int) else side[0]


def is_plain_transformer(settings: Model) -> bool:
    """Return whether all of the encoder's blocks have one stride, as in a ViT."""
    return bool(name := get_timm_name(settings)) and len(_get_feature_strides(name)) == 1


@cache
def _get_feature_strides(name: str) -> set[int]:
    # Some constructors read tensor values, which fails on `meta`.
    # None of them is a plain transformer.
    with suppress(NotImplementedError, RuntimeError), torch.device("meta"):
        return {
            level["reduction"] for level in getattr(timm.create_model(name), "feature_info", [])
        }
    return set()


def get_normalisation(spec: ModelSpec) -> dict[str, Any] | None:
    """Return the mean and standard deviation that the pretrained weights expect."""
    if not spec.pretrained:
        return None
    if name := get_timm_name(spec.settings):
        pretrained_config = timm.models.get_pretrained_cfg(name)
        return vars(pretrained_config) if pretrained_config else _IMAGENET
    if spec.settings.weights:
        return _IMAGENET
    return smp.encoders.get_preprocessing_params(spec.settings.encoder)


@contextmanager
def wrap_model_errors(spec: ModelSpec) -> Iterator[None]:
    """Convert the exceptions of smp, timm and the hub to an `InputError` with advice."""
    settings = spec.settings
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        if spec.pretrained and settings.weights and not settings.weights.startswith(HUB_PREFIX):
            message = f"{settings.weights} does not hold weights of {settings.encoder}: {cause}"
        elif spec.pretrained:
            message = f"the pretrained weights of {settings.encoder} could not be fetched: {cause}"
            message += f"\n{_OFFLINE_ADVICE}"
        else:
            message = f"cannot build {settings.architecture} on {settings.encoder}: {cause}"
        raise InputError(message) from error


def check_weights_loaded(encoder: nn.Module, spec: ModelSpec) -> None:
    """Verify that `model.weights` was loaded: timm silently skips unmatched tensor names."""
    weights = spec.settings.weights
    if not (spec.pretrained and weights) or weights.startswith(HUB_PREFIX):
        return

    def compute_signature(tensor: Tensor) -> tuple[int, float]:
        return tensor.numel(), tensor.float().max().item()

    with wrap_read_errors(Path(weights)):
        stored_signatures = {
            compute_signature(tensor)
            for tensor in timm.models.load_state_dict(weights).values()
            if tensor.ndim > 1
        }
    loaded = [
        compute_signature(tensor) in stored_signatures
        for tensor in encoder.parameters()
        if tensor.ndim > 1
    ]
    if 2 * sum(loaded) < len(loaded):
        raise InputError(f"{weights} does not hold weights of {spec.settings.encoder}")


class TimmFeatures(nn.Module):
    """Feature maps from some blocks of any timm model, for an image of any size."""

    def __init__(self, spec: ModelSpec, count: int) -> None:
        super().__init__()
        if not (name := get_timm_name(spec.settings)):
            raise InputError(f"{spec.settings.architecture} needs a timm encoder, named tu-NAME")
        arguments, self.fixed_side = build_timm_arguments(spec), get_fixed_side(spec)
        arguments["in_chans"], self.blocks = spec.settings.channels, list[int]()
        if is_plain_transformer(spec.settings):
            with torch.device("meta"):
                meta_model: Any = timm.create_model(
                    name, **dict[str, Any](spec.settings.encoder_args)
                )
            if hasattr(meta_model, "dynamic_img_size"):  # it resizes its own position embedding
                arguments |= {"img_size": meta_model.patch_embed.img_size, "dynamic_img_size": True}
                self.fixed_side = None
            depth = len(meta_model.feature_info)
            self.blocks = sorted(
                {math.ceil(depth * position / count) - 1 for position in range(1, count + 1)}
            )
            arguments["num_classes"] = 0
        else:
            arguments |= {"features_only": True, "out_indices": list(range(-count, 0))}
        self.model: Any = timm.create_model(name, spec.pretrained, **arguments)
        check_weights_loaded(self.model, spec)
        feature_info: Any = self.model.feature_info
        levels = [feature_info[block] for block in self.blocks] or feature_info.get_dicts()
        self.channels: list[int] = [level["num_chs"] for level in levels]
        self.strides: list[int] = [level["reduction"] for level in levels]

    def forward(self, pixels: Tensor) -> list[Tensor]:
        if not self.blocks:
            channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
            return [
                features.permute(0, 3, 1, 2) if channels_last else features
                for features in self.model(pixels)
            ]
        patch = self.strides[-1]
        size = [max(round(side / patch), 1) * patch for side in pixels.shape[2:]]
        if size != list(pixels.shape[2:]) and not self.fixed_side:
            pixels = F.interpolate(pixels, size, mode="bilinear")
        options = {"indices": self.blocks, "norm": True, "intermediates_only": True}
        return self.model.forward_intermediates(pixels, **options)


def _get_hub_id(settings: Model) -> str:
    return settings.weights.removeprefix(HUB_PREFIX)


@contextmanager
def _wrap_hub_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} could not be fetched as a timm model: {cause}") from error
