"""Device selection and mixed precision."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

_MAX_CONCURRENT_IMAGES = 4  # each holds a network's activations
_locks: dict[torch.device, threading.Lock] = {}


def list_devices() -> list[torch.device]:
    """Return every GPU, or the CPU if there is none."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return gpus if torch.cuda.is_available() else [torch.device("cpu")]


def get_default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def lock_device(device: torch.device) -> AbstractContextManager[object]:
    """Return a lock for a GPU, so that one thread at a time has all of its memory."""
    return _locks.setdefault(device, threading.Lock()) if device.type == "cuda" else nullcontext()


@contextmanager
def divide_threads(image_count: int) -> Iterator[int]:
    """Yield the number of images to process concurrently on each device.

    On a GPU, two threads overlap I/O with inference. On the CPU, the images divide torch's threads,
    which is faster than intra-op parallelism alone.
    """
    if torch.cuda.is_available():
        yield 2
        return
    core_count = torch.get_num_threads()
    concurrency = max(
        candidate
        for candidate in range(1, min(_MAX_CONCURRENT_IMAGES, max(image_count, 1)) + 1)
        if core_count % candidate == 0
    )
    with limit_threads(core_count // concurrency):
        yield concurrency


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest floating-point type that `device` supports natively."""
    if device.type != "cuda":
        # Kaggle's torch lacks `get_capabilities`; fp32 is correct on any CPU.
        capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
        return torch.bfloat16 if capabilities.get("avx512_bf16") else torch.float32
    # Not `is_bf16_supported()`: on a T4 it counts slow emulation as support.
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


def enable_mixed_precision(
    device: torch.device, dtype: torch.dtype | None = None
) -> torch.autocast:
    dtype = dtype or get_compute_dtype(device)
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
