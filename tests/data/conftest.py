from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from ftu.data.directory import find_slide
from ftu.data.labels.units import find_unit_file, read_labelled_units
from tests.helpers import run_cli


@pytest.fixture
def import_directory(tmp_path, monkeypatch):
    """The working directory, with the 160 x 200 images `images/a.png` and `images/b.png`."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    Path("labels").mkdir()
    for seed, name in enumerate("ab"):
        PIL.Image.fromarray(
            np.random.default_rng(seed).integers(50, 255, (160, 200, 3), np.uint8)
        ).save(f"images/{name}.png")
    return tmp_path


@pytest.fixture
def run_import(import_directory):
    def run_import(*options, labels="labels"):
        defaults = "--organ=kidney", "--pixel-size=2", *(["--labels", labels] if labels else [])
        return run_cli("import", "images", "--out", "data", *defaults, *options)

    return run_import


@pytest.fixture
def read_imported():
    """Return a function that gives an imported slide's mask and its number of units."""

    def read_imported(slide_id="a"):
        slide = find_slide(Path("data"), slide_id)
        return slide.label.draw_mask(), read_labelled_units(
            slide.label, find_unit_file(slide)
        ).max()

    return read_imported
