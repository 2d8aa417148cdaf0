"""ftu's kernel: finds its bundle, checks it, unpacks it and starts the job that it describes."""

import hashlib
import importlib
import json
import logging
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

# `ftu kaggle bundle` fills these in.
DATASET = "ftu-bundle-files"
MANIFEST_SHA256 = "e932ac75364603194c1e5ea135ae507f9e3f099844f356933648bef8f3140055"


class BundleError(Exception):
    pass


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_input(source: str) -> Path:
    """Where `competitions/SLUG` or `datasets/OWNER/SLUG` is mounted, under either layout."""
    for root in (Path("../input"), Path("/kaggle/input")):
        for pattern in (source, source.rpartition("/")[2]):
            for folder in root.glob(pattern):
                return folder.resolve()
    raise BundleError(f"{source} is not among this kernel's inputs")


def verify(folder: Path, manifest_sha256: str) -> dict[str, Any]:
    """The manifest, once it and every file that it lists have the hashes they were given."""
    path = folder / "manifest.json"
    if not path.is_file() or sha256(path) != manifest_sha256:
        raise BundleError(f"the bundle is stale: {folder} is not the version this kernel is for")
    manifest = json.loads(path.read_bytes())
    for name, expected in manifest["files"].items():
        if not (folder / name).is_file() or sha256(folder / name) != expected:
            raise BundleError(f"the bundle is damaged: {folder / name} is missing or has changed")
    return manifest


def main() -> None:
    started = time.time()
    logging.basicConfig(format="%(message)s")
    dataset = find_input(f"datasets/*/{DATASET}")
    manifest = verify(dataset, MANIFEST_SHA256)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for name in manifest["files"]:  # wheels and packs alike are zip files
            with zipfile.ZipFile(dataset / name) as archive:
                archive.extractall(scratch)
        sys.path.insert(0, scratch)
        job = importlib.import_module(f"ftu.kernels.{manifest['job']['kind']}")
        job.run(manifest["job"], Path(scratch) / "runs", find_input(manifest["data"]), started)


if __name__ == "__main__":
    try:
        main()
    except BundleError as error:
        sys.exit(f"error: {error}")
