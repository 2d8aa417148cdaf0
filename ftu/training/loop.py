"""The training loop."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ftu.errors import DeadlineExceededError, InputError
from ftu.interrupts import defer_interrupts
from ftu.models import devices
from ftu.progress import create_progress_bar
from ftu.training import distributed
from ftu.training.dataset import CropDataset, load_batches
from ftu.training.monitor import Monitor
from ftu.training.state import TrainingState

CHECKPOINT_SECONDS = 60
_STEPS_BETWEEN_LOGS = 10  # reading the loss makes the CPU wait for the GPU
_MAX_GRADIENT_NORM = 2.0
_MIN_TIMED_STEPS, _MAX_TIMED_STEPS, _MAX_TIMED_SECONDS = 4, 40, 6


def train_network(
    state: TrainingState,
    crops: CropDataset,
    checkpoint: Path,
    label: str,
    monitor: Monitor | None = None,
    deadline: float = math.inf,
    end_step: int | None = None,
) -> None:
    """Train until `end_step`, by default `train.steps`. At `deadline`, checkpoint and raise."""
    settings, device = state.settings, state.network.device
    steps = range(state.step, settings.steps if end_step is None else end_step)
    batches = iter(load_batches(crops, steps, settings.batch_size, device))
    losses, checkpoint_time = [], time.monotonic()
    create_bar = partial(
        create_progress_bar,
        batches,
        label,
        steps.stop,
        steps.start,
        hidden=not distributed.is_main(),
        delay=0,
    )
    with defer_interrupts() as raise_if_interrupted, create_bar() as bar, _wrap_out_of_memory():
        for batch in bar:
            raise_if_interrupted()
            with monitor.observe_step(state) if monitor else nullcontext():
                losses.append(
                    run_training_step(
                        state, [tensor.to(device, non_blocking=True) for tensor in batch]
                    )
                )
            if state.step % _STEPS_BETWEEN_LOGS and state.step < steps.stop:
                continue
            bar.set_postfix(loss=f"{_record_losses(state, losses, monitor):.3f}", refresh=False)
            losses.clear()
            is_past_deadline = time.time() > deadline and state.step < settings.steps
            if distributed.is_main() and (
                is_past_deadline or time.monotonic() - checkpoint_time >= CHECKPOINT_SECONDS
            ):
                state.save(checkpoint)
                checkpoint_time = time.monotonic()
            if is_past_deadline:
                raise DeadlineExceededError


def measure_step_seconds(state: TrainingState, crops: CropDataset) -> float:
    """Measure the mean step time after the loader's prefetched batches are consumed.

    Mutates `state` by running optimizer steps.
    """
    device, settings, times = state.network.device, state.settings, []
    steps = range(min(settings.steps, _MAX_TIMED_STEPS) + 1)
    with _wrap_out_of_memory():
        for batch in load_batches(crops, steps, settings.batch_size, device):
            run_training_step(state, [tensor.to(device) for tensor in batch]).item()
            times.append(time.perf_counter())
            if len(times) > _MIN_TIMED_STEPS and times[-1] - times[0] > _MAX_TIMED_SECONDS:
                break
    return float(np.diff(times)[len(times) // 2 - 1 :].mean())


def run_training_step(state: TrainingState, batch: Sequence[Tensor]) -> Tensor:
    """Run one optimizer step on (inputs, masks, organs), and return the loss without a GPU sync."""
    settings, losses = state.settings, []
    for group in state.optimizer.param_groups:
        group["lr"] = settings.compute_learning_rate(state.step) * group["lr_scale"]
    state.optimizer.zero_grad()
    micro_batches = zip(*(tensor.chunk(settings.accumulate) for tensor in batch), strict=True)
    for micro_batch_number, (inputs, masks, organs) in enumerate(micro_batches, start=1):
        sync_context = (
            nullcontext() if micro_batch_number == settings.accumulate else state.no_sync()
        )
        with sync_context, state.restore_buffers_on_overflow(), _enable_cudnn_benchmark():
            with devices.enable_mixed_precision(inputs.device):
                outputs = state.forward(inputs, organs, masks.shape[1:])
            losses.append(state.objective(outputs, masks, organs))
            state.scaler.scale(losses[-1] / settings.accumulate).backward()
    state.scaler.unscale_(state.optimizer)
    torch.nn.utils.clip_grad_norm_(state.network.parameters(), _MAX_GRADIENT_NORM, foreach=True)
    state.scaler.step(state.optimizer)
    state.scaler.update()
    state.step += 1
    state.ema.update(state.network, state.step)
    return torch.stack(losses).detach().mean()


@contextmanager
def _wrap_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        advice = "start a new run with train.accumulate doubled, or train.gradient_checkpointing"
        raise InputError(f"the GPU is out of memory; {advice}") from None


@contextmanager
def _enable_cudnn_benchmark() -> Iterator[None]:
    """Enable cuDNN autotuning, which costs seconds per input shape and so suits only crops."""
    previous, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = previous


def _record_losses(
    state: TrainingState, recent_losses: list[Tensor], monitor: Monitor | None
) -> float:
    losses = distributed.average_over_ranks(torch.stack(recent_losses)).tolist()
    finite = list(filter(math.isfinite, losses))
    # In fp16 an overflow now and then is normal, and GradScaler skips that step.
    overflowed = state.scaler.is_enabled() and (finite or len(losses) < _STEPS_BETWEEN_LOGS)
    if len(finite) < len(losses) and not overflowed:
        cause = "every step overflows in fp16" if state.scaler.is_enabled() else "the loss is NaN"
        raise InputError(f"{cause} by step {state.step}; start a new run with a lower train.lr")
    mean_loss = sum(finite) / len(finite) if finite else (state.losses or [0])[-1]
    state.losses += [loss if math.isfinite(loss) else mean_loss for loss in losses]
    if monitor:
        steps = range(state.step - len(losses), state.step)
        monitor.log_steps(steps, losses, list(map(state.settings.compute_learning_rate, steps)))
    return mean_loss
