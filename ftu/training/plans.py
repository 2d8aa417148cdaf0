"""Planning a run: its folds, their slides and their initial weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Self

from ftu.competition import Competition
from ftu.config import Config
from ftu.data.competition_file import load_competition
from ftu.data.digests import compute_digest, compute_fingerprint
from ftu.data.directory import read_slides
from ftu.data.reference_images import resolve_reference_images
from ftu.data.slides import Slide
from ftu.errors import InputError, format_truncated_list
from ftu.models.encoders import resolve_hub_model
from ftu.parallel import map_collecting_errors
from ftu.postprocessing.pipeline import pin_step_plugins, validate_steps
from ftu.registry import MODELS, Plugin
from ftu.runs.local_paths import replace_local_paths
from ftu.runs.metadata import RunMetadata
from ftu.runs.resume import resolve_stored_run
from ftu.runs.run import Run
from ftu.splits.assignment import assign_folds, build_fold_assignments, validate_folds
from ftu.splits.leakage import describe_extra_training_data
from ftu.splits.selection import ExtraData, FoldSlides, select_fold_slides
from ftu.training.cache import CachedSlide, SlideCache
from ftu.training.fold import FoldTrainer
from ftu.training.initialization import InitialWeights, select_initial_weights


@dataclass(frozen=True)
class TrainingPlan:
    """Everything that is decided before any file is written."""

    run: Run
    config: Config
    """The run's config, with local paths."""
    folds: Sequence[int]
    """The requested folds."""
    fold_slides: Sequence[FoldSlides]
    initial_weights: Mapping[int, InitialWeights]
    cache: SlideCache

    @property
    def missing_folds(self) -> list[int]:
        return [fold for fold in self.run.missing_folds if fold in self.folds]

    @property
    def scored_slides(self) -> list[Slide]:
        by_id = {slide.id: slide for selection in self.fold_slides for slide in selection.held_out}
        return [by_id[slide_id] for slide_id in self.run.slides if slide_id in by_id]

    @property
    def train_slides(self) -> list[Slide]:
        """Each slide that a missing fold trains on, once for each distinct label."""
        slides = (
            slide for fold in self.missing_folds for slide in self.fold_slides[fold].train_slides
        )
        return list({self.cache.get_entry(slide): slide for slide in slides}.values())

    def get_train_entries(self, fold: int) -> list[CachedSlide]:
        selection, weight = self.fold_slides[fold], self.config.train.extra_weight
        extra = [replace(self.cache.get_entry(slide), weight=weight) for slide in selection.extra]
        return [*map(self.cache.get_entry, selection.official), *extra]

    def create_trainer(self, fold: int, deadline: float = math.inf) -> FoldTrainer:
        held_out = list(map(self.cache.get_entry, self.fold_slides[fold].held_out))
        entries, initial = self.get_train_entries(fold), self.initial_weights.get(fold)
        return FoldTrainer(self.run, fold, self.config, entries, held_out, initial, deadline)


@dataclass(frozen=True)
class TrainingInputs:
    """The data and code that a run is trained with."""

    slides: Sequence[Slide]
    competition: Competition
    extra_data: ExtraData
    plugin: Plugin | None

    @classmethod
    def read(cls, data: Path, extra_data: ExtraData, plugin: Plugin | None) -> Self:
        competition = load_competition(data)
        return cls(read_slides(data, "train", competition), competition, extra_data, plugin)


def plan_cross_validation(
    config: Config,
    inputs: TrainingInputs,
    out: Path,
    folds: Sequence[int],
    cache_directory: Path | None = None,
) -> TrainingPlan:
    """Plan the training of `folds`. Several runs may share one `cache_directory`."""
    folds = validate_folds(folds, config.folds)
    fingerprints = map_collecting_errors(compute_fingerprint, inputs.slides, "read")
    plan = plan_training(
        config, inputs, out, folds, assign_folds(inputs.slides, config.folds, fingerprints)
    )
    return (
        replace(plan, cache=SlideCache(cache_directory, config.model)) if cache_directory else plan
    )


def plan_training(
    config: Config,
    inputs: TrainingInputs,
    out: Path,
    folds: Sequence[int],
    fold_of: Mapping[str, int],
) -> TrainingPlan:
    """Plan a run. With an empty `fold_of`, it has one network that is trained on every slide."""
    config = resolve_reference_images(pin_step_plugins(resolve_hub_model(config)))
    plugin, all_folds = inputs.plugin, range(config.folds.count if fold_of else 1)
    selections = select_fold_slides(
        inputs.slides, fold_of, all_folds, config, inputs.extra_data, inputs.competition
    )
    config = config.resolve_epochs(fmean(len(selection.train_slides) for selection in selections))
    stored_config = replace_local_paths(config)
    used_ids = {
        slide.id for selection in selections for slide in (*selection.official, *selection.held_out)
    }
    assignments = build_fold_assignments(
        [slide for slide in inputs.slides if slide.id in used_ids], fold_of
    )
    ancestors, initial_weights = [], {}
    if config.train.init_from:
        ancestors.append(initial_run := Run.open(config.train.init_from))
        initial_weights = select_initial_weights(
            initial_run, {fold: selections[fold].held_out for fold in folds}
        )
    train_digests = {
        compute_digest(slide) for selection in selections for slide in selection.train_slides
    }
    fold_organs = [
        sorted({slide.organ for slide in selection.train_slides}) for selection in selections
    ]
    extra_slides = [slide for selection in selections for slide in selection.extra]
    metadata = RunMetadata(
        kind="folds" if fold_of else "refit",
        competition=inputs.competition,
        classes=_order_classes(
            {slide.organ for slide in assignments.values()}.union(*fold_organs), config
        ),
        fold_organs=fold_organs,
        extra_slide_digests=sorted(
            train_digests - {slide.digest for slide in assignments.values()}
        ),
        plugin=plugin.digest if plugin else None,
        plugin_model=bool(
            plugin and MODELS.is_defined_in(plugin.digest, config.model.architecture)
        ),
        **describe_extra_training_data(assignments, extra_slides, ancestors),
    )
    validate_steps(config.postprocess.steps, {*metadata.classes, *inputs.competition.classes})
    run = replace(
        resolve_stored_run(Run(out, stored_config, assignments, metadata)), config=stored_config
    )
    cache = SlideCache(run.layout.cache_directory, config.model)
    return TrainingPlan(run, config, folds, selections, initial_weights, cache)


def _order_classes(organs: set[str], config: Config) -> list[str]:
    classes = list(config.model.output_organs) or sorted(organs)
    if missing := sorted(organs - set(classes)):
        raise InputError(f"model.output_organs lacks {format_truncated_list(missing)}")
    return classes
