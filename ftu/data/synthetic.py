"""Synthetic slides in a competition's layout, for the demo, rehearsals and tests."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray

from ftu import rle
from ftu.competition import DEFAULT_COMPETITION, Competition
from ftu.data import stains
from ftu.data.csv_files import write_csv
from ftu.data.images.pixels import Image
from ftu.files import write_atomically

COLUMNS = (
    *("id", "organ", "data_source", "img_height", "img_width", "pixel_size", "tissue_thickness"),
    *("rle", "age", "sex"),
)
_DRAWING_PIXEL_SIZE = 2.0


class Anatomy(NamedTuple):
    radius: float  # microns
    per_square_mm: int
    lumen: float  # share of the radius that is hollow
    nuclei: float  # density in the unit, relative to the tissue around it
    decoy_radius: float  # of the hollows that are no FTU


_ANATOMIES = {
    "kidney": Anatomy(65, 10, 0.0, 2.6, 12),
    "largeintestine": Anatomy(34, 60, 0.35, 2.8, 7),
    "lung": Anatomy(55, 25, 0.85, 1.6, 15),
    "prostate": Anatomy(75, 12, 0.65, 2.5, 9),
    "spleen": Anatomy(95, 5, 0.0, 2.2, 6),
}


class SlideSpec(NamedTuple):
    """The properties of a slide to generate."""

    organ: str
    source: str
    pixel_size: float
    shape: rle.Shape


def write_synthetic_data(directory: Path, per_organ: int = 6, microns: float = 600) -> Path:
    """Write training and test slides of the default competition, about `microns` wide.

    Returns the path of the table with the test slides' masks.
    """
    rng, competition = np.random.default_rng(0), DEFAULT_COMPETITION
    organs = list(competition.classes)

    def sample_spec(organ: str, source: str) -> SlideSpec:
        pixel_size = competition.sources[source.lower()].get_pixel_size(organ) or 1
        height, width = microns * rng.uniform(0.85, 1.15, 2) / pixel_size
        return SlideSpec(organ, source, pixel_size, (round(height), round(width)))

    train = [sample_spec(organ, "HPA") for organ in organs * per_organ]
    test = [
        sample_spec(organ, source) for organ in organs for source in ("HPA", "Hubmap", "Hubmap")
    ]
    write_train_split(directory, train)
    return write_test_split(directory, test)


def write_train_split(
    directory: Path, specs: list[SlideSpec], competition: Competition = DEFAULT_COMPETITION
) -> None:
    rows = _write_slides(directory / competition.paths.train_images, specs, competition, first_id=1)
    write_csv(directory / competition.paths.train_table, _get_header(competition), rows)


def write_test_split(
    directory: Path, specs: list[SlideSpec], competition: Competition = DEFAULT_COMPETITION
) -> Path:
    """Write the test table and its images, and return the path of the table with their masks."""
    rows = _write_slides(
        directory / competition.paths.test_images, specs, competition, first_id=100_001
    )
    header, label_index = _get_header(competition), COLUMNS.index("rle")
    write_csv(
        directory / "sample_submission.csv",
        competition.submission_columns,
        ((row[0], "") for row in rows),
    )
    write_csv(
        directory / competition.paths.test_table,
        header[:label_index],
        (row[:label_index] for row in rows),
    )
    write_csv(directory / "solution.csv", header, rows)
    return directory / "solution.csv"


def _get_header(competition: Competition) -> list[str]:
    return [getattr(competition.columns, name, name) for name in COLUMNS]


def _write_slides(
    directory: Path, specs: list[SlideSpec], competition: Competition, first_id: int
) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for slide_id, spec in enumerate(specs, start=first_id):
        rng = np.random.default_rng(slide_id)
        image, mask = draw_slide(spec, rng)
        with write_atomically(directory / f"{slide_id}.tiff") as temporary_path:
            tifffile.imwrite(temporary_path, image, photometric="rgb", compression="jpeg")
        encoded = competition.encode_rle(rle.find_intervals(mask), spec.shape)
        row = (slide_id, spec.organ, spec.source, *spec.shape, spec.pixel_size, 4, encoded)
        rows.append((*row, rng.integers(20, 85), rng.choice(["Female", "Male"])))
    return rows


def draw_slide(spec: SlideSpec, rng: np.random.Generator) -> tuple[Image, rle.Mask]:
    """Draw a round core in DAB for HPA, or a full frame in PAS or H&E for any other source."""
    is_core = spec.source.lower() == DEFAULT_COMPETITION.base_source
    anatomy = _ANATOMIES.get(spec.organ, _ANATOMIES["kidney"])
    height, width = (round(side * spec.pixel_size / _DRAWING_PIXEL_SIZE) for side in spec.shape)
    shape = height, width
    square_mm = height * width * _DRAWING_PIXEL_SIZE**2 / 1e6
    y, x = np.ogrid[-1 : 1 : height * 1j, -1 : 1 : width * 1j]
    tissue = np.hypot(y, x) < (0.96 if is_core else 2)

    depth = _scatter_ellipses(shape, anatomy.radius, anatomy.per_square_mm * square_mm, rng)
    units = (depth > 0) & tissue
    decoys = _scatter_ellipses(shape, anatomy.decoy_radius, 150 * square_mm, rng) > 0
    solid = tissue & np.where(units, depth <= 1 - anatomy.lumen, ~decoys)
    nuclei = np.where(units, anatomy.nuclei, 1) * 0.25 * _generate_texture(shape, 1.0, 0.6, rng)
    cytoplasm = rng.uniform(0.2, 0.6) * _generate_texture(shape, 6.0, 0.3, rng)

    pink_stain = stains.PAS if spec.organ == "kidney" else stains.EOSIN
    counterstain = stains.DAB if is_core else pink_stain
    density = nuclei[..., None] * stains.HAEMATOXYLIN + cytoplasm[..., None] * counterstain
    image = (243 * np.exp(-density * solid[..., None])).astype(np.uint8)
    size = spec.shape[::-1]
    mask = cv2.resize(units.astype(np.uint8) * 255, size) > 127
    return np.asarray(cv2.resize(image, size)), mask


def _scatter_ellipses(
    shape: rle.Shape, radius: float, count: float, rng: np.random.Generator
) -> NDArray[np.float32]:
    """Return the depth inside random ellipses: 1 at a centre, 0 at the edge and outside."""
    depth = np.zeros(shape, np.float32)
    for _ in range(max(round(count), 1)):
        centre = rng.uniform(0.12, 0.88, 2) * shape[::-1]
        axes = 2 * radius / _DRAWING_PIXEL_SIZE * rng.uniform(0.7, 1.3, 2)
        angle = rng.uniform(0, 180)
        for level in np.linspace(0.05, 0.95, 10):
            cv2.ellipse(depth, (centre.tolist(), (axes * (1 - level)).tolist(), angle), level, -1)
    return depth


def _generate_texture(
    shape: rle.Shape, grain: float, contrast: float, rng: np.random.Generator
) -> NDArray[np.float32]:
    noise = cv2.GaussianBlur(rng.standard_normal(shape, np.float32), (0, 0), grain)
    return np.clip(1 + contrast * noise / noise.std(), 0, None)
