"""The report's charts, as SVG. Each is one panel, so that its text can be read on a phone."""

import io
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ftu.evaluation.comparing import ALL_ORGANS
from ftu.names import format_organ
from ftu.postprocessing.curves import CANDIDATE_THRESHOLDS
from ftu.report.findings import ReportData
from ftu.report.learning import LearningCurves
from ftu.runs.results import SCORE_COLUMNS

Line = tuple[Any, Any]
"""x and y"""

_COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#d55e00", "#56b4e9", "#777777")
_DASHES = ("-", "--", "-", "-.", ":")
_FIGURE_SIZE, _LEGEND_ROW = (4.4, 3.1), 0.22  # inches
_MAX_LABEL_LENGTH = 44
_apply_chart_style = mpl.rc_context(
    {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "font.size": 10.5,
        "grid.color": "#eee",
        "legend.frameon": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "ftu",
        "text.parse_math": False,  # a run's name may hold $
    }
)


class Chart(NamedTuple):
    title: str
    description: str
    """Alternative text for screen readers."""
    svg: str


@_apply_chart_style
def plot_dice_distribution(report: ReportData) -> list[Chart]:
    charts = []
    for view in report.run.views:
        axes, description_parts = _create_axes(), []
        for index, (organ, slides) in enumerate(report.organs.items()):
            dice = slides[SCORE_COLUMNS[view][0]]
            jitter = np.random.default_rng(0).uniform(-0.2, 0.2, len(dice))
            axes.scatter(
                dice, index + jitter, 16, _get_line_style(index)["color"], alpha=0.7, linewidths=0
            )
            axes.vlines(dice.mean(), index - 0.3, index + 0.3, "black")
            description_parts.append(f"{format_organ(organ)} {dice.min():.2f} to {dice.max():.2f}")
        axes.set_yticks(range(len(report.organs)), list(map(format_organ, report.organs)))
        axes.set(xlabel="Dice", xlim=(-0.02, 1.02), ylim=(len(report.organs) - 0.5, -0.5))
        charts.append(
            Chart(
                report.get_view_title(view),
                f"Each slide's Dice: {'; '.join(description_parts)}",
                _render_svg(axes),
            )
        )
    return charts


@_apply_chart_style
def plot_threshold_curves(report: ReportData) -> list[Chart]:
    charts, groups = [], defaultdict(list)
    for row in report.list_threshold_rows():
        groups[row.view, row.source].append(row)
    for (view, source), rows in sorted(groups.items()):
        lines = {format_organ(row.organ): (CANDIDATE_THRESHOLDS, row.mean_curve) for row in rows}
        axes = _plot_lines(lines, xlabel="Threshold", ylabel="Mean Dice", xlim=(0, 1), ylim=(0, 1))
        for index, row in enumerate(rows):
            axes.plot(row.used, row.used_dice, "o", color=_get_line_style(index)["color"])
        peaks = "; ".join(f"{format_organ(row.organ)} peaks at {row.best:.2f}" for row in rows)
        title, competition = report.get_view_title(view), report.run.competition
        if view == "plain" and source != competition.base_source:
            title = competition.get_source_title(source)
        charts.append(Chart(title, f"Dice against threshold: {peaks}", _render_svg(axes)))
    return charts


@_apply_chart_style
def plot_pixel_curves(report: ReportData) -> list[Chart]:
    curves = {format_organ(organ): curve for organ, curve in report.pixels.items()}
    roc = {
        f"{name} {curve.roc_area:.3f}": (curve.false_positives, curve.recall)
        for name, curve in curves.items()
    }
    precision = {
        f"{name} {curve.average_precision:.3f}": (curve.recall, curve.precision)
        for name, curve in curves.items()
    }
    panels = (
        ("ROC, with the area under each curve", roc, "False positive rate", "Recall"),
        ("Precision and recall, with average precision", precision, "Recall", "Precision"),
    )
    return [
        Chart(
            title,
            f"{title}: {'; '.join(lines)}",
            _render_svg(_plot_lines(lines, xlabel=x_label, ylabel=y_label, ylim=(0, 1.02))),
        )
        for title, lines, x_label, y_label in panels
    ]


@_apply_chart_style
def plot_learning_curves(runs: Mapping[str, LearningCurves]) -> list[Chart]:
    """Plot one run's Dice by organ, or the overall Dice of each of several runs."""
    first = next(iter(runs.values()))
    dice = {
        name: curve.dice[ALL_ORGANS] for name, curve in runs.items() if ALL_ORGANS in curve.dice
    }
    if len(runs) == 1:
        dice = {format_organ(str(organ)): curve for organ, curve in first.dice.items()}
    panels = {
        "Validation Dice": dice,
        "Training loss": {name: curve.loss for name, curve in runs.items()},
        "Learning rate": {name: curve.rate for name, curve in runs.items()},
    }
    return [_plot_by_step(title, curves) for title, curves in panels.items() if curves]


def _plot_by_step(title: str, curves: Mapping[str, Any]) -> Chart:
    axes = _plot_lines(
        {name: (curve.index, curve) for name, curve in curves.items()},
        xlabel="Step",
        xlim=0,
        ylim=0,
    )
    description_parts = "; ".join(
        f"{name} from {curve.iloc[0]:.3g} to {curve.iloc[-1]:.3g}" for name, curve in curves.items()
    )
    return Chart(title, f"{title} by step: {description_parts}", _render_svg(axes))


def _plot_lines(lines: Mapping[str, Line], **settings: Any) -> Axes:
    names = [
        name if len(name) <= _MAX_LABEL_LENGTH else f"…{name[-_MAX_LABEL_LENGTH:]}"
        for name in lines
    ]
    columns = 1 if max(map(len, names), default=0) > _MAX_LABEL_LENGTH // 2 else 2
    axes = _create_axes(legend_rows=-(-len(names) // columns))
    overall, handles = format_organ(ALL_ORGANS), list[Any]()
    for name, (x_values, y_values) in lines.items():
        index = len(handles) - (overall in list(lines)[: len(handles)])
        style = {"color": "black", "linewidth": 2.5} if name == overall else _get_line_style(index)
        handles += axes.plot(x_values, y_values, marker="." if len(x_values) < 25 else "", **style)
    axes.set(**settings)
    axes.figure.legend(handles, names, loc="outside lower center", ncols=columns, columnspacing=1)
    return axes


def _create_axes(legend_rows: int = 0) -> Axes:
    width, height = _FIGURE_SIZE
    return Figure((width, height + _LEGEND_ROW * legend_rows), layout="constrained").subplots()


def _get_line_style(index: int) -> dict[str, Any]:
    return {"color": _COLOURS[index % len(_COLOURS)], "linestyle": _DASHES[index % len(_DASHES)]}


def _render_svg(axes: Axes) -> str:
    text, figure = io.StringIO(), axes.get_figure(root=True)
    assert figure
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return "<svg" + text.getvalue().partition("<svg")[2]
