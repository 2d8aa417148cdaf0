"""Timing a run's phases on a few slides, and extrapolating to the whole command."""

import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from ftu.config import Config
from ftu.data.slides import Slide
from ftu.inference.members import EnsembleMember
from ftu.inference.orientations import list_orientations
from ftu.inference.preprocessing import compute_input_shape
from ftu.models import devices
from ftu.models.costs import NetworkCost
from ftu.models.network import SegmentationModel
from ftu.runs.estimates import Measurement
from ftu.training.features import cache_features
from ftu.training.fold import FoldTrainer
from ftu.training.loop import measure_step_seconds
from ftu.training.monitor import count_validations, predict_cached
from ftu.training.plans import TrainingPlan
from ftu.training.scheduling import count_rounds
from ftu.training.workers import plan_workers

_SLIDE_COUNT = 4
_TIMED_VIEW_COUNT = 4
_MAX_CPU_STEP_FLOP = 1e12  # a larger batch might not fit in memory, so it is timed in part
_PROCESS_START_SECONDS = 6
_SCORING_COST = 4  # of scoring a slide and reporting on it, relative to resampling it


def measure_training(
    plan: TrainingPlan, network: SegmentationModel, cost: NetworkCost
) -> Measurement:
    """Time `network` as one of the plan's workers would run it. Mutates `network`."""
    config, folds, device = plan.config, plan.missing_folds, network.device
    worker_count = len(plan_workers(len(plan.folds), config.train.cpu_processes))
    core_count, is_gpu = torch.get_num_threads(), device.type == "cuda"
    with tempfile.TemporaryDirectory() as directory:
        run = replace(plan.run, directory=Path(directory))
        cache, slides = plan.cache, plan.train_slides
        selection = plan.fold_slides[folds[0]]
        candidates = selection.official or selection.held_out or slides
        sample = candidates[:: max(len(candidates) // _SLIDE_COUNT, 1)][:_SLIDE_COUNT]
        slide_ratio = sum(math.prod(slide.shape) for slide in slides) / sum(
            math.prod(slide.shape) for slide in sample
        )
        resampling_seconds = _time_call(lambda: cache.add_scored_slides(run, sample))
        shared_seconds = (1 + _SCORING_COST) * slide_ratio * resampling_seconds
        entries = list(map(cache.get_entry, sample))
        timed_config = _reduce_batch(config, cost, is_gpu=is_gpu)
        batch_ratio = config.train.batch_size / timed_config.train.batch_size
        if view_count := config.train.cached_views:
            timed_config = timed_config.apply_overrides({"train.cached_views": _TIMED_VIEW_COUNT})
            run = replace(run, config=timed_config)
            encoding_seconds = _time_call(lambda: cache_features(network, entries, run))
            view_ratio = view_count / _TIMED_VIEW_COUNT
            shared_seconds += encoding_seconds * len(slides) / len(sample) * view_ratio
        trainer = FoldTrainer(run, 0, timed_config, entries, [])
        with devices.limit_threads(core_count if is_gpu else max(core_count // worker_count, 1)):
            state = trainer.create_state(network)
            read_peak_bytes = _track_peak_memory(network, batch_ratio)
            member = EnsembleMember(config, [state.ema_network]).disable_tta()
            other_worker_count = 0 if is_gpu else min(worker_count, core_count) - 1
            with _simulate_workers(state.ema_network, config.train.crop, other_worker_count):
                step_seconds = batch_ratio * measure_step_seconds(state, trainer.create_dataset())
                peak_bytes = read_peak_bytes()
                pass_seconds = _time_call(lambda: list(predict_cached(member, entries)))
        view_area = sum(
            entry.load_image(view).size for entry in entries for view in run.views
        ) / sum(entry.load_image().size for entry in entries)
    pixels = _count_pixels(selection.held_out, config)
    scoring_passes = view_area * len(list_orientations(config.predict))
    pass_count = count_validations(config.train, pixels) + scoring_passes * sum(
        zoom**2 for zoom in config.predict.scales
    )
    fold_seconds = (
        config.train.steps * step_seconds
        + pass_count * pass_seconds * pixels / _count_pixels(sample, config)
        + (_PROCESS_START_SECONDS if worker_count > 1 else 0)
    )
    rounds = count_rounds(len(folds), worker_count)
    if not is_gpu:
        rounds = max(rounds, len(folds) / core_count)
    return Measurement(
        device=torch.cuda.get_device_name(device) if is_gpu else f"{core_count} CPU threads",
        step_seconds=step_seconds,
        peak_memory_gb=peak_bytes * (1 if is_gpu else worker_count) / 1e9,
        total_seconds=_PROCESS_START_SECONDS + shared_seconds + rounds * fold_seconds,
    )


@contextmanager
def _simulate_workers(network: SegmentationModel, crop: int, count: int) -> Iterator[None]:
    """Run `network` in `count` threads, since busy cores share caches and execution units."""
    images, organs = torch.zeros(2, crop, crop, 3, dtype=torch.uint8), torch.zeros(2).long()
    is_finished = threading.Event()

    @torch.no_grad()
    def run_forward_passes() -> None:
        while not is_finished.is_set():
            network(images, organs)

    with ThreadPoolExecutor(max(count, 1)) as executor:
        try:
            for _ in range(count):
                executor.submit(run_forward_passes)
            yield
        finally:
            is_finished.set()


def _reduce_batch(config: Config, cost: NetworkCost, *, is_gpu: bool) -> Config:
    crop_flop = cost.shared_flop + cost.forward_flop + cost.backward_flop
    if is_gpu or crop_flop * config.train.batch_size <= _MAX_CPU_STEP_FLOP:
        return config
    batch_size = min(config.train.batch_size, 2)
    return config.apply_overrides({"train.batch_size": batch_size, "train.accumulate": 1})


def _track_peak_memory(network: SegmentationModel, batch_ratio: float) -> Callable[[], float]:
    """Return a function that gives the peak since this call, in bytes, for the full batch."""
    if network.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_reserved
    process = psutil.Process()
    sizes = [process.memory_info().rss]
    # A step's memory peaks at the end of its forward pass.
    network.register_forward_hook(lambda *_: sizes.append(process.memory_info().rss))
    return lambda: sizes[0] + batch_ratio * (max(sizes) - sizes[0])


def _count_pixels(slides: Sequence[Slide], config: Config) -> int:
    shapes = (
        compute_input_shape(slide.shape, slide.pixel_size, slide.organ, config.model)
        for slide in slides
    )
    return sum(map(math.prod, shapes))


def _time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
