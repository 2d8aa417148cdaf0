"""Comparing recipes. Runs that differ only in `train.seed` are pooled into one recipe."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ftu.config import Config
from ftu.errors import InputError
from ftu.evaluation.differences import Difference, compute_paired_difference
from ftu.evaluation.external_scores import format_external_titles, load_external_scores
from ftu.files import hash_value
from ftu.runs.results import SCORE_COLUMNS
from ftu.runs.run import Run
from ftu.submission.leaderboard import read_leaderboard

log = logging.getLogger(__name__)

ALL_ORGANS = "all"
OUT_OF_FOLD = "out of fold"
COMPARISON_COLUMNS = (
    "recipe",
    "baseline",
    "measure",
    "organ",
    "dice",
    "seeds",
    "slides",
    *Difference._fields,
)
_MAX_KEYS_IN_NAME = 3


@dataclass(frozen=True)
class RunPool:
    """The runs of one recipe, one for each seed."""

    name: str
    runs: Sequence[Run]
    settings: dict[str, Any]
    """The settings in which the compared recipes differ."""


def pool_runs(runs: Sequence[Run]) -> list[RunPool]:
    """Group `runs` by recipe, in their given order."""
    if not runs:
        raise InputError("expected at least one run, got none")
    by_recipe = defaultdict(list)
    for run in runs:
        by_recipe[compute_recipe_digest(run, 16)].append(run)
    groups = list(map(_select_complete_runs, by_recipe.values()))
    recipes = [_describe_recipe(group[0]) for group in groups]
    keys = dict.fromkeys(key for recipe in recipes for key in recipe)
    differing = [key for key in keys if len({repr(recipe.get(key)) for recipe in recipes}) > 1]
    settings = [{key: recipe.get(key) for key in differing} for recipe in recipes]
    is_named_by_settings = (
        0 < len(differing) <= _MAX_KEYS_IN_NAME
        and set(differing) <= Config().flatten_settings().keys()
    )
    names = [
        ", ".join(f"{key}={value}" for key, value in values.items())
        if is_named_by_settings
        else group[0].name
        for group, values in zip(groups, settings, strict=True)
    ]
    return list(map(RunPool, disambiguate_names(names), groups, settings))


def disambiguate_names(names: Sequence[str]) -> list[str]:
    return [
        name if names.count(name) == 1 else f"{name} ({number})"
        for number, name in enumerate(names, start=1)
    ]


def compare_pools(pools: Sequence[RunPool]) -> pd.DataFrame:
    """Return a row for each recipe, measure and organ, compared with the first recipe."""
    external_keys = {
        key for pool in pools for run in pool.runs for key in load_external_scores(run)
    }
    titles = format_external_titles(external_keys)
    scores, rows = [_collect_slide_scores(pool, titles) for pool in pools], []
    for pool, pool_scores in zip(pools, scores, strict=True):
        names = {"recipe": pool.name, "baseline": pools[0].name}
        for measure, table in pool_scores.items():
            baseline = None if pool is pools[0] else scores[0].get(measure)
            rows += [
                names | {"measure": measure} | row for row in _compare_by_organ(table, baseline)
            ]
        rows += [names | row for row in _average_leaderboard_scores(pool)]
    return pd.DataFrame(rows, columns=COMPARISON_COLUMNS).astype({"seeds": int, "slides": "Int64"})


def compute_recipe_digest(run: Run, length: int = 6) -> str:
    """Return a digest that is equal for runs that differ only in their seed."""
    return hash_value(_describe_recipe(run), length)


def _select_complete_runs(runs: Sequence[Run]) -> list[Run]:
    """Return one run for each seed, without any whose folds are a subset of another run's."""
    finished = [set(run.finished_folds) for run in runs]
    by_seed: dict[object, Run] = {}
    for run, folds in zip(runs, finished, strict=True):
        if any(folds < other for other in finished):
            log.info(
                "%s is left out: another run of its recipe has more finished folds", run.directory
            )
        else:
            by_seed.setdefault(tuple(part.config.train.seed for part in run.parts or [run]), run)
    return list(by_seed.values())


