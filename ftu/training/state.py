"""Model, optimizer, EMA and gradient scaler state, and their checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from timm.utils import ModelEmaV3
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ftu.config import Config
from ftu.files import wrap_read_errors
from ftu.models import devices
from ftu.models.blocks import enable_gradient_checkpointing
from ftu.models.network import SegmentationModel, save_tensors
from ftu.models.normalization import freeze_batch_statistics
from ftu.training import distributed
from ftu.training.losses import Objective
from ftu.training.optimizers import build_optimizer, restore_optimizer, serialize_optimizer

_ALIGNMENT = 64  # floats; cuDNN crashes on a tensor that starts at an unaligned address


class TrainingState:
    def __init__(
        self, network: SegmentationModel, config: Config, plugin: str | None = None
    ) -> None:
        settings, device = config.train, devices.get_default_device()
        self.settings, self.step = settings, 0
        self.losses: list[float] = []
        self.validations: dict[int, list[float]] = {}
        self.network = network.move_to_device(device).train()
        encoder = network.trained_encoder
        if encoder and config.model.freeze_encoder:
            encoder.requires_grad_(False).eval()
        if encoder and config.model.norm == "group" and config.model.pretrained:
            freeze_batch_statistics(encoder)
        averaging_steps = max(settings.averaging * settings.steps, 1)
        self.ema = ModelEmaV3(self.network, decay=1 - 1 / averaging_steps, use_warmup=True)
        if encoder and settings.gradient_checkpointing:
            enable_gradient_checkpointing(encoder)  # after the EMA has copied the network
        self.objective = Objective(settings, network.classes, device, plugin)
        self.optimizer = build_optimizer(self.network, settings)
        is_fp16 = devices.get_compute_dtype(device) == torch.float16
        self.scaler = torch.GradScaler(device.type, enabled=is_fp16)
        self._statistics = self._flatten_buffers() if is_fp16 else None
        self._ddp_model = (
            DistributedDataParallel(self.network, find_unused_parameters=True)
            if distributed.get_world_size() > 1
            else None
        )
        self.forward: Callable[..., list[Tensor]] = self._ddp_model or self.network
        if settings.compile:
            self.forward = torch.compile(self.forward)

    @property
    def ema_network(self) -> SegmentationModel:
        """The moving average of the weights, which is what a run keeps."""
        return self.ema.module

    def no_sync(self) -> AbstractContextManager[None]:
        """Skip gradient synchronisation, for every micro-batch except the last."""
        return self._ddp_model.no_sync() if self._ddp_model else nullcontext()

    @contextmanager
    def restore_buffers_on_overflow(self) -> Iterator[None]:
        """Restore batch norm statistics after an fp16 overflow; GradScaler covers only weights."""
        previous = None if self._statistics is None else self._statistics.clone()
        yield
        if previous is not None and (current := self._statistics) is not None:
            current.copy_(torch.where(current.isfinite().all(), current, previous))

    def save(self, path: Path) -> None:
        names, scaler = self._get_parameter_names(), self.scaler.state_dict()
        sections: dict[str, Mapping[Any, Tensor]] = {
            "loop": {"losses": torch.tensor(self.losses), "random": torch.get_rng_state()},
            "scaler": {
                name: torch.tensor(value, dtype=torch.float64) for name, value in scaler.items()
            },
            "validations": {
                step: torch.tensor(dice, dtype=torch.float64)
                for step, dice in self.validations.items()
            },
            "network": self.network.state_dict(),
            "average": self.ema_network.state_dict(),
            "optimizer": serialize_optimizer(self.optimizer, names),
        }
        tensors = {
            f"{section}/{name}": tensor
            for section in sections
            for name, tensor in sections[section].items()
        }
        save_tensors(path, tensors)

    def restore(self, path: Path) -> None:
        sections: dict[str, dict[str, Tensor]] = defaultdict(dict)
        with wrap_read_errors(path):
            for key, tensor in safetensors.torch.load(path.read_bytes()).items():
                section, _, name = key.partition("/")
                sections[section][name] = tensor
            self.losses = sections["loop"]["losses"].tolist()
            self.step = len(self.losses)
            self.validations = {
                int(step): dice.tolist() for step, dice in sections["validations"].items()
            }
            torch.set_rng_state(sections["loop"]["random"])
            self.network.load_state_dict(sections["network"])
            self.ema_network.load_state_dict(sections["average"])
            if sections["scaler"]:
                default_state = self.scaler.state_dict()
                self.scaler.load_state_dict(
                    {
                        key: type(value)(sections["scaler"][key])
                        for key, value in default_state.items()
                    }
                )
            restore_optimizer(self.optimizer, self._get_parameter_names(), sections)

    def _get_parameter_names(self) -> dict[Tensor, str]:
        return {weight: name for name, weight in self.network.named_parameters()}

    def _flatten_buffers(self) -> Tensor:
        """Make all float buffers views of one tensor, so that one operation checks them all."""
        buffers = [buffer for buffer in self.network.buffers() if buffer.dtype == torch.float32]
        padded = [F.pad(buffer.flatten(), (0, -buffer.numel() % _ALIGNMENT)) for buffer in buffers]
        flat_buffer = torch.cat(padded)
        for buffer, segment in zip(buffers, flat_buffer.split(list(map(len, padded))), strict=True):
            buffer.data = segment[: buffer.numel()].view_as(buffer)
        return flat_buffer
