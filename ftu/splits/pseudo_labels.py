"""Choosing, for each fold, the pseudo-labels of a teacher that held out the same slides."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ftu.data.digests import compute_digest, get_image_digest
from ftu.data.slides import Slide, replace_labels
from ftu.data.tables import index_by_id, read_table
from ftu.errors import InputError
from ftu.files import read_json
from ftu.runs.run import Run

TEACHERS_FILE = "teachers.json"


def get_pseudo_label_file(directory: Path, fold: int | None) -> Path:
    return directory / ("labels_all_folds.csv" if fold is None else f"labels_fold_{fold}.csv")


def list_held_out_images(run: Run) -> dict[int, list[str]]:
    """Return the content of `TEACHERS_FILE`: each finished fold's held-out image digests."""
    return {
        fold: sorted(
            get_image_digest(slide.digest) for slide in run.slides.values() if slide.fold == fold
        )
        for fold in run.finished_folds
    }


def select_fold_labels(
    directory: Path, slides: list[Slide], held_out: Sequence[Slide]
) -> list[Slide]:
    """Return `directory`'s slides as labelled by a teacher that was not trained on `held_out`.

    A mask that the user has edited in `train.csv` is used for every fold.
    """
    if not held_out or not (directory / TEACHERS_FILE).exists():
        return slides
    teachers = read_json(directory / TEACHERS_FILE, dict[int, set[str]])
    required = {get_image_digest(compute_digest(slide)) for slide in held_out}
    if not (folds := [fold for fold, digests in teachers.items() if digests >= required]):
        raise InputError(
            f"the teachers of {directory} did not hold out the same slides as this run's folds, so "
            "its labels would leak; make them with a finished run of the same data and [folds]"
        )
    if not (path := get_pseudo_label_file(directory, None)).exists():
        raise InputError(
            f"{path} is missing, so edited masks cannot be identified; run pseudo-label again"
        )
    original = index_by_id(read_table(path, ("rle",)), "intervals")
    unedited = [
        slide
        for slide in slides
        if slide.id in original and np.array_equal(original[slide.id], slide.intervals)
    ]
    relabelled = replace_labels(unedited, get_pseudo_label_file(directory, folds[0]), complete=True)
    by_id = {slide.id: slide for slide in relabelled}
    return [by_id.get(slide.id, slide) for slide in slides]
