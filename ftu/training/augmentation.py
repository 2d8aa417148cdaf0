"""Geometric and stain augmentation."""

import warnings
from collections.abc import Sequence
from typing import Any

import albumentations as A
import cv2
import numpy as np
from numpy.typing import NDArray

from ftu.config import Augment, Transform
from ftu.data import stains
from ftu.data.images.pixels import Image
from ftu.data.reference_images import HISTOGRAM_MATCHING, decode_quantiles
from ftu.errors import InputError
from ftu.registry import TRANSFORMS

_GLASS_BRIGHTNESS = 220
_GLASS_DENSITY = 0.08
_CENTRE_CANDIDATES = 4096
_DENSITY_OF_LEVEL = -np.log(np.arange(1, 257, dtype=np.float32) / 256)
_UNMIX = np.linalg.pinv(np.column_stack([stains.HAEMATOXYLIN, stains.DAB]))


def build_augmentation(settings: Augment, crop: int, plugin: str | None = None) -> A.Compose:
    """Return a pipeline from a slide and its mask to a `crop` x `crop` training sample."""
    colour = settings.colour
    extra_transforms = [
        _build_named_transform(transform, plugin) for transform in settings.transforms
    ]
    return A.Compose(
        [
            RandomWarpedCrop(crop, settings.scale, settings.stretch, settings.on_ftu),
            A.HorizontalFlip(p=0.5),
            Restain(p=settings.restain),
            RandomDensity(settings.density),
            A.ColorJitter(colour, colour, min(1.5 * colour, 1), colour / 4, p=0.8 if colour else 0),
            A.GaussianBlur(sigma_limit=(0.4, 1.2), p=settings.blur),
            A.Sharpen(alpha=(0.1, 0.4), lightness=(1, 1), p=settings.sharpen),
            *extra_transforms,
        ],
        strict=True,
    )


class HistogramMatching(A.HistogramMatching):
    """Takes its references from the config; albumentations expects them with each sample."""

    def __init__(
        self,
        reference_quantiles: Sequence[str] = (),
        blend_ratio: tuple[float, float] = (0.5, 1.0),
        p: float = 0.5,
    ) -> None:
        if not reference_quantiles:
            raise ValueError("it needs reference_images: a directory, or a list of image files")
        super().__init__(blend_ratio=blend_ratio, p=p)
        self.references = list(map(decode_quantiles, reference_quantiles))

    @property
    def targets_as_params(self) -> list[str]:
        return []

    def get_params_dependent_on_data(
        self, params: dict[str, Any], data: dict[str, Any]
    ) -> dict[str, Any]:
        return super().get_params_dependent_on_data(params, {self.metadata_key: self.references})


for _name, _transform in vars(A).items():
    if isinstance(_transform, type) and issubclass(_transform, A.BasicTransform):
        TRANSFORMS.add_built_in(_name, _transform)
TRANSFORMS.add_built_in(HISTOGRAM_MATCHING, HistogramMatching)


def _build_named_transform(settings: Transform, plugin: str | None) -> A.BasicTransform:
    factory = TRANSFORMS.get(settings.name, plugin)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Argument")  # it only warns of an unknown one
            transform = factory(**settings.model_extra or {})
    except (TypeError, ValueError, UserWarning) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"augment.transforms: {settings.name}: {cause}") from error
    if inputs := sorted(set(getattr(transform, "targets_as_params", ())) - {"image", "mask"}):
        raise InputError(
            f"augment.transforms: {settings.name} needs {inputs[0]} with each sample, "
            "which ftu does not supply"
        )
    return transform


class RandomWarpedCrop(A.DualTransform):
    """Crop, rotate, scale and stretch in one warp, which reads only the pixels that it needs."""

    def __init__(self, side: int, scale: float, stretch: float, on_ftu: float) -> None:
        super().__init__(p=1)
        self.side, self.scale, self.stretch, self.on_ftu = side, scale, stretch, on_ftu

    def get_params_dependent_on_data(
        self, params: dict[str, Any], data: dict[str, Any]
    ) -> dict[str, Any]:
        rng = self.random_generator
        angle = rng.uniform(0, 2 * np.pi)
        rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        zoom = self.scale ** rng.uniform(-1, 1) * self.stretch ** rng.uniform(-1, 1, 2)
        linear = rotation * zoom
        # Anywhere in the middle half, or the network would learn that FTUs lie in the centre.
        view_position = self.side * rng.uniform(0.25, 0.75, 2)
        shift = self._choose_point(data["image"], data["mask"]) - linear @ view_position
        return {"view_to_slide": np.column_stack([linear, shift])}

    def _choose_point(self, image: Image, mask: NDArray[np.uint8]) -> NDArray[np.int64]:
        """Sample the (x, y) of an FTU pixel with probability `on_ftu`, else of a tissue pixel."""
        rng = self.random_generator
        y, x = (rng.integers(side, size=_CENTRE_CANDIDATES) for side in mask.shape)
        is_candidate = (mask[y, x] > 127) & (rng.random() < self.on_ftu)
        if not is_candidate.any():
            is_candidate = image[y, x, 1] < _GLASS_BRIGHTNESS
        return np.array([x, y])[:, is_candidate.argmax()]

    def apply(self, img: Image, view_to_slide: NDArray[np.float64], **params: Any) -> NDArray[Any]:
        return cv2.warpAffine(
            img,
            view_to_slide,
            (self.side, self.side),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REFLECT_101,
        )


class Restain(A.ImageOnlyTransform):
    """Deconvolves haematoxylin and DAB, and remixes them with PAS or eosin stain vectors."""

    def get_params(self) -> dict[str, Any]:
        rng = self.random_generator
        counterstain = stains.PAS if rng.random() < 0.5 else stains.EOSIN
        colours = np.column_stack([stains.HAEMATOXYLIN, counterstain]) + rng.normal(0, 0.08, (3, 2))
        # DAB marks one protein and barely predicts the counterstain, so the ranges are wide.
        amounts = rng.uniform([[0.3, 0.0], [0.0, 0.0]], [[1.4, 0.5], [0.8, 1.0]])
        uniform_amount = rng.uniform(0, 0.6)
        mixture = colours.clip(0.01) @ np.column_stack([amounts, [0, uniform_amount]])
        return {"mixture": mixture, "uptake": rng.uniform(2, 8)}

    def apply(
        self, img: Image, mixture: NDArray[np.float64], uptake: float, **params: Any
    ) -> NDArray[Any]:
        stain = np.maximum(cv2.transform(cv2.LUT(img, _DENSITY_OF_LEVEL), _UNMIX), 0)
        # The counterstain covers all tissue, however pale, so add it everywhere except on glass.
        excess = np.maximum(stain[..., 0] + stain[..., 1] - _GLASS_DENSITY, 0)
        layers = np.dstack([stain, 1 - np.exp(np.float32(-uptake) * excess)])
        return cv2.convertScaleAbs(cv2.exp(cv2.transform(layers, -mixture)), alpha=255)


class RandomDensity(A.ImageOnlyTransform):
    """Scale optical density, as a thicker section does. HPA's slides are pale."""

    def __init__(self, max_factor: float) -> None:
        super().__init__(p=1)
        self.max_factor = max_factor

    def get_params(self) -> dict[str, Any]:
        return {"factor": self.max_factor ** self.random_generator.uniform(-0.45, 1)}

    def apply(self, img: Image, factor: float, **params: Any) -> NDArray[Any]:
        levels = 255 * np.linspace(0, 1, 256) ** factor
        return cv2.LUT(img, levels.round().astype(np.uint8))
