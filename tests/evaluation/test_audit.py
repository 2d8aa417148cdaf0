import shlex

import numpy as np
import pytest
from scipy import ndimage

import ftu
from ftu import rle
from ftu.data.slides import Label, write_labels
from ftu.evaluation.error_analysis import decompose_dice_loss
from ftu.evaluation.out_of_fold import score_run
from ftu.metrics import Overlap
from tests.helpers import (
    assert_failure,
    assert_success,
    draw_disc,
    edit_csv,
    read_csv,
    run_cli,
    train_tiny_run,
)


def remove_half_of_the_units(mask):
    units, _ = ndimage.label(mask)
    return mask & (units % 2 == 0)


FAULTS = {
    "is transposed": lambda mask: mask.ravel().reshape(mask.shape, order="F"),
    "is flipped vertically": np.flipud,
    "is shifted by": lambda mask: ndimage.shift(mask, (90, -60), order=0),
    "covers 100%": np.ones_like,
    "the label lacks": remove_half_of_the_units,
}


def plant_fault(directory, fault):
    """Replace the label of the best-scored slide, and return its original label."""
    run = ftu.open_run(directory)
    labels, scores = run.results.read_labels(), run.scores()
    original = labels[scores["id"][scores["dice"].idxmax()]]
    labels[original.id] = original._replace(
        intervals=rle.find_intervals(fault(original.draw_mask()))
    )
    write_labels(run.layout.get_labels_file(), labels.values())
    score_run(run)
    return original


@pytest.mark.parametrize("reason", FAULTS)
def test_a_planted_fault_ranks_first_with_its_reason(writable_run, reason):
    original = plant_fault(writable_run, FAULTS[reason])
    table = ftu.audit_labels(writable_run)
    first = table.iloc[0]
    assert (len(table), first["id"], first["suspect"]) == (15, original.id, True)
    assert reason in first["reason"]
    if reason.startswith("is "):
        assert Overlap.from_intervals(original.intervals, rle.parse(first["rle"])).dice > 0.8


def test_the_output_serves_relabel_and_exclude(writable_run, data, tmp_path):
    original = plant_fault(writable_run, np.ones_like)
    output = assert_success(
        run_cli("audit", writable_run, "--csv", table := tmp_path / "audit.csv")
    )
    official = {row["id"]: row["rle"] for row in read_csv(data / "train.csv")}
    assert [row["id"] for row in read_csv(table) if row["rle"] != official[row["id"]]] == [
        original.id
    ]
    options = shlex.split(output.partition("without them: ")[2].splitlines()[0])
    assert_success(train_tiny_run(data, tmp_path / "new", "--fold=0", "--relabel", table, *options))
    assert original.id in ftu.open_run(tmp_path / "new").config.train.exclude
    assert_failure(run_cli("audit", writable_run, "--csv", data / "train.csv"), "an earlier audit")


def test_an_audit_with_the_users_corrections_is_not_overwritten(run, tmp_path):
    command = "audit", run, "--csv", tmp_path / "audit.csv"
    for _ in range(2):
        assert_success(run_cli(*command))
    edit_csv(tmp_path / "audit.csv", lambda rows: rows[0].update(rle="1 5"))
    assert_failure(run_cli(*command), "would be overwritten")
    assert read_csv(tmp_path / "audit.csv")[0]["rle"] == "1 5"


def test_lost_dice_is_divided_by_cause():
    shape = (200, 300)
    found, missed, false = (
        draw_disc(shape, centre, 20) for centre in ((50, 50), (150, 50), (99, 250))
    )
    enlarged = draw_disc(shape, (50, 50), 24)
    label = Label("1", "kidney", shape, 2, rle.find_intervals(found | missed))
    loss = decompose_dice_loss(label, rle.find_intervals(enlarged | false))
    areas = np.array([enlarged.sum() - found.sum(), missed.sum(), false.sum()])
    assert loss == pytest.approx(areas / (3 * found.sum() + enlarged.sum()))
    assert decompose_dice_loss(label, rle.union([])) == (0, 1, 0)


def test_scores_have_each_slides_precision_recall_and_area_ratio(run):
    opened = ftu.open_run(run)
    labels = opened.results.read_labels()
    masks, rows = opened.results.read_masks(labels), read_csv(run / "scores.csv")
    for row in rows:
        truth, mask = (
            labels[row["id"]].draw_mask(),
            rle.draw(masks[row["id"]], labels[row["id"]].shape),
        )
        actual = [float(row[name]) for name in ("precision", "recall", "area_ratio")]
        assert actual == pytest.approx(
            [truth[mask].mean(), mask[truth].mean(), mask.sum() / truth.sum()]
        )
    recalls = [float(row["recall"]) for row in rows if row["organ"] == "lung"]
    assert opened.summary()["pixel_rates"]["lung"]["recall"] == pytest.approx(np.mean(recalls))
