from collections import Counter
from pathlib import Path

import pytest

from ftu.config import Folds
from ftu.data.directory import read_slides
from ftu.data.slides import Slide
from ftu.errors import InputError
from ftu.splits.assignment import assign_folds
from tests.helpers import edit_csv

COUNTS = {"prostate": 21, "largeintestine": 17, "kidney": 16, "lung": 9, "spleen": 2}
SLIDES = [
    Slide(f"{organ}{index}", organ, "hpa", (1, 1), 0.4, Path(), patient=f"{organ}{index // 3}")
    for organ, count in COUNTS.items()
    for index in range(count)
]


def test_folds_are_balanced_by_organ_and_in_total():
    folds = assign_folds(SLIDES, Folds(by_donor=False))
    for organs in [COUNTS, *([organ] for organ in COUNTS)]:
        sizes = Counter(folds[slide.id] for slide in SLIDES if slide.organ in organs)
        assert max(sizes.values()) - min(sizes[fold] for fold in range(5)) <= 1


def test_folds_depend_on_the_seed_and_not_on_row_order():
    folds = assign_folds(SLIDES, Folds())
    assert folds == assign_folds(SLIDES[::-1], Folds())
    assert folds != assign_folds(SLIDES, Folds(seed=1))


def test_a_donor_stays_in_one_fold():
    folds = assign_folds(SLIDES, Folds())
    assert len({(slide.donor, folds[slide.id]) for slide in SLIDES}) == len(
        {slide.donor for slide in SLIDES}
    )
    assert set(folds.values()) == set(range(5))


@pytest.mark.parametrize(
    ("age", "sex", "donors"), [(50, "Male", 5), ("", "Male", 15), (50, "", 15)]
)
def test_a_slide_without_age_or_sex_is_its_own_donor(writable_data, age, sex, donors):
    edit_csv(
        writable_data / "train.csv", lambda rows: [row.update(age=age, sex=sex) for row in rows]
    )
    assert len({slide.donor or slide.id for slide in read_slides(writable_data, "train")}) == donors


def test_fewer_slides_than_folds_are_rejected():
    with pytest.raises(InputError, match="4 slides are too few for 5 folds"):
        assign_folds(SLIDES[:4], Folds(by_donor=False))
