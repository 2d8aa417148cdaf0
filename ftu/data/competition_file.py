"""`competition.toml`, which describes the competition of a data directory."""

import dataclasses
import re
import tomllib
from collections.abc import Collection
from pathlib import Path

from ftu.competition import DEFAULT_COMPETITION, Competition, Source
from ftu.data.tables import check_pixel_size
from ftu.errors import ErrorCollector, InputError, format_truncated_list
from ftu.names import parse_organ, parse_source

COMPETITION_FILE = "competition.toml"


def load_competition(data: Path) -> Competition:
    """Return the competition that `data` describes, or the default one if it has no such file."""
    if not (path := data / COMPETITION_FILE).exists():
        return DEFAULT_COMPETITION
    from pydantic import TypeAdapter, ValidationError  # slow to import, and rarely needed

    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        competition = TypeAdapter(Competition).validate_python(content)
    except ValidationError as error:
        lines = (
            f"{path}: {'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()
        )
        raise InputError("\n".join(lines)) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error
    errors = ErrorCollector()
    with errors.collect(str(path)):
        _validate_names(competition)
    for name, source in competition.sources.items():
        with errors.collect(f"{path}: sources.{name}"):
            _validate_source(source, competition.classes)
    errors.raise_if_any()
    return competition


def _validate_names(competition: Competition) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", competition.slug, re.ASCII):
        raise InputError(
            f"slug must be the last part of a Kaggle address, got {competition.slug!r}"
        )
    if not competition.classes or not competition.sources:
        raise InputError("classes and sources each need at least one entry")
    normalized = {name: parse_organ(name) for name in competition.classes}
    normalized |= {
        name: re.sub(r"\W", "_", parse_source(name) or "_") for name in competition.sources
    }
    for name, expected in normalized.items():
        if name != expected:
            raise InputError(f"write the name {name!r} as {expected!r}")
    if competition.private_source not in (None, *list(competition.sources)[1:]):
        raise InputError(
            f"private_source must name a source after the first, got {competition.private_source!r}"
        )
    for name in dataclasses.astuple(competition.paths):
        if Path(name).name != name or name in ("", ".."):
            raise InputError(f"paths must be names inside the data directory, got {name!r}")


def _validate_source(source: Source, classes: Collection[str]) -> None:
    pixel_sizes = source.pixel_size if isinstance(source.pixel_size, dict) else {}
    if unknown := {*pixel_sizes, *source.class_threshold_bounds, *source.hidden_counts} - {
        *classes
    }:
        raise InputError(f"{format_truncated_list(sorted(unknown))} is not among the classes")
    for organ in classes:
        if (pixel_size := source.get_pixel_size(organ)) is not None:
            check_pixel_size(pixel_size)
    for low, high in (source.threshold_bounds, *source.class_threshold_bounds.values()):
        if not 0 < low <= high <= 1:
            raise InputError(
                f"threshold bounds must satisfy 0 < low <= high <= 1, got {low}, {high}"
            )
    if source.image_width <= 0 or min(source.hidden_counts.values(), default=1) <= 0:
        raise InputError("image_width and hidden_counts must be positive")
