"""How adaptation changed the targets' masks, relative to the teachers'."""

import pandas as pd

from ftu import rle
from ftu.data.csv_files import unescape_cells
from ftu.data.tables import read_table
from ftu.metrics import Overlap
from ftu.runs.metadata import TARGET_COLUMNS
from ftu.runs.run import Run


def describe_adaptation(run: Run) -> str:
    adaptation = run.metadata.adaptation
    assert adaptation
    return (
        f"{run.name} is a student of {' and '.join(adaptation.teachers)}, adapted to "
        f"{sum(adaptation.images.values())} unlabelled images of "
        f"{' and '.join(adaptation.targets)}."
    )


def compare_target_masks(run: Run) -> pd.DataFrame:
    """Return each target's masks, their area shares and their Dice, in ascending order of Dice."""
    table = read_table(run.layout.targets_file, TARGET_COLUMNS)
    table["name"] = unescape_cells(table["name"])
    pixels = table["img_height"] * table["img_width"]
    for stage in ("before", "after"):
        table[stage] = table[stage].map(rle.parse)
        table[f"area_{stage}"] = (table[stage].map(rle.area) / pixels).astype(float)
    overlaps = map(Overlap.from_intervals, table["before"], table["after"])
    return table.assign(agreement=[overlap.dice for overlap in overlaps]).sort_values("agreement")


def summarise_target_changes(run: Run) -> pd.DataFrame:
    groups = compare_target_masks(run).groupby("organ")
    means = groups[["area_before", "area_after", "agreement"]].mean()
    return pd.concat([groups.size().rename("images"), means], axis=1)


def summarise_adaptation_check(run: Run) -> pd.DataFrame:
    """Return the slide count and Dice before and after, by organ, from `ftu adapt --check`."""
    table = pd.read_csv(run.layout.check_file)
    groups = pd.concat([table, table.assign(organ="all")]).groupby("organ")
    means = pd.concat([groups.size().rename("slides"), groups[["before", "after"]].mean()], axis=1)
    return means.sort_index(key=lambda organs: organs == "all", kind="stable")
