"""A sheet of training samples, to see what a config will train on."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL.PngImagePlugin import PngInfo

from ftu.config import Config
from ftu.data.images.files import write_image
from ftu.data.images.pixels import Image
from ftu.data.overlays import draw_mask_outline
from ftu.data.reference_images import resolve_reference_images
from ftu.data.resampling import resize_array
from ftu.errors import InputError
from ftu.files import check_replaceable, file_starts_with, remove_stale_temporary_files
from ftu.names import format_organ
from ftu.parallel import map_collecting_errors
from ftu.runs.metadata import RunMetadata
from ftu.splits.selection import select_fold_slides
from ftu.training.cache import SlideCache
from ftu.training.dataset import CropDataset
from ftu.training.plans import TrainingInputs

_COLUMN_COUNT, _CELL_SIZE, _CELL_MARGIN, _CAPTION_HEIGHT = 8, 192, 2, 28
_SIGNATURE = "ftu preview"


def write_preview(config: Config, inputs: TrainingInputs, out: Path) -> None:
    """Write a PNG with a row of augmented crops for each organ, their masks outlined."""
    if out.suffix.lower() != ".png":
        raise InputError(f"--out must be a PNG file, such as {out.stem}.png, got {out.name}")
    check_replaceable(
        [out],
        "a new file or an earlier preview",
        partial(file_starts_with, signature=_SIGNATURE, max_offset=99),
    )
    remove_stale_temporary_files(out.parent)
    config, plugin = resolve_reference_images(config), inputs.plugin
    (split,) = select_fold_slides(
        inputs.slides, {}, [0], config, inputs.extra_data, inputs.competition
    )
    organs = sorted({slide.organ for slide in split.train_slides})
    metadata, rows = RunMetadata(classes=organs, plugin=plugin.digest if plugin else None), []
    with tempfile.TemporaryDirectory() as temporary_path:
        cache = SlideCache(Path(temporary_path), config.model)
        for organ_index, organ in enumerate(organs):
            official = [slide for slide in split.official if slide.organ == organ]
            extra = [slide for slide in split.extra if slide.organ == organ]
            weights = len(official), len(extra) * config.train.extra_weight
            entries = [
                replace(entry, weight=weight / len(slides[:_COLUMN_COUNT]))
                for slides, weight in zip((official, extra), weights, strict=True)
                for entry in map_collecting_errors(
                    cache.add_slide, slides[:_COLUMN_COUNT], "resample"
                )
            ]
            crops = CropDataset(entries, config, metadata, config.train.seed + organ_index)
            cells = np.hstack([_render_cell(crops, index) for index in range(_COLUMN_COUNT)])
            share = (
                f": {weights[1] / sum(weights):.0%} of its crops come from --extra" if extra else ""
            )
            rows += [_render_caption(format_organ(organ) + share, cells.shape[1]), cells]
    png_metadata = PngInfo()
    png_metadata.add_text("Software", _SIGNATURE)
    write_image(out, np.vstack(rows), pnginfo=png_metadata)


def _render_cell(crops: CropDataset, index: int) -> Image:
    image, mask, _ = crops[index]
    cell = draw_mask_outline(
        resize_array(image.numpy(), (_CELL_SIZE, _CELL_SIZE)), mask.numpy() > 127
    )
    return np.pad(
        cell,
        ((_CELL_MARGIN, _CELL_MARGIN), (_CELL_MARGIN, _CELL_MARGIN), (0, 0)),
        constant_values=255,
    )


def _render_caption(text: str, width: int) -> Image:
    strip = np.full((_CAPTION_HEIGHT, width, 3), 255, np.uint8)
    origin = (2 * _CELL_MARGIN, _CAPTION_HEIGHT - 6)
    cv2.putText(strip, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.6, (0, 0, 0), 1, cv2.LINE_AA)
    return strip
