"""Rendering the report as one self-contained HTML file."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from markupsafe import Markup

import ftu
from ftu.data import overlays
from ftu.evaluation.changes import (
    compare_target_masks,
    describe_adaptation,
    summarise_adaptation_check,
    summarise_target_changes,
)
from ftu.evaluation.comparing import compare_pools, disambiguate_names, pool_runs
from ftu.evaluation.error_analysis import BOUNDARY_WIDTH
from ftu.evaluation.external_scores import format_external_titles, load_external_scores
from ftu.evaluation.scores import summarise_scores
from ftu.files import check_replaceable, file_starts_with, remove_stale_temporary_files, write_text
from ftu.names import format_organ
from ftu.postprocessing.thresholds import is_tuned, read_thresholds
from ftu.report import charts, pictures
from ftu.report.findings import ReportData
from ftu.report.learning import compute_learning_curves
from ftu.runs.requirements import warn_if_unfinished
from ftu.runs.run import Run
from ftu.submission.leaderboard import LocalScore, read_leaderboard

_GALLERY_SIZE = 3  # of each organ's worst slides, and of its best
_SIGNATURE = '<meta name="generator" content="ftu'


def check_report_path(out: Path) -> None:
    is_report = partial(file_starts_with, signature=_SIGNATURE, max_offset=1000)
    check_replaceable([out], "a new file or an earlier report", is_report)
    remove_stale_temporary_files(out.parent)


def render_report(runs: Sequence[Run], out: Path) -> None:
    """Write a page that describes the first run, after comparing any others with it."""
    pools, run = pool_runs(runs), runs[0]
    warn_if_unfinished(run)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "organ": format_organ,
        "rows": _convert_to_records,
        "add_line_breaks": _add_line_breaks,
    }
    names = disambiguate_names([other.name for other in runs])
    curves = {
        name: curve
        for name, other in zip(names, runs, strict=True)
        if (curve := compute_learning_curves(other))
    }
    external = load_external_scores(run)
    submissions = {
        entry.ref: entry for other in runs for entry in read_leaderboard(other.directory)
    }
    page = templates.get_template("page.html").render(
        version=ftu.__version__,
        overlays=overlays,
        run=run,
        competition=run.competition,
        names=names,
        pools=pools,
        compared_runs=[(other, LocalScore.from_run(other)) for other in runs],
        comparison=compare_pools(pools) if len(runs) > 1 else None,
        thresholds=read_thresholds(run),
        outside={
            title: summarise_scores(external[key], run.competition)
            for key, title in format_external_titles(external).items()
        },
        submissions=list(submissions.values()),
        learning=charts.plot_learning_curves(curves) if curves else [],
        **(_build_score_context(run) if run.has_score else _build_adaptation_context(run)),
    )
    write_text(out, page)


def _build_score_context(run: Run) -> dict[str, Any]:
    report = ReportData.from_run(run)
    return {
        "report": report,
        "tuned": is_tuned(run),
        "hidden_mix": run.summary()
        .get(run.competition.private_source or "", {})
        .get("hidden_mix_dice"),
        "errors": report.summarise_errors(),
        "boundary_width": BOUNDARY_WIDTH,
        "rules": report.units.compare_rules(),
        "charts": {
            "spread": charts.plot_dice_distribution(report),
            "thresholds": charts.plot_threshold_curves(report),
            "pixels": charts.plot_pixel_curves(report),
        },
        "galleries": {
            organ: _select_extreme_slides(slides) for organ, slides in report.organs.items()
        },
        "views": pictures.render_slide_panels(report),
    }


def _build_adaptation_context(run: Run) -> dict[str, Any]:
    if not run.metadata.adaptation:
        return {"views": {}}
    by_image = compare_target_masks(run)
    return {
        "description": describe_adaptation(run),
        "by_organ": summarise_target_changes(run).reset_index(),
        "by_image": by_image,
        "check": summarise_adaptation_check(run).reset_index()
        if run.layout.check_file.exists()
        else None,
        "views": pictures.render_target_panels(run, by_image),
    }


def _select_extreme_slides(slides: pd.DataFrame) -> dict[str, list[dict[Any, Any]]]:
    ranked = _convert_to_records(slides.sort_values("dice"))
    worst_count = min(_GALLERY_SIZE, (len(ranked) + 1) // 2)
    return {"Worst": ranked[:worst_count], "Best": ranked[worst_count:][::-1][:_GALLERY_SIZE]}


def _convert_to_records(table: pd.DataFrame) -> list[dict[Any, Any]]:
    """Return the rows as dicts, with None for missing values."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _add_line_breaks(name: str) -> Markup:
    """Allow a line break after each separator in a recipe's name, but not inside a number."""
    return Markup("<wbr>").join(re.split(r"(?<=[=,_])|(?<=[a-z]\.)", name))
