"""Finishing within a time limit, by dropping TTA and then models."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from ftu.data.slides import Slide
from ftu.inference.members import EnsembleMember
from ftu.inference.predictor import Predictor

log = logging.getLogger(__name__)

# Throughput is measured over this share of the remaining time, so that warm-up has no effect.
_MIN_MEASUREMENT_SHARE = 0.02
_HEADROOM = 1.05


def build_fallbacks(predictor: Predictor) -> list[Predictor]:
    """Return `predictor`, then successively cheaper predictors that cover all its organs."""
    members = [member.disable_tta() for member in predictor.members]
    fallbacks = [predictor]
    while members:
        if estimate_cost(reduced_predictor := replace(predictor, members=members)) < estimate_cost(
            fallbacks[-1]
        ):
            fallbacks.append(reduced_predictor)
        members = _drop_network(members)
    return fallbacks


def _drop_network(members: Sequence[EnsembleMember]) -> list[EnsembleMember]:
    """Remove one fold or, failing that, one run. Return [] if no organ would stay covered."""
    for largest in sorted(members, key=lambda member: len(member.networks))[::-1]:
        smaller = replace(
            largest, networks=largest.networks[:-1], trained_organs=largest.trained_organs[:-1]
        )
        if smaller.organs == largest.organs and largest.networks[0].shared_encoder is None:
            return [smaller if member is largest else member for member in members]
    for redundant in reversed(members):
        remaining = [member for member in members if member is not redundant]
        if redundant.organs <= {organ for member in remaining for organ in member.organs}:
            return remaining
    return []


def estimate_cost(predictor: Predictor) -> float:
    """Return the number of pixels passed through a network per square micron."""
    return sum(
        _count_forward_passes(member)
        * len(member.orientations)
        * (zoom / member.config.model.finest_pixel_size) ** 2
        for member in predictor.members
        for zoom in member.config.predict.scales
    )


def _count_forward_passes(member: EnsembleMember) -> int:
    """Count a shared encoder as one pass, since the folds' decoders are cheap."""
    return len(member.networks) if member.networks[0].shared_encoder is None else 1


def _compute_area(slide: Slide) -> float:
    return slide.shape[0] * slide.shape[1] * slide.pixel_size**2


class TimeBudget:
    """Selects the fallback level at which `slides` are predicted before `deadline`."""

    def __init__(
        self,
        costs: Sequence[float],
        slides: Sequence[Slide],
        deadline: float,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.level = 0
        self._costs, self._deadline, self._clock = costs, deadline, clock
        self._remaining_area = sum(map(_compute_area, slides))
        self._measurement_start = clock(), self._remaining_area

    def record_slide(self, slide: Slide) -> None:
        self._remaining_area -= _compute_area(slide)
        now, (start_time, start_area) = self._clock(), self._measurement_start
        remaining_seconds = self._deadline - now
        if now - start_time < _MIN_MEASUREMENT_SHARE * remaining_seconds:
            return
        self._measurement_start = now, self._remaining_area
        projected_seconds = (
            _HEADROOM
            * (now - start_time)
            * self._remaining_area
            / (start_area - self._remaining_area)
        )
        start, max_level = self.level, len(self._costs) - 1
        feasible_levels = (
            level
            for level in range(start, max_level)
            if projected_seconds * self._costs[level] / self._costs[start] <= remaining_seconds
        )
        self.level = next(feasible_levels, max_level)
        if self.level != start:
            share = 100 * self._costs[self.level] / self._costs[0]
            log.warning(
                "to meet the deadline, dropping TTA and then models: %.0f%% of the cost remains",
                share,
            )
