"""Feeding and training networks."""

import io
import re
import time
from contextlib import contextmanager, redirect_stdout

import cv2
import pandas as pd
import torch

from ftu.config import load_config
from ftu.data.directory import read_slides
from ftu.models.building import build_network
from ftu.models.devices import get_default_device
from ftu.runs.metadata import RunMetadata
from ftu.training.cache import SlideCache
from ftu.training.dataset import CropDataset, load_batches
from ftu.training.loop import run_training_step, train_network
from ftu.training.monitor import Monitor
from ftu.training.state import TrainingState
from tests.benchmarks.bench import LIKE_BASELINE, REFERENCE_RECIPE, print_ratios, time_per_item


def get_data_directories(bench):
    return {"mini": bench.mini, "3000 px": bench.full_size}


def build_ftu_dataset(bench, data, config):
    cache = SlideCache(bench.work / "cache", config.model)
    slides = read_slides(data, "train")
    for slide in slides:
        cache.add_slide(slide)
    return CropDataset(list(map(cache.get_entry, slides)), config, RunMetadata(), 0)


def build_training_state(config):
    return TrainingState(build_network(config, RunMetadata(), pretrained=True), config)


def build_baseline_dataset(bench, data, side):
    return bench.baseline.Slides(pd.read_csv(data / "train.csv"), data / "train_images", side)


@contextmanager
def use_one_thread():
    counts = torch.get_num_threads(), cv2.getNumThreads()
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    yield
    torch.set_num_threads(counts[0])
    cv2.setNumThreads(counts[1])


def measure_loader(bench):
    """One 768 px sample from the loader, on one core"""
    config = load_config(REFERENCE_RECIPE, ["model.pixel_size=1.5625", "train.crop=768"])
    for size, data in get_data_directories(bench).items():
        ftu_result, peer_result = (
            build_ftu_dataset(bench, data, config),
            build_baseline_dataset(bench, data, 768),
        )
        with use_one_thread():
            print_ratios(
                size,
                time_per_item(ftu_result.__getitem__, range(200)),
                baseline=time_per_item(peer_result.__getitem__, range(len(peer_result))),
            )


def measure_training(bench):
    """Training on one sample: a ResNet34 U-Net at 256 px"""
    device = get_default_device()
    steps = 400 if device.type == "cuda" else 20
    config = load_config(REFERENCE_RECIPE, [*LIKE_BASELINE, f"train.steps={steps + 1}"])
    for size, data in get_data_directories(bench).items():
        for seconds in (1, 20):  # the first is a warm-up
            with redirect_stdout(printed := io.StringIO()):
                bench.baseline.train(build_baseline_dataset(bench, data, 256), seconds)
        peer_result = 1 / float(re.search(r"[\d.]+", printed.getvalue())[0])

        crops, checkpoint = (
            build_ftu_dataset(bench, data, config),
            bench.clear_directory("fold") / "checkpoint",
        )
        train_network(
            state := build_training_state(config), crops, checkpoint, "warm-up", end_step=1
        )  # cuDNN's search
        start_time = time.perf_counter()
        train_network(state, crops, checkpoint, "benchmark")
        ftu_result = (time.perf_counter() - start_time) / (steps * config.train.batch_size)
        batch = [
            tensor.to(device) for tensor in next(iter(load_batches(crops, range(1), 8, device)))
        ]
        bound = (
            time_per_item(
                lambda arguments: run_training_step(*arguments).item(), [(state, batch)] * 3
            )
            / 8
        )
        print_ratios(size, ftu_result, baseline=peer_result, network_alone=bound)


def measure_logging(bench):
    """The share of a `cpu` fold's training that its logs and validation take"""
    config = load_config("cpu")
    crops, directory = build_ftu_dataset(bench, bench.mini, config), bench.clear_directory("fold")
    state, stepping = build_training_state(config), 0
    batch = next(iter(load_batches(crops, range(1), config.train.batch_size, torch.device("cpu"))))
    batch = [tensor.to(get_default_device()) for tensor in batch]
    monitor = Monitor(directory, config, crops.classes, crops.slides[::5])
    start_time = time.perf_counter()
    with monitor.open_log(0):
        while state.step < config.train.steps:
            with monitor.observe_step(state):
                step_start = time.perf_counter()
                loss = run_training_step(state, batch).item()
                stepping += time.perf_counter() - step_start
            monitor.log_steps(range(state.step - 1, state.step), [loss], [0])
    print(f"  {1 - stepping / (time.perf_counter() - start_time):.1%}")
