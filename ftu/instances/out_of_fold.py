"""A run's out-of-fold units: their counts, and the verifier that is fitted to them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean, median
from typing import NamedTuple, Self

import numpy as np
import tifffile
from numpy.typing import NDArray

from ftu.data.images.files import read_image
from ftu.data.labels.units import UnitMap, read_labelled_units
from ftu.data.resampling import resample_mask_fraction
from ftu.data.slides import Label
from ftu.files import wrap_read_errors
from ftu.instances.features import PEAK_COLUMN, Candidates, describe_units
from ftu.instances.splitting import split_units
from ftu.instances.verifier import Examples, Verifier
from ftu.metrics import ObjectCounts
from ftu.parallel import map_collecting_errors
from ftu.postprocessing.pipeline import constrain_to_mask
from ftu.postprocessing.thresholds import read_thresholds, resolve_threshold_source
from ftu.runs.run import Run

_THUMBNAIL_SIDE = 512
_CUTOFFS = np.arange(0, 20) / 20


class SlideUnits(NamedTuple):
    """One slide's predicted units. Areas are in pixels of its unit grid."""

    organ: str
    fold: int
    counts: ObjectCounts
    candidates: Candidates
    areas: NDArray[np.int64]
    overlaps: NDArray[np.int64]
    """Each unit's overlap with the labelled units."""
    true_area: int

    def compute_dice(self, is_kept: NDArray[np.bool_]) -> float:
        total = self.areas[is_kept].sum() + self.true_area
        return float(2 * self.overlaps[is_kept].sum() / total) if total else 1.0


class RuleOutcome(NamedTuple):
    """The effect of a rule for dropping units, with its cut-off tuned on the other folds."""

    dice: float
    false_units: int
    true_units: int


