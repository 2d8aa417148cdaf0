import os
import shutil
from contextlib import suppress

import pytest
from filelock import FileLock, Timeout
from hypothesis import settings

from ftu.data.synthetic import write_synthetic_data
from ftu.garbage_collection import raise_collection_threshold
from ftu.home import get_home_directory
from ftu.instances.out_of_fold import load_or_fit_verifier
from ftu.report import charts
from ftu.runs.run import Run
from tests.helpers import build_tiny_config, filter_rows, read_csv, train_folds

raise_collection_threshold()
os.environ["HF_HUB_OFFLINE"] = "1"  # no test may need a download
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A directory that all pytest-xdist workers of this session share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def data(shared_directory):
    """Fifteen small synthetic training slides and fifteen test slides. Read-only."""
    directory = shared_directory / "shared_data"
    with FileLock(shared_directory / "data.lock"):
        if not (directory / "solution.csv").exists():
            write_synthetic_data(directory, per_organ=3, microns=360)
    return directory


@pytest.fixture
def writable_data(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")


@pytest.fixture
def two_organ_data(writable_data):
    """Three slides each of lung and prostate, which train quickly."""
    for table in ("train.csv", "test.csv", "solution.csv"):
        filter_rows(writable_data / table, lambda row: row["organ"] in ("lung", "prostate"))
    selected_ids = {
        row["id"] for name in ("train", "test") for row in read_csv(writable_data / f"{name}.csv")
    }
    for image in writable_data.glob("*_images/*"):
        if image.stem not in selected_ids:
            image.unlink()
    return writable_data


@pytest.fixture(scope="session")
def run(data, shared_directory):
    """A finished run with a useful score. Read-only. The workers divide its folds among them."""
    directory, config = shared_directory / "shared_run", build_tiny_config("train.steps=150")
    locks = [FileLock(shared_directory / f"fold_{fold}.lock") for fold in range(config.folds.count)]
    for blocking in (False, True):
        for fold, lock in enumerate(locks):
            with suppress(Timeout), lock.acquire(blocking=blocking):
                if not (marker := shared_directory / f"fold_{fold}.done").exists():
                    train_folds(config, data, directory, [fold])
                    marker.touch()
    with locks[0]:
        load_or_fit_verifier(Run.open(directory))  # cached now, so that no test writes it
    return directory


@pytest.fixture
def writable_run(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.fixture(scope="session", autouse=True)
def _isolated_home(tmp_path_factory):
    """Point FTU_HOME at a temporary directory that shares only the wheel cache."""
    wheels, home = get_home_directory() / "wheels", tmp_path_factory.mktemp("home")
    wheels.mkdir(parents=True, exist_ok=True)
    (home / "wheels").symlink_to(wheels)
    os.environ["FTU_HOME"] = str(home)


@pytest.fixture(autouse=True)
def _skip_chart_rendering(request, monkeypatch):
    """Rendering takes most of a tiny run's time. The charts and the page are still built."""
    if request.path.parent.name not in ("report", "cli"):
        monkeypatch.setattr(charts, "_render_svg", lambda _: "<svg></svg>")


@pytest.fixture
def external_data(data, tmp_path):
    """The test slides, as another labelled directory."""
    shutil.copytree(data / "test_images", tmp_path / "outside/train_images")
    shutil.copy(data / "solution.csv", tmp_path / "outside/train.csv")
    return tmp_path / "outside"
