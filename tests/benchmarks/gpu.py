"""What only a GPU can measure. The suite takes under ten minutes on any card."""

import subprocess
import sys
import threading
import time
from statistics import fmean

import torch
import torch.nn.functional as F

import ftu
from ftu.config import load_config
from ftu.models import devices
from ftu.models.building import build_network
from ftu.runs.metadata import RunMetadata
from ftu.training.loop import measure_step_seconds
from ftu.training.state import TrainingState
from tests.benchmarks.bench import print_ratios
from tests.benchmarks.training import build_ftu_dataset

PRESETS = ("t4", "best")
FOLD_SECONDS = 300
PLAIN_STEP_COUNT = 20


def require_gpu():
    if not torch.cuda.is_available():
        sys.exit("the suite gpu needs a CUDA device")
    print(f"  {torch.cuda.get_device_name()}, {devices.get_compute_dtype(torch.device('cuda'))}")


def time_plain_step(config):
    """A textbook AMP loop with AdamW, on one batch that is already on the GPU."""
    settings, dtype = config.train, devices.get_compute_dtype(torch.device("cuda"))
    body = build_network(config, RunMetadata()).body.cuda().train()
    optimizer, scaler = (
        torch.optim.AdamW(body.parameters()),
        torch.GradScaler(enabled=dtype == torch.float16),
    )
    images = torch.randn(settings.batch_size, 3, settings.crop, settings.crop, device="cuda")
    times = []
    for _ in range(PLAIN_STEP_COUNT):
        optimizer.zero_grad()
        for part in images.chunk(settings.accumulate):
            with torch.autocast("cuda", dtype):
                logits = body(part)
                loss = F.binary_cross_entropy_with_logits(logits, torch.zeros_like(logits))
            scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        loss.item()
        times.append(time.perf_counter())
    return (times[-1] - times[4]) / (PLAIN_STEP_COUNT - 5)


def measure_gpu_steps(bench):
    """One step with its loader, beside a plain AMP loop on the same network"""
    require_gpu()
    for preset in PRESETS:
        config = load_config(preset)
        dataset = build_ftu_dataset(bench, bench.hpa, config)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            seconds = measure_step_seconds(
                TrainingState(build_network(config, RunMetadata()), config), dataset
            )
            title = f"{preset}, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
            print_ratios(title, seconds, plain_loop=time_plain_step(config))
        except (ftu.InputError, torch.OutOfMemoryError) as error:
            print(f"  {preset}: {error}")


def measure_gpu_fold(bench):
    """Fold 0 of `t4`, shortened to five minutes if necessary: Dice, and the GPU's idle share"""
    require_gpu()
    estimate = ftu.estimate_training("t4", bench.hpa)
    steps = min(estimate["steps"], int(FOLD_SECONDS / estimate["measured"]["step_seconds"]))
    is_finished, busy_shares = threading.Event(), []

    def sample_utilization():
        query = [
            "nvidia-smi",
            "--id=0",
            "--query-gpu=utilization.gpu",
            "--format=csv,noheader,nounits",
        ]
        while not is_finished.wait(0.5):
            busy_shares.append(int(subprocess.check_output(query)) / 100)

    threading.Thread(target=sample_utilization, daemon=True).start()
    run = bench.clear_directory("t4")
    seconds = bench.train(run, bench.hpa, f"train.steps={steps}", folds=[0], preset="t4").seconds
    is_finished.set()
    dice = ftu.open_run(run).summary()["dice"]
    print(f"  {steps} of {estimate['steps']} steps in {seconds:.0f} s: Dice {dice:.4f}")
    print(f"  idle for {1 - fmean(busy_shares):.0%} of the whole command")
