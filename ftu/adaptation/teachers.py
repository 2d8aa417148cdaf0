"""The runs that label the targets, and the settings that their student inherits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from ftu.config import Config, Model, Overrides, parse_overrides
from ftu.data.digests import compute_digest
from ftu.data.reference_images import resolve_reference_images
from ftu.data.slides import Slide
from ftu.errors import InputError
from ftu.inference.options import PredictOptions
from ftu.inference.predictor import Predictor
from ftu.models.building import build_network
from ftu.models.network import NonParametricModel
from ftu.postprocessing.pipeline import pin_step_plugins
from ftu.postprocessing.tuning import Thresholds
from ftu.runs.requirements import require_plugin
from ftu.runs.run import Run

_CONTEXT_WIDTH = 128  # microns
# These would contradict the student's initial network, or have no effect.
_FIXED_SETTINGS = (
    "model.",
    "folds.",
    "train.init_from",
    "train.cached_views",
    "train.organs",
    "predict.threshold",
    "augment.organ_shares",
)
_REPLACED_SETTINGS = {
    "train.steps": "adapt.steps",
    "train.epochs": "adapt.steps",
    "train.lr": "adapt.lr",
    "augment.cutmix": "adapt.cutmix",
}


@dataclass(frozen=True)
class Teachers:
    runs: Sequence[Run]
    fold: int | None = None
    """One fold of each run, or None for all folds."""
    options: PredictOptions = field(default_factory=PredictOptions)

    def load_predictor(self, device: torch.device) -> Predictor:
        return Predictor.from_runs(self.runs, device, self.options, [self.fold] * len(self.runs))

    def load_padded_predictor(self, device: torch.device) -> Predictor:
        """Load a predictor with reflection padding, which finds more units at an image's edge."""

        def add_padding(config: Config) -> Config:
            if config.model.input_size:  # it has only seen whole images
                return config
            padding = min(round(_CONTEXT_WIDTH / config.model.pixel_size), config.train.crop // 4)
            return config.apply_overrides({"predict.pad": config.predict.pad or padding})

        predictor = self.load_predictor(device)
        return replace(
            predictor,
            members=[
                replace(member, config=add_padding(member.config)) for member in predictor.members
            ],
        )

    def resolve_thresholds(self) -> Thresholds:
        return self.options.resolve_thresholds(self.runs, [self.fold] * len(self.runs))

    def select_initial_run(self) -> Run:
        """Return the first run that trains all of its weights, or else the first with a network."""
        parts = [part for run in self.runs for part in run.parts or [run]]
        for part in sorted(parts, key=lambda part: part.config.model.freeze_encoder):
            if part.metadata.plugin_model:
                require_plugin(part)
            if not isinstance(build_network(part.config, part.metadata), NonParametricModel):
                return part
        raise InputError("adapting needs a run with a network, such as one of the preset cpu")

    def build_student_config(self, initial: Config, overrides: Overrides) -> Config:
        """Return the `initial` run's config, with the changes that `[adapt]` specifies."""
        for key in (settings := parse_overrides(overrides)):
            if key in _REPLACED_SETTINGS or key.startswith(_FIXED_SETTINGS):
                advice = f"; set {_REPLACED_SETTINGS[key]}" if key in _REPLACED_SETTINGS else ""
                raise InputError(f"{key} cannot be changed when adapting{advice}")
        adapt = initial.apply_overrides(settings).adapt
        lr, encoder_lr = adapt.lr or initial.train.lr / 2, initial.train.encoder_lr
        changes = {
            **_limit_pixel_sizes(initial.model, adapt.pixel_size),
            "train.steps": adapt.steps,
            "train.lr": lr,
            "train.encoder_lr": encoder_lr and encoder_lr * lr / initial.train.lr,
            "train.averaging": 0.05,
            "model.output_organs": (),
            "train.cached_views": 0,
            "augment.cutmix": adapt.cutmix,
            "postprocess.steps": [
                step.model_dump() for step in self.options.resolve_steps(self.runs)
            ],
        }
        return resolve_reference_images(
            pin_step_plugins(initial.apply_overrides(changes | settings))
        )


def get_teacher_file(cache_directory: Path, slide: Slide) -> Path:
    """Return the cache file of the teachers' probabilities. An existing one is reused."""
    return cache_directory / f"teacher-{compute_digest(slide)}-{slide.organ}.npy"


def _limit_pixel_sizes(model: Model, limit: float) -> dict[str, object]:
    """Return the settings under which no organ is seen at more than `limit` microns per pixel."""
    base = min(model.pixel_size, limit)
    zooms = {organ: base / min(model.get_pixel_size(organ), limit) for organ in model.organ_zoom}
    return {"model.pixel_size": base, "model.organ_zoom": zooms}
