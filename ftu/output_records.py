"""Recognising an output that the user has not edited, which a command may therefore replace."""

from contextlib import suppress
from pathlib import Path

from ftu.files import hash_file, hash_value, write_text
from ftu.home import get_home_directory


def record_output(path: Path) -> None:
    with suppress(OSError):  # without the record, the next command only asks for a new name
        write_text(_get_record_file(path), "")


def is_unedited_output(path: Path) -> bool:
    return path.is_file() and _get_record_file(path).exists()


def _get_record_file(path: Path) -> Path:
    return get_home_directory() / "outputs" / hash_value((str(path.resolve()), hash_file(path)), 32)
