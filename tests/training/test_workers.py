import os
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch

from ftu.errors import InputError
from ftu.models import devices
from ftu.training import scheduling, workers
from ftu.training.fold import FoldTrainer
from ftu.training.scheduling import count_rounds, schedule_folds
from tests.helpers import build_tiny_config, record_calls, requires_cpu, train_folds


@pytest.mark.parametrize(("visible", "expected"), [("", ["0", "1"]), ("3,5", ["3", "5"])])
def test_each_gpu_gets_a_process(monkeypatch, visible, expected):
    gpus = [torch.device("cuda", index) for index in range(2)]
    monkeypatch.setattr(devices, "list_devices", lambda: gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [worker["CUDA_VISIBLE_DEVICES"] for worker in workers.plan_workers(5, 1)] == expected


@pytest.mark.slow
def test_parallel_folds_produce_one_run(two_organ_data, tmp_path):
    run = train_folds(build_tiny_config("train.cpu_processes=2"), two_organ_data, tmp_path / "run")
    assert (run.summary()["images"], run.finished_folds) == (6, [0, 1, 2])


@pytest.mark.parametrize(
    ("fold_count", "worker_count", "expected"),
    [(5, 2, 2.5), (5, 4, 1.5), (5, 3, 2), (4, 2, 2), (2, 5, 1), (3, 1, 3)],
)
def test_the_schedule_keeps_every_worker_busy(fold_count, worker_count, expected):
    trainers = [
        SimpleNamespace(name=fold, train="whole", train_first_half="half")
        for fold in range(fold_count)
    ]
    end_times, remaining = [0] * worker_count, dict.fromkeys(range(fold_count), 1)
    for fold, part in schedule_folds(trainers, worker_count):
        duration = 0.5 if part == "half" else remaining[fold]
        remaining[fold] -= duration
        end_times[end_times.index(min(end_times))] += duration
    assert not any(remaining.values())
    assert max(end_times) == count_rounds(fold_count, worker_count) == expected


def test_jobs_of_one_name_never_overlap(tmp_path):
    marker = tmp_path / "first job"
    first = f"import time; time.sleep(0.5); open({str(marker)!r}, 'w').close()"
    workers.run_in_workers([("a", partial(exec, first, {})), ("a", marker.unlink)], [{}, {}])
    assert not marker.exists()


@requires_cpu
def test_a_fold_that_is_trained_in_halves_has_the_same_weights(
    two_organ_data, tmp_path, monkeypatch
):
    whole = train_folds(build_tiny_config(), two_organ_data, tmp_path / "whole", [0])
    monkeypatch.setattr(scheduling, "_count_halved_folds", lambda *_: 1)
    halves = record_calls(monkeypatch, FoldTrainer, "train_first_half")
    halved = train_folds(build_tiny_config(), two_organ_data, tmp_path / "halved", [0])
    assert len(halves) == 1
    assert len({run.layout.get_weights_file(0).read_bytes() for run in (whole, halved)}) == 1


def test_a_worker_runs_all_its_jobs_in_one_process(capfd):
    job = partial(exec, "import os; os.write(2, b'%d ' % os.getpid())", {})
    workers.run_in_workers([(name, job) for name in "abcde"], [{}, {}])
    process_ids = capfd.readouterr().err.split()
    assert (len(process_ids), len(set(process_ids))) == (5, 2)


def test_a_crashed_worker_terminates_the_others():
    with pytest.raises(InputError, match="the worker for fold 1 exited with code 3"):
        workers.run_in_workers(
            [("fold 0", partial(time.sleep, 1e6)), ("fold 1", partial(os._exit, 3))], [{}, {}]
        )


def test_worker_stdout_is_redirected_to_stderr(capfd):
    workers.run_in_workers(
        dict.fromkeys("ab", partial(os.write, 1, b"from a C library\n")).items(), [{}, {}]
    )
    assert capfd.readouterr().err.count("from a C library") == 2


def test_workers_need_no_main_guard_and_exit_with_their_parent(tmp_path):
    (tmp_path / "script.py").write_text(
        "import functools, os\n"
        "from ftu.training.workers import run_in_workers\n"
        "job = 'import os, time; os.write(2, b\"%d \\\\n\" % os.getpid()); time.sleep(600)'\n"
        "run_in_workers([(name, functools.partial(exec, job, {})) for name in 'ab'], [{}, {}])\n"
    )
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"], stderr=subprocess.PIPE
    ) as parent:
        children = [psutil.Process(int(parent.stderr.readline())) for _ in range(2)]
        parent.kill()
        parent.stderr.read()  # reaches EOF when the workers, which inherit it, have exited
    assert all(
        not child.is_running() or child.status() != psutil.STATUS_SLEEPING for child in children
    )
