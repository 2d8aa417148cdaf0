"""Finding the image files in a directory."""

import re
from collections.abc import Mapping
from pathlib import Path

from ftu.data.images.scanners import SCANNER_SUFFIXES
from ftu.errors import ErrorCollector, InputError
from ftu.files import list_visible_entries

IMAGE_SUFFIXES = (
    *(".tiff", ".tif", ".svs", ".ndpi", ".scn", ".bif", ".btf", ".tf8", ".qptiff"),
    *(".png", ".jpg", ".jpeg", ".bmp", ".webp", ".jp2"),
    *SCANNER_SUFFIXES,
)
LABEL_NAME_SUFFIX = re.compile(r"[_ .-](mask|label|anno|annotation|seg|gt)s?$", re.IGNORECASE)
_NON_IMAGE_SUFFIXES = (
    *("", ".csv", ".tsv", ".txt", ".md", ".pdf", ".html", ".xls", ".xlsx", ".doc", ".docx", ".log"),
    *(".json", ".geojson", ".xml", ".toml", ".yaml", ".yml", ".ini", ".db", ".py", ".ipynb", ".sh"),
    *(".qpdata", ".qpproj", ".ndpa", ".roi", ".md5", ".sha256", ".opt"),
)
_ARCHIVE_SUFFIXES = (".gz", ".zip")
_FTU_OUTPUT_FILES = ("train.csv", "test.csv", "units.csv", "run.json")


def get_image_name(path: Path) -> str:
    """Return the file name without its suffix, such as `.tif` or `.ome.tif`."""
    return path.stem[:-4] if path.stem.lower().endswith(".ome") else path.stem


def list_images(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.iterdir()) if _is_image_file(path)]


def find_slide_images(
    directory: Path, label_directory: Path | None = None
) -> tuple[dict[str, Path], list[Path]]:
    """Return a directory's slide images by name, and the mask images among them.

    Raises for any entry that may hold a slide but would not be read.
    """
    errors, images = ErrorCollector(), dict[str, Path]()
    for path in list_images(directory):
        if (other := images.setdefault(get_image_name(path), path)) != path:
            errors.append(f"{other} and {path} would have the same id; keep one")
    masks = {name: path for name, path in images.items() if LABEL_NAME_SUFFIX.search(name)}
    errors.extend(
        f"{path} is named as a mask but has no image; remove it, or rename it if it is a slide"
        for name, path in masks.items()
        if LABEL_NAME_SUFFIX.sub("", name) not in images
    )
    for path in list_visible_entries(directory):
        with errors.collect():
            _check_not_skipped(path, images, label_directory)
    errors.raise_if_any()
    if not images:
        raise InputError(f"{directory} holds no images")
    return {name: path for name, path in images.items() if name not in masks}, list(masks.values())


def _is_image_file(path: Path) -> bool:
    is_apple_double = path.name.startswith("._")
    return path.suffix.lower() in IMAGE_SUFFIXES and not is_apple_double and not path.is_dir()


def _check_not_skipped(
    path: Path, images: Mapping[str, Path], label_directory: Path | None
) -> None:
    if path.is_dir():
        is_mirax_data = path.name in images and images[path.name].suffix.lower() == ".mrxs"
        holds_labels = label_directory and label_directory.resolve().is_relative_to(path.resolve())
        is_output = any((path / name).exists() for name in _FTU_OUTPUT_FILES)
        if not (is_mirax_data or holds_labels or is_output) and (
            path.suffix == ".zarr" or any(map(_is_image_file, path.rglob("*")))
        ):
            raise InputError(f"the subdirectory {path} holds images, which are not read; move them")
    elif path.suffix.lower() in _ARCHIVE_SUFFIXES:
        if not any(path.name.startswith(name) for name in images):  # else it is a label
            raise InputError(f"{path} is an archive, which is not read; extract or move it")
    elif path.suffix.lower() not in (*IMAGE_SUFFIXES, *_NON_IMAGE_SUFFIXES, ".ngr"):
        raise InputError(f"{path} has the unsupported format {path.suffix}; convert or move it")
