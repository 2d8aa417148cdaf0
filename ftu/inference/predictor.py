"""The predictor that every command and the kernel share."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from ftu import rle
from ftu.config import Overrides
from ftu.data.images.pixels import convert_to_rgb
from ftu.data.resampling import average_maps, read_at_resolution
from ftu.data.slides import Slide
from ftu.data.tables import check_pixel_size
from ftu.errors import InputError
from ftu.inference.members import EnsembleMember
from ftu.inference.options import PredictOptions
from ftu.models import devices
from ftu.names import parse_organ, parse_source
from ftu.postprocessing.pipeline import Geometry, ImageGeometry, Pipeline
from ftu.postprocessing.thresholds import GivenThresholds, select_threshold
from ftu.postprocessing.tuning import Thresholds
from ftu.runs.requirements import warn_if_unfinished
from ftu.runs.run import Run, RunLike


@dataclass(frozen=True, repr=False)
class Predictor:
    """An equally weighted ensemble of runs. Each run predicts the organs that it was trained on."""

    members: Sequence[EnsembleMember]
    thresholds: Thresholds
    pipeline: Pipeline = field(default_factory=Pipeline)

    @classmethod
    def load(
        cls,
        *runs: RunLike,
        device: str | None = None,
        set: Overrides = (),
        threshold: GivenThresholds = (),
    ) -> Self:
        """Load every finished fold of each run.

        Args:
            runs: Run directories, or runs.
            device: Such as "cpu" or "cuda:1". By default the GPU, if there is one.
            set: Other `predict.*` or `postprocess.*` settings, such as `{"predict.flips": False}`.
            threshold: From 0 to 1, in place of the tuned ones: a number, or `{"lung": 0.1}`.

        Raises:
            InputError: A run cannot be opened, needs a plugin that is not loaded, or a setting
                is invalid.
        """
        torch_device = torch.device(device) if device else devices.get_default_device()
        return cls.from_runs(
            list(map(Run.open, runs)), torch_device, PredictOptions.parse(set, threshold)
        )

    @classmethod
    def from_runs(
        cls,
        runs: Sequence[Run],
        device: torch.device,
        options: PredictOptions | None = None,
        folds: Sequence[int | None] | None = None,
    ) -> Self:
        """Load opened runs. `folds` selects one fold of each, with its cross-fitted thresholds."""
        options, folds, members = options or PredictOptions(), folds or [None] * len(runs), []
        thresholds = options.resolve_thresholds(runs, folds)
        pipeline = Pipeline(options.resolve_steps(runs))
        for run, fold in zip(runs, folds, strict=True):
            for part, weights in zip_longest(run.parts or [run], run.metadata.blend_weights):
                member = EnsembleMember.load(options.apply_settings(part), device, fold)
                members.append(replace(member, weights=weights))
            if fold is None and not device.index:  # once, however many GPUs load it
                warn_if_unfinished(run)
        return cls(members, thresholds, pipeline)

    def __repr__(self) -> str:
        network_count = sum(len(member.networks) for member in self.members)
        device = self.members[0].device
        return f"Predictor({network_count} networks on {device}, {sorted(self.organs)})"

    @property
    def organs(self) -> frozenset[str]:
        """The organs that it can predict."""
        return frozenset(organ for member in self.members for organ in member.organs)

    @property
    def pixel_size(self) -> float:
        """The finest pixel size at which any of its runs sees an organ, in microns."""
        return min(member.config.model.finest_pixel_size for member in self.members)

    def predict(
        self,
        image: NDArray[Any],
        organ: str,
        pixel_size: float,
        source: str | None = None,
        *,
        allow_empty: bool = True,
    ) -> rle.Mask:
        """Return an image's mask: booleans of shape (height, width).

        Args:
            image: RGB of shape (height, width, 3): uint8, uint16, or floats from 0 to 1.
            organ: An organ that a run was trained on.
            pixel_size: Microns per pixel, from 0.05 to 50.
            source: "HuBMAP" selects HuBMAP's thresholds. Any other value selects HPA's.
            allow_empty: Pass False for a submission, where an empty mask always scores 0. An
                empty mask is then replaced by the pixels above half the peak probability.

        Raises:
            InputError: An argument is outside its range.
        """
        probabilities = self.probabilities(image, organ, pixel_size)
        geometry = Geometry(self._validate_organ(organ), image.shape[:2], pixel_size)
        intervals = self.postprocess(
            probabilities, geometry, self.threshold(organ, source), allow_empty=allow_empty
        )
        return rle.draw(intervals, geometry.shape)

    def predict_file(
        self,
        path: str | Path,
        organ: str,
        pixel_size: float,
        source: str | None = None,
        *,
        allow_empty: bool = True,
    ) -> rle.Intervals:
        """Return an image file's mask as intervals, for `rle.format_runs` or `rle.draw`.

        Args:
            path: An image file of any size. A whole slide is read in bands.
            organ: An organ that a run was trained on.
            pixel_size: Microns per pixel, from 0.05 to 50.
            source: As for `predict`.
            allow_empty: As for `predict`.

        Raises:
            InputError: The file cannot be read, or an argument is outside its range.
        """
        threshold = self.threshold(organ, source)
        scaled = read_at_resolution(Path(path), check_pixel_size(pixel_size), self.pixel_size)
        probabilities = self.probabilities(scaled.image, organ, scaled.pixel_size)
        geometry = Geometry(self._validate_organ(organ), scaled.full_shape, pixel_size)
        return self.postprocess(probabilities, geometry, threshold, allow_empty=allow_empty)

    def probabilities(
        self, image: NDArray[Any], organ: str, pixel_size: float
    ) -> NDArray[np.float16]:
        """Return probabilities from 0 to 1 for the whole image, at the model's pixel size.

        Args:
            image: RGB of shape (height, width, 3): uint8, uint16, or floats from 0 to 1.
            organ: An organ that a run was trained on.
            pixel_size: The image's microns per pixel, from 0.05 to 50.

        Raises:
            InputError: An argument is outside its range, or a network's output is NaN.
        """
        image, organ = convert_to_rgb(image), self._validate_organ(organ)
        members = [member for member in self.members if member.get_weight(organ)]
        maps = [
            member.predict_probabilities(image, organ, check_pixel_size(pixel_size))
            for member in members
        ]
        return average_maps(maps, [member.get_weight(organ) for member in members])

    def predict_slide_probabilities(self, slide: Slide) -> NDArray[np.float16]:
        """Return `probabilities` for a slide's image file."""
        scaled = read_at_resolution(slide.path, slide.pixel_size, self.pixel_size)
        return self.probabilities(scaled.image, slide.organ, scaled.pixel_size)

    def postprocess(
        self,
        probabilities: NDArray[Any],
        slide: ImageGeometry,
        threshold: float,
        *,
        allow_empty: bool = True,
    ) -> rle.Intervals:
        """Apply the threshold and `[[postprocess.steps]]`, and return the mask as intervals.

        Args:
            probabilities: Floats from 0 to 1, of any shape (h, w).
            slide: A `Slide`, or any object with its `organ`, `shape` and `pixel_size`.
            threshold: From 0 to 1.
            allow_empty: As for `predict`.

        Raises:
            InputError: A step failed.
        """
        return self.pipeline.compute_intervals(
            probabilities, slide, threshold, allow_empty=allow_empty
        )

    def threshold(self, organ: str, source: str | None = None) -> float:
        """Return the threshold, from 0 to 1.

        Args:
            organ: An organ that a run was trained on.
            source: As for `predict`.

        Raises:
            InputError: No run was trained on `organ`, or `source` is misspelt.
        """
        return select_threshold(self.thresholds, self._validate_organ(organ), parse_source(source))

    def _validate_organ(self, organ: str) -> str:
        if (organ := parse_organ(organ)) not in self.organs:
            raise InputError(f"none of the runs was trained on {organ}")
        return organ
