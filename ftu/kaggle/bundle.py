"""An opened bundle: a private dataset, and a kernel that accepts only that dataset."""

import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from ftu.errors import InputError, format_truncated_list
from ftu.files import (
    hash_file,
    hash_value,
    read_json,
    remove_stale_temporary_files,
    wrap_read_errors,
    write_json,
)
from ftu.home import get_home_directory
from ftu.kaggle.kernel import install_ftu
from ftu.kaggle.kernel.jobs import PredictJob, TrainJob
from ftu.submission.leaderboard import LocalScore

BUNDLE_FORMAT = 3
NAME_PATTERN = r"[A-Za-z0-9][\w.-]*"
_MAX_SLUG_LENGTH = 50 - len("-files")
_METADATA_FILES = ("manifest.json", "dataset-metadata.json")
# Formats 1 and 2 did not record their stock script. These are its `compute_script_digest`.
_STOCK_SCRIPT_DIGESTS = {1: "6c0d72bd3898fdf8", 2: "b5bffdd862f9fada"}

KaggleName = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]


class BundleDescription(BaseModel):
    """The schema of `bundle.json`."""

    model_config = ConfigDict(extra="forbid", strict=True)
    format: PositiveInt
    owner: KaggleName | None
    stock_script: str = ""
    """The digest of the stock script of the ftu that wrote the bundle."""

    @classmethod
    def read(cls, directory: Path) -> Self:
        if not (path := directory / "bundle.json").is_file():
            raise InputError(f"{directory} is not a bundle; make one with `ftu kaggle bundle`")
        with wrap_read_errors(path):
            content = json.loads(path.read_bytes())
            if content["format"] > BUNDLE_FORMAT:
                raise InputError(f"{directory} was written by a newer ftu; upgrade to open it")
            return cls(
                **{"stock_script": _STOCK_SCRIPT_DIGESTS.get(content["format"], "")} | content
            )


class Manifest(BaseModel):
    slug: KaggleName
    data: Annotated[str, Field(pattern=f"^(competitions|datasets/{NAME_PATTERN})/{NAME_PATTERN}$")]
    job: Annotated[PredictJob | TrainJob, Field(discriminator="kind")]
    scores: list[LocalScore] = []
    thresholds: dict[str, dict[str, float]] = {}
    """Those that the kernel predicts with, by source and organ."""
    script: str = ""
    """The digest of the kernel's script."""
    files: dict[KaggleName, str] = {}


class Origin(BaseModel):
    """Stored in ftu's home directory, so that the bundle itself names no local path."""

    runs: list[Path] = []
    is_trusted: bool = True
    """False if the script was kept from a bundle that another installation made."""


@dataclass(frozen=True)
class Bundle:
    directory: Path
    manifest: Manifest
    owner: str | None

    @classmethod
    def open(cls, directory: Path) -> Self:
        """Read a bundle's description, without executing any code in it."""
        owner = BundleDescription.read(directory).owner
        return cls(directory, read_json(directory / "dataset" / "manifest.json", Manifest), owner)

    @property
    def dataset_directory(self) -> Path:
        return self.directory / "dataset"

    @property
    def kernel_directory(self) -> Path:
        return self.directory / "kernel"

    @property
    def script_file(self) -> Path:
        return self.kernel_directory / "script.py"

    @property
    def digest(self) -> str:
        """The hash of the manifest, which lists the hash of every uploaded file."""
        return hash_file(self.dataset_directory / "manifest.json")

    @property
    def dataset_slug(self) -> str:
        return f"{self.manifest.slug}-files"

    @property
    def origin_file(self) -> Path:
        """Exists if this installation wrote the script exactly as it is."""
        return get_home_directory() / "bundles" / f"{hash_file(self.script_file)}.json"

    @property
    def location_marker(self) -> Path:
        """Exists if this installation wrote a trusted bundle with this manifest here."""
        return (
            get_home_directory()
            / "bundles"
            / hash_value((str(self.directory.resolve()), self.digest), 32)
        )

    def require_predict_job(self) -> PredictJob:
        if not isinstance(job := self.manifest.job, PredictJob):
            raise InputError(f"{self.directory} is for training, and makes no submission")
        return job

    def read_origin(self) -> Origin:
        return (
            read_json(self.origin_file, Origin)
            if self.origin_file.exists()
            else Origin(is_trusted=False)
        )

    def verify(self, *, trust: bool = False) -> None:
        """Raise if the bundle is damaged, or if its code is not known to be the user's own."""
        with wrap_read_errors(self.script_file):
            expected = re.findall(r'MANIFEST_SHA256 = "(\w*)"', self.script_file.read_text("utf-8"))
        try:
            install_ftu.verify_dataset(self.dataset_directory, "".join(expected))
        except install_ftu.BundleError as error:
            raise InputError(f"{error.cause}; run `ftu kaggle bundle` again") from None
        present = {path.name for path in self.dataset_directory.glob("[!.]*")}
        if unlisted := sorted(present - {*self.manifest.files, *_METADATA_FILES}):
            raise InputError(
                f"{format_truncated_list(unlisted)} would be uploaded from {self.dataset_directory}"
            )
        if not trust and not self.read_origin().is_trusted:
            raise InputError(
                f"{self.directory} was made by another installation, or its script was edited, and "
                "this would run its code; pass --trust if you trust it, or bundle the runs yourself"
            )

    def write_kaggle_metadata(self, owner: str) -> None:
        """Write the metadata files that Kaggle's client reads."""
        dataset, (kind, _, source) = (
            f"{owner}/{self.dataset_slug}",
            self.manifest.data.partition("/"),
        )
        write_json(
            self.dataset_directory / "dataset-metadata.json",
            {
                "id": dataset,
                "title": self.dataset_slug,
                "description": f"ftu bundle {self.digest}",
                "licenses": [{"name": "other"}],
                "isPrivate": True,
            },
        )
        write_json(
            self.kernel_directory / "kernel-metadata.json",
            {
                "id": f"{owner}/{self.manifest.slug}",
                "title": self.manifest.slug,
                "code_file": self.script_file.name,
                "language": "python",
                "kernel_type": "script",
                "is_private": True,
                "enable_gpu": True,
                "machine_shape": "NvidiaTeslaT4",
                "enable_internet": self.manifest.job.kind == "train",  # for the pretrained weights
                "dataset_sources": [dataset, source] if kind == "datasets" else [dataset],
                "competition_sources": [source] if kind == "competitions" else [],
            },
        )


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Allow one command at a time, so that two cannot both push or both submit."""
    try:
        with FileLock(directory / ".lock", blocking=False, is_singleton=True):
            remove_stale_temporary_files(directory, recursive=True)
            yield
    except Timeout:
        raise InputError(f"another ftu command has locked {directory}") from None


def create_slug(name: str) -> str:
    """Return a slug that Kaggle accepts for both a kernel and a dataset."""
    slug = "-".join(["ftu", *re.findall("[a-z0-9]+", name.lower())])
    if len(slug) <= _MAX_SLUG_LENGTH and name.isascii() and slug != "ftu":
        return slug
    # The hash keeps names distinct that differ only in the dropped characters.
    return f"{slug[: _MAX_SLUG_LENGTH - 9].rstrip('-')}-{zlib.crc32(name.encode()):08x}"
