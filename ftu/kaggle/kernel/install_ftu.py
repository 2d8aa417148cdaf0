"""Verifies and extracts the bundle that contains this file. It needs only the standard library."""

import atexit
import hashlib
import importlib
import json
import logging
import shutil
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any, NamedTuple


class InstalledBundle(NamedTuple):
    """An extracted bundle."""

    runs: list[Path]
    plugins: list[Path]
    data: Path
    """The competition's directory."""
    job: dict[str, Any]
    started: float
    inputs: Path
    """The directory of a training job's local files."""

    @property
    def settings(self) -> dict[str, Any]:
        """The bundle's `--set` values, for the `set` argument of `ftu.predict`."""
        return self.job["options"]["settings"]

    @property
    def thresholds(self) -> dict[str, float]:
        """The bundle's `--threshold` values, for the `threshold` argument of `ftu.predict`."""
        return self.job["options"]["given_thresholds"]


class BundleError(SystemExit):
    """Ends the kernel with a message, and no traceback."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"error: {cause}")
        self.cause = cause


def install(manifest_sha256: str | None = None) -> InstalledBundle:
    """Make `import ftu` work offline. With `manifest_sha256`, reject any other version."""
    started, dataset = time.time(), Path(__file__).parent
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ftu").setLevel(logging.INFO)
    manifest = verify_dataset(dataset, manifest_sha256 or None)
    target_directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, target_directory, ignore_errors=True)
    for name in manifest["files"]:
        if name.endswith((".whl", ".pack")):  # both are zip files
            with zipfile.ZipFile(dataset / name) as archive:
                archive.extractall(target_directory)
    sys.path.insert(0, str(target_directory))
    importlib.import_module("ftu.garbage_collection").raise_collection_threshold()
    runs = sorted(target_directory.glob("runs/*"), key=lambda directory: int(directory.name))
    plugins = sorted(target_directory.glob("plugins/*/*"))
    return InstalledBundle(
        runs,
        plugins,
        _find_input(manifest["data"]),
        manifest["job"],
        started,
        target_directory / "inputs",
    )


def verify_dataset(directory: Path, manifest_sha256: str | None) -> dict[str, Any]:
    """Return the manifest, after verifying its hash and that of every file that it lists."""
    path = directory / "manifest.json"
    if not path.is_file() or manifest_sha256 not in (None, compute_sha256(path)):
        raise BundleError(f"the bundle is stale: {directory} is not the version this kernel is for")
    manifest = json.loads(path.read_bytes())
    for name, expected in manifest["files"].items():
        if not (directory / name).is_file() or compute_sha256(directory / name) != expected:
            raise BundleError(
                f"the bundle is damaged: {directory / name} is missing or has changed"
            )
    return manifest


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _find_input(source: str) -> Path:
    """Return the mount of `competitions/SLUG` or `datasets/OWNER/SLUG`, in either layout."""
    for root in (Path("../input"), Path("/kaggle/input")):
        for directory in (root / source, root / source.rpartition("/")[2]):
            if directory.is_dir():
                return directory.resolve()
    raise BundleError(f"{source} is not among this kernel's inputs")
