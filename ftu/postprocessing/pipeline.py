"""The one path from probabilities to a mask, for scores, predictions and pseudo-labels alike."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ftu import rle
from ftu.config import Config, Step
from ftu.errors import InputError, format_suggestion
from ftu.postprocessing import steps as built_in_steps
from ftu.postprocessing.masks import compute_fallback_mask, to_intervals
from ftu.registry import (
    POSTPROCESS_STEPS,
    get_loaded_plugin,
    import_submodules,
    list_loaded_plugins,
)
from ftu.rle import Intervals, Mask, Shape
from ftu.runs.run import Run

StepFunction = Callable[[Mask, NDArray[np.float32], float], Any]


class ImageGeometry(Protocol):
    """What post-processing needs to know of an image. A `Slide` or a `Label` provides it."""

    @property
    def organ(self) -> str: ...
    @property
    def shape(self) -> Shape: ...
    @property
    def pixel_size(self) -> float: ...


class Geometry(NamedTuple):
    organ: str
    shape: Shape
    pixel_size: float


class Pipeline:
    """Thresholding, then the configured steps, then the non-empty fallback."""

    def __init__(self, steps: Sequence[Step] = ()) -> None:
        self._steps = [(step, _bind_step(step)) for step in steps]
        # A wrong argument must fail now, not after hours of training.
        for step, function in self._steps:
            _call_step(step, function, np.eye(8, dtype=bool), np.eye(8, dtype=np.float32), 1)

    def has_steps(self, organ: str) -> bool:
        return any(is_step_for_organ(step, organ) for step, _ in self._steps)

    def apply_steps(
        self, probabilities: NDArray[Any], image: ImageGeometry, threshold: float
    ) -> NDArray[Any]:
        """Return probabilities whose pixels above `threshold` are the steps' result.

        The steps run at the probabilities' resolution, so their cost is independent of the image's.
        """
        if not self.has_steps(image.organ):
            return probabilities
        values = probabilities.astype(np.float32)
        mask = values > threshold
        # By area, since `model.input_size` makes a non-square image's pixels non-square.
        pixel_size = image.pixel_size * math.sqrt(math.prod(image.shape) / values.size)
        for step, function in self._steps:
            if is_step_for_organ(step, image.organ):
                mask = _call_step(step, function, mask, values, pixel_size)
        return constrain_to_mask(values, mask, threshold)

    def compute_intervals(
        self,
        probabilities: NDArray[Any],
        image: ImageGeometry,
        threshold: float,
        *,
        allow_empty: bool,
    ) -> Intervals:
        """Return the final mask at the image's size."""
        values = self.apply_steps(probabilities, image, threshold)
        intervals = to_intervals(values, image.shape, threshold, allow_empty=True)
        return (
            intervals
            if allow_empty or len(intervals)
            else compute_fallback_mask(probabilities, image.shape)
        )


def constrain_to_mask(
    values: NDArray[np.float32], mask: Mask, threshold: float
) -> NDArray[np.float32]:
    """Set `values` to 0 or 1 where they disagree with `mask`, and keep the rest unchanged."""
    return np.where(mask == (values > threshold), values, mask.astype(np.float32))


def is_step_for_organ(step: Step, organ: str) -> bool:
    return not step.organs or organ in step.organs


def pin_step_plugins(config: Config) -> Config:
    """Record in each step the digest of the most recently loaded plugin that defines it."""
    steps = []
    for step in config.postprocess.steps:
        digests = [
            plugin.digest
            for plugin in list_loaded_plugins()
            if POSTPROCESS_STEPS.is_defined_in(plugin.digest, step.name)
        ]
        steps.append(
            step.model_dump() | {"plugin": step.plugin or (digests[-1] if digests else None)}
        )
    return config.apply_overrides({"postprocess.steps": steps})


def validate_steps(steps: Sequence[Step], organs: Collection[str]) -> None:
    """Raise for an unknown step or argument, or for a step that names an organ outside `organs`."""
    Pipeline(steps)
    if unknown := sorted({organ for step in steps for organ in step.organs} - {*organs}):
        raise InputError(
            f"postprocess.steps names the unknown organ {unknown[0]!r}; "
            f"{format_suggestion(unknown[0], organs)}"
        )


def merge_steps(runs: Sequence[Run]) -> list[Step]:
    """Return an ensemble's steps. The runs that predict an organ must agree on its steps."""
    if all(run.config.postprocess == runs[0].config.postprocess for run in runs):
        return list(runs[0].config.postprocess.steps)
    merged: dict[str, tuple[Run, list[Step]]] = {}
    for run in runs:
        for organ in run.organs:
            steps = [
                step.model_copy(update={"organs": (organ,)})
                for step in run.config.postprocess.steps
                if is_step_for_organ(step, organ)
            ]
            other, other_steps = merged.setdefault(organ, (run, steps))
            if steps != other_steps:
                raise InputError(
                    f"{other.directory} and {run.directory} differ in postprocess.steps for "
                    f"{organ}; "
                    "pass --set postprocess.steps=[...], or `ftu rescore` one of them"
                )
    return [step for organ in sorted(merged) for step in merged[organ][1]]


def _bind_step(step: Step) -> StepFunction:
    _register_built_in_steps()  # only with steps, since they import SciPy
    if step.plugin and not get_loaded_plugin(step.plugin):
        raise InputError(
            f"the post-processing step {step.name!r} needs its plugin, unchanged; pass it with "
            "--plugin "
            f"(the run's copy is step_plugins/{step.plugin}.py: read it before you run it)"
        )
    return partial(POSTPROCESS_STEPS.get(step.name, step.plugin), **step.model_extra or {})


def _call_step(
    step: Step, function: StepFunction, mask: Mask, values: NDArray[np.float32], pixel_size: float
) -> Mask:
    try:
        result = rle.convert_to_mask(function(mask, values.copy(), pixel_size))
    except (TypeError, ValueError) as error:
        raise InputError(f"postprocess.steps: {step.name}: {error}") from error
    if result.shape != values.shape:
        raise InputError(
            f"postprocess.steps: {step.name} returned shape {result.shape}, expected {values.shape}"
        )
    return result


@cache
def _register_built_in_steps() -> None:
    import_submodules(built_in_steps)
