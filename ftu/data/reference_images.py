"""Reducing reference images to their colour quantiles, which a config can store."""

import math
from pathlib import Path

import numpy as np

from ftu.config import Config
from ftu.data.images.discovery import list_images
from ftu.data.images.files import read_image
from ftu.data.images.pixels import Image
from ftu.data.resampling import resize_array
from ftu.errors import InputError

HISTOGRAM_MATCHING = "histogrammatching"
_MAX_IMAGE_COUNT = 64
_QUANTILE_COUNT = 32


def resolve_reference_images(config: Config) -> Config:
    """Replace `reference_images` by `reference_quantiles`, so that the run needs no local file."""
    transforms = [transform.model_dump() for transform in config.augment.transforms]
    for transform in transforms:
        if transform["name"].lower() == HISTOGRAM_MATCHING and "reference_images" in transform:
            files = _list_files(transform.pop("reference_images"))
            transform["reference_quantiles"] = list(map(_encode_quantiles, files))
    return config.apply_overrides({"augment.transforms": transforms})


def decode_quantiles(text: str) -> Image:
    """Return an image of shape (256, 1, 3) with the histogram that `text` encodes."""
    quantiles = np.frombuffer(bytes.fromhex(text), np.uint8).reshape(-1, 1, 3)
    return resize_array(quantiles, (256, 1))


def _list_files(value: object) -> list[Path]:
    files = []
    for path in (Path(str(item)) for item in (value if isinstance(value, list) else [value])):
        if not path.exists():
            raise InputError(f"augment.transforms: reference_images: {path} does not exist")
        files += list_images(path) if path.is_dir() else [path]
    if not files:
        raise InputError(f"augment.transforms: reference_images: {value} holds no image")
    return files[:: math.ceil(len(files) / _MAX_IMAGE_COUNT)]


def _encode_quantiles(path: Path) -> str:
    positions = (np.arange(_QUANTILE_COUNT) + 0.5) / _QUANTILE_COUNT
    image = read_image(path)
    step = math.ceil(max(image.shape) / 512)
    quantiles = np.quantile(image[::step, ::step].reshape(-1, 3), positions, axis=0)
    return quantiles.round().astype(np.uint8).tobytes().hex()
