import copy
import csv
import io
import itertools
import logging
import math
import multiprocessing
import subprocess
import sys
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ftu.cli import app
from ftu.competition import DEFAULT_COMPETITION
from ftu.config import load_config
from ftu.models.building import build_network
from ftu.runs.metadata import RunMetadata
from ftu.splits.selection import ExtraData
from ftu.training import loop
from ftu.training.cross_validation import cross_validate
from ftu.training.plans import TrainingInputs
from ftu.training.state import TrainingState

ORGANS = tuple(DEFAULT_COMPETITION.classes)
SOURCES = tuple(DEFAULT_COMPETITION.sources)
VIEWS = ("plain", "simulated")
HUBMAP_PIXEL_SIZES = DEFAULT_COMPETITION.sources["hubmap"].pixel_size
TINY = [
    "model.encoder=tu-test_resnet",
    "model.decoder_channels=[16, 16, 8]",
    "model.pixel_size=8",
    "train.crop=32",
    "train.batch_size=8",
    "train.steps=4",
    "train.lr=1e-2",
]
TINY_OPTIONS = [word for setting in TINY for word in ("--set", setting)]
PRELOADED_MODULES = [
    "tests.kaggle.launcher",
    "tests.training.interrupted_training",
    "torch.utils.tensorboard",
]

requires_cpu = pytest.mark.skipif(
    torch.cuda.is_available(), reason="only a CPU run repeats exactly"
)

shapes = st.tuples(st.integers(1, 12), st.integers(1, 12))
masks = arrays(bool, shapes)
mask_pairs = shapes.flatmap(lambda shape: st.tuples(arrays(bool, shape), arrays(bool, shape)))


def build_tiny_config(*overrides):
    return load_config("demo", [*TINY, *overrides])


def build_tiny_state(*overrides):
    config = build_tiny_config(*overrides)
    torch.manual_seed(0)
    return TrainingState(build_network(config, RunMetadata()), config)


def train_folds(config, data, out, folds=(), extra_data=None, deadline=math.inf):
    inputs = TrainingInputs.read(data, extra_data or ExtraData(), None)
    return cross_validate(config, inputs, out, folds, deadline)


def run_cli_process(*arguments, **options):
    command = [sys.executable, "-m", "ftu", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def run_cli(*arguments):
    """Like `run_cli_process`, but in this process, which saves importing torch again."""
    out, errors, status, logger = io.StringIO(), io.StringIO(), 0, logging.getLogger("ftu")
    with redirect_stdout(out), redirect_stderr(errors), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "unraisablehook", sys.unraisablehook)
        patch.setattr(sys, "argv", ["ftu", *map(str, arguments)])
        for name in ("handlers", "propagate", "level"):
            patch.setattr(logger, name, copy.copy(getattr(logger, name)))
        try:
            app.run_app()
        except SystemExit as stop:
            status = stop.code
    if isinstance(status, str):
        errors.write(status)
    return subprocess.CompletedProcess(
        arguments, int(bool(status)), out.getvalue(), errors.getvalue()
    )


def run_in_child_process(function, *arguments, **options):
    """Return the exit code of a child that is forked with the slow imports already done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=function, args=arguments, kwargs=options)
    process.start()
    process.join()
    return process.exitcode


def train_tiny_run(data, out, *options):
    return run_cli("train", "demo", "--data", data, "--out", out, *TINY_OPTIONS, *options)


def assert_success(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_failure(result, message):
    assert result.returncode == 1, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    assert message in result.stderr.rpartition("error: ")[2]


def record_calls(monkeypatch, owner, name):
    """Wrap `owner.name`, and return a list that records each call's arguments."""
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *args, **kwargs: calls.append(args) or original(*args, **kwargs)
    )
    return calls


@contextmanager
def interrupt_training_at(step):
    """The training in the block is stopped before `step`. It saves a checkpoint every ten."""

    def run_training_step(state, batch, original=loop.run_training_step):
        if state.step == step:
            raise KeyboardInterrupt
        return original(state, batch)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(loop, "CHECKPOINT_SECONDS", 0)
        patch.setattr(loop, "run_training_step", run_training_step)
        yield


def decode_reference(text, shape):
    mask = np.zeros(shape[0] * shape[1], bool)
    numbers = [int(word) for word in text.split()]
    for start, length in zip(numbers[::2], numbers[1::2], strict=True):
        mask[start - 1 : start - 1 + length] = True
    return mask.reshape(shape, order="F")


def compute_reference_dice(first_mask, second_mask):
    total = first_mask.sum() + second_mask.sum()
    return 2 * (first_mask & second_mask).sum() / total if total else 1.0


def draw_disc(shape, centre, radius):
    y, x = np.indices(shape)
    return np.hypot(y - centre[0], x - centre[1]) <= radius


def read_csv(path):
    csv.field_size_limit(2**31 - 1)
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def edit_csv(path, change):
    """Rewrite a table after `change` has altered its list of rows in place."""
    rows = read_csv(path)
    change(rows)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def filter_rows(path, predicate):
    def change(rows):
        rows[:] = filter(predicate, rows)

    edit_csv(path, change)


def set_column(path, name, values):
    """Set a table's column to `values`, repeated if the table has more rows."""
    edit_csv(
        path,
        lambda rows: [
            row.update({name: value}) for row, value in zip(rows, itertools.cycle(values))
        ],
    )


def write_blank_image(path, shape, seed=0):
    """Write empty glass, with sensor noise."""
    tifffile.imwrite(path, np.random.default_rng(seed).integers(238, 246, (*shape, 3), np.uint8))


def blank_out_slides(data, split, ids):
    """Replace the images of `ids` by empty glass, and their masks by empty ones."""

    def blank_out(rows):
        for row in (row for row in rows if row["id"] in ids):
            shape = int(row["img_height"]), int(row["img_width"])
            write_blank_image(data / f"{split}_images/{row['id']}.tiff", shape, int(row["id"]))
            row.update({"rle": ""} if "rle" in row else {})

    edit_csv(data / f"{split}.csv", blank_out)
