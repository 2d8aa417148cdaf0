"""The deterministic dataset of augmented crops, and its loader."""

import math
import os
import sys
from collections.abc import Mapping, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ftu.competition import DEFAULT_COMPETITION
from ftu.config import Config
from ftu.data.images.pixels import fill_unscanned_background
from ftu.errors import InputError
from ftu.runs.metadata import RunMetadata
from ftu.training import distributed
from ftu.training.augmentation import build_augmentation
from ftu.training.cache import CachedSlide

Sample = tuple[Tensor, Tensor, int]
"""A uint8 image (side, side, 3), its mask of 0 to 255, and its organ's index."""

_CUTMIX_SEED = 1 << 39


class CropDataset(Dataset[Sample]):
    """Sample `index` depends only on the seed and `index`, not on workers or resumption."""

    def __init__(
        self,
        slides: Sequence[CachedSlide],
        config: Config,
        metadata: RunMetadata,
        seed: int,
        shares: Mapping[str, int] | None = None,
    ) -> None:
        self.slides = sorted(slides, key=lambda slide: (slide.id, slide.mask_file.name))
        self.config, self.classes, self.seed = config, metadata.classes, seed
        target_overrides = {"restain": 0, "density": math.sqrt(config.augment.density)}
        self._augmentations = [
            build_augmentation(settings, config.train.crop, metadata.plugin)
            for settings in (config.augment, config.augment.model_copy(update=target_overrides))
        ]
        organs = [organ for organ in self.classes if any(slide.organ == organ for slide in slides)]
        self._by_organ = {
            organ: [slide for slide in self.slides if slide.organ == organ] for organ in organs
        }
        configured_shares = shares or dict(
            zip(DEFAULT_COMPETITION.classes, config.augment.organ_shares, strict=True)
        )
        self._shares = {
            organ: configured_shares.get(organ, max(configured_shares.values())) for organ in organs
        }
        schedule_entries = [
            (organ, offset) for organ, share in self._shares.items() for offset in range(share)
        ]
        # Spread evenly, so that every batch has about the same mix of organs.
        self._schedule = sorted(
            schedule_entries, key=lambda entry: (entry[1] + 0.5) / self._shares[entry[0]]
        )

    def get_slide(self, index: int) -> CachedSlide:
        """Return the slide of sample `index`. Organs alternate; slides reshuffle each epoch."""
        cycle, schedule_index = divmod(index, len(self._schedule))
        organ, entry = self._schedule[schedule_index]
        slides = self._by_organ[organ]
        epoch, position = divmod(cycle * self._shares[organ] + entry, len(slides))
        rng = np.random.default_rng([self.seed, self.classes.index(organ), epoch])
        # Systematic sampling: with equal weights, each slide comes exactly once an epoch.
        return _select_by_weight(
            slides, (rng.permutation(len(slides))[position] + rng.random()) / len(slides)
        )

    def __getitem__(self, index: int) -> Sample:
        slide = self.get_slide(index)
        image, mask = self._sample_crop(slide, index)
        rng, side = np.random.default_rng([self.seed, _CUTMIX_SEED | index]), len(mask)
        if rng.random() < self.config.augment.cutmix:
            pasted_slide = _select_by_weight(self._by_organ[slide.organ], rng.random())
            sizes = rng.integers(side // 4, 3 * side // 4, 2)
            (top, left), (bottom, right) = (corner := rng.integers(side - sizes)), corner + sizes
            for destination, source in zip(
                (image, mask), self._sample_crop(pasted_slide, _CUTMIX_SEED | index), strict=True
            ):
                destination[top:bottom, left:right] = source[top:bottom, left:right]
        return image, mask, self.classes.index(slide.organ)

    def _sample_crop(self, slide: CachedSlide, index: int) -> tuple[Tensor, Tensor]:
        augment, side = self._augmentations[slide.is_target], self.config.train.crop
        augment.set_random_seed(self.seed << 40 | index)
        view = augment(
            image=fill_unscanned_background(slide.load_image(), resampled=True)[0],
            mask=slide.load_mask(),
        )
        if view["image"].shape != (side, side, 3) or view["image"].dtype != np.uint8:
            raise InputError("augment.transforms must keep each crop's size and its uint8 pixels")
        return torch.tensor(view["image"].copy()), torch.tensor(view["mask"].copy())


def load_batches(
    crops: CropDataset, steps: range, batch_size: int, device: torch.device
) -> DataLoader[Sample]:
    """Return a loader of this rank's part of the batch for each of `steps`."""
    # On the CPU, workers would only take the network's cores.
    on_gpu, local_process_count = device.type == "cuda", int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    local_batch_size = batch_size // distributed.get_world_size()
    rank_offset = distributed.get_rank() * local_batch_size
    worker_count = min(math.ceil(cv2.getNumberOfCPUs() / local_process_count), 12) if on_gpu else 0
    return DataLoader(
        crops,
        local_batch_size,
        sampler=[
            step * batch_size + rank_offset + offset
            for step in steps
            for offset in range(local_batch_size)
        ],
        num_workers=worker_count,
        # Python's default would run the user's script again in each worker, without its plugin.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
        worker_init_fn=_use_one_thread,
        pin_memory=on_gpu,
        generator=torch.Generator(),  # does not advance the global RNG
    )


def _select_by_weight(slides: Sequence[CachedSlide], quantile: float) -> CachedSlide:
    cumulative_weights = np.cumsum([slide.weight for slide in slides])
    return slides[int(cumulative_weights.searchsorted(quantile * cumulative_weights[-1]))]


def _use_one_thread(_worker: int) -> None:
    cv2.setNumThreads(0)
