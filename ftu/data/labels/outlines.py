"""Outline files: the competition's polygon lists, and QuPath's GeoJSON."""

import gzip
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ftu import rle
from ftu.errors import InputError, format_truncated_list
from ftu.files import require_file, write_text

Ring = NDArray[np.float64]
"""(n, 2): the x and y of each vertex."""

OUTLINE_SUFFIXES = (".json", ".geojson", ".json.gz", ".geojson.gz", ".zip")
_MAX_COORDINATE = 2**24  # pixels
_MAX_FILE_BYTES = 2**30
_NON_UNIT_OBJECT_TYPE = re.compile("cell|tile|core|root", re.IGNORECASE)
_OTHER_JSON_FORMATS = {"shapes": "LabelMe", "annotations": "COCO", "_via_settings": "VIA"}


class Outline(NamedTuple):
    """One polygon, with its class."""

    rings: list[Ring]
    """The exterior ring, then any holes."""
    class_names: tuple[str, ...] = ()
    """QuPath's base class, then any derived classes. Empty if it is unclassified."""
    has_pixel_vertices: bool = False
    """The competition's vertices are pixels of the unit. GeoJSON's lie between pixels."""
    is_detection: bool = False

    def transpose(self) -> "Outline":
        return self._replace(rings=[ring[:, ::-1] for ring in self.rings])

    def scale(self, factor: float) -> "Outline":
        shift = 0.5 * self.has_pixel_vertices
        return Outline([(ring + shift) * factor for ring in self.rings], self.class_names)

    def fill(self, shape: rle.Shape) -> rle.Intervals:
        """Return the polygon's intervals in an image of `shape`, without allocating that image."""
        return (_fill_pixel_polygon if self.has_pixel_vertices else _fill_edge_polygon)(
            self.rings, shape
        )


def is_outline_file(path: Path) -> bool:
    return path.name.lower().endswith(OUTLINE_SUFFIXES)


def read_outlines(path: Path) -> list[Outline]:
    """Return the polygons of a file, without QuPath's cells, tiles and TMA cores."""
    require_file(path)
    try:
        content = json.loads(_read_uncompressed(path))
        if isinstance(content, list) and not any(isinstance(item, dict) for item in content):
            return [
                Outline([_parse_ring(vertices)], has_pixel_vertices=True) for vertices in content
            ]
        if isinstance(content, dict) and "type" not in content:
            _reject_other_format(content, path)
        geometries = list(_iterate_geometries(content, Outline([])))
        outlines = [outline for pair in geometries for outline in _parse_polygons(*pair)]
    except InputError:
        raise
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        EOFError,
        OSError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise InputError(
            f"{path} is not a JSON list of polygons, each a list of [x, y]; nor is it GeoJSON "
            f"({error})"
        ) from error
    if geometries and not outlines:
        raise InputError(f"{path} holds only points or lines; expected polygons")
    return outlines


def write_outlines(path: Path, outlines: Sequence[Outline]) -> None:
    shapes = [
        outline.rings[0].tolist()
        if outline.has_pixel_vertices
        else {"type": "Polygon", "coordinates": [ring.tolist() for ring in outline.rings]}
        for outline in outlines
    ]
    write_text(path, json.dumps(shapes))


def _read_uncompressed(path: Path) -> bytes:
    with ExitStack() as stack:
        file: io.IOBase | IO[bytes]
        if path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(path))
            names = [
                name
                for name in archive.namelist()
                if not name.startswith("__MACOSX") and name[-1] != "/"
            ]
            if len(names) != 1 or not names[0].lower().endswith("json"):
                raise InputError(
                    f"{path} holds {format_truncated_list(names, 3)}; expected one GeoJSON file"
                )
            file = stack.enter_context(archive.open(names[0]))
        elif path.suffix.lower() == ".gz":
            file = stack.enter_context(gzip.open(path))
        else:
            file = stack.enter_context(path.open("rb"))
        if len(content := file.read(_MAX_FILE_BYTES + 1)) > _MAX_FILE_BYTES:
            raise InputError(f"{path} is over the limit of {_MAX_FILE_BYTES:,} bytes")
        return content


