"""The paired difference between two recipes, with the variance of both slides and seeds."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

MIN_SLIDES, MIN_SEEDS = 8, 2
INSUFFICIENT_DATA = "too few to tell"
_MAX_SEEDS = 30

Scores = NDArray[np.float64]
"""(seeds, slides)"""


class Difference(NamedTuple):
    difference: float
    low: float
    high: float
    """The 95% interval, or NaN with too few slides or seeds."""
    verdict: str
    needs: str
    """The additional data that would give a verdict."""


def compute_paired_difference(first: Scores, second: Scores) -> Difference:
    """Return the mean of `second` - `first`, which were scored on the same slides.

    The interval is Banerjee's, in which the slide and seed variances each have their own
    Student's t. Welch's interval is too narrow with two seeds.
    """
    slide_differences = second.mean(axis=0) - first.mean(axis=0)
    mean, slide_count, seed_counts = (
        float(slide_differences.mean()),
        len(slide_differences),
        (len(first), len(second)),
    )
    requirements = {
        f"{MIN_SEEDS} seeds of each recipe": min(seed_counts) < MIN_SEEDS,
        f"{MIN_SLIDES} slides": slide_count < MIN_SLIDES,
    }
    if unmet := [text for text, is_unmet in requirements.items() if is_unmet]:
        return Difference(
            mean, math.nan, math.nan, INSUFFICIENT_DATA, f"at least {' and '.join(unmet)}"
        )
    slide_margin = _compute_margin(
        float(slide_differences.var(ddof=1)) / slide_count, slide_count - 1
    )
    seed_squares = sum(len(scores) * scores.mean(axis=1).var() for scores in (first, second))
    seed_variance = float(seed_squares / (sum(seed_counts) - 2))

    def compute_seed_margin(first_count: int, second_count: int) -> float:
        return _compute_margin(
            seed_variance * (1 / first_count + 1 / second_count), first_count + second_count - 2
        )

    margin = math.hypot(slide_margin, seed_margin := compute_seed_margin(*seed_counts))
    if abs(mean) > margin:
        return Difference(mean, mean - margin, mean + margin, "better" if mean > 0 else "worse", "")
    needs = (
        "more slides"
        if slide_margin > seed_margin
        else f"more than {_MAX_SEEDS} seeds of each recipe"
    )
    for count in range(min(seed_counts) + 1, _MAX_SEEDS + 1):
        if math.hypot(slide_margin, compute_seed_margin(count, count)) < abs(mean):
            needs = f"about {count} seeds of each recipe"
            break
    return Difference(mean, mean - margin, mean + margin, "within noise", needs)


def _compute_margin(variance: float, degrees_of_freedom: int) -> float:
    return math.sqrt(variance) * stdtrit(degrees_of_freedom, 0.975)
