"""Adaptation inside the submission kernel, isolated so that a failure costs no submission."""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from ftu import rle
from ftu.adaptation.adapt import adapt_runs
from ftu.adaptation.teachers import Teachers
from ftu.data.directory import read_valid_slides
from ftu.data.slides import Slide
from ftu.errors import ErrorCollector
from ftu.kaggle.kernel.jobs import PredictJob
from ftu.metrics import Overlap
from ftu.models import devices
from ftu.runs.run import Run
from ftu.splits.selection import FoldSlides, drop_relabelled_slides
from ftu.training.workers import run_in_processes

log = logging.getLogger(__name__)

_TRIAL_STEPS = 4
_MIN_AGREEMENT = 0.4  # mean Dice between the adapted masks and the teachers'
_MAX_AREA_RATIO = 2.0  # as a factor, either way
_PREDICTION_TIME_SHARE = 0.1  # of the time left


def adapt_in_subprocess(
    runs: Sequence[Run],
    job: PredictJob,
    data: Path,
    targets: Sequence[Slide],
    out: Path,
    deadline: float,
    *,
    is_trial: bool,
) -> None:
    """Train a student on each GPU. A crash, an out-of-memory kill or a hang ends only the child."""
    slides = read_valid_slides(data, "train", job.competition, ErrorCollector(), trust_table=True)
    # A bundle holds no labels, so the corrections are unavailable; the replaced labels are wrong.
    slides = drop_relabelled_slides(slides, runs)
    overrides = {"adapt.students": len(devices.list_devices())} | (job.adapt or {})
    if is_trial:
        overrides["adapt.steps"] = _TRIAL_STEPS
        slides = list({slide.organ: slide for slide in slides}.values())
    deadline -= _PREDICTION_TIME_SHARE * (deadline - time.time())
    teachers = Teachers(runs, options=job.options)
    adapt = partial(
        adapt_runs, teachers, FoldSlides(slides), {"test": targets}, out, overrides, deadline
    )
    run_in_processes([("adaptation", adapt)], [{}], kill_time=deadline)


def find_divergent_organs(
    slides: Sequence[Slide], teacher_masks: Mapping[str, str], student_masks: Mapping[str, str]
) -> dict[str, str]:
    """Return the organs whose adapted masks differ too much from the teachers', with the amount."""
    by_organ = defaultdict(list)
    for slide in slides:
        teacher_mask, student_mask = (
            rle.parse(masks[slide.id]) for masks in (teacher_masks, student_masks)
        )
        pixels = slide.shape[0] * slide.shape[1]
        dice = Overlap.from_intervals(teacher_mask, student_mask).dice
        by_organ[slide.organ].append(
            (dice, rle.area(teacher_mask) / pixels, rle.area(student_mask) / pixels)
        )
    rejected_organs = {}
    for organ, rows in by_organ.items():
        dice, old_area, new_area = map(fmean, zip(*rows, strict=True))
        smaller, larger = sorted((old_area, new_area))
        if dice < _MIN_AGREEMENT or larger > _MAX_AREA_RATIO * smaller:
            areas = f"area {old_area:.1%} to {new_area:.1%}"
            rejected_organs[organ] = f"Dice {dice:.2f} with the teachers, {areas}"
    return rejected_organs
