"""The report's slide images and error overlays, as data URLs."""

import base64
import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from ftu import rle
from ftu.data.images.files import read_image
from ftu.data.images.pixels import Image
from ftu.data.overlays import (
    ERROR_PALETTE,
    PROBABILITY_PALETTE,
    classify_errors,
    quantize_probabilities,
)
from ftu.data.resampling import create_thumbnail, resample_mask_fraction, resize_array
from ftu.data.slides import Label
from ftu.evaluation.simulation import crop_and_restain
from ftu.parallel import map_collecting_errors
from ftu.report.findings import ReportData
from ftu.runs.results import SCORE_COLUMNS
from ftu.runs.run import Run

_TOTAL_BYTES = 12_000_000  # shared among all pictures, so that any run's report stays small
_SIDES = (512, 416, 336, 272, 224, 176, 128, 96, 64)
_PROBABILITY_TITLE = "Probability in blue, and the label's outline in yellow"

_Layer = tuple[NDArray[np.uint8], NDArray[np.uint8]]
"""Palette indices below 16, and their RGBA colours."""
Panel = dict[str, str]
"""A `title`, an `image`, and a `layer` of colours to lay over its grey copy."""


class _TargetRow(NamedTuple):
    id: str
    shape: rle.Shape
    before: rle.Intervals
    after: rle.Intervals
    agreement: float


def render_slide_panels(report: ReportData) -> dict[str, list[Panel]]:
    """Return each slide's panels by id: one for each view, then a doubtful one's probabilities."""
    doubtful_ids = set(report.doubtful_slides["id"])
    run, labels = report.run, list(report.labels["plain"].values())
    max_bytes, scores = (
        _TOTAL_BYTES // (len(labels) * len(run.views) + len(doubtful_ids)),
        report.scores.set_index("id"),
    )

    def render_slide(label: Label) -> tuple[str, list[Panel]]:
        image, panels = read_image(run.layout.get_thumbnail_file(label.id)), []
        for view in run.views:
            truth, mask = report.labels[view][label.id], report.masks[view][label.id]
            picture = image if view == "plain" else crop_and_restain(image, label)
            dice = scores[SCORE_COLUMNS[view][0]][label.id]
            title = f"{report.get_view_title(view)}, Dice {dice:.3f}"
            draw_layer = partial(_draw_error_layer, (truth.intervals, mask), truth.shape)
            panels.append(_render_panel(title, picture, draw_layer, max_bytes))
        if label.id in doubtful_ids:
            values = run.results.load_probabilities(label.id).astype(np.float32)
            draw_layer = partial(_draw_probability_layer, values, label)
            panels.append(_render_panel(_PROBABILITY_TITLE, image, draw_layer, max_bytes))
        return label.id, panels

    return dict(map_collecting_errors(render_slide, labels, "pictures"))


def render_target_panels(run: Run, changes: Any) -> dict[str, list[Panel]]:
    """Return each adaptation target's panel by index, with its masks before and after."""
    targets = list(map(_TargetRow._make, changes[list(_TargetRow._fields)].to_numpy()))

    def render_target(target: _TargetRow) -> tuple[str, list[Panel]]:
        image, masks = (
            read_image(run.layout.get_target_file(int(target.id))),
            (target.before, target.after),
        )
        title = f"Dice between before and after {target.agreement:.3f}"
        return target.id, [
            _render_panel(
                title,
                image,
                partial(_draw_error_layer, masks, target.shape),
                _TOTAL_BYTES // len(targets),
            )
        ]

    return dict(map_collecting_errors(render_target, targets, "pictures"))


def _render_panel(
    title: str, image: Image, draw_layer: Callable[[rle.Shape], _Layer], max_bytes: int
) -> Panel:
    """Render the largest panel that fits in `max_bytes`."""
    for side in _SIDES:
        small = create_thumbnail(image, side)
        image_url = _encode_data_url(PIL.Image.fromarray(small), "JPEG", quality=70, optimize=True)
        if len(image_url) > 0.85 * max_bytes and side != _SIDES[-1]:
            continue
        indices, palette = draw_layer(small.shape[:2])
        layer = PIL.Image.fromarray(indices)
        layer.putpalette(palette.tobytes(), "RGBA")
        panel = {
            "title": title,
            "image": image_url,
            "layer": _encode_data_url(layer, "PNG", bits=4),
        }
        if sum(map(len, panel.values())) <= max_bytes:
            break
    return panel


def _draw_error_layer(
    masks: Sequence[rle.Intervals], shape: rle.Shape, layer_shape: rle.Shape
) -> _Layer:
    truth, mask = (resample_mask_fraction(item, shape, layer_shape) > 127 for item in masks)
    return classify_errors(truth, mask), ERROR_PALETTE


def _draw_probability_layer(values: NDArray[np.float32], label: Label, shape: rle.Shape) -> _Layer:
    truth = resample_mask_fraction(label.intervals, label.shape, shape) > 127
    return quantize_probabilities(resize_array(values, shape), truth), PROBABILITY_PALETTE


def _encode_data_url(picture: PIL.Image.Image, image_format: str, **options: Any) -> str:
    content = io.BytesIO()
    picture.save(content, image_format, **options)
    return (
        f"data:image/{image_format.lower()};base64,{base64.b64encode(content.getvalue()).decode()}"
    )
