"""An opened run directory."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from ftu.competition import Competition, View
from ftu.config import Config, parse_config
from ftu.data.tables import read_table
from ftu.errors import InputError
from ftu.files import read_json, wrap_read_errors
from ftu.runs.layout import RunLayout
from ftu.runs.metadata import FoldAssignment, RunMetadata
from ftu.runs.migrations import RUN_FORMAT, migrate_manifest
from ftu.runs.results import RunResults

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Run:
    """A run directory. `scores()` and `summary()` return its out-of-fold results.

    Attributes:
        directory: Its path.
        config: Its resolved settings.
        slides: Each slide's organ, fold and content hashes, by id.
        metadata: Its kind, competition, classes and inputs.
    """

    directory: Path
    config: Config
    slides: Mapping[str, FoldAssignment]
    metadata: RunMetadata

    @classmethod
    def open(cls, directory: "RunLike") -> Self:
        """Read a run's description, without executing any code in it.

        Args:
            directory: The run directory, of any released format.

        Raises:
            InputError: It is no run, is damaged, or has a newer format.
        """
        layout = RunLayout(directory := Path(directory))
        if not layout.manifest_file.is_file():
            raise InputError(f"{directory} is not a run directory: it has no run.json")
        manifest = read_json(layout.manifest_file, dict[str, Any])
        with wrap_read_errors(layout.manifest_file):
            if manifest["format"] > RUN_FORMAT:
                raise InputError(f"{directory} was written by a newer ftu; upgrade to open it")
            columns = list(FoldAssignment._fields)
            table = read_table(layout.folds_file, columns[:3], columns[3:])
            rows = table[["id", *columns]].fillna("").to_numpy()
            slides = {slide_id: FoldAssignment(*cells) for slide_id, *cells in rows}
            manifest = migrate_manifest(manifest, slides, layout)
            return cls(directory, parse_config(manifest["config"]), slides, RunMetadata(**manifest))

    def __fspath__(self) -> str:
        return str(self.directory)

    def __repr__(self) -> str:
        kind, folds = self.metadata.kind, self.finished_folds
        return f"Run({str(self.directory)!r}, {kind}, finished folds {folds})"

    def summary(self) -> dict[str, Any]:
        """Return the content of `scores.json`: the mean Dice and IoU, overall and by organ.

        Raises:
            InputError: The run has no out-of-fold score.
        """
        return read_json(self.layout.summary_file, dict[str, Any])

    def scores(self) -> pd.DataFrame:
        """Return a row for each scored slide: id, organ, fold, and out-of-fold dice and iou.

        A run with a simulated view also has simulated_dice and simulated_iou. Then come precision,
        recall and area_ratio (predicted over labelled), which are NaN where they are undefined.

        Raises:
            InputError: The run has no out-of-fold score.
        """
        self.require_score()
        return self.results.compute_scores(self.views)

    def require_score(self) -> None:
        """Raise `InputError` if it has no held-out slides."""
        if not self.has_score:
            raise InputError(
                f"{self.directory} has no out-of-fold score: it may have learned from every slide"
            )

    @property
    def folder(self) -> Path:
        """The run directory."""
        return self.directory

    @property
    def name(self) -> str:
        """The name of the run directory."""
        return self.directory.resolve().name

    @property
    def competition(self) -> Competition:
        """The competition of its training data."""
        return self.metadata.competition

    @property
    def layout(self) -> RunLayout:
        """The paths of its files."""
        return RunLayout(self.directory, self.competition.private_source)

    @property
    def results(self) -> RunResults:
        """Access to its labels and out-of-fold predictions."""
        return RunResults(self.layout, self.slides, self.competition)

    @property
    def exists(self) -> bool:
        """Whether it has been saved."""
        return self.layout.manifest_file.exists()

    @property
    def parts(self) -> list["Run"]:
        """The runs inside a blend."""
        return [
            Run.open(self.layout.get_part_directory(index))
            for index in range(len(self.metadata.blend_weights))
        ]

    @property
    def folds(self) -> range:
        """The numbers of all its folds."""
        return range(len(self.metadata.fold_organs))

    @property
    def finished_folds(self) -> list[int]:
        """The folds that have final weights."""
        if self.metadata.kind == "blend":
            return self.parts[0].finished_folds
        return [fold for fold in self.folds if self.layout.get_weights_file(fold).exists()]

    @property
    def missing_folds(self) -> list[int]:
        """The folds that have no final weights."""
        return sorted(set(self.folds) - set(self.finished_folds))

    @property
    def organs(self) -> list[str]:
        """The organs that a finished fold was trained on."""
        return sorted(
            {organ for fold in self.finished_folds for organ in self.metadata.fold_organs[fold]}
        )

    @property
    def views(self) -> tuple[View, ...]:
        """The views in which its slides are scored."""
        return self.competition.list_views(slide.organ for slide in self.slides.values())

    @property
    def has_score(self) -> bool:
        """Whether it has held-out slides."""
        return self.metadata.kind in ("folds", "blend")

    @property
    def needs_scoring(self) -> bool:
        """Whether training was interrupted between finishing a fold and scoring it."""
        if self.metadata.kind != "folds" or not self.layout.get_labels_file().exists():
            return False  # a bundled run has no labels, and is always scored
        return (
            not self.layout.summary_file.exists() or self.summary()["folds"] != self.finished_folds
        )


RunLike = Run | str | Path
