"""The local files that a training kernel needs: extra slides, corrected labels and weights."""

from collections.abc import Iterator
from pathlib import Path

from ftu.data.competition_file import COMPETITION_FILE, load_competition
from ftu.data.directory import read_slides
from ftu.data.tables import read_table
from ftu.files import hash_file, hash_value, map_relative_names
from ftu.kaggle.kernel.jobs import TrainJob
from ftu.runs.local_paths import INITIAL_RUN_KEY, list_local_paths
from ftu.runs.run import Run
from ftu.runs.storage import list_prediction_files
from ftu.splits.pseudo_labels import TEACHERS_FILE
from ftu.splits.selection import ExtraData


def attach_inputs(job: TrainJob, extra_data: ExtraData) -> tuple[TrainJob, dict[str, Path]]:
    """Validate the local inputs, and return the job that refers to them and their files by name."""
    files, paths = dict[str, Path](), {}
    for key, value in list_local_paths(job.config).items():
        # A run stores the name of each path, so the upload keeps it.
        path = Path(value)
        name = paths[key] = f"{key}/{path.resolve().name}"
        if key == INITIAL_RUN_KEY:
            files |= map_relative_names(_list_initial_files(Run.open(path)), path, f"{name}/")
        else:
            files[name] = path
    extra_names = [f"extra/{index}" for index in range(len(extra_data.directories))]
    for name, directory in zip(extra_names, extra_data.directories, strict=True):
        files |= map_relative_names(_list_data_files(directory), directory, f"{name}/")
    if relabel := extra_data.relabel:
        read_table(relabel, ("rle",), competition=job.competition)
        files["relabel.csv"] = relabel
    digests = {name: hash_file(path) for name, path in files.items()}
    changes = {
        "config": job.config.apply_overrides(paths),
        "extra": extra_names,
        "relabel": relabel and "relabel.csv",
        "inputs_digest": hash_value(digests, 16) if files else "",
    }
    return job.model_copy(update=changes), files


def _list_initial_files(run: Run) -> list[Path]:
    # Format 1 stored no fingerprints, so the leakage check needs its thumbnails.
    thumbnails = (
        run.layout.get_thumbnail_file(slide_id)
        for slide_id, slide in run.slides.items()
        if not slide.fingerprint
    )
    return [*list_prediction_files(run), *filter(Path.exists, thumbnails)]


def _list_data_files(directory: Path) -> Iterator[Path]:
    """Yield only what training reads, since the directory may hold private files."""
    for slide in read_slides(directory, "train"):
        yield slide.path
        if slide.path.suffix.lower() == ".mrxs":  # its pixels are in a directory of that name
            yield from sorted(slide.path.with_suffix("").iterdir())
    yield directory / load_competition(directory).paths.train_table
    yield from filter(Path.exists, (directory / COMPETITION_FILE, directory / TEACHERS_FILE))
    if (directory / TEACHERS_FILE).exists():
        yield from sorted(directory.glob("labels_*fold*.csv"))
