"""Matching label files to their images."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ftu.data.images.discovery import IMAGE_SUFFIXES, LABEL_NAME_SUFFIX
from ftu.data.labels.outlines import is_outline_file
from ftu.errors import ErrorCollector, InputError, format_truncated_list
from ftu.files import list_visible_entries

_UNSUPPORTED_SUFFIXES = (
    *(".xml", ".xml.gz", ".qpdata", ".ndpa", ".roi", ".npy", ".npz", ".mat", ".h5", ".gif"),
    *(".nii", ".nii.gz", ".nrrd", ".annotations"),
)


def match_label_files(directory: Path, images: Mapping[str, Path]) -> dict[str, Path]:
    """Return each image's label from `directory` and its subdirectories.

    A label has its image's name, optionally followed by a suffix such as `_mask`. Raises for any
    file that looks like a label but would not be read.
    """
    if not directory.is_dir():
        raise InputError(f"--labels must be a directory, got {directory}")
    errors, matches = ErrorCollector(), defaultdict(list)
    image_paths = set(map(Path.resolve, images.values()))
    shares_directory = any(path.parent.resolve() == directory.resolve() for path in images.values())
    paths = list_visible_entries(directory) if shares_directory else _list_files(directory)
    for path in (path for path in paths if path.resolve() not in image_paths and not path.is_dir()):
        slide_id = _find_image_id(path.relative_to(directory), images)
        if path.suffix.lower() in IMAGE_SUFFIXES or is_outline_file(path):
            if slide_id:
                matches[slide_id].append(path)
            else:
                errors.append(f"the label {path} has no image")
        elif slide_id or path.name.lower().endswith(_UNSUPPORTED_SUFFIXES):
            errors.append(
                f"the label {path} has the unsupported format {path.suffix[1:].upper()}; export it "
                "as GeoJSON or as a mask image"
            )
    errors.extend(
        f"{slide_id} has several labels: {format_truncated_list(labels)}; keep one"
        for slide_id, labels in matches.items()
        if len(labels) > 1
    )
    errors.raise_if_any()
    if not matches:
        raise InputError(f"{directory} holds no mask images, GeoJSON or polygon files")
    return {slide_id: labels[0] for slide_id, labels in matches.items()}


def _list_files(directory: Path) -> Iterator[Path]:
    for path in list_visible_entries(directory):
        yield from _list_files(path) if path.is_dir() else [path]


def _find_image_id(relative_path: Path, images: Collection[str]) -> str | None:
    """Strip suffixes from the file name until it names an image; else try the parent's name."""
    name = relative_path.name
    while "." in name:
        name = name.rpartition(".")[0]
        for candidate in (name, LABEL_NAME_SUFFIX.sub("", name)):
            if candidate in images:
                return candidate
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]{1,6}", name.rpartition(".")[2]):
            break  # the rest is part of the name, as in `s1.2.png`
    return relative_path.parent.name if relative_path.parent.name in images else None
