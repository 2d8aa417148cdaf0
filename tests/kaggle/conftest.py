import os
import shutil
import subprocess
import threading

import pytest

from ftu.kaggle.bundling import bundle_runs
from ftu.kaggle.kernel.jobs import PredictJob
from tests.helpers import filter_rows, run_in_child_process
from tests.kaggle import launcher
from tests.kaggle.fake_kaggle_server import USER, FakeKaggleServer


@pytest.fixture(scope="session")
def competition(data, tmp_path_factory):
    """As on Kaggle, one test image is visible."""
    directory = shutil.copytree(data, tmp_path_factory.mktemp("competition"), dirs_exist_ok=True)
    filter_rows(directory / "test.csv", lambda row: row["id"] == "100015")
    return directory


@pytest.fixture
def server(competition, tmp_path):
    with FakeKaggleServer(tmp_path / "server", competition) as fake_server:
        threading.Thread(target=fake_server.serve_forever, args=[0.01], daemon=True).start()
        yield fake_server
        fake_server.closing.set()
        fake_server.shutdown()


@pytest.fixture
def kaggle(server, tmp_path):
    """Return a function that runs `ftu kaggle` with dummy credentials and an empty home."""
    (tmp_path / "home").mkdir()

    def run_command(*arguments, **changes):
        environment = {
            "HOME": str(tmp_path / "home"),
            "TMPDIR": str(tmp_path / "home"),
            "FTU_HOME": os.environ["FTU_HOME"],
            "KAGGLE_USERNAME": USER,
            "KAGGLE_KEY": "dummy-key",
            "REHEARSE": "no",
            "COLUMNS": "120",
        }
        environment = {name: value for name, value in (environment | changes).items() if value}
        command = ["kaggle", *map(str, arguments)]
        output_paths = [tmp_path / "home" / name for name in ("stdout", "stderr")]
        exit_code = run_in_child_process(
            launcher.run_command, server.url, command, environment, tmp_path, output_paths
        )
        return subprocess.CompletedProcess(
            command, exit_code, *(path.read_text() for path in output_paths)
        )

    return run_command


@pytest.fixture
def bundle(run, tmp_path):
    return bundle_runs([run], tmp_path / "bundle", PredictJob())
