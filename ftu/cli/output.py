"""Printing the commands' results."""

import json
import math
import shlex
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ftu
from ftu.errors import format_truncated_list

if TYPE_CHECKING:
    import pandas as pd

    from ftu.data.slides import Slide

_HEADINGS = ("organ", "images", "Dice", "IoU")


def print_warnings(messages: Iterable[str]) -> None:
    for message in messages:
        print(f"warning: {message}", file=sys.stderr)


def print_scores(scores: "pd.DataFrame", data: Path, *, as_json: bool = False) -> None:
    from ftu.data.competition_file import load_competition
    from ftu.evaluation.scores import summarise_scores

    summary = summarise_scores(scores, load_competition(data))
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    headings, rows = list(_HEADINGS), _format_score_rows(summary)
    if "object_f1" in summary:
        headings += ["labelled\nunits", "predicted\nunits", "count\nerror", "object\nF1"]
        for row, means in zip(rows, [*summary["organs"].values(), summary], strict=True):
            error = "-" if means["count_error"] is None else f"{means['count_error']:+.0%}"
            counts = str(means["labelled_units"]), str(means["predicted_units"])
            row += [*counts, error, format_number(means["object_f1"], 3)]
    print_table(headings, rows)
    _print_means("Mean Dice", summary)


def print_run_scores(run: "ftu.Run") -> None:
    summary, competition = run.summary(), run.competition
    if len(folds := summary["folds"]) == 1:
        print(f"Fold {folds[0]} alone, at the config's fixed thresholds:")
    else:
        print(
            f"Out of fold, folds {format_truncated_list(folds)}, each at thresholds tuned on the "
            "others:"
        )
    headings, rows = list(_HEADINGS), _format_score_rows(summary)
    if simulated := summary.get(competition.private_source or ""):
        headings.append(f"simulated\n{competition.private_title}")
        for row, simulated_row in zip(rows, _format_score_rows(simulated), strict=True):
            row.append(simulated_row[2])
    used_sources = {competition.resolve_source(slide.data_source) for slide in run.slides.values()}
    sources = [source for source in competition.sources if simulated or source in used_sources]
    titles = " / ".join(map(competition.get_source_title, sources))
    for row in rows:
        thresholds = [summary["thresholds"][source].get(row[0]) for source in sources]
        row.append(" / ".join(f"{threshold:.2f}" for threshold in thresholds if threshold))
    print_table([*headings, f"{titles}\nthresholds" if len(sources) > 1 else "threshold"], rows)
    _print_means("Mean Dice", summary)
    if simulated:
        _print_means(f"As simulated {competition.private_title}", simulated)
    print_warnings(summary.get("costly_bounds", ()))


def print_comparison(table: "pd.DataFrame") -> None:
    """Print each recipe's overall Dice, and its differences from the first recipe by organ."""
    if table.empty:
        print("These runs have no scores yet; `ftu evaluate` keeps some with each run.")
    for (recipe, baseline), recipe_rows in table.groupby(["recipe", "baseline"], sort=False):
        is_baseline, rows = recipe == baseline, []
        print(f"\n{recipe}" + (" (the baseline)" if is_baseline else f" - {baseline}"))
        for row in recipe_rows.astype(object).where(recipe_rows.notna(), None).to_dict("records"):
            if row["organ"] == "all" or (row["measure"] == "out of fold" and not is_baseline):
                name = row["measure"] if row["organ"] == "all" else f"  {row['organ']}"
                rows.append(
                    [
                        name,
                        format_number(row["dice"], 3),
                        f"{row['seeds']} x {row['slides'] or '-'}",
                    ]
                )
                if row["verdict"]:
                    interval = (
                        "" if row["low"] is None else f" ± {row['high'] - row['difference']:.3f}"
                    )
                    rows[-1] += [f"{row['difference']:+.3f}{interval}", row["verdict"]]
        print_table(
            ["measure", "Dice", "seeds x slides", *([] if is_baseline else ["95% interval", ""])],
            rows,
        )
        for row in recipe_rows[
            (recipe_rows["organ"] == "all") & (recipe_rows["needs"].fillna("") != "")
        ].to_dict("records"):
            print(f"To settle {row['measure']}: {row['needs']}.")


