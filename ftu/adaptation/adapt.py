"""Adapting runs to unlabelled images, as a new run."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from ftu import rle
from ftu.adaptation.student import Student, Target, predict_targets
from ftu.adaptation.teachers import Teachers, get_teacher_file
from ftu.config import Config, Overrides
from ftu.data.csv_files import write_csv
from ftu.data.digests import compute_digest, get_image_digest
from ftu.data.resampling import fit_shape_within
from ftu.data.slides import Slide
from ftu.errors import DeadlineExceededError, InputError, format_truncated_list
from ftu.evaluation.comparing import compute_recipe_digest
from ftu.files import copy_file, hash_value, save_array, write_json
from ftu.inference.batch import map_slides
from ftu.inference.members import EnsembleMember
from ftu.inference.orientations import list_orientations
from ftu.inference.predictor import Predictor
from ftu.models import devices
from ftu.models.network import save_tensors
from ftu.parallel import map_collecting_errors
from ftu.postprocessing.pipeline import Geometry, Pipeline, validate_steps
from ftu.postprocessing.thresholds import (
    list_threshold_organs,
    resolve_threshold_source,
    select_threshold,
)
from ftu.postprocessing.tuning import Thresholds
from ftu.runs.metadata import TARGET_COLUMNS, AdaptationMetadata, FoldAssignment, RunMetadata
from ftu.runs.requirements import require_plugin
from ftu.runs.resume import resolve_stored_run
from ftu.runs.run import Run
from ftu.runs.storage import compute_run_digest, save_run
from ftu.splits.assignment import build_fold_assignments
from ftu.splits.leakage import describe_extra_training_data
from ftu.splits.selection import FoldSlides
from ftu.training.cache import CachedSlide, SlideCache
from ftu.training.cross_validation import remove_training_files
from ftu.training.dataset import CropDataset
from ftu.training.fold import FoldTrainer
from ftu.training.initialization import InitialWeights, initialize_network
from ftu.training.loop import measure_step_seconds
from ftu.training.monitor import count_pixels, estimate_prediction_cost
from ftu.training.state import TrainingState
from ftu.training.validation import validate_training
from ftu.training.workers import plan_workers, run_in_workers

log = logging.getLogger(__name__)

_TIME_BUDGET_SHARE = 0.7  # the rest is a margin for estimation errors
_MIN_STEPS = 100  # with fewer, one fold would replace the whole ensemble for little gain


def adapt_runs(
    teachers: Teachers,
    labelled: FoldSlides,
    targets: Mapping[str, Sequence[Slide]],
    out: Path,
    overrides: Overrides = (),
    deadline: float = math.inf,
) -> Run:
    """Train students in `out`, on the `labelled` slides and on the images of each named target.

    With a `deadline`, a `time.time()`, the step count is reduced to fit.
    """
    thresholds, images = teachers.resolve_thresholds(), _deduplicate_images(targets)
    require_plugin(initial_run := teachers.select_initial_run())
    config = teachers.build_student_config(initial_run.config, overrides)
    labelled = _select_labelled_slides(labelled, images, list_threshold_organs(thresholds), config)
    metadata, slides = _describe_run(
        teachers, initial_run, config, labelled, images, sorted(targets)
    )
    validate_steps(config.postprocess.steps, {*metadata.classes, *metadata.competition.classes})
    run = replace(resolve_stored_run(Run(out, config, slides, metadata)), config=config)
    if run.exists and run.layout.thresholds_file.exists():
        log.info("%s is adapted already", out)
        remove_training_files(run)
        return run

    cache = SlideCache(run.layout.cache_directory, config.model)
    entries = map_collecting_errors(cache.add_slide, labelled.official, "resample")
    extra_entries = map_collecting_errors(cache.add_slide, labelled.extra, "resample")
    entries += [replace(entry, weight=config.train.extra_weight) for entry in extra_entries]
    prepared = _label_targets(teachers, images, cache)
    folds = initial_run.finished_folds if teachers.fold is None else [teachers.fold]
    initial = [
        InitialWeights(initial_run, folds[(config.train.seed + student) % len(folds)])
        for student in run.folds
    ]
    run = _save_student_run(run, initial[0], entries, prepared, deadline)
    torch.cuda.empty_cache()  # the students' processes need the memory
    jobs = {
        f"student {student}": Student(
            FoldTrainer(run, student, run.config, entries, [], initial[student], deadline), prepared
        ).train
        for student in run.missing_folds
    }
    run_in_workers(jobs.items(), plan_workers(len(run.folds), config.train.cpu_processes))
    _store_results(run, thresholds, prepared)
    remove_training_files(run)
    return run


def _deduplicate_images(targets: Mapping[str, Sequence[Slide]]) -> list[Slide]:
    """Return each image once, in an order that is independent of ids and rows."""
    slides = [slide for target_slides in targets.values() for slide in target_slides]
    if not slides:
        raise InputError("there are no target images to adapt to")
    digests = map_collecting_errors(compute_digest, slides, "read")
    by_content = {
        (digest, slide.organ): slide for digest, slide in zip(digests, slides, strict=True)
    }
    return [by_content[key] for key in sorted(by_content)]


def _select_labelled_slides(
    labelled: FoldSlides, images: Sequence[Slide], organs: Sequence[str], config: Config
) -> FoldSlides:
    if unknown := sorted({slide.organ for slide in images} - {*organs}):
        raise InputError(f"none of the runs was trained on {format_truncated_list(unknown)}")
    official = [
        slide
        for slide in labelled.official
        if slide.organ in organs and slide.id not in config.train.exclude
    ]
    if not official:
        raise InputError(
            f"train.csv has no slide of {format_truncated_list(organs)} to train the student on"
        )
    return FoldSlides(official, [slide for slide in labelled.extra if slide.organ in organs])


def _describe_run(
    teachers: Teachers,
    initial_run: Run,
    config: Config,
    labelled: FoldSlides,
    images: Sequence[Slide],
    target_names: list[str],
) -> tuple[RunMetadata, dict[str, FoldAssignment]]:
    content = [(compute_digest(slide), slide.organ, slide.source) for slide in images]
    adaptation = AdaptationMetadata(
        teachers=[run.name for run in teachers.runs],
        teacher_recipes=list(map(compute_recipe_digest, teachers.runs)),
        targets=target_names,
        target_digest=hash_value(content, 16),
        images=dict(sorted(Counter(slide.organ for slide in images).items())),
    )
    slides = build_fold_assignments(labelled.official, {})
    teacher_digests = {slide.digest for run in teachers.runs for slide in run.slides.values()}
    teacher_images = set(map(get_image_digest, teacher_digests))
    relabelled = {
        slide.digest
        for slide in slides.values()
        if get_image_digest(slide.digest) in teacher_images
    } - teacher_digests
    metadata = RunMetadata(
        kind="adapted",
        competition=initial_run.competition,
        classes=sorted({organ for run in teachers.runs for organ in run.organs}),
        fold_organs=[sorted({slide.organ for slide in (*labelled.train_slides, *images)})]
        * config.adapt.students,
        extra_slide_digests=sorted({*map(compute_digest, labelled.extra), *relabelled}),
        plugin=initial_run.metadata.plugin,
        plugin_model=initial_run.metadata.plugin_model,
        adaptation=adaptation,
        input_digest=hash_value(
            (list(map(compute_run_digest, teachers.runs)), teachers.fold, content), 16
        ),
        **describe_extra_training_data(slides, labelled.extra, teachers.runs),
    )
    return metadata, slides


def _label_targets(teachers: Teachers, images: Sequence[Slide], cache: SlideCache) -> list[Target]:
    def save_probabilities(predictor: Predictor, slide: Slide) -> None:
        save_array(
            get_teacher_file(cache.directory, slide), predictor.predict_slide_probabilities(slide)
        )

    if missing := [
        slide for slide in images if not get_teacher_file(cache.directory, slide).exists()
    ]:
        list(
            map_slides(
                save_probabilities,
                list(map(teachers.load_padded_predictor, devices.list_devices())),
                missing,
            )
        )
    thresholds, entries = (
        teachers.resolve_thresholds(),
        map_collecting_errors(cache.add_slide, images, "resample"),
    )
    return [
        Target(
            slide,
            replace(entry, id=f"target-{index:06}"),
            get_teacher_file(cache.directory, slide),
            select_threshold(thresholds, slide.organ, slide.source),
            (resolve_threshold_source(thresholds, slide.source), slide.organ),
        )
        for index, (slide, entry) in enumerate(zip(images, entries, strict=True))
    ]


def _save_student_run(
    run: Run,
    initial: InitialWeights,
    entries: Sequence[CachedSlide],
    targets: Sequence[Target],
    deadline: float,
) -> Run:
    """Validate the student's network, fit the step count to `deadline`, and save the run."""
    network = initialize_network(run, run.config, 0, initial)
    run.config.check_batch_split(1)
    validate_training(network, run.config, run.metadata.plugin)
    if not math.isinf(deadline):
        state = TrainingState(network, run.config, run.metadata.plugin)
        steps = _fit_steps_to_deadline(
            state, CropDataset(entries, run.config, run.metadata, 0), targets, deadline
        )
        run = replace(
            run, config=run.config.apply_overrides({"adapt.steps": steps, "train.steps": steps})
        )
    save_run(run)
    if network.shared_encoder:
        save_tensors(run.layout.encoder_file, network.shared_encoder.state_dict())
    return run


