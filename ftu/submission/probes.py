"""Reading the leaderboard: what differed between submissions, and what a probe's score implies."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ftu.submission.leaderboard import LeaderboardEntry

Board = Literal["public", "private"]
BOARDS: tuple[Board, ...] = ("public", "private")
_PUBLIC_SHARE = 0.5  # of the private source's images; the public score has all of the others


class ThresholdSeries(NamedTuple):
    """Probes of one organ that differ only in its threshold."""

    title: str
    entries: list[tuple[float, LeaderboardEntry]]


def describe_differences(entries: Sequence[LeaderboardEntry]) -> list[dict[str, object]]:
    """Return each entry's settings, leaving out those that all entries share."""
    settings = list(map(_list_settings, entries))
    return [
        {
            key: value
            for key, value in values.items()
            if len(entries) == 1 or any(other.get(key) != value for other in settings)
        }
        for values in settings
    ]


def estimate_part_dice(entry: LeaderboardEntry, board: Board) -> float | None:
    """Return the mean Dice of a probe's rows, given that each blank row scores 0."""
    score, competition = getattr(entry, board), entry.competition
    if score is None or not entry.only or competition.allow_empty:
        return None
    organs, sources = _parse_filter(entry)
    total = selected = 0.0
    for (organ, source), count in competition.hidden_counts.items():
        is_private = competition.private_source in (None, source)
        share = _PUBLIC_SHARE if is_private else 1
        expected_count = count * (share if board == "public" else 1 - share)
        total += expected_count
        selected += expected_count * (organ in organs and source in sources)
    return score * total / selected if selected else None


def describe_assumptions(entry: LeaderboardEntry) -> str:
    competition, title = entry.competition, entry.competition.private_title
    private_count = sum(competition.private_counts.values())
    other_count = sum(competition.hidden_counts.values()) - private_count
    return (
        f"A part's Dice is approximate. It assumes that the public score has half of the "
        f"{private_count} hidden {title} images and all {other_count} others, that the private "
        "score has the other half, and that both halves have the same mix of organs. Those counts "
        "are not known, so trust the differences between probes of one part more than their level."
    )


def find_threshold_series(entries: Sequence[LeaderboardEntry]) -> list[ThresholdSeries]:
    groups = defaultdict(list)
    for entry in entries:
        organs, sources = _parse_filter(entry)
        if not entry.only or len(organs) > 1 or not entry.thresholds:
            continue
        settings = {
            key: value for key, value in _list_settings(entry).items() if "threshold" not in key
        }
        thresholds = {source: entry.thresholds[source][organs[0]] for source in sources}
        # With several sources, a series varies the last one's: that of the private score.
        fixed_thresholds = [thresholds[source] for source in sources[:-1]]
        is_shared = len(set(thresholds.values())) == 1
        key = repr([settings, None if is_shared else fixed_thresholds])
        groups[key].append((thresholds[sources[-1]], entry))
    return [
        ThresholdSeries(
            f"{group[0][1].only} with {_format_runs(group[0][1])}",
            sorted(group, key=lambda pair: pair[0]),
        )
        for group in groups.values()
        if len(group) > 1
    ]


def _parse_filter(entry: LeaderboardEntry) -> tuple[list[str], list[str]]:
    """Return the organs and the sources that the entry predicted."""
    names, competition = entry.only.split(", "), entry.competition
    organs, sources = (
        [name for name in known if name in names] or list(known)
        for known in (competition.classes, competition.sources)
    )
    return organs, sources


def _list_settings(entry: LeaderboardEntry) -> dict[str, object]:
    only = {"only": entry.only} if entry.only else {}
    return {"runs": _format_runs(entry), **only, **entry.settings}


def _format_runs(entry: LeaderboardEntry) -> str:
    """Include each score, since a directory's name may be used for another run later."""
    return " + ".join(
        score.run + ("" if score.dice is None else f" ({score.dice:.4f})") for score in entry.runs
    )
