"""TensorBoard logs and validation scores, while a fold trains."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ftu import metrics
from ftu.competition import View
from ftu.config import Config, Train
from ftu.data.overlays import draw_errors
from ftu.data.resampling import create_thumbnail
from ftu.inference.members import EnsembleMember
from ftu.training.cache import CachedSlide
from ftu.training.state import TrainingState

_VALIDATION_SHARE = 0.02  # of the time that training takes
_MIN_VALIDATIONS, _MAX_VALIDATIONS = 3, 20
_MIN_VALIDATION_INTERVAL = 50
_UPDATE_RATIO_INTERVAL = 100
_RELATIVE_INFERENCE_COST = 0.5  # per pixel, relative to a training step


class Monitor:
    """Logs losses and validation scores. Nothing that it measures selects weights or thresholds."""

    def __init__(
        self,
        directory: Path,
        config: Config,
        classes: Sequence[str],
        held_out: Sequence[CachedSlide],
    ) -> None:
        self._directory, self._config, self._held_out = directory, config, held_out
        self._classes = classes
        steps, count = config.train.steps, count_validations(config.train, count_pixels(held_out))
        self._validation_steps = {steps * index // (count + 1) for index in range(1, count + 1)}

    @contextmanager
    def open_log(self, step: int) -> Iterator[None]:
        """Open the TensorBoard log, purging any events after `step` from an interrupted run."""
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        with SummaryWriter(str(self._directory), purge_step=step + 1) as self._writer:
            self._last_log_time = time.perf_counter()
            yield

    def log_steps(self, steps: range, losses: Sequence[float], rates: Sequence[float]) -> None:
        for step, loss, rate in zip(steps, losses, rates, strict=True):
            self._writer.add_scalar("train/loss", loss, step + 1)
            self._writer.add_scalar("train/learning_rate", rate, step + 1)
        previous_time, self._last_log_time = self._last_log_time, time.perf_counter()
        samples_per_second = (
            len(steps) * self._config.train.batch_size / (self._last_log_time - previous_time)
        )
        self._writer.add_scalar("train/samples_per_second", samples_per_second, steps.stop)

    @contextmanager
    def observe_step(self, state: TrainingState) -> Iterator[None]:
        layers = {}
        if state.step % _UPDATE_RATIO_INTERVAL == 0:
            layers = {
                name: weight
                for name, weight in state.network.named_parameters()
                if weight.ndim > 1 and weight.requires_grad
            }
        previous_weights = [weight.detach().clone() for weight in layers.values()]
        yield
        with torch.no_grad():
            for (name, weight), previous_weight in zip(
                layers.items(), previous_weights, strict=True
            ):
                ratio = (weight - previous_weight).norm() / previous_weight.norm()
                self._writer.add_scalar(f"update_to_weight/{name}", ratio, state.step)
        if state.step in self._validation_steps:
            maps = predict_cached(
                EnsembleMember(self._config, [state.ema_network]).disable_tta(), self._held_out
            )
            state.validations[state.step] = self.validate(maps, state.step)

    def validate(self, maps: Iterator[NDArray[Any]], step: int) -> list[float]:
        """Log and return each organ's Dice at `predict.threshold`; NaN for one without slides."""
        scores = defaultdict(list)
        for slide, probabilities in zip(self._held_out, maps, strict=True):
            truth, prediction = (
                slide.load_mask() > 127,
                probabilities > self._config.predict.threshold,
            )
            if slide.organ not in scores:
                overlay = draw_errors(create_thumbnail(slide.load_image()), truth, prediction)
                self._writer.add_image(f"overlay/{slide.organ}", overlay, step, dataformats="HWC")
            scores[slide.organ].append(metrics.dice(truth, prediction))
        for organ, values in scores.items():
            self._writer.add_scalar(f"validation_dice/{organ}", fmean(values), step)
        return [fmean(scores.get(organ, [math.nan])) for organ in self._classes]


def count_validations(settings: Train, pixel_count: int) -> int:
    """Return the number of validations before the last step, within their time budget."""
    # On cached features, training is far quicker than the encoder that validation needs.
    if settings.cached_views or not pixel_count:
        return 0
    affordable_count = settings.steps / estimate_prediction_cost(settings, pixel_count)
    min_count = min(_MIN_VALIDATIONS, settings.steps // _MIN_VALIDATION_INTERVAL - 1)
    return max(min(int(_VALIDATION_SHARE * affordable_count), _MAX_VALIDATIONS), min_count)


def estimate_prediction_cost(settings: Train, pixel_count: int) -> float:
    """Estimate the time to predict that many pixels without TTA, in training steps."""
    return _RELATIVE_INFERENCE_COST * pixel_count / (settings.batch_size * settings.crop**2)


def count_pixels(slides: Iterable[CachedSlide]) -> int:
    return sum(slide.load_image()[..., 0].size for slide in slides)


def predict_cached(
    member: EnsembleMember, slides: Sequence[CachedSlide], view: View = "plain"
) -> Iterator[NDArray[np.float16]]:
    for slide in slides:
        image, pixel_size = slide.load_image(view), member.config.model.get_pixel_size(slide.organ)
        yield member.predict_probabilities(image, slide.organ, pixel_size).astype(np.float16)
