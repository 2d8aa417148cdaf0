"""Predicting with runs."""

from functools import partial
from pathlib import Path

import pandas as pd

from ftu.api.arguments import PathLike, Paths, convert_to_paths, load_plugins
from ftu.config import Overrides
from ftu.data.competition_file import load_competition
from ftu.data.directory import read_slides, read_slides_from_images
from ftu.data.slides import replace_labels
from ftu.errors import InputError
from ftu.inference.batch import load_predictors, map_slides, predict_rle
from ftu.inference.options import PredictOptions
from ftu.postprocessing.thresholds import GivenThresholds
from ftu.runs.run import Run
from ftu.submission.writing import check_submission_path, write_submission


def predict(
    runs: Paths,
    data: PathLike,
    out: PathLike | None = None,
    *,
    set: Overrides = (),
    threshold: GivenThresholds = (),
    plugin: Paths | None = None,
) -> pd.DataFrame:
    """Predict the test images of a data directory.

    Args:
        runs: A run, a run directory, or a list of them, which form an ensemble.
        data: A directory with `test.csv` and `test_images/`.
        out: A CSV file to write, once every image has been predicted.
        set: Other `predict.*` or `postprocess.*` settings, such as `{"predict.scales": [1, 0.8]}`.
        threshold: From 0 to 1, in place of the tuned ones: a number, or `{"lung": 0.1}`.
        plugin: The Python file or files that define the runs' own models and steps.

    Returns:
        The submission: a row of `id` and `rle` for each image, in the competition's format.

    Raises:
        InputError: A run, setting or image is invalid, or `out` is not a submission.
    """
    opened, options = _open_runs(runs, plugin), PredictOptions.parse(set, threshold)
    competition = load_competition(Path(data))
    if out is not None:
        check_submission_path(Path(out), competition)
    slides = read_slides(Path(data), "test", competition)
    results = map_slides(
        partial(predict_rle, competition=competition),
        load_predictors(opened, slides, options),
        slides,
    )
    masks = {slide.id: mask for slide, mask in results}
    if out is not None:
        write_submission(Path(out), masks, competition)
    return pd.DataFrame(masks.items(), columns=competition.submission_columns)


def evaluate(
    runs: Paths,
    data: PathLike,
    truth: PathLike | pd.DataFrame | None = None,
    *,
    units: PathLike | None = None,
    set: Overrides = (),
    threshold: GivenThresholds = (),
    plugin: Paths | None = None,
) -> pd.DataFrame:
    """Score runs on a labelled data directory.

    The scores of one run with its own settings are stored in it, for `compare` and the report.

    Args:
        runs: As for `predict`.
        data: A data directory. Without `truth`, its training slides are scored.
        truth: A DataFrame or CSV file of `id` and `rle`, to score the test images against.
        units: A directory of numbered masks or outlines, which separate touching units.
        set: As for `predict`; also `predict.split_units` and `predict.min_unit_area`.
        threshold: As for `predict`.
        plugin: As for `predict`.

    Returns:
        A row for each slide: id, organ, dice, iou, and the counts of matched and unmatched units.

    Raises:
        InputError: An input is invalid, or every fold was trained on a slide or on its donor.
    """
    from ftu.evaluation import external, external_scores  # scikit-image is slow to import

    opened, options = (
        _open_runs(runs, plugin),
        PredictOptions.parse(set, threshold, counts_units=True),
    )
    competition = load_competition(Path(data))
    slides = read_slides(Path(data), "train" if truth is None else "test", competition)
    if truth is not None:
        table = truth if isinstance(truth, pd.DataFrame) else Path(truth)
        slides = replace_labels(slides, table, competition, complete=True)
    scores = external.evaluate_slides(
        opened, slides, options, competition, Path(units) if units else None
    )
    if len(opened) == 1 and options == PredictOptions():
        external_scores.save_external_scores(opened[0], Path(data).resolve().name, slides, scores)
    return scores


def segment(
    runs: Paths,
    out: PathLike,
    *,
    image: PathLike | None = None,
    organ: str | None = None,
    pixel_size: float | None = None,
    source: str | None = None,
    data: PathLike | None = None,
    min_confidence: float = 0,
    set: Overrides = (),
    threshold: GivenThresholds = (),
    plugin: Paths | None = None,
) -> pd.DataFrame:
    """Outline and measure each FTU.

    Args:
        runs: As for `predict`.
        out: The new or empty directory for the masks, overlays, outlines and `units.csv`.
        image: An image file, or a directory of them. It needs `organ`.
        organ: The images' organ, which a run was trained on.
        pixel_size: Microns per pixel, from 0.05 to 50. By default, what each file states.
        source: "HuBMAP" selects HuBMAP's thresholds.
        data: Instead of `image`, a data directory, whose test images are segmented.
        min_confidence: From 0 to 1. Units with a lower verifier confidence are dropped.
        set: As for `evaluate`.
        threshold: As for `predict`.
        plugin: As for `predict`.

    Returns:
        A row for each unit, as in `units.csv`.

    Raises:
        InputError: An input is invalid, `out` is not empty, or the runs' unit settings differ.
    """
    from ftu.instances import export  # scikit-image is slow to import

    if data and (image, organ, pixel_size, source) == (None,) * 4:
        slides = read_slides(Path(data), "test")
    elif image and organ and not data:
        slides = read_slides_from_images(Path(image), organ, pixel_size, source)
    else:
        raise InputError("give either --image with --organ (and --pixel-size), or --data alone")
    opened, options = (
        _open_runs(runs, plugin),
        PredictOptions.parse(set, threshold, counts_units=True),
    )
    return export.segment_slides(opened, slides, Path(out), options, min_confidence)


def _open_runs(runs: Paths, plugin: Paths | None) -> list[Run]:
    load_plugins(plugin)
    return list(map(Run.open, convert_to_paths(runs)))
