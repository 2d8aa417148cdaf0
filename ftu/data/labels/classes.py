"""Selecting the outlines that are units. The class is chosen once, across all label files."""

import math
import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ftu import rle
from ftu.data.labels.outlines import Outline
from ftu.errors import InputError, format_truncated_list
from ftu.names import normalize_name

UNCLASSIFIED = "unclassified"
_REGION_CLASS = re.compile(r"(tissue|region|roi|background|ignore|section|slide|core|cortex)s?")
_MAX_UNIT_AREA_RATIO = 3  # an unclassified outline, relative to the largest certain unit
_MAX_UNIT_IMAGE_SHARE = 0.5
_MIN_NAME_SIMILARITY = 0.8  # "Glomeruli" matches "Glomerulus"


class OutlineFile(NamedTuple):
    path: Path
    shape: rle.Shape
    outlines: Sequence[Outline]


def select_unit_outlines(
    files: Sequence[OutlineFile], unit_names: Collection[str], requested: str | None
) -> list[list[Outline]]:
    """Return each file's units.

    `unit_names` are the names of the organ and of its unit. `requested` is the value of `--class`:
    one or more class names, separated by commas.
    """
    outlines = [
        outline for file in files for outline in file.outlines if not outline.has_pixel_vertices
    ]
    names = sorted({": ".join(outline.class_names) or UNCLASSIFIED for outline in outlines})
    if requested:
        selectors = [tuple(map(_normalize, name.split(":"))) for name in requested.split(",")]
        for selector in selectors if outlines else ():
            if not any(_matches(outline, [selector]) for outline in outlines):
                raise InputError(
                    f"no outline has the class {':'.join(selector)!r}; found "
                    f"{format_truncated_list(names)}"
                )
        return [
            [outline for outline in file.outlines if _matches(outline, selectors)] for file in files
        ]

    selectors = [(name,) for name in _infer_base_classes(outlines, unit_names, names)]
    classified = [
        [outline for outline in file.outlines if _matches(outline, selectors)] for file in files
    ]
    # Beside annotations, unclassified detections are nuclei or other analysis results.
    has_annotations = not all(outline.is_detection for outline in outlines)
    nestings = [_find_nesting(file, with_detections=not has_annotations) for file in files]
    classified_outlines = [
        *chain(*classified),
        *(outline for _, nested in nestings for outline in nested),
    ]
    max_area = _MAX_UNIT_AREA_RATIO * max(map(_compute_area, classified_outlines), default=math.inf)
    return [
        [*units, *_check_unclassified(file, candidates, units, max_area)]
        for file, units, (candidates, _) in zip(files, classified, nestings, strict=True)
    ]


def _normalize(name: str) -> str:
    return re.sub(r"[\W_]", "", normalize_name(name))


def _matches(outline: Outline, selectors: Sequence[tuple[str, ...]]) -> bool:
    """Return whether the outline has every name of one selector, as a base or derived class."""
    names = set(map(_normalize, outline.class_names or [UNCLASSIFIED]))
    return outline.has_pixel_vertices or any(names.issuperset(selector) for selector in selectors)


def _infer_base_classes(
    outlines: Sequence[Outline], unit_names: Collection[str], found_names: Sequence[str]
) -> list[str]:
    """Return the classes named as the unit or the organ, or else the only non-region class."""
    base_names = {outline.class_names[0] for outline in outlines if outline.class_names}
    classes = {
        _normalize(name) for name in base_names if not name.endswith("*")
    }  # QuPath ignores those
    class_count = len(classes) + (UNCLASSIFIED in found_names)
    classes = {name for name in classes if not _REGION_CLASS.fullmatch(name)}
    for unit_name in unit_names:
        expected = _normalize(unit_name)
        matches = get_close_matches(expected, classes, 5, _MIN_NAME_SIMILARITY)
        # The prefix excludes names such as "Non-glomerulus".
        if accepted := [name for name in matches if name[:3] == expected[:3]]:
            return accepted
    if not outlines or (class_count == 1 and (classes or UNCLASSIFIED in found_names)):
        return list(classes)
    raise InputError(
        f"the labels have the classes {format_truncated_list(found_names)}; choose one with --class"
    )


def _find_nesting(
    file: OutlineFile, *, with_detections: bool
) -> tuple[list[Outline], list[Outline]]:
    """Return the unclassified outlines that are no regions, and those of them inside a region."""
    unclassified = [
        outline
        for outline in file.outlines
        if not (outline.class_names or outline.has_pixel_vertices)
        and (with_detections or not outline.is_detection)
    ]
    contents = [
        outline
        for outline in file.outlines
        if outline.class_names or with_detections or not outline.is_detection
    ]
    if not unclassified:
        return [], []
    boxes = np.array([_compute_box(outline) for outline in contents])
    candidates, nested_ids = [], set[int]()
    for outline in unclassified:
        box, area = _compute_box(outline), _compute_area(outline)
        is_in_box = (boxes[:, :2] >= box[:2]).all(axis=1) & (boxes[:, 2:] <= box[2:]).all(axis=1)
        enclosed = [
            other
            for other in compress(contents, is_in_box)
            if _compute_area(other) < area and _contains(outline, other)
        ]
        is_rectangle = area > 0.99 * np.prod(box[2:] - box[:2])
        if len(enclosed) == 1 and not is_rectangle:
            raise InputError(
                f"{file.path} has an unclassified outline that encloses one other outline, so it "
                "may be a region or a unit; classify the units, and select them with --class"
            )
        nested_ids.update(map(id, enclosed))
        if not enclosed:
            candidates.append(outline)
    return candidates, [outline for outline in candidates if id(outline) in nested_ids]


def _check_unclassified(
    file: OutlineFile, candidates: Sequence[Outline], units: Sequence[Outline], max_area: float
) -> list[Outline]:
    """Return the `candidates` that are units. Raise for one that is as large as a region."""
    max_area = min(max_area, _MAX_UNIT_IMAGE_SHARE * file.shape[0] * file.shape[1])
    if any(_compute_area(outline) > max_area for outline in candidates):
        raise InputError(
            f"{file.path} has an unclassified outline that is large enough to be a region; name "
            f"the units' class with --class, or accept it with --class {UNCLASSIFIED}"
        )
    return [
        outline for outline in candidates if not any(_contains(unit, outline) for unit in units)
    ]


def _compute_box(outline: Outline) -> NDArray[np.float64]:
    return np.concatenate([outline.rings[0].min(axis=0), outline.rings[0].max(axis=0)])


def _compute_area(outline: Outline) -> float:
    return cv2.contourArea(outline.rings[0].astype(np.float32))


def _contains(outer: Outline, inner: Outline) -> bool:
    centre = tuple(inner.rings[0].mean(axis=0).tolist())
    return cv2.pointPolygonTest(outer.rings[0].astype(np.float32), centre, False) > 0
