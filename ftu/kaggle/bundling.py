"""Writing bundles."""

import logging
import re
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import ftu
from ftu.errors import InputError, format_truncated_list
from ftu.evaluation.out_of_fold import open_scored_run
from ftu.files import (
    check_replaceable,
    copy_file,
    get_resource_directory,
    hash_file,
    list_visible_entries,
    map_relative_names,
    write_json,
    write_pack,
    write_text,
)
from ftu.kaggle.bundle import (
    BUNDLE_FORMAT,
    NAME_PATTERN,
    Bundle,
    BundleDescription,
    Manifest,
    Origin,
    create_slug,
    lock_directory,
)
from ftu.kaggle.kernel import install_ftu
from ftu.kaggle.kernel.jobs import PredictJob
from ftu.kaggle.scripts import (
    back_up_script,
    compute_script_digest,
    fill_placeholders,
    find_custom_script,
    read_script,
    read_stock_script,
)
from ftu.kaggle.wheels import fetch_kaggle_wheels, get_package_name
from ftu.postprocessing.thresholds import list_threshold_organs
from ftu.registry import Plugin, get_loaded_plugin
from ftu.runs.requirements import require_plugin, warn_if_unfinished
from ftu.runs.run import Run, RunLike
from ftu.runs.storage import list_prediction_files, list_run_files
from ftu.submission.leaderboard import LocalScore

log = logging.getLogger(__name__)

_MAX_DATASET_FILES = 50  # Kaggle's limit, at the top level
_UNKNOWN_OWNER = "INSERT_USERNAME_HERE"


def bundle_runs(
    directories: Sequence[RunLike],
    out: Path,
    job: PredictJob,
    owner: str | None = None,
    script: str | None = None,
) -> Bundle:
    """Write a bundle that predicts with the ensemble of the runs.

    `script` is the kernel's source. By default it is the custom script in `out`, or the stock one.
    """
    runs = list(map(open_scored_run, directories))
    thresholds, steps = job.options.resolve_thresholds(runs), job.options.resolve_steps(runs)
    if any(run.competition != runs[0].competition for run in runs):
        raise InputError("the runs were trained for different competitions")
    job = job.model_copy(update={"competition": runs[0].competition})
    _check_organs(job, list_threshold_organs(thresholds))
    for run in runs:
        warn_if_unfinished(run)
    parts = [part for run in runs for part in run.parts or [run]]
    plugins = [
        require_plugin(part)
        for part in parts
        if part.metadata.plugin_model or job.adapt is not None
    ]
    plugins += [get_loaded_plugin(step.plugin) for step in steps]

    _check_output_directory(out)
    is_trusted = True
    if script is None and (custom_file := find_custom_script(out)):
        log.info("keeping the custom kernel %s; --stock-script replaces it", custom_file)
        script, is_trusted = read_script(custom_file), _is_own_bundle(out)
    script = script or read_stock_script()
    if steps and "postprocess(" not in script:
        raise InputError(
            "the kernel's script does not call predictor.postprocess, so it would skip "
            "postprocess.steps; update it from kernels/submission.py, or pass --stock-script"
        )
    if job.adapt is not None and "adapted_masks(" not in script:
        raise InputError(
            "the kernel's script does not call kernel.adapted_masks, so it would not adapt; "
            "update it from kernels/submission.py, or pass --stock-script"
        )
    scores = list(map(LocalScore.from_run, runs))
    manifest = Manifest(
        slug=create_slug(out.resolve().name),
        data=f"competitions/{job.competition.slug}",
        job=job,
        scores=scores,
        thresholds=thresholds,
    )
    return write_bundle(
        Bundle(out, manifest, owner),
        runs,
        list(filter(None, plugins)),
        script,
        is_trusted=is_trusted,
    )


