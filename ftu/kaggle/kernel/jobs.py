"""The schemas of a kernel's job and of its report."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, JsonValue

from ftu.competition import DEFAULT_COMPETITION, Competition
from ftu.config import Config, Overrides, parse_overrides
from ftu.errors import InputError, format_suggestion
from ftu.inference.options import PredictOptions
from ftu.names import parse_organ, parse_source
from ftu.postprocessing.thresholds import GivenThresholds
from ftu.rle import Shape
from ftu.runs.estimates import TrainingEstimate
from ftu.submission.writing import SUBMISSION_NAME

# A kernel's output files.
SUBMISSION_FILE = Path(SUBMISSION_NAME)
REPORT_FILE = Path("report.json")
RUN_PACK_FILE = Path("run.pack")

REHEARSAL_VARIABLE = "FTU_REHEARSAL"
NO_GPU_MESSAGE = (
    "Kaggle gave the kernel no GPU; verify your phone number at https://www.kaggle.com/settings, "
    "and check your weekly GPU quota"
)


class RowFilter(BaseModel):
    """The rows that a probe predicts. An empty list means all."""

    organs: list[str] = []
    sources: list[str] = []

    @classmethod
    def parse(cls, conditions: Iterable[str]) -> Self:
        """Parse conditions such as `organ=lung` and `source=hubmap`."""
        organs, sources = set(), set()
        for condition in conditions:
            key, _, value = (part.strip() for part in condition.lower().partition("="))
            if key not in ("organ", "source"):
                raise InputError(f"--only takes organ=NAME or source=NAME, got {condition!r}")
            if key == "organ":
                organs.add(parse_organ(value))
            else:
                sources.add(parse_source(value) or "")
        return cls(organs=sorted(organs), sources=sorted(sources))

    def validate_names(self, competition: Competition) -> None:
        for kind, names, known in (
            ("organ", self.organs, competition.classes),
            ("source", self.sources, competition.sources),
        ):
            if unknown := sorted(set(names) - known.keys()):
                raise InputError(
                    f"the competition has no {kind} {unknown[0]!r}; "
                    f"{format_suggestion(unknown[0], known)}"
                )

    def includes_organ(self, organ: str) -> bool:
        return not self.organs or organ in self.organs

    def includes(self, organ: str, source: str | None) -> bool:
        return self.includes_organ(organ) and (not self.sources or source in self.sources)

    def __str__(self) -> str:
        return ", ".join(self.organs + self.sources)


class PredictJob(BaseModel):
    kind: Literal["predict"] = "predict"
    competition: Competition = DEFAULT_COMPETITION
    only: RowFilter = RowFilter()
    hours: float = 8.5
    options: PredictOptions = PredictOptions()
    adapt: dict[str, JsonValue] | None = None
    """The settings for adapting, or None not to adapt."""
    requires_adaptation: bool = False
    """Whether the kernel fails, instead of keeping any unadapted masks."""

    @classmethod
    def parse(
        cls,
        only: Iterable[str],
        hours: float,
        overrides: Overrides,
        thresholds: GivenThresholds,
        *,
        adapt: bool,
        requires_adaptation: bool = False,
    ) -> Self:
        settings, adapt = parse_overrides(overrides), adapt or requires_adaptation
        Config().apply_overrides(settings)
        adapt_settings = {
            key: settings.pop(key) for key in list(settings) if key.startswith("adapt.")
        }
        if adapt_settings and not adapt:
            raise InputError(f"{min(adapt_settings)} needs --adapt")
        options = PredictOptions.parse(settings, thresholds)
        return cls(
            only=RowFilter.parse(only),
            hours=hours,
            options=options,
            adapt=adapt_settings if adapt else None,
            requires_adaptation=requires_adaptation,
        )


class TrainJob(BaseModel):
    kind: Literal["train"] = "train"
    competition: Competition = DEFAULT_COMPETITION
    config: Config
    """Its local paths are relative to the bundle's inputs, as `extra` and `relabel` are."""
    folds: list[int]
    hours: float
    extra: list[str] = []
    relabel: str | None = None
    inputs_digest: str = ""
    is_estimate: bool = False
    """Whether it only times a few steps."""


class ImageReport(BaseModel):
    organ: str
    source: str | None
    shape: Shape
    seconds: float = 0


class AdaptationReport(BaseModel):
    images: int
    trial: bool
    """Whether it took only a few steps, to prove that it runs."""
    steps: int = 0
    error: str | None = None
    kept_unadapted: dict[str, str] = {}
    """The organs whose adapted masks diverge from the teachers', and by how much."""


class PredictReport(BaseModel):
    images: dict[str, ImageReport]
    blanked: list[str]
    failed: list[str]
    devices: list[str] = []
    start_up_seconds: float = 0
    seconds: float = 0
    share_of_work: float = 1
    """Below 1 if TTA or models were dropped."""
    adaptation: AdaptationReport | None = None


class TrainReport(BaseModel):
    estimate: TrainingEstimate | None = None
    error: str | None = None
