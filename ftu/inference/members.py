"""The networks of one run, as a member of an ensemble."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import batched, groupby
from operator import attrgetter, iadd

import numpy as np
import torch
from torch import nn

from ftu.config import Config
from ftu.data.images.pixels import Image, fill_unscanned_background
from ftu.data.resampling import compute_resampled_shape, resize_array
from ftu.errors import InputError
from ftu.inference.orientations import Orientation, list_orientations
from ftu.inference.preprocessing import compute_input_shape, resize_input
from ftu.inference.tiling import ProbabilityMap, is_glass, predict_tiled
from ftu.models import devices
from ftu.models.building import load_network
from ftu.models.network import SegmentationModel
from ftu.runs.run import Run

log = logging.getLogger(__name__)

_MIN_TILE_SIZE = 64


@dataclass(frozen=True, repr=False)
class EnsembleMember:
    """One run's networks and settings within an ensemble."""

    config: Config
    networks: Sequence[SegmentationModel]
    trained_organs: Sequence[Sequence[str]] = ()
    """For each network, the organs that it learned."""
    weights: Mapping[str, float] | None = None
    """In a blend, its weight for each organ that it votes on."""

    @classmethod
    def load(cls, run: Run, device: torch.device, fold: int | None = None) -> "EnsembleMember":
        """Load every finished fold of `run`, or only `fold`."""
        folds = run.finished_folds if fold is None else [fold]
        first_network = load_network(run, folds[0])
        networks = [
            first_network,
            *(
                load_network(run, other_fold, first_network.shared_encoder)
                for other_fold in folds[1:]
            ),
        ]
        # A fold's own slides are scored even if it never saw their organ.
        trained_organs = [
            run.metadata.fold_organs[other_fold] if fold is None else run.organs
            for other_fold in folds
        ]
        # A plugin's model may disable autocast for some layers.
        member = cls.prepare(run.config, networks, device, cast=not run.metadata.plugin_model)
        return replace(member, trained_organs=trained_organs)

    @classmethod
    def prepare(
        cls,
        config: Config,
        networks: Sequence[SegmentationModel],
        device: torch.device,
        *,
        cast: bool = True,
    ) -> "EnsembleMember":
        """Move `networks` to `device` for inference, casting their weights if `cast` is true."""
        member = cls(config, [network.move_to_device(device) for network in networks])
        if cast and member.dtype == torch.bfloat16:
            for network in networks:
                _cast_weights(network)
        return member

    def get_weight(self, organ: str) -> float:
        if not any(organ in organs for organs in self.trained_organs):
            return 0
        return 1 if self.weights is None else self.weights.get(organ, 0)

    @property
    def organs(self) -> set[str]:
        return {
            organ for organs in self.trained_organs for organ in organs if self.get_weight(organ)
        }

    @property
    def device(self) -> torch.device:
        return self.networks[0].device

    @property
    def dtype(self) -> torch.dtype:
        is_forced_fp32 = self.config.predict.precision == "fp32"
        return torch.float32 if is_forced_fp32 else devices.get_compute_dtype(self.device)

    @property
    def orientations(self) -> list[Orientation]:
        return list_orientations(self.config.predict)

    def disable_tta(self) -> "EnsembleMember":
        overrides = {
            "predict.flips": False,
            "predict.rotations": False,
            "predict.scales": self.config.predict.scales[:1],
        }
        return replace(self, config=self.config.apply_overrides(overrides))

    def predict_probabilities(self, image: Image, organ: str, pixel_size: float) -> ProbabilityMap:
        """Return the mean over folds, orientations and scales, at the organ's pixel size."""
        model_pixel_size, scales = (
            self.config.model.get_pixel_size(organ),
            self.config.predict.scales,
        )
        shape = compute_input_shape(image.shape[:2], pixel_size, organ, self.config.model)
        image = resize_input(image, shape, self.config.model)
        image, unscanned = fill_unscanned_background(image, resampled=True)
        views = (
            resize_array(
                image, compute_resampled_shape(shape, model_pixel_size, model_pixel_size / zoom)
            )
            for zoom in scales
        )
        total = reduce(
            iadd, (resize_array(self._predict_view(view, organ), shape) for view in views)
        )
        total /= len(scales)
        if not np.isfinite(total).all():
            raise InputError(
                "the network's output is NaN; its weights are corrupt, or training diverged"
            )
        if unscanned is not None:
            total[unscanned] = 0
        return total

    def _predict_view(self, image: Image, organ: str) -> ProbabilityMap:
        config, network = self.config, self.networks[0]
        (height, width), pad, multiple = image.shape[:2], config.predict.pad, network.side_multiple
        if pad:
            image = np.pad(image, ((pad, pad), (pad, pad), (0, 0)), "reflect")
        is_background = partial(is_glass, pixel_size=config.model.get_pixel_size(organ))
        max_tile_size = max(config.predict.tile, config.model.input_size or 0)
        while True:
            tile = network.fixed_side or max(max_tile_size // multiple, 1) * multiple
            predict = partial(self._predict_tile, organ=organ, max_pixels=max_tile_size**2)
            tiling = tile, config.predict.overlap, config.train.crop, multiple
            try:
                with devices.lock_device(self.device):
                    padded = predict_tiled(predict, image, *tiling, is_background)
                return padded[pad : pad + height, pad : pad + width]
            except torch.OutOfMemoryError:
                if max_tile_size <= _MIN_TILE_SIZE:
                    raise InputError("the GPU is out of memory, even for small tiles") from None
            max_tile_size //= 2
            log.warning("out of GPU memory; trying tiles of %d px", max_tile_size)

    def _predict_tile(self, tile: Image, organ: str, max_pixels: int) -> ProbabilityMap:
        probabilities = self._average_views(tile, organ, max_pixels, self.dtype)
        if self.dtype == torch.float16 and not np.isfinite(probabilities).all():
            log.warning("the network overflowed in fp16; predicting this tile again in fp32")
            return self._average_views(tile, organ, max_pixels // 2, torch.float32)
        return probabilities

    @torch.inference_mode()
    def _average_views(
        self, tile: Image, organ: str, max_pixels: int, dtype: torch.dtype
    ) -> ProbabilityMap:
        pairs = zip(self.networks, self.trained_organs, strict=False)
        networks = [network for network, organs in pairs if organ in organs] or self.networks
        device, orientations = self.device, self.orientations
        pixels = torch.tensor(tile, device=device)
        total = torch.zeros(tile.shape[:2], device=device)
        batch_size = max(max_pixels // total.numel(), 1)
        for _, same_shape in groupby(orientations, attrgetter("is_transposed")):
            for batch in batched(same_shape, batch_size):
                images = torch.stack([orientation.apply(pixels) for orientation in batch])
                organs = torch.full((len(batch),), networks[0].classes.index(organ), device=device)
                with devices.enable_mixed_precision(device, dtype):
                    encoded, size = networks[0].encode(images), images.shape[1:3]
                    outputs = [network.decode(encoded, organs, size)[0] for network in networks]
                for logits in outputs:
                    # Zero times an infinite logit is NaN, so the sigmoid cannot hide an overflow.
                    for view, orientation in zip(logits.sigmoid() + 0 * logits, batch, strict=True):
                        total += orientation.invert(view)
        return (total / (len(orientations) * len(networks))).cpu().numpy()


def _cast_weights(network: SegmentationModel) -> None:
    """Cast to bfloat16 once; autocast would repeat the cast for every tile."""
    for part in network.parts:
        for module in part.modules():
            if type(module) in (nn.Conv2d, nn.Linear):
                module.bfloat16()
