import json
import pickle
from collections import Counter

import numpy as np
import pytest

from ftu.errors import InputError
from ftu.inference.predictor import Predictor
from ftu.runs.run import Run
from tests.helpers import edit_csv


def test_a_finished_run_holds_only_its_documented_files(run):
    def get_file_pattern(path):
        directory = path.parent.name
        return (
            directory
            if directory in ("oof", "oof_hubmap", "thumbnails")
            else path.name.split(".")[0]
        )

    kinds = Counter(get_file_pattern(path) for path in run.rglob("[!.]*") if path.is_file())
    once = [
        "run",
        "folds",
        "scores",
        "scores",
        "thresholds",
        "labels",
        "labels_hubmap",
        "oof",
        "oof_hubmap",
    ]
    for_folds, for_slides = ["weights", "history", "events"], ["oof", "oof_hubmap", "thumbnails"]
    del kinds["leaderboard"], kinds["verifier"]
    assert kinds == Counter(once + 3 * for_folds + 15 * for_slides)


def test_a_run_names_no_local_path(run, data):
    for path in [*run.glob("*.json"), *run.glob("*.csv")]:
        assert str(data.parent) not in path.read_text()


def test_a_newer_format_is_rejected(writable_run):
    (writable_run / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="newer ftu"):
        Run.open(writable_run)


@pytest.mark.parametrize("name", ["run.json", "thresholds.json", "fold_1/weights.safetensors"])
def test_a_corrupt_file_is_rejected_by_name(writable_run, name):
    (writable_run / name).write_bytes((writable_run / name).read_bytes()[:30])
    with pytest.raises(InputError, match=f"{name} is missing or damaged"):
        Predictor.load(writable_run)


def test_a_directory_without_run_json_is_rejected(tmp_path):
    with pytest.raises(InputError, match="not a run directory"):
        Run.open(tmp_path)


def test_an_id_with_path_separators_is_rejected(writable_run):
    edit_csv(writable_run / "folds.csv", lambda rows: rows[0].update(id="../../secret"))
    with pytest.raises(InputError, match=r"folds\.csv line 2 .*file name"):
        Run.open(writable_run)


def test_pickles_in_a_run_are_not_loaded(writable_run, tmp_path):
    class Visitor:
        def __reduce__(self):
            return (tmp_path / "visited").touch, ()

    (writable_run / "fold_0/weights.safetensors").write_bytes(pickle.dumps(Visitor()))
    np.save(file := next(writable_run.glob("fold_0/oof/*.npy")), np.array([Visitor()]))
    with pytest.raises(InputError, match="damaged"):
        Predictor.load(writable_run)
    with pytest.raises(InputError, match="damaged"):
        Run.open(writable_run).results.load_probabilities(file.stem)
    assert not (tmp_path / "visited").exists()
