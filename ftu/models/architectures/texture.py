"""A simple baseline: Gabor and Laws texture energies, classified by their nearest neighbours."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations_with_replacement
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftu.config import PREDICTION_SECTIONS, Config
from ftu.data.images.pixels import Image
from ftu.data.resampling import resize_array, resize_mask
from ftu.errors import InputError, format_truncated_list
from ftu.models.network import ModelSpec, NonParametricModel
from ftu.registry import MODELS

_LAWS = ((1, 4, 6, 4, 1), (-1, -2, 0, 2, 1), (-1, 0, 2, 0, -1), (1, -4, 6, -4, 1))
_FREQUENCIES, _ORIENTATIONS = (0.05, 0.1, 0.2, 0.4), 4
_CELL_SIZE = 4  # pixels; energies are smooth, so one value per cell is enough
_SMOOTHING_SIGMAS = (1, 3)  # in cells
_HARD_NEGATIVE_WIDTH = 11  # in cells
_EXAMPLE_COUNT, _NEIGHBOUR_COUNT = (
    2000,
    31,
)  # examples of each kind: FTU, hard negative, other negative
_APPLICABLE_SETTINGS = (
    *("folds.", *PREDICTION_SECTIONS, "model.architecture", "model.pixel_size", "model.organ_zoom"),
    *("train.seed", "train.organs", "train.exclude", "train.cpu_processes"),
)
_FEATURE_COUNT = len(_SMOOTHING_SIGMAS) * (
    2 * len(_FREQUENCIES) + len(_LAWS) * (len(_LAWS) + 1) // 2
)


@MODELS.register("texture")
class Texture(NonParametricModel):
    """A k-nearest-neighbour classifier. Its buffer holds each organ's examples, positives first."""

    examples: Tensor

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec.classes)
        self.register_buffer(
            "examples", torch.zeros(spec.outputs, 3 * _EXAMPLE_COUNT, _FEATURE_COUNT)
        )

    def validate_config(self, config: Config) -> None:
        changed = [line.split()[0] for line in config.list_changes(Config())]
        if ignored := [
            key
            for key in changed
            if not key.startswith(_APPLICABLE_SETTINGS) or key == "predict.precision"
        ]:
            raise InputError(
                f"{format_truncated_list(ignored)} would have no effect on the texture model; "
                "start from the preset texture"
            )

    def fit_organ(
        self, organ: str, slides: Sequence[tuple[NDArray[np.uint8], ...]], seed: int
    ) -> None:
        rng, samples_by_group = np.random.default_rng(seed), [list[Any]() for _ in range(3)]
        for image, mask in slides:
            features = compute_texture_energies(image)
            inside = resize_mask(mask > 127, features.shape[:2])
            near = (
                cv2.dilate(
                    inside.astype(np.uint8),
                    np.ones((_HARD_NEGATIVE_WIDTH, _HARD_NEGATIVE_WIDTH), np.uint8),
                )
                > 0
            )
            for samples, selection in zip(
                samples_by_group, (inside, near & ~inside, ~near), strict=True
            ):
                if selection.any():
                    samples += list(
                        rng.choice(features[selection], _EXAMPLE_COUNT // len(slides) + 1)
                    )
        positives, hard_negatives, easy_negatives = samples_by_group
        if positives and (hard_negatives or easy_negatives):
            sampled = [
                rng.choice(group, _EXAMPLE_COUNT)
                for group in (
                    positives,
                    hard_negatives or easy_negatives,
                    easy_negatives or hard_negatives,
                )
            ]
            self.examples[self.classes.index(organ)] = torch.tensor(np.concatenate(sampled))

    def encode(self, images: Tensor) -> Tensor:
        return images

    def decode(self, encoded: Tensor, organs: Tensor, size: Sequence[int]) -> list[Tensor]:
        maps = map(self._classify_pixels, encoded.cpu().numpy(), organs.tolist())
        return [torch.tensor(np.stack(list(maps)), device=encoded.device).logit(1e-4)]

    def _classify_pixels(self, image: Image, organ: int) -> NDArray[np.float32]:
        from sklearn.neighbors import KNeighborsClassifier  # slow to import

        examples, features = self.examples[organ].cpu().numpy(), compute_texture_energies(image)
        feature_std = examples.std(axis=0) + 1e-6
        classifier = KNeighborsClassifier(_NEIGHBOUR_COUNT, algorithm="brute")
        classifier.fit(examples / feature_std, np.arange(len(examples)) < _EXAMPLE_COUNT)
        cell_probabilities = classifier.predict_proba(
            features.reshape(-1, _FEATURE_COUNT) / feature_std
        )[:, 1]
        smoothed = cv2.GaussianBlur(
            cell_probabilities.reshape(features.shape[:2]).astype(np.float32), (0, 0), 1
        )
        return resize_array(smoothed, image.shape[:2])


def compute_texture_energies(image: Image) -> NDArray[np.float32]:
    """Return log texture energies (height / 4, width / 4, features), pooled over orientation."""
    darkness = 255 - image.mean(axis=2, dtype=np.float32)

    def compute_response(kernel: NDArray[Any]) -> NDArray[Any]:
        return np.abs(cv2.filter2D(darkness, -1, kernel.astype(np.float32)))

    layers = []
    for first, second in combinations_with_replacement(_LAWS, 2):
        layers.append(
            compute_response(np.outer(first, second)) + compute_response(np.outer(second, first))
        )
    for bank in _build_gabor_banks():
        strengths = [
            np.hypot(compute_response(kernel.real), compute_response(kernel.imag))
            for kernel in bank
        ]
        layers += [np.mean(strengths, axis=0), np.std(strengths, axis=0)]
    height, width = (max(side // _CELL_SIZE, 1) for side in darkness.shape)
    coarse = [resize_array(layer, (height, width)) for layer in layers]
    return np.log1p(
        np.dstack(
            [
                cv2.GaussianBlur(layer, (0, 0), sigma)
                for layer in coarse
                for sigma in _SMOOTHING_SIGMAS
            ]
        )
    )


@cache
def _build_gabor_banks() -> list[list[NDArray[Any]]]:
    from skimage.filters import gabor_kernel  # slow to import

    angles = np.arange(_ORIENTATIONS) * np.pi / _ORIENTATIONS
    return [[gabor_kernel(frequency, angle) for angle in angles] for frequency in _FREQUENCIES]
