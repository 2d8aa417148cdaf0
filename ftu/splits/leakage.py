"""Checks that no slide is scored by a network that was trained on it, its copy or its donor."""

import logging
from collections.abc import Mapping, Sequence
from itertools import combinations, compress
from pathlib import Path
from typing import Any

from ftu.data.digests import (
    compute_digest,
    compute_fingerprint,
    fingerprint_image,
    get_image_digest,
)
from ftu.data.images.files import read_image
from ftu.data.slides import Slide
from ftu.errors import InputError, format_truncated_list
from ftu.parallel import map_collecting_errors
from ftu.runs.metadata import NO_FOLD, Donor, FoldAssignment
from ftu.runs.requirements import require_cross_validated
from ftu.runs.run import Run
from ftu.splits.donors import match_donors
from ftu.splits.duplicates import find_duplicate_images

log = logging.getLogger(__name__)


def find_holdout_folds(run: Run, slides: Sequence[Slide]) -> dict[str, int]:
    """Return the fold that held out each slide that `run` knows by its image or its donor.

    The fold is `NO_FOLD` if every network was trained on that image or donor.
    """
    parts = (run, *run.parts)
    known_images = [
        (fingerprint, NO_FOLD) for part in parts for fingerprint in part.metadata.extra_fingerprints
    ]
    known_images += [
        (fingerprint, run.slides[slide_id].fold)
        for slide_id, fingerprint in _read_fingerprints(run).items()
    ]
    # Format 1 identified extra slides by their file hashes alone.
    known_files = {
        get_image_digest(digest): NO_FOLD
        for part in parts
        for digest in part.metadata.extra_slide_digests
    }
    known_files |= {get_image_digest(slide.digest): slide.fold for slide in run.slides.values()}
    known_donors = _list_donor_folds(run) if run.config.folds.by_donor else []

    fingerprints = map_collecting_errors(compute_fingerprint, slides, "read")
    image_matches = find_duplicate_images(
        fingerprints, [fingerprint for fingerprint, _ in known_images]
    )
    donor_matches = match_donors(
        list(map(Donor.from_slide, slides)), [donor for donor, _ in known_donors]
    )
    holdout_folds = {}
    for slide, image_indices, donor_indices in zip(
        slides, image_matches, donor_matches, strict=True
    ):
        folds = {known_images[index][1] for index in image_indices}
        if (image_digest := get_image_digest(compute_digest(slide))) in known_files:
            folds.add(known_files[image_digest])
        # The run's own slide keeps its fold, even if the user's fold column splits its donor.
        if folds := folds or {known_donors[index][1] for index in donor_indices}:
            holdout_folds[slide.id] = folds.pop() if len(folds) == 1 else NO_FOLD
    return holdout_folds


def select_evaluation_folds(run: Run, slides: Sequence[Slide]) -> dict[str, int]:
    """Return the fold that must predict each slide known to `run`. Raise if it has none."""
    folds = find_holdout_folds(run, slides)
    usable_folds = run.finished_folds if run.metadata.kind == "folds" else []
    if leaked := [slide_id for slide_id, fold in folds.items() if fold not in usable_folds]:
        raise InputError(
            f"{run.directory} was fitted to ids {format_truncated_list(leaked)}, or to other "
            "slides "
            "of their donors, so its score would be too high"
        )
    if folds:
        log.info(
            "%d slides are in the training set of %s, or share a donor with it; each is predicted "
            "by its holdout fold",
            *(len(folds), run.directory),
        )
    return folds


def select_initial_folds(
    initial_run: Run, held_out: Mapping[int, Sequence[Slide]]
) -> dict[int, int]:
    """Return, for each fold, a fold of `initial_run` that held out the same slides."""
    known = find_holdout_folds(
        initial_run, [slide for slides in held_out.values() for slide in slides]
    )
    finished, initial_folds = initial_run.finished_folds, {}
    for fold, slides in held_out.items():
        ids = [slide.id for slide in slides if slide.id in known]
        required = {known[slide_id] for slide_id in ids} or {finished[fold % len(finished)]}
        if len(required) > 1 or not required <= set(finished):
            raise InputError(
                f"train.init_from: no finished fold of {initial_run.directory} held out all of "
                "fold "
                f"{fold}'s slides ({format_truncated_list(ids, max_count=3)}), so the score would "
                "be too high; "
                "start from a run with the same [folds]"
            )
        initial_folds[fold] = required.pop()
    return initial_folds


