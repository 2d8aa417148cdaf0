"""The schema of a training estimate, and its text."""

from pydantic import BaseModel


class Measurement(BaseModel):
    """Extrapolated from a few real steps."""

    device: str
    step_seconds: float
    peak_memory_gb: float
    """For each GPU, or for all processes on the CPU."""
    total_seconds: float
    """For the whole command."""


class Projection(BaseModel):
    """Computed from operation and activation counts, for Kaggle's two T4s."""

    peak_memory_gb: float
    total_seconds: float


class TrainingEstimate(BaseModel):
    parameters: int
    trained_parameters: int
    folds: int
    steps: int
    epochs: float
    """The number of crops for each training slide, in one fold."""
    fold_tflop: float
    """For training one fold. A multiply-add is two operations."""
    measured: Measurement | None
    projected_t4: Projection

    def format_summary(self) -> str:
        lines = [
            f"{self.parameters / 1e6:.3g} million parameters, {self.trained_parameters / 1e6:.3g} "
            "million of them trained.",
            f"Folds: {self.folds}, each of {self.steps} steps, {self.epochs:,.1f} epochs and "
            f"{_format_amount(self.fold_tflop)} TFLOP.",
        ]
        if measured := self.measured:
            lines.append(
                f"Measured on {measured.device}: {measured.step_seconds:.3g} s a step, peak memory "
                f"{measured.peak_memory_gb:.1f} GB, "
                f"{_format_duration(measured.total_seconds)} in all."
            )
        projected = self.projected_t4
        lines.append(
            f"Projected, not measured, for Kaggle's two T4s: {projected.peak_memory_gb:.1f} of 15 "
            f"GB, {_format_duration(projected.total_seconds)} in all."
        )
        return "\n".join(lines)


def _format_amount(value: float) -> str:
    return f"{value:.2g}" if value < 10 else f"{value:,.0f}"


def _format_duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 7200 else f"{seconds / 60:.1f} minutes"