@dataclass(frozen=True)
class RunUnits:
    run: Run
    slides: dict[str, SlideUnits]
    pixel_size: float
    """The median pixel size of the run's thumbnails, from which patches are extracted."""

    @classmethod
    def from_run(cls, run: Run) -> Self:
        labels = run.results.read_labels()
        # The stored masks stand in for the steps, so that no plugin has to be executed here.
        masks = run.results.read_masks(labels) if run.config.postprocess.steps else {}
        thresholds = {fold: read_thresholds(run, fold) for fold in run.finished_folds}
        pixel_size = median(
            label.pixel_size * max(max(label.shape) / _THUMBNAIL_SIDE, 1)
            for label in labels.values()
        )

        def extract_units(label: Label) -> tuple[str, SlideUnits]:
            slide, image = run.slides[label.id], read_image(run.layout.get_thumbnail_file(label.id))
            values = probabilities = run.results.load_probabilities(label.id).astype(np.float32)
            source = resolve_threshold_source(thresholds[slide.fold], slide.data_source)
            threshold = thresholds[slide.fold][source].get(
                label.organ, run.config.predict.threshold
            )
            if label.id in masks:
                mask = resample_mask_fraction(masks[label.id], label.shape, values.shape) > 127
                values = constrain_to_mask(values, mask, threshold)
            units, truth = (
                split_units(values, label, threshold, run.config.predict),
                _load_labelled_units(run, label),
            )
            thumbnail_pixel_size = label.pixel_size * label.shape[1] / image.shape[1]
            candidates = describe_units(
                image, thumbnail_pixel_size, pixel_size, units, probabilities
            )
            areas = np.bincount(units.ravel())
            overlaps = np.bincount(units[truth > 0], minlength=len(areas))
            counts = ObjectCounts.from_unit_maps(truth, units)
            return label.id, SlideUnits(
                label.organ,
                slide.fold,
                counts,
                candidates,
                areas[1:],
                overlaps[1:],
                int(overlaps.sum()),
            )

        return cls(
            run,
            dict(map_collecting_errors(extract_units, list(labels.values()), "units")),
            pixel_size,
        )

    def fit_verifier(self, excluded_fold: int | None = None) -> Verifier | None:
        """Fit a verifier to the candidates of every fold except `excluded_fold`."""
        columns = [
            (
                *slide.candidates,
                np.full(len(slide.areas), self.run.metadata.classes.index(slide.organ)),
                np.full(len(slide.areas), slide.fold),
                slide.overlaps > 0,
            )
            for slide in self.slides.values()
        ]
        examples = Examples(*map(np.concatenate, zip(*columns, strict=True)))
        return Verifier.fit(examples.select(examples.folds != excluded_fold), self.pixel_size)

    def compare_rules(self) -> dict[str, RuleOutcome]:
        """Score keeping every unit, dropping low peaks, and dropping by the verifier.

        The result is empty if there are too few folds or false units to cross-fit.
        """
        verifiers = {
            fold: verifier
            for fold in self.run.finished_folds
            if (verifier := self.fit_verifier(fold))
        }
        if len(verifiers) < len(self.run.finished_folds):
            return {}

        def predict_confidence(slide: SlideUnits) -> NDArray[np.float64]:
            organ = self.run.metadata.classes.index(slide.organ)
            return verifiers[slide.fold].predict_confidence(slide.candidates, organ)

        return {
            "Keep every unit": self._score_rule(lambda slide: np.ones(len(slide.areas))),
            "Drop low peaks": self._score_rule(
                lambda slide: slide.candidates.features[:, PEAK_COLUMN]
            ),
            "Verifier": self._score_rule(predict_confidence, cutoffs=np.array([0.5])),
        }

    def _score_rule(
        self,
        confidence: Callable[[SlideUnits], NDArray[np.floating]],
        cutoffs: NDArray[np.floating] = _CUTOFFS,
    ) -> RuleOutcome:
        slides = list(self.slides.values())
        # The best unit always stays, as in a submission.
        is_kept = [
            [(scores >= cutoff) | (scores == scores.max(initial=0)) for cutoff in cutoffs]
            for scores in map(confidence, slides)
        ]
        dice = np.array(
            [
                list(map(slide.compute_dice, selections))
                for slide, selections in zip(slides, is_kept, strict=True)
            ]
        )
        folds = np.array([slide.fold for slide in slides])
        best = [int(dice[folds != fold].sum(axis=0).argmax()) for fold in folds]
        is_true_unit = np.concatenate(
            [
                slide.overlaps[selections[index]] > 0
                for slide, selections, index in zip(slides, is_kept, best, strict=True)
            ]
        )
        mean = fmean(selections[index] for selections, index in zip(dice, best, strict=True))
        return RuleOutcome(mean, int((~is_true_unit).sum()), int(is_true_unit.sum()))


def _load_labelled_units(run: Run, label: Label) -> UnitMap:
    """Return the units that the run stored, or else the label's connected components."""
    if not (path := run.layout.get_units_file(label.id)).exists():
        return read_labelled_units(label)
    with wrap_read_errors(path):
        return tifffile.imread(path)


def load_or_fit_verifier(run: Run) -> Verifier | None:
    """Return the run's verifier, fitting and caching it on first use. Scoring deletes the cache."""
    layout = run.layout
    if layout.verifier_file.exists():
        return Verifier.load(layout.verifier_file)
    can_fit = run.has_score and len(run.finished_folds) > 1 and layout.get_labels_file().exists()
    if verifier := (RunUnits.from_run(run).fit_verifier() if can_fit else None):
        with suppress(OSError):  # the run may be read-only
            verifier.save(layout.verifier_file)
    return verifier


def inherit_verifier(run: Run, sources: Sequence[Run]) -> None:
    """Give a run without held-out slides the first verifier of `sources` that has its classes."""
    for source in sources:
        is_compatible = source.metadata.classes == run.metadata.classes
        if (
            is_compatible
            and not run.layout.verifier_file.exists()
            and (verifier := load_or_fit_verifier(source))
        ):
            verifier.save(run.layout.verifier_file)
