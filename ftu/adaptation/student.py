"""Training one student on labelled slides and on pseudo-labelled targets."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftu.adaptation.labels import (
    compute_area_preserving_threshold,
    compute_pseudo_label,
    fill_lumens,
)
from ftu.data.resampling import resize_array
from ftu.data.slides import Slide
from ftu.files import save_array
from ftu.inference.members import EnsembleMember
from ftu.postprocessing.pipeline import Pipeline
from ftu.training.cache import CachedSlide
from ftu.training.dataset import CropDataset
from ftu.training.fold import FoldTrainer
from ftu.training.loop import train_network
from ftu.training.monitor import predict_cached
from ftu.training.state import TrainingState

_TARGET_ORGAN_SHARE = 6  # an organ without targets gets 1, so that it is not forgotten


@dataclass(frozen=True)
class Target:
    """An unlabelled image, with the teachers' probabilities and threshold."""

    slide: Slide
    cached: CachedSlide
    teacher_file: Path
    threshold: float
    group: tuple[str, str]
    """Its source and organ. The targets of one group share a threshold."""

    def load_teacher_probabilities(self) -> NDArray[np.float32]:
        """Return the teachers' probabilities at the student's pixel size."""
        return resize_array(
            np.load(self.teacher_file).astype(np.float32), self.cached.load_image().shape[:2]
        )


@dataclass(frozen=True)
class Student:
    trainer: FoldTrainer
    targets: Sequence[Target]

    def train(self) -> None:
        """Train in rounds. The teachers label the first; later ones average in the student's EMA.

        The teachers' weight decays, since the student would otherwise learn their false negatives.
        Late rounds have a decreasing weight, since the student's own errors accumulate.
        """
        trainer, round_ends = self.trainer, self.trainer.config.adapt.round_ends
        with trainer.acquire_lock():
            if trainer.fold in trainer.run.finished_folds:
                return
            state = trainer.create_state(trainer.create_network())
            for round_index, end_step in enumerate(round_ends):
                if state.step >= end_step:
                    continue
                dataset = self._build_dataset(self._update_labels(round_index, state))
                label = f"student {trainer.fold}, round {round_index + 1} of {len(round_ends)}"
                train_network(
                    state,
                    dataset,
                    trainer.checkpoint_file,
                    label,
                    None,
                    trainer.deadline,
                    end_step=end_step,
                )
                state.save(
                    trainer.checkpoint_file
                )  # so that no resume needs an earlier round's labels
            trainer.save_history(state)
            trainer.save_weights(state.ema_network)

    def _build_dataset(self, labelled_targets: Sequence[CachedSlide]) -> CropDataset:
        """Return a dataset in which targets have `adapt.target_share` of their organ's samples."""
        trainer, slides, organ_shares = self.trainer, [], {}
        share = trainer.config.adapt.target_share
        for organ in trainer.run.metadata.classes:
            targets = [slide for slide in labelled_targets if slide.organ == organ]
            sources = [slide for slide in trainer.train_slides if slide.organ == organ]
            total_weight = sum(slide.weight for slide in sources)
            slides += [
                replace(slide, weight=share / len(targets), is_target=True) for slide in targets
            ]
            slides += [
                replace(slide, weight=(1 - share) * slide.weight / total_weight)
                for slide in sources
            ]
            organ_shares[organ] = _TARGET_ORGAN_SHARE if targets else 1
        return CropDataset(slides, trainer.config, trainer.run.metadata, trainer.seed, organ_shares)

    def _update_labels(self, round_index: int, state: TrainingState) -> list[CachedSlide]:
        """Return the targets with this round's masks, and delete the previous round's files."""
        labelled = [
            replace(target.cached, mask_file=self._get_file(round_index, target, "mask"))
            for target in self.targets
        ]
        if not all(slide.mask_file.exists() for slide in labelled):
            pipeline = Pipeline(self.trainer.config.postprocess.steps)
            estimates = self._estimate_probabilities(round_index, state, pipeline)
            for target, slide, (values, threshold) in zip(
                self.targets, labelled, estimates, strict=True
            ):
                save_array(
                    self._get_file(round_index, target, "probabilities"), values.astype(np.float16)
                )
                save_array(self._get_file(round_index, target, "threshold"), np.array(threshold))
                mask = fill_lumens(
                    compute_pseudo_label(values, target.slide, threshold, pipeline),
                    slide.load_image(),
                )
                save_array(slide.mask_file, mask * np.uint8(255))
        shutil.rmtree(self._get_round_directory(round_index - 1), ignore_errors=True)
        return labelled

    def _estimate_probabilities(
        self, round_index: int, state: TrainingState, pipeline: Pipeline
    ) -> Iterator[tuple[NDArray[Any], float]]:
        """Yield each target's running mean of probabilities and of thresholds."""
        if not round_index:
            yield from (
                (target.load_teacher_probabilities(), target.threshold) for target in self.targets
            )
            return
        student = EnsembleMember(self.trainer.config, [state.ema_network])
        maps, thresholds = predict_targets(student, self.targets, pipeline)
        weight = 1 / max(round_index - 1, 2)
        for target, probabilities in zip(self.targets, maps, strict=True):
            previous = np.load(self._get_file(round_index - 1, target, "probabilities")).astype(
                np.float32
            )
            previous_threshold = np.load(
                self._get_file(round_index - 1, target, "threshold")
            ).item()
            threshold = (1 - weight) * previous_threshold + weight * thresholds[target.group]
            yield (1 - weight) * previous + weight * probabilities, threshold

    def _get_round_directory(self, round_index: int) -> Path:
        return (
            self.trainer.run.layout.cache_directory
            / f"student_{self.trainer.fold}_round_{round_index}"
        )

    def _get_file(self, round_index: int, target: Target, content: str) -> Path:
        return self._get_round_directory(round_index) / f"{target.cached.id}.{content}.npy"


def predict_targets(
    student: EnsembleMember, targets: Sequence[Target], pipeline: Pipeline
) -> tuple[list[NDArray[np.float16]], dict[tuple[str, str], float]]:
    """Return the student's probabilities for each target, and its threshold for each group."""
    maps, thresholds = list(predict_cached(student, [target.cached for target in targets])), {}
    for group in {target.group for target in targets}:
        is_member = [target.group == group for target in targets]
        teacher_area = fmean(
            compute_pseudo_label(
                target.load_teacher_probabilities(), target.slide, target.threshold, pipeline
            ).mean()
            for target in compress(targets, is_member)
        )
        thresholds[group] = compute_area_preserving_threshold(
            compress(maps, is_member), teacher_area
        )
    return maps, thresholds