def print_audit(table: "pd.DataFrame") -> None:
    from ftu.evaluation.audit import select_most_doubtful

    suspects = table[table["suspect"]]
    rows = (
        [row["id"], row["organ"], f"{row['doubt']:.1f}", f"{row['dice']:.3f}", row["reason"]]
        for row in select_most_doubtful(table).to_dict("records")
    )
    print_table(["id", "organ", "doubt", "Dice", "reason"], rows, text_columns={"reason"})
    print(f"{len(suspects)} of {len(table)} labels are suspect. The run's report shows them.")
    if len(suspects):
        ids = json.dumps(suspects["id"].tolist(), ensure_ascii=False, separators=(",", ":"))
        print(f"To train without them: --set {shlex.quote(f'train.exclude={ids}')}")


def print_adaptation(run: "ftu.Run") -> None:
    from ftu.evaluation import changes

    print(changes.describe_adaptation(run), "It has no out-of-fold score.")
    rows = [
        [organ, str(images), f"{before:.1%}", f"{after:.1%}", f"{agreement:.3f}"]
        for organ, images, before, after, agreement in changes.summarise_target_changes(
            run
        ).itertuples()
    ]
    print_table(["organ", "images", "area before", "area after", "Dice with teachers"], rows)
    if not run.layout.check_file.exists():
        print("To see whether adapting helps, run the same command with --check.")
        return
    print(
        "Each fold, adapted to its own held-out slides as simulated "
        f"{run.competition.private_title}:"
    )
    rows = [
        [organ, str(slides), format_number(before), format_number(after), f"{after - before:+.4f}"]
        for organ, slides, before, after in changes.summarise_adaptation_check(run).itertuples()
    ]
    print_table(["organ", "slides", "Dice before", "Dice after", "change"], rows)


def _format_score_rows(summary: Mapping[str, Any]) -> list[list[str]]:
    return [
        [name, str(means["images"]), f"{means['dice']:.4f}", f"{means['iou']:.4f}"]
        for name, means in (summary["organs"] | {"mean": summary}).items()
    ]


def _print_means(title: str, summary: Mapping[str, Any]) -> None:
    low, high = summary["dice_interval"]
    print(f"{title} {summary['dice']:.6f}, 95% interval {low:.3f} to {high:.3f}")
    if "hidden_mix_dice" in summary:
        print(f"  weighted to the hidden set's organs: {summary['hidden_mix_dice']:.4f}")


def print_slides(split: str, slides: Sequence["Slide"]) -> None:
    rows = []
    for organ in sorted({slide.organ for slide in slides}):
        group = [slide for slide in slides if slide.organ == organ]
        sides = _format_range([side for slide in group for side in slide.shape])
        rows.append(
            [organ, str(len(group)), sides, _format_range([slide.pixel_size for slide in group])]
        )
        if split == "train":
            shares = [
                ftu.rle.area(slide.intervals) / (slide.shape[0] * slide.shape[1]) for slide in group
            ]
            donors = {slide.donor or slide.id for slide in group}
            rows[-1] += [str(len(donors)), f"{sum(shares) / len(group):.1%}"]
    labelled = ["donors", "FTU area"] if split == "train" else []
    print(f"{split}: {len(slides)} slides")
    print_table(["organ", "slides", "side, px", "microns/px", *labelled], rows)


def print_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Collection[str] = ()
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (
        Column(heading, justify="left" if heading in text_columns else "right")
        for heading in headings[1:]
    )
    table = Table(headings[0], *columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False).print(table)


def format_number(value: float | None, digits: int = 4) -> str:
    return "-" if value is None or math.isnan(value) else f"{value:.{digits}f}"


def _format_range(values: Sequence[float]) -> str:
    low, high = min(values), max(values)
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"
