"""Writing a run that is the weighted ensemble of other runs."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import compress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ftu.competition import View
from ftu.data.slides import write_labels
from ftu.errors import InputError
from ftu.evaluation.blend_weights import (
    BlendWeights,
    BlendWeightSearch,
    GivenWeights,
    mix_probabilities,
    parse_blend_weights,
)
from ftu.evaluation.out_of_fold import score_run
from ftu.files import copy_file, hash_value, stage_output_directory, write_json
from ftu.inference.options import PredictOptions
from ftu.postprocessing.tuning import ProbabilityLoader
from ftu.runs.metadata import RunMetadata
from ftu.runs.resume import find_identical_run
from ftu.runs.run import Run
from ftu.runs.storage import compute_run_digest, list_prediction_files, save_run
from ftu.splits.leakage import require_same_folds


def blend_runs(runs: Sequence[Run], out: Path, weights: GivenWeights = ()) -> Run:
    """Write the blend of `runs` to the new directory `out`, with its cross-fitted scores."""
    if not runs:
        raise InputError("expected at least one run, got none")
    require_same_folds(runs, "blending", allow_other_organs=True)
    given_weights = parse_blend_weights(weights, runs)
    input_digest = hash_value([*map(compute_run_digest, runs), *sorted(given_weights.items())], 16)
    if existing := find_identical_run(out, input_digest):
        return existing
    steps = [step.model_dump() for step in PredictOptions().resolve_steps(runs)]
    config = runs[0].config.apply_overrides({"postprocess.steps": steps})
    with stage_output_directory(out) as directory:
        search = BlendWeightSearch(runs, given_weights)
        fold_weights = {
            fold: search.choose_weights(fold) for fold in (*runs[0].finished_folds, None)
        }
        shares = [
            {
                organ: weights[index] / sum(weights)
                for organ, weights in fold_weights[None].items()
                if weights[index]
            }
            for index in range(len(runs))
        ]
        metadata = RunMetadata(
            kind="blend",
            competition=runs[0].competition,
            classes=list(fold_weights[None]),
            fold_organs=[
                sorted({organ for run in runs for organ in run.metadata.fold_organs[fold]})
                for fold in runs[0].folds
            ],
            blend_weights=list(filter(None, shares)),
            has_sources=all(run.metadata.has_sources for run in runs),
            input_digest=input_digest,
        )
        # A run that stores sources and donors overrides one that does not.
        ordered = sorted(runs, key=lambda run: run.metadata.has_sources)
        slides = {slide_id: slide for run in ordered for slide_id, slide in run.slides.items()}
        save_run(blend := Run(directory, config, slides, metadata))
        _copy_parts(list(compress(runs, shares)), blend)
        loaders = _store_predictions(runs, fold_weights, blend)
        organ_weights = list(zip((run.name for run in runs), shares, strict=True))
        write_json(
            blend.layout.summary_file, score_run(blend, loaders) | {"organ_weights": organ_weights}
        )
    return Run.open(out)


def _copy_parts(parts: Sequence[Run], blend: Run) -> None:
    for index, part in enumerate(parts):
        for file in filter(Path.exists, [*list_prediction_files(part), part.layout.plugin_file]):
            copy_file(
                file, blend.layout.get_part_directory(index) / file.relative_to(part.directory)
            )


def _store_predictions(
    runs: Sequence[Run], fold_weights: Mapping[int | None, Mapping[str, BlendWeights]], blend: Run
) -> dict[int | None, ProbabilityLoader]:
    """Store the labels, thumbnails and probabilities, and return each fold's mixture."""

    def load_mixture(
        weights: tuple[tuple[str, BlendWeights], ...], slide_id: str, view: View
    ) -> NDArray[Any]:
        return mix_probabilities(runs, dict(weights)[blend.slides[slide_id].organ], slide_id, view)

    # Folds with equal weights share one loader, and so one set of cached curves.
    create_loader = cache(lambda weights: partial(load_mixture, weights))
    loaders: dict[int | None, ProbabilityLoader] = {
        fold: create_loader(tuple(weights.items())) for fold, weights in fold_weights.items()
    }
    for view in blend.views:
        labels = {
            slide_id: label
            for run in runs
            for slide_id, label in run.results.read_labels(view).items()
        }
        write_labels(blend.layout.get_labels_file(view), labels.values())
        for slide_id in labels:
            blend.results.save_probabilities(
                slide_id, view, loaders[blend.slides[slide_id].fold](slide_id, view)
            )
    owners = {slide_id: run for run in runs for slide_id in run.slides}
    for slide_id, run in owners.items():
        for file in filter(
            Path.exists,
            (run.layout.get_thumbnail_file(slide_id), run.layout.get_units_file(slide_id)),
        ):
            copy_file(file, blend.directory / file.relative_to(run.directory))
    return loaders
