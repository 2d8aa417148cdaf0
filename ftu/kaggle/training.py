"""Training on Kaggle's GPUs, one kernel session at a time, into an ordinary run directory."""

import re
import shutil
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ftu.config import Config, parse_config
from ftu.data.digests import compute_label_digest, get_image_digest
from ftu.data.reference_images import resolve_reference_images
from ftu.data.tables import index_by_id, read_table
from ftu.errors import InputError
from ftu.evaluation.out_of_fold import open_scored_run, score_run
from ftu.files import copy_file, read_json, wrap_read_errors
from ftu.kaggle.bundle import NAME_PATTERN, Bundle, Manifest, create_slug, lock_directory
from ftu.kaggle.bundling import write_bundle
from ftu.kaggle.client import KaggleClient
from ftu.kaggle.inputs import attach_inputs
from ftu.kaggle.kernel.jobs import REPORT_FILE, RUN_PACK_FILE, TrainJob, TrainReport
from ftu.kaggle.scripts import read_stock_script
from ftu.kaggle.session import Session
from ftu.postprocessing.pipeline import pin_step_plugins, validate_steps
from ftu.registry import Plugin
from ftu.runs.estimates import TrainingEstimate
from ftu.runs.layout import RunLayout
from ftu.runs.local_paths import replace_local_paths
from ftu.runs.metadata import RunMetadata
from ftu.runs.resume import resolve_stored_run
from ftu.runs.run import Run
from ftu.runs.storage import list_run_files, lock_run, save_run
from ftu.splits.assignment import validate_folds
from ftu.splits.selection import ExtraData, require_extra_data


@dataclass(frozen=True)
class TrainingRequest:
    """The arguments of `ftu kaggle train`."""

    config: Config
    out: Path
    folds: Sequence[int]
    dataset: str | None
    hours: float
    plugin: Plugin | None
    extra_data: ExtraData


def train_on_kaggle(request: TrainingRequest) -> Run:
    """Run one session, which resumes from the state of `out`, and merge its output into `out`."""
    request = replace(request, config=_resolve_config(request.config))
    stored_run = _find_stored_run(request)
    if stored_run and set(validate_folds(request.folds, request.config.folds)) <= set(
        stored_run.finished_folds
    ):
        return open_scored_run(request.out)
    _run_session(request, [stored_run] if stored_run else [], is_estimate=False)
    return Run.open(request.out)


def estimate_on_kaggle(request: TrainingRequest) -> TrainingEstimate:
    """Time a few steps on Kaggle's GPUs, in a session of a few minutes."""
    request = replace(request, config=_resolve_config(request.config))
    replace_local_paths(request.config)  # validates them
    estimate = _run_session(request, [], is_estimate=True).estimate
    assert estimate, "the kernel reports an estimate or an error"
    return estimate


def _resolve_config(config: Config) -> Config:
    config = resolve_reference_images(pin_step_plugins(config))
    steps = config.postprocess.steps
    validate_steps(steps, {organ for step in steps for organ in step.organs})
    return config


def _find_stored_run(request: TrainingRequest) -> Run | None:
    """Return the run in `out`, or raise if it differs. The kernel compares the slides."""
    config, extra_data = replace_local_paths(request.config), request.extra_data
    plugin = request.plugin.digest if request.plugin else None
    if not RunLayout(request.out).manifest_file.exists():
        metadata = RunMetadata(fold_organs=[[]] * config.folds.count)
        resolve_stored_run(Run(request.out, config, {}, metadata))
        return None
    stored = Run.open(request.out)
    if config.train.epochs:  # the step count depends on the slides
        config = parse_config(
            config.flatten_settings() | {"train.steps": stored.config.train.steps}
        )
    metadata = stored.metadata.model_copy(
        update={"kind": "folds", "plugin": plugin, "weights_digest": ""}
    )
    resolve_stored_run(Run(request.out, config, stored.slides, metadata))
    require_extra_data([stored], extra_data, stored.competition)
    lacks_extra = extra_data.directories and not stored.metadata.extra_slide_digests
    if lacks_extra or (extra_data.relabel and _has_new_labels(stored, extra_data.relabel)):
        raise InputError(
            f"{request.out} was trained on other --extra or --relabel slides; choose another --out"
        )
    return stored


