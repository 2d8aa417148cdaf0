"""Tuning thresholds on out-of-fold probabilities."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ftu.competition import Competition, View
from ftu.data.slides import Label
from ftu.parallel import map_in_threads
from ftu.postprocessing.curves import CANDIDATE_THRESHOLDS, compute_dice_curve
from ftu.postprocessing.pipeline import Pipeline
from ftu.runs.run import Run

Thresholds = dict[str, dict[str, Annotated[float, Field(gt=0, lt=1)]]]
"""For each source, the base source first, a threshold for each organ."""
ProbabilityLoader = Callable[[str, View], NDArray[Any]]
"""Returns a slide's out-of-fold probabilities, given its id."""

_DICE_TOLERANCE = 0.01
_PRIOR_SLIDE_COUNT = 10  # the weight of the mean over all organs


class Curve(NamedTuple):
    """One slide's Dice at each candidate threshold."""

    organ: str
    source: str
    """The source whose threshold applies to the slide in this view."""
    fold: int
    dice: NDArray[np.float64]


def get_view_source(run: Run, slide_id: str, view: View) -> str | None:
    """Return the source as which a slide is predicted: its own, or the simulated one."""
    return (
        run.competition.private_source
        if view == "simulated"
        else run.slides[slide_id].data_source or None
    )


def permits_empty_mask(run: Run, slide_id: str, view: View) -> bool:
    slide = run.slides[slide_id]
    # Formats 1 and 2 stored no source, and scored every slide as the base source.

    source = get_view_source(run, slide_id, view) or (
        None if run.metadata.has_sources else run.competition.base_source
    )
    return run.competition.permits_empty(slide.organ, source)


def build_curve(run: Run, slide_id: str, view: View, dice: NDArray[np.float64]) -> Curve:
    slide, source = run.slides[slide_id], get_view_source(run, slide_id, view)
    return Curve(slide.organ, run.competition.resolve_source(source), slide.fold, dice)


def find_near_optimal_thresholds(curves: Sequence[Curve], organ: str) -> list[float]:
    """Return the thresholds near the organ's best Dice, shrunk towards the mean of all organs."""
    if not (organ_curves := [curve.dice for curve in curves if curve.organ == organ]):
        return []
    prior = np.mean([curve.dice for curve in curves], axis=0)
    mean = np.mean(organ_curves + [prior] * _PRIOR_SLIDE_COUNT, axis=0)
    return np.compress(mean >= mean.max() - _DICE_TOLERANCE, CANDIDATE_THRESHOLDS).tolist()


def tune_thresholds(
    curves: Mapping[View, Sequence[Curve]],
    organs: Iterable[str],
    default: float,
    competition: Competition,
) -> Thresholds:
    """Return each source's threshold for each organ.

    A source with real slides of the organ takes the median near-optimal threshold on those slides,
    since the exact peak is mostly noise. Without any, the base source is tuned on all sources'
    slides, or takes `default`. Any other source takes the lowest near-optimal threshold of its
    simulated slides, clipped to its bounds; or, without those, the midpoint of its bounds.
    """
    plain, simulated = curves.get("plain", []), curves.get("simulated", [])
    thresholds: Thresholds = {source: {} for source in competition.sources}
    for organ, (name, source) in product(organs, competition.sources.items()):
        candidates = find_near_optimal_thresholds(
            [curve for curve in plain if curve.source == name], organ
        )
        if name == competition.base_source:
            candidates = candidates or find_near_optimal_thresholds(plain, organ) or [default]
        if candidates:
            thresholds[name][organ] = candidates[len(candidates) // 2]
            continue
        low, high = source.compute_threshold_bounds(
            organ, thresholds[competition.base_source][organ]
        )
        candidates = find_near_optimal_thresholds(
            [curve for curve in simulated if curve.source == name], organ
        )
        thresholds[name][organ] = (
            min(max(candidates[0], low), high) if candidates else round((low + high) / 2, 3)
        )
    return thresholds


class ThresholdTuner:
    """Cross-fits a run's thresholds.

    A blend passes `loaders`: for each fold, the mixture whose weights were chosen without that
    fold, and under None the mixture chosen on all folds.
    """

    def __init__(
        self, run: Run, loaders: Mapping[int | None, ProbabilityLoader] | None = None
    ) -> None:
        self._run, self._folds = run, run.finished_folds
        self.pipeline = Pipeline(run.config.postprocess.steps)
        self.labels = {view: run.results.read_labels(view) for view in run.views}
        self.loaders = loaders or dict.fromkeys(
            [*self._folds, None], run.results.load_probabilities
        )
        self.compute_curves = cache(self._compute_curves)

    def tune_without_fold(self, excluded_fold: int | None) -> Thresholds:
        """Return the thresholds tuned on the other folds, or on all folds for None."""
        run, curves = self._run, {}
        # A single fold is scored at the fixed thresholds, so it must predict with them too.
        for view in run.views if len(self._folds) > 1 else ():
            curves[view] = [
                curve
                for curve in self.compute_curves(self.loaders[excluded_fold], view).values()
                if curve.fold != excluded_fold
                and curve.organ in run.metadata.fold_organs[curve.fold]
            ]
        scored_organs = (
            [] if excluded_fold is None else [slide.organ for slide in run.slides.values()]
        )
        organs = sorted({*run.organs, *scored_organs})
        return tune_thresholds(curves, organs, run.config.predict.threshold, run.competition)

    def _compute_curves(self, load: ProbabilityLoader, view: View) -> dict[str, Curve]:
        def compute_curve(label: Label) -> Curve:
            allow_empty = permits_empty_mask(self._run, label.id, view)
            dice = compute_dice_curve(
                load(label.id, view), label, self.pipeline, allow_empty=allow_empty
            )
            return build_curve(self._run, label.id, view, dice)

        labels = self.labels[view]
        return dict(
            zip(
                labels,
                map_in_threads(compute_curve, list(labels.values()), "thresholds"),
                strict=True,
            )
        )
