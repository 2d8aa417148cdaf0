"""Extra, excluded, relabelled and pseudo-labelled slides, and refitting."""

import numpy as np
import pytest

from ftu import pseudo_label, refit, rle, score
from ftu.data.directory import read_slides
from ftu.data.images.files import read_image
from ftu.data.resampling import resize_mask
from ftu.errors import InputError
from ftu.evaluation.scores import summarise_scores
from ftu.inference.predictor import Predictor
from ftu.models.devices import get_default_device
from ftu.runs.run import Run
from ftu.splits.selection import ExtraData
from ftu.training import fold as fold_module
from tests.helpers import build_tiny_config, edit_csv, read_csv, train_folds


@pytest.fixture
def training_masks(monkeypatch):
    """For each network trained, the mask that it was given for each id."""
    masks, train_network = [], fold_module.train_network

    def record_training_masks(state, crops, *args):
        slides = crops.slides
        masks.append({slide.id: np.array(slide.load_mask()) for slide in slides})
        return train_network(state, crops, *args)

    monkeypatch.setattr(fold_module, "train_network", record_training_masks)
    return masks


@pytest.mark.slow
def test_extra_data_changes_the_training_set_but_not_the_scored_set(
    data, external_data, tmp_path, training_masks
):
    (tmp_path / "fixed.csv").write_text("id,rle\n2,\n")
    config = build_tiny_config("train.exclude=[1, '3']")
    extra_data = ExtraData([external_data], tmp_path / "fixed.csv")
    scores = train_folds(config, data, tmp_path / "run", extra_data=extra_data).summary()
    for masks in training_masks:
        assert not {"1", "3"} & masks.keys()
        assert sum(slide_id.startswith("1000") for slide_id in masks) == 15
    assert [masks["2"].any() for masks in training_masks if "2" in masks] == [False, False]
    official = summarise_scores(score(data / "train.csv", tmp_path / "run/oof.csv"))
    assert (scores["images"], scores["dice"]) == (15, official["dice"])

    with pytest.raises(InputError, match="other --extra or --relabel"):
        train_folds(config, data, tmp_path / "run")
    with pytest.raises(InputError, match="pass them again"):
        refit(tmp_path / "run", data, tmp_path / "refit")


@pytest.mark.parametrize(
    ("setting", "table", "extra", "message"),
    [
        ("train.exclude=[99]", "id,rle\n2,", False, "train.csv lacks: 99"),
        ("train.exclude=[]", "id,rle\n99,", False, "not among the slides: 99"),
        ("train.exclude=[]", "id,rle\n2,99999999 1", False, "another size"),
        ("train.exclude=[]", "id,rle\n2,", True, "also among the slides that are scored"),
    ],
)
def test_invalid_extra_data_is_rejected(data, tmp_path, setting, table, extra, message):
    (tmp_path / "fixed.csv").write_text(table)
    extra_data = ExtraData([data] * extra, tmp_path / "fixed.csv")
    with pytest.raises(InputError, match=message):
        train_folds(build_tiny_config(setting), data, tmp_path / "run", extra_data=extra_data)


@pytest.mark.slow
def test_each_fold_uses_the_pseudo_labels_of_its_holdout_teacher(
    run, data, tmp_path, training_masks
):
    pseudo_label([run], data, tmp_path / "pseudo")
    extra_data = ExtraData([tmp_path / "pseudo"])
    train_folds(build_tiny_config(), data, tmp_path / "student", extra_data=extra_data)
    slide = read_slides(data, "test")[10]
    image = read_image(slide.path), slide.organ, slide.pixel_size, slide.source
    for fold, masks in enumerate(training_masks):
        teacher = Predictor.from_runs([Run.open(run)], get_default_device(), folds=[fold])
        expected = resize_mask(teacher.predict(*image, allow_empty=True), masks[slide.id].shape)
        assert np.array_equal(masks[slide.id] > 127, expected)
    assert not np.array_equal(training_masks[0][slide.id], training_masks[1][slide.id])
    ensemble_rle = read_csv(tmp_path / "pseudo/train.csv")[10]["rle"]
    assert ensemble_rle == rle.encode(Predictor.load(run).predict(*image))

    with pytest.raises(InputError, match="would leak"):
        train_folds(
            build_tiny_config("folds.seed=1"), data, tmp_path / "other", extra_data=extra_data
        )


@pytest.mark.slow
def test_a_refit_trains_on_all_slides_and_keeps_the_thresholds(data, tmp_path, training_masks):
    train_folds(build_tiny_config(), data, tmp_path / "run")
    for _ in range(2):
        refit(tmp_path / "run", data, tmp_path / "refit")
    assert [len(masks) for masks in training_masks] == [10, 10, 10, 15]
    predictor = Predictor.load(tmp_path / "refit")
    assert len(predictor.members[0].networks) == 1
    assert predictor.thresholds == Predictor.load(tmp_path / "run").thresholds
    with pytest.raises(InputError, match="is a refit"):
        pseudo_label([tmp_path / "refit"], data, tmp_path / "pseudo")
    with pytest.raises(InputError, match="holds another run"):
        refit(tmp_path / "run", data, tmp_path / "run")


@pytest.mark.slow
def test_a_mask_corrected_in_a_pseudo_labelled_directory_is_learned(
    run, data, tmp_path, training_masks
):
    pseudo_label([run], data, tmp_path / "pseudo")
    edit_csv(tmp_path / "pseudo/train.csv", lambda rows: rows[10].update(rle=""))
    train_folds(
        build_tiny_config(), data, tmp_path / "student", extra_data=ExtraData([tmp_path / "pseudo"])
    )
    assert [(masks["100011"].any(), masks["100012"].any()) for masks in training_masks] == [
        (False, True)
    ] * 3


def test_an_extra_slide_of_a_held_out_patient_is_not_learned(
    two_organ_data, external_data, tmp_path, training_masks
):
    for directory in (two_organ_data, external_data):
        edit_csv(
            directory / "train.csv",
            lambda rows: [row.update(patient=row_index) for row_index, row in enumerate(rows)],
        )
    run = train_folds(
        build_tiny_config(), two_organ_data, tmp_path / "run", extra_data=ExtraData([external_data])
    )
    assert ["100001" in masks for masks in training_masks] == [
        fold_index != run.slides["3"].fold for fold_index in range(3)
    ]