def _has_new_labels(run: Run, relabel: Path) -> bool:
    """Return whether `relabel` changes a label that a finished fold could have trained on."""
    table, labels = (
        read_table(relabel, ("rle",), competition=run.competition),
        run.results.read_labels(),
    )
    for slide_id, intervals in index_by_id(table, "intervals").items():
        if (label := labels.get(slide_id)) and slide_id not in run.config.train.exclude:
            official = run.slides[slide_id].digest
            intervals = run.competition.convert_to_column_major(intervals, label.shape)
            digest = get_image_digest(official) + compute_label_digest(intervals, label.pixel_size)
            if digest not in (official, *run.metadata.extra_slide_digests):
                return True
    return False


def _run_session(
    request: TrainingRequest, runs: Sequence[Run], *, is_estimate: bool
) -> TrainReport:
    out, dataset = request.out, request.dataset
    if dataset and not re.fullmatch(f"{NAME_PATTERN}/{NAME_PATTERN}", dataset, re.ASCII):
        raise InputError(f"--dataset takes OWNER/SLUG, not {dataset!r}")
    folds = validate_folds(request.folds, request.config.folds)
    job = TrainJob(config=request.config, folds=folds, hours=request.hours, is_estimate=is_estimate)
    job, inputs = attach_inputs(job, request.extra_data)
    manifest = Manifest(
        slug=create_slug(f"train-{out.resolve().name}"),
        data=f"datasets/{dataset}" if dataset else f"competitions/{job.competition.slug}",
        job=job,
    )
    kaggle, staging = KaggleClient(job.competition), out / ".kaggle"
    with lock_directory(staging):
        if not (session := _find_pending_session(kaggle, staging, manifest)):
            plugins, script = list(filter(None, [request.plugin])), read_stock_script("train.py")
            bundle = write_bundle(Bundle(staging, manifest, None), runs, plugins, script, inputs)
            session = Session(kaggle, bundle)
        version = session.run_kernel()
        report = read_json(session.output / REPORT_FILE, TrainReport)
        if (session.output / RUN_PACK_FILE).exists():
            _merge_fetched_run(session.output / RUN_PACK_FILE, out)
        session.push_state.mark_consumed(version)
        for directory in (session.bundle.dataset_directory, session.output / "run"):
            shutil.rmtree(directory, ignore_errors=True)
        (session.output / RUN_PACK_FILE).unlink(missing_ok=True)
        if report.error:
            raise session.create_failure_error(f"training failed on Kaggle: {report.error}")
    return report


def _find_pending_session(
    kaggle: KaggleClient, staging: Path, requested: Manifest
) -> Session | None:
    """Return an earlier command's session, if its output has not been fetched."""
    if not (staging / "dataset" / "manifest.json").exists():
        return None
    session = Session(kaggle, Bundle.open(staging))
    if not session.push_state.kernel_version:
        return None
    staged = session.bundle.manifest
    if (staged.job, staged.data) != (requested.job, requested.data):
        raise InputError(
            f"{session.url} was started for this directory with other settings; fetch it with the "
            f"command that started it, or delete {staging} to give it up"
        )
    return session


def _merge_fetched_run(pack: Path, out: Path) -> None:
    with wrap_read_errors(pack), zipfile.ZipFile(pack) as archive:
        archive.extractall(pack.with_name("run"))
    fetched = Run.open(pack.with_name("run"))
    run = replace(fetched, directory=out)
    save_run(run)
    with lock_run(run):
        finished_directories = [run.layout.get_fold_directory(fold) for fold in run.finished_folds]
        for file in list_run_files(fetched):
            target = out / file.relative_to(fetched.directory)
            if not any(target.is_relative_to(directory) for directory in finished_directories):
                copy_file(file, target)
        for fold in run.finished_folds:
            run.layout.get_checkpoint_file(fold).unlink(missing_ok=True)
        if finished_directories:  # folds that were trained locally are missing from Kaggle's scores
            score_run(run)
