"""Normalisation of the organ, source and patient names that users type."""

import re
import unicodedata

from ftu.competition import DEFAULT_COMPETITION
from ftu.errors import InputError, find_close_match

_RESERVED_ORGAN_NAMES = ("all", "mean", "nan", "na", "none")


def normalize_name(text: str) -> str:
    """Return `text` in lower case and NFKC form, with single spaces and no invisible characters."""
    characters = unicodedata.normalize("NFKC", text)
    visible = "".join(char for char in characters if unicodedata.category(char) != "Cf")
    return " ".join(visible.casefold().split())


def parse_organ(text: str) -> str:
    """Convert `Large Intestine` to `largeintestine`, and `Colon gland` to `colon_gland`."""
    name = re.sub(r"[\s_-]+", "_", normalize_name(text))
    if (joined := name.replace("_", "")) in DEFAULT_COMPETITION.classes:
        return joined
    if match := find_close_match(joined, DEFAULT_COMPETITION.classes):
        raise InputError(f"unknown organ {text[:40]!r}; did you mean {match!r}?")
    if not re.fullmatch(r"[^\W\d]\w{0,39}", name) or name in _RESERVED_ORGAN_NAMES:
        raise InputError(f"{text[:40]!r} is not a valid organ name, such as kidney or islet")
    return name


def format_organ(organ: str) -> str:
    return {"largeintestine": "large intestine"}.get(organ, organ).replace("_", " ").capitalize()


def parse_source(text: str | None) -> str | None:
    """Return a source's name in lower case, or None. A misspelt default source is an error."""
    name, sources = normalize_name(text or ""), DEFAULT_COMPETITION.sources
    if (letters := re.sub(r"[\W_]", "", name)) in sources:
        return letters
    words = re.findall(r"[^\W\d_]+", name)
    named_sources = (source for source in sources if source in words)
    if match := find_close_match(letters, sources) or next(named_sources, None):
        raise InputError(f"unknown source {str(text)[:40]!r}; did you mean {match!r}?")
    return name or None
