"""Work on masks alone."""

from functools import partial

import cv2
import numpy as np
import pandas as pd

from ftu import metrics, rle
from ftu.data.slides import Label
from ftu.postprocessing.curves import CANDIDATE_THRESHOLDS, compute_dice_curve
from ftu.postprocessing.pipeline import Pipeline
from tests.benchmarks.bench import FTU, print_ratios, run_python, time_interleaved, time_per_item


def get_label_tables(bench):
    return {"mini": bench.mini / "train.csv", "3000 px": bench.real_labels}


def sample_labels(table, count):
    rows = pd.read_csv(table).sample(count, random_state=0).itertuples()
    return [(row.rle, (row.img_height, row.img_width)) for row in rows]


def measure_rle(bench):
    """RLE, for one mask"""
    from pycocotools import mask as coco  # the other suites must run without this extra

    for size, table in get_label_tables(bench).items():
        labels = sample_labels(table, 30)
        for order, name in (("C", "rows"), ("F", "columns")):
            masks = [rle.decode(*label).astype(np.uint8, order) for label in labels]
            assert list(map(rle.encode, masks)) == list(map(bench.baseline.encode, masks))
            print_ratios(
                f"encode, {size}, stored by {name}",
                time_per_item(rle.encode, masks),
                baseline=time_per_item(bench.baseline.encode, masks),
                pycocotools=time_per_item(lambda mask: coco.encode(np.asfortranarray(mask)), masks),
            )
        print_ratios(
            f"decode, {size}",
            time_per_item(lambda label: rle.decode(*label), labels),
            baseline=time_per_item(
                lambda label: bench.baseline.decode(label[0], *label[1]), labels
            ),
            pycocotools=time_per_item(coco.decode, list(map(coco.encode, masks))),
        )


def measure_scoring(bench):
    """Scoring a table, whole process"""
    for size, table in get_label_tables(bench).items():
        scorers = (*FTU, "score"), [bench.get_tool_path("reference_score")]
        ftu_result, peer_result = time_interleaved(*((*scorer, table, table) for scorer in scorers))
        print_ratios(size, ftu_result, reference=peer_result)


def measure_tuning(bench):
    """Dice at every threshold, for one slide"""

    def compute_reference_curve(probabilities, truth):
        enlarged = (
            cv2.resize(probabilities, truth.shape[::-1]) > threshold
            for threshold in CANDIDATE_THRESHOLDS
        )
        return [metrics.dice(mask, truth) for mask in enlarged]

    for size, table in get_label_tables(bench).items():
        truths = [rle.decode(*label) for label in sample_labels(table, 8)]
        small = [
            cv2.resize(truth.astype("f4"), (300, 300), interpolation=cv2.INTER_AREA)
            for truth in truths
        ]
        maps = [cv2.GaussianBlur(fraction, (0, 0), 3) for fraction in small]
        by_rows = list(zip(maps, map(np.ascontiguousarray, truths), strict=True))
        labels = [Label("", "lung", truth.shape, 1, rle.find_intervals(truth)) for truth in truths]
        by_columns = list(zip(maps, labels, strict=True))
        compute_curve = partial(compute_dice_curve, pipeline=Pipeline(), allow_empty=False)
        np.testing.assert_allclose(
            compute_curve(*by_columns[0]), compute_reference_curve(*by_rows[0]), atol=0.01
        )
        ftu_result = time_per_item(
            lambda pair, compute_curve=compute_curve: compute_curve(*pair), by_columns
        )
        print_ratios(
            size,
            ftu_result,
            plain=time_per_item(lambda pair: compute_reference_curve(*pair), by_rows, 1),
        )


def measure_startup(_):
    """Starting"""
    print_ratios("ftu --help", min(run_python(*FTU, "--help").seconds for _ in range(5)))
