"""Writing a model-labelled data directory, with separate masks from each fold's teacher."""

from collections.abc import Sequence
from pathlib import Path

from ftu import rle
from ftu.data.csv_files import write_csv
from ftu.data.directory import read_slides
from ftu.data.images.scanners import SCANNER_SUFFIXES
from ftu.data.resampling import read_at_resolution
from ftu.data.slides import DONOR_COLUMNS, LABEL_COLUMNS, Slide
from ftu.files import copy_file, link_file, stage_output_directory, write_json
from ftu.inference.batch import map_slides
from ftu.inference.options import PredictOptions
from ftu.inference.predictor import Predictor
from ftu.models.devices import get_default_device
from ftu.runs.run import Run
from ftu.splits.leakage import require_same_folds
from ftu.splits.pseudo_labels import TEACHERS_FILE, get_pseudo_label_file, list_held_out_images


def write_pseudo_labels(runs: Sequence[Run], data: Path, out: Path) -> int:
    """Label `data`'s test images with each fold and with all folds, and return their count."""
    PredictOptions().resolve_thresholds(runs)  # fails early without a usable run
    require_same_folds(runs, "pseudo-labelling")
    slides, folds = read_slides(data, "test"), [*runs[0].finished_folds, None]
    with stage_output_directory(out) as directory:
        teachers = [
            Predictor.from_runs(runs, get_default_device(), None, [fold] * len(runs))
            for fold in folds
        ]
        labelled = list(map_slides(_label_slide, [teachers], slides))
        for index, fold in enumerate(folds):
            masks = ((slide.id, encoded[index]) for slide, encoded in labelled)
            write_csv(get_pseudo_label_file(directory, fold), ("id", "rle"), masks)
        rows = (
            (
                slide.id,
                slide.organ,
                *slide.shape,
                slide.pixel_size,
                encoded[-1],
                slide.source,
                slide.patient,
                slide.age,
                slide.sex,
            )
            for slide, encoded in labelled
        )
        write_csv(directory / "train.csv", (*LABEL_COLUMNS, "data_source", *DONOR_COLUMNS), rows)
        for slide in slides:  # a copy of a scanner's index file would lose its companion files
            store_file = link_file if slide.path.suffix.lower() in SCANNER_SUFFIXES else copy_file
            store_file(slide.path, directory / "train_images" / slide.path.name)
        write_json(directory / TEACHERS_FILE, list_held_out_images(runs[0]))
    return len(slides)


def _label_slide(teachers: Sequence[Predictor], slide: Slide) -> list[str]:
    scaled, masks = read_at_resolution(slide.path, slide.pixel_size, teachers[0].pixel_size), []
    for teacher in teachers:
        probabilities = teacher.probabilities(scaled.image, slide.organ, scaled.pixel_size)
        masks.append(
            teacher.postprocess(probabilities, slide, teacher.threshold(slide.organ, slide.source))
        )
    return list(map(rle.format_runs, masks))
