"""`ftu segment`: a mask, an overlay and GeoJSON outlines for each image, and a table of units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from skimage import measure

from ftu.config import Predict
from ftu.data.csv_files import write_table
from ftu.data.images.files import apply_orientation, read_header, write_image
from ftu.data.images.pixels import fill_unscanned_background
from ftu.data.labels.units import UnitMap, renumber_units, resize_units
from ftu.data.overlays import FALSE_NEGATIVE_COLOUR, draw_unit_outlines
from ftu.data.resampling import (
    WHOLE_SLIDE_PIXELS,
    ScaledImage,
    create_thumbnail,
    read_at_resolution,
    resize_array,
)
from ftu.data.slides import Slide
from ftu.errors import InputError
from ftu.files import stage_output_directory, write_json
from ftu.inference.batch import load_predictors, map_slides
from ftu.inference.options import PredictOptions
from ftu.inference.predictor import Predictor
from ftu.instances.features import describe_units
from ftu.instances.mask_png import write_mask_png
from ftu.instances.measuring import Measurements, Unit, measure_units
from ftu.instances.out_of_fold import load_or_fit_verifier
from ftu.instances.splitting import split_units
from ftu.instances.verifier import Verifier
from ftu.names import format_organ
from ftu.postprocessing.masks import to_intervals, to_mask
from ftu.postprocessing.pipeline import constrain_to_mask
from ftu.rle import Mask
from ftu.runs.run import Run

_SCORE_COLUMNS = ("peak_probability", "confidence")
UNIT_COLUMNS = ("id", "organ", "unit", *Measurements._fields, *_SCORE_COLUMNS)
_OVERLAY_SIDE = 4096
_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)


def segment_slides(
    runs: Sequence[Run],
    slides: Sequence[Slide],
    out: Path,
    options: PredictOptions,
    min_confidence: float = 0,
) -> pd.DataFrame:
    """Fill the new directory `out`, and return the table of units."""
    if not 0 <= min_confidence <= 1:
        raise InputError(f"min_confidence must be 0 to 1, got {min_confidence}")
    with stage_output_directory(out) as directory:
        predictors = load_predictors(runs, slides, options)
        settings = options.resolve_unit_settings(runs)
        verifiers = _load_verifiers(runs, {slide.organ for slide in slides})
        if min_confidence and not all(verifiers.values()):
            raise InputError("--min-confidence needs a run with a verifier: two folds or more")
        unit_names = {
            organ: name for run in runs for organ, name in run.competition.classes.items()
        }
        exporter = _UnitExporter(directory, settings, verifiers, min_confidence, unit_names)
        results = map_slides(exporter.export_slide, predictors, slides)
        table = pd.DataFrame([row for _, rows in results for row in rows], columns=UNIT_COLUMNS)
        write_table(directory / "units.csv", table)
    return table


def _load_verifiers(runs: Sequence[Run], organs: set[str]) -> dict[str, list[tuple[Verifier, int]]]:
    """Return, for each organ, every run's verifier with the organ's index among its classes."""
    verifiers: dict[str, list[tuple[Verifier, int]]] = {organ: [] for organ in organs}
    for run in runs:
        if (run_organs := organs.intersection(run.organs)) and (
            verifier := load_or_fit_verifier(run)
        ):
            for organ in run_organs:
                verifiers[organ].append((verifier, run.metadata.classes.index(organ)))
    return verifiers


@dataclass(frozen=True)
class _UnitExporter:
    directory: Path
    settings: Predict
    verifiers: dict[str, list[tuple[Verifier, int]]]
    min_confidence: float
    unit_names: Mapping[str, str]

    def export_slide(self, predictor: Predictor, slide: Slide) -> list[tuple[object, ...]]:
        """Write one image's files, aligned with the image as a viewer displays it."""
        pixel_size = min(predictor.pixel_size, slide.pixel_size * max(slide.shape) / _OVERLAY_SIDE)
        scaled = read_at_resolution(slide.path, slide.pixel_size, pixel_size)
        orientation = read_header(slide.path).orientation
        scaled = scaled._replace(
            image=np.ascontiguousarray(apply_orientation(scaled.image, orientation))
        )
        slide = replace(slide, shape=slide.shape[::-1] if orientation > 4 else slide.shape)
        threshold = predictor.threshold(slide.organ, slide.source)
        raw = predictor.probabilities(scaled.image, slide.organ, scaled.pixel_size).astype(
            np.float32
        )
        values = predictor.pipeline.apply_steps(raw, slide, threshold)

        units = split_units(values, slide, threshold, self.settings)
        confidences = self._predict_confidences(scaled, slide.organ, units, raw)
        is_kept = ~(confidences < self.min_confidence)
        units, confidences = (
            renumber_units(units * np.append(False, is_kept)[units]),
            confidences[is_kept],
        )
        peaks = [
            region.intensity_max
            for region in measure.regionprops(units, resize_array(raw, units.shape))
        ]

        units = self._write_mask(
            slide, _remove_dropped_components(values, units, threshold), threshold, units
        )
        picture = fill_unscanned_background(
            create_thumbnail(scaled.image, _OVERLAY_SIDE), resampled=True
        )[0]
        write_image(self.directory / f"{slide.id}_overlay.jpg", draw_unit_outlines(picture, units))
        return self._write_outlines(slide, units, np.column_stack([peaks, confidences]))

    def _write_mask(
        self, slide: Slide, values: NDArray[np.float32], threshold: float, units: UnitMap
    ) -> UnitMap:
        """Write the mask, and return `units` at full size unless the image is a whole slide."""
        path, shape = self.directory / f"{slide.id}_mask.png", slide.shape
        if shape[0] * shape[1] > WHOLE_SLIDE_PIXELS:
            write_mask_png(
                path, to_intervals(values.T, shape[::-1], threshold, allow_empty=True), shape
            )
            return units
        units = _upsample_units(units, to_mask(values, shape, threshold, allow_empty=True))
        write_image(path, units > 0)
        return units

    def _write_outlines(
        self, slide: Slide, units: UnitMap, scores: NDArray[Any]
    ) -> list[tuple[object, ...]]:
        rows, features = [], []
        unit_name = self.unit_names.get(slide.organ, format_organ(slide.organ))
        for number, unit in enumerate(measure_units(units, slide.shape, slide.pixel_size), start=1):
            unit_scores = (round(float(score), 3) for score in scores[unit.number - 1])
            rows.append((slide.id, slide.organ, number, *unit.measurements, *unit_scores))
            features.append(
                _build_feature(unit, unit_name, dict(zip(UNIT_COLUMNS, rows[-1], strict=True)))
            )
        collection = {"type": "FeatureCollection", "features": features}
        write_json(self.directory / f"{slide.id}.geojson", collection, indent=None)
        return rows

    def _predict_confidences(
        self, scaled: ScaledImage, organ: str, units: UnitMap, probabilities: NDArray[Any]
    ) -> NDArray[np.float64]:
        """Return the mean over the runs' verifiers, or NaN if there is none."""
        min_pixel_size = scaled.pixel_size * (scaled.image[..., 0].size / WHOLE_SLIDE_PIXELS) ** 0.5
        confidences = []
        for verifier, class_index in self.verifiers[organ]:
            patch_pixel_size = max(verifier.pixel_size.item(), min_pixel_size)
            candidates = describe_units(
                scaled.image, scaled.pixel_size, patch_pixel_size, units, probabilities
            )
            confidences.append(verifier.predict_confidence(candidates, class_index))
        return np.mean(confidences, axis=0) if confidences else np.full(units.max(), np.nan)


