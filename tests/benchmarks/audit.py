"""Whether `ftu audit` finds planted label faults."""

import shutil

import numpy as np
import pandas as pd
from scipy import ndimage

import ftu
from ftu import rle
from ftu.data.slides import write_labels
from ftu.evaluation.out_of_fold import score_run

TRIAL_COUNT, SLIDES_PER_FAULT = 5, 4


def shift_mask(mask, rng):
    """Shift by 5% to 15% of the side, in any direction."""
    angle, distance = rng.uniform(0, 2 * np.pi), rng.uniform(0.05, 0.15) * len(mask)
    return ndimage.shift(mask, distance * np.array([np.sin(angle), np.cos(angle)]), order=0)


def remove_half_of_the_units(mask, rng):
    units, count = ndimage.label(mask)
    return mask & ~np.isin(units, 1 + rng.permutation(count)[: count // 2])


FAULTS = {
    "transposed": lambda mask, _: mask.ravel().reshape(mask.shape, order="F"),
    "shifted": shift_mask,
    "all foreground": lambda mask, _: np.ones_like(mask),
    "half removed": remove_half_of_the_units,
}


def measure_audit(bench):
    """After `measure_recipes`: the share of planted faults that reach the top tenth"""
    run = ftu.open_run(shutil.copytree(bench.work / "cpu", bench.clear_directory("audited")))
    official, rows = run.results.read_labels(), []
    print(f"  without faults: {ftu.audit_labels(run)['suspect'].sum()} suspects")
    for rng in map(np.random.default_rng, range(TRIAL_COUNT)):
        labels, planted, candidates = dict(official), {}, iter(rng.permutation(list(official)))
        for name in list(FAULTS) * SLIDES_PER_FAULT:
            for label in map(official.get, candidates):
                mask = FAULTS[name](label.draw_mask(), rng)
                if (mask != label.draw_mask()).any():  # a label of one unit cannot be halved
                    break
            labels[label.id], planted[label.id] = (
                label._replace(intervals=rle.find_intervals(mask)),
                name,
            )
        write_labels(run.layout.get_labels_file(), labels.values())
        score_run(run)
        table = ftu.audit_labels(run)
        table = table.assign(found=table.index < len(table) / 10, fault=table["id"].map(planted))
        rows.append(table.dropna(subset="fault"))
    table = pd.concat(rows)
    print(table.groupby(["fault", table["organ"] == "lung"])["found"].agg(["sum", "count"]))
