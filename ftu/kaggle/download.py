"""Fetching and unpacking the competition's data."""

import logging
import shutil
import zipfile
import zlib
from pathlib import Path

from ftu.data.competition_file import load_competition
from ftu.errors import InputError
from ftu.kaggle.bundle import lock_directory
from ftu.kaggle.client import KaggleClient
from ftu.progress import create_progress_bar

log = logging.getLogger(__name__)


def download_competition_data(data: Path) -> None:
    """Download the competition's files into `data`. An existing file is never replaced."""
    staging = data / ".download"
    competition = load_competition(data)
    if (data / competition.paths.train_table).exists() and not staging.exists():
        log.info("%s holds data already; nothing was fetched", data)
        return
    kaggle = KaggleClient(competition)
    with lock_directory(staging):
        kaggle.download_competition(staging / "archive")
        path = max((staging / "archive").iterdir(), key=lambda path: path.stat().st_size)
        try:
            _extract_archive(path, staging / "unpacked", data)
        except (zipfile.BadZipFile, zlib.error) as error:
            path.unlink()
            raise InputError(f"the archive is damaged ({error}); run the command again") from error
    shutil.rmtree(staging)


def _extract_archive(path: Path, temporary_path: Path, data: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for member in create_progress_bar(archive.infolist(), "unpack"):
            unpacked = Path(archive.extract(member, temporary_path))
            target = data / unpacked.relative_to(temporary_path)
            if unpacked.is_file() and not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                unpacked.replace(target)