def _remove_dropped_components(
    values: NDArray[np.float32], units: UnitMap, threshold: float
) -> NDArray[np.float32]:
    near_unit = cv2.dilate((units > 0).view(np.uint8) * np.uint8(255), _NEIGHBOURHOOD)
    return constrain_to_mask(
        values, (values > threshold) & (resize_array(near_unit, values.shape) > 0), threshold
    )


def _upsample_units(units: UnitMap, mask: Mask) -> UnitMap:
    """Assign each pixel of `mask` to the unit at, or adjacent to, its position on the grid."""
    adjacent = cv2.dilate(units.astype(np.float32), _NEIGHBOURHOOD).astype(np.int32)
    return resize_units(np.where(units > 0, units, adjacent), mask.shape) * mask


def _build_feature(unit: Unit, name: str, row: dict[str, Any]) -> dict[str, Any]:
    is_multipart, keys = len(unit.polygons) > 1, (*Measurements._fields, *_SCORE_COLUMNS)
    return {
        "type": "Feature",
        "geometry": {
            "type": "MultiPolygon" if is_multipart else "Polygon",
            "coordinates": unit.polygons if is_multipart else unit.polygons[0],
        },
        "properties": {
            "objectType": "annotation",
            "name": f"{name} {row['unit']}",
            "classification": {"name": name, "color": FALSE_NEGATIVE_COLOUR},
            "measurements": {key: row[key] for key in keys if not np.isnan(row[key])},
        },
    }
