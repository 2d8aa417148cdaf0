"""The description of a competition, and the default one: HuBMAP + HPA."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from ftu import rle

View = Literal["plain", "simulated"]
"""How a held-out slide is scored: as stored, or transformed to resemble the private source."""


class _Strict:
    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid"}


@dataclass(frozen=True)
class Source(_Strict):
    """A laboratory that contributes images."""

    title: str = ""
    pixel_size: float | dict[str, float] | None = None
    """In microns: one value, or one for each class."""
    image_width: float = 1000
    """The typical width of an image in microns, for a rehearsal's generated images."""
    threshold_bounds: tuple[float, float] = (1, 1)
    """The range of its threshold, as shares of the base source's, if it has no labelled slides."""
    class_threshold_bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    hidden_counts: dict[str, int] = field(default_factory=dict)
    """The number of hidden test images of each class."""

    def get_pixel_size(self, organ: str) -> float | None:
        return self.pixel_size.get(organ) if isinstance(self.pixel_size, dict) else self.pixel_size

    def compute_threshold_bounds(self, organ: str, base_threshold: float) -> tuple[float, float]:
        shares = self.class_threshold_bounds.get(organ, self.threshold_bounds)
        low, high = (max(round(share * base_threshold, 3), 0.001) for share in shares)
        return low, high


@dataclass(frozen=True)
class Columns(_Strict):
    """The column names in the competition's tables."""

    id: str = "id"
    rle: str = "rle"
    organ: str = "organ"
    data_source: str = "data_source"
    img_height: str = "img_height"
    img_width: str = "img_width"
    pixel_size: str = "pixel_size"


@dataclass(frozen=True)
class DataPaths(_Strict):
    """The names of the tables and image directories in a data directory."""

    train_table: str = "train.csv"
    train_images: str = "train_images"
    test_table: str = "test.csv"
    test_images: str = "test_images"

    def get_table(self, split: str) -> str:
        return self.train_table if split == "train" else self.test_table

    def get_images(self, split: str) -> str:
        return self.train_images if split == "train" else self.test_images


@dataclass(frozen=True)
class Competition(_Strict):
    """Everything that ftu needs to know about a competition."""

    slug: str
    classes: dict[str, str]
    """The name of each class's unit, such as `Glomerulus` for `kidney`."""
    sources: dict[str, Source]
    """The first is the base source, whose thresholds also serve every unlisted source."""
    private_source: str | None = None
    """The source of the private test set, if it is not the base. It is simulated and adapted to."""
    allow_empty: bool = True
    """False if every test image holds a unit, so that an empty mask always scores 0."""
    rle_order: Literal["columns", "rows"] = "columns"
    columns: Columns = Columns()
    submission_columns: tuple[str, str] = ("id", "rle")
    paths: DataPaths = DataPaths()

    @property
    def is_default(self) -> bool:
        return self.slug == DEFAULT_COMPETITION.slug

    @property
    def base_source(self) -> str:
        return next(iter(self.sources))

    @property
    def private_title(self) -> str:
        return self.get_source_title(self.private_source or self.base_source)

    @property
    def private_counts(self) -> dict[str, int]:
        """The number of hidden images of each class from the private test set's source."""
        return self.sources[self.private_source or self.base_source].hidden_counts

    @property
    def hidden_counts(self) -> dict[tuple[str, str], int]:
        """The number of hidden images, by class and source."""
        return {
            (organ, name): count
            for name, source in self.sources.items()
            for organ, count in source.hidden_counts.items()
        }

    def resolve_source(self, source: str | None) -> str:
        """Return the listed source whose thresholds apply to images from `source`."""
        return source if source and source in self.sources else self.base_source

    def get_source_title(self, source: str) -> str:
        return self.sources[source].title or source

    def permits_empty(self, organ: str, source: str | None) -> bool:
        """Return False only for the competition's own images, if it forbids empty masks."""
        is_own_source = source in self.sources or len(self.sources) == 1
        return self.allow_empty or organ not in self.classes or not is_own_source

    def list_views(self, organs: Iterable[str]) -> tuple[View, ...]:
        """Return the views in which slides of `organs` can be scored."""
        source = self.sources.get(self.private_source or "")
        if source and all(
            organ in self.classes and source.get_pixel_size(organ) for organ in organs
        ):
            return "plain", "simulated"
        return ("plain",)

    def get_simulated_pixel_size(self, organ: str) -> float:
        pixel_size = self.sources[self.private_source or self.base_source].get_pixel_size(organ)
        assert pixel_size, "list_views offers no simulated view without a pixel size"
        return pixel_size

    def encode_rle(self, intervals: rle.Intervals, shape: rle.Shape) -> str:
        """Format column-major `intervals` in the competition's RLE order."""
        is_row_major = self.rle_order == "rows"
        return rle.format_runs(rle.transpose(intervals, shape) if is_row_major else intervals)

    def convert_to_column_major(self, intervals: rle.Intervals, shape: rle.Shape) -> rle.Intervals:
        """Convert `intervals` from the competition's RLE order."""
        return rle.transpose(intervals, shape[::-1]) if self.rle_order == "rows" else intervals


_ORGANS = ("kidney", "largeintestine", "lung", "prostate", "spleen")


def _map_organs[T](*values: T) -> dict[str, T]:
    return dict(zip(_ORGANS, values, strict=True))


DEFAULT_COMPETITION = Competition(
    slug="hubmap-organ-segmentation",
    classes=_map_organs("Glomerulus", "Crypt", "Alveolus", "Glandular acinus", "White pulp"),
    sources={
        "hpa": Source(
            title="HPA",
            pixel_size=0.4,
            image_width=1200,
            hidden_counts=_map_organs(19, 18, 14, 18, 12),
        ),
        "hubmap": Source(
            title="HuBMAP",
            pixel_size=_map_organs(0.5, 0.229, 0.7562, 6.263, 0.4945),
            image_width=1030,
            # The best teams used 0.5 on HPA; on HuBMAP 0.3 to 0.4, and 0.05 to 0.1 for lung.
            threshold_bounds=(0.5, 0.7),
            class_threshold_bounds={"lung": (0.1, 0.2)},
            hidden_counts=_map_organs(79, 43, 115, 98, 113),
        ),
    },
    private_source="hubmap",
    allow_empty=False,
)
