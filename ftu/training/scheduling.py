"""Ordering folds among workers, so that none is idle through a last round."""

import math
from collections.abc import Sequence

from ftu.training.fold import FoldTrainer
from ftu.training.workers import NamedJob


def schedule_folds(trainers: Sequence[FoldTrainer], worker_count: int) -> list[NamedJob]:
    """Return the jobs in starting order.

    Five folds on two GPUs would leave one idle for a whole fold. So the fifth fold's first half
    runs first and its second half last, and both GPUs finish after two and a half folds.
    """
    halved = trainers[len(trainers) - _count_halved_folds(len(trainers), worker_count) :]
    return [
        *((trainer.name, trainer.train_first_half) for trainer in halved),
        *((trainer.name, trainer.train) for trainer in trainers),
    ]


def count_rounds(fold_count: int, worker_count: int) -> float:
    """Return the schedule's duration, in folds."""
    is_halved = _count_halved_folds(fold_count, worker_count) > 0
    return math.ceil(fold_count / worker_count) - (0.5 if is_halved else 0)


def _count_halved_folds(fold_count: int, worker_count: int) -> int:
    if fold_count <= worker_count:
        return 0
    remainder = fold_count % worker_count
    return remainder if 2 * remainder <= worker_count else 0