def _fit_steps_to_deadline(
    state: TrainingState, dataset: CropDataset, targets: Sequence[Target], deadline: float
) -> int:
    config, step_seconds = dataset.config, measure_step_seconds(state, dataset)
    labelling_steps = len(list_orientations(config.predict)) * estimate_prediction_cost(
        config.train, count_pixels(target.cached for target in targets)
    )
    # Every round but the first labels the targets. After the last, each student does so twice.
    budget = (
        _TIME_BUDGET_SHARE * (deadline - time.time()) / step_seconds
        - 2 * config.adapt.students * labelling_steps
    )
    steps = min(int(budget / (1 + labelling_steps / config.adapt.round_steps)), config.adapt.steps)
    if steps < min(_MIN_STEPS, config.adapt.steps):
        raise DeadlineExceededError
    if steps < config.adapt.steps:
        log.warning("the deadline allows %d of %d adaptation steps", steps, config.adapt.steps)
    return steps


def _store_results(run: Run, teacher_thresholds: Thresholds, targets: Sequence[Target]) -> None:
    """Store the targets' thumbnails and masks, then the thresholds, which mark the run finished."""
    pipeline, rows = Pipeline(run.config.postprocess.steps), []
    maps, adapted = predict_targets(
        EnsembleMember.load(run, devices.get_default_device()), targets, pipeline
    )
    for index, (target, probabilities) in enumerate(zip(targets, maps, strict=True)):
        slide, shape = target.slide, fit_shape_within(target.slide.shape, 512)
        copy_file(target.cached.thumbnail_file, run.layout.get_target_file(index))
        geometry = Geometry(slide.organ, shape, slide.pixel_size * slide.shape[1] / shape[1])
        masks = (
            rle.format_runs(
                pipeline.compute_intervals(values, geometry, threshold, allow_empty=True)
            )
            for values, threshold in (
                (np.load(target.teacher_file), target.threshold),
                (probabilities, adapted[target.group]),
            )
        )
        rows.append((index, slide.id, slide.organ, *shape, *masks))
    write_csv(run.layout.targets_file, TARGET_COLUMNS, rows)
    thresholds = {
        source: {organ: adapted.get((source, organ), by_organ[organ]) for organ in run.organs}
        for source, by_organ in teacher_thresholds.items()
    }
    write_json(run.layout.thresholds_file, thresholds)
