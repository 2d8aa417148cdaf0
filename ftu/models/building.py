"""Building and loading networks."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ftu.config import Config
from ftu.errors import InputError
from ftu.files import wrap_read_errors
from ftu.models import architectures
from ftu.models.hub import call_with_cached_weights
from ftu.models.network import ModelSpec, Network, SegmentationModel
from ftu.models.normalization import replace_batch_norm
from ftu.registry import MODELS, import_submodules
from ftu.runs.metadata import RunMetadata
from ftu.runs.requirements import require_plugin
from ftu.runs.run import Run


def build_network(
    config: Config, metadata: RunMetadata, *, pretrained: bool = False
) -> SegmentationModel:
    _register_architectures()
    spec = ModelSpec(config.model, metadata.classes, config.train.crop, pretrained)
    factory = MODELS.get(
        config.model.architecture, metadata.plugin if metadata.plugin_model else None
    )
    try:
        model = call_with_cached_weights(partial(factory, spec)) if pretrained else factory(spec)
    except InputError:
        if pretrained:
            factory(replace(spec, pretrained=False))  # raises if the cause is not the weights
        raise
    network = model if isinstance(model, SegmentationModel) else Network(model, spec)
    if config.model.norm == "group":
        replace_batch_norm(network, network.trained_encoder)
    return network


def load_network(run: Run, fold: int, shared_encoder: nn.Module | None = None) -> SegmentationModel:
    """Load a finished fold on the CPU. Pass another fold's `shared_encoder` to reuse it."""
    if run.metadata.plugin_model:
        require_plugin(run)
    with _SkipRandomInitialization():
        network = build_network(run.config, run.metadata)
    with wrap_read_errors(path := run.layout.get_weights_file(fold)):
        network.load_state_dict(safetensors.torch.load_file(path))
    if shared_encoder is None:
        load_shared_encoder(network, run)
    else:
        network.set_shared_encoder(shared_encoder)
    return network.eval()


def load_shared_encoder(network: SegmentationModel, run: Run) -> None:
    if network.shared_encoder is not None:
        with wrap_read_errors(run.layout.encoder_file):
            network.shared_encoder.load_state_dict(
                safetensors.torch.load_file(run.layout.encoder_file)
            )


def validate_input_sizes(network: SegmentationModel, config: Config) -> None:
    """Raise before training if the network rejects the crop size or the tile size."""
    model, crop, multiple = config.model, config.train.crop, network.side_multiple
    name = f"{model.architecture} on {model.encoder}"
    if network.fixed_side not in (None, crop):
        raise InputError(f"{name} takes {network.fixed_side} px only; set train.crop to that")
    if crop % multiple and not network.fixed_side:
        nearest = max(round(crop / multiple), 1) * multiple
        raise InputError(f"for {name}, train.crop is a multiple of {multiple}, such as {nearest}")
    has_encoder = network.trained_encoder is not None or network.shared_encoder is not None
    encoder_settings = {
        "model.freeze_encoder": model.freeze_encoder,
        "train.encoder_lr": config.train.encoder_lr,
        "train.layer_decay": config.train.layer_decay < 1,
        "train.gradient_checkpointing": config.train.gradient_checkpointing,
    }
    if not has_encoder and (keys := [key for key, is_set in encoder_settings.items() if is_set]):
        raise InputError(f"{model.architecture} has no `encoder` for {' or '.join(keys)}")
    if model.input_size and model.input_size % multiple:
        raise InputError(f"for {name}, model.input_size must be a multiple of {multiple}")
    if model.input_size and crop > model.input_size:
        raise InputError(f"train.crop={crop} exceeds model.input_size={model.input_size}")
    if config.train.cached_views and network.shared_encoder is None:
        raise InputError(
            "train.cached_views needs model.architecture=light and model.freeze_encoder=true"
        )
    last_class = torch.tensor([len(network.classes) - 1])
    for side in (crop, network.fixed_side or min(crop + multiple, max(config.predict.tile, crop))):
        try:
            with torch.inference_mode():
                network.eval()(torch.zeros(1, side, side, 3, dtype=torch.uint8), last_class)
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            raise InputError(
                f"{name} cannot take {side} px ({error}); "
                "set train.crop and predict.tile to a size that it takes"
            ) from error


class _SkipRandomInitialization(TorchFunctionMode):
    """Replaces random initialisation, which dominates build time, when weights will be loaded."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (nn.init.kaiming_uniform_, torch.Tensor.uniform_, torch.Tensor.normal_):
            weight = args[0] if args else kwargs["tensor"]
            if isinstance(weight, nn.Parameter):
                return nn.init.zeros_(weight)
        return func(*args, **kwargs)


@cache
def _register_architectures() -> None:
    import_submodules(architectures)
