"""Storing what scoring and the report need, so that neither needs the data directory."""

import io

import tifffile

from ftu.data.labels.units import find_unit_file, read_labelled_units
from ftu.data.slides import Label, Slide, write_labels
from ftu.evaluation.simulation import simulate_label
from ftu.files import copy_file, write_bytes
from ftu.parallel import map_collecting_errors
from ftu.runs.storage import save_run
from ftu.training.plans import TrainingPlan


def save_run_with_labels(plan: TrainingPlan) -> None:
    """Save the run, and its scored slides' labels and thumbnails. Those slides must be cached."""
    run, slides, layout = plan.run, plan.scored_slides, plan.run.layout
    unit_files = {slide.id: find_unit_file(slide) for slide in slides}
    save_run(run)
    if not slides or all(layout.get_labels_file(view).exists() for view in run.views):
        return

    def store_slide(slide: Slide) -> None:
        copy_file(plan.cache.get_entry(slide).thumbnail_file, layout.get_thumbnail_file(slide.id))
        if file := unit_files[slide.id]:
            content = io.BytesIO()
            tifffile.imwrite(content, read_labelled_units(slide.label, file), compression="zlib")
            write_bytes(layout.get_units_file(slide.id), content.getvalue())

    def simulate_slide(slide: Slide) -> Label:
        return simulate_label(slide.label, run.competition.get_simulated_pixel_size(slide.organ))

    map_collecting_errors(store_slide, slides, "labels")
    if "simulated" in run.views:
        simulated = map_collecting_errors(simulate_slide, slides, "simulate")
        write_labels(layout.get_labels_file("simulated"), simulated)
    write_labels(layout.get_labels_file(), (slide.label for slide in slides))
