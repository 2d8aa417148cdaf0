"""The prediction settings and thresholds that override those of a run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

from pydantic import BaseModel, JsonValue

from ftu.config import PREDICTION_SECTIONS, Config, Overrides, Predict, Step, parse_overrides
from ftu.errors import InputError, format_truncated_list
from ftu.postprocessing.pipeline import merge_steps, pin_step_plugins, validate_steps
from ftu.postprocessing.thresholds import (
    GivenThresholds,
    average_thresholds,
    is_tuned,
    override_thresholds,
    parse_thresholds,
)
from ftu.postprocessing.tuning import Thresholds
from ftu.runs.run import Run

_UNIT_SETTINGS = ("predict.split_units", "predict.min_unit_area")


class PredictOptions(BaseModel):
    settings: dict[str, JsonValue] = {}
    given_thresholds: dict[str, float] = {}

    @classmethod
    def parse(
        cls,
        overrides: Overrides = (),
        user_thresholds: GivenThresholds = (),
        *,
        counts_units: bool = False,
    ) -> Self:
        """Validate `--set` and `--threshold`. Unit settings need a command that `counts_units`."""
        keys = parse_overrides(overrides)
        validated = pin_step_plugins(Config().apply_overrides(keys)).model_dump(mode="json")
        settings = {}
        for key in keys:
            if not key.startswith(PREDICTION_SECTIONS):
                raise InputError(
                    f"{key} is set in training; here only predict.* and postprocess.* can change"
                )
            if key in _UNIT_SETTINGS and not counts_units:
                raise InputError(
                    f"{key} changes no mask, only the units of `segment` and `evaluate`; to remove "
                    "small objects from masks, use the step remove_small_objects in "
                    "postprocess.steps"
                )
            section, name = key.split(".")
            settings[key] = validated[section][name]
        return cls(settings=settings, given_thresholds=parse_thresholds(user_thresholds))

    def apply_settings(self, run: Run) -> Run:
        return replace(run, config=run.config.apply_overrides(self.settings))

    def resolve_thresholds(
        self, runs: Sequence[Run], folds: Sequence[int | None] | None = None
    ) -> Thresholds:
        if not runs:
            raise InputError("expected at least one run, got none")
        if "predict.threshold" in self.settings and any(map(is_tuned, runs)):
            raise InputError(
                "predict.threshold has no effect on a run with tuned thresholds; pass --threshold "
                "to `predict`, `evaluate`, `segment` or `kaggle bundle` instead"
            )
        averaged = average_thresholds(
            list(map(self.apply_settings, runs)), folds or [None] * len(runs)
        )
        return override_thresholds(averaged, self.given_thresholds)

    def resolve_steps(self, runs: Sequence[Run]) -> list[Step]:
        steps = merge_steps(list(map(self.apply_settings, runs)))
        validate_steps(
            steps, {organ for run in runs for organ in (*run.organs, *run.competition.classes)}
        )
        return steps

    def resolve_unit_settings(self, runs: Sequence[Run]) -> Predict:
        """Return the settings for splitting units, on which all `runs` must agree."""
        configs = [self.apply_settings(run).config for run in runs]
        for key in _UNIT_SETTINGS:
            if len(values := {config.flatten_settings()[key] for config in configs}) > 1:
                raise InputError(
                    f"the runs differ in {key} ({format_truncated_list(sorted(values))}); choose "
                    f"one with --set {key}=VALUE"
                )
        return configs[0].predict
