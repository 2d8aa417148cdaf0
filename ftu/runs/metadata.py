"""The schemas of `run.json`, `folds.csv` and `history.json`."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, Field

from ftu.competition import DEFAULT_COMPETITION, Competition
from ftu.data.slides import Slide
from ftu.files import hash_value

NO_FOLD = -1
"""The fold of a slide that every network was trained on."""
TARGET_COLUMNS = ("id", "name", "organ", "img_height", "img_width", "before", "after")


class Donor(NamedTuple):
    """Identifies a slide's donor. A field is "" if unknown, and hashed since runs are shared."""

    patient_hash: str
    demographics_hash: str
    source: str

    @classmethod
    def from_slide(cls, slide: Slide) -> Self:
        patient, demographics = (
            hash_value(key, 12) if key else "" for key in (slide.patient, slide.demographics)
        )
        return cls(patient, demographics, slide.source or "")


class FoldAssignment(NamedTuple):
    """A row of `folds.csv`."""

    organ: str
    fold: int
    digest: str
    fingerprint: str = ""
    data_source: str = ""
    patient_hash: str = ""
    demographics_hash: str = ""

    @property
    def donor(self) -> Donor:
        return Donor(self.patient_hash, self.demographics_hash, self.data_source)


class AdaptationMetadata(BaseModel):
    """The inputs of an adapted run."""

    teachers: list[str]
    teacher_recipes: list[str]
    """Digests that are equal for teachers that differ only in their seed."""
    targets: list[str]
    """The names of the data directories."""
    target_digest: str
    """A digest of the target images' content."""
    images: dict[str, int]
    """The number of target images of each organ."""


class RunMetadata(BaseModel):
    """How a run was made, beyond its config."""

    kind: Literal["folds", "refit", "blend", "adapted"] = "folds"
    competition: Competition = DEFAULT_COMPETITION
    classes: list[str] = list(DEFAULT_COMPETITION.classes)
    """The organ of each network output."""
    fold_organs: list[list[str]] = []
    """For each fold, the organs that it was trained on."""
    extra_slide_digests: list[str] = []
    """The digests of the extra and relabelled training slides."""
    extra_fingerprints: list[str] = []
    """The fingerprints of labelled training slides that are not in `folds.csv`."""
    extra_donors: list[Donor] = []
    """The donors of those slides, unless `folds.csv` has them."""
    plugin: str | None = None
    """The digest of the training plugin."""
    plugin_model: bool = False
    """Whether its networks cannot be built without that plugin."""
    blend_weights: list[dict[str, Annotated[float, Field(gt=0, le=1)]]] = []
    """In a blend, each part's weight for each organ."""
    has_sources: bool = True
    """False if `folds.csv` has no sources or donors, as in formats 1 and 2."""
    tuned: bool = True
    """False if its thresholds were copied from a run that could not tune them."""
    adaptation: AdaptationMetadata | None = None
    weights_digest: str = ""
    """For a run whose weights were imported or averaged: a digest of their sources."""
    input_digest: str = ""
    """For a blended, rescored or adapted run: a digest of its input runs and images."""


class History(BaseModel):
    """A fold's training history."""

    loss: list[float]
    """At each step."""
    dice: dict[int, dict[str, float]]
    """Each organ's Dice on the held-out slides, by step."""
