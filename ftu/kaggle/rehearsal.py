"""Running a bundle's kernel locally, under conditions close to Kaggle's."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean

import psutil

from ftu.competition import Competition
from ftu.data.directory import read_slides
from ftu.data.synthetic import SlideSpec, write_test_split, write_train_split
from ftu.errors import InputError
from ftu.files import copy_file
from ftu.kaggle import sandbox
from ftu.kaggle.bundle import Bundle
from ftu.kaggle.kernel.jobs import REHEARSAL_VARIABLE, SUBMISSION_FILE, PredictJob, PredictReport
from ftu.kaggle.outputs import check_output
from ftu.kaggle.preinstalled import list_kaggle_modules
from ftu.kaggle.wheels import get_package_name, is_compatible_wheel
from ftu.output_records import record_output
from ftu.submission.writing import check_submission_path

log = logging.getLogger(__name__)

_INHERITED_VARIABLES = (
    "PATH",
    "SYSTEMROOT",
    "LD_LIBRARY_PATH",
    "CUDA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
)
_TRAINING_SLIDE_SHAPE = (1200, 1200)


@dataclass(frozen=True)
class Rehearsal:
    job: PredictJob
    report: PredictReport
    peak_bytes: int

    @property
    def projected_seconds(self) -> float:
        """The time for the hidden set, extrapolated from each organ's and source's image times."""
        report, times = self.report, defaultdict(list)
        for image in report.images.values():
            if image.seconds:
                times[image.organ, self.job.competition.resolve_source(image.source)].append(
                    image.seconds
                )
        if not (all_times := [seconds for group in times.values() for seconds in group]):
            return report.start_up_seconds
        hidden_seconds = sum(
            count * fmean(times.get(group, all_times))
            for group, count in self.job.competition.hidden_counts.items()
            if self.job.only.includes(*group)
        )
        # Images are processed concurrently, so their times are only shares of the wall time.
        return report.start_up_seconds + report.seconds * hidden_seconds / sum(all_times)


def rehearse_bundle(
    bundle: Bundle, data: Path | None = None, out: Path | None = None, *, trust: bool = False
) -> Rehearsal:
    """Run the kernel on `data`'s test images, or on generated ones, and validate its output."""
    bundle.verify(trust=trust)
    job = bundle.require_predict_job()
    if out:
        check_submission_path(out, job.competition)
    with tempfile.TemporaryDirectory(prefix="ftu-rehearsal-") as name:
        root = Path(name)
        _mount_competition_data(data, root / "input" / bundle.manifest.data, job)
        _mount_path(bundle.dataset_directory, root / "input/datasets/owner" / bundle.dataset_slug)
        exit_code, peak_bytes = _run_script(bundle.script_file, root, list(bundle.manifest.files))
        if exit_code:
            raise InputError(f"the rehearsal failed: the kernel exited with code {exit_code}")
        report = check_output(root / "working", job.competition)
        if out:
            copy_file(root / "working" / SUBMISSION_FILE, out)
            record_output(out)
    return Rehearsal(job, report, peak_bytes)


def create_sandbox_environment(root: Path, wheels: Sequence[str] = ()) -> dict[str, str]:
    """Install the sandbox under `root`, and return the environment variables that activate it."""
    substituted = [get_package_name(wheel) for wheel in wheels if not is_compatible_wheel(wheel)]
    for package in substituted:
        log.warning("the Linux wheel of %s cannot load here; using the local package", package)
    settings = {
        "path": [entry for entry in sys.path if Path(entry).is_absolute()],
        "allowed": sorted(list_kaggle_modules().difference(map(get_package_name, wheels))),
        "substituted": substituted,
    }
    copy_file(Path(sandbox.__file__), root / "sandbox/sitecustomize.py")
    return {
        **{name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
        **dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR"), str(root)),
        "PYTHONPATH": str(root / "sandbox"),
        "PYTHONSAFEPATH": "1",
        sandbox.SETTINGS_VARIABLE: json.dumps(settings),
    }


def _mount_competition_data(data: Path | None, mount: Path, job: PredictJob) -> None:
    competition, paths = job.competition, job.competition.paths
    if data:
        read_slides(data, "test", competition)
        for name in (paths.test_table, paths.test_images):
            _mount_path(data / name, mount / name)
    else:
        write_test_split(mount, _list_hidden_like_specs(competition), competition)
    if job.adapt is None:
        return
    if data and (data / paths.train_table).exists():
        for name in (paths.train_table, paths.train_images):
            _mount_path(data / name, mount / name)
    else:
        source = competition.base_source
        write_train_split(
            mount,
            [SlideSpec(organ, source, 1, _TRAINING_SLIDE_SHAPE) for organ in competition.classes],
            competition,
        )


def _run_script(script: Path, root: Path, files: list[str]) -> tuple[int, int]:
    """Run `script` in `root`/working, and return its exit code and peak resident memory."""
    environment = create_sandbox_environment(
        root, [name for name in files if name.endswith(".whl")]
    )
    environment[REHEARSAL_VARIABLE] = "1"
    (root / "working").mkdir()
    peak_bytes = 0
    with subprocess.Popen(
        [sys.executable, script.resolve()], cwd=root / "working", env=environment, stdout=2
    ) as process:
        monitored = psutil.Process(process.pid)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak_bytes = max(peak_bytes, monitored.memory_info().rss)
            time.sleep(0.02)
    return process.returncode, peak_bytes


def _mount_path(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform != "win32":  # where symbolic links need a privilege
        target.symlink_to(source.resolve())
    else:
        (shutil.copytree if source.is_dir() else shutil.copy)(source, target)


def _list_hidden_like_specs(competition: Competition) -> list[SlideSpec]:
    """Return one image of each organ and source, at its real size. The last one is not square."""
    specs = []
    for organ, (name, source) in product(competition.classes, competition.sources.items()):
        pixel_size = source.get_pixel_size(organ) or 1
        side = round(source.image_width / pixel_size)
        specs.append(SlideSpec(organ, name, pixel_size, (side, side)))
    return [*specs[:-1], specs[-1]._replace(shape=(side * 5 // 4, side * 4 // 5))]
