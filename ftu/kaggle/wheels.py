"""Wheels of the packages that Kaggle's image lacks."""

import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from packaging.tags import sys_tags
from packaging.utils import parse_wheel_filename

from ftu.errors import InputError
from ftu.files import copy_file
from ftu.home import get_home_directory

# One abi3 wheel of this imagecodecs serves Python 3.12 and later with numpy 2.0 and later.
# tifffile is on Kaggle, but only works with an imagecodecs of about its own age.
_CODEC_VERSIONS = {"imagecodecs": "2026.3.6", "tifffile": "2026.3.3"}
_KAGGLE_PLATFORM_OPTIONS = (
    "--platform=manylinux_2_28_x86_64",
    "--python-version=3.12",
    "--only-binary=:all:",
)


def fetch_kaggle_wheels() -> list[Path]:
    """Return the wheels, downloading any that is not cached. smp has the installed version."""
    versions = _CODEC_VERSIONS | {
        "segmentation_models_pytorch": version("segmentation_models_pytorch")
    }
    return [
        _fetch_wheel(name, package_version) for name, package_version in sorted(versions.items())
    ]


def get_package_name(wheel: str) -> str:
    return wheel.partition("-")[0]


def is_compatible_wheel(wheel: str) -> bool:
    return not parse_wheel_filename(wheel)[3].isdisjoint(sys_tags())


def _fetch_wheel(name: str, package_version: str) -> Path:
    cache = get_home_directory() / "wheels"
    for cached in cache.glob(f"{name}-{package_version}-*.whl"):
        return cached
    with tempfile.TemporaryDirectory() as temporary_path:
        download = [sys.executable, "-m", "pip", "download", "--no-deps", "--retries=1"]
        pip = subprocess.run(
            [
                *download,
                *_KAGGLE_PLATFORM_OPTIONS,
                f"--dest={temporary_path}",
                f"{name}=={package_version}",
            ],
            capture_output=True,
            text=True,
            check=False,
        )
        if pip.returncode:
            cause = pip.stderr.strip().rpartition("\n")[2]
            raise InputError(
                f"pip could not fetch {name} {package_version} for Kaggle ({cause}); "
                f"go online once, or put its Linux wheel in {cache}"
            )
        (wheel,) = Path(temporary_path).iterdir()
        copy_file(wheel, cache / wheel.name)
    return cache / wheel.name


if __name__ == "__main__":
    print(*fetch_kaggle_wheels(), sep="\n")
