"""Choosing a blend's weights for each organ, from the runs' out-of-fold predictions."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import compress, product

import numpy as np
from numpy.typing import NDArray

from ftu import rle
from ftu.competition import View
from ftu.data.resampling import average_maps, resample_mask_fraction
from ftu.data.slides import Label
from ftu.errors import InputError
from ftu.names import parse_organ
from ftu.postprocessing.curves import compute_dice_curve
from ftu.postprocessing.pipeline import Pipeline
from ftu.postprocessing.tuning import Curve, build_curve, permits_empty_mask
from ftu.runs.run import Run

BlendWeights = tuple[float, ...]
"""Each run's weight."""
GivenWeights = Mapping[str, Sequence[float]] | Iterable[str]
"""Weights by organ, or texts such as `lung=0,1`. An empty organ means all."""

_INITIAL_WEIGHT, _MAX_WEIGHT = 2, 4  # a small integer range limits overfitting


def parse_blend_weights(user_weights: GivenWeights, runs: Sequence[Run]) -> dict[str, BlendWeights]:
    """Return the weights of each organ that the user has set."""
    texts = [user_weights] if isinstance(user_weights, str) else user_weights
    pairs = (
        user_weights.items()
        if isinstance(user_weights, Mapping)
        else (
            (organ, values.split(","))
            for organ, _, values in (text.rpartition("=") for text in texts)
        )
    )
    organs, parsed = sorted({organ for run in runs for organ in run.organs}), {}
    for name, values in sorted(pairs, key=lambda pair: bool(pair[0])):  # an organ's own come last
        weights = _parse_weight_values(values, len(runs))
        for organ in [parse_organ(name)] if name else organs:
            if untrained := [run for run in compress(runs, weights) if organ not in run.organs]:
                raise InputError(f"--weights: {untrained[0].directory} was not trained on {organ}")
            parsed[organ] = weights
    return parsed


def _parse_weight_values(values: Sequence[str | float], run_count: int) -> BlendWeights:
    with suppress(TypeError, ValueError):
        weights = tuple(map(float, values))
        if len(weights) == run_count and min(weights) >= 0 and 0 < sum(weights) < math.inf:
            return weights
    raise InputError(
        f"--weights takes a number of 0 or more for each of the {run_count} runs, not all 0, "
        f"as in lung=0,1; got {values}"
    )


def mix_probabilities(
    runs: Sequence[Run], weights: BlendWeights, slide_id: str, view: View
) -> NDArray[np.float16]:
    maps = [run.results.load_probabilities(slide_id, view) for run in compress(runs, weights)]
    return average_maps(maps, list(filter(None, weights)))


class BlendWeightSearch:
    """Maximises the mean Dice over all views, at the model's pixel size and before any steps."""

    def __init__(self, runs: Sequence[Run], fixed_weights: Mapping[str, BlendWeights]) -> None:
        self._fixed_weights = fixed_weights
        self._runs, self._views = runs, min((run.views for run in runs), key=len)
        owners = {slide_id: run for run in runs for slide_id in run.slides}
        self._organs = sorted({run.slides[slide_id].organ for slide_id, run in owners.items()})
        self._samples = [
            (
                view,
                run,
                _downsample_label(label, run.results.load_probabilities(slide_id, view).shape),
            )
            for run in (runs if len(runs[0].finished_folds) > 1 else ())
            for view in self._views
            for slide_id, label in run.results.read_labels(view).items()
            if owners[slide_id] is run
        ]
        self._eligible = {organ: self._find_eligible_runs(organ) for organ in self._organs}
        self._compute_curves = cache(self._compute_uncached_curves)

    def choose_weights(self, excluded_fold: int | None) -> dict[str, BlendWeights]:
        """Return each organ's weights, chosen on the other folds, or on all folds for None."""
        score = partial(self._score_slides, excluded_fold)
        free_organs = [organ for organ in self._organs if organ not in self._fixed_weights]
        shared = _ascend_coordinates(
            partial(score, free_organs), (_INITIAL_WEIGHT,) * len(self._runs)
        )
        return {
            organ: self._fixed_weights.get(organ)
            or self._restrict_weights(organ, _ascend_coordinates(partial(score, [organ]), shared))
            for organ in self._organs
        }

    def _find_eligible_runs(self, organ: str) -> list[bool]:
        has_scores = [
            any(slide.organ == organ for slide in run.slides.values()) for run in self._runs
        ]
        is_trained = [
            scored and organ in run.organs
            for run, scored in zip(self._runs, has_scores, strict=True)
        ]
        return is_trained if any(is_trained) else has_scores

    def _restrict_weights(self, organ: str, weights: BlendWeights) -> BlendWeights:
        eligible = self._eligible[organ]
        if not any(compress(weights, eligible)):
            weights = (_INITIAL_WEIGHT,) * len(weights)
        return tuple(
            weight if is_eligible else 0
            for weight, is_eligible in zip(weights, eligible, strict=True)
        )

    def _compute_uncached_curves(
        self, organ: str, weights: BlendWeights
    ) -> list[tuple[View, Curve]]:
        curves = []
        for view, run, label in self._samples:
            if label.organ == organ:
                mixed, allow_empty = (
                    mix_probabilities(self._runs, weights, label.id, view),
                    permits_empty_mask(run, label.id, view),
                )
                dice = compute_dice_curve(mixed, label, Pipeline(), allow_empty=allow_empty)
                curves.append((view, build_curve(run, label.id, view, dice)))
        return curves

    def _score_slides(
        self, excluded_fold: int | None, organs: Iterable[str], weights: BlendWeights
    ) -> NDArray[np.float64]:
        """Return each slide's mean Dice over the views, at its organ's best threshold in each."""
        scores: list[float] = []
        for organ in organs:
            by_view = defaultdict(list)
            for view, curve in self._compute_curves(organ, self._restrict_weights(organ, weights)):
                if curve.fold != excluded_fold:
                    by_view[view].append(curve.dice)
            if by_view:
                tables = map(np.array, by_view.values())
                scores.extend(
                    np.mean([table[:, table.sum(axis=0).argmax()] for table in tables], axis=0)
                )
        return np.array(scores)


def _downsample_label(label: Label, shape: rle.Shape) -> Label:
    mask = resample_mask_fraction(label.intervals, label.shape, shape) > 127
    return label._replace(shape=shape, intervals=rle.find_intervals(mask))


def _ascend_coordinates(
    score: Callable[[BlendWeights], NDArray[np.float64]], weights: BlendWeights
) -> BlendWeights:
    """Run coordinate ascent on the integer blend weights, while the gain is significant."""
    while True:
        changes = product(range(len(weights)), range(_MAX_WEIGHT + 1))
        neighbours = (
            (*weights[:index], weight, *weights[index + 1 :]) for index, weight in changes
        )
        best = max(filter(any, neighbours), key=lambda candidate: score(candidate).sum())
        if not _is_significant(score(best) - score(weights)):
            return weights
        weights = best


def _is_significant(gains: NDArray[np.float64]) -> bool:
    """Return whether the mean gain exceeds two standard errors."""
    return len(gains) > 1 and gains.mean() > 2 * gains.std(ddof=1) / len(gains) ** 0.5
