"""The `ftu kaggle` commands that record and list leaderboard scores."""

from pathlib import Path
from typing import Annotated

import typer

from ftu.cli.output import format_number, print_table


def record(
    bundle: Annotated[Path, typer.Argument(help="The bundle that was submitted.")],
    public: Annotated[float | None, typer.Option(metavar="DICE", help="Its public score.")] = None,
    private: Annotated[
        float | None, typer.Option(metavar="DICE", help="Its private score.")
    ] = None,
    message: Annotated[
        str | None, typer.Option("--message", "-m", help="What the submission tried.")
    ] = None,
) -> None:
    """Enter a bundle's leaderboard score by hand."""
    from ftu.kaggle.leaderboard import record_scores

    record_scores(bundle, public, private, message)
    scores()


def scores() -> None:
    """List the submissions, what differed between them, and what each probe implies."""
    from ftu.home import get_home_directory
    from ftu.submission import probes
    from ftu.submission.leaderboard import LeaderboardEntry, read_leaderboard

    def format_part_dice(entry: LeaderboardEntry) -> list[str]:
        return [
            format_number(probes.estimate_part_dice(entry, board), 3) for board in probes.BOARDS
        ]

    if not (entries := read_leaderboard(get_home_directory())):
        print("No submission is recorded. `ftu kaggle submit` and `ftu kaggle record` add one.")
        return
    rows = [
        [
            entry.message,
            "\n".join(f"{key}: {value}" for key, value in differences.items()),
            "\n".join(format_number(score.dice) for score in entry.runs),
            "\n".join(format_number(score.hubmap_dice) for score in entry.runs),
            *(format_number(getattr(entry, board)) for board in probes.BOARDS),
        ]
        for entry, differences in zip(entries, probes.describe_differences(entries), strict=True)
    ]
    headings = ["submission", "what differed", "out of\nfold", "simulated", *probes.BOARDS]
    print_table(headings, rows, text_columns={"what differed"})
    if not (probe_entries := [entry for entry in entries if entry.only]):
        return
    dice_headings = [f"{board} Dice" for board in probes.BOARDS]
    rows = [[entry.message, entry.only, *format_part_dice(entry)] for entry in probe_entries]
    print()
    print_table(["probe", "part", *dice_headings], rows, text_columns={"part"})
    for series in probes.find_threshold_series(probe_entries):
        print(f"\nDice by threshold: {series.title}")
        rows = [[f"{threshold:g}", *format_part_dice(entry)] for threshold, entry in series.entries]
        print_table(["threshold", *dice_headings], rows)
    print(f"\n{probes.describe_assumptions(probe_entries[-1])}")
