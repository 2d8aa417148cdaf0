"""Training one fold, and predicting its held-out slides."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import Timeout

from ftu.config import Config
from ftu.errors import InputError
from ftu.files import write_json
from ftu.inference.members import EnsembleMember
from ftu.models.building import build_network, load_shared_encoder
from ftu.models.network import NonParametricModel, SegmentationModel, save_tensors
from ftu.runs.metadata import History
from ftu.runs.run import Run
from ftu.runs.storage import lock_fold
from ftu.training import distributed
from ftu.training.cache import CachedSlide
from ftu.training.dataset import CropDataset
from ftu.training.features import CachedFeatureDataset
from ftu.training.initialization import InitialWeights, initialize_network
from ftu.training.loop import train_network
from ftu.training.monitor import Monitor, predict_cached
from ftu.training.state import TrainingState


@dataclass(frozen=True)
class FoldTrainer:
    run: Run
    fold: int
    config: Config
    """The run's config, with local paths."""
    train_slides: Sequence[CachedSlide]
    held_out: Sequence[CachedSlide]
    initial_weights: InitialWeights | None = None
    deadline: float = math.inf

    @property
    def seed(self) -> int:
        return self.config.train.seed * self.config.folds.count + self.fold

    @property
    def name(self) -> str:
        return f"fold {self.fold} of {self.run.directory}"

    @property
    def checkpoint_file(self) -> Path:
        return self.run.layout.get_checkpoint_file(self.fold)

    def train(self) -> None:
        with self.acquire_lock():
            if self.fold in self.run.finished_folds:  # finished by another process meanwhile
                return
            network = self.create_network()
            if isinstance(network, NonParametricModel):
                self._fit_non_parametric(network)
            else:
                network = self._fit_by_gradient_descent(network)
            self.save_weights(network)

    def train_first_half(self) -> None:
        """Train half of the steps and save a checkpoint, from which `train` resumes."""
        with self.acquire_lock():
            if self.fold in self.run.finished_folds:
                return
            if not isinstance(network := self.create_network(), NonParametricModel):
                state = self.create_state(network)
                with self._open_monitor(state) as monitor:
                    self._run_steps(state, monitor, self.config.train.steps // 2)
                state.save(self.checkpoint_file)

    def create_dataset(self) -> CropDataset:
        if self.config.train.cached_views:
            return CachedFeatureDataset(self.train_slides, self.run, self.seed)
        return CropDataset(self.train_slides, self.config, self.run.metadata, self.seed)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        lock = lock_fold(self.run, self.fold)
        try:
            if distributed.is_main():
                lock.acquire()
        except Timeout:
            raise InputError(
                f"another process is training fold {self.fold} of {self.run.directory}"
            ) from None
        try:
            distributed.barrier()
            yield
        finally:
            lock.release()

    def create_network(self) -> SegmentationModel:
        if not self.checkpoint_file.exists():
            return initialize_network(self.run, self.config, self.seed, self.initial_weights)
        network = build_network(self.config, self.run.metadata)
        load_shared_encoder(network, self.run)
        return network

    def create_state(self, network: SegmentationModel) -> TrainingState:
        state = TrainingState(network, self.config, self.run.metadata.plugin)
        if self.checkpoint_file.exists():
            state.restore(self.checkpoint_file)
        return state

    def save_weights(self, network: SegmentationModel) -> None:
        """Save the final weights, which mark the fold as finished."""
        if distributed.is_main():
            save_tensors(self.run.layout.get_weights_file(self.fold), network.state_dict())
            self.checkpoint_file.unlink(missing_ok=True)

    def save_history(self, state: TrainingState) -> None:
        classes = self.run.metadata.classes
        dice = {
            step: {
                organ: value
                for organ, value in zip(classes, values, strict=True)
                if not math.isnan(value)
            }
            for step, values in sorted(state.validations.items())
        }
        history = History(loss=[round(loss, 4) for loss in state.losses], dice=dice)
        write_json(self.run.layout.get_history_file(self.fold), history.model_dump())

    def _fit_by_gradient_descent(self, network: SegmentationModel) -> SegmentationModel:
        run, state = self.run, self.create_state(network)
        if not distributed.is_main():
            self._run_steps(state, None)
            return state.ema_network
        with self._open_monitor(state) as monitor:
            self._run_steps(state, monitor)
            save_out_of_fold(run, EnsembleMember(self.config, [state.ema_network]), self.held_out)
            maps = (run.results.load_probabilities(slide.id) for slide in self.held_out)
            state.validations[state.step] = monitor.validate(maps, state.step)
        self.save_history(state)
        return state.ema_network

    @contextmanager
    def _open_monitor(self, state: TrainingState) -> Iterator[Monitor]:
        directory = self.run.layout.get_logs_directory(self.fold)
        monitor = Monitor(directory, self.config, state.network.classes, self.held_out)
        with monitor.open_log(state.step):
            yield monitor

    def _run_steps(
        self, state: TrainingState, monitor: Monitor | None, end_step: int | None = None
    ) -> None:
        dataset, label = self.create_dataset(), f"fold {self.fold}"
        train_network(state, dataset, self.checkpoint_file, label, monitor, self.deadline, end_step)

    def _fit_non_parametric(self, network: NonParametricModel) -> None:
        slides = sorted(self.train_slides, key=lambda slide: slide.id)
        for organ in network.classes:
            pairs = [
                (slide.load_image(), slide.load_mask()) for slide in slides if slide.organ == organ
            ]
            network.fit_organ(organ, pairs, self.seed)
        save_out_of_fold(self.run, EnsembleMember(self.config, [network]), self.held_out)


def save_out_of_fold(run: Run, member: EnsembleMember, held_out: Sequence[CachedSlide]) -> None:
    for view in run.views:
        for slide, values in zip(held_out, predict_cached(member, held_out, view), strict=True):
            run.results.save_probabilities(slide.id, view, values)
