from types import SimpleNamespace

import pytest

from ftu.inference.predictor import Predictor
from ftu.kaggle.kernel.time_budget import TimeBudget, build_fallbacks


def test_fallbacks_drop_tta_then_folds_then_runs(run):
    fallbacks = build_fallbacks(Predictor.load(run, run))
    assert [len(level.members[0].orientations) for level in fallbacks] == [4, 1, 1, 1, 1, 1, 1]
    counts = [[len(member.networks) for member in level.members] for level in fallbacks]
    assert counts == [[3, 3], [3, 3], [3, 2], [2, 2], [2, 1], [1, 1], [1]]


@pytest.mark.parametrize(
    ("limit", "last_level"), [(30_000, 0), (15_000, 1), (5_000, 2), (3_000, 3)]
)
def test_the_time_budget_selects_the_first_level_that_meets_the_deadline(limit, last_level):
    costs, now = [40, 10, 6, 2], [0]
    slides = [SimpleNamespace(shape=(2000, 2000), pixel_size=0.5)] * 529
    budget = TimeBudget(costs, slides, limit, clock=lambda: now[0])
    now[0] += 30  # the first image warms the GPU up
    for slide in slides:
        now[0] += costs[budget.level]
        budget.record_slide(slide)
    assert now[0] < limit
    assert budget.level == last_level
