"""The paths inside a run directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from ftu.competition import View

CACHE_DIRECTORY_NAME = ".slide-cache"


def _declare_path(name: str) -> Any:
    return property(lambda layout: layout.directory / name)


@dataclass(frozen=True)
class RunLayout:
    directory: Path
    simulated_source: str | None = None
    """The suffix of the simulated view's file names."""

    manifest_file: ClassVar[Path] = _declare_path("run.json")
    folds_file: ClassVar[Path] = _declare_path("folds.csv")
    summary_file: ClassVar[Path] = _declare_path("scores.json")
    scores_file: ClassVar[Path] = _declare_path("scores.csv")
    thresholds_file: ClassVar[Path] = _declare_path("thresholds.json")
    curves_file: ClassVar[Path] = _declare_path("curves.safetensors")
    report_file: ClassVar[Path] = _declare_path("report.html")
    plugin_file: ClassVar[Path] = _declare_path("trained_plugin.py")
    encoder_file: ClassVar[Path] = _declare_path("encoder.safetensors")
    targets_file: ClassVar[Path] = _declare_path("targets.csv")
    check_file: ClassVar[Path] = _declare_path("check.csv")
    verifier_file: ClassVar[Path] = _declare_path("verifier.safetensors")
    cache_directory: ClassVar[Path] = _declare_path(CACHE_DIRECTORY_NAME)
    external_scores_directory: ClassVar[Path] = _declare_path("outside")
    step_plugin_directory: ClassVar[Path] = _declare_path("step_plugins")
    targets_directory: ClassVar[Path] = _declare_path("targets")
    thumbnails_directory: ClassVar[Path] = _declare_path("thumbnails")
    units_directory: ClassVar[Path] = _declare_path("units")

    def get_target_file(self, index: int) -> Path:
        return self.targets_directory / f"{index}.jpg"

    def get_thumbnail_file(self, slide_id: str) -> Path:
        return self.thumbnails_directory / f"{slide_id}.jpg"

    def get_units_file(self, slide_id: str) -> Path:
        return self.units_directory / f"{slide_id}.tif"

    def get_oof_file(self, view: View = "plain") -> Path:
        return self.directory / f"oof{self._get_suffix(view)}.csv"

    def get_labels_file(self, view: View = "plain") -> Path:
        return self.directory / f"labels{self._get_suffix(view)}.csv"

    def get_part_directory(self, index: int) -> Path:
        return self.directory / f"part_{index}"

    def get_logs_directory(self, fold: int) -> Path:
        return self.directory / "logs" / f"fold_{fold}"

    def get_fold_directory(self, fold: int) -> Path:
        return self.directory / f"fold_{fold}"

    def get_weights_file(self, fold: int) -> Path:
        return self.get_fold_directory(fold) / "weights.safetensors"

    def get_checkpoint_file(self, fold: int) -> Path:
        return self.get_fold_directory(fold) / "checkpoint.safetensors"

    def get_history_file(self, fold: int) -> Path:
        return self.get_fold_directory(fold) / "history.json"

    def get_probabilities_file(self, fold: int, slide_id: str, view: View) -> Path:
        return self.get_fold_directory(fold) / f"oof{self._get_suffix(view)}" / f"{slide_id}.npy"

    def _get_suffix(self, view: View) -> str:
        return "" if view == "plain" else f"_{self.simulated_source}"
