"""Each threshold in use, with its Dice, its bounds and what a bound costs."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ftu.competition import View
from ftu.postprocessing.curves import CANDIDATE_THRESHOLDS
from ftu.postprocessing.thresholds import list_threshold_organs, select_threshold
from ftu.postprocessing.tuning import Curve, Thresholds, find_near_optimal_thresholds
from ftu.runs.run import Run

COSTLY_DICE_LOSS = 0.03


class ThresholdRow(NamedTuple):
    organ: str
    source: str
    view: View
    used: float
    mean_curve: NDArray[np.float64]
    """The mean Dice at each candidate threshold."""
    bounds: tuple[float, float] | None = None
    """The range of a threshold that is tuned on simulated slides."""
    active_bound: str = "none"
    """`lower` or `upper` if that bound clipped the threshold."""

    @property
    def used_dice(self) -> float:
        return float(np.interp(self.used, CANDIDATE_THRESHOLDS, self.mean_curve))

    @property
    def best(self) -> float:
        return CANDIDATE_THRESHOLDS[int(self.mean_curve.argmax())]

    @property
    def best_dice(self) -> float:
        return float(self.mean_curve.max())

    @property
    def is_costly(self) -> bool:
        return self.active_bound != "none" and self.best_dice - self.used_dice >= COSTLY_DICE_LOSS

    def describe_cost(self) -> str:
        return (
            f"the {self.active_bound} bound holds {self.source}.{self.organ} at {self.used:g}, "
            f"which costs {self.best_dice - self.used_dice:.2f} of simulated Dice; to override "
            f"it, predict or bundle with --threshold {self.source}.{self.organ}={self.best:g}"
        )


def list_threshold_rows(
    run: Run, thresholds: Thresholds, curves: Mapping[View, Sequence[Curve]], *, is_tuned: bool
) -> list[ThresholdRow]:
    """Return a row for each organ and source, from the view that its threshold was tuned in."""
    rows = []
    for organ, source in product(list_threshold_organs(thresholds), thresholds):
        for view in run.views:
            source_curves = [curve for curve in curves[view] if curve.source == source]
            if not (dice := [curve.dice for curve in source_curves if curve.organ == organ]):
                continue
            row = ThresholdRow(
                organ, source, view, thresholds[source][organ], np.mean(dice, axis=0)
            )
            if view == "simulated" and is_tuned:
                low, high = run.competition.sources[source].compute_threshold_bounds(
                    organ, select_threshold(thresholds, organ, None)
                )
                unbounded = find_near_optimal_thresholds(source_curves, organ)[0]
                active = "lower" if unbounded < low else "upper" if unbounded > high else "none"
                row = row._replace(bounds=(low, high), active_bound=active)
            rows.append(row)
            break
    return rows