def describe_extra_training_data(
    slides: Mapping[str, FoldAssignment], extra_slides: Sequence[Slide], ancestors: Sequence[Run]
) -> dict[str, Any]:
    """Return `RunMetadata`'s fingerprints and donors of the training data outside `slides`.

    That data is `extra_slides`, and whatever the `ancestors` were trained on.
    """
    fingerprints, donors = (
        set(map(compute_fingerprint, extra_slides)),
        set(map(Donor.from_slide, extra_slides)),
    )
    for run in ancestors:
        fingerprints.update(
            _read_fingerprints(run).values(),
            *(part.metadata.extra_fingerprints for part in (run, *run.parts)),
        )
        donors.update(donor for donor, _ in _list_donor_folds(run))
    all_images, all_donors = (
        sorted(fingerprints),
        sorted(donor for donor in donors if donor.patient_hash or donor.demographics_hash),
    )
    image_matches = find_duplicate_images(
        all_images, [slide.fingerprint for slide in slides.values()]
    )
    donor_matches = match_donors(all_donors, [slide.donor for slide in slides.values()])
    return {
        "extra_fingerprints": list(
            compress(all_images, (not indices for indices in image_matches))
        ),
        "extra_donors": list(compress(all_donors, (not indices for indices in donor_matches))),
    }


def check_no_scored_duplicates(
    scored: Sequence[Slide], extra: Sequence[Slide], directory: Path
) -> None:
    fingerprints = map_collecting_errors(compute_fingerprint, extra, "read")
    matches = find_duplicate_images(fingerprints, list(map(compute_fingerprint, scored)))
    if ids := [slide.id for slide in compress(extra, matches)]:
        raise InputError(
            f"ids {format_truncated_list(ids)} of {directory} are also among the slides that are "
            "scored; "
            "remove them, or give their masks to --relabel"
        )


def drop_held_out_donors(extra: Sequence[Slide], held_out: Sequence[Slide]) -> list[Slide]:
    """Return the `extra` slides whose donor has no `held_out` slide, as if all shared one table."""
    matches = match_donors(
        list(map(Donor.from_slide, extra)),
        list(map(Donor.from_slide, held_out)),
        across_sources=True,
    )
    return [slide for slide, indices in zip(extra, matches, strict=True) if not indices]


def require_same_folds(
    runs: Sequence[Run], purpose: str, *, allow_other_organs: bool = False
) -> None:
    """Require cross-validated runs with the same slides, folds and finished folds.

    With `allow_other_organs`, two runs are compared only on the organs that both scored.
    """

    def describe_folds(run: Run, other: Run) -> object:
        other_organs = {slide.organ for slide in other.slides.values()}
        slides = {
            slide_id: (slide.organ, slide.fold, slide.digest)
            for slide_id, slide in run.slides.items()
            if not allow_other_organs or slide.organ in other_organs or slide_id in other.slides
        }
        return slides, run.folds, run.finished_folds, run.competition

    for run in runs:
        require_cross_validated(run, purpose)
    for first, second in combinations(runs, 2):
        if describe_folds(first, second) != describe_folds(second, first):
            raise InputError(
                f"{first.directory} and {second.directory} differ in slides, folds or finished "
                f"folds; {purpose} needs runs that agree"
            )


def require_training_data(run: Run, slides: Sequence[Slide]) -> list[Slide]:
    """Return the run's own slides from `slides`, or raise if any is missing or has changed."""
    run_slides = [slide for slide in slides if slide.id in run.slides]
    digests = dict(
        map_collecting_errors(lambda slide: (slide.id, compute_digest(slide)), run_slides, "read")
    )
    if changed := [
        slide_id for slide_id, slide in run.slides.items() if digests.get(slide_id) != slide.digest
    ]:
        raise InputError(
            f"{run.directory} was trained on other data: ids {format_truncated_list(changed)} "
            "differ"
        )
    return run_slides


def _list_donor_folds(run: Run) -> list[tuple[Donor, int]]:
    extra = [(donor, NO_FOLD) for part in (run, *run.parts) for donor in part.metadata.extra_donors]
    return [*extra, *((slide.donor, slide.fold) for slide in run.slides.values())]


def _read_fingerprints(run: Run) -> dict[str, str]:
    """Return the fingerprints by id. Format 1 stored none, so they come from its thumbnails."""
    thumbnails = {slide_id: run.layout.get_thumbnail_file(slide_id) for slide_id in run.slides}
    return {
        slide_id: slide.fingerprint or fingerprint_image(read_image(thumbnails[slide_id]))
        for slide_id, slide in run.slides.items()
        if slide.fingerprint or thumbnails[slide_id].exists()
    }
