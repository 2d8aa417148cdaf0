"""Choosing a bundle's kernel script, without losing a user's edits."""

import itertools
import re
from pathlib import Path

from ftu.errors import InputError
from ftu.files import copy_file, get_resource_directory, hash_value, wrap_read_errors
from ftu.kaggle.bundle import BundleDescription

_PLACEHOLDERS = ("DATASET", "MANIFEST_SHA256")


def read_stock_script(name: str = "submission.py") -> str:
    return read_script(get_resource_directory("kernels") / name)


def read_script(path: Path) -> str:
    with wrap_read_errors(path):
        source = path.read_text(encoding="utf-8-sig")
    if missing := [name for name in _PLACEHOLDERS if not re.search(f'(?m)^{name} = ".*"', source)]:
        raise InputError(f'{path} needs the line {missing[0]} = "", as in kernels/submission.py')
    return source


def fill_placeholders(source: str, dataset: str, manifest_digest: str) -> str:
    for name, value in zip(_PLACEHOLDERS, (dataset, manifest_digest), strict=True):
        source = re.sub(f'(?m)^{name} = ".*"', f'{name} = "{value}"', source)
    return source


def compute_script_digest(source: str) -> str:
    """Return a digest that is independent of the placeholders' values."""
    return hash_value(fill_placeholders(source, "", ""), 16)


def find_custom_script(directory: Path) -> Path | None:
    """Return the script of the bundle in `directory`, unless it is that bundle's stock script."""
    if not (path := directory / "kernel" / "script.py").exists():
        return None
    digest = compute_script_digest(path.read_text(encoding="utf-8-sig", errors="replace"))
    return None if digest == BundleDescription.read(directory).stock_script else path


def back_up_script(path: Path, directory: Path) -> None:
    """Copy `path` to the first unused `replaced_script*.py`, unless an equal backup exists."""
    for number in itertools.count(1):
        backup = directory / (
            "replaced_script.py" if number == 1 else f"replaced_script_{number}.py"
        )
        if not backup.exists():
            copy_file(path, backup)
        if backup.read_bytes() == path.read_bytes():
            return
