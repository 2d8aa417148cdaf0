"""One session of training in a kernel, whose output is the run."""

import os
import tempfile
import time
import traceback
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch

from ftu.errors import InputError
from ftu.files import map_relative_names, write_json, write_pack
from ftu.kaggle.kernel.install_ftu import BundleError, InstalledBundle
from ftu.kaggle.kernel.jobs import NO_GPU_MESSAGE, REPORT_FILE, RUN_PACK_FILE, TrainJob, TrainReport
from ftu.runs.local_paths import list_local_paths
from ftu.runs.run import Run
from ftu.runs.storage import list_run_files


class TrainingKernel:
    """The training job of an installed bundle. Leaving the `with` block packs the run.

    Args:
        bundle: The result of `install()` in the bundle's `install_ftu.py`.

    Attributes:
        config: The settings to train with.
        folds: The folds to train, counted from 0.
        extra: The directories of `--extra`.
        relabel: The file of `--relabel`, or None.
        plugin: The plugin file, or None.
        is_estimate: Whether the job is `--estimate`.
        estimate: Set it to the result of `ftu.estimate_training`, to report that.
        run_directory: The run directory, which holds any earlier session's work.

    Raises:
        SystemExit: Kaggle assigned no GPU.
    """

    def __init__(self, bundle: InstalledBundle) -> None:
        job = TrainJob.model_validate(bundle.job)
        paths = {key: bundle.inputs / name for key, name in list_local_paths(job.config).items()}
        self.config, self.folds = job.config.apply_overrides(paths), job.folds
        self.extra = [bundle.inputs / name for name in job.extra]
        self.relabel = bundle.inputs / job.relabel if job.relabel else None
        self.is_estimate = job.is_estimate
        self.estimate: dict[str, Any] | None = None
        self.plugin = next(iter(bundle.plugins), None)
        self.run_directory = bundle.runs[0] if bundle.runs else Path(tempfile.mkdtemp())
        self._deadline = bundle.started + 3600 * job.hours
        if "KAGGLE_KERNEL_RUN_TYPE" in os.environ and not torch.cuda.is_available():
            raise BundleError(NO_GPU_MESSAGE)  # fail now, not after hours on the CPU

    @property
    def hours_left(self) -> float:
        """The hours until the job's time limit."""
        return (self._deadline - time.time()) / 3600

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> bool:
        """Record any exception in the report, since a failed kernel may keep no output."""
        report = TrainReport.model_validate({"estimate": self.estimate})
        if error:
            traceback.print_exception(error)
            report.error = str(error) if isinstance(error, InputError) else repr(error)
        if (self.run_directory / "run.json").exists():
            write_pack(
                RUN_PACK_FILE,
                map_relative_names(
                    list_run_files(Run.open(self.run_directory)), self.run_directory
                ),
            )
        write_json(REPORT_FILE, report.model_dump())
        return True