def _describe_recipe(run: Run) -> dict[str, Any]:
    """Return the config without its seed, and a description of the training data."""
    metadata = run.metadata
    ignored = ("train.seed", "train.cpu_processes", *(() if metadata.adaptation else ("adapt.",)))
    settings = {
        key: value
        for key, value in run.config.flatten_settings().items()
        if not key.startswith(ignored)
    }
    if metadata.kind == "blend":
        settings["parts"] = list(map(compute_recipe_digest, run.parts))
    if metadata.weights_digest:
        settings["weights"] = metadata.weights_digest[:6]
    if adaptation := metadata.adaptation:
        settings["teachers"] = adaptation.teacher_recipes
        settings["adapted to"] = (
            f"{sum(adaptation.images.values())} images ({adaptation.target_digest[:6]})"
        )
    slides, extra = (
        sorted((slide.digest, slide.fold) for slide in run.slides.values()),
        metadata.extra_slide_digests,
    )
    return settings | {
        "kind": metadata.kind,
        "slides": f"{len(slides)} ({hash_value(slides)})",
        "extra or relabelled slides": f"{len(extra)} ({hash_value(extra)})",
        "plugin": metadata.plugin,
    }


def _collect_slide_scores(
    pool: RunPool, external_titles: Mapping[str, str]
) -> dict[str, pd.DataFrame]:
    """Return, for each measure, Dice by slide and seed, on the slides that every seed scored."""
    columns: dict[str, list[pd.Series[float]]] = defaultdict(list)
    for run in pool.runs:
        tables = {}
        if run.has_score:
            scores = run.scores()
            scores["digest"] = [run.slides[slide_id].digest for slide_id in scores["id"]]
            for view in run.views:
                title = (
                    OUT_OF_FOLD if view == "plain" else f"simulated {run.competition.private_title}"
                )
                tables[title] = scores.assign(dice=scores[SCORE_COLUMNS[view][0]])
        tables |= {
            f"outside: {external_titles[key]}": table
            for key, table in load_external_scores(run).items()
        }
        for measure, table in tables.items():
            columns[measure].append(table.groupby(["organ", "digest"])["dice"].mean())
    return {
        measure: pd.concat(series, axis=1, join="inner", ignore_index=True)
        for measure, series in columns.items()
    }


def _compare_by_organ(
    table: pd.DataFrame, baseline: pd.DataFrame | None
) -> Iterator[dict[str, Any]]:
    if baseline is not None and len(common := table.index.intersection(baseline.index)):
        table = table.loc[common]
    else:
        baseline = None
    organs = table.index.get_level_values("organ")
    for organ in [*sorted(set(organs)), ALL_ORGANS] if len(table) else ():
        scores = table if organ == ALL_ORGANS else table[organs == organ]
        row = {
            "organ": organ,
            "dice": scores.to_numpy().mean(),
            "seeds": scores.shape[1],
            "slides": len(scores),
        }
        if baseline is not None:
            row |= compute_paired_difference(
                baseline.loc[scores.index].to_numpy().T, scores.to_numpy().T
            )._asdict()
        yield row


def _average_leaderboard_scores(pool: RunPool) -> Iterator[dict[str, Any]]:
    """Yield the mean over seeds of each run's latest complete single-run submission."""
    run_entries = (
        [
            entry
            for entry in read_leaderboard(run.directory)
            if len(entry.runs) == 1 and not entry.only
        ]
        for run in pool.runs
    )
    latest = [entries[-1] for entries in run_entries if entries]
    for board in ("public", "private"):
        if len(
            scores := pd.Series([getattr(entry, board) for entry in latest], dtype=float).dropna()
        ):
            yield {
                "measure": f"{board} leaderboard",
                "organ": ALL_ORGANS,
                "dice": scores.mean(),
                "seeds": len(scores),
            }
