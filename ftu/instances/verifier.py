"""Boosted stumps that tell true units from false ones, stored as plain arrays."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from ftu.files import wrap_read_errors, write_bytes
from ftu.instances.features import Candidates, compute_max_correlation

_STUMP_COUNT, _LEARNING_RATE, _MIN_LEAF_SIZE = 100, 0.15, 10
_BANK_SIZE = 500  # patches kept of each organ's true units, and of its false ones
MIN_EXAMPLE_COUNT = 10  # of true units, and of false ones


class Examples(NamedTuple):
    """Out-of-fold candidates. The false ones are the network's own mistakes: hard negatives."""

    patches: NDArray[np.float32]
    features: NDArray[np.float32]
    organs: NDArray[np.int64]
    """Indices among the run's classes."""
    folds: NDArray[np.int64]
    is_true: NDArray[np.bool_]

    def select(self, selection: NDArray[Any]) -> "Examples":
        return Examples(*(column[selection] for column in self))


@dataclass(frozen=True)
class Verifier:
    pixel_size: NDArray[np.float64]
    """(1,): the pixel size at which patches are extracted."""
    patches: NDArray[np.float16]
    organs: NDArray[np.int64]
    is_true: NDArray[np.bool_]
    stumps: NDArray[np.float64]
    """(n, 4): each one's feature, threshold, and value below and above it."""

    @classmethod
    def fit(cls, examples: Examples, pixel_size: float) -> Self | None:
        """Fit the classifier, or return None if a class has under `MIN_EXAMPLE_COUNT` examples."""
        if np.bincount(examples.is_true, minlength=2).min() < MIN_EXAMPLE_COUNT:
            return None
        from sklearn.ensemble import GradientBoostingClassifier  # slow to import

        bank = examples.select(_sample_bank(examples))
        rows = np.zeros((len(examples.folds), examples.features.shape[1] + 4), np.float32)
        for fold, organ in set(zip(examples.folds.tolist(), examples.organs.tolist(), strict=True)):
            selection = (examples.folds == fold) & (examples.organs == organ)
            other_folds = bank.select(bank.folds != fold)  # a patch must not match itself
            rows[selection] = _build_inputs(
                Candidates(*examples.select(selection)[:2]), organ, other_folds
            )
        classifier = GradientBoostingClassifier(
            n_estimators=_STUMP_COUNT,
            learning_rate=_LEARNING_RATE,
            max_depth=1,
            min_samples_leaf=_MIN_LEAF_SIZE,
            init="zero",
            random_state=0,
        ).fit(rows, examples.is_true)
        trees = [tree.tree_ for (tree,) in classifier.estimators_]
        stumps = [
            [
                max(tree.feature[0], 0),
                tree.threshold[0],
                *_LEARNING_RATE * np.resize(tree.value.ravel()[-2:], 2),
            ]
            for tree in trees
        ]
        patches = bank.patches.astype(np.float16)
        return cls(np.array([pixel_size]), patches, bank.organs, bank.is_true, np.array(stumps))

    @classmethod
    def load(cls, path: Path) -> Self:
        with wrap_read_errors(path):
            return cls(**safetensors.numpy.load(path.read_bytes()))

    def save(self, path: Path) -> None:
        write_bytes(path, safetensors.numpy.save(asdict(self)))

    def predict_confidence(self, candidates: Candidates, organ: int) -> NDArray[np.float64]:
        """Return each candidate's probability of overlapping a labelled unit."""
        features, thresholds, below, above = self.stumps.T
        inputs = _build_inputs(candidates, organ, self)[:, features.astype(int)]
        return 1 / (1 + np.exp(-np.where(inputs <= thresholds, below, above).sum(axis=1)))


def _build_inputs(
    candidates: Candidates, organ: int, bank: Examples | Verifier
) -> NDArray[np.float32]:
    true_correlation, false_correlation = (
        compute_max_correlation(candidates.patches, bank.patches[selection].astype(np.float32))
        for selection in (
            (bank.organs == organ) & (bank.is_true == is_true_unit)
            for is_true_unit in (True, False)
        )
    )
    columns = [
        candidates.features,
        true_correlation,
        false_correlation,
        true_correlation - false_correlation,
        np.full(len(true_correlation), organ),
    ]
    return np.column_stack(columns).astype(np.float32)


def _sample_bank(examples: Examples) -> NDArray[np.int64]:
    order = np.random.default_rng(0).permutation(len(examples.organs))
    groups = (2 * examples.organs + examples.is_true)[order]
    return np.concatenate([order[groups == group][:_BANK_SIZE] for group in np.unique(groups)])
