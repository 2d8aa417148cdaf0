"""A frozen encoder's features of augmented crops, computed once for all folds."""

import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from ftu.files import save_array
from ftu.models import devices
from ftu.models.network import SegmentationModel
from ftu.parallel import map_in_threads
from ftu.runs.run import Run
from ftu.training.cache import CachedSlide
from ftu.training.dataset import CropDataset, Sample

_BATCH_SIZE = 4
_MASK_UPSCALE = 4  # mask pixels along each side of a feature's patch


def cache_features(network: SegmentationModel, slides: Sequence[CachedSlide], run: Run) -> None:
    """Cache the features of `train.cached_views` crops of each slide, one slide in each crop."""
    device, view_count = devices.get_default_device(), run.config.train.cached_views
    network.move_to_device(device).eval()

    def encode_slide(slide: CachedSlide) -> None:
        features_file, masks_file = _get_cache_paths(run, slide)
        seed = run.config.train.seed << 16 ^ zlib.crc32(slide.id.encode()) >> 16
        crops = CropDataset([slide], run.config, run.metadata, seed)
        images, masks = map(
            torch.stack, zip(*(crops[index][:2] for index in range(view_count)), strict=True)
        )
        with (
            torch.inference_mode(),
            devices.lock_device(device),
            devices.enable_mixed_precision(device),
        ):
            parts = [
                network.encode(part.to(device)).half().cpu() for part in images.split(_BATCH_SIZE)
            ]
        size = [_MASK_UPSCALE * side for side in parts[0].shape[2:]]
        masks = F.interpolate(masks[:, None].float(), size, mode="area")[:, 0]
        save_array(masks_file, masks.round().byte().numpy())
        save_array(features_file, torch.cat(parts).permute(0, 2, 3, 1).numpy())

    missing = [slide for slide in slides if not _get_cache_paths(run, slide)[0].exists()]
    with devices.divide_threads(len(missing)) as thread_count:
        list(map_in_threads(encode_slide, missing, "features", thread_count))


class CachedFeatureDataset(CropDataset):
    """Samples whose image is replaced by its features: (height, width, channels), float16."""

    def __init__(self, slides: Sequence[CachedSlide], run: Run, seed: int) -> None:
        super().__init__(slides, run.config, run.metadata, seed)
        self._paths = {slide: _get_cache_paths(run, slide) for slide in slides}

    def __getitem__(self, index: int) -> Sample:
        slide = self.get_slide(index)
        view = np.random.default_rng([self.seed, index]).integers(self.config.train.cached_views)
        features, mask = (
            torch.tensor(np.load(path, mmap_mode="r")[view]) for path in self._paths[slide]
        )
        return features, mask, self.classes.index(slide.organ)


def _get_cache_paths(run: Run, slide: CachedSlide) -> tuple[Path, Path]:
    name = f"{slide.mask_file.stem}-{zlib.crc32(slide.id.encode()):x}"
    return (
        run.layout.cache_directory / f"{name}.features.npy",
        run.layout.cache_directory / f"{name}.masks.npy",
    )
