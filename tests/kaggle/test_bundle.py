import json
import re
import shutil
import zipfile

import pytest

from ftu.errors import InputError
from ftu.kaggle.bundle import Bundle, create_slug, lock_directory
from ftu.kaggle.bundling import bundle_runs
from ftu.kaggle.kernel.jobs import PredictJob, RowFilter
from tests.helpers import build_tiny_config, filter_rows, run_cli, run_cli_process, train_folds


def test_a_bundle_contains_weights_but_no_labels_or_local_paths(bundle, run, data):
    names = zipfile.ZipFile(bundle.dataset_directory / "run-0.pack").namelist()
    expected = {"run.json", "folds.csv", "thresholds.json", "weights.safetensors"}
    assert {name.rpartition("/")[2] for name in names} == expected
    for path in filter(lambda path: path.is_file(), bundle.directory.rglob("*")):
        assert str(data.parent).encode() not in path.read_bytes()


def test_bundles_are_reproducible_across_directories(bundle, run, tmp_path):
    moved = shutil.copytree(run, tmp_path / "elsewhere" / run.name, copy_function=shutil.copy)
    rebuilt = bundle_runs([moved], tmp_path / "elsewhere/bundle", PredictJob())
    assert rebuilt.digest == bundle.digest


def test_rebundling_removes_obsolete_run_packs(run, tmp_path):
    bundle_runs([run, run], tmp_path, PredictJob())
    bundle_runs([run], tmp_path, PredictJob()).verify()
    assert not (tmp_path / "dataset/run-1.pack").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dataset/run-0.pack", "damaged"),
        ("dataset/manifest.json", "stale"),
        ("dataset/kaggle.json", "kaggle.json would be uploaded"),
        ("kernel/script.py", "--trust"),
    ],
)
def test_a_changed_file_is_refused(bundle, name, message):
    with (bundle.directory / name).open("a") as file:
        file.write("\n")
    with pytest.raises(InputError, match=message):
        Bundle.open(bundle.directory).verify()


def test_a_foreign_bundle_runs_only_with_trust(bundle, monkeypatch, tmp_path):
    monkeypatch.setenv("FTU_HOME", str(tmp_path / "another"))
    assert "--trust" in run_cli("kaggle", "rehearse", bundle.directory).stderr
    bundle.verify(trust=True)


def test_directory_and_owner_names_are_sanitized(run, tmp_path):
    bundle = bundle_runs([run], tmp_path / '"; import os # Ü', PredictJob(), "me")
    assert f'DATASET = "{bundle.manifest.slug}-files"' in bundle.script_file.read_text()
    metadata = json.loads((bundle.kernel_directory / "kernel-metadata.json").read_text())
    assert metadata["id"] == f"me/{bundle.manifest.slug}"
    assert re.fullmatch("ftu-import-os-[0-9a-f]{8}", bundle.manifest.slug)
    with pytest.raises(InputError, match="must be a Kaggle user name"):
        bundle_runs([run], tmp_path / "other", PredictJob(), 'a"b')


@pytest.mark.parametrize("name", ["a", "肺", "x" * 39 + " y" * 50])
def test_any_directory_name_gives_a_valid_slug(name):
    assert 5 <= len(create_slug(name)) <= 50 - len("-files")
    assert not create_slug(name).endswith("-")


@pytest.mark.parametrize("names", [("x" * 60 + "a", "x" * 60 + "b"), ("肺", "肾")])
def test_different_names_give_different_slugs(names):
    assert len(set(map(create_slug, names))) == 2


def test_a_bundle_contains_the_presets_and_kernels(bundle):
    names = zipfile.ZipFile(bundle.dataset_directory / "ftu.pack").namelist()
    assert {"ftu/configs/cpu.toml", "ftu/kernels/train.py"} <= set(names)


def test_bundling_rejects_a_non_bundle_directory(run, writable_data):
    with pytest.raises(InputError, match="an empty directory or a bundle"):
        bundle_runs([run], writable_data, PredictJob())


def test_a_run_that_lacks_organs_is_bundled_only_as_a_probe(writable_data, tmp_path):
    filter_rows(writable_data / "train.csv", lambda row: row["organ"] == "lung")
    train_folds(build_tiny_config(), writable_data, tmp_path / "run", [0])
    with pytest.raises(InputError, match="trained on kidney, largeintestine, prostate, spleen"):
        bundle_runs([tmp_path / "run"], tmp_path / "bundle", PredictJob())
    bundle_runs(
        [tmp_path / "run"], tmp_path / "bundle", PredictJob(only=RowFilter(organs=["lung"]))
    ).verify()


def test_a_locked_bundle_rejects_a_second_command(bundle):
    with lock_directory(bundle.directory):
        assert (
            "another ftu command"
            in run_cli_process("kaggle", "submit", bundle.directory, "-m", "x").stderr
        )
