"""Running jobs in parallel processes: one for each GPU, or several that share the CPU."""

import math
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
from joblib.externals import loky

from ftu.errors import DeadlineExceededError, InputError
from ftu.garbage_collection import raise_collection_threshold
from ftu.registry import Plugin, list_loaded_plugins

NamedJob = tuple[str, Callable[[], object]]
"""Jobs with the same name run one after the other."""
WorkerEnvironment = Mapping[str, str]
"""The environment variables that assign a process its share of the machine."""

# Otherwise glibc returns each step's activations to the system, and page-faults them in again.
_MALLOC_SETTINGS = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**30)}


class _RunningJob(NamedTuple):
    name: str
    future: futures.Future[object]


def plan_workers(job_count: int, cpu_processes: int) -> list[WorkerEnvironment]:
    """Return the environment of each concurrent worker for `job_count` jobs."""
    import torch  # imported late, so that a worker ignores Ctrl-C before this slow import

    from ftu.models import devices

    if (available := devices.list_devices())[0].type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        count = min(job_count, len(available))
        return [
            {
                "CUDA_VISIBLE_DEVICES": visible[index] if visible[0] else str(index),
                "LOCAL_WORLD_SIZE": str(count),  # their loaders share the CPU cores
            }
            for index in range(count)
        ]
    count = min(job_count, cpu_processes)
    return [
        {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1))} for _ in range(count)
    ]


def run_in_workers(jobs: Iterable[NamedJob], workers: Sequence[WorkerEnvironment]) -> None:
    """Run the named jobs in worker processes, or in this process if there is only one worker."""
    if len(workers) > 1:
        run_in_processes(jobs, workers)
        return
    for _, job in jobs:
        job()


def run_in_processes(
    jobs: Iterable[NamedJob], workers: Sequence[WorkerEnvironment], kill_time: float = math.inf
) -> None:
    """Run the jobs in one process for each worker, with the plugins that this process has loaded.

    An error kills the other jobs, and so does `kill_time`, a `time.time()`. After one job's
    `DeadlineExceededError`, the running jobs finish and no new one starts.
    """
    pending, is_past_deadline = list(jobs), False
    running: dict[int, _RunningJob] = {}
    executors = [
        _create_executor({**variables, "TQDM_POSITION": str(index)})
        for index, variables in enumerate(workers)
    ]
    try:
        while pending or running:
            for index in sorted(range(len(workers)) - running.keys()):
                if pending and all(job.name != pending[0][0] for job in running.values()):
                    name, function = pending.pop(0)
                    running[index] = _RunningJob(name, executors[index].submit(function))
            timeout = None if math.isinf(kill_time) else max(kill_time - time.time(), 0)
            indices = {job.future: index for index, job in running.items()}
            if not (done := futures.wait(indices, timeout, futures.FIRST_COMPLETED).done):
                raise DeadlineExceededError
            for job in (running.pop(indices[future]) for future in done):
                try:
                    _raise_job_error(job.future, job.name)
                except DeadlineExceededError:
                    pending, is_past_deadline = [], True
    finally:
        for index, executor in enumerate(executors):
            executor.shutdown(kill_workers=index in running)
    if is_past_deadline:
        raise DeadlineExceededError


def _create_executor(variables: WorkerEnvironment) -> Any:
    """Return a pool of one process, which starts with its first job.

    Unlike multiprocessing, loky does not rerun `__main__`.
    """
    defaults = {name: value for name, value in _MALLOC_SETTINGS.items() if name not in os.environ}
    arguments = os.getpid(), list_loaded_plugins()
    return loky.ProcessPoolExecutor(
        1, initializer=_initialize_worker, initargs=arguments, env={**defaults, **variables}
    )


def _raise_job_error(future: futures.Future[object], name: str) -> None:
    try:
        future.result()
    except loky.process_executor.TerminatedWorkerError as error:
        exit_code = "".join(re.findall(r"\((-?\d+)\)\}", str(error))) or "unknown"
        cause = ", probably for lack of memory" if exit_code == "-9" else ""
        raise InputError(
            f"the worker for {name} exited with code {exit_code}{cause}; the same command resumes"
        ) from None


def _initialize_worker(parent_pid: int, plugins: Sequence[Plugin]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C, and kills its workers
    threading.Thread(target=_exit_with_parent, args=[parent_pid], daemon=True).start()
    raise_collection_threshold()
    os.dup2(2, 1)  # stdout is reserved for results
    for plugin in plugins:
        plugin.load()


def _exit_with_parent(parent_pid: int) -> None:
    with suppress(psutil.Error):
        parent = psutil.Process(parent_pid)
        while parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)
