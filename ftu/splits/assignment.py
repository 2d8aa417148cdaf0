"""Assigning slides to cross-validation folds."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
from scipy.sparse import coo_array, csgraph

from ftu.config import Folds
from ftu.data.digests import compute_digest, compute_fingerprint
from ftu.data.slides import Slide
from ftu.errors import ErrorCollector, InputError, format_truncated_list
from ftu.parallel import map_collecting_errors
from ftu.runs.metadata import NO_FOLD, Donor, FoldAssignment
from ftu.splits.duplicates import find_duplicate_images


def validate_folds(folds: Sequence[int], settings: Folds) -> list[int]:
    """Return the requested `folds` in order, or all folds if none is requested."""
    if unknown := [fold for fold in folds if fold not in range(settings.count)]:
        raise InputError(
            f"the folds are 0 to {settings.count - 1}, not {format_truncated_list(unknown)}"
        )
    return sorted(set(folds) or range(settings.count))


def assign_folds(
    slides: Sequence[Slide], settings: Folds, fingerprints: Sequence[str] = ()
) -> dict[str, int]:
    """Return each id's fold: from the `fold` column, or stratified by organ.

    Slides of one donor, and slides whose `fingerprints` match, share a fold. The result does not
    depend on the order of the rows.
    """
    has_folds = slides[0].fold is not None
    donors = [
        (slide.patient if has_folds else slide.donor) if settings.by_donor else None
        for slide in slides
    ]
    groups = _group_slides(slides, donors, find_duplicate_images(fingerprints, fingerprints))
    if has_folds:
        return _validate_fold_column(groups, settings)
    if len(groups) < settings.count:
        kind = "slides" if len(groups) == len(slides) else "donors or distinct images"
        raise InputError(
            f"{len(groups)} {kind} are too few for {settings.count} folds; lower folds.count"
        )
    random.Random(settings.seed).shuffle(groups)
    groups.sort(key=lambda group: (group[0].organ, -len(group)))

    organ_counts = [Counter[str]() for _ in range(settings.count)]
    folds: dict[str, int] = {}
    for group in groups:
        organ = group[0].organ
        *_, fold = min(
            (counts[organ], counts.total(), index) for index, counts in enumerate(organ_counts)
        )
        organ_counts[fold].update(slide.organ for slide in group)
        folds |= {slide.id: fold for slide in group}
    return folds


def _group_slides(
    slides: Sequence[Slide], donors: Sequence[Hashable], duplicates: Sequence[Sequence[int]]
) -> list[list[Slide]]:
    """Return the connected components of slides linked by a donor or an image, in id order."""
    first_index: dict[Hashable, int] = {}
    edges = [
        (index, first_index.setdefault(donor, index) if donor else index)
        for index, donor in enumerate(donors)
    ]
    edges += [
        (index, other)
        for index, duplicate_indices in enumerate(duplicates)
        for other in duplicate_indices
    ]
    graph = coo_array(
        (np.ones(len(edges)), tuple(np.transpose(edges))), shape=(len(slides), len(slides))
    )
    components, groups = csgraph.connected_components(graph, directed=False)[1], defaultdict(list)
    for index in sorted(range(len(slides)), key=lambda index: slides[index].id):
        groups[components[index]].append(slides[index])
    return list(groups.values())


def _validate_fold_column(groups: Sequence[Sequence[Slide]], settings: Folds) -> dict[str, int]:
    folds = {slide.id: slide.fold or 0 for group in groups for slide in group}
    errors, numbers = ErrorCollector(), sorted(set(folds.values()))
    if numbers != list(range(len(numbers))):
        errors.append(
            f"the fold column holds {format_truncated_list(numbers)}; number the folds from 0"
        )
    elif len(numbers) != settings.count:
        errors.append(f"the fold column holds {len(numbers)} folds; set folds.count={len(numbers)}")
    errors.extend(
        f"the fold column splits ids {format_truncated_list(slide.id for slide in group)}, which "
        "are one "
        "patient or one image, so the score would be too high; put them in one fold"
        for group in groups
        if len({slide.fold for slide in group}) > 1
    )
    errors.raise_if_any()
    return folds


def build_fold_assignments(
    slides: Sequence[Slide], fold_of: Mapping[str, int]
) -> dict[str, FoldAssignment]:
    """Return the rows of `folds.csv`. A slide that `fold_of` lacks gets `NO_FOLD`."""

    def build_row(slide: Slide) -> tuple[str, FoldAssignment]:
        hashes, donor = (compute_digest(slide), compute_fingerprint(slide)), Donor.from_slide(slide)
        fold = fold_of.get(slide.id, NO_FOLD)
        return slide.id, FoldAssignment(
            slide.organ, fold, *hashes, donor.source, donor.patient_hash, donor.demographics_hash
        )

    return dict(map_collecting_errors(build_row, slides, "read"))