def write_bundle(
    bundle: Bundle,
    runs: Sequence[Run],
    plugins: Sequence[Plugin],
    script: str,
    inputs: Mapping[str, Path] | None = None,
    *,
    is_trusted: bool = True,
) -> Bundle:
    """Write or update a bundle, with whole `runs` for training, or else their weights."""
    directory, owner = bundle.directory, bundle.owner
    if owner is not None and not re.fullmatch(NAME_PATTERN, owner, re.ASCII):
        raise InputError(f"--owner must be a Kaggle user name, got {owner!r}")
    _check_output_directory(directory)
    wheels = fetch_kaggle_wheels()
    if len(runs) > (max_runs := _MAX_DATASET_FILES - len(wheels) - 3 - bool(inputs)):
        raise InputError(f"a bundle holds at most {max_runs} runs, got {len(runs)}")
    bundle.manifest.script = compute_script_digest(script)
    stock_script = read_stock_script(
        "train.py" if bundle.manifest.job.kind == "train" else "submission.py"
    )
    description = BundleDescription(
        format=BUNDLE_FORMAT, owner=owner, stock_script=compute_script_digest(stock_script)
    )
    with lock_directory(directory):
        custom_file = find_custom_script(directory)
        if (
            custom_file
            and compute_script_digest(custom_file.read_text("utf-8-sig", "replace"))
            != bundle.manifest.script
        ):
            back_up_script(custom_file, directory)
        if bundle.script_file.exists() and not custom_file:
            bundle.script_file.unlink()  # under the new description, it would count as custom
        write_json(directory / "bundle.json", description.model_dump())
        _write_dataset(bundle, wheels, runs, plugins, inputs or {})
        write_text(
            bundle.script_file, fill_placeholders(script, bundle.dataset_slug, bundle.digest)
        )
        bundle.write_kaggle_metadata(owner or _UNKNOWN_OWNER)
        origin = Origin(runs=[run.directory.resolve() for run in runs], is_trusted=is_trusted)
        write_text(bundle.origin_file, origin.model_dump_json())
        if is_trusted:
            write_text(bundle.location_marker, "")
    return bundle


def _check_organs(job: PredictJob, trained_organs: Sequence[str]) -> None:
    classes = job.competition.classes
    job.only.validate_names(job.competition)
    if classes.keys().isdisjoint(trained_organs):
        raise InputError(
            "a bundle is for the competition's organs, not for "
            f"{format_truncated_list(trained_organs)}"
        )
    if missing := [
        organ for organ in classes if job.only.includes_organ(organ) and organ not in trained_organs
    ]:
        raise InputError(
            f"none of the runs was trained on {format_truncated_list(missing)}, so the hidden run "
            "would fail; "
            "add a run that was, or leave those rows blank with --only organ=NAME"
        )


def _check_output_directory(directory: Path) -> None:
    is_bundle = False
    with suppress(InputError):
        is_bundle = bool(BundleDescription.read(directory))
    check_replaceable(
        list_visible_entries(directory), "an empty directory or a bundle", lambda _: is_bundle
    )


def _is_own_bundle(directory: Path) -> bool:
    """Return whether this installation wrote the bundle, so that any edit to it is the user's."""
    with suppress(InputError):
        bundle = Bundle.open(directory)
        return bundle.read_origin().is_trusted or bundle.location_marker.exists()
    return False


def _write_dataset(
    bundle: Bundle,
    wheels: Sequence[Path],
    runs: Sequence[Run],
    plugins: Sequence[Plugin],
    inputs: Mapping[str, Path],
) -> None:
    """Write `.pack` files, since Kaggle drops subdirectories and extracts `.zip` files."""
    directory, package = bundle.dataset_directory, Path(ftu.__file__).parent
    sources = [*package.rglob("*.py"), *package.glob("*.pyi"), *package.glob("report/templates/*")]
    code = map_relative_names(sources, package, "ftu/")
    for name, pattern in (("configs", "*.toml"), ("kernels", "*.py")):
        code |= map_relative_names(
            get_resource_directory(name).glob(pattern), get_resource_directory(name), f"ftu/{name}/"
        )
    with tempfile.TemporaryDirectory() as temporary_directory:
        for plugin in plugins:
            (file := Path(temporary_directory, plugin.digest)).write_bytes(plugin.source)
            code[f"plugins/{plugin.digest}/{plugin.name}"] = file
        write_pack(directory / "ftu.pack", dict(sorted(code.items())))
    names = ["ftu.pack"]
    for file in (Path(install_ftu.__file__), *wheels):
        copy_file(file, directory / file.name)
        names.append(file.name)
    for index, run in enumerate(runs):
        files = (
            list_run_files(run)
            if bundle.manifest.job.kind == "train"
            else list_prediction_files(run)
        )
        names.append(f"run-{index}.pack")
        write_pack(
            directory / names[-1], map_relative_names(files, run.directory, f"runs/{index}/")
        )
    if inputs:
        names.append("inputs.pack")
        write_pack(directory / names[-1], {f"inputs/{name}": file for name, file in inputs.items()})
    for pattern in (
        "inputs.pack",
        "run-[0-9]*.pack",
        *(f"{get_package_name(wheel.name)}-*.whl" for wheel in wheels),
    ):
        for path in directory.glob(pattern):
            if path.name not in names:
                path.unlink()
    bundle.manifest.files = {name: hash_file(directory / name) for name in names}
    write_json(directory / "manifest.json", bundle.manifest.model_dump(mode="json"))
