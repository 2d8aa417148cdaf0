import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient

import ftu
from tests.helpers import decode_reference, read_csv


def test_every_name_loads_and_is_documented():
    assert all(getattr(ftu, name).__doc__ for name in ftu.__all__)
    with pytest.raises(AttributeError):
        _ = ftu.nothing


def test_read_table_load_slide_and_show_agree_with_the_files(writable_data):
    table = ftu.read_table(str(writable_data / "train.csv"))
    assert table.loc[2, ["id", "organ", "pixel_size", "tissue_thickness"]].tolist() == [
        "3",
        "lung",
        0.4,
        4,
    ]
    assert table["rle"].tolist() == [row["rle"] for row in read_csv(writable_data / "train.csv")]
    image, mask = ftu.load_slide(str(writable_data), 3)
    assert np.array_equal(mask, decode_reference(table["rle"][2], image.shape[:2]))
    assert ftu.load_slide(writable_data, "100001")[1] is None
    assert ftu.show(image, mask).get_xlim() == (0, image.shape[1])
    with pytest.raises(ftu.InputError, match="no readable slide with id 99"):
        ftu.load_slide(writable_data, 99)


def test_score_accepts_dataframes_from_pandas(run, data):
    truth, opened = pd.read_csv(data / "train.csv"), ftu.open_run(str(run))
    masks = pd.read_csv(run / "oof.csv")
    columns = ["id", "organ", "dice", "iou"]
    assert ftu.score(truth, masks).equals(opened.scores()[columns])
    assert pd.read_csv(run / "scores.csv")["dice"].tolist() == pytest.approx(
        opened.scores()["dice"].tolist()
    )
    masks.loc[0, "rle"] = np.nan
    assert ftu.score(truth.set_index("id"), masks)["dice"][0] == 0


def test_reprs_are_short(run):
    opened = ftu.open_run(run)
    assert (
        max(len(repr(model)) for model in (opened, ftu.Predictor.load(opened)))
        < len(str(run)) + 100
    )


@pytest.mark.slow
def test_predicting_needs_no_training_or_report_library(run, two_organ_data):
    code = "import ftu, sys; ftu.predict(*sys.argv[1:]); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", code, run, two_organ_data], text=True
    ).split()
    assert {"albumentations", "matplotlib", "kaggle", "sklearn", "torch"} & set(modules) == {
        "torch"
    }


@pytest.mark.slow
def test_the_example_notebook_runs(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "docs/example.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    assert len(read_csv(tmp_path / "runs/example/submission.csv")) == 15


@pytest.mark.parametrize("function", [ftu.blend, ftu.write_report])
def test_an_empty_list_of_runs_is_an_input_error(function, tmp_path):
    with pytest.raises(ftu.InputError, match="at least one run"):
        function([], tmp_path / "out")


@pytest.mark.parametrize(
    "threshold", [np.float32(0.25), np.array(0.25), {"lung": np.float16(0.25)}]
)
def test_a_threshold_may_be_a_numpy_number(run, threshold):
    assert ftu.Predictor.load(run, threshold=threshold).threshold("lung") == 0.25


def test_evaluate_takes_a_dataframe_as_truth(writable_run, two_organ_data):
    path = two_organ_data / "solution.csv"
    assert ftu.evaluate(writable_run, two_organ_data, pd.read_csv(path)).equals(
        ftu.evaluate(writable_run, two_organ_data, path)
    )
