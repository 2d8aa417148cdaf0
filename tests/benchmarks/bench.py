"""The benchmarks' data, baselines and timers."""

import gzip
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import pandas as pd

FTU = ("-m", "ftu")
REFERENCE_RECIPE = Path(__file__).with_name("reference.toml")
# The baseline's network, on a square millimetre at its 256 px, in one view.
LIKE_BASELINE = (
    *("model.encoder=tu-resnet34", "model.decoder_channels=[256, 128, 64, 32, 16]"),
    *("model.output_stride=1", "model.pixel_size=3.91", "train.crop=256", "train.batch_size=8"),
    *("train.cpu_processes=1", "predict.flips=false"),
)


@dataclass
class Bench:
    material: Path
    work: Path

    @property
    def mini(self):
        return self.material / "data/mini"

    @property
    def other_labs(self):
        return self.material / "data/other_labs"

    @property
    def solutions(self):
        return self.material / "data/mini_solution.csv", self.other_labs / "solution.csv"

    @property
    def target_options(self):
        return [f"--target={directory}" for directory in (self.mini, self.other_labs)]

    @property
    def hpa_by_donor(self):
        return self.material / "data/hpa"

    @cached_property
    def hpa(self):
        """The real training slides, with the published folds in a `fold` column."""
        (data := self.clear_directory("hpa")).mkdir(parents=True)
        (data / "train_images").symlink_to(self.hpa_by_donor / "train_images")
        table = pd.read_csv(self.hpa_by_donor / "train.csv")
        folds = pd.read_csv(self.material / "data/hpa_slides.csv", index_col="id")["published_fold"]
        table.assign(fold=table["id"].map(folds - folds.min())).to_csv(
            data / "train.csv", index=False
        )
        return data

    @cached_property
    def outside(self):
        """mini's training slides, with the test images of both mini and other_labs."""
        data, sources = self.clear_directory("outside"), (self.mini, self.other_labs)
        (data / "test_images").mkdir(parents=True)
        for name in ("train.csv", "train_images"):
            (data / name).symlink_to(self.mini / name)
        for image in (path for source in sources for path in (source / "test_images").iterdir()):
            (data / "test_images" / image.name).symlink_to(image)
        pd.concat(pd.read_csv(source / "test.csv") for source in sources).to_csv(
            data / "test.csv", index=False
        )
        return data

    @cached_property
    def full_size(self):
        if not (self.work / "full/test.csv").exists():
            run_python(self.get_tool_path("make_fullsize"), self.work / "full")
        return self.work / "full"

    @cached_property
    def real_labels(self):
        self.work.mkdir(parents=True, exist_ok=True)
        packed = self.material / "data/labels/train_351.csv.gz"
        (self.work / "labels.csv").write_bytes(gzip.decompress(packed.read_bytes()))
        return self.work / "labels.csv"

    @cached_property
    def baseline(self):
        spec = importlib.util.spec_from_file_location(
            "baseline", self.get_tool_path("notebook_baseline")
        )
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module

    def get_tool_path(self, name):
        return self.material / f"tools/{name}.py"

    def clear_directory(self, name):
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def train(self, out, data, *settings, folds=(), preset=REFERENCE_RECIPE):
        options = [
            *(f"--set={setting}" for setting in settings),
            *(f"--fold={fold}" for fold in folds),
        ]
        return run_python(*FTU, "train", preset, "--data", data, "--out", out, *options)


class ProcessResult(NamedTuple):
    seconds: float
    megabytes: float
    """The peak of resident memory; Linux only."""
    output: str


def run_python(*arguments):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        command, start, peak = [sys.executable, *map(str, arguments)], time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        while process.poll() is None:
            with suppress(OSError, TypeError):  # the process has exited
                peak = get_peak_megabytes(process.pid)
            time.sleep(max(0.002, min((time.perf_counter() - start) / 200, 0.2)))
        seconds = time.perf_counter() - start
        for file in (output, errors):
            file.seek(0)
        if process.returncode:
            sys.exit(errors.read())
        return ProcessResult(seconds, peak, output.read())


def get_peak_megabytes(process="self"):
    # Not getrusage, which starts a child at its parent's peak.
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1]) / 1024


def time_per_item(function, items, repeats=3):
    """Seconds for an item, in the best of `repeats` passes."""

    def run_pass():
        for item in items:
            function(item)

    return min(timeit.repeat(run_pass, number=1, repeat=repeats)) / len(items)


def time_interleaved(*commands, repeats=3):
    """Return each command's minimum time. Interleaving spreads background load evenly."""
    rounds = [[run_python(*command).seconds for command in commands] for _ in range(repeats)]
    return list(map(min, zip(*rounds, strict=True)))


def print_ratios(title, ftu_result, **peers):
    """Print our time, and how many times as long each peer takes."""
    ratios = (
        f"{name} {1000 * seconds:.4g} ms ({seconds / ftu_result:.2f}x)"
        for name, seconds in peers.items()
    )
    print(f"  {title}: ftu {1000 * ftu_result:.4g} ms", *ratios, sep="; ", flush=True)
