import errno
import os
import random
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import pytest
import tifffile

from ftu import predict
from ftu.config import Model
from ftu.data.directory import read_slides
from ftu.data.images.files import read_image
from ftu.runs.run import Run
from ftu.runs.storage import list_run_files
from ftu.training import loop
from ftu.training.cache import SlideCache
from tests.helpers import (
    TINY_OPTIONS,
    build_tiny_config,
    edit_csv,
    filter_rows,
    requires_cpu,
    run_in_child_process,
    train_folds,
)
from tests.training import interrupted_training


def raise_disk_full(_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
@requires_cpu
def test_repeated_sigkill_and_resume_reproduce_the_uninterrupted_run(writable_data, tmp_path):
    filter_rows(writable_data / "train.csv", lambda row: row["organ"] == "lung")
    config, rng = build_tiny_config("train.steps=60"), random.Random(0)

    def train(name, **kill_point):
        arguments = config, writable_data, tmp_path / name
        return run_in_child_process(interrupted_training.train, *arguments, **kill_point)

    for _ in range(6):
        assert train("broken", kill_in_save=rng.randrange(3, 10)) == -signal.SIGKILL
        assert train("broken", kill_at_call=rng.randrange(300, 3000)) == -signal.SIGKILL
    assert Run.open(tmp_path / "broken").finished_folds
    assert train("broken") == train("unbroken") == 0

    resumed, uninterrupted = (Run.open(tmp_path / name) for name in ("broken", "unbroken"))
    for resumed_file, other in zip(
        list_run_files(resumed), list_run_files(uninterrupted), strict=True
    ):
        assert resumed_file.read_bytes() == other.read_bytes(), resumed_file
    assert not list(resumed.directory.rglob(".partial*"))


@pytest.mark.slow
def test_ctrl_c_exits_cleanly(data, tmp_path):
    command = [sys.executable, "-m", "ftu", "train", "demo", "--data", data, "--out", tmp_path]
    command += [*TINY_OPTIONS, "--set", "train.steps=5000"]
    # As in a terminal: a job in the background would inherit an ignored SIGINT.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=restore_sigint) as process:
        seen = b""
        while b"fold 0" not in seen and process.poll() is None:
            seen += process.stderr.read1()
        process.send_signal(signal.SIGINT)
        errors = process.communicate(timeout=60)[1]
    assert b"Traceback" not in errors
    assert process.returncode == 130


@pytest.mark.slow
def test_a_full_disk_keeps_the_earlier_checkpoint(data, tmp_path, monkeypatch):
    config = build_tiny_config("train.steps=30")
    train_folds(config, data, tmp_path, [0], deadline=0)
    checkpoint = Run.open(tmp_path).layout.get_checkpoint_file(0)
    original_content = checkpoint.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            train_folds(config, data, tmp_path, [0])
    assert checkpoint.read_bytes() == original_content
    assert train_folds(config, data, tmp_path, [0]).summary()["folds"] == [0]


def test_a_full_disk_keeps_the_earlier_submission(run, data, tmp_path, monkeypatch):
    (tmp_path / "submission.csv").write_text("id,rle\n1,1 1\n")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        predict([run], data, tmp_path / "submission.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["id,rle\n1,1 1\n"]


def test_the_cache_is_invalidated_by_a_changed_image_or_mask(writable_data, tmp_path):
    cache = SlideCache(tmp_path / "cache", Model(pixel_size=8))

    def build_cache_entry():
        cache.add_slide(slide := read_slides(writable_data, "train")[0])
        return cache.get_entry(slide).load_image().astype(int), cache.get_entry(slide).load_mask()

    image, mask = build_cache_entry()
    tifffile.imwrite(file := writable_data / "train_images/1.tiff", ~read_image(file))
    edit_csv(writable_data / "train.csv", lambda rows: rows[0].update(rle=""))
    new_image, new_mask = build_cache_entry()
    assert np.abs(new_image + image - 255).max() <= 1
    assert (mask.any(), new_mask.any()) == (True, False)


@pytest.mark.parametrize("context", ["finalizer", "bare except"])
def test_ctrl_c_is_not_lost_in_code_that_discards_exceptions(
    two_organ_data, tmp_path, monkeypatch, context
):
    class InterruptingFinalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def run_step(state, batch, original=loop.run_training_step):
        if state.step == 1 and context == "finalizer":
            InterruptingFinalizer()
        elif state.step == 1:
            with suppress(BaseException):
                signal.raise_signal(signal.SIGINT)
        return original(state, batch)

    monkeypatch.setattr(loop, "run_training_step", run_step)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ExitStack() as stack, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        stack.callback(signal.signal, signal.SIGINT, previous)
        train_folds(build_tiny_config(), two_organ_data, tmp_path / "run", [0])
