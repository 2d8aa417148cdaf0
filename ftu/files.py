"""Atomic writes, the overwrite rule for `--out`, and reading of ftu's own files."""

import errno
import hashlib
import json
import os
import platform
import re
import shutil
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ftu.errors import InputError, format_truncated_list

_TEMPORARY_PREFIX = ".partial"
_TEMPORARY_NAME = re.compile(r"\.partial-([0-9a-f]{8})\.(\d+)\.[0-9a-f]{8}(\.\w+)?")
_HOST_ID = f"{zlib.crc32(platform.node().encode()):08x}"
_STALE_SECONDS = 24 * 3600
_SYSTEM_FILES = ("lost+found", "Thumbs.db", "desktop.ini")


def check_replaceable(
    paths: Iterable[Path], expected: str, is_own_output: Callable[[Path], bool] = lambda _: False
) -> None:
    """Raise unless each existing path is the command's own earlier output.

    `expected` describes the paths that are accepted, for the error message.
    """
    if user_files := [path for path in paths if path.exists() and not is_own_output(path)]:
        names = format_truncated_list(user_files, max_count=3)
        raise InputError(f"{names} would be overwritten: the output must be {expected}")


def file_starts_with(path: Path, signature: str, max_offset: int = 0) -> bool:
    """Return whether `path` is a file with `signature` within `max_offset` bytes of its start."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return signature.encode() in file.read(max_offset + len(signature.encode()))


def list_visible_entries(directory: Path) -> list[Path]:
    """Return the entries other than hidden and system files, or `directory` if it is a file."""
    if directory.is_file():
        return [directory]
    return sorted(path for path in directory.glob("[!.]*") if path.name not in _SYSTEM_FILES)


def require_file(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise InputError(f"{path} is a broken link: its target {path.readlink()} does not exist")
    if not path.is_file():
        raise InputError(f"{path} does not exist")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _create_temporary_path(path.parent, path.suffix)
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.filename:
            raise
        # A failed write() does not name its file.
        raise OSError(error.errno or errno.EIO, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def stage_output_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, whose entries move into the empty `path` on success.

    `path` itself is not replaced, since it may be the working directory or a mount point.
    """
    check_replaceable(list_visible_entries(path), "a new or empty directory")
    remove_stale_temporary_files(path)
    is_new, staging_directory = not path.exists(), _create_temporary_path(path)
    staging_directory.mkdir(parents=True)
    try:
        yield staging_directory
    except BaseException:
        shutil.rmtree(staging_directory, ignore_errors=True)
        if is_new:
            with suppress(OSError):
                path.rmdir()
        raise
    entries = list_visible_entries(staging_directory)
    check_replaceable((path / entry.name for entry in entries), f"empty; see {staging_directory}")
    for entry in entries:
        entry.replace(path / entry.name)
    shutil.rmtree(staging_directory)


def remove_stale_temporary_files(directory: Path, *, recursive: bool = False) -> None:
    """Delete the temporary files of ftu processes that were killed."""
    for path in list((directory.rglob if recursive else directory.glob)(f"{_TEMPORARY_PREFIX}-*")):
        with suppress(OSError):  # another process may delete it first
            if _is_stale_temporary_file(path):
                (shutil.rmtree if path.is_dir() else os.unlink)(path)


def _create_temporary_path(directory: Path, suffix: str = "") -> Path:
    unique_id = uuid.uuid4().hex[:8]
    return directory / f"{_TEMPORARY_PREFIX}-{_HOST_ID}.{os.getpid()}.{unique_id}{suffix}"


def _is_stale_temporary_file(path: Path) -> bool:
    import psutil  # slow to import, and rarely needed

    if not (match := _TEMPORARY_NAME.fullmatch(path.name)):
        return False
    if match[1] != _HOST_ID:  # written by another host on a shared file system
        return time.time() - path.stat().st_mtime > _STALE_SECONDS
    return not psutil.pid_exists(int(match[2]))


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception from reading one of ftu's files to an `InputError` that names it."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is missing or damaged: {cause}") from error


def read_json[T](path: Path, schema: type[T]) -> T:
    from pydantic import TypeAdapter  # slow to import, and `ftu score` does not need it

    with wrap_read_errors(path):
        return TypeAdapter(schema).validate_json(path.read_bytes())


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_value(value: object, length: int = 6) -> str:
    """Return the first `length` hex digits of the SHA-256 of `repr(value)`."""
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]


def get_resource_directory(name: str) -> Path:
    """Return `configs` or `kernels`: inside the package if installed, beside it in a clone."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def write_bytes(path: Path, content: bytes) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, content: object, indent: int | None = 2) -> None:
    write_text(path, json.dumps(content, indent=indent) + "\n")


def save_array(path: Path, values: NDArray[Any]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        # Given a real file object, numpy writes in C and drops the errno of a full disk.
        np.save(SimpleNamespace(write=file.write), np.ascontiguousarray(values))


def copy_file(source: Path, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        shutil.copyfile(source, temporary_path)


def link_file(source: Path, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.symlink_to(source.resolve())
    except OSError:  # symbolic links need a privilege on Windows
        path.hardlink_to(source)


def write_pack(path: Path, files: dict[str, Path]) -> None:
    """Write a reproducible zip archive of `files`, each under its key."""
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, file in files.items():
            entry = zipfile.ZipInfo(name)
            with file.open("rb") as source, archive.open(entry, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target)


def map_relative_names(files: Iterable[Path], root: Path, prefix: str = "") -> dict[str, Path]:
    return {prefix + file.relative_to(root).as_posix(): file for file in files}
