"""Selecting each fold's training slides. Scoring always uses the official slides and labels."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ftu.competition import Competition
from ftu.config import Config
from ftu.data.digests import compute_digest, get_image_digest
from ftu.data.directory import read_slides
from ftu.data.slides import Slide, replace_labels
from ftu.data.tables import read_ids
from ftu.errors import InputError, format_truncated_list
from ftu.parallel import map_collecting_errors
from ftu.runs.run import Run
from ftu.splits.leakage import check_no_scored_duplicates, drop_held_out_donors
from ftu.splits.pseudo_labels import select_fold_labels


@dataclass(frozen=True)
class ExtraData:
    directories: Sequence[Path] = ()
    """Further data directories, labelled by people or by `ftu pseudo-label`."""
    relabel: Path | None = None
    """An `id,rle` table that replaces the masks of some official slides."""


@dataclass(frozen=True)
class FoldSlides:
    official: Sequence[Slide]
    extra: Sequence[Slide] = ()
    held_out: Sequence[Slide] = ()

    @property
    def train_slides(self) -> list[Slide]:
        return [*self.official, *self.extra]


def select_fold_slides(
    slides: Sequence[Slide],
    fold_of: Mapping[str, int],
    folds: Iterable[int],
    config: Config,
    extra_data: ExtraData,
    competition: Competition,
) -> list[FoldSlides]:
    """Return the slides of each of `folds`. With an empty `fold_of`, none is held out."""
    excluded = set(config.train.exclude)
    if unknown := sorted(excluded - {slide.id for slide in slides}):
        raise InputError(
            f"train.exclude names ids that train.csv lacks: {format_truncated_list(unknown)}"
        )
    if unknown := sorted(set(config.train.organs) - {slide.organ for slide in slides}):
        raise InputError(
            f"train.organs names organs that train.csv lacks: {format_truncated_list(unknown)}"
        )
    relabelled = (
        replace_labels(slides, extra_data.relabel, competition) if extra_data.relabel else slides
    )
    extras = {
        path: _filter_organs(read_slides(path, "train"), config) for path in extra_data.directories
    }
    for directory, extra in extras.items():
        check_no_scored_duplicates(slides, extra, directory)
    selections = []
    for fold in folds:
        held_out = [
            slide for slide in _filter_organs(slides, config) if fold_of.get(slide.id) == fold
        ]
        official = [
            slide
            for slide in _filter_organs(relabelled, config)
            if fold_of.get(slide.id) != fold and slide.id not in excluded
        ]
        extra = [slide for item in extras.items() for slide in select_fold_labels(*item, held_out)]
        extra = drop_held_out_donors(extra, held_out) if config.folds.by_donor else extra
        if not official and not extra:
            raise InputError(f"fold {fold} has no training slide; see train.exclude and [folds]")
        if fold_of and not held_out:
            raise InputError(
                f"fold {fold} has no slide of train.organs to score; lower folds.count"
            )
        selections.append(FoldSlides(official, extra, held_out))
    return selections


def require_extra_data(
    runs: Sequence[Run], extra_data: ExtraData, competition: Competition
) -> None:
    """Raise unless `extra_data` covers every extra and relabelled image that `runs` trained on."""
    relabelled_ids = set(read_ids(extra_data.relabel, competition)) if extra_data.relabel else set()
    extra_slides = [
        slide for path in extra_data.directories for slide in read_slides(path, "train")
    ]
    provided = set(
        map(get_image_digest, map_collecting_errors(compute_digest, extra_slides, "read"))
    )
    for run in runs:
        for part in run.parts or [run]:
            relabelled = {
                get_image_digest(slide.digest)
                for slide_id, slide in part.slides.items()
                if slide_id in relabelled_ids
            }
            if (
                missing := set(map(get_image_digest, part.metadata.extra_slide_digests))
                - provided
                - relabelled
            ):
                raise InputError(
                    f"{run.directory} was trained with --extra or --relabel, and {len(missing)} of "
                    "those slides are missing here; pass them again"
                )


def drop_relabelled_slides(slides: Sequence[Slide], runs: Sequence[Run]) -> list[Slide]:
    """Return `slides` without those whose official label one of `runs` replaced."""
    parts = [part for run in runs for part in run.parts or [run]]
    replaced = {
        get_image_digest(digest) for part in parts for digest in part.metadata.extra_slide_digests
    }
    return [
        slide
        for slide in slides
        if not replaced or get_image_digest(compute_digest(slide)) not in replaced
    ]


def _filter_organs(slides: Sequence[Slide], config: Config) -> list[Slide]:
    return [
        slide for slide in slides if slide.organ in config.train.organs or not config.train.organs
    ]