def _reject_other_format(content: Mapping[str, Any], path: Path) -> None:
    for key, name in _OTHER_JSON_FORMATS.items():
        if key in content:
            raise InputError(
                f"{path} is {name} JSON, which is not supported; export GeoJSON or masks"
            )


def _iterate_geometries(item: Any, template: Outline) -> Iterator[tuple[Any, Outline]]:
    """Yield each geometry, with an empty outline that holds its feature's properties."""
    if isinstance(item, list):
        for child in item:
            yield from _iterate_geometries(child, template)
    elif item["type"] == "Feature":
        properties = item.get("properties") or {}
        object_type = str(properties.get("objectType") or properties.get("object_type") or "")
        if str(item.get("id")).startswith("Path"):  # QuPath 0.2 stores the type as the id
            object_type = item["id"]
        if not _NON_UNIT_OBJECT_TYPE.search(object_type):
            class_names = _parse_class_names(properties.get("classification"))
            template = Outline([], class_names, is_detection="detection" in object_type.lower())
            yield from _iterate_geometries(item["geometry"] or [], template)
        yield from _iterate_geometries(properties.get("childObjects") or [], template)
    elif item["type"].endswith("Collection"):
        yield from _iterate_geometries(
            item.get("features") or item.get("geometries") or [], template
        )
    else:
        yield item, template


def _parse_class_names(classification: Any) -> tuple[str, ...]:
    if isinstance(classification, dict):
        classification = classification.get("names") or classification.get("name")
    if classification is None:
        return ()
    names = classification if isinstance(classification, list) else str(classification).split(":")
    return tuple(filter(None, (str(name).strip() for name in names)))


def _parse_polygons(geometry: Any, template: Outline) -> list[Outline]:
    if not geometry["type"].endswith("Polygon"):
        return []
    coordinates = geometry["coordinates"]
    polygons = coordinates if geometry["type"] == "MultiPolygon" else [coordinates]
    return [template._replace(rings=list(map(_parse_ring, rings))) for rings in polygons if rings]


def _parse_ring(vertices: Any) -> Ring:
    ring = np.array(vertices, dtype=float)
    if ring.shape[1:] not in ((2,), (3,)) or not (np.abs(ring) < _MAX_COORDINATE).all():
        raise ValueError("expected a list of [x, y]")
    return ring[:, :2]


def _fill_pixel_polygon(rings: list[Ring], shape: rle.Shape) -> rle.Intervals:
    vertices = rings[0].round().astype(np.int32)
    left, top = np.maximum(vertices.min(axis=0), 0).tolist()
    right, bottom = np.minimum(vertices.max(axis=0) + 1, shape[::-1]).tolist()
    if right <= left or bottom <= top:
        return rle.union([])
    canvas = np.zeros((bottom - top, right - left), np.uint8)
    cv2.fillPoly(canvas, [vertices], 1, offset=(-left, -top))
    return rle.embed_mask(canvas.view(bool), top, left, shape[0])


def _fill_edge_polygon(rings: list[Ring], shape: rle.Shape) -> rle.Intervals:
    """Return the pixels whose centres are inside, by the even-odd rule along each column."""
    starts, ends = (
        np.concatenate([np.roll(ring, shift, axis=0) for ring in rings]) for shift in (0, 1)
    )
    first, last = np.sort(np.ceil([starts[:, 0] - 0.5, ends[:, 0] - 0.5]).clip(0, shape[1]), axis=0)
    counts = (last - first).astype(int)
    edges = np.repeat(np.arange(len(counts)), counts)
    columns = first[edges] + np.arange(len(edges)) - (counts.cumsum() - counts)[edges]
    (x0, y0), (x1, y1) = starts[edges].T, ends[edges].T
    rows = np.ceil(y0 + (columns + 0.5 - x0) * (y1 - y0) / (x1 - x0) - 0.5).clip(0, shape[0])
    intervals = np.sort(columns * shape[0] + rows).astype(np.int64).reshape(-1, 2)
    return rle.union([intervals[intervals[:, 0] < intervals[:, 1]]])
